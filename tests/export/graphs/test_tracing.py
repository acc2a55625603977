import onnx
import pytest

from tests.support.vision_language import write_tiny_vision_language_model
from zsl_export.graphs.tracing import trace_encoder
from zsl_runtime import InputError
from zsl_train.encoders.image import ImageEncoder


def test_encoder_over_protobuf_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 1000)
    with pytest.raises(InputError, match="at most 2 GiB"):
        trace_encoder(ImageEncoder(write_tiny_vision_language_model(tmp_path)))
