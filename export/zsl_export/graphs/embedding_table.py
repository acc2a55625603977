"""Storage of a text encoder's token embeddings in fp16. They can be most of its weights."""

import copy

from torch import Tensor, nn
from torch.nn.functional import embedding

from zsl_train.encoders.text import TextModel


class _HalfEmbedding(nn.Module):
    """An embedding whose table is fp16 and whose output is fp32."""

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach().half())

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight).float()


def convert_embeddings_to_fp16(model: TextModel) -> TextModel:
    """Return a copy of `model` with fp16 token embeddings. It shares all other weights."""
    table = model.model.get_input_embeddings()
    if type(table) is not nn.Embedding:  # a subclass may do more than look rows up
        return model
    replacements: dict[int, object] = {id(weight): weight for weight in model.parameters()}
    replacements[id(table)] = _HalfEmbedding(table.weight)
    return copy.deepcopy(model, replacements)
