"""PyTorch's text model as a bundle's text encoder."""

import pytest

from zsl_runtime import InputError
from zsl_runtime.bundle.manifest import TextEncoderSpec
from zsl_train import load_text_encoder


def test_load_text_encoder_refuses_model_that_only_the_bundle_names(tmp_path):
    spec = TextEncoderSpec(name=str(tmp_path), window=8, pad_id=0, name_prompt="{}")
    with pytest.raises(InputError, match="does not load unasked"):
        load_text_encoder()(spec)
