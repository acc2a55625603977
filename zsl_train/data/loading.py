"""Building a training dataset: reading samples and descriptions, matching and encoding them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zsl_runtime.errors import InputError
from zsl_runtime.readers.boxes import name_region
from zsl_runtime.readers.class_descriptions import RawDescriptions, read_names
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.utils.names import NameIndex, format_names, format_suggestion, normalize_name
from zsl_train.data.dataset import MIN_SEEN_CLASSES, TrainingDataset
from zsl_train.data.descriptions import (
    ClassesInput,
    describe_by_name,
    read_descriptions,
    vectorize_descriptions,
)
from zsl_train.data.monitoring import MonitorConfig, add_monitor
from zsl_train.data.multiple_tables import read_training_tables
from zsl_train.encoders.extraction import encode_images
from zsl_train.encoders.fusion import AnyImageEncoder, load_image_encoder
from zsl_train.encoders.image import (
    DEFAULT_ENCODER,
    DEFAULT_IMAGE_SIZE,
    DEFAULT_VISION_LANGUAGE_ENCODER,
)
from zsl_train.encoders.intensity import learn_intensity_range

log = logging.getLogger(__name__)

# A list holds sensor tables. A tuple is (samples, labels) or (samples, labels, groups).
SamplesInput = str | Path | list[str] | list[Path] | Samples | tuple[Any, ...]
# Takes the samples, their class indices and the class names, and may raise InputError.
SampleValidator = Callable[[Samples, np.ndarray, list[str]], None]

_MAX_FILE_NAME_LENGTH = 255  # `Path.is_file` can raise OSError for a longer name
_TEXT_KINDS = {"names", "texts", "articles"}
_PROBE_IMAGE_COUNT = 200


@dataclass(frozen=True)
class DataConfig:
    """How samples and descriptions become a dataset.

    Attributes:
        unseen: Classes whose samples are withheld: names, a comma-separated string or a file.
        encoder: A timm or CLIP-style model's name, or two as "A,B". The default is SigLIP 2 if
            the classes have names or texts, and otherwise DINOv2-S.
        image_size: The side of the encoder's input in pixels; by default the encoder's own.
        parts: The side of a grid of regions whose features are appended; 0 for none.
        text_encoder: A Hugging Face model for names and texts, or "tfidf". The default is the
            encoder's own text tower or, if it has none, SigLIP's.
        read_options: How files are read.
        monitor: The window and the detector of sensor rows.
    """

    unseen: str | Path | Sequence[str] = ()
    encoder: str | None = None
    image_size: int | None = None
    parts: int = 0
    text_encoder: str | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    monitor: MonitorConfig = field(default_factory=MonitorConfig)


def build_dataset(
    samples: SamplesInput | None,
    classes: ClassesInput | None,
    config: DataConfig | None = None,
    *,
    device: torch.device,
    validate_samples: SampleValidator = lambda *_: None,
) -> TrainingDataset:
    """Read `samples` and `classes`, match them by name, and encode both. Either may be None.

    `validate_samples` is called before the slow encoding, and again after images are skipped.
    """
    config = config or DataConfig()
    samples, labels, raw_descriptions = _read_inputs(samples, classes, config)
    names = raw_descriptions[0].names
    if samples.kind != "image" and (config.encoder or config.image_size or config.parts):
        raise InputError(
            "--encoder, --image-size and --parts are for images; these samples are not."
        )
    config.monitor.validate_samples(samples)
    validate_samples(samples, labels, names)
    if samples.kind != "image":
        dataset = _describe_samples(samples, labels, raw_descriptions, config, device)
        return add_monitor(dataset, config.monitor)
    dataset = _describe_images(samples, labels, raw_descriptions, config, device)
    if len(samples):
        dataset = _add_image_features(dataset)
        validate_samples(dataset.samples, dataset.labels, names)
    return dataset


def _read_inputs(
    samples: SamplesInput | None, classes: ClassesInput | None, config: DataConfig
) -> tuple[Samples, np.ndarray, list[RawDescriptions]]:
    """Return the seen classes' samples, their class indices, and all classes' descriptions."""
    options = config.read_options
    if classes is not None:
        raw_descriptions = read_descriptions(classes, options)
    elif samples is not None:
        samples = _read_training_samples(samples, (), options, [])
        names = {normalize_name(label): label for label in sorted(set(samples.labels))[::-1]}
        raw_descriptions = [describe_by_name(sorted(names.values()), "The samples")]
    else:
        raise InputError("Give samples, or class names with --classes, or both.")
    first_source = raw_descriptions[0]
    name_index = NameIndex(first_source.names, "class", first_source.location)
    withheld_indices = resolve_withheld_classes(config.unseen, name_index, options)
    if samples is None:
        return Samples("image", []), np.empty(0, np.int64), raw_descriptions
    withheld_classes = [first_source.names[index] for index in withheld_indices]
    samples = _read_training_samples(
        samples, () if classes is None else classes, options, withheld_classes
    )
    samples, labels = _select_seen_samples(samples, first_source, name_index, withheld_indices)
    return samples, labels, raw_descriptions


def _describe_samples(
    samples: Samples,
    labels: np.ndarray,
    raw_descriptions: list[RawDescriptions],
    config: DataConfig,
    device: torch.device,
    encoder: AnyImageEncoder | None = None,
) -> TrainingDataset:
    """Return the dataset with encoded descriptions. Images are not encoded yet."""
    names = raw_descriptions[0].names
    seen = np.bincount(labels, minlength=len(names)) > 0
    text_tower = encoder.text_tower.name if encoder and encoder.text_tower else None
    kinds = {raw.kind for raw in raw_descriptions}
    uses_tower = text_tower and config.text_encoder in (None, text_tower)
    # Beside texts, names are of use only if samples can show that they mean something.
    uses_names = seen.sum() >= MIN_SEEN_CLASSES or "texts" not in kinds
    if uses_tower and uses_names and kinds & _TEXT_KINDS and "names" not in kinds:
        raw_descriptions = [*raw_descriptions, describe_by_name(names, "The class names")]
    if seen.sum() < MIN_SEEN_CLASSES and not (uses_tower and kinds & _TEXT_KINDS):
        raise InputError(
            f"Learning how descriptions relate to samples needs samples of at least "
            f"{MIN_SEEN_CLASSES} classes, and there are {seen.sum()}. Ten work far better. Only "
            "photos, with class names or texts and an encoder that has a text tower, need none."
        )
    if not seen.any():  # TF-IDF is fitted on the seen classes
        raw_descriptions = [raw for raw in raw_descriptions if raw.kind != "articles"]
    sources, descriptions = vectorize_descriptions(
        raw_descriptions, seen, config.text_encoder, text_tower
    )
    features = np.empty((0, sum(encoder.feature_dims)), np.float32) if encoder else samples.features
    return TrainingDataset(
        samples=samples,
        fingerprints=samples.compute_fingerprints(),
        labels=labels,
        features=_to_tensor(features, device),
        names=names,
        sources=sources,
        descriptions=_to_tensor(descriptions, device),
        encoder=encoder,
        text_encoder=config.text_encoder or text_tower,
    )


def _describe_images(
    samples: Samples,
    labels: np.ndarray,
    raw_descriptions: list[RawDescriptions],
    config: DataConfig,
    device: torch.device,
) -> TrainingDataset:
    """Return `_describe_samples` with the encoder that `config` names, or with the default."""
    intensity_range = learn_intensity_range(samples.refs)

    def describe_for_encoder(name: str) -> TrainingDataset:
        encoder = load_image_encoder(name, config.image_size, config.parts)
        encoder.intensity_range = intensity_range
        encoder.to(device)
        return _describe_samples(samples, labels, raw_descriptions, config, device, encoder)

    kinds = {raw.kind for raw in raw_descriptions}
    if config.encoder:
        return describe_for_encoder(config.encoder)
    # SigLIP 2 loses much accuracy at another size.
    if (
        not kinds & _TEXT_KINDS
        or config.text_encoder not in (None, DEFAULT_VISION_LANGUAGE_ENCODER)
        or config.image_size not in (None, DEFAULT_IMAGE_SIZE)
    ):
        return describe_for_encoder(DEFAULT_ENCODER)
    dataset = describe_for_encoder(DEFAULT_VISION_LANGUAGE_ENCODER)
    if kinds <= {"names", "texts"} or _has_informative_texts(dataset):
        return dataset
    log.warning("The class names say nothing about the photos, so the encoder is DINOv2.")
    return describe_for_encoder(DEFAULT_ENCODER)


def _has_informative_texts(dataset: TrainingDataset) -> bool:
    """Test the texts on a few images, so that an encoder that is not kept costs little time."""
    if dataset.seen.sum() < MIN_SEEN_CLASSES:
        return True
    assert dataset.encoder is not None
    indices = np.argsort(dataset.labels, kind="stable")
    indices = indices[:: len(indices) // _PROBE_IMAGE_COUNT + 1]
    refs = [dataset.samples.refs[index] for index in indices]
    features, _ = encode_images(dataset.encoder, refs, dataset.fingerprints[indices])
    probe = replace(
        dataset,
        labels=dataset.labels[indices],
        features=_to_tensor(features, dataset.features.device),
    )
    return probe.text_alignment is not None


def resolve_withheld_classes(
    unseen: str | Path | Sequence[str], name_index: NameIndex, options: ReadOptions
) -> list[int]:
    """Return the class indices of `unseen`.

    A string is tried as one class's name, then as a file of names, then as a comma-separated list.
    """
    if isinstance(unseen, str | Path):
        text = str(unseen)
        class_index = name_index.get(text)
        if class_index is not None:
            return [class_index]
        if len(text) < _MAX_FILE_NAME_LENGTH and Path(unseen).is_file():
            unseen = read_names(unseen, options)
        else:
            unseen = [name for name in text.split(",") if name.strip()]
    return [name_index[name] for name in unseen]


def _read_training_samples(
    samples: SamplesInput, classes: ClassesInput, options: ReadOptions, withheld_classes: list[str]
) -> Samples:
    """Read the training split. A `.mat` file among `classes` also defines the splits."""
    if isinstance(samples, Samples):
        if options.columns:
            samples = samples.select_columns(options.columns)
        return samples.select_split("train")
    if isinstance(samples, tuple):
        return Samples.from_arrays(
            *samples, split="train", options=options, withheld_classes=withheld_classes
        )
    sample_paths = samples if isinstance(samples, list) else [samples]
    if not sample_paths or not all(isinstance(path, str | Path) for path in sample_paths):
        raise InputError("Samples are a path, a list of paths, or a tuple of (samples, labels).")
    if len(sample_paths) > 1:
        return read_training_tables(sample_paths, options, withheld_classes)
    items = classes if isinstance(classes, list | tuple) else [classes]
    paths = (item for item in items if isinstance(item, str | Path))
    splits_file = next((path for path in paths if str(path).lower().endswith(".mat")), None)
    return read_samples(
        sample_paths[0],
        "train",
        splits_file=splits_file,
        options=options,
        withheld_classes=withheld_classes,
    )


def _select_seen_samples(
    samples: Samples, classes: RawDescriptions, name_index: NameIndex, withheld_indices: list[int]
) -> tuple[Samples, np.ndarray]:
    """Return the samples whose class is not withheld, and their class indices."""
    labels = _encode_labels(samples, classes, name_index)
    kept_indices = np.flatnonzero(~np.isin(labels, withheld_indices))
    if len(kept_indices) == len(samples):
        return samples, labels
    return samples.take(kept_indices), labels[kept_indices]


def _encode_labels(samples: Samples, classes: RawDescriptions, name_index: NameIndex) -> np.ndarray:
    """Return each sample's class index, or raise InputError if a label has no description."""
    class_indices = {label: name_index.get(label) for label in dict.fromkeys(samples.labels)}
    if missing := [label for label, index in class_indices.items() if index is None]:
        used_indices = set(class_indices.values())
        unused = [name for index, name in enumerate(classes.names) if index not in used_indices]
        raise InputError(
            f"{classes.location} has no description of {format_names(missing)}, which the samples "
            f"have as a label.{format_suggestion(missing[0], unused or classes.names)}"
        )
    return np.array([class_indices[label] for label in samples.labels])


def _add_image_features(dataset: TrainingDataset) -> TrainingDataset:
    """Return `dataset` with its encoder's features, without unreadable or duplicate images."""
    assert dataset.encoder is not None
    features, errors = encode_images(dataset.encoder, dataset.samples.refs, dataset.fingerprints)
    for message in errors.values():
        log.warning("Skipped: %s", message)
    kept_indices = np.setdiff1d(_deduplicate_images(dataset), list(errors))
    labels = dataset.labels[kept_indices]
    if empty_classes := [dataset.names[index] for index in np.setdiff1d(dataset.labels, labels)]:
        raise InputError(f"None of the images of {format_names(empty_classes)} can be used.")
    return replace(
        dataset,
        samples=dataset.samples.take(kept_indices),
        fingerprints=dataset.fingerprints[kept_indices],
        labels=labels,
        features=_to_tensor(features[kept_indices], dataset.features.device),
        unreadable=list(errors.values()),
    )


def _deduplicate_images(dataset: TrainingDataset) -> np.ndarray:
    """Return the indices of the first copy of each image whose copies all have one label.

    A second copy would leak from a fold's training samples into its validation samples.
    """
    labels = dataset.labels
    _, first_indices, image_ids = np.unique(
        dataset.fingerprints, return_index=True, return_inverse=True
    )
    first_copies = first_indices[image_ids]
    is_readable = dataset.fingerprints != 0
    is_conflicting = np.isin(image_ids, image_ids[labels != labels[first_copies]]) & is_readable
    is_duplicate = (np.arange(len(labels)) != first_copies) & is_readable & ~is_conflicting
    for mask, reason in (
        (is_conflicting, "identical images under two labels"),
        (is_duplicate, "duplicate images"),
    ):
        if mask.any():
            refs = (dataset.samples.refs[index] for index in np.flatnonzero(mask))
            log.warning("Skipped %s: %s.", reason, format_names(map(name_region, refs), 4))
    return np.flatnonzero(~is_conflicting & ~is_duplicate)


def _to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` on `device`. On a CPU, a contiguous and writable array is not copied."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
