"""Intel's OpenVINO plugin for onnxruntime.

Unlike the package `openvino`, it has no telemetry: its libraries do not link a socket function.
"""

import importlib
import importlib.util
from functools import cache
from typing import Any

from zsl_runtime.backends.sessions import import_onnxruntime
from zsl_runtime.errors import DeviceError

INSTALL_ADVICE = (
    "run `pip install '.[cpu,openvino]'` in a clone of zsl. That plugin supports only Intel "
    "processors; for other x86-64 CPUs, replace onnxruntime with onnxruntime-openvino"
)
_PLUGIN_MODULE = "onnxruntime_ep_openvino"
_DEVICE_TYPES = ("GPU", "CPU")  # in order of preference


def is_plugin_installed() -> bool:
    """Return whether the plugin's package is installed."""
    return importlib.util.find_spec(_PLUGIN_MODULE) is not None


def get_device_type(plugin_device: Any) -> str:
    """Return "GPU" for the device that OpenVINO calls "GPU.1", and likewise for others."""
    return plugin_device.ep_metadata.get("ov_device", "").partition(".")[0]


@cache
def _register_plugin() -> str:
    """Register the plugin's library, and return the name of its provider."""
    onnxruntime = import_onnxruntime()
    try:
        plugin = importlib.import_module(_PLUGIN_MODULE)
        onnxruntime.register_execution_provider_library("zsl_openvino", plugin.get_library_path())
    except Exception as error:  # onnxruntime's errors share no base class
        raise DeviceError(f"the OpenVINO plugin cannot be loaded: {error}") from error
    return plugin.get_ep_name()


def find_plugin_device() -> Any:
    """Return the `OrtEpDevice` of an Intel GPU or else an Intel CPU, or None.

    Raises:
        DeviceError: The plugin is installed, but cannot be loaded.
    """
    if not is_plugin_installed():
        return None
    provider_name = _register_plugin()
    devices = [
        device
        for device_type in _DEVICE_TYPES
        for device in import_onnxruntime().get_ep_devices()
        if device.ep_name == provider_name and get_device_type(device) == device_type
    ]
    return devices[0] if devices else None
