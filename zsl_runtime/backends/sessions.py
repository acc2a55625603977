"""onnxruntime sessions that raise an error instead of falling back to another device."""

import contextlib
import ctypes
import io
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from zsl_runtime.backends.compatibility import AFFECTED_VERSIONS, limit_split_outputs
from zsl_runtime.errors import BundleError, DeviceError
from zsl_runtime.utils.concurrency import ForkSafeLock, register_fork_handler

CPU_PROVIDER = "CPUExecutionProvider"
_LOG_SEVERITY_ERROR = 3
_LOG_SEVERITY_FATAL = 4


class Provider(NamedTuple):
    """An execution provider. A plugin's provider also needs its `OrtEpDevice`."""

    name: str
    options: dict[str, str]
    plugin_device: Any = None


def get_installed_wheels() -> dict[str, str]:
    """Return the version of each installed onnxruntime distribution, by name."""
    versions = {}
    for name in ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


@cache
def import_onnxruntime() -> ModuleType:
    """Import onnxruntime with telemetry off, or raise a DeviceError that gives the fix."""
    if len(wheels := get_installed_wheels()) > 1:
        raise DeviceError(
            f"{' and '.join(wheels)} are both installed, and overwrite each other. Run "
            f"`pip uninstall -y {' '.join(wheels)}`, then install only one of them."
        )
    try:
        import onnxruntime
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"onnxruntime cannot be imported ({error}). In a clone of zsl, run "
            "`pip install '.[cpu]'`, or `'.[gpu]'` for an NVIDIA GPU; `zsl doctor` says more."
        ) from error
    onnxruntime.disable_telemetry_events()  # Windows builds ignore ORT_DISABLE_TELEMETRY
    return onnxruntime


def preload_cuda_libraries() -> None:
    """Load CUDA and cuDNN from NVIDIA's wheels, if this build of onnxruntime can."""
    onnxruntime = import_onnxruntime()
    if hasattr(onnxruntime, "preload_dlls"):
        # It prints its failures, which `zsl doctor` explains better.
        with contextlib.redirect_stdout(io.StringIO()):
            onnxruntime.preload_dlls()


def _configure_providers(
    options: Any, providers: tuple[Provider, ...]
) -> list[tuple[str, dict[str, str]]] | None:
    """Return the `providers` argument of `InferenceSession`. A plugin goes into `options`."""
    if providers:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if providers[0].plugin_device:
            options.add_provider_for_devices([providers[0].plugin_device], providers[0].options)
            return None
    options_by_name = {provider.name: provider.options for provider in providers}
    return list((options_by_name | {CPU_PROVIDER: {}}).items())


class OnnxSession:
    """One ONNX graph, called with arrays by name. Threads may share one.

    Args:
        content: A serialised graph that has passed `validate_graph`.
        name: Names the graph in messages.
        threads: The number of threads that one call may use.
        providers: Providers in order of preference; none means the CPU. The first must be used.
        fixed_batch_size: Fixes the graph's `batch` dimension.
        optimize: Apply onnxruntime's graph optimisations.

    Attributes:
        is_stale: The session was inherited through a fork, and may hang if it is called.
    """

    def __init__(
        self,
        content: bytes,
        name: str,
        *,
        threads: int = 1,
        providers: tuple[Provider, ...] = (),
        fixed_batch_size: int | None = None,
        optimize: bool = True,
    ) -> None:
        ort = import_onnxruntime()
        self._name = name
        self._error_type = DeviceError if providers else BundleError
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        # A GPU library that fails to load is reported only in the log.
        options.log_severity_level = _LOG_SEVERITY_ERROR if providers else _LOG_SEVERITY_FATAL
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Threads may spin between operators, but must leave the cores to decoders between calls.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if fixed_batch_size:
            options.add_free_dimension_override_by_name("batch", fixed_batch_size)
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            if ort.__version__ in AFFECTED_VERSIONS:
                content = limit_split_outputs(content)
            self.session = ort.InferenceSession(
                content,
                options,
                _configure_providers(options, providers),
                enable_fallback=0,
                read_config_from_model=0,
            )
        except Exception as error:  # onnxruntime's errors share no base class
            raise self._error_type(f"{name} cannot be loaded: {error}") from error
        self.is_stale = False
        self._has_thread_pool = threads > 1 or bool(providers)
        self._active_calls: list[None] = []  # a counter whose updates are atomic
        _live_sessions.add(self)
        self.session.disable_fallback()
        if providers:
            self._check_provider_is_used(providers[0].name)
        self._input_names = [value.name for value in self.session.get_inputs()]

    def _check_provider_is_used(self, provider_name: str) -> None:
        if provider_name not in self.session.get_providers():
            raise DeviceError(f"onnxruntime could not start its {provider_name}")
        # A provider that refuses every node is still listed. Only 1.24 and later can tell.
        if hasattr(self.session, "get_provider_graph_assignment_info"):
            subgraphs = self.session.get_provider_graph_assignment_info()
            if provider_name not in {subgraph.ep_name for subgraph in subgraphs}:
                raise DeviceError(f"{provider_name} supports no operator of this model")

    def __call__(self, **arrays: np.ndarray) -> list[np.ndarray]:
        """Return the graph's outputs. Arrays that are not among its inputs are ignored."""
        self._active_calls.append(None)
        try:
            return self.session.run(None, {name: arrays[name] for name in self._input_names})
        except Exception as error:
            raise self._error_type(f"{self._name} cannot be run: {error}") from error
        finally:
            self._active_calls.pop()

    def detach_after_fork(self) -> None:
        """In a forked child, mark the session as stale if it depends on the parent's threads."""
        if self._has_thread_pool or self._active_calls:
            self.is_stale = True
            # The destructor would wait forever for those threads. Only a leaked reference also
            # prevents it from running when the interpreter exits.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.session))


def _detach_sessions() -> None:
    for session in _live_sessions:
        session.detach_after_fork()


_live_sessions: WeakSet[OnnxSession] = WeakSet()
register_fork_handler(_detach_sessions)


class SessionCache:
    """The CPU sessions of a bundle's graphs, each created on first use and again if it is stale.

    Args:
        files: The bundle's members by name.
        location: Names the bundle in messages.
        threads: The thread count of a multithreaded session.
    """

    def __init__(self, files: Mapping[str, bytes], location: str, threads: int) -> None:
        self.files = files
        self.location = location
        self._threads = threads
        self._sessions: dict[tuple[str, int], OnnxSession] = {}
        self._lock = ForkSafeLock()

    def get_session(self, name: str, *, multithreaded: bool = False) -> OnnxSession:
        """Return the session of `<name>.onnx`."""
        threads = self._threads if multithreaded else 1
        with self._lock:
            session = self._sessions.get((name, threads))
            if session is None or session.is_stale:
                self._sessions[name, threads] = OnnxSession(
                    self.files[f"{name}.onnx"], f"{self.location}: {name}.onnx", threads=threads
                )
            return self._sessions[name, threads]
