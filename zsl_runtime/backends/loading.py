"""Selection of a device, and creation of a bundle's decoder, encoder and head on it."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from zsl_runtime.backends import diagnostics, providers
from zsl_runtime.backends.cascade import CascadeEncoder
from zsl_runtime.backends.decoders import ParallelDecoder
from zsl_runtime.backends.device_encoder import SLOT_COUNT, DeviceEncoder
from zsl_runtime.backends.device_sessions import BoundSession, DeviceSession, HostSession
from zsl_runtime.backends.encoders import ChunkedEncoder, CpuEncoder, Encoder, IdentityEncoder
from zsl_runtime.backends.gpu_decoder import GpuDecoder
from zsl_runtime.backends.head import Head, OnnxHead
from zsl_runtime.backends.options import BackendOptions
from zsl_runtime.backends.sessions import OnnxSession, SessionCache
from zsl_runtime.bundle.archive import Bundle, deserialize_array
from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.errors import DeviceError, InputError
from zsl_runtime.preprocessing import create_preprocessor
from zsl_runtime.preprocessing.base import Preprocessor
from zsl_runtime.preprocessing.text import l2_normalize

log = logging.getLogger(__name__)
_MIN_SELF_TEST_COSINE = 0.995
_MAX_PIXEL_BYTES_PER_BATCH = 1 << 28


class Backend(NamedTuple):
    """A bundle's stages. `device` runs the encoder, or `embed` if the bundle has no encoder."""

    device: str
    decoder: Preprocessor | ParallelDecoder
    encoder: Encoder
    head: Head


def load_backend(bundle: Bundle, options: BackendOptions) -> Backend:
    """Load `bundle` on `options.device`. Only "auto" falls back to the CPU.

    Raises:
        DeviceError: A named device or decoder cannot be used.
        InputError: The decoder does not suit the device or the bundle.
    """
    spec = bundle.manifest.input
    options = _resolve_options(options, spec)
    sessions = SessionCache(bundle.files, bundle.location, options.threads)
    is_automatic = options.device == "auto"
    if options.device == "cpu" or (
        is_automatic and not (spec.supports_gpu and providers.is_compiled_in("cuda"))
    ):
        return _load_on_cpu(bundle, sessions, options.batch_size)
    device_options = replace(options, device="cuda") if is_automatic else options
    try:
        return _load_on_device(bundle, sessions, device_options)
    except DeviceError as error:
        diagnosed_error = diagnostics.create_device_error(device_options.device, error)
        if not is_automatic:
            raise diagnosed_error from error
        log.warning("Using the CPU. %s", diagnosed_error)
        return _load_on_cpu(bundle, sessions, options.batch_size)


def _resolve_options(options: BackendOptions, spec: InputSpec) -> BackendOptions:
    """Return `options` with the device that the decoder implies, and a bounded batch size."""
    device = options.device
    if options.decoder == "nvimgcodec":
        device = "cuda" if device == "auto" else device
        if not spec.has_encoder:
            raise InputError("The decoder nvimgcodec decodes images, and this model takes rows.")
        if not providers.uses_cuda(device):
            raise InputError(
                f"The decoder nvimgcodec needs the device cuda or tensorrt, not {device!r}."
            )
    batch_size = options.batch_size and int(options.batch_size)
    if batch_size and spec.has_encoder:
        batch_size = min(batch_size, _MAX_PIXEL_BYTES_PER_BATCH // (3 * spec.image_size**2))
    cuda_graphs = options.cuda_graphs and (device == "auto" or providers.uses_cuda(device))
    return replace(options, device=device, batch_size=batch_size, cuda_graphs=cuda_graphs)


def _load_on_cpu(bundle: Bundle, sessions: SessionCache, batch_size: int | None) -> Backend:
    spec = bundle.manifest.input
    encoder: Encoder = IdentityEncoder(batch_size)
    if spec.has_encoder:
        encoder = CascadeEncoder(sessions, spec.cascade) if spec.cascade else CpuEncoder(sessions)
        encoder = ChunkedEncoder(encoder, batch_size)
    head = OnnxHead(sessions, bundle.manifest.pair_dim)
    return Backend("cpu", create_preprocessor(spec), encoder, head)


def _load_on_device(bundle: Bundle, sessions: SessionCache, options: BackendOptions) -> Backend:
    spec = bundle.manifest.input
    device = options.device
    if spec.precision == "int8":
        raise DeviceError("this bundle is int8, for --device cpu; export it with --optimize gpu")
    if not spec.has_encoder and device != "cuda":
        raise DeviceError("it runs image encoders, and this bundle has none; use cuda or cpu")
    providers.check_available(device)
    preprocessor = create_preprocessor(spec)
    if not spec.has_encoder:
        head = OnnxHead(sessions, bundle.manifest.pair_dim, _load_cuda_embed_session(bundle))
        return Backend(device, preprocessor, IdentityEncoder(options.batch_size), head)
    # A CUDA graph replays the addresses that it captured, so it has only one slot.
    slot_count = 1 if options.cuda_graphs else SLOT_COUNT
    encoder = DeviceEncoder(
        partial(_load_device_session, bundle, options, slot_count),
        options.batch_size
        or providers.choose_batch_size(device, bundle.files["encoder.onnx"], spec),
        slot_count,
    )
    decoder_type = GpuDecoder if options.decoder == "nvimgcodec" else ParallelDecoder
    decoder = decoder_type(preprocessor, spec.image_size, encoder.batch_size, options.threads)
    return Backend(device, decoder, encoder, OnnxHead(sessions, bundle.manifest.pair_dim))


def _load_cuda_embed_session(bundle: Bundle) -> OnnxSession:
    spec = bundle.manifest.input
    session = OnnxSession(
        bundle.files["embed.onnx"], "embed", providers=(providers.create_cuda_provider(),)
    )
    feature_dim = (spec.monitor or spec).feature_dim
    session(features=np.zeros((1, feature_dim), np.float32))  # fail now, not in a job
    return session


def _load_device_session(
    bundle: Bundle, options: BackendOptions, slot_count: int, batch_size: int
) -> DeviceSession:
    """Load the encoder for `batch_size`, and run the self-test, or raise DeviceError."""
    spec = bundle.manifest.input
    device_spec = providers.DEVICES[options.device]
    graph = bundle.files["encoder.onnx"]
    if device_spec.rewrite_graph:
        graph = device_spec.rewrite_graph(graph)
    config = providers.EncoderConfig(graph, spec, batch_size, options.threads, options.cuda_graphs)
    is_fixed = options.cuda_graphs or device_spec.needs_fixed_shapes
    fixed_batch_size = batch_size if is_fixed else None
    onnx_session = OnnxSession(
        graph,
        "The encoder",
        providers=device_spec.create_providers(config),
        fixed_batch_size=fixed_batch_size,
        optimize=not device_spec.optimizes_graph,
    )
    session: DeviceSession = HostSession(onnx_session, fixed_batch_size)
    if memory_type := device_spec.memory_type:
        session = BoundSession(
            onnx_session, spec, batch_size, slot_count, is_fixed=is_fixed, memory_type=memory_type
        )
    run_self_test(session, bundle, batch_size)
    return session


def create_self_test_pixels(image_size: int) -> np.ndarray:
    """Return a batch of one synthetic image, which is the same on every machine."""
    y, x = np.mgrid[:image_size, :image_size] * 256 // image_size
    return np.stack([x, (x * x + y * y) // 64, 3 * y], axis=-1).astype(np.uint8)[None]


def run_self_test(session: DeviceSession, bundle: Bundle, batch_size: int) -> None:
    """Raise DeviceError unless `session` reproduces the features stored in `bundle` at export.

    A full batch also allocates the peak memory, and builds any engine or CUDA graph.
    """
    image = create_self_test_pixels(bundle.manifest.input.image_size)
    pixels = image.repeat(batch_size, axis=0)
    # A replay that ignores its input would repeat the features of this first batch.
    session.run(255 - pixels, 0)
    actual = session.run(pixels, 0)
    expected = deserialize_array(bundle.files["self_test.npy"])
    cosine = float((l2_normalize(actual) * l2_normalize(expected)).sum(axis=1).min())
    if not cosine > _MIN_SELF_TEST_COSINE:  # NaN fails too
        raise DeviceError(
            f"it failed the self-test (cosine {cosine:.3f} to the stored result), perhaps "
            "because fp16 overflows; export the bundle without --optimize gpu"
        )
