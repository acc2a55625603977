"""Learning of the intensity range of training images with more than 8 bits a sample."""

import logging
from collections.abc import Sequence

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.intensity import (
    FrameStatistics,
    IntensityRange,
    compute_statistics,
    fit_intensity_range,
    is_scalable_by_depth,
)
from zsl_runtime.preprocessing.pixels import is_high_bit_depth_file, load_raw_frame
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.utils.concurrency import count_usable_cores, map_ordered

log = logging.getLogger(__name__)

_MAX_MEASURED_FRAMES = 1000


def learn_intensity_range(refs: Sequence[SampleRef]) -> IntensityRange | None:
    """Return the range of the high-bit-depth images among `refs`.

    Returns:
        None if there are none, or if they are a minority that their bit depth scales well.
    """
    raw_refs = list(filter(is_high_bit_depth_file, refs))
    stride = len(raw_refs) // (_MAX_MEASURED_FRAMES + 1) + 1
    results = map_ordered(_measure_frame, raw_refs[::stride], count_usable_cores())
    measurements = [result for result in results if result]
    if not measurements:
        return None
    statistics, is_scalable = zip(*measurements, strict=True)
    if 2 * len(raw_refs) < len(refs) and all(is_scalable):
        return None
    intensity_range = fit_intensity_range(statistics)
    if intensity_range:
        log.info(
            "Images of over 8 bits are scaled from %g (black) to %g (white).", *intensity_range
        )
    return intensity_range


def _measure_frame(ref: SampleRef) -> tuple[FrameStatistics, bool] | None:
    """Return a frame's statistics and whether its bit depth scales it; None if it is unreadable."""
    try:
        frame = load_raw_frame(ref)
        statistics = compute_statistics(frame)
    except InputError:  # encoding reports it
        return None
    return statistics, is_scalable_by_depth(frame)
