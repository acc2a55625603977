"""The decoders in front of a device, and the overlap of the stages."""

import io
import itertools
import os
import threading
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.support.fake_cuda import emulate_cuda, emulate_gpu_decoding
from tests.support.synthetic import list_photos
from zsl_runtime import DeviceError, Predictor, ZslError
from zsl_runtime.backends.decoders import ParallelDecoder
from zsl_runtime.backends.device_encoder import DeviceEncoder
from zsl_runtime.backends.gpu_decoder import GpuDecoder
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.readers.sample_ref import SampleRef

SIZE = 32
PREPROCESSOR = ImagePreprocessor(SIZE)
TIMEOUT = 20


def encode_image(seed, image_format="JPEG", mode="RGB", width=48, **options):
    pixels = np.random.default_rng(seed).integers(256, size=(40, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, image_format, **options)
    return file.getvalue()


def create_batch(sources, errors=None):
    refs = [source if isinstance(source, SampleRef) else SampleRef(source) for source in sources]
    return Batch(list(range(len(refs))), refs, errors or {})


@pytest.mark.parametrize("batch_size", [4, 16])
def test_parallel_decoder_matches_preprocessor(batch_size):
    batch = create_batch([*map(encode_image, range(9)), b"", None], {10: "no path"})
    actual = ParallelDecoder(PREPROCESSOR, SIZE, batch_size, threads=3).decode(batch)
    expected = PREPROCESSOR.decode(batch)
    assert np.array_equal(actual.values, expected.values)
    assert actual.errors == expected.errors
    assert set(actual.errors) == {9, 10}


def test_parallel_decoder_reuses_only_unreferenced_buffers():
    decoder = ParallelDecoder(PREPROCESSOR, SIZE, 4, threads=1)
    batch = create_batch([encode_image(0)])
    retained_slice = decoder.decode(create_batch([encode_image(1)])).values[:1]
    expected = retained_slice.copy()
    for _ in range(5):
        assert np.array_equal(retained_slice, expected)
        assert not np.shares_memory(decoder.decode(batch).values, retained_slice)
    buffers = [decoder.decode(batch).values.base.obj for _ in range(20)]
    assert len(set(map(id, buffers))) <= 2  # the thread may still hold the previous one


def test_parallel_decoder_keeps_regions_of_frame_in_one_task():
    task_sizes = []

    def decode(batch):
        task_sizes.append(len(batch.values))
        return PREPROCESSOR.decode(batch)

    frames = [encode_image(0), encode_image(1)]
    refs = [SampleRef(frame, box=(0, 0, 9 + index, 9)) for frame in frames for index in range(7)]
    ParallelDecoder(SimpleNamespace(decode=decode), SIZE, 16, threads=2).decode(create_batch(refs))
    assert task_sizes == [7, 7]


def test_parallel_decoder_raises_after_fork(monkeypatch):
    decoder = ParallelDecoder(PREPROCESSOR, SIZE, 4, threads=1)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(DeviceError, match="after a fork"):
        decoder.decode(create_batch([encode_image(0)]))


def test_decoder_encoder_and_head_overlap_on_one_thread(photo_directory):
    """Each stage blocks on its part of one barrier, so stages in sequence would time out."""
    predictor = Predictor(photo_directory / "model.zsl", "cpu")
    pipeline = predictor.pipeline
    barrier = threading.Barrier(3, timeout=TIMEOUT)

    def block_call(function, call_index):
        counter = itertools.count()

        def call_function(*arguments):
            if next(counter) == call_index:
                barrier.wait()
            return function(*arguments)

        return call_function

    decode = block_call(predictor.preprocessor.decode, 2)
    run = block_call(lambda pixels, _: pipeline.encoder.encode(pixels).features, 1)
    overlapping = replace(
        pipeline,
        decoder=ParallelDecoder(SimpleNamespace(decode=decode), 64, 2, threads=1),
        encoder=DeviceEncoder(lambda _: SimpleNamespace(run=run), 2),
        head=SimpleNamespace(embed=block_call(pipeline.head.embed, 0), score=pipeline.head.score),
    )
    paths = list_photos(photo_directory / "test")[::5][:8]
    batches = predictor.preprocessor.batch_samples(paths, 2)
    results = overlapping.predict_batches(batches, PredictionOptions(), threads=1)
    actual = [index for result in results for index in result.nearest]
    assert actual == predictor.predict_batch(paths).nearest.tolist()


def test_device_pipeline_reads_ahead_boundedly_in_flat_memory(photo_directory, monkeypatch):
    emulate_cuda(monkeypatch)
    predictor = Predictor(photo_directory / "model.zsl", "cuda", threads=2, batch_size=8)
    counter = itertools.count()
    frames = (np.zeros((64, 64, 3), np.uint8) for _ in counter)
    predictions = predictor.predict_many(frames)
    next(predictions)
    assert next(counter) == 4 * 8
    tracemalloc.start()
    try:
        for _ in range(400):
            next(predictions)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 200 * 64 * 64 * 3


def test_gpu_decoder_sends_only_plain_jpegs_to_gpu(monkeypatch, tmp_path):
    emulate_cuda(monkeypatch)
    # The fake fails on one width, as nvImageCodec does on a file that it cannot decode.
    gpu_contents = emulate_gpu_decoding(
        monkeypatch, lambda image: None if image.width == 50 else np.asarray(image)
    )
    decoder = GpuDecoder(PREPROCESSOR, SIZE, 16, threads=2)
    gpu_contents.clear()
    exif = Image.Exif()
    exif[0x0112] = 6
    plain = [encode_image(0), encode_image(1, mode="L"), encode_image(2, width=50)]
    (tmp_path / "plain.jpg").write_bytes(plain[0])
    sources = [
        tmp_path / "plain.jpg",
        encode_image(3, exif=exif),
        plain[1],
        encode_image(4)[:-200],
        plain[2],
        encode_image(5, "PNG"),
        encode_image(6, mode="CMYK"),
        encode_image(7, keep_rgb=True),
        SampleRef(encode_image(8), box=(0, 0, 20, 20)),
        np.full((8, 8, 3), 9, np.uint8),
        tmp_path / "absent.jpg",
        None,
    ]
    batch = create_batch(sources, {11: "no path"})
    actual = decoder.decode(batch)
    expected = PREPROCESSOR.decode(batch)
    assert np.array_equal(actual.values.download(), expected.values)
    assert actual.errors == expected.errors
    assert set(actual.errors) == {3, 10, 11}
    assert sorted(gpu_contents) == sorted(plain)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda image: np.asarray(image)[..., ::-1].copy(), "differ from Pillow's"),
        (lambda image: np.asarray(image)[::-1].copy(), "differ from Pillow's"),
        (lambda image: None, "could not decode"),
    ],
)
def test_gpu_decoder_self_test_detects_incorrect_pixels(monkeypatch, convert, message):
    emulate_cuda(monkeypatch)
    emulate_gpu_decoding(monkeypatch, convert)
    with pytest.raises(ZslError, match=message):
        GpuDecoder(PREPROCESSOR, SIZE, 4, threads=1)


def test_gpu_decoder_hands_device_buffers_to_encoder(photo_directory, monkeypatch):
    emulate_cuda(monkeypatch)
    gpu_contents = emulate_gpu_decoding(monkeypatch)
    images = list(map(encode_image, range(11)))
    predictor = Predictor(photo_directory / "model.zsl", decoder="nvimgcodec", batch_size=4)
    (oversized_batch,) = predictor.preprocessor.batch_samples(images, len(images))
    expected = Predictor(photo_directory / "model.zsl", "cpu").predict_batch(images)
    for actual in (
        predictor.predict_batch(images),
        predictor.pipeline.predict(oversized_batch, PredictionOptions()),
    ):
        assert actual.confidence == pytest.approx(expected.confidence, abs=1e-4)
    assert set(images) <= set(gpu_contents)
