"""JPEG decoding with nvImageCodec and resizing with CV-CUDA, into buffers on the GPU."""

import io
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from zsl_runtime.backends.cuda_driver import DeviceArray
from zsl_runtime.backends.decoders import ParallelDecoder
from zsl_runtime.errors import DeviceError, import_optional
from zsl_runtime.preprocessing.base import Batch, Preprocessor
from zsl_runtime.preprocessing.color import get_color_transform
from zsl_runtime.preprocessing.containers import open_frame
from zsl_runtime.preprocessing.size_limit import suppress_size_warning
from zsl_runtime.readers.sample_ref import SampleRef

_MAX_PIXELS = 16_000_000  # every thread holds several images at full size on the GPU
_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_MAX_SELF_TEST_ERROR = 4.0  # the mean difference from Pillow, in 8-bit levels


def read_plain_jpeg(ref: SampleRef) -> bytes | None:
    """Return the content of a JPEG that needs only decoding and resizing, or else None.

    Pillow has the rules for all else: regions, rotation, colour profiles, CMYK and damaged files.
    """
    if ref.box is not None or ref.frame_index:
        return None
    with suppress(Exception), suppress_size_warning():  # Pillow reports the error afterwards
        content = _read_jpeg_content(ref.source)
        image = open_frame(io.BytesIO(content), 0)
        if (
            content.rstrip(b"\0").endswith(_JPEG_END)  # nvJPEG may accept a truncated file
            and image.format == "JPEG"
            and image.mode in ("RGB", "L")
            and image.width * image.height <= _MAX_PIXELS
            and image.info.get("adobe_transform") != 0  # 0 means RGB in place of YCbCr
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            and not get_color_transform(image.info.get("icc_profile"), image.mode)
        ):
            return content
    return None


def _read_jpeg_content(source: object) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str | os.PathLike) and Path(source).is_file():  # a pipe is read once
        with open(source, "rb") as file:
            if file.read(len(_JPEG_START)) == _JPEG_START:
                return _JPEG_START + file.read()
    return b""


class GpuDecoder(ParallelDecoder):
    """Decodes plain JPEGs on the GPU. `preprocessor` decodes all others, and any that fail there.

    The result is a `DeviceArray`. The arguments are those of `ParallelDecoder`.

    Raises:
        DeviceError: The libraries do not start, or their pixels differ from Pillow's.
    """

    def __init__(
        self, preprocessor: Preprocessor, image_size: int, batch_size: int, threads: int
    ) -> None:
        super().__init__(preprocessor, image_size, batch_size, threads)
        self._thread_state = threading.local()
        try:
            self._codec = import_optional("nvidia.nvimgcodec", "gpu-decoder", "it")
            self._cvcuda = import_optional("cvcuda", "gpu-decoder", "it")
            self._pool.submit(self._run_self_test).result()
        except Exception as error:  # the libraries raise many types, also on import
            raise DeviceError(f"the decoder nvimgcodec failed: {error}") from error

    def _allocate_buffer(self, image_count: int) -> DeviceArray:
        return DeviceArray.allocate((image_count, *self._image_shape), np.uint8)

    def _create_view(self, buffer: DeviceArray, image_count: int) -> DeviceArray:
        return buffer[:image_count]

    def _decode_into(self, batch: Batch, pixels: DeviceArray) -> dict[int, str]:
        contents = {
            index: content
            for index, ref in enumerate(batch.values)
            if index not in batch.errors and (content := read_plain_jpeg(ref))
        }
        decoded_indices: list[int] = []
        if contents:
            with suppress(RuntimeError, ValueError, MemoryError):  # as when the GPU is full
                decoded_indices = self._decode_on_gpu(contents, pixels)
        if not decoded_indices:
            return super()._decode_into(batch, pixels)
        # The preprocessor skips a sample that has an error.
        skipped = dict.fromkeys(decoded_indices, "")
        if len(skipped) == len(pixels):
            return {}
        values, errors = self._preprocessor.decode(batch._replace(errors=batch.errors | skipped))
        for index in set(range(len(pixels))).difference(skipped):
            pixels[index : index + 1] = values[index : index + 1]
        return {index: message for index, message in errors.items() if index not in skipped}

    def _get_thread_state(self) -> Any:
        """Return this thread's decoder and CUDA stream. A decoder is not thread-safe."""
        state = self._thread_state
        if not hasattr(state, "decoder"):
            codec = self._codec
            kinds = codec.BackendKind
            backends = [kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU]
            state.stream = self._cvcuda.Stream()
            state.params = codec.DecodeParams(
                apply_exif_orientation=False, sample_format=codec.SampleFormat.I_RGB
            )
            state.decoder = codec.Decoder(
                device_id=0, max_num_cpu_threads=1, backends=list(map(codec.Backend, backends))
            )
        return state

    def _decode_on_gpu(self, contents: dict[int, bytes], pixels: DeviceArray) -> list[int]:
        """Write each JPEG to the row of `pixels` at its key, and return the keys that succeed."""
        cvcuda = self._cvcuda
        state = self._get_thread_state()
        streams = [self._codec.CodeStream(content) for content in contents.values()]
        images = state.decoder.decode(streams, params=state.params, cuda_stream=state.stream.handle)
        decoded_indices = []
        try:
            for index, image in zip(contents, images, strict=True):
                if image is None:
                    continue
                row = pixels[index : index + 1]
                # CV-CUDA caches its wrappers, so they must not keep the batch's buffer borrowed.
                destination = DeviceArray(row.address, self._image_shape, row.dtype)
                cvcuda.pillowresize_into(
                    cvcuda.as_tensor(destination, "HWC"),
                    cvcuda.as_tensor(image, "HWC"),
                    cvcuda.Format.RGB8,
                    cvcuda.Interp.CUBIC,
                    stream=state.stream,
                )
                decoded_indices.append(index)
        finally:
            state.stream.sync()
        return decoded_indices

    def _run_self_test(self) -> None:
        contents = _create_self_test_jpegs(self._image_shape[0])
        pixels = self._allocate_buffer(len(contents))
        if len(self._decode_on_gpu(dict(enumerate(contents)), pixels)) < len(contents):
            raise DeviceError("it could not decode a test image; nvJPEG may be missing")
        batch = Batch(range(len(contents)), list(map(SampleRef, contents)), {})
        expected = self._preprocessor.decode(batch).values
        error = np.abs(pixels.download().astype(int) - expected).mean(axis=(1, 2, 3)).max()
        if error > _MAX_SELF_TEST_ERROR:
            raise DeviceError(f"its pixels differ from Pillow's by {error:.1f} levels on average")


def _create_self_test_jpegs(image_size: int) -> list[bytes]:
    """Return a large colour JPEG, whose stripes need antialiasing, and a small grey one."""
    height = 3 * image_size + 1
    width = 5 * image_size + 3
    y, x = np.mgrid[:height, :width]
    stripes = 40 * (x % 2)
    channels = [200 * x // width, 200 * y // height, 200 - 100 * (x + y) // width]
    image = Image.fromarray((np.stack(channels, axis=-1) + stripes[..., None]).astype(np.uint8))
    contents = []
    for variant in (image, image.convert("L").reduce(4)):
        file = io.BytesIO()
        variant.save(file, "JPEG", quality=90)
        contents.append(file.getvalue())
    return contents
