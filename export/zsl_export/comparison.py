"""`compare`: several methods on the same features and folds, each exported and timed."""

import logging
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zsl_export.graphs.tracing import trace_head
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.bundle.summary import describe_sources
from zsl_runtime.errors import InputError, ZslError
from zsl_runtime.predictor import Predictor
from zsl_runtime.readers.options import ReadOptions
from zsl_train.api import fit_run
from zsl_train.core.checkpoints import discard_checkpoints
from zsl_train.core.config import Config, parse_settings
from zsl_train.core.method import Method
from zsl_train.data.loading import DataConfig, build_dataset
from zsl_train.data.monitoring import MonitorConfig
from zsl_train.devices import select_device
from zsl_train.encoders.image import get_public_name
from zsl_train.methods import get_method
from zsl_train.model_selection.prompt_baseline import warn_if_near_chance
from zsl_train.model_selection.search import create_method_folds
from zsl_train.run import Run

log = logging.getLogger(__name__)

QUICK_METHODS = ("prototype", "sae", "eszsl", "ridge", "rkt", "dmap", "transfer-increment", "dap")
TABLE_METHODS = ("signature", "sensor", "fdat")
_TIMING_ROW_COUNT = 512
_TIMING_REPEAT_COUNT = 3
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        rows: Each method's metrics, by descending H. A failed one has only "method" and "error".
        origin: What the methods shared: the sample and fold counts, encoder and descriptions.
    """

    rows: list[dict[str, Any]]
    origin: dict[str, Any]


def create_head_bundle(run: Run) -> Bundle:
    """Return a bundle that takes the encoder's features in place of images."""
    spec = InputSpec(kind="features", feature_dim=run.parity_features.shape[1])
    graphs = trace_head(run.head, run.parity_features, run.descriptions)
    manifest = run.replace_manifest(input=spec).manifest
    return Bundle(manifest, run.build_bank(), graphs, np.unique(run.fingerprints))


def _measure_cost(run: Run, encoder_bytes: int) -> dict[str, float]:
    """Return the unoptimised bundle's size, and its time for a sample without the encoder."""
    feature_dim = run.parity_features.shape[1]
    bundle = create_head_bundle(run)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.zsl")
        bundle.save(path)
        bundle_bytes = path.stat().st_size + encoder_bytes
    predictor = Predictor(bundle, "cpu")
    features = np.resize(run.parity_features, (_TIMING_ROW_COUNT, feature_dim))
    durations = []
    for _ in range(_TIMING_REPEAT_COUNT):
        start_time = time.perf_counter()
        predictor.predict_batch(features)
        durations.append(time.perf_counter() - start_time)
    return {"bundle_mb": bundle_bytes / 1e6, "microseconds": 1e6 * min(durations) / len(features)}


def _select_settings(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in names}


def compare(
    samples: Any,
    classes: Any = None,
    methods: Sequence[str] = (),
    *,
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
) -> Comparison:
    """Validate `methods` on the same features and folds.

    The default is `QUICK_METHODS` and, for a sensor table, `TABLE_METHODS`. Each of `settings`
    applies to the methods that have it. The other arguments are those of `zsl_train.train`.
    """
    settings = settings or {}
    setting_names = {
        method: get_method(method).config_type.__struct_fields__
        for method in methods or QUICK_METHODS + TABLE_METHODS
        if method != "auto"
    }
    if unknown_names := set(settings).difference(*setting_names.values()):
        raise InputError(f"None of these methods has the setting {min(unknown_names)!r}.")
    read_options = ReadOptions(encoding, sheet, tuple(columns), label_column)
    monitor = MonitorConfig(window, false_alarm_rate, normal_class)
    data_config = DataConfig(
        unseen, encoder, image_size, parts, text_encoder, read_options, monitor
    )
    dataset = build_dataset(samples, classes, data_config, device=select_device(device))

    shared_config, _ = parse_settings(Config, _select_settings(settings, Config.__struct_fields__))
    fold_count = Method.get_default_fold_count(shared_config)
    folds = create_method_folds(dataset, fold_count, shared_config, seed)
    encoder_weights = dataset.encoder.parameters() if dataset.encoder else ()
    encoder_bytes = _FLOAT32_BYTES * sum(weight.numel() for weight in encoder_weights)
    default_methods = QUICK_METHODS + (TABLE_METHODS if dataset.samples.kind == "table" else ())
    rows: list[dict[str, Any]] = []
    for method in methods or default_methods:
        log.info("Fitting %s", method)
        names = setting_names.get(method, Config.__struct_fields__)
        try:
            run = fit_run(dataset, method, _select_settings(settings, names), seed, folds)
            metrics = run.manifest.validation | {"fit_seconds": run.seconds}
            rows.append({"method": method} | metrics | _measure_cost(run, encoder_bytes))
        except ZslError as error:
            rows.append({"method": method, "error": str(error)})
    discard_checkpoints(dataset)
    origin = {
        "samples": len(dataset.labels),
        "folds": len(folds),
        "encoder": get_public_name(dataset.encoder.spec.name) if dataset.encoder else None,
        "descriptions": describe_sources(dataset.sources),
    }
    rows.sort(key=lambda row: -row.get("h", -1))
    if "error" not in rows[0]:
        warn_if_near_chance(rows[0])
    return Comparison(rows, origin)
