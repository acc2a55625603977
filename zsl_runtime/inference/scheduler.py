"""Dynamic batching: the samples of concurrent requests share batches on a pool of threads."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.results import Prediction


@dataclass
class _Request:
    """One call of `submit`. The samples before `next_index` have been dispatched."""

    pipeline: Pipeline
    batch: Batch
    options: PredictionOptions
    inline: bool
    future: asyncio.Future[list[Prediction]]
    next_index: int = 0
    completed_count: int = 0
    results: dict[int, list[Prediction]] = field(default_factory=dict)  # by the slice's start


class _Slice(NamedTuple):
    """Consecutive samples of one request."""

    request: _Request
    start: int
    end: int


_SliceResult = list[Prediction] | Exception


class BatchScheduler:
    """Merges and splits requests into batches of at most `Pipeline.batch_size` samples.

    No sample waits for a batch to fill: an idle worker takes what is queued, so batches grow with
    the load. Requests are served round-robin, so a large one does not delay the others. Only
    requests with the same pipeline and options share a batch.

    All methods must be called from the thread of one event loop, so the queues need no lock.

    Args:
        threads: The number of batches that run concurrently.
        on_batch: Called with the sample count of each batch.
        low_latency: A batch that is alone uses all cores, at the cost of more CPU time.
    """

    def __init__(
        self,
        threads: int,
        on_batch: Callable[[int], object] | None = None,
        *,
        low_latency: bool = False,
    ) -> None:
        self._low_latency = low_latency
        self._threads = threads
        self._on_batch = on_batch
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="zsl")
        self._queues: dict[tuple[int, PredictionOptions], deque[_Request]] = {}
        self._running_count = 0

    def submit(
        self, pipeline: Pipeline, batch: Batch, options: PredictionOptions, *, inline: bool = False
    ) -> asyncio.Future[list[Prediction]]:
        """Queue a batch of any size. Cancelling the future drops its samples that still wait.

        A batch of only `inline` requests runs on the event loop. That suits a few sensor rows,
        which hold the GIL anyway and take less time than the handoff to a thread.
        """
        loop = asyncio.get_running_loop()
        request = _Request(pipeline, batch, options, inline, loop.create_future())
        if len(batch.names):
            self._queues.setdefault((id(pipeline), options), deque()).append(request)
            # Deferred, so that the requests of one iteration of the loop share a batch.
            loop.call_soon(self._dispatch_batches)
        else:
            request.future.set_result([])
        return request.future

    def close(self) -> None:
        """Wait for the running batches, and stop the threads."""
        self._queues.clear()
        self._executor.shutdown()

    def _dispatch_batches(self) -> None:
        while self._queues and self._running_count < self._threads:
            if not (slices := self._take_slices()):
                continue
            if self._on_batch:
                self._on_batch(sum(end - start for _, start, end in slices))
            low_latency = self._low_latency and not self._running_count and not self._queues
            if all(item.request.inline for item in slices):
                _deliver_results(slices, _predict_slices(slices, low_latency))
                continue
            self._running_count += 1
            future = asyncio.get_running_loop().run_in_executor(
                self._executor, _predict_slices, slices, low_latency
            )
            future.add_done_callback(partial(self._complete_batch, slices))

    def _take_slices(self) -> list[_Slice]:
        """Take one batch from the first queue, which then becomes the last."""
        key = next(iter(self._queues))
        queue = self._queues.pop(key)
        capacity = queue[0].pipeline.batch_size
        slices = []
        while queue and capacity:
            request = queue.popleft()
            if request.future.done():  # it was cancelled, or an earlier slice failed
                continue
            start = request.next_index
            request.next_index = min(start + capacity, len(request.batch.names))
            capacity -= request.next_index - start
            slices.append(_Slice(request, start, request.next_index))
            if request.next_index < len(request.batch.names):
                queue.append(request)
        if queue:
            self._queues[key] = queue
        return slices

    def _complete_batch(
        self, slices: list[_Slice], future: asyncio.Future[list[_SliceResult]]
    ) -> None:
        self._running_count -= 1
        _deliver_results(slices, future.result())
        self._dispatch_batches()


def _deliver_results(slices: Sequence[_Slice], results: Sequence[_SliceResult]) -> None:
    for (request, start, _), result in zip(slices, results, strict=True):
        if request.future.done():
            continue
        if isinstance(result, Exception):
            request.future.set_exception(result)
            continue
        request.results[start] = result
        request.completed_count += len(result)
        if request.completed_count == len(request.batch.names):
            parts = (request.results[index] for index in sorted(request.results))
            request.future.set_result(list(chain.from_iterable(parts)))


def _predict_slices(slices: Sequence[_Slice], low_latency: bool) -> list[_SliceResult]:
    """Predict `slices` as one batch or, if that raises, separately, so that only one fails."""
    request = slices[0].request
    try:
        batch = _concatenate_slices(slices)
        predictions = iter(
            request.pipeline.predict(batch, request.options, low_latency=low_latency)
        )
        return [list(islice(predictions, end - start)) for _, start, end in slices]
    except Exception as error:
        if len(slices) == 1:
            return [error]
    return [_predict_slices([item], low_latency)[0] for item in slices]


def _concatenate_slices(slices: Sequence[_Slice]) -> Batch:
    names: list[object] = []
    parts = []
    errors = {}
    for request, start, end in slices:
        batch = request.batch
        for index in batch.errors.keys() & range(start, end) if batch.errors else ():
            errors[len(names) + index - start] = batch.errors[index]
        names += batch.names[start:end]
        parts.append(batch.values[start:end])
    is_matrix = isinstance(parts[0], np.ndarray)
    return Batch(names, np.concatenate(parts) if is_matrix else list(chain(*parts)), errors)
