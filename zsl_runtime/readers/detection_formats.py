"""Parsing of detectors' files: COCO's and MegaDetector's JSON, and YOLO's text labels."""

import codecs
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from zsl_runtime.errors import InputError
from zsl_runtime.readers.boxes import Size
from zsl_runtime.readers.image_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_hidden
from zsl_runtime.readers.path_matching import PathKey, split_path
from zsl_runtime.readers.sample_ref import Box

T = TypeVar("T")
_FourNumbers = tuple[float, float, float, float]

_YOLO_NAME_FILES = ("classes.txt", "obj.names")
_YOLO_DIRECTORIES = ("images", "labels")
_YOLO_FRAME_PATTERN = re.compile(r"(.+)_(\d+)")
_MAX_YOLO_VALUE = 2  # a fraction, or a keypoint's visibility
_MAX_ORIENTED_BOX_FIELDS = 11  # the class, 4 corners, the confidence and the track
_PROBE_FILE_COUNT = 20
_COCO_NUMBER_PATTERN = re.compile(r"(?:COCO_\w+_)?0*([0-9]+)")


class Detection(NamedTuple):
    """One object that a detector found.

    Attributes:
        box: In pixels or, if `is_normalized`, in fractions of the upright image's sides.
        is_normalized: See `box`.
        category: The detector's class.
        confidence: The detector's confidence, if it wrote one.
        frame: The frame of a clip, from 0.
        image_size: The size of the image that `box` is in, if the file states it.
    """

    box: Box
    is_normalized: bool
    category: str | None = None
    confidence: float | None = None
    frame: int | None = None
    image_size: Size | None = None


@dataclass
class DetectorOutput:
    """The content of a detector's file or directory.

    Attributes:
        images: For each image, its detections, an error, or a function that reads them.
        create_key: Gives the key in `images` of a path.
        lists_all_images: Whether an image without detections is in `images` too.
        threshold: The confidence threshold that the detector recommends.
        categories: All the detector's classes, if the file lists them.
    """

    images: dict[PathKey, list[Detection] | InputError | Callable[[], list[Detection]]]
    create_key: Callable[[str], PathKey] = split_path
    lists_all_images: bool = True
    threshold: float | None = None
    categories: list[str] = field(default_factory=list)


class _MegaDetection(msgspec.Struct):
    bbox: _FourNumbers
    category: str | int | None = None
    conf: float | None = None
    confidence: float | None = None
    frame_number: int | None = None


class _MegaDetectorImage(msgspec.Struct):
    file: str
    detections: list[_MegaDetection] | None = None
    failure: str | None = None


class _MegaDetectorFile(msgspec.Struct):
    images: list[_MegaDetectorImage]
    detection_categories: dict[str, str] = {}
    info: dict[str, Any] = {}


class _CocoImage(msgspec.Struct):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _CocoAnnotation(msgspec.Struct):
    image_id: int | str
    bbox: list[float] | None = None  # a label of the whole image has none
    category_id: int | str | None = None
    score: float | None = None
    file_name: str | None = None


class _CocoCategory(msgspec.Struct):
    id: int | str
    name: str


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation] = []
    categories: list[_CocoCategory] = []


class _JsonOutline(msgspec.Struct):
    """Enough of a JSON object to recognise its format."""

    images: list[dict[str, msgspec.Raw]]


def _decode_json(path: Path, content: bytes, expected_type: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=expected_type, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not COCO's or MegaDetector's JSON: {error}.") from None


def _parse_json(path: Path) -> Any:
    """Return a `_CocoFile`, a `_MegaDetectorFile` or a list of the items of one."""
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    expected_type: Any
    if content.lstrip().startswith(b"["):
        items = _decode_json(path, content, list[dict[str, msgspec.Raw]])
        expected_type = list[_MegaDetectorImage] if _has_file_key(items) else list[_CocoAnnotation]
    else:
        items = _decode_json(path, content, _JsonOutline).images
        expected_type = _MegaDetectorFile if _has_file_key(items) else _CocoFile
    return _decode_json(path, content, expected_type)


def _has_file_key(items: Sequence[Collection[str]]) -> bool:
    return bool(items) and "file" in items[0]


def _convert_corner_and_size(values: Sequence[float]) -> Box:
    x_min, y_min, width, height = values
    return x_min, y_min, x_min + width, y_min + height


def _read_megadetector(document: _MegaDetectorFile, *, is_normalized: bool) -> DetectorOutput:
    """Convert the batch format, or the list in pixels that Microsoft's package writes."""
    names = document.detection_categories
    metadata = document.info.get("detector_metadata")
    threshold = metadata.get("typical_detection_threshold") if isinstance(metadata, dict) else None
    output = DetectorOutput(
        images={},
        threshold=threshold if isinstance(threshold, int | float) else None,
        categories=list(names.values()),
    )
    for image in document.images:
        key = split_path(image.file)
        if image.failure or image.detections is None:
            cause = image.failure or "it has no list of detections"
            output.images[key] = InputError(f"The detector failed on {image.file}: {cause}.")
            continue
        output.images[key] = [
            Detection(
                box=_convert_corner_and_size(item.bbox) if is_normalized else item.bbox,
                is_normalized=is_normalized,
                category=_get_category_name(names, item.category),
                confidence=item.confidence if item.conf is None else item.conf,
                frame=item.frame_number,
            )
            for item in image.detections
        ]
    return output


def _get_category_name(names: dict[str, str], category: object) -> str | None:
    return None if category is None else names.get(str(category), str(category))


def _split_without_suffix(path: str) -> PathKey:
    stem, suffix = os.path.splitext(path)
    return split_path(stem if suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES else path)


def _create_coco_id_key(path: str) -> PathKey:
    """Return the key of a file whose stem is its id. `000139.jpg` has the id 139."""
    *directories, stem = _split_without_suffix(path) or ("",)
    match = _COCO_NUMBER_PATTERN.fullmatch(stem)
    return (*directories, match[1] if match else stem)


def _read_coco(document: _CocoFile, location: Path) -> DetectorOutput:
    """Convert a data set, or results, which have no `images` and name files by their ids."""
    names = {str(category.id): category.name for category in document.categories}
    images = {str(image.id): image for image in document.images}
    create_key = split_path if images else _create_coco_id_key
    detections: dict[PathKey, Any] = {create_key(image.file_name): [] for image in images.values()}
    for annotation in document.annotations:
        image_id = str(annotation.image_id)
        if images and image_id not in images:
            raise InputError(f"{location}: no image has the id {image_id} of an annotation.")
        if not annotation.bbox:
            continue
        if len(annotation.bbox) != 4:
            raise InputError(f"{location}: a bbox is [x, y, width, height], not {annotation.bbox}.")
        image = images.get(image_id) or _CocoImage(image_id, annotation.file_name or image_id)
        detection = Detection(
            box=_convert_corner_and_size(annotation.bbox),
            is_normalized=False,
            category=_get_category_name(names, annotation.category_id),
            confidence=annotation.score,
            image_size=(image.width, image.height) if image.width and image.height else None,
        )
        detections.setdefault(create_key(image.file_name), []).append(detection)
    return DetectorOutput(detections, create_key, bool(images), categories=list(names.values()))


def _create_yolo_key(path: str) -> PathKey:
    """Return one key for `images/a.jpg` and `labels/a`."""
    *directories, stem = _split_without_suffix(path) or ("",)
    return (*(name for name in directories if name not in _YOLO_DIRECTORIES), stem)


def _read_fields(path: Path) -> list[list[str]]:
    text = path.read_text("utf-8-sig", errors="replace")
    return [line.split() for line in text.splitlines()]


def _parse_yolo_line(fields: list[str], has_keypoints: bool) -> tuple[Box, float | None]:
    """Return the box and the confidence of `CLASS GEOMETRY [CONFIDENCE] [TRACK]`."""
    values = list(map(float, fields[1:]))
    # A track's id is an integer from 1. After a box and a confidence, it may be 1.
    if len(values) > 4 and fields[-1].isdigit() and (values[-1] > 2 or len(values) in (5, 6)):
        values.pop()
    if len(values) < 4 or max(values) > _MAX_YOLO_VALUE:
        raise ValueError
    if len(values) <= 5 or has_keypoints:
        x_center, y_center, width, height = values[:4]
        box = _convert_corner_and_size([x_center - width / 2, y_center - height / 2, width, height])
        return box, values[-1] if (len(values) - 4) % 3 == 1 else None
    confidence = values.pop() if len(values) % 2 else None
    x_values = values[0::2]
    y_values = values[1::2]
    return (min(x_values), min(y_values), max(x_values), max(y_values)), confidence


def _read_yolo_files(
    files: list[tuple[int | None, Path]], names: dict[str, str], has_keypoints: bool
) -> list[Detection]:
    """Return the detections in the label file of an image, or in that of each frame of a clip."""
    detections = []
    for frame, path in files:
        for line_number, fields in enumerate(_read_fields(path), 1):
            if not fields:
                continue
            try:
                box, confidence = _parse_yolo_line(fields, has_keypoints)
            except ValueError:
                raise InputError(
                    f"{path}, line {line_number}: expected a class, then x_center, y_center, width "
                    f"and height as fractions of the image, not {' '.join(fields)!r:.80}."
                ) from None
            category = _get_category_name(names, fields[0].removesuffix(".0"))
            detections.append(Detection(box, True, category, confidence, frame))
    return detections


def _read_yolo_names(directory: Path) -> dict[str, str]:
    paths = (base / name for base in (directory, directory.parent) for name in _YOLO_NAME_FILES)
    lines = next((_read_fields(path) for path in paths if path.is_file()), [])
    return {str(index): " ".join(fields) for index, fields in enumerate(lines) if fields}


def _has_keypoints(paths: Sequence[Path]) -> bool:
    """Return whether long lines have keypoints, whose count is constant, rather than polygons."""
    lines = (fields for path in paths for fields in _read_fields(path) if fields)
    counts = [len(fields) for fields in islice(lines, 1000) if fields[0].isdigit()]
    is_constant = len(counts) > 1 and len(set(counts)) == 1
    return is_constant and counts[0] > _MAX_ORIENTED_BOX_FIELDS


def _read_yolo(path: Path, clip_stems: Collection[str]) -> DetectorOutput:
    """List a label file, or those under a directory. Frame N of a clip has `STEM_{N+1}.txt`."""
    directory = path if path.is_dir() else path.parent
    label_paths = [
        file
        for file in (sorted(path.rglob("*.txt")) if path.is_dir() else [path])
        if file.name not in _YOLO_NAME_FILES and not is_hidden(file.name) and file.is_file()
    ]
    files = defaultdict(list)
    for file in label_paths:
        match = _YOLO_FRAME_PATTERN.fullmatch(file.stem)
        stem, frame = file.stem, None
        if match and match[1] in clip_stems:
            stem, frame = match[1], int(match[2]) - 1
        relative_path = file.relative_to(directory).with_name(f"{stem}.jpg")
        files[_create_yolo_key(str(relative_path))].append((frame, file))
    names = _read_yolo_names(directory)
    has_keypoints = _has_keypoints(label_paths[:_PROBE_FILE_COUNT])
    return DetectorOutput(
        {
            key: partial(_read_yolo_files, items, names, has_keypoints)
            for key, items in files.items()
        },
        _create_yolo_key,
        lists_all_images=False,
        categories=list(names.values()),
    )


def read_detector_output(paths: Sequence[Path], clip_stems: Collection[str] = ()) -> DetectorOutput:
    """Read one detector's output, or raise InputError.

    Args:
        paths: A JSON file, a label file or a directory of label files; or COCO results and the
            data set whose ids they use, in any order.
        clip_stems: The stems of the input clips, whose frames have a label file each.
    """
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or directory of detections.")
    path = paths[0]
    if len(paths) == 1 and (path.is_dir() or path.suffix.lower() == ".txt"):
        return _read_yolo(path, clip_stems)
    documents = [_parse_json(path) for path in paths if path.is_file()]
    match sorted(documents, key=lambda document: isinstance(document, list)):
        case [_CocoFile() as dataset, [] | [_CocoAnnotation(), *_] as results] if len(paths) == 2:
            return _read_coco(msgspec.structs.replace(dataset, annotations=results), path)
        case _ if len(paths) > 1:
            raise InputError("Two --detections must be COCO results and their data set's JSON.")
        case [_CocoFile() as dataset]:
            return _read_coco(dataset, path)
        case [_MegaDetectorFile() as document]:
            return _read_megadetector(document, is_normalized=True)
        case [[_MegaDetectorImage(), *_] as images]:
            return _read_megadetector(_MegaDetectorFile(images), is_normalized=False)
    return _read_coco(_CocoFile([], documents[0] if documents else []), path)
