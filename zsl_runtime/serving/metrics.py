"""The server's Prometheus metrics."""

from collections.abc import Callable, Iterable
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)

from zsl_runtime.results import STATUSES, Prediction
from zsl_runtime.serving.model import ServedModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)


class ServerMetrics:
    """One server's metrics. No label holds request text, so their number is bounded."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("zsl_requests", "HTTP requests.", ["handler", "code"], registry=registry)
        durations = Histogram(
            "zsl_request_duration_seconds",
            "The time from a request's headers to its response.",
            ["handler"],
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        # `labels` takes longer than the update itself.
        self._get_request_counter = cache(requests.labels)
        self._get_duration_histogram = cache(durations.labels)
        samples = Counter("zsl_samples", "Predicted samples.", ["status"], registry=registry)
        self._sample_counters = {status: samples.labels(status) for status in STATUSES}
        reloads = Counter("zsl_reloads", "Reloads of the bundle.", ["result"], registry=registry)
        self._reload_counters = {True: reloads.labels("success"), False: reloads.labels("failure")}
        self._model_info = Info("zsl_model", "The bundle in use.", registry=registry)
        self._batch_sizes = Histogram(
            "zsl_batch_size", "Samples in a batch.", buckets=_BATCH_SIZE_BUCKETS, registry=registry
        )

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        """Add a gauge that calls `get_value` at each scrape."""
        Gauge(name, description, registry=self._registry).set_function(get_value)

    def record_request(self, handler: str, status_code: int, seconds: float) -> None:
        """Count a request."""
        self._get_request_counter(handler, status_code).inc()
        self._get_duration_histogram(handler).observe(seconds)

    def record_predictions(self, predictions: Iterable[Prediction]) -> None:
        """Count samples by their status."""
        for prediction in predictions:
            self._sample_counters[prediction.status].inc()

    def record_batch(self, sample_count: int) -> None:
        """Count one batch of the scheduler."""
        self._batch_sizes.observe(sample_count)

    def record_reload(self, is_loaded: bool) -> None:
        """Count a reload."""
        self._reload_counters[is_loaded].inc()

    def format_metrics(self, model: ServedModel) -> bytes:
        """Return all metrics in the text exposition format."""
        device = model.predictor.device
        self._model_info.info({"name": model.name, "sha256": model.sha256, "device": device})
        return generate_latest(self._registry)
