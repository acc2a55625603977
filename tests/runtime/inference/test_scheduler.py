import asyncio
from dataclasses import replace

import numpy as np
import pytest

from tests.support.serving import GatedDecoder, assert_records_match
from zsl_runtime.backends.encoders import IdentityEncoder
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.inference.scheduler import BatchScheduler

DEFAULT_OPTIONS = PredictionOptions()


class RecordingEncoder(IdentityEncoder):
    batch_size = 4

    def __init__(self):
        self.low_latency_flags = []

    def encode(self, values, *, low_latency=False):
        self.low_latency_flags.append(low_latency)
        return super().encode(values)


class Harness:
    """A scheduler of one thread, whose batches have at most four rows."""

    def __init__(self, predictor, rows):
        self.predictor = predictor
        self.rows = rows
        self.decoder = GatedDecoder()
        self.decoder.gate.set()
        self.pipeline = replace(
            self.decoder.wrap_pipeline(predictor.pipeline), encoder=RecordingEncoder()
        )
        self.scheduler = BatchScheduler(1)

    def submit(self, names, rows=None, options=DEFAULT_OPTIONS, **keywords):
        (batch,) = self.predictor.batch_samples(self.rows[: len(names)] if rows is None else rows)
        batch = batch._replace(names=list(names))
        return self.scheduler.submit(self.pipeline, batch, options, **keywords)

    def list_batches(self):
        return ["".join(names) for names in self.decoder.batches]


@pytest.fixture
def harness(predictor, synthetic_data):
    harness = Harness(predictor, synthetic_data.test[0][::24].tolist())
    yield harness
    harness.scheduler.close()


def gather_results(submit_requests):
    async def run_requests():
        return await asyncio.gather(*submit_requests(), return_exceptions=True)

    return asyncio.run(run_requests())


@pytest.mark.parametrize("inline", [False, True])
def test_scheduler_returns_each_request_its_own_records(harness, inline):
    rows = harness.rows
    requests = [rows[:1], [rows[1], ["bad"]], [*rows[2:7], [np.inf], *rows[7:10]], rows[10:11]]
    results = gather_results(
        lambda: [harness.submit("x" * len(part), part, inline=inline) for part in requests]
    )
    for result, part in zip(results, requests, strict=True):
        records = [prediction.to_dict() for prediction in result]
        assert_records_match(records, harness.predictor.predict_many(part))
    assert list(map(len, harness.decoder.batches)) == [4, 4, 4, 1]


def test_scheduler_serves_a_small_request_before_a_large_one_ends(harness):
    gather_results(lambda: [harness.submit("abcdefghij"), harness.submit("X")])
    assert harness.list_batches() == ["abcd", "Xefg", "hij"]


def test_scheduler_merges_only_equal_options(harness):
    ranked = PredictionOptions(top_k=3)
    results = gather_results(
        lambda: [harness.submit("a"), harness.submit("B", options=ranked), harness.submit("c")]
    )
    assert harness.list_batches() == ["ac", "B"]
    assert [len(prediction.top or []) for (prediction,) in results] == [0, 3, 0]


@pytest.mark.parametrize("low_latency", [False, True])
def test_scheduler_uses_all_cores_only_if_nothing_else_waits(harness, low_latency):
    harness.scheduler = BatchScheduler(1, low_latency=low_latency)
    gather_results(lambda: [harness.submit("abcde")])
    assert harness.pipeline.encoder.low_latency_flags == [False, low_latency]


def test_scheduler_confines_an_exception_to_its_request(harness):
    first, second, third = gather_results(
        lambda: [harness.submit("a"), harness.submit(["fail"]), harness.submit("c")]
    )
    assert isinstance(second, RuntimeError)
    assert [first[0].input, third[0].input] == ["a", "c"]


def test_scheduler_drops_the_waiting_samples_of_a_cancelled_request(harness):
    async def run_requests():
        harness.decoder.gate.clear()
        cancelled = harness.submit("abcdefgh")
        await asyncio.sleep(0)
        cancelled.cancel()
        harness.decoder.gate.set()
        await harness.submit("X")

    asyncio.run(run_requests())
    assert harness.list_batches() == ["abcd", "X"]
