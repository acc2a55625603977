"""Prediction for both HTTP protocols."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from zsl_runtime.errors import InputError
from zsl_runtime.inference.record_columns import get_output_name
from zsl_runtime.inference.scheduler import BatchScheduler
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.results import Prediction
from zsl_runtime.serving.config import (
    MAX_IMAGES_PER_REQUEST,
    MAX_RANKING_ENTRIES,
    MAX_ROWS_PER_REQUEST,
)
from zsl_runtime.serving.limits import RequestLimiter
from zsl_runtime.serving.model import ServedModel
from zsl_runtime.serving.options import RequestOptions, split_names
from zsl_runtime.serving.streams import StreamRegistry
from zsl_runtime.utils.names import normalize_name

T = TypeVar("T")
Record = dict[str, Any]
# Work up to these sizes takes about a millisecond, so it may run on the event loop.
MAX_INLINE_BYTES = 1 << 16
MAX_INLINE_SAMPLES = 16


async def run_blocking(function: Callable[..., T], *arguments: object, inline: bool) -> T:
    """Call `function` in a thread or, if `inline`, directly: the handoff outlasts small work."""
    return function(*arguments) if inline else await asyncio.to_thread(function, *arguments)


class PredictionService:
    """Predicts one request's samples. Only a stream carries state from a request to the next."""

    def __init__(
        self, scheduler: BatchScheduler, streams: StreamRegistry, limiter: RequestLimiter
    ) -> None:
        self._limiter = limiter
        self._scheduler = scheduler
        self._streams = streams

    def get_effective_options(self, options: RequestOptions) -> RequestOptions:
        """Return the options of the stream that `options` name, or else `options`."""
        if options.stream is None:
            return options
        if options != RequestOptions(stream=options.stream):
            raise InputError(
                "A stream's parameters are fixed by POST /streams, so give no other with 'stream'."
            )
        return self._streams.get_stream(options.stream).options

    async def predict_samples(
        self, request: Request, model: ServedModel, samples: Any, options: RequestOptions
    ) -> list[Prediction]:
        """Predict a `Batch` of images, or a list or matrix of rows.

        Raises:
            ClientDisconnect: The client has left, and its waiting samples were dropped.
        """
        effective_options = self.get_effective_options(options)
        pipeline, prediction_options = model.resolve_options(effective_options)
        sample_count = len(samples.names if isinstance(samples, Batch) else samples)
        _check_request(model, sample_count, effective_options)
        inline = sample_count <= MAX_INLINE_SAMPLES and not prediction_options.explain
        if options.stream is not None:
            stream = self._streams.get_stream(options.stream)
            async with stream.lock:
                return await run_blocking(stream.predict_rows, model, samples, inline=inline)
        if not sample_count:
            return []
        if sample_count == 1 and model.single_rows:
            model.single_rows.check_window()
            await asyncio.sleep(0)  # admits the other requests that have arrived
            if inline and self._limiter.queued_count == 1:
                return [model.single_rows.predict_row(pipeline, prediction_options, samples[0])]
            batch = model.single_rows.batch_row(samples[0])
            return await self._scheduler.submit(pipeline, batch, prediction_options, inline=inline)
        if not isinstance(samples, Batch):
            # The monitor's state is created here, for this request alone.
            batches = model.predictor.preprocessor.batch_samples(samples, sample_count)
            samples = await run_blocking(next, batches, inline=inline)
        future = self._scheduler.submit(pipeline, samples, prediction_options)
        return await _wait_unless_disconnected(future, request)


def _check_request(model: ServedModel, sample_count: int, options: RequestOptions) -> None:
    max_count = MAX_IMAGES_PER_REQUEST if model.spec.has_encoder else MAX_ROWS_PER_REQUEST
    if sample_count > max_count:
        raise HTTPException(413, f"The request has more than {max_count} samples. Split it.")
    class_count = len(model.predictor.pipeline.bank.names)
    if sample_count * min(options.top_k, class_count) > MAX_RANKING_ENTRIES:
        raise HTTPException(
            413,
            f"{sample_count} samples with top_k={options.top_k} exceed {MAX_RANKING_ENTRIES} "
            "ranked classes. Split the request.",
        )
    if options.keep_columns and not model.spec.columns:
        raise InputError("keep_columns needs a model that was trained on a table of sensors.")


async def _wait_unless_disconnected(future: asyncio.Future[T], request: Request) -> T:
    # After the body, the only message is the disconnect.
    disconnect: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([future, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            raise ClientDisconnect
        return future.result()
    finally:
        disconnect.cancel()
        future.cancel()


def create_records(
    predictions: Sequence[Prediction], rows: Sequence[object], options: RequestOptions
) -> list[Record]:
    """Return the records of `zsl predict --json`, with the kept columns of `rows`."""
    records = [prediction.to_dict() for prediction in predictions]
    if options.keep_columns:
        names = split_names(options.keep_columns)
        for record, row in zip(records, rows, strict=True):
            items = row.items() if isinstance(row, dict) else ()
            cells = {normalize_name(key): value for key, value in items}
            record.update(
                (get_output_name(name), cells.get(normalize_name(name))) for name in names
            )
    return records
