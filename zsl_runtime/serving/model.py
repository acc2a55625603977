"""One loaded version of the served bundle."""

import hashlib
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zsl_runtime.backends.loading import create_self_test_pixels
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.errors import BundleError
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.predictor import Predictor, override_calibration
from zsl_runtime.preprocessing.monitor_rows import MonitorPreprocessor
from zsl_runtime.serving.options import RequestOptions, split_names
from zsl_runtime.serving.single_rows import SingleRowPredictor

PredictorFactory = Callable[[Bundle], Predictor]
_MAX_CACHED_OPTIONS = 64
_HASH_CHUNK_BYTES = 1 << 20


class ResolvedOptions(NamedTuple):
    """A request's options, and the pipeline that has its thresholds."""

    pipeline: Pipeline
    options: PredictionOptions


class ServedModel:
    """A predictor that has passed a warm-up. A request uses one instance from start to end.

    Attributes:
        name: The file's name without its suffix.
        sha256: The file's hash.
        single_rows: Set if the model is a fault monitor.
        resolve_options: Validates a request's options against this model, or raises InputError.
    """

    def __init__(self, predictor: Predictor, name: str, sha256: str) -> None:
        self.predictor = predictor
        self.name = name
        self.sha256 = sha256
        self.spec = predictor.pipeline.manifest.input
        preprocessor = predictor.preprocessor
        self.single_rows = (
            SingleRowPredictor(preprocessor)
            if isinstance(preprocessor, MonitorPreprocessor)
            else None
        )
        # No reference to `self`: a cycle would keep a replaced encoder's memory until a collection.
        self.resolve_options = lru_cache(_MAX_CACHED_OPTIONS)(
            partial(_resolve_options, predictor.pipeline)
        )

    @classmethod
    def load(
        cls,
        path: Path,
        create_predictor: PredictorFactory,
        previous_spec: InputSpec | None,
        *,
        low_latency: bool,
    ) -> "ServedModel":
        """Load and warm up the bundle at `path`.

        Raises:
            BundleError: It cannot be run, or it takes other samples than `previous_spec`.
        """
        bundle = Bundle.load(path)
        if previous_spec:
            _check_compatibility(bundle, previous_spec)
        if bundle.manifest.input == previous_spec:
            # A stream keeps its window for as long as its monitor is the same object.
            bundle = bundle.replace_manifest(input=previous_spec)
        predictor = create_predictor(bundle)
        _warm_up(predictor, path, low_latency)
        return cls(predictor, path.stem, _hash_file(path))

    def describe(self) -> dict[str, Any]:
        """Return the response of `/info`."""
        return {
            "name": self.name,
            "sha256": self.sha256,
            "device": self.predictor.device,
            "batch_size": self.predictor.pipeline.batch_size,
            "input": self.predictor.info()["input"],
            "classes": self.predictor.classes,
        }


def _resolve_options(pipeline: Pipeline, request_options: RequestOptions) -> ResolvedOptions:
    thresholds = (
        request_options.gamma,
        request_options.reject_rate,
        request_options.min_confidence,
    )
    if thresholds != (None, None, None):
        calibration = override_calibration(pipeline.manifest.calibration, *thresholds)
        pipeline = pipeline.replace_manifest(calibration=calibration)
    only = request_options.only
    options = PredictionOptions(
        mode=request_options.mode,
        top_k=request_options.top_k,
        explain=request_options.explain,
        only=None if only is None else split_names(only, pipeline.bank.index),
    )
    pipeline.get_rule(options.mode, options.only)  # raises before the request is queued
    return ResolvedOptions(pipeline, options)


def _describe_samples(spec: InputSpec) -> str:
    if spec.has_encoder:
        return "images"
    return f"the columns {spec.columns}" if spec.columns else f"rows of {spec.feature_dim} values"


def _check_compatibility(bundle: Bundle, previous_spec: InputSpec) -> None:
    """Raise BundleError if the clients' requests would fail, or their arrays be misread."""
    expected = _describe_samples(previous_spec)
    actual = _describe_samples(bundle.manifest.input)
    if actual != expected:
        raise BundleError(
            f"{bundle.location} now takes {actual}, but the clients send {expected}. "
            "Restart the server to use it."
        )


def _warm_up(predictor: Predictor, path: Path, low_latency: bool) -> None:
    """Run every graph. Sessions are created on first use, so a bad graph fails only then."""
    pipeline = predictor.pipeline
    spec = pipeline.manifest.input
    samples = (
        create_self_test_pixels(spec.image_size)
        if spec.has_encoder
        else np.zeros((1, spec.feature_dim), np.float32)
    )
    (batch,) = predictor.batch_samples(samples)
    for is_multithreaded in {False, low_latency}:
        predictions = pipeline.predict(batch, PredictionOptions(), low_latency=is_multithreaded)
        if not predictions.errors and not np.isfinite(predictions.confidence).all():
            raise BundleError(f"{path} gives a confidence that is not finite. Export it again.")


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
