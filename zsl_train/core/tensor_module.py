"""Modules whose whole state is named tensors."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

_EXACT_PREFIX = "exact_"


def add_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return `tensors` with `prefix` before each key."""
    return {prefix + key: tensor for key, tensor in tensors.items()}


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose keys start with `prefix`, with the prefix removed."""
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


class TensorModule(nn.Module):
    """A module whose whole state is named tensors, so that it is saved as just those.

    Floating-point tensors are converted to float32, unless their name starts with `exact_`. That
    prefix marks state for later updates, which no graph uses.

    Attributes:
        STORED_KEYS: The key in a run directory of each tensor that is not stored under its own
            name. Keys are released data: a renamed tensor needs an entry here. A subclass extends
            its parent's map.
        OPTIONAL_TENSORS: The tensors that are None if they are not given.
    """

    STORED_KEYS: ClassVar[Mapping[str, str]] = {}
    OPTIONAL_TENSORS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in self.OPTIONAL_TENSORS:
            self.register_buffer(name, None)
        for name, tensor in tensors.items():
            is_float32 = tensor.is_floating_point() and not name.startswith(_EXACT_PREFIX)
            buffer = tensor.detach().to(torch.float32 if is_float32 else tensor.dtype, copy=True)
            self.register_buffer(name, buffer.contiguous())

    def to_stored(self) -> dict[str, Tensor]:
        """Return the tensors by their stored keys."""
        return {
            self.STORED_KEYS.get(name, name): tensor for name, tensor in self.state_dict().items()
        }

    @classmethod
    def rename_stored(cls, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors of `to_stored` by their attribute names."""
        names = {key: name for name, key in cls.STORED_KEYS.items()}
        return {names.get(key, key): tensor for key, tensor in stored.items()}
