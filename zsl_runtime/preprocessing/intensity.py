"""Scaling of frames with more than 8 bits a sample to uint8."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from zsl_runtime.errors import InputError

log = logging.getLogger(__name__)

IntensityRange = tuple[float, float]  # the sample values of black and of white

UINT16_MAX = 65535
_SENSOR_FULL_SCALES = (255, 1023, 4095, 16383, UINT16_MAX)
_MAX_STATISTICS_SIDE = 512
_CHUNK_SIZE = 1 << 20  # values that are converted to floats at once
_PREFIX_SIZE = 64  # values that are tested first, for speed
_MAX_STUCK_FRACTION = 0.01
_CONTRAST_QUANTILE = 0.0005
_PIXEL_QUANTILE = 0.005
_FRAME_QUANTILE = 0.02
# The contrast, in 8-bit levels, below which a frame is flattened, by the origin of its range.
_MIN_LEVELS_INFERRED = 16
_MIN_LEVELS_STORED = 8
_MIN_LEVELS_UNIT_FLOAT = 4
_MAX_NOISE_COUNTS = 64
_CLIPPING_TOLERANCE = 0.05  # of the range
_MAX_CLIPPED_FRACTION = 0.5


class RawFrame(NamedTuple):
    """The samples of a frame as its file stores them.

    Attributes:
        values: (height, width), or (height, width, bands) with alpha last if bands is 2 or 4.
        full_scale: The value of white, if the file declares one below 65535.
        is_inverted: Whether 0 is white.
    """

    values: np.ndarray
    full_scale: int | None = None
    is_inverted: bool = False

    @property
    def has_alpha(self) -> bool:
        """Whether the last band is not a colour."""
        return self.values.ndim == 3 and self.values.shape[2] in (2, 4)

    @property
    def colors(self) -> np.ndarray:
        """The values without alpha, (height, width, 1 or 3)."""
        return self.values[..., :-1] if self.has_alpha else np.atleast_3d(self.values)


class FrameStatistics(NamedTuple):
    """The intensities of a frame. `low` and `high` exclude the extreme 0.5% of its pixels."""

    minimum: float
    low: float
    high: float
    maximum: float


def scale_to_uint8(frame: RawFrame, intensity_range: IntensityRange | None) -> np.ndarray:
    """Map `intensity_range`, or else the range of the frame's bit depth, linearly to 0-255.

    Raises:
        InputError: If the range cannot be inferred, or the result would have no contrast.
    """
    colors = frame.colors
    minimum, maximum = _compute_extrema(colors)
    is_unit_float = colors.dtype.kind == "f" and minimum >= 0 and maximum <= 1
    if intensity_range is None or (is_unit_float and intensity_range[1] > 2):
        full_scale = _infer_full_scale(frame, minimum, maximum)
        _check_inferred_range(colors, full_scale)
        if not frame.full_scale and 255 < full_scale < UINT16_MAX:
            _warn_about_inferred_depth(full_scale.bit_length())
        black, white = (full_scale, 0) if frame.is_inverted else (0, full_scale)
        scaled = _map_to_uint8(colors, black, white)
    else:
        colors = _get_intensities(frame)
        _check_stored_range(colors, intensity_range)
        scaled = _map_to_uint8(colors, *intensity_range)
    if frame.has_alpha:
        alpha = frame.values[..., -1:]
        opaque = next((scale for scale in (1, *_SENSOR_FULL_SCALES) if alpha.max() <= scale), 1)
        scaled = np.concatenate([scaled, _map_to_uint8(alpha, 0, opaque)], axis=2)
    return scaled[..., 0] if scaled.shape[2] == 1 else scaled


def is_scalable_by_depth(frame: RawFrame) -> bool:
    """Return whether `scale_to_uint8` accepts `frame` without an intensity range."""
    try:
        full_scale = _infer_full_scale(frame, *_compute_extrema(frame.colors))
        _check_inferred_range(frame.colors, full_scale)
    except InputError:
        return False
    return True


def compute_statistics(frame: RawFrame) -> FrameStatistics:
    """Return the statistics of `frame`, or raise InputError if a value is not finite."""
    _compute_extrema(frame.colors)
    quantiles = [0, _PIXEL_QUANTILE, 1 - _PIXEL_QUANTILE, 1]
    values = _sample_values(_get_intensities(frame))
    return FrameStatistics(*np.quantile(values, quantiles, method="nearest").tolist())


def fit_intensity_range(statistics: Sequence[FrameStatistics]) -> IntensityRange | None:
    """Return a range that covers the frames, or None if all their pixels are equal.

    The bulk of the pixels in the bulk of the frames gives a core range. It is extended to every
    value within one core width of it, so that only distant outliers are clipped.
    """
    table = np.array(statistics, np.float64)
    low = np.quantile(table[:, 1], _FRAME_QUANTILE, method="higher")
    high = np.quantile(table[:, 2], 1 - _FRAME_QUANTILE, method="lower")
    width = high - low if high > low else np.inf
    inliers = table[(table >= low - width) & (table <= high + width)]
    return (float(inliers.min()), float(inliers.max())) if np.ptp(inliers) else None


def _compute_extrema(colors: np.ndarray) -> tuple[float, float]:
    minimum = float(colors.min())
    maximum = float(colors.max())
    if not np.isfinite([minimum, maximum]).all():
        raise InputError("it has NaN or infinite values. Replace them with numbers")
    return minimum, maximum


def _get_intensities(frame: RawFrame) -> np.ndarray:
    """Return the colour values, with larger ones brighter."""
    if not frame.is_inverted:
        return frame.colors
    full_scale = 1 if frame.values.dtype.kind == "f" else frame.full_scale or UINT16_MAX
    return full_scale - frame.colors.astype(np.float32)


def _sample_values(colors: np.ndarray) -> np.ndarray:
    """Return a flat float64 sample of `colors`, without stuck pixels."""
    row_stride, column_stride = (side // _MAX_STATISTICS_SIDE + 1 for side in colors.shape[:2])
    values = colors[::row_stride, ::column_stride].astype(np.float64).ravel()
    is_stuck = (values == 0) | (values == UINT16_MAX)
    return values[~is_stuck] if is_stuck.mean() <= _MAX_STUCK_FRACTION else values


def _infer_full_scale(frame: RawFrame, minimum: float, maximum: float) -> int:
    """Return the declared value of white, or that of the smallest bit depth that holds the data."""
    dtype = frame.values.dtype
    if minimum >= 0 and dtype.kind == "f" and (maximum <= 1 or 2 < maximum <= 255):
        return 1 if maximum <= 1 else 255
    if dtype.kind == "f" or minimum < 0 or maximum > UINT16_MAX:
        raise InputError(
            f"its {dtype} values range from {minimum:g} to {maximum:g}. Give pixels as uint8, "
            "uint16, or floats from 0 to 1, not normalised, or train on images of this range"
        )
    if frame.full_scale:
        # A PNG normally holds its significant bits scaled to 16.
        return frame.full_scale if maximum <= frame.full_scale else UINT16_MAX
    values = _sample_values(frame.colors)
    if maximum > 255 and values.any() and _is_widened_uint8(values):
        return UINT16_MAX
    peak = values.max() if maximum == UINT16_MAX and values.any() else maximum
    return next(scale for scale in _SENSOR_FULL_SCALES if peak <= scale)


@cache
def _warn_about_inferred_depth(bit_count: int) -> None:
    """Log, once for each `bit_count`, that the brightness of some frames is inferred."""
    log.warning(
        "Some images use little of their 16-bit range and declare no bit depth, so they are read "
        "as %d-bit. If they are thermal or dark frames, train on such images, so that the model "
        "stores their intensity range.",
        bit_count,
    )


def _is_widened_uint8(values: np.ndarray) -> bool:
    """Return whether `values` are 8-bit ones that were scaled or shifted to 16 bits."""
    return any(
        not (values[:_PREFIX_SIZE] % factor).any() and not (values % factor).any()
        for factor in (256, 257)
    )


def _is_uniform(colors: np.ndarray) -> bool:
    return bool((colors == colors[0, 0]).all())


def _compute_bounds(values: np.ndarray) -> tuple[float, float]:
    """Return the bounds of `values`, without isolated outliers unless they are all the contrast."""
    low, high = np.quantile(values, [_CONTRAST_QUANTILE, 1 - _CONTRAST_QUANTILE], method="nearest")
    return (low, high) if high > low else (values.min(), values.max())


def _check_inferred_range(colors: np.ndarray, full_scale: int) -> None:
    """Raise InputError if scaling 0 to `full_scale` would flatten `colors`."""
    values = _sample_values(colors)
    low, high = _compute_bounds(values)
    level_count = (high - low) * 255 / full_scale
    min_level_count = _MIN_LEVELS_UNIT_FLOAT if full_scale == 1 else _MIN_LEVELS_INFERRED
    if not 0 < level_count < min_level_count or _is_uniform(colors):
        return
    for step in (full_scale / 255, (full_scale + 1) / 256):  # 8-bit data, scaled or shifted
        if np.allclose(values / step, np.rint(values / step), rtol=0, atol=1e-3):
            return
    raise InputError(
        f"its values range from {low:g} to {high:g}, and scaling 0 to {full_scale} to 8 bits "
        "would flatten it. Train on images of this range, so that the model stores their "
        "intensity range, or convert it to 8 bits"
    )


def _check_stored_range(colors: np.ndarray, intensity_range: IntensityRange) -> None:
    """Raise InputError if `intensity_range` would clip most of `colors` or compress them."""
    black, white = intensity_range
    values = _sample_values(colors)
    low, high = _compute_bounds(values)
    step = (white - black) / 255
    margin = _CLIPPING_TOLERANCE * (white - black)
    clipped = values[(values < black - margin) | (values > white + margin)]
    is_clipped = (
        high <= black
        or low >= white
        or (len(clipped) > _MAX_CLIPPED_FRACTION * len(values) and np.ptp(clipped) > 0)
    )
    has_lower_bit_depth = high - low > 255 and high - black < _MIN_LEVELS_INFERRED * step
    is_compressed = (
        high - low < step / 2
        or _MAX_NOISE_COUNTS <= high - low < _MIN_LEVELS_STORED * step
        or has_lower_bit_depth
    ) and not _is_widened_uint8(values)
    if high > low and (is_clipped or is_compressed) and not _is_uniform(colors):
        raise InputError(
            f"its values range from {low:g} to {high:g}, and the model's intensity range, "
            f"{black:g} to {white:g}, would flatten it. Use the training images' camera settings "
            "and bit depth, or train on images of this range"
        )


def _map_to_uint8(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = np.empty(values.shape, np.uint8)
    row_count = _CHUNK_SIZE // values[0].size + 1
    for start in range(0, len(values), row_count):
        rows = slice(start, start + row_count)
        levels = (values[rows].astype(np.float64) - black) * (255 / (white - black))
        scaled[rows] = np.rint(levels.clip(0, 255))
    return scaled
