"""Fits zero-shot classifiers in PyTorch."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from zsl_runtime.errors import import_optional

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if find_spec("torch") is None:
    import_optional("torch", "train,cpu", "Training or exporting")

__all__ = ["Run", "ZeroShotClassifier", "load_text_encoder", "train"]

if TYPE_CHECKING:
    from zsl_train.api import train
    from zsl_train.encoders.text_loader import load_text_encoder
    from zsl_train.estimator import ZeroShotClassifier
    from zsl_train.run import Run
else:
    _MODULE_NAMES = {
        "Run": "run",
        "ZeroShotClassifier": "estimator",
        "load_text_encoder": "encoders.text_loader",
        "train": "api",
    }

    def __getattr__(name: str) -> object:
        """Import a public name at its first use: a report needs no torch, nor training sklearn."""
        if name not in _MODULE_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
