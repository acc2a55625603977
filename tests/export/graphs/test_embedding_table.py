import torch

from tests.support.vision_language import write_tiny_vision_language_model
from zsl_export.graphs.embedding_table import convert_embeddings_to_fp16
from zsl_train.encoders.text import TextModel


def test_fp16_embeddings_keep_vectors_and_original_model(tmp_path):
    model = TextModel(write_tiny_vision_language_model(tmp_path))
    converted = convert_embeddings_to_fp16(model)
    ids = torch.arange(64).view(2, 32) % 40
    mask = torch.ones_like(ids)
    assert converted.model.get_input_embeddings().weight.dtype == torch.float16
    assert model.model.get_input_embeddings().weight.dtype == torch.float32
    torch.testing.assert_close(converted(ids, mask), model(ids, mask), atol=5e-3, rtol=0)
