"""The settings that all methods have, and parsing of `--set KEY=VALUE`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from zsl_runtime.bundle.manifest import Gate
from zsl_runtime.errors import InputError
from zsl_runtime.utils.names import format_names, format_suggestion

Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]
Scaling = Literal["unit", "range", "sphere", "raw"]
Grid = dict[str, Sequence[Any]]  # the candidate values of settings that vary together


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings that every method has. `--set KEY=VALUE` fixes any of them.

    Attributes:
        SEARCH: The grids that validation searches, one after another.
        PAPER: The settings that `--set preset=paper` stands for.
        TEXT_DEFAULTS: The initial values of the settings that need a `text_alignment`.
    """

    SEARCH: ClassVar[list[Grid]] = [{"power": (1.0, 0.75, 0.5)}]
    PAPER: ClassVar[dict[str, Any]] = {}
    TEXT_DEFAULTS: ClassVar[dict[str, float]] = {"text_weight": 0.25}

    gate: Gate = "raw"
    reject_rate: Annotated[float, Meta(ge=0, le=0.5)] = 0.02
    # The fraction of unseen-class samples in deployment, for which γ is calibrated.
    unseen_share: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    folds: Count | None = None
    select: Literal["h", "zsl"] = "h"
    keep_samples: bool = False
    scaling: Scaling = "unit"
    power: Positive = 1.0  # the exponent of non-negative attributes
    source_weights: tuple[NonNegative, ...] = ()
    text_weight: NonNegative | UnsetType = UNSET  # of the text prior; unset if there can be none


def parse_settings(
    config_type: type[Config], settings: Mapping[str, object]
) -> tuple[Config, set[str]]:
    """Convert a user's settings, whose values may be strings or numpy scalars, to a config.

    Returns:
        The config, and the names of the settings that validation must not search.

    Raises:
        InputError: A setting is unknown or has an invalid value.
    """
    values = {key.strip().lower().replace("-", "_"): value for key, value in settings.items()}
    if "preset" in values:
        if values.pop("preset") != "paper" or not config_type.PAPER:
            raise InputError("The only preset is 'paper', and only the iterative methods have it.")
        values = config_type.PAPER | values
    source_weights = values.get("source_weights")
    if isinstance(source_weights, str):
        values["source_weights"] = source_weights.split(",")
    field_names = config_type.__struct_fields__
    for key in values:
        if key not in field_names:
            raise InputError(
                f"This method has no setting {key!r}.{format_suggestion(key, field_names)} "
                f"Its settings are {format_names(field_names, 40)}."
            )
    builtin_values = {
        key: value.item() if hasattr(value, "item") else value for key, value in values.items()
    }
    try:
        return msgspec.convert(builtin_values, config_type, strict=False), set(values)
    except msgspec.ValidationError as error:
        raise InputError(f"A setting has an invalid value: {error}.") from error
