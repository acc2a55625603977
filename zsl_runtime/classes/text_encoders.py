"""Verification of a text encoder that comes from outside the bundle."""

from collections.abc import Callable

import numpy as np

from zsl_runtime.bundle.manifest import DescriptionSource, TextEncoderSpec
from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.preprocessing.descriptions import encode_descriptions
from zsl_runtime.preprocessing.text import TextEncoder

TextEncoderLoader = Callable[[TextEncoderSpec], TextEncoder]
_MAX_VERIFIED_CLASSES = 4
_MIN_COSINE = 0.999


def load_verified_encoder(
    loader: TextEncoderLoader, pipeline: Pipeline, source: DescriptionSource
) -> TextEncoder:
    """Return the encoder that `loader` gives for `source`.

    A bundle stores no texts, so the values of a "text" source cannot be verified, only its
    dimension. A "names" source must reproduce a stored description.

    Raises:
        InputError: The encoder differs from the one that the model was trained with.
    """
    assert source.text_encoder
    encoder = loader(source.text_encoder)
    entries = [entry for entry in pipeline.bank.classes if entry.info.described]
    entries = entries[:_MAX_VERIFIED_CLASSES] if source.kind == "names" else []
    names = [entry.info.name for entry in entries] or ["text"]
    actual = encode_descriptions(source, names, names, lambda _: encoder)
    is_same = actual.shape[1] == source.dim
    if is_same and entries:
        sources = pipeline.manifest.sources
        start = sum(other.dim for other in sources[: sources.index(source)])
        expected = np.stack([entry.description[start : start + source.dim] for entry in entries])
        # One match is proof, and a class may have been described under another spelling.
        is_same = (actual * expected).sum(axis=1).max() > _MIN_COSINE
    if not is_same:
        raise InputError(
            "The text encoder does not reproduce the model's stored descriptions. Use the one "
            f"that the model was trained with, {source.text_encoder.name!r}."
        )
    return encoder
