"""Detection of sentinels: the values, such as -9999, that a logger writes for a missing reading."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.readers.cells import MAX_VALUE
from zsl_runtime.utils.names import normalize_name

log = logging.getLogger(__name__)

_NINES = [
    10.0**digit_count - deficit for digit_count in range(3, 11) for deficit in (1, 0.1, 0.01, 0.001)
]
_INTEGER_LIMITS = [32767, 32768, 65535, 2**31 - 1, 2**32 - 1, 3276.7, 3276.8, 6553.5]
_MAGNITUDES = np.array([*_NINES, *_INTEGER_LIMITS, 999.25, 8888], np.float32)
SENTINELS = np.concatenate([_MAGNITUDES, -_MAGNITUDES, np.float32([-99, -99.9, -99.99])])

# The gap from a sentinel to the nearest reading exceeds both of these.
_MIN_GAP_TO_RANGE_RATIO = 0.5
_MIN_GAP_TO_MAGNITUDE_RATIO = 0.1
# A gap of this many central ranges always suffices.
_MAX_GAP_TO_RANGE_RATIO = 10
# A frequent value in a column with few levels is a state of a discrete signal.
_MAX_DISCRETE_LEVELS = 8
_MIN_STATE_FRACTION = 0.1
_MIN_CLASS_SIGNATURE_FRACTION = 0.9
_MIN_CLASS_SIGNATURE_ROWS = 5
_MAX_NAMED_ROWS = 10


def _is_candidate(values: np.ndarray) -> np.ndarray:
    return np.isin(values, SENTINELS) | (np.isfinite(values) & (np.abs(values) > MAX_VALUE))


def _find_column_sentinels(values: np.ndarray) -> np.ndarray:
    """Return a mask of the conventional sentinels that are far from all other `values`."""
    is_candidate = _is_candidate(values)
    readings = values[~is_candidate & np.isfinite(values)]
    if not len(readings):
        return np.zeros(len(values), bool)
    low = float(readings.min())
    high = float(readings.max())
    candidates = values[is_candidate].astype(np.float64)
    gaps = np.maximum(low - candidates, candidates - high)
    has_impossible_sign = (candidates < 0) & (low >= 0)
    central_range = np.ptp(np.percentile(readings, [1, 99]))  # one outlier does not widen it
    min_gap = min(_MIN_GAP_TO_RANGE_RATIO * (high - low), _MAX_GAP_TO_RANGE_RATIO * central_range)
    is_far = has_impossible_sign | (gaps > min_gap)
    is_far &= gaps > _MIN_GAP_TO_MAGNITUDE_RATIO * np.abs(candidates)
    if is_candidate.mean() > _MIN_STATE_FRACTION:
        level_count = len(np.unique(readings))
        if level_count <= min(_MAX_DISCRETE_LEVELS, len(readings) // 2):
            is_far &= (candidates < 0) | (candidates > MAX_VALUE)
    is_candidate[is_candidate] = is_far
    return is_candidate


def find_sentinels(features: np.ndarray) -> dict[int, np.ndarray]:
    """Map each column of `features` that has sentinels to a mask of their rows. NaN is ignored."""
    if not features.size:
        return {}
    extremes = np.stack([np.fmin.reduce(features), np.fmax.reduce(features)])
    masks = {
        column: _find_column_sentinels(features[:, column])
        for column in np.flatnonzero(_is_candidate(extremes).any(axis=0)).tolist()
    }
    return {column: mask for column, mask in masks.items() if mask.any()}


def encode_labels(labels: Sequence[str]) -> np.ndarray:
    """Return each label's class index. Labels that match as names share an index."""
    indices_by_key: dict[str, int] = {}
    indices = {
        label: indices_by_key.setdefault(normalize_name(label), len(indices_by_key))
        for label in dict.fromkeys(labels)
    }
    return np.fromiter(map(indices.__getitem__, labels), np.int64, len(labels))


class RowNames(NamedTuple):
    """What a message needs to name a cell of a feature matrix.

    Attributes:
        location: The file or the argument.
        row_numbers: The number that the user sees for each row.
        column_names: The name of each column; empty if they have none.
    """

    location: str
    row_numbers: np.ndarray
    column_names: Sequence[str] = ()


def _describe_rows(features: np.ndarray, masks: dict[int, np.ndarray], names: RowNames) -> str:
    """Return the count and the first numbers of the rows in `masks`, and one of the values."""
    rows = np.flatnonzero(np.any(list(masks.values()), axis=0))
    column = next(column for column, mask in masks.items() if mask[rows[0]])
    column_name = repr(names.column_names[column]) if names.column_names else column + 1
    numbers = ", ".join(map(str, names.row_numbers[rows[:_MAX_NAMED_ROWS]]))
    if len(rows) > _MAX_NAMED_ROWS:
        numbers += f" and {len(rows) - _MAX_NAMED_ROWS:,} more"
    noun = "row" if len(rows) == 1 else "rows"
    return (
        f"{len(rows):,} {noun} with a sentinel value, such as {features[rows[0], column]:g} in "
        f"column {column_name} ({noun} {numbers})"
    )


def _find_class_signatures(
    sentinel_mask: np.ndarray, values: np.ndarray, class_indices: np.ndarray
) -> np.ndarray:
    """Return a mask of the sentinels that fill a class, as those of a saturated sensor do."""
    is_valid = sentinel_mask & (np.abs(values) <= MAX_VALUE)
    row_counts = np.bincount(class_indices)
    min_counts = np.maximum(_MIN_CLASS_SIGNATURE_FRACTION * row_counts, _MIN_CLASS_SIGNATURE_ROWS)
    return is_valid & (np.bincount(class_indices, is_valid) >= min_counts)[class_indices]


def filter_sentinel_rows(
    features: np.ndarray, labels: Sequence[str], names: RowNames
) -> tuple[np.ndarray, str]:
    """Return the indices of the rows to train on, and the logged message about the others.

    Raises:
        InputError: If no row of a class would remain.
    """
    masks = find_sentinels(features)
    if not masks:
        return np.arange(len(features)), ""
    class_indices = encode_labels(labels)
    signatures = {
        column: signature
        for column, mask in masks.items()
        if (signature := _find_class_signatures(mask, features[:, column], class_indices)).any()
    }
    if signatures:
        log.warning(
            "%s: kept %s, because the value fills a class, as in a sensor fault. If it marks "
            "missing readings, remove those rows or that column.",
            names.location,
            _describe_rows(features, signatures, names),
        )
    masks |= {column: masks[column] & ~signature for column, signature in signatures.items()}
    is_skipped = np.any(list(masks.values()), axis=0)
    if not is_skipped.any():
        return np.arange(len(features)), ""
    description = _describe_rows(features, masks, names)
    if (is_lost := ~np.isin(class_indices, class_indices[~is_skipped])).any():
        label = labels[int(is_lost.argmax())]
        raise InputError(
            f"{names.location}: it has {description}, and the class {label!r} "
            "has no other rows. Fill in the values, or remove the class or the column."
        )
    message = f"{names.location}: skipped {description}."
    log.warning("%s", message)
    return np.flatnonzero(~is_skipped), message


def log_sentinel_rows(features: np.ndarray, names: RowNames) -> None:
    """Warn of the test rows that have sentinels, which are evaluated like any other."""
    if masks := find_sentinels(features):
        description = _describe_rows(features, masks, names)
        log.warning("%s: the test samples include %s.", names.location, description)
