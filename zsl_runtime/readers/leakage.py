"""Detection of the numeric columns that are not measurements, and would leak the label.

The values decide. A column's name matters where a sensor could have the same values: a ramp
without noise is also a clock's sequence.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import numpy as np

from zsl_runtime.readers.cells import is_index_or_time_header
from zsl_runtime.utils.names import normalize_name


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


_LABEL_WORDS = frozenset(
    _split_words("anomaly attack category class diagnosis failure fault faulty idv label target")
)
_RUN_WORDS = frozenset(
    _split_words("batch episode experiment id lot recording replicate run serial session trial")
)
_NUMBER_WORDS = frozenset(_split_words("# idx index no nr num number"))
_CLOCK_NAMES = frozenset(_split_words("clock counter elapsed seconds t tick ticks uptime"))
_COUNTER_NAMES = frozenset(_split_words("idx index row sample"))
_MEASUREMENT_WORDS = frozenset(
    _split_words(
        "altitude amps angle bar battery celsius charge concentration conductivity current degc "
        "density depth displacement distance drift energy flow force fouling frequency gear heat "
        "height humidity kg kpa kw kwh length level load mass mm moisture ph position power press "
        "pressure psi pump ramp resistance rpm sensor setpoint soc speed strain switch tank temp "
        "temperature thickness torque valve velocity vibration viscosity volt voltage volts volume "
        "wear weight"
    )
)

_PROBE_ROWS = 2048
_MIN_SEQUENCE_ROWS = 20
_MIN_CONSTANT_STEP_FRACTION = 0.9
_MIN_INCREASING_STEP_FRACTION = 0.8
_MIN_RESTART_TO_STEP_RATIO = 2.5
_MIN_CLASS_RATE_VARIANCE_FRACTION = 0.8
_MIN_LABEL_AGREEMENT = 0.98
_MAX_BOUNDARY_FRACTION = 0.05
_MIN_DENSE_ROWS = 100
_MAX_DENSE_STEP = 3
_MIN_CLASSES = 3
_MAX_SIGNAL_STATES = 4
_UNIX_TIME_RANGE = (9e8, 2.2e9)  # 1998 to 2039, in seconds

_LABEL_COPY_REASON = "a copy of the label, constant within each class"


def find_leaking_columns(
    names: Mapping[int, str],
    get_values: Callable[[int], np.ndarray],
    class_indices: np.ndarray,
    class_names: Collection[str],
) -> dict[int, str]:
    """Return the reason to skip each column that is a label, a run number, a counter or a clock.

    Args:
        names: The name of each numeric column.
        get_values: Returns a column's value in each training row, in the table's order. NaN is
            ignored.
        class_indices: Each training row's class.
        class_names: The distinct labels.
    """
    class_keys = {normalize_name(name) for name in class_names}
    stem_counts = Counter(tuple(_split_words(name)) for name in names.values())
    reasons = {}
    for column, name in names.items():
        words = _split_words(name)
        values = get_values(column)
        classes = class_indices
        if (is_absent := np.isnan(values)).any():
            values = values[~is_absent]
            classes = classes[~is_absent]
        is_label_name = not _LABEL_WORDS.isdisjoint(words) or normalize_name(name) in class_keys
        if len(values) < 2:
            continue
        if _is_label_copy(values, classes, words, is_label_name):
            reasons[column] = _LABEL_COPY_REASON
        elif reason := _classify_by_name(name, values, classes) or _classify_by_values(
            words, values, classes, is_numbered_channel=stem_counts[tuple(words)] > 1
        ):
            reasons[column] = reason
    copies = [column for column, reason in reasons.items() if reason == _LABEL_COPY_REASON]
    if len(copies) == len(names):  # data without noise
        return {}
    return reasons


def _is_integral(values: np.ndarray) -> bool:
    return not (values[:_PROBE_ROWS] % 1).any() and not (values % 1).any()


def _is_label_copy(
    values: np.ndarray, classes: np.ndarray, words: list[str], is_label_name: bool
) -> bool:
    """Return whether `values` are constant within each class and identify the class."""
    class_count = int(np.count_nonzero(np.bincount(classes)))
    probe_values = values[:: 1 + len(values) // _PROBE_ROWS]
    max_level_count = class_count + len(probe_values) // 2
    if len(values) < 2 * class_count or len(np.unique(probe_values)) > max_level_count:
        return False
    levels, level_indices = np.unique(values, return_inverse=True)
    pairs, counts = np.unique(classes * len(levels) + level_indices, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    modes = order[np.unique(pairs[order] // len(levels), return_index=True)[1]]
    if counts[modes].sum() < _MIN_LABEL_AGREEMENT * len(values):
        return False
    mode_count = len(np.unique(pairs[modes] % len(levels)))
    is_measurement_name = not _MEASUREMENT_WORDS.isdisjoint(words)
    if is_label_name and not is_measurement_name:
        return mode_count > 1
    if is_measurement_name and not is_label_name and class_count <= _MAX_SIGNAL_STATES:
        return False
    return mode_count == class_count >= _MIN_CLASSES


def _is_unix_time(values: np.ndarray) -> bool:
    low, high = _UNIX_TIME_RANGE
    smallest = values.min()
    return any(low * scale < smallest and values.max() < high * scale for scale in (1, 1e3))


def _is_run_name(words: list[str]) -> bool:
    last_words = words[-2:-1] if not _NUMBER_WORDS.isdisjoint(words[-1:]) else words[-1:]
    return not _RUN_WORDS.isdisjoint(last_words)


def _is_shuffled_clock(values: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether sorting by `values` puts the rows of each class in long blocks."""
    if np.count_nonzero(np.bincount(classes)) < _MIN_CLASSES:
        return False
    is_boundary = np.diff(classes[np.argsort(values, kind="stable")]) != 0
    has_long_blocks = bool(is_boundary.mean() < _MAX_BOUNDARY_FRACTION)
    return has_long_blocks and len(np.unique(values)) > len(values) / 2


def _is_row_counter(values: np.ndarray) -> bool:
    """Return whether `values` are distinct integers, too dense for that to be chance."""
    if not _is_integral(values):
        return False
    steps = np.diff(np.sort(values))
    is_dense = len(values) >= _MIN_DENSE_ROWS and steps.all() and steps.mean() < _MAX_DENSE_STEP
    return bool(is_dense or _has_constant_step(steps))


def _classify_by_name(name: str, values: np.ndarray, classes: np.ndarray) -> str | None:
    """Return the reason to skip a column whose name and values both suggest an id or a clock."""
    words = _split_words(name)
    if _is_run_name(words) and _is_integral(values) and np.unique(values).tolist() != [0, 1]:
        return "an id or a run number"
    if name.strip().lower() in _COUNTER_NAMES and _is_integral(values):
        return "a row counter"
    if name.strip().lower() not in _CLOCK_NAMES and not is_index_or_time_header(name):
        return None
    steps = np.diff(values)
    changes = steps[steps != 0]
    distinct_count = len(np.unique(values))
    if name.strip() == "T" and not _is_unix_time(values):  # also the symbol of temperature
        return None
    is_monotonic = (changes < 0).all() or (changes > 0).mean() > _MIN_INCREASING_STEP_FRACTION
    if (distinct_count > 2 and is_monotonic) or _is_unix_time(values):
        return "a clock or a counter"
    if _is_shuffled_clock(values, classes):
        return "a clock or a counter, in shuffled rows"
    return "an id" if distinct_count == len(values) and _is_integral(values) else None


def _has_constant_step(steps: np.ndarray) -> bool:
    median_step = np.median(steps)
    is_median = np.isclose(steps, median_step, rtol=0.01, atol=0)
    return bool(median_step and is_median.mean() > _MIN_CONSTANT_STEP_FRACTION)


def _is_increasing_between_restarts(steps: np.ndarray) -> bool:
    """Return whether nearly all `steps` are positive, and no negative one is as small as noise."""
    if np.count_nonzero(steps > 0) < _MIN_INCREASING_STEP_FRACTION * len(steps):
        return False
    is_restart = -steps[steps < 0] > _MIN_RESTART_TO_STEP_RATIO * np.median(steps[steps > 0])
    return bool(is_restart.all() or is_restart.mean() > _MIN_CONSTANT_STEP_FRACTION)


def _has_class_dependent_rate(steps: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether the class explains most of the increments' variance, unlike a clock's."""
    is_increment = (steps > 0) & (classes[1:] == classes[:-1])
    increments = steps[is_increment]
    step_classes = classes[1:][is_increment]
    if len(increments) < 3 * len(np.unique(classes)) or _has_constant_step(increments):
        return False
    means = np.bincount(step_classes, increments) / np.maximum(np.bincount(step_classes), 1)
    return bool(means[step_classes].var() > _MIN_CLASS_RATE_VARIANCE_FRACTION * increments.var())


def _is_run_number(values: np.ndarray, steps: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether integers count blocks of rows, through the table or within each class."""
    if not _is_integral(values):
        return False
    is_boundary = classes[1:] != classes[:-1]
    inner_changes = steps[~is_boundary & (steps != 0)]
    if is_boundary.sum() < _MIN_CLASSES - 1 or not steps[is_boundary].all():
        return False
    if (inner_changes < 0).any() or (steps == 0).mean() < 0.5:
        return False
    class_count = len(np.unique(classes))
    if (steps >= 0).all():
        return len(np.unique(values)) > class_count
    restarts = (values[1:][is_boundary] == values[0]).all() and (inner_changes == 1).all()
    # A signal that switches from 0 to 1 at the onset of each fault is not a run number.
    return bool(restarts and values[0] in (0, 1) and values.max() > 1)


def _classify_by_values(
    words: list[str], values: np.ndarray, classes: np.ndarray, *, is_numbered_channel: bool
) -> str | None:
    """Return the reason to skip a column whose name does not say that it is a measurement."""
    if len(values) < _MIN_SEQUENCE_ROWS or not _MEASUREMENT_WORDS.isdisjoint(words):
        return None
    steps = np.diff(values)
    if _is_unix_time(values) and (
        (steps >= 0).mean() > _MIN_INCREASING_STEP_FRACTION or (steps <= 0).all()
    ):
        return "a clock, in Unix time"
    if _is_row_counter(values):
        return "a row counter"
    if _is_run_number(values, steps, classes):
        return "a run number"
    if not is_numbered_channel and (steps < 0).all() and _has_constant_step(steps):
        return "a clock or a counter, in reverse order"
    if not _is_increasing_between_restarts(steps) or _has_class_dependent_rate(steps, classes):
        return None
    if is_numbered_channel and not (_is_integral(values) and _has_constant_step(steps[steps > 0])):
        return None
    return "a clock or a counter, which increases from row to row"
