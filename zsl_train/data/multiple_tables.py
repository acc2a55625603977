"""Training rows from several sensor tables, such as one for each recording."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from zsl_runtime.errors import InputError
from zsl_runtime.readers.datasets import Samples, read_samples
from zsl_runtime.readers.leakage import find_leaking_columns
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.readers.sentinels import encode_labels
from zsl_runtime.utils.files import PathLike
from zsl_runtime.utils.names import normalize_name

log = logging.getLogger(__name__)


def read_training_tables(
    paths: Sequence[PathLike],
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    withheld_classes: Collection[str] = (),
) -> Samples:
    """Concatenate the training rows of `paths`, which need the sensor columns of the first."""
    parts: list[Samples] = []
    for path in paths:
        part = read_samples(
            path,
            "train",
            columns=parts[0].columns if parts else (),
            options=options,
            schema=parts[0].schema if parts else (),
            withheld_classes=withheld_classes,
        )
        if part.kind != "table":
            raise InputError(f"{path}: only sensor tables can be combined, and this is not one.")
        parts.append(part)
    samples = _concatenate_tables(parts, list(map(str, paths)))
    # A file whose classes are all withheld is read whole.
    withheld_keys = set(map(normalize_name, withheld_classes))
    is_used = [normalize_name(label) not in withheld_keys for label in samples.labels]
    if not any(is_used):
        return samples
    samples = samples.take(np.flatnonzero(is_used)).update_ranges()
    return samples if options.columns else _remove_leaking_columns(samples)


def _concatenate_tables(parts: list[Samples], file_names: list[str]) -> Samples:
    """Return the rows of `parts`. A file is at least one run, and one group if others have any."""
    labels, groups, runs = [], [], []
    for part, file_name in zip(parts, file_names, strict=True):
        labels += part.labels
        groups += part.groups or [file_name] * len(part)
        runs += [f"{file_name} {run}" for run in part.runs] or [file_name] * len(part)
    return replace(
        parts[0],
        labels=labels,
        features=np.vstack([part.features for part in parts]),
        groups=groups if any(part.groups for part in parts) else [],
        runs=runs,
        sentinel_message=" ".join(filter(None, (part.sentinel_message for part in parts))),
    )


def _remove_leaking_columns(samples: Samples) -> Samples:
    """Skip the columns that only all files together show to be no sensors, such as a fault code."""
    reasons = find_leaking_columns(
        dict(enumerate(samples.columns)),
        lambda column: samples.features[:, column].astype(float),
        encode_labels(samples.labels),
        set(samples.labels),
    )
    for column, reason in reasons.items():
        log.warning(
            "Skipped the column %r (%s). To use it, list it with --columns.",
            samples.columns[column],
            reason,
        )
    names = [name for column, name in enumerate(samples.columns) if column not in reasons]
    return samples.select_columns(names or samples.columns)
