"""Diagnostics of class descriptions, which `zsl inspect` reports before training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from zsl_runtime.bundle.manifest import DescriptionSource
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.utils.names import NameIndex, format_names
from zsl_train.core.config import Config
from zsl_train.core.linalg import compute_row_spectrum
from zsl_train.core.method import scale_descriptions, scaled
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.descriptions import ClassesInput, read_descriptions, vectorize_descriptions
from zsl_train.data.loading import DataConfig, SamplesInput, build_dataset, resolve_withheld_classes
from zsl_train.data.splits import create_class_folds
from zsl_train.data.statistics import FitData
from zsl_train.devices import select_device
from zsl_train.methods.dmap import compute_coefficient_map

_DISTANCE_TOLERANCE = 1e-6
_MIN_IN_SPAN_FRACTION = 0.5
_MIN_CONSISTENCY_GAIN = 0.05  # as a fraction of the interval from chance to 1
_FOLD_COUNT = 5


@dataclass(frozen=True)
class Finding:
    """A defect of the data and its remedy. Field names are keys of `inspect --json`."""

    kind: str
    problem: str
    advice: str


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_descriptions`. Field names are keys of `inspect --json`.

    Attributes:
        seen_classes: The number of seen classes.
        unseen_classes: The number of unseen classes.
        in_span: The fraction of each unseen description's norm in the seen descriptions' span.
        consistency: DMaP's relationship consistency on class folds, in (0, 1]; None without
            samples.
        consistency_by_chance: The same with the seen classes' descriptions permuted.
        findings: The defects.
    """

    seen_classes: int
    unseen_classes: int
    in_span: dict[str, float]
    consistency: float | None
    consistency_by_chance: float | None
    findings: list[Finding]


def inspect_descriptions(
    samples: SamplesInput | None,
    classes: ClassesInput,
    config: DataConfig | None = None,
    *,
    device: str = "auto",
    seed: int = 0,
) -> Inspection:
    """Check whether the descriptions of `classes` can support zero-shot classification.

    `samples` and `classes` are as for `train`. If `samples` is None, every class that is not in
    `config.unseen` counts as seen, and consistency is not measured.
    """
    config = config or DataConfig()
    if samples is None:
        raw_descriptions = read_descriptions(classes, config.read_options)
        names = raw_descriptions[0].names
        name_index = NameIndex(names, "class", raw_descriptions[0].location)
        withheld = resolve_withheld_classes(config.unseen, name_index, config.read_options)
        seen = ~np.isin(np.arange(len(names)), withheld)
        sources, descriptions = vectorize_descriptions(raw_descriptions, seen, config.text_encoder)
        return _inspect_vectors(names, seen, sources, torch.from_numpy(descriptions))
    dataset = build_dataset(samples, classes, config, device=select_device(device))
    actual, by_chance = _compute_fold_consistency(dataset, seed)
    inspection = _inspect_vectors(
        dataset.names, dataset.seen, dataset.sources, dataset.descriptions.cpu()
    )
    return replace(
        inspection,
        consistency=actual,
        consistency_by_chance=by_chance,
        findings=[
            *inspection.findings,
            # A text prior works even where similar texts do not imply similar samples.
            *([] if dataset.text_alignment else _check_consistency(actual, by_chance)),
            *_check_sentinel_rows(dataset.samples),
        ],
    )


def compute_span_basis(descriptions: Tensor) -> Tensor:
    """Return orthonormal columns B that span the rows of `descriptions`. The projector is B B'."""
    return compute_row_spectrum(descriptions)[1]


def compute_consistency(
    seen_means: Tensor, seen_descriptions: Tensor, unseen_means: Tensor, unseen_descriptions: Tensor
) -> float:
    """Return DMaP's relationship consistency, in (0, 1].

    It is 1 if unseen classes are the same linear combinations of the seen classes in feature
    space and in description space. Each argument has one row for each class.
    """
    from_features = unseen_means @ compute_coefficient_map(seen_means) @ seen_means
    from_descriptions = (
        unseen_descriptions @ compute_coefficient_map(seen_descriptions) @ seen_means
    )
    norm_products = (from_features.norm(dim=1) * from_descriptions.norm(dim=1)).clamp(min=1e-12)
    return float(torch.exp(-(from_features - from_descriptions).norm(dim=1) / norm_products).mean())


def _compute_fold_consistency(dataset: TrainingDataset, seed: int) -> tuple[float, float]:
    """Return the mean consistency over class folds, with true and with permuted descriptions."""
    config = Config()
    fold_values = []
    for fold in create_class_folds(dataset, _FOLD_COUNT, seed, use_predefined_split=False):
        data = FitData(dataset, fold).normalized
        class_features = (
            dataset.features[dataset.labels == label] for label in fold.unseen_classes
        )
        unseen_means = torch.stack([data.transform(rows).mean(0) for rows in class_features])
        seen_descriptions = scaled(data, config)
        permuted_descriptions = seen_descriptions.roll(len(seen_descriptions) // 2, 0)
        unseen_descriptions = scaled(data, config, data.unseen_descriptions)
        fold_values.append(
            [
                compute_consistency(
                    data.means, descriptions, unseen_means.double(), unseen_descriptions
                )
                for descriptions in (seen_descriptions, permuted_descriptions)
            ]
        )
    actual, by_chance = np.mean(fold_values, axis=0)
    return float(actual), float(by_chance)


def _inspect_vectors(
    names: Sequence[str],
    seen: np.ndarray,
    sources: Sequence[DescriptionSource],
    descriptions: Tensor,
) -> Inspection:
    """Return the diagnostics that need no samples."""
    descriptions = descriptions.double()
    center = descriptions[seen].mean(0)
    vectors = scale_descriptions(descriptions, center, sources, Config(scaling="range"))
    projections = vectors @ compute_span_basis(vectors[seen])
    norms = vectors.norm(dim=1)
    fractions = torch.where(norms > 0, projections.norm(dim=1) / norms, 1).tolist()
    in_span = {names[index]: fractions[index] for index in np.flatnonzero(~seen).tolist()}
    return Inspection(
        seen_classes=int(seen.sum()),
        unseen_classes=int((~seen).sum()),
        in_span=in_span,
        consistency=None,
        consistency_by_chance=None,
        findings=[
            *_check_separability(names, vectors, projections),
            *_check_span(in_span),
            *_check_constant_attributes(sources, descriptions[seen]),
        ],
    )


def _find_coincident_pairs(points: Tensor) -> list[tuple[int, int]]:
    """Return the index pairs of coincident rows, which are adjacent along a fixed direction."""
    direction = torch.linspace(1, 2, points.shape[1], dtype=points.dtype).sin()
    order = (points @ direction).argsort(stable=True).tolist()
    distances = (points[order[1:]] - points[order[:-1]]).norm(dim=1)
    ranks = (distances < _DISTANCE_TOLERANCE).nonzero()[:, 0].tolist()
    return [(order[rank], order[rank + 1]) for rank in ranks]


def _check_separability(
    names: Sequence[str], vectors: Tensor, projections: Tensor
) -> list[Finding]:
    """Report classes whose `projections` onto the seen descriptions' span coincide."""
    findings = []
    for first, second in sorted(map(sorted, _find_coincident_pairs(projections))):
        if (vectors[first] - vectors[second]).norm() < _DISTANCE_TOLERANCE:
            cause = "have the same description"
            advice = "Add an attribute that separates them."
        else:
            cause = "differ only in ways that the seen classes never show"
            advice = "Collect samples of a class that shows the difference."
        message = f"{names[first]!r} and {names[second]!r} {cause}."
        findings.append(Finding("twins", message, advice))
    return findings


def _check_span(in_span: dict[str, float]) -> list[Finding]:
    names = [name for name, fraction in in_span.items() if fraction < _MIN_IN_SPAN_FRACTION]
    if not names:
        return []
    message = f"Most of the description of {format_names(names)} is unlike any mix of seen classes."
    advice = "Describe it in the seen classes' terms, or collect samples of a similar class."
    return [Finding("outside span", message, advice)]


def _check_constant_attributes(
    sources: Sequence[DescriptionSource], seen_descriptions: Tensor
) -> list[Finding]:
    column_names = [  # empty for a column that is not a named attribute
        name if source.kind == "attributes" else ""
        for source in sources
        for name in source.names or [""] * source.dim
    ]
    constant_mask = (seen_descriptions == seen_descriptions[0]).all(dim=0).tolist()
    names = [
        name
        for name, is_constant in zip(column_names, constant_mask, strict=True)
        if name and is_constant
    ]
    if not names:
        return []
    message = (
        f"All seen classes have the same value of {format_names(names)}, so it cannot be learned."
    )
    advice = "Collect samples of a class with another value, or remove the column."
    return [Finding("constant attributes", message, advice)]


def _check_sentinel_rows(samples: Samples) -> list[Finding]:
    if not samples.sentinel_message:
        return []
    advice = "Training skips these rows too. To use them, fill in the missing readings."
    return [Finding("sentinel rows", samples.sentinel_message, advice)]


def _check_consistency(actual: float, by_chance: float) -> list[Finding]:
    if actual - by_chance < _MIN_CONSISTENCY_GAIN * (1 - by_chance):
        message = (
            "Classes with similar descriptions hardly have more similar samples than others do."
        )
        advice = "Describe what can be seen or measured, or try another kind of description."
        return [Finding("inconsistent", message, advice)]
    return []
