"""Networks of linear layers, and the base class of the methods that store them."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from typing_extensions import Self

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_train.core.config import Config
from zsl_train.core.method import Method
from zsl_train.core.tensor_module import select_by_prefix


def create_linear(input_dim: int, output_dim: int, *, bias: bool = True) -> nn.Linear:
    """Return a layer on the CPU, with Xavier-normal weights and a zero bias."""
    # Sampled in the stored layout, so that a seed gives the same weights in every release.
    weight = nn.init.xavier_normal_(torch.empty(input_dim, output_dim)).T
    return _copy_to_linear(weight, torch.zeros(output_dim) if bias else None)


def apply_with_float32_bias(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Return `layer(inputs)` in float32. Under autocast, only the product is bfloat16."""
    return linear(inputs, layer.weight) + layer.bias


def _copy_to_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    output_dim, input_dim = weight.shape
    # On the meta device, the default initialisation consumes no random numbers.
    layer = nn.Linear(input_dim, output_dim, bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer


class Network(nn.Module):
    """Named linear layers. A subclass declares them and defines what they compute.

    Attributes:
        STORED_KEYS: The key in a run directory of each layer's weight, if the network is stored.
            The key of its bias has the suffix `_bias`.
    """

    STORED_KEYS: ClassVar[Mapping[str, str]] = {}

    def __init__(self, **layers: nn.Linear | None) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Self:
        """Return a frozen copy of the network with this `state`. An absent layer is None."""
        layers: dict[str, nn.Linear | None] = dict.fromkeys(cls.STORED_KEYS)
        for name in layers:
            if f"{name}.weight" in state:
                layers[name] = _copy_to_linear(state[f"{name}.weight"], state.get(f"{name}.bias"))
        return cls(**layers).requires_grad_(False)


class NetworkMethod(Method):
    """A method whose tensors include `state_dict(prefix="<attribute>.")` of some networks.

    A run directory holds each weight as (inputs, outputs), the transpose of `nn.Linear`'s.

    Attributes:
        NETWORK_TYPES: The type of each network attribute. It is set only if it has tensors.
    """

    NETWORK_TYPES: ClassVar[Mapping[str, type[Network]]] = {}

    def __init__(
        self, config: Config, sources: Sequence[DescriptionSource], tensors: Mapping[str, Tensor]
    ) -> None:
        buffers = {name: tensor for name, tensor in tensors.items() if "." not in name}
        super().__init__(config, sources, buffers)
        for name, network_type in self.NETWORK_TYPES.items():
            if state := select_by_prefix(tensors, f"{name}."):
                self.add_module(name, network_type.from_state_dict(state))

    def to_stored(self) -> dict[str, Tensor]:
        """Return the tensors by their stored keys, in their stored layout."""
        keys = self._get_parameter_keys()
        return {
            keys.get(name, name): _transpose_if_weight(name, tensor)
            for name, tensor in super().to_stored().items()
        }

    @classmethod
    def rename_stored(cls, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors of `to_stored` by the names and in the layout of `state_dict`."""
        names = {key: name for name, key in cls._get_parameter_keys().items()}
        tensors = {
            names.get(key, key): value for key, value in super().rename_stored(stored).items()
        }
        return {name: _transpose_if_weight(name, tensor) for name, tensor in tensors.items()}

    @classmethod
    def _get_parameter_keys(cls) -> dict[str, str]:
        """Return the stored key of each parameter, by its name in `state_dict`."""
        keys = {}
        for network_name, network_type in cls.NETWORK_TYPES.items():
            for layer_name, key in network_type.STORED_KEYS.items():
                keys[f"{network_name}.{layer_name}.weight"] = key
                keys[f"{network_name}.{layer_name}.bias"] = f"{key}_bias"
        return keys


def _transpose_if_weight(name: str, tensor: Tensor) -> Tensor:
    return tensor.T if name.endswith(".weight") else tensor
