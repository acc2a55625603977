"""PyTorch's text model as the text encoder of a bundle that does not hold one."""

import os

from zsl_runtime.bundle.manifest import TextEncoderSpec
from zsl_runtime.classes.text_encoders import TextEncoderLoader
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.text import TextEncoder
from zsl_runtime.utils.files import PathLike
from zsl_train.encoders.image import DEFAULT_VISION_LANGUAGE_ENCODER
from zsl_train.encoders.text import DEFAULT_TEXT_ENCODER, load_text_model

# A bundle may come from anyone, so it cannot make zsl download or open any other model.
_DEFAULT_MODELS = (DEFAULT_TEXT_ENCODER, DEFAULT_VISION_LANGUAGE_ENCODER)


def load_text_encoder(name: PathLike | None = None) -> TextEncoderLoader:
    """Return the `text_encoder` argument of `Predictor`. The model loads when it is first needed.

    Args:
        name: A Hugging Face model or a local directory. By default, the model that the bundle
            names, if that is one of zsl's default models.
    """

    def load_encoder(spec: TextEncoderSpec) -> TextEncoder:
        if name is None and spec.name not in _DEFAULT_MODELS:
            raise InputError(
                f"The model's text encoder is {spec.name!r}, which zsl does not load unasked. "
                "Name it with --text-encoder NAME_OR_DIR (in Python: load_text_encoder(name))."
            )
        return load_text_model(spec.name if name is None else os.fspath(name)).create_encoder(spec)

    return load_encoder
