"""The `train` function: validate, fit, calibrate and save."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import UNSET
from torch import Tensor

import zsl_runtime
from zsl_runtime.bundle.manifest import FORMAT_VERSION, Calibration, ClassInfo, InputSpec, Manifest
from zsl_runtime.bundle.run_directory import lock_run_directory
from zsl_runtime.classes.editing import warn_about_duplicates
from zsl_runtime.errors import InputError
from zsl_runtime.readers.datasets import Samples
from zsl_runtime.readers.options import ReadOptions
from zsl_runtime.utils.files import PathLike
from zsl_runtime.utils.names import format_names
from zsl_train.core.checkpoints import discard_checkpoints
from zsl_train.core.config import Config, parse_settings
from zsl_train.core.head import Head
from zsl_train.core.method import Method
from zsl_train.core.text_prior import add_text_prior
from zsl_train.core.trainer import TrainerConfig
from zsl_train.data.dataset import MIN_SEEN_CLASSES, TrainingDataset
from zsl_train.data.descriptions import ClassesInput
from zsl_train.data.loading import DataConfig, SamplesInput, build_dataset
from zsl_train.data.monitoring import MonitorConfig, MonitoredDataset
from zsl_train.data.splits import Fold, create_full_fold
from zsl_train.data.statistics import FitData
from zsl_train.devices import get_rank_and_world_size, join_process_group, select_device
from zsl_train.encoders.image import DEFAULT_IMAGE_SIZE, get_public_name
from zsl_train.methods import get_method
from zsl_train.methods.prompts import Prompts
from zsl_train.model_selection.calibration import compute_validation_metrics, fit_calibration
from zsl_train.model_selection.fold_evaluation import FoldPredictions
from zsl_train.model_selection.method_selection import list_candidate_methods, select_method
from zsl_train.model_selection.prompt_baseline import (
    compute_baseline_metrics,
    create_prompt_calibration,
    warn_if_near_chance,
)
from zsl_train.model_selection.small_jobs import transfer_calibration
from zsl_train.run import Run, RunRecord, list_boxes

_MAX_PARITY_SAMPLES = 64
_MAX_SEED = 2**32 - 1


def train(
    samples: SamplesInput | None = None,
    classes: ClassesInput | None = None,
    out: PathLike | None = None,
    *,
    method: str = "auto",
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    seed: int = 0,
    unseen: str | Path | Sequence[str] = (),
    encoder: str | None = None,
    image_size: int | None = None,
    parts: int = 0,
    text_encoder: str | None = None,
    columns: Sequence[str] = (),
    label_column: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    window: int = 1,
    false_alarm_rate: float | None = None,
    normal_class: str | None = None,
) -> Run:
    """Train a model. Its settings and calibration are selected on class folds of `samples`.

    Args:
        samples: A path, a list of sensor tables' paths, or a tuple (samples, labels) or
            (samples, labels, groups) whose samples are image paths, a feature matrix or a pandas
            frame of sensor readings. If it is None, the model classifies photos by their classes'
            names or texts alone.
        classes: A path, a dict or pandas frame of descriptions by class name, or a list of these.
            If it is None, each label is its class's description.
        out: The run directory to write, if any.
        method: A name in `zsl_train.methods.METHODS`, or "auto".
        settings: The keys and values of `--set`. A setting that is given is not searched.
        device: "auto", "cpu" or "cuda".
        seed: The random seed of the folds and of all training.
        unseen: Classes whose samples are withheld: names, a comma-separated string or a file.
        encoder: A timm or CLIP-style model's name, or two as "A,B". The default is SigLIP 2 if
            the classes have names or texts, and otherwise DINOv2-S.
        image_size: The side of the encoder's input in pixels.
        parts: The side of a grid of regions whose features are appended; 0 for none.
        text_encoder: A Hugging Face model for names and texts, or "tfidf". The default is the
            encoder's own text tower or, if it has none, SigLIP's.
        columns: The sensor columns to train on; by default they are selected automatically.
        label_column: The column of labels in a table, if it is not `label`.
        encoding: The codec of text files.
        sheet: The sheet to read from a workbook that has several.
        window: The number of consecutive sensor rows that each row's features summarise.
        false_alarm_rate: The fraction of normal rows that may raise an alarm; by default 0.01.
        normal_class: The class of normal operation, if it is not recognised; "" for none.

    Returns:
        The trained run, which `zsl_export.export` converts to a bundle.
    """
    settings = dict(settings or {})
    if not 0 <= seed <= _MAX_SEED:
        raise InputError(f"The seed must be from 0 to {_MAX_SEED}, not {seed}.")
    torch_device = select_device(device)
    config = DataConfig(
        unseen=unseen,
        encoder=encoder,
        image_size=image_size,
        parts=parts,
        text_encoder=text_encoder,
        read_options=ReadOptions(encoding, sheet, tuple(columns), label_column),
        monitor=MonitorConfig(window, false_alarm_rate, normal_class),
    )
    validate_samples = partial(_validate_samples, method, settings)
    with (
        join_process_group(torch_device),
        lock_run_directory(out if get_rank_and_world_size()[0] == 0 else None),
    ):
        dataset = build_dataset(
            samples, classes, config, device=torch_device, validate_samples=validate_samples
        )
        run = fit_run(dataset, method, settings, seed)
        warn_if_near_chance(run.manifest.validation)
        rank, _ = get_rank_and_world_size()
        if rank == 0:
            if out is not None:
                run.save(out)
            discard_checkpoints(dataset)
    return run


def _validate_samples(
    method_name: str,
    settings: Mapping[str, Any],
    samples: Samples,
    labels: np.ndarray,
    class_names: Sequence[str],
) -> None:
    """Raise InputError for invalid `settings`, or a class whose mean would reveal its sample."""
    if samples.kind == "image" and len(np.unique(labels)) < MIN_SEEN_CLASSES:
        if method_name not in ("auto", "prompts"):
            raise InputError(
                f"The method {method_name!r} needs samples of at least {MIN_SEEN_CLASSES} classes."
            )
        method_name = "prompts"
    method_type = get_method(list_candidate_methods(method_name, samples, settings)[0])
    config, _ = parse_settings(method_type.config_type, settings)
    singletons = [class_names[index] for index in np.flatnonzero(np.bincount(labels) == 1).tolist()]
    if singletons and not config.keep_samples:
        raise InputError(
            f"There is only one sample of {format_names(singletons)}, and a bundle would hold it "
            "in recognisable form. Add another, withhold the class with --unseen, or allow this "
            "with --set keep_samples=true."
        )


class _Fit(NamedTuple):
    """The final head, and the predictions of the validation folds, if there were any."""

    method_name: str
    config: Config
    head: Head
    calibration: Calibration
    validation: dict[str, float]
    predictions: list[FoldPredictions]


def _fit_without_folds(data: FitData, settings: Mapping[str, Any]) -> _Fit:
    config, _ = parse_settings(Prompts.config_type, settings)
    head = Head.fit(data, get_method("prompts").fit(data, config))
    return _Fit("prompts", config, head, create_prompt_calibration(config), {}, [])


def _fit_with_folds(
    data: FitData, method_name: str, settings: Mapping[str, Any], folds: Sequence[Fold]
) -> _Fit:
    method_name, result, evaluators = select_method(
        data.dataset, method_name, settings, data.seed, folds
    )
    predictions = [
        FoldPredictions.compute(evaluator, Head.fit(evaluator.data, method))
        for evaluator, method in zip(evaluators, result.methods, strict=True)
    ]
    config = _get_median_config(result.methods)
    method = get_method(method_name).fit(data, config)
    head = Head.fit(data, add_text_prior(method, data, config.text_weight or 0))
    if isinstance(method, Prompts):
        calibration = create_prompt_calibration(config)
        validation = compute_validation_metrics(predictions, calibration.gamma)
    else:
        calibration = transfer_calibration(fit_calibration(predictions), data, head.method)
        validation = compute_validation_metrics(predictions)
    validation |= compute_baseline_metrics(evaluators)
    return _Fit(method_name, config, head, calibration, validation, predictions)


@torch.no_grad()
def fit_run(
    dataset: TrainingDataset,
    method_name: str,
    settings: Mapping[str, Any],
    seed: int,
    folds: Sequence[Fold] = (),
) -> Run:
    """Search the settings on `folds`, by default the method's own, then fit on all samples."""
    start_time = time.perf_counter()
    data = FitData(dataset, create_full_fold(dataset), seed)
    if dataset.seen.sum() < MIN_SEEN_CLASSES:
        fit = _fit_without_folds(data, settings)
    else:
        fit = _fit_with_folds(data, method_name, settings, folds)
    head = fit.head
    fold_heads = [fold.head for fold in fit.predictions]
    encoder = dataset.encoder
    record = RunRecord(
        format=FORMAT_VERSION,
        manifest=_build_manifest(dataset, fit, seed),
        settings=msgspec.to_builtins(fit.config),
        seed=seed,
        encoder=encoder.spec if encoder else None,
        encoder_key=encoder.compute_key() if encoder else "",
        text_encoder=dataset.text_encoder,
        paths=[str(path.absolute()) for path in dataset.samples.paths],
        boxes=list_boxes(dataset.samples.refs),
    )

    run = Run(
        record=record,
        head=head.cpu(),
        descriptions=dataset.descriptions.cpu(),
        labels=dataset.labels,
        fingerprints=dataset.fingerprints,
        parity_features=_select_parity_features(dataset.features.cpu()),
        encoder_weights=head.method.encoder_weights,
        unreadable=dataset.unreadable,
    )
    entries = run.build_bank().classes
    warn_about_duplicates(entries, [entry for entry in entries if not entry.info.seen])
    if encoder:
        run = replace(
            run,
            folds=[fold.evaluator.data.fold for fold in fit.predictions],
            fold_heads=[item.cpu() for item in fold_heads] if head.method.iterative else [],
            fold_encoder_weights=[fold_head.method.encoder_weights for fold_head in fold_heads],
        )
    return replace(run, seconds=time.perf_counter() - start_time)


def _select_parity_features(features: Tensor) -> Tensor:
    """Return evenly spaced rows of `features`, or two synthetic rows if it has fewer."""
    if len(features) < 2:
        return torch.arange(2.0 * features.shape[1]).view(2, -1).sin()
    return features[:: len(features) // _MAX_PARITY_SAMPLES + 1].clone()


def _get_median_config(fold_methods: Sequence[Method]) -> Config:
    """Return the config with the median `steps`, which early stopping has set for each fold."""
    configs = sorted(
        (method.config for method in fold_methods),
        key=lambda config: config.steps if isinstance(config, TrainerConfig) else 0,
    )
    return configs[len(configs) // 2]


def _build_manifest(dataset: TrainingDataset, fit: _Fit, seed: int) -> Manifest:
    method = fit.head.method
    encoder = dataset.encoder
    monitor = dataset.monitor if isinstance(dataset, MonitoredDataset) else None
    return Manifest(
        format=FORMAT_VERSION,
        method=fit.method_name,
        input=InputSpec(
            kind=dataset.samples.kind,
            feature_dim=monitor.sensor_count if monitor else dataset.features.shape[1],
            monitor=monitor or UNSET,
            columns=dataset.samples.columns,
            schema=dataset.samples.schema or UNSET,
            image_size=encoder.spec.image_size if encoder else DEFAULT_IMAGE_SIZE,
            intensity_range=(encoder and encoder.intensity_range) or UNSET,
        ),
        sources=dataset.sources,
        classes=[
            ClassInfo(name=name, seen=is_seen)
            for name, is_seen in zip(dataset.names, dataset.seen.tolist(), strict=True)
        ],
        calibration=fit.calibration,
        pair_dim=method.pair_dim,
        rows_are_embeddings=method.rows_are_embeddings,
        holds_samples=fit.config.keep_samples,
        validation=fit.validation,
        provenance={
            "zsl": zsl_runtime.__version__,
            "encoder": get_public_name(encoder.spec.name) if encoder else None,
            "encoder_licence": encoder.license if encoder else None,
            "training_samples": len(dataset.samples),
            "seed": seed,
            "settings": msgspec.to_builtins(fit.config),
        },
    )
