"""The stored description of a fault monitor. `docs/monitoring.md` explains each part."""

from collections.abc import Sized
from functools import cached_property
from itertools import pairwise
from typing import Annotated

from msgspec import Meta

from zsl_runtime.bundle.stored import StoredStruct

MAX_SENSORS = 256
MAX_WINDOW = 1 << 16
MAX_WINDOW_VALUES = 1 << 24  # window × feature_dim, which bounds the memory of a stream
MAX_SEGMENT_LENGTH = 256
MAX_SATURATION_VALUES = 8
MAX_FALSE_ALARM_RATE = 0.5
Index = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Matrix = list[list[float]]


def _check_lengths(name: str, expected: int, *lists: Sized) -> None:
    if any(len(values) != expected for values in lists):
        raise ValueError(f"a list in the monitor's {name} does not have {expected} items")


class BaselineSpec(StoredStruct, frozen=True):
    """A Gaussian model of normal operation, over readings standardised by `center` and `scale`."""

    center: Annotated[list[float], Meta(min_length=1, max_length=MAX_SENSORS)]
    scale: list[Positive]
    whitening: Matrix  # the inverse square root of the correlation matrix
    transition: Matrix  # predicts a row from the previous one; empty if the window is 1
    innovation_scale: list[Positive]  # the standard deviation of that prediction's error

    def __post_init__(self) -> None:
        count = len(self.center)
        _check_lengths("baseline", count, self.scale, self.whitening, *self.whitening)
        if self.transition:
            rows = self.transition
            _check_lengths("baseline", count, self.innovation_scale, rows, *rows)


class SensorCheckSpec(StoredStruct, frozen=True):
    """What distinguishes each sensor's faults from its readings."""

    low: list[float]  # outside `low` to `high`, 0 or a sentinel value is a dropout
    high: list[float]
    stuck_rows: list[Index]  # this many equal readings in a row are stuck; 0 for no limit
    # Each sensor's values that may repeat without a limit.
    saturation_values: list[Annotated[list[float], Meta(max_length=MAX_SATURATION_VALUES)]]


class SpectrumSpec(StoredStruct, frozen=True):
    """The frequency bands of some sensors. Lists of bands are flat, by sensor and then by band."""

    sensors: Annotated[list[Index], Meta(min_length=1)]
    segment_length: Annotated[int, Meta(ge=4, le=MAX_SEGMENT_LENGTH)]  # rows in one FFT
    band_starts: Annotated[list[Index], Meta(min_length=1)]  # the first FFT bin of each band
    power: list[Positive]  # each band's mean in normal operation
    scale: list[Positive]  # the standard deviation of the log of its mean over a window

    def __post_init__(self) -> None:
        band_count = len(self.sensors) * len(self.band_starts)
        _check_lengths("spectrum", band_count, self.power, self.scale)
        edges = [*self.band_starts, self.segment_length // 2 + 1]
        if any(start >= end for start, end in pairwise(edges)):
            raise ValueError("band_starts must be increasing bins of the segment's FFT")


class DetectorSpec(StoredStruct, frozen=True):
    """The limits above which the process is abnormal."""

    normal_class: str
    false_alarm_rate: Annotated[float, Meta(gt=0, le=MAX_FALSE_ALARM_RATE)]
    # The limit of Hotelling's T² depends on the number of rows in a window that is not yet full.
    row_counts: Annotated[list[Index], Meta(min_length=1)]
    limits: list[Positive]
    spectrum_limit: Positive = 1.0
    normal_confidence: Annotated[float, Meta(ge=0, le=1)] = 1.0  # that no alarm is correct

    def __post_init__(self) -> None:
        _check_lengths("detector", len(self.row_counts), self.limits)


class MonitorSpec(StoredStruct, frozen=True, dict=True):
    """Everything between a row of readings and the features of the `embed` graph.

    The features are each sensor's mean over the window, then the bands' deviations, then, if
    `window` exceeds 1, each sensor's compressed variance and innovation energy.
    """

    window: Annotated[int, Meta(ge=1, le=MAX_WINDOW)]
    baseline: BaselineSpec
    checks: SensorCheckSpec
    spectrum: SpectrumSpec | None = None
    detector: DetectorSpec | None = None

    def __post_init__(self) -> None:
        checks = self.checks
        lists = (checks.low, checks.high, checks.stuck_rows, checks.saturation_values)
        _check_lengths("checks", self.sensor_count, *lists)
        if self.window > 1 and not self.baseline.transition:
            raise ValueError("a monitor with a window needs a transition matrix")
        if self.spectrum and (self.window == 1 or max(self.spectrum.sensors) >= self.sensor_count):
            raise ValueError("the monitor's spectrum does not match its window and sensors")
        if self.window * self.feature_dim > MAX_WINDOW_VALUES:
            raise ValueError(f"the monitor's window exceeds {MAX_WINDOW_VALUES:,} values")

    def summarize(self) -> dict[str, object]:
        """Return the keys that `zsl info` adds to those of the input."""
        summary: dict[str, object] = {"window": self.window}
        if self.spectrum:
            summary["bands"] = len(self.spectrum.power)
        if self.detector:
            summary["normal_class"] = self.detector.normal_class
            summary["false_alarm_rate"] = self.detector.false_alarm_rate
        return summary

    @cached_property
    def sensor_count(self) -> int:
        """The number of readings in a row."""
        return len(self.baseline.center)

    @property
    def level_dim(self) -> int:
        """The number of signed features: the means and the bands' deviations."""
        return self.sensor_count + (len(self.spectrum.power) if self.spectrum else 0)

    @cached_property
    def feature_dim(self) -> int:
        """The number of features."""
        return self.level_dim + (2 * self.sensor_count if self.window > 1 else 0)

    @property
    def lookback_rows(self) -> int:
        """The number of earlier rows that a row's features depend on."""
        if self.window == 1:
            return 0
        return self.window + (self.spectrum.segment_length if self.spectrum else 0)
