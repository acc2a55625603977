"""`Pipeline` with stub stages, which use no onnxruntime session."""

import numpy as np
import pytest

from zsl_runtime import InputError
from zsl_runtime.backends.encoders import Encoding
from zsl_runtime.bundle.class_bank import ClassBank, ClassEntry
from zsl_runtime.bundle.manifest import (
    MODES,
    Calibration,
    ClassInfo,
    DescriptionSource,
    FewShotCalibration,
    InputSpec,
    Manifest,
    ModeCalibration,
)
from zsl_runtime.inference.pipeline import Pipeline, PredictionOptions
from zsl_runtime.preprocessing.base import Batch, DecodedBatch

GAMMA = 0.25
MIN_CERTAIN_SCORE = 1.0
CLASSES = [
    ClassInfo(name="horse", seen=True),
    ClassInfo(name="tiger", seen=True),
    ClassInfo(name="zebra", seen=False),
]


class StubDecoder:
    """Parses comma-separated numbers."""

    def decode(self, batch):
        values = np.zeros((len(batch.values), 3), np.float32)
        errors = {}
        for index, text in enumerate(batch.values):
            try:
                values[index] = [float(cell) for cell in text.split(",")]
            except ValueError:
                errors[index] = f"cannot parse {text}"
        return DecodedBatch(values, errors)


class StubEncoder:
    """Returns its input. With `refine`, the refined features are the input's columns reversed."""

    batch_size = 2

    def __init__(self, *, has_refine=False):
        self.has_refine = has_refine
        self.low_latency_flags = []
        self.refine_arguments = []

    def encode(self, values, *, low_latency=False):
        self.low_latency_flags.append(low_latency)

        def refine(stacked_scores):
            self.refine_arguments.append(stacked_scores)
            if stacked_scores is None:
                return values[:, ::-1]
            is_uncertain = stacked_scores.max(axis=1, keepdims=True) < MIN_CERTAIN_SCORE
            return np.where(is_uncertain, values[:, ::-1], values) if is_uncertain.any() else None

        return Encoding(values, refine if self.has_refine else None)


class StubHead:
    """Scores by the dot product of the features and each bank row."""

    def __init__(self):
        self.score_call_count = 0

    def embed(self, features):
        return features, np.zeros((len(features), 2), np.float32)

    def score(self, embeddings, bank):
        self.score_call_count += 1
        return embeddings @ bank.graph_inputs["bank"].T


def create_pipeline(encoder):
    """Return a pipeline whose score for class i is feature i."""
    mode_calibration = ModeCalibration(
        confidence=[0.0] * 6, novelty=[0.0] * 6, reject_rates=[0.0], thresholds=[0.0]
    )
    calibration = Calibration(
        gate="raw",
        gamma=GAMMA,
        temperature=1.0,
        background_score=0.0,
        ood_transform=(0.0, 0.0),
        modes=dict.fromkeys(MODES, mode_calibration),
        reject_rate=0.0,
        few_shot=[
            FewShotCalibration(example_count=1, weight=1, score_bias=0, undescribed_score_bias=0)
        ],
        seen_to_unseen_rate=0.0,
    )
    manifest = Manifest(
        format=1,
        method="stub",
        input=InputSpec(kind="features", feature_dim=3),
        sources=[DescriptionSource(kind="vectors", dim=3)],
        classes=CLASSES,
        calibration=calibration,
    )
    rows = np.eye(3, dtype=np.float32)
    entries = [ClassEntry(info, row, row[None]) for info, row in zip(CLASSES, rows, strict=True)]
    return Pipeline(StubDecoder(), encoder, StubHead(), manifest, ClassBank(entries))


def create_batch(*texts):
    return Batch(names=texts, values=texts, errors={})


def get_labels(predictions):
    return [prediction.label for prediction in predictions]


def test_predict_runs_every_stage():
    pipeline = create_pipeline(StubEncoder())
    batch = create_batch("0,2,1", "invalid", "1,0,0.8")  # γ decides the last sample
    predictions = list(pipeline.predict(batch, PredictionOptions(), low_latency=True))
    assert get_labels(predictions) == ["tiger", None, "zebra"]
    assert [prediction.status for prediction in predictions] == ["seen", "error", "unseen"]
    assert predictions[1].error == "cannot parse invalid"
    assert pipeline.encoder.low_latency_flags == [True]
    assert pipeline.batch_size == StubEncoder.batch_size


def test_predict_batches_preserves_order():
    pipeline = create_pipeline(StubEncoder())
    texts = ["2,0,0", "0,2,0", "0,0,2"] * 10
    results = pipeline.predict_batches(map(create_batch, texts), PredictionOptions(), threads=3)
    assert list(map(get_labels, results)) == [["horse"], ["tiger"], ["zebra"]] * 10
    assert not any(pipeline.encoder.low_latency_flags)


def test_predict_batches_validates_mode_eagerly():
    with pytest.raises(InputError, match="mode must be"):
        create_pipeline(StubEncoder()).predict_batches([], PredictionOptions("all"), threads=1)


@pytest.mark.parametrize(
    ("mode", "expected_labels"), [("gzsl", ["horse", "zebra"]), ("seen", ["horse", "tiger"])]
)
def test_predict_uses_refined_features(mode, expected_labels):
    pipeline = create_pipeline(StubEncoder(has_refine=True))
    predictions = pipeline.predict(create_batch("2,0,0", "1,0.5,0"), PredictionOptions(mode))
    assert get_labels(predictions) == expected_labels
    # In every mode, `refine` gets the stacked scores of all classes, with the unseen class first.
    (stacked_scores,) = pipeline.encoder.refine_arguments
    assert stacked_scores.tolist() == [[0, 2 - GAMMA, -GAMMA], [0, 1 - GAMMA, 0.5 - GAMMA]]


def test_score_runs_head_once_if_refine_returns_none():
    pipeline = create_pipeline(StubEncoder(has_refine=True))
    assert pipeline.score(create_batch("2,0,0")).scores.tolist() == [[2, 0, 0]]
    assert len(pipeline.encoder.refine_arguments) == 1
    assert pipeline.head.score_call_count == 1


def test_score_keeps_decoder_errors_after_refinement():
    pipeline = create_pipeline(StubEncoder(has_refine=True))
    scored = pipeline.score(create_batch("1,0,0", "invalid"))
    assert scored.scores[0].tolist() == [0, 0, 1]
    assert scored.embedded.errors == {1: "cannot parse invalid"}


def test_embed_refines_every_sample():
    pipeline = create_pipeline(StubEncoder(has_refine=True))
    assert pipeline.embed(create_batch("2,0,0")).embeddings.tolist() == [[0, 0, 2]]
    assert pipeline.encoder.refine_arguments == [None]
    assert pipeline.head.score_call_count == 0
