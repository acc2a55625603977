"""Adding classes by name with a text encoder from outside the bundle."""

import dataclasses
import zlib

import numpy as np
import pytest

from zsl_runtime import InputError, Predictor
from zsl_runtime.bundle.class_bank import ClassBank
from zsl_runtime.bundle.manifest import DescriptionSource, TextEncoderSpec
from zsl_runtime.preprocessing.descriptions import encode_descriptions
from zsl_runtime.preprocessing.text import l2_normalize

SPEC = TextEncoderSpec(name="example/encoder", window=8, pad_id=0, name_prompt="a {}")
SOURCE = DescriptionSource(kind="names", dim=8, text_encoder=SPEC)


def create_encoder(seed=0, dim=8):
    def encode_texts(texts):
        seeds = [[seed, zlib.crc32(text.encode())] for text in texts]
        vectors = [np.random.default_rng(value).random(dim, np.float32) for value in seeds]
        return l2_normalize(np.stack(vectors))

    return encode_texts


@pytest.fixture
def bundle(predictor):
    """The table bundle, as if its classes were described by name through `create_encoder()`."""
    names = predictor.classes
    descriptions = encode_descriptions(SOURCE, names, names, lambda _: create_encoder())
    entries = [
        dataclasses.replace(entry, description=description)
        for entry, description in zip(predictor.bundle.bank.classes, descriptions, strict=True)
    ]
    bundle = predictor.bundle.replace_manifest(sources=[SOURCE])
    return dataclasses.replace(bundle, bank=ClassBank(entries))


def test_add_class_uses_given_text_encoder(bundle):
    with pytest.raises(InputError, match="which it does not hold"):
        Predictor(bundle).add_class("okapi")
    predictor = Predictor(bundle, text_encoder=lambda _: create_encoder())
    predictor.add_class("okapi")
    (expected,) = create_encoder()(["a okapi"])
    assert predictor.bundle.bank.classes[-1].description == pytest.approx(expected)
    assert not predictor.info()["holds_text_encoder"]


@pytest.mark.parametrize("options", [{"seed": 1}, {"dim": 9}])
def test_add_class_refuses_different_text_encoder(bundle, options):
    predictor = Predictor(bundle, text_encoder=lambda _: create_encoder(**options))
    with pytest.raises(InputError, match="does not reproduce.*'example/encoder'"):
        predictor.add_class("okapi")
