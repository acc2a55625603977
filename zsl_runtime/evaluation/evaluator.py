"""Evaluation of a model on labelled samples that it was not trained on."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from zsl_runtime.bundle.schema import estimate_schema
from zsl_runtime.classes.field_samples import encode_labels
from zsl_runtime.errors import InputError
from zsl_runtime.evaluation.cached_features import batch_cached_features, is_cacheable
from zsl_runtime.evaluation.detection_delay import RunSummary, compute_event_metrics, summarize_runs
from zsl_runtime.inference.detection import ABNORMALITY_INDEX
from zsl_runtime.inference.events import EventDetector
from zsl_runtime.inference.monitor_pipeline import MonitorPipeline
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.metrics import (
    Margins,
    compute_calibration_error,
    compute_harmonic_mean,
    compute_percentage,
    compute_roc_auc,
    compute_sample_weights,
)
from zsl_runtime.predictor import Predictor
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.monitor_rows import MonitorPreprocessor
from zsl_runtime.readers.datasets import Samples, Split, read_samples
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from zsl_runtime.utils.files import PathLike
from zsl_runtime.utils.progress import track_progress

NORMAL_CLASS_NAME = "normal"


@dataclass(frozen=True)
class Evaluation:
    """The predictions for labelled samples. Each array has one row for each evaluated sample.

    Attributes:
        pipeline: The evaluated model.
        samples: The evaluated samples: those that are readable and were not trained on.
        labels: The true class indices; -1 for a class that the model does not list.
        nearest: The predicted class indices.
        confidence: See `Prediction`.
        novelty: See `Prediction`.
        unknown: Whether the sample was rejected.
        margin: The best seen score minus the best unseen score, at γ = 0.
        best_seen_unseen: The indices of those two classes, (samples, 2).
        embeddings: (samples, embedding_dim).
        abnormality: See `MonitorPrediction`; undefined unless the model has a detector.
        skipped_training_count: The number of samples that were skipped as training samples.
        errors: The message for each sample that could not be read.
    """

    pipeline: Pipeline
    samples: Samples
    labels: np.ndarray
    nearest: np.ndarray
    confidence: np.ndarray
    novelty: np.ndarray
    unknown: np.ndarray
    margin: np.ndarray
    best_seen_unseen: np.ndarray
    embeddings: np.ndarray
    abnormality: np.ndarray
    skipped_training_count: int
    errors: list[str]

    def get_margins(self, indices: np.ndarray | None = None) -> Margins:
        """Return the margins of the samples at `indices`; by default, of all listed classes."""
        if indices is None:
            indices = np.flatnonzero(self.labels >= 0)
        return Margins.from_best_classes(
            margin=self.margin[indices],
            best_classes=self.best_seen_unseen[indices],
            labels=self.labels[indices],
            seen=self.pipeline.bank.seen,
        )

    def compute_accuracies(self, indices: np.ndarray) -> dict[str, float | None]:
        """Return mean per-class accuracies in percent, and AUSUC, of the samples at `indices`.

        The samples must be of listed classes. A metric is None if they lack the seen or the unseen
        classes that it needs.
        """
        if not len(indices):
            return dict.fromkeys(("zsl", "unseen", "seen", "h", "ausuc"))
        labels = self.labels[indices]
        is_seen = self.pipeline.bank.seen[labels]
        is_correct = self.nearest[indices] == labels
        seen_accuracy = 100 * (compute_sample_weights(labels, is_seen) @ is_correct)
        unseen_accuracy = 100 * (compute_sample_weights(labels, ~is_seen) @ is_correct)
        harmonic_mean = compute_harmonic_mean(seen_accuracy, unseen_accuracy)
        curve_metrics = self.get_margins(indices).compute_metrics(0)
        has_seen = is_seen.any()
        has_unseen = not is_seen.all()
        return {
            "zsl": curve_metrics["zsl"] if has_unseen else None,
            "unseen": float(unseen_accuracy) if has_unseen else None,
            "seen": float(seen_accuracy) if has_seen else None,
            "h": float(harmonic_mean) if has_seen and has_unseen else None,
            "ausuc": curve_metrics["ausuc"] if has_seen and has_unseen else None,
        }

    @cached_property
    def runs(self) -> list[RunSummary]:
        """The events and the detection delays of each run; none without a detector."""
        pipeline = self.pipeline
        if not isinstance(pipeline, MonitorPipeline) or pipeline.normal_index is None:
            return []
        is_normal = self.labels == pipeline.normal_index
        samples = self.samples
        detector = EventDetector.create(pipeline)
        run_names = samples.list_run_names()
        return summarize_runs(self.abnormality, samples.labels, is_normal, run_names, detector)

    def to_dict(self) -> dict[str, Any]:
        """Return what `zsl evaluate --json` prints. Accuracies and rates are in percent."""
        bank = self.pipeline.bank
        manifest = self.pipeline.manifest
        is_listed = self.labels >= 0
        is_seen = is_listed & bank.seen[self.labels]
        is_correct = (self.nearest == self.labels)[is_listed]
        metrics: dict[str, Any] = self.compute_accuracies(np.flatnonzero(is_listed)) | {
            "accuracy": compute_percentage(is_correct),
            "seen_only": compute_percentage((self.best_seen_unseen[:, 0] == self.labels)[is_seen]),
            "rejected_seen": compute_percentage(self.unknown[is_seen]),
            "rejected_unseen": compute_percentage(self.unknown[is_listed & ~is_seen]),
            "rejected_unlisted": compute_percentage(self.unknown[~is_listed]),
            "precision": compute_percentage((self.nearest == self.labels)[~self.unknown]),
            "coverage": compute_percentage(~self.unknown),
        }
        if is_listed.any():
            confidence = self.confidence[is_listed]
            metrics["calibration_error"] = compute_calibration_error(confidence, is_correct)
            if not is_listed.all():
                metrics["novelty_roc_area"] = compute_roc_auc(
                    self.novelty[~is_listed], self.novelty[is_listed]
                )
        if (normal_index := _find_normal_class(self.pipeline)) is not None:
            is_alarm = (self.nearest != normal_index) | self.unknown
            metrics["false_alarms"] = compute_percentage(is_alarm[self.labels == normal_index])
            metrics["missed_faults"] = compute_percentage(~is_alarm[self.labels != normal_index])
        if self.runs:
            metrics |= compute_event_metrics(self.runs)
        return metrics | {
            "samples": len(self.labels),
            "unlisted_samples": int((~is_listed).sum()),
            "training_samples_left_out": self.skipped_training_count,
            "errors": len(self.errors),
            "gamma": manifest.calibration.gamma,
            "encoder": manifest.provenance.get("encoder"),
            "transductive": manifest.transductive,
        }


def _find_normal_class(pipeline: Pipeline) -> int | None:
    """Return the index of the "no fault" class: by name, or else by its all-zero description."""
    if isinstance(pipeline, MonitorPipeline) and pipeline.normal_index is not None:
        return pipeline.normal_index
    bank = pipeline.bank
    if (index := bank.index.get(NORMAL_CLASS_NAME)) is not None:
        return index
    for index, entry in enumerate(bank.classes):
        if entry.info.described and not entry.description.any():
            return index
    return None


def read_labeled_samples(
    predictor: Predictor,
    source: PathLike | Samples,
    split: Split | None,
    splits_file: PathLike | None = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> Samples:
    """Read the samples of `split` from `source`, in the layout that `predictor` takes."""
    if isinstance(source, Samples):
        source = source.select_split(split)
    else:
        spec = predictor.pipeline.manifest.input
        source = read_samples(
            source,
            split,
            columns=spec.columns,
            splits_file=splits_file,
            options=options,
            schema=spec.schema
            or estimate_schema(spec.columns, predictor.bundle.files["embed.onnx"]),
        )
    return predictor.preprocessor.conform_samples(source)


class _SampleResults(NamedTuple):
    """The arrays of an `Evaluation`, before unreadable samples are removed."""

    is_readable: np.ndarray
    nearest: np.ndarray
    confidence: np.ndarray
    novelty: np.ndarray
    unknown: np.ndarray
    margin: np.ndarray
    best_seen_unseen: np.ndarray
    embeddings: np.ndarray
    abnormality: np.ndarray


def _evaluate_batch(pipeline: Pipeline, batch: Batch) -> tuple[_SampleResults, list[str]]:
    """Return the results for `batch`, and the messages of its unreadable samples."""
    scored = pipeline.score(batch)
    errors = scored.embedded.errors
    decisions = pipeline.decide(scored)
    margin, best_seen_unseen = pipeline.compare_seen_unseen(scored)
    results = _SampleResults(
        is_readable=np.isin(np.arange(len(scored.scores)), list(errors), invert=True),
        nearest=decisions.nearest,
        confidence=decisions.confidence,
        novelty=decisions.novelty,
        unknown=decisions.unknown,
        margin=margin,
        best_seen_unseen=best_seen_unseen,
        embeddings=scored.embedded.embeddings,
        abnormality=scored.embedded.signals[:, ABNORMALITY_INDEX],
    )
    return results, list(errors.values())


def evaluate(
    model: Predictor | PathLike,
    samples: PathLike | Samples,
    *,
    splits_file: PathLike | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    label_column: str | None = None,
) -> Evaluation:
    """Predict the test samples, skipping any that the model was trained on.

    Samples of classes that the model does not list measure its rejection of unknown classes.
    On a CPU, a single-stage encoder's features are cached, so that no image is encoded twice.

    Args:
        model: A predictor, or the path of a `.zsl` file.
        samples: Labelled samples, in any format that training accepts.
        splits_file: A file that assigns the samples of a feature file to splits.
        encoding: The codec of text files.
        sheet: The sheet to read from a workbook that has several.
        label_column: The column of labels, if it is not `label`.

    Raises:
        InputError: Every sample is a training sample or is unreadable.
    """
    predictor = model if isinstance(model, Predictor) else Predictor(model)
    pipeline = predictor.pipeline
    options = ReadOptions(encoding, sheet, label_column=label_column)
    all_samples = read_labeled_samples(predictor, samples, "test", splits_file, options)
    fingerprints = all_samples.compute_fingerprints()
    is_training = np.isin(fingerprints, predictor.bundle.fingerprints)
    test_samples = all_samples.take(np.flatnonzero(~is_training))
    if not len(test_samples):
        raise InputError(
            f"The model was trained on all {len(all_samples)} of these samples, or was calibrated "
            "with them. Evaluate it on others, or mark some as 'test' in a 'split' column "
            "before training."
        )
    scorer = pipeline
    if isinstance(preprocessor := predictor.preprocessor, MonitorPreprocessor):
        batches = preprocessor.batch_runs(all_samples, ~is_training, pipeline.batch_size)
    elif is_cacheable(pipeline, test_samples.refs):
        scorer, batches = batch_cached_features(
            predictor, pipeline, test_samples.refs, fingerprints[~is_training]
        )
    else:
        batches = predictor.batch_samples(test_samples.inputs)
    batch_count = math.ceil(len(test_samples) / scorer.batch_size)
    outputs = scorer.map_batches(partial(_evaluate_batch, scorer), batches, predictor.threads)
    batch_results = []
    errors: list[str] = []
    for results, batch_errors in track_progress(outputs, "Evaluating", batch_count):
        batch_results.append(results)
        errors += batch_errors
    results = _SampleResults._make(map(np.concatenate, zip(*batch_results, strict=True)))
    is_readable = results.is_readable
    if not is_readable.any():
        raise InputError(f"None of the samples can be read. {errors[0]}")
    readable_samples = test_samples.take(np.flatnonzero(is_readable))
    return Evaluation(
        pipeline=pipeline,
        samples=readable_samples,
        labels=encode_labels(pipeline.bank, readable_samples.labels),
        nearest=results.nearest[is_readable],
        confidence=results.confidence[is_readable],
        novelty=results.novelty[is_readable],
        unknown=results.unknown[is_readable],
        margin=results.margin[is_readable],
        best_seen_unseen=results.best_seen_unseen[is_readable],
        embeddings=results.embeddings[is_readable],
        abnormality=results.abnormality[is_readable],
        skipped_training_count=len(all_samples) - len(test_samples),
        errors=errors,
    )
