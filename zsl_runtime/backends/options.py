"""The options that say where and how a bundle's encoder runs."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from zsl_runtime.errors import InputError

Device = Literal["auto", "cpu", "cuda", "tensorrt", "openvino", "coreml"]
DecoderName = Literal["pillow", "nvimgcodec"]


@dataclass(frozen=True)
class BackendOptions:
    """The arguments of `Predictor` that have the same names. An invalid one raises InputError."""

    device: Device = "auto"
    threads: int = 1
    batch_size: int | None = None
    decoder: DecoderName = "pillow"
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        _check_choice("device", self.device, get_args(Device))
        _check_choice("decoder", self.decoder, get_args(DecoderName))
        size = self.batch_size
        if size is None:
            return
        if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
            raise InputError(f"batch_size must be an integer of at least 1, not {size!r}.")


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(
            f"The {name} must be {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}."
        )
