"""The detections of each input file, filtered and converted to pixels of the upright image."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from zsl_runtime.errors import InputError
from zsl_runtime.readers.boxes import Size, coerce_box, scale_box
from zsl_runtime.readers.detection_formats import Detection, read_detector_output
from zsl_runtime.readers.image_files import is_video_file
from zsl_runtime.readers.path_matching import match_paths
from zsl_runtime.readers.sample_ref import Box
from zsl_runtime.utils.names import NameIndex, format_names, normalize_name

log = logging.getLogger(__name__)

DEFAULT_DETECTION_THRESHOLD = 0.2  # MegaDetector 5's, and just below Ultralytics' 0.25
_BOX_DECIMALS = 2
_MAX_ASPECT_RATIO_ERROR = 0.02
# Whether each transposition that exchanges the axes then mirrors x, and y.
_MIRRORED_AXES = {
    Image.Transpose.TRANSPOSE: (False, False),
    Image.Transpose.ROTATE_270: (True, False),
    Image.Transpose.TRANSVERSE: (True, True),
    Image.Transpose.ROTATE_90: (False, True),
}


class DetectionIndex:
    """A detector's output, matched to the input files.

    Args:
        paths: See `read_detector_output`.
        files: Each input file, and its path relative to the input directory.
        threshold: The least confidence that is kept; by default the detector's own, or 0.2.
        categories: The detector's classes to keep; by default, all.

    Raises:
        InputError: The output cannot be read, or has none of `files` or `categories`.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        files: Mapping[Path, Path],
        threshold: float | None = None,
        categories: Sequence[str] = (),
    ) -> None:
        self._location = paths[0]
        output = read_detector_output(paths, {path.stem for path in files if is_video_file(path)})
        self._output = output
        self._matches = match_paths(files, output.images, output.create_key)
        if output.images and files and not self._matches:
            raise InputError(
                f"{self._location} has none of the inputs, such as {next(iter(files))}. It has "
                f"{format_names(map('/'.join, output.images), 3)}. For COCO results whose ids are "
                "not file names, give the data set's JSON as a second --detections."
            )
        if output.categories:
            known_categories = NameIndex(
                list({normalize_name(name): name for name in output.categories}.values()),
                "category",
                str(self._location),
            )
            for name in categories:
                known_categories[name]  # raises, with a suggestion
        self._categories = set(map(normalize_name, categories))
        if threshold is None:
            threshold = output.threshold or DEFAULT_DETECTION_THRESHOLD
        self._threshold = threshold
        self._counts: Counter[str] = Counter()

    def get_detections(self, path: Path) -> list[Detection]:
        """Return the detections of `path` that pass the filters, or raise InputError."""
        key = self._matches.get(path)
        if key is None and self._output.lists_all_images:
            raise InputError(f"{path} is not listed in {self._location}.")
        entry = self._output.images[key] if isinstance(key, tuple) else key or []
        if isinstance(entry, InputError):
            raise entry
        detections = entry() if callable(entry) else entry
        if is_video_file(path) and any(detection.frame is None for detection in detections):
            raise InputError(f"{path} is a clip, and its detections have no frame number.")
        kept_detections = list(filter(self._is_kept, detections))
        self._counts.update(
            files=1, empty=not kept_detections, skipped=len(detections) - len(kept_detections)
        )
        return kept_detections

    def _is_kept(self, detection: Detection) -> bool:
        return (detection.confidence is None or detection.confidence >= self._threshold) and (
            not self._categories or normalize_name(detection.category or "") in self._categories
        )

    def log_summary(self) -> None:
        """Log what has no record: files without detections, and detections that were skipped."""
        counts = self._counts
        if counts["empty"]:
            message = "%d of %d files have no detection, and so no record."
            log.info(message, counts["empty"], counts["files"])
        if counts["skipped"]:
            message = "Skipped %d detections: below a confidence of %g, or of other categories."
            log.info(message, counts["skipped"], self._threshold)
        matched_keys = {key for key in self._matches.values() if isinstance(key, tuple)}
        if unmatched_count := len(self._output.images) - len(matched_keys):
            log.info("%d files in %s match no input.", unmatched_count, self._location)


def convert_to_pixels(
    detection: Detection, size: Size, transposition: Image.Transpose | None = None
) -> Box:
    """Return the box of `detection` in an upright image of `size`.

    Args:
        detection: Its `image_size` may be that of a resized copy, or that before the rotation.
        size: The upright image's size.
        transposition: What made the image upright.

    Raises:
        InputError: `image_size` has another aspect ratio.
    """
    box = detection.box
    reference_size = (1, 1) if detection.is_normalized else detection.image_size or size
    width, height = reference_size
    if not detection.is_normalized and not _has_same_aspect_ratio(reference_size, size):
        if transposition not in _MIRRORED_AXES or not _has_same_aspect_ratio((height, width), size):
            raise InputError(
                f"The detections are of an image of {width}×{height} pixels, and this one has "
                f"{size[0]}×{size[1]}."
            )
        mirrors_x, mirrors_y = _MIRRORED_AXES[transposition]
        width, height = height, width
        y_min, x_min, y_max, x_max = box
        x_min, x_max = (width - x_max, width - x_min) if mirrors_x else (x_min, x_max)
        y_min, y_max = (height - y_max, height - y_min) if mirrors_y else (y_min, y_max)
        box = (x_min, y_min, x_max, y_max)
    box = scale_box(box, size[0] / width, size[1] / height)
    return coerce_box(round(value, _BOX_DECIMALS) for value in box)


def _has_same_aspect_ratio(first: Size, second: Size) -> bool:
    return math.isclose(first[0] * second[1], first[1] * second[0], rel_tol=_MAX_ASPECT_RATIO_ERROR)
