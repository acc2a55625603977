"""The table of devices other than the CPU, and the execution providers of each."""

import glob
import hashlib
import json
import logging
from collections.abc import Callable
from typing import NamedTuple

from zsl_runtime.backends import cuda_driver, diagnostics, openvino
from zsl_runtime.backends.graph_rewrites import fuse_attention, move_cast_first
from zsl_runtime.backends.sessions import Provider, import_onnxruntime, preload_cuda_libraries
from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.errors import DeviceError
from zsl_runtime.utils.files import get_cache_directory, get_cache_path

log = logging.getLogger(__name__)
MAX_CUDA_BATCH_SIZE = 64
# An estimate with a margin: in fp32, ViT-B/16 and ResNet-50 hold about 200 bytes for each pixel.
_ACTIVATION_BYTES_PER_PIXEL = {"fp32": 400, "fp16": 200}


class EncoderConfig(NamedTuple):
    """What the options of an encoder's providers depend on."""

    graph: bytes
    spec: InputSpec
    batch_size: int
    threads: int = 1
    cuda_graphs: bool = False


class DeviceSpec(NamedTuple):
    """How an encoder runs on one value of `--device`.

    Attributes:
        provider_name: onnxruntime's name of the execution provider.
        install_advice: How to get that provider.
        create_providers: Returns the providers in order of preference, or raises DeviceError.
        max_batch_size: The default batch size, if memory allows.
        memory_type: Where onnxruntime finds CUDA buffers; None if the provider takes host arrays.
        rewrite_graph: Adapts the bundle's graph to the provider.
        find_plugin: Returns a true value if a plugin supplies the provider.
        caches_engine: It compiles for minutes, once for each batch size.
        needs_fixed_shapes: Every batch is padded to the batch size.
        optimizes_graph: It is faster without onnxruntime's optimisations.
    """

    provider_name: str
    install_advice: str
    create_providers: Callable[[EncoderConfig], tuple[Provider, ...]]
    max_batch_size: int
    memory_type: str | None = None
    rewrite_graph: Callable[[bytes], bytes] | None = None
    find_plugin: Callable[[], object] | None = None
    caches_engine: bool = False
    needs_fixed_shapes: bool = False
    optimizes_graph: bool = False


def is_compiled_in(device: str) -> bool:
    """Return whether the wheel has the provider of `device`. It may still fail to start."""
    return DEVICES[device].provider_name in import_onnxruntime().get_available_providers()


def uses_cuda(device: str) -> bool:
    """Return whether `device`, which may be any value of `--device`, names an NVIDIA GPU."""
    return device in DEVICES and DEVICES[device].memory_type is not None


def check_available(device: str) -> None:
    """Raise DeviceError if the provider or the hardware of `device` is missing."""
    device_spec = DEVICES[device]
    has_plugin = device_spec.find_plugin and device_spec.find_plugin()
    if not (has_plugin or is_compiled_in(device)):
        raise DeviceError(
            f"this onnxruntime has no {device_spec.provider_name}; {device_spec.install_advice}"
        )
    if uses_cuda(device) and not cuda_driver.list_gpus():
        raise DeviceError("no GPU was found")


def choose_batch_size(device: str, graph: bytes, spec: InputSpec) -> int:
    """Return the default batch size: on CUDA, a power of two that takes half of the free memory."""
    device_spec = DEVICES[device]
    if not uses_cuda(device):
        return device_spec.max_batch_size
    memory = cuda_driver.get_memory_info()
    # Free memory varies from run to run, and each new batch size would need a new engine.
    free_bytes = memory.total // 2 if device_spec.caches_engine else memory.free
    image_bytes = _ACTIVATION_BYTES_PER_PIXEL[spec.precision] * spec.image_size**2
    image_count = max(1, (free_bytes - len(graph)) // 2 // image_bytes)
    return min(device_spec.max_batch_size, 1 << (image_count.bit_length() - 1))


def create_cuda_provider(*, cuda_graphs: bool = False) -> Provider:
    """Load the CUDA libraries, and return the CUDA provider."""
    preload_cuda_libraries()
    options = {
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
        "enable_skip_layer_norm_strict_mode": "1",  # sums in fp16 can overflow
        "enable_cuda_graph": str(int(cuda_graphs)),
    }
    return Provider(DEVICES["cuda"].provider_name, options)


def create_tensorrt_provider(config: EncoderConfig) -> Provider:
    """Return the TensorRT provider, with an engine cache for the graph of `config`."""
    spec = config.spec

    def format_shape(batch_size: int) -> str:
        return f"pixels:{batch_size}x{spec.image_size}x{spec.image_size}x3"

    options = {
        "trt_fp16_enable": str(spec.precision == "fp16"),
        "trt_layer_norm_fp32_fallback": "True",
        "trt_cuda_graph_enable": str(config.cuda_graphs),
        "trt_profile_min_shapes": format_shape(config.batch_size if config.cuda_graphs else 1),
        "trt_profile_opt_shapes": format_shape(config.batch_size),
        "trt_profile_max_shapes": format_shape(config.batch_size),
    }
    cache_name = f"tensorrt/{_compute_engine_key(config.graph, options)}"
    cache_directory = get_cache_path(cache_name)
    # An engine that was built in advance is used even if the cache is read-only.
    if not glob.glob("*.engine", root_dir=cache_directory):
        cache_directory = get_cache_directory(cache_name)
        log.warning(
            "Building a TensorRT engine in %s. It takes minutes, and is done once.", cache_directory
        )
    options |= {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(cache_directory),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(cache_directory.parent),
    }
    return Provider(DEVICES["tensorrt"].provider_name, options)


def _compute_engine_key(graph: bytes, options: dict[str, str]) -> str:
    # onnxruntime's cache key omits the weights, so a retrained model would get a stale engine.
    environment = (
        import_onnxruntime().__version__,
        diagnostics.get_tensorrt_version(),
        cuda_driver.list_gpus()[:1],
    )
    return hashlib.sha256(graph + repr((options, environment)).encode()).hexdigest()


def _create_cuda_providers(config: EncoderConfig) -> tuple[Provider, ...]:
    return (create_cuda_provider(cuda_graphs=config.cuda_graphs),)


def _create_tensorrt_providers(config: EncoderConfig) -> tuple[Provider, ...]:
    cuda_provider = create_cuda_provider()  # TensorRT needs its libraries too
    if not diagnostics.get_tensorrt_version():
        raise DeviceError(f"TensorRT 10 was not found; {diagnostics.get_tensorrt_advice()}")
    return create_tensorrt_provider(config), cuda_provider


def _create_openvino_providers(config: EncoderConfig) -> tuple[Provider, ...]:
    # Without a precision hint, OpenVINO computes an fp32 graph in bf16 or fp16 where it can.
    properties = {
        "CPU": {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": str(config.threads)},
        "GPU": {"INFERENCE_PRECISION_HINT": "f16" if config.spec.precision == "fp16" else "f32"},
    }
    if plugin_device := openvino.find_plugin_device():
        device_type = openvino.get_device_type(plugin_device)
        options = {}
    else:  # the provider is part of the onnxruntime-openvino wheel
        device_type = "CPU"
        options = {"device_type": device_type}
    options["load_config"] = json.dumps({device_type: properties[device_type]})
    return (Provider(DEVICES["openvino"].provider_name, options, plugin_device),)


def _create_coreml_providers(config: EncoderConfig) -> tuple[Provider, ...]:
    # The older NeuralNetwork format has no LayerNormalization.
    options = {"ModelFormat": "MLProgram", "MLComputeUnits": "ALL"}
    return (Provider(DEVICES["coreml"].provider_name, options),)


_GPU_ADVICE = "run `pip uninstall -y onnxruntime`, then `pip install '.[gpu]'` in a clone of zsl"
DEVICES = {
    "cuda": DeviceSpec(
        provider_name="CUDAExecutionProvider",
        install_advice=_GPU_ADVICE,
        create_providers=_create_cuda_providers,
        max_batch_size=MAX_CUDA_BATCH_SIZE,
        memory_type="cuda",
        rewrite_graph=fuse_attention,
    ),
    "tensorrt": DeviceSpec(
        provider_name="TensorrtExecutionProvider",
        install_advice=f"on x86-64, {_GPU_ADVICE}; on aarch64, use --device cuda",
        create_providers=_create_tensorrt_providers,
        max_batch_size=MAX_CUDA_BATCH_SIZE,
        memory_type="cuda",
        rewrite_graph=move_cast_first,
        caches_engine=True,
    ),
    "openvino": DeviceSpec(
        provider_name="OpenVINOExecutionProvider",
        install_advice=openvino.INSTALL_ADVICE,
        create_providers=_create_openvino_providers,
        max_batch_size=4,
        find_plugin=openvino.find_plugin_device,
        optimizes_graph=True,
    ),
    "coreml": DeviceSpec(
        provider_name="CoreMLExecutionProvider",
        install_advice="only the macOS build has it: `pip install '.[cpu]'` in a clone of zsl",
        create_providers=_create_coreml_providers,
        max_batch_size=1,  # padding would multiply the latency of one image
        needs_fixed_shapes=True,
    ),
}
