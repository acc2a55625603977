"""Labelled field samples: their class indices, and their scores for recalibration."""

import logging
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from zsl_runtime.bundle.class_bank import ClassBank
from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.readers.sample_ref import compute_fingerprints
from zsl_runtime.utils.names import format_names, format_suggestion, normalize_name
from zsl_runtime.utils.progress import track_progress

log = logging.getLogger(__name__)
_MAX_SUGGESTIONS = 5


def encode_labels(bank: ClassBank, labels: Sequence[str]) -> np.ndarray:
    """Return each label's class index, or -1 with a warning if `bank` does not list it."""
    indices = {name: bank.index.get(name) for name in dict.fromkeys(labels)}
    if unlisted_names := [name for name, index in indices.items() if index is None]:
        tested_keys = set(map(normalize_name, indices))
        untested_names = [name for name in bank.names if normalize_name(name) not in tested_keys]
        suggestions = [
            format_suggestion(name, untested_names) for name in unlisted_names[:_MAX_SUGGESTIONS]
        ]
        log.warning(
            "The model does not list %s, so those samples count only as ones to reject.%s",
            format_names(unlisted_names),
            "".join(dict.fromkeys(suggestions)),
        )
    return np.array([-1 if indices[name] is None else indices[name] for name in labels])


class FieldSamples(NamedTuple):
    """The readable, distinct samples that a model was not fitted on.

    Attributes:
        scores: The raw scores, (samples, classes).
        signals: (samples, 2).
        labels: The true class indices; -1 for a class that the model does not list.
        fingerprints: Each sample's hash.
        skipped_count: The number of training samples, earlier examples and repeats.
        errors: The message for each sample that could not be read.
    """

    scores: np.ndarray
    signals: np.ndarray
    labels: np.ndarray
    fingerprints: list[int]
    skipped_count: int
    errors: list[str]


def score_field_samples(
    pipeline: Pipeline,
    batches: Iterable[Batch],
    labels: Sequence[str],
    used_fingerprints: np.ndarray,
    threads: int,
) -> FieldSamples:
    """Score `batches` as prediction does, and skip the samples that have `used_fingerprints`.

    Raises:
        InputError: The number of `labels` is wrong, or no sample is usable.
    """
    batches = list(batches)
    fingerprints = compute_fingerprints(
        sample for batch in batches for sample in pipeline.list_samples(batch)
    )
    if len(fingerprints) != len(labels) or not labels:
        raise InputError(f"There are {len(fingerprints)} samples and {len(labels)} labels.")
    is_usable = np.zeros(len(labels), bool)
    is_usable[np.unique(fingerprints, return_index=True)[1]] = True
    is_usable &= ~np.isin(fingerprints, used_fingerprints)
    is_usable |= fingerprints == 0  # files that cannot be opened, which scoring reports
    masks = np.split(is_usable, np.cumsum([len(batch.names) for batch in batches])[:-1])  # views
    remaining = [(batch, mask) for batch, mask in zip(batches, masks, strict=True) if mask.any()]
    results = pipeline.map_batches(pipeline.score, (batch for batch, _ in remaining), threads)
    scores = []
    signals = []
    errors: list[str] = []
    progress = track_progress(results, "Scoring", len(remaining))
    for scored, (_, mask) in zip(progress, remaining, strict=True):
        errors += scored.embedded.errors.values()
        mask[list(scored.embedded.errors)] = False
        scores.append(scored.scores[mask])
        signals.append(scored.embedded.signals[mask])
    if errors and not is_usable.any():
        raise InputError(f"None of the new samples can be read. {errors[0]}")
    if not is_usable.any():
        raise InputError(
            f"The model was trained or calibrated on all {len(labels)} of these samples. Use "
            "other samples, or the bundle from before its calibration."
        )
    return FieldSamples(
        scores=np.concatenate(scores),
        signals=np.concatenate(signals),
        labels=encode_labels(pipeline.bank, list(compress(labels, is_usable))),
        fingerprints=fingerprints[is_usable].tolist(),
        skipped_count=int((~is_usable).sum()) - len(errors),
        errors=errors,
    )
