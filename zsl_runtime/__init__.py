"""Runs zsl bundles with numpy, Pillow and onnxruntime: no PyTorch and no network."""

import os

# onnxruntime reads this once, when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from zsl_runtime.errors import (
    BundleError,
    DeviceError,
    InputError,
    ZslError,  # noqa: E402
)
from zsl_runtime.evaluation.evaluator import (
    Evaluation,
    evaluate,  # noqa: E402
)
from zsl_runtime.predictor import Predictor  # noqa: E402
from zsl_runtime.results import (
    Prediction,
    Predictions,  # noqa: E402
)

__version__ = "0.1.0"
__all__ = [
    "BundleError",
    "DeviceError",
    "Evaluation",
    "InputError",
    "Prediction",
    "Predictions",
    "Predictor",
    "ZslError",
    "evaluate",
]
