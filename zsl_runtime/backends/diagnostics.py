"""Diagnosis of onnxruntime and GPU failures, with a fix for each."""

import contextlib
import importlib.util
import platform
import re
from pathlib import Path
from typing import NamedTuple

from zsl_runtime.backends import cuda_driver, openvino
from zsl_runtime.backends.cuda_architectures import KernelTarget, read_kernel_targets
from zsl_runtime.backends.sessions import (
    get_installed_wheels,
    import_onnxruntime,
    preload_cuda_libraries,
)
from zsl_runtime.errors import DeviceError
from zsl_runtime.utils.concurrency import count_usable_cores

_CUDNN_MAJOR = 9
_CURAND_MAJOR = 10
_JETPACK_6_RELEASE = 36  # of Jetson Linux
_JETSON_RELEASE_PATH = Path("/etc/nv_tegra_release")
_JETPACK_6_ADVICE = "JetPack 6 needs the Jetson build of onnxruntime-gpu; see docs/gpu.md."
_CUDA_12_COMMAND = "pip install 'onnxruntime-gpu[cuda,cudnn]<1.27'"
_LIBRARY_MAJORS = range(8, 15)  # the major versions of each CUDA library to search for
_INT8_CPU_FLAGS = ("vnni", "asimddp")


class Finding(NamedTuple):
    """One line of `zsl doctor`. `fix` is empty if nothing is wrong."""

    subject: str
    state: str
    fix: str = ""


def list_gpu_names() -> list[str]:
    """Return the name of each GPU that is visible to CUDA in this process."""
    return [gpu.name for gpu in cuda_driver.list_gpus()]


def get_tensorrt_version() -> int | None:
    """Return the version number of the TensorRT 10 library, or None if it cannot be loaded."""
    if importlib.util.find_spec("tensorrt_libs"):  # NVIDIA's wheel loads its libraries on import
        with contextlib.suppress(ImportError, OSError):
            importlib.import_module("tensorrt_libs")
    library = cuda_driver.load_library("libnvinfer.so.10", "nvinfer_10.dll")
    return library.getInferLibVersion() if library else None


def get_wheel_cuda_major(wheel_version: str) -> int:
    """Return the CUDA major version of the default build of an onnxruntime-gpu release."""
    release = tuple(map(int, wheel_version.split(".")[:2]))
    if release >= (1, 27):
        return 13
    return 12 if release >= (1, 19) else 11


def get_tensorrt_advice() -> str:
    """Return the command that installs TensorRT 10 for the installed onnxruntime."""
    # The package `tensorrt` also needs Python bindings, which TensorRT 10 lacks for Python 3.14.
    return f"pip install 'tensorrt-cu{_get_declared_cuda_major() or 13}-libs==10.*'"


def _get_declared_cuda_major() -> int | None:
    with contextlib.suppress(DeviceError):
        # Only some builds declare their CUDA version.
        if cuda_version := getattr(import_onnxruntime(), "cuda_version", ""):
            return int(str(cuda_version).split(".")[0])
    return None


def is_jetpack_6(release_path: Path = _JETSON_RELEASE_PATH) -> bool:
    """Return whether this is a Jetson with JetPack 6, which PyPI's GPU wheels do not support."""
    with contextlib.suppress(OSError):
        return bool(re.match(rf"# R{_JETPACK_6_RELEASE}\b", release_path.read_text()))
    return False


def diagnose_architecture(gpu: cuda_driver.Gpu, targets: list[KernelTarget]) -> Finding:
    """Check that the wheel, whose kernels have `targets`, can run on `gpu`."""
    subject = "GPU architecture"
    state = f"sm_{gpu.architecture}"
    if not targets:
        return Finding(subject, f"{state}; the wheel's architectures cannot be read")
    if any(target.runs_on(gpu.architecture) for target in targets):
        return Finding(subject, f"{state}, which the wheel supports")
    fix = "Build onnxruntime for this GPU, or use --device cpu."
    if gpu.architecture < targets[0].architecture:
        fix = f"Try the CUDA 12 build, which supports older GPUs: {_CUDA_12_COMMAND}"
    elif gpu.architecture > targets[-1].architecture:
        fix = "Try a later release: pip install --upgrade 'onnxruntime-gpu[cuda,cudnn]'"
    names = ", ".join(dict.fromkeys(f"sm_{target.architecture}" for target in targets))
    return Finding(subject, f"{state}, but the wheel has kernels only for {names}", fix)


def read_wheel_targets() -> list[KernelTarget]:
    """Return the targets of the installed CUDA provider's kernels, without loading it."""
    package = importlib.util.find_spec("onnxruntime")
    directories = package.submodule_search_locations if package else None
    return [
        target
        for directory in directories or []
        for file_name in ("libonnxruntime_providers_cuda.so", "onnxruntime_providers_cuda.dll")
        for target in read_kernel_targets(Path(directory, "capi", file_name))
    ]


def _diagnose_driver(wheel_version: str, required_major: int) -> Finding:
    subject = "NVIDIA driver"
    supported_major = cuda_driver.get_driver_cuda_major()
    if supported_major is None:
        fix = "Install NVIDIA's driver; start a container with --gpus all."
        return Finding(subject, "not found", fix)
    if supported_major < required_major:
        return Finding(
            subject,
            f"supports CUDA {supported_major}, but onnxruntime-gpu {wheel_version} needs "
            f"CUDA {required_major}",
            f"Update the driver, or install the CUDA 12 build: {_CUDA_12_COMMAND}",
        )
    gpu_names = list_gpu_names()
    if not gpu_names:
        return Finding(subject, "sees no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return Finding(subject, f"CUDA {supported_major}, {', '.join(gpu_names)}")


def _diagnose_library(name: str, required_major: int, wheel_version: str) -> Finding:
    installed_majors = [
        major
        for major in _LIBRARY_MAJORS
        if cuda_driver.load_library(f"lib{name}.so.{major}", f"{name}64_{major}.dll")
    ]
    if required_major in installed_majors:
        return Finding(name, str(required_major))
    fix = f"pip install 'onnxruntime-gpu[cuda,cudnn]=={wheel_version}'"
    if not installed_majors:
        return Finding(name, f"{required_major} not found", fix)
    return Finding(name, f"version {installed_majors[-1]} found, but {required_major} needed", fix)


def diagnose_gpu(wheel_version: str) -> list[Finding]:
    """Check the driver, the libraries and the GPU against onnxruntime-gpu `wheel_version`."""
    cuda_major = _get_declared_cuda_major() or get_wheel_cuda_major(wheel_version)
    with contextlib.suppress(DeviceError):
        preload_cuda_libraries()
    findings = [
        _diagnose_driver(wheel_version, cuda_major),
        _diagnose_library("cudart", cuda_major, wheel_version),
        _diagnose_library("cublas", cuda_major, wheel_version),
        _diagnose_library("curand", _CURAND_MAJOR, wheel_version),
        _diagnose_library("cudnn", _CUDNN_MAJOR, wheel_version),
    ]
    if gpus := cuda_driver.list_gpus():
        findings.append(diagnose_architecture(gpus[0], read_wheel_targets()))
    if is_jetpack_6():  # no package from PyPI would help
        return [item._replace(fix=item.fix and _JETPACK_6_ADVICE) for item in findings]
    return findings


def _describe_tensorrt() -> str:
    with contextlib.suppress(DeviceError):
        if "TensorrtExecutionProvider" not in import_onnxruntime().get_available_providers():
            return "not supported by this wheel; use --device cuda"
    if version := get_tensorrt_version():
        return str(version)
    return f"10 not found; only --device tensorrt needs it ({get_tensorrt_advice()})"


def _describe_openvino() -> str:
    try:
        plugin_device = openvino.find_plugin_device()
    except DeviceError as error:
        return f"unusable: {error}"
    if plugin_device:
        return openvino.get_device_type(plugin_device)
    return "no device; the plugin supports only Intel processors"


def _describe_cpu() -> str:
    description = f"{platform.machine()}, {count_usable_cores()} usable cores"
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists() and any(flag in cpu_info.read_text() for flag in _INT8_CPU_FLAGS):
        description += ", int8 dot products"
    return description


def diagnose_environment() -> list[Finding]:
    """Check Python, the CPU, onnxruntime and, if onnxruntime-gpu is installed, its dependencies."""
    findings = [Finding("Python", platform.python_version()), Finding("CPU", _describe_cpu())]
    wheels = get_installed_wheels()
    try:
        wheel_name = next(iter(wheels), "onnxruntime")
        findings.append(Finding(wheel_name, import_onnxruntime().__version__))
    except DeviceError as error:
        findings.append(Finding("onnxruntime", "unusable", str(error)))
    if "onnxruntime-gpu" in wheels:
        findings += diagnose_gpu(wheels["onnxruntime-gpu"])
        findings.append(Finding("TensorRT", _describe_tensorrt()))
    elif gpu_names := list_gpu_names():
        advice = _JETPACK_6_ADVICE if is_jetpack_6() else "to predict on it, install zsl with [gpu]"
        findings.append(Finding("GPU", f"{gpu_names[0]}; {advice}"))
    if openvino.is_plugin_installed():
        findings.append(Finding("OpenVINO", _describe_openvino()))
    return findings


def create_device_error(device: str, cause: object) -> DeviceError:
    """Return an error that gives `cause` and every finding that has a fix."""
    diagnosis = " ".join(
        f"{finding.subject}: {finding.state}. {finding.fix}"
        for finding in diagnose_environment()
        if finding.fix
    )
    return DeviceError(
        f"Device {device!r} cannot be used: {cause}. {diagnosis or 'See `zsl doctor`.'}"
    )
