import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.commands import ROOT
from tests.support.synthetic import list_photos
from zsl_export import export
from zsl_runtime import InputError, Predictor
from zsl_runtime.backends.sessions import OnnxSession
from zsl_runtime.preprocessing.images import ImagePreprocessor
from zsl_runtime.readers.sample_ref import SampleRef
from zsl_runtime.results import STATUSES
from zsl_train import train


def load_images(paths, image_size):
    preprocessor = ImagePreprocessor(image_size)
    return np.stack([preprocessor.load_pixels(SampleRef(path)) for path in paths])


def test_single_graph_matches_rounding_of_cascade(photo_directory, cascade_path, tmp_path):
    graph_path = export(cascade_path, tmp_path / "model.onnx").path
    session = OnnxSession(graph_path.read_bytes(), "graph")
    predictor = Predictor(cascade_path)
    paths = list_photos(photo_directory / "test")
    images = load_images(paths, predictor.info()["input"]["image_size"])
    confidences = [session(pixels=image[None])[3][0] for image in images]
    assert confidences == pytest.approx(predictor.predict_batch(paths).confidence, abs=1e-4)


def test_single_graph_supports_multi_row_entries_and_gate(synthetic_data, tmp_path):
    settings = {"steps": 50, "pretraining": 100, "gate": "gaussian"}
    run = train(synthetic_data.train, synthetic_data.classes, method="gdan", settings=settings)
    bundle_path = export(run, tmp_path / "model.zsl").path
    features, _ = synthetic_data.test
    # Another γ than the novelty model's, and a confidence threshold, each add to the graph.
    gamma = run.manifest.calibration.gamma + 0.01
    confidence = Predictor(bundle_path, gamma=gamma).predict_batch(features).confidence
    min_confidence = float(np.sort(confidence)[100:102].mean())
    Predictor(bundle_path, gamma=gamma, min_confidence=min_confidence).save(bundle_path)
    graph_path = export(bundle_path, tmp_path / "model.onnx").path
    session = OnnxSession(graph_path.read_bytes(), "graph")
    probabilities, best, unknown, *_ = session(features=features)
    expected = Predictor(bundle_path).predict_batch(features)
    assert (best == expected.nearest).all()
    assert unknown.sum() > 100
    assert (unknown == (expected.status == STATUSES.index("unknown"))).all()
    assert probabilities[np.arange(len(best)), best] == pytest.approx(expected.confidence, abs=1e-4)


@pytest.mark.skipif(
    not os.environ.get("NODE_PATH"), reason="NODE_PATH does not name onnxruntime-web's directory"
)
@pytest.mark.parametrize("bundle_name", ["model.zsl", "fast.zsl", "cascade.zsl"])
def test_onnxruntime_web_matches_predictor(photo_directory, tmp_path, bundle_name):
    bundle_path = photo_directory / bundle_name
    graph_path = export(bundle_path, tmp_path / "model.onnx").path
    image_size = json.loads((tmp_path / "model.json").read_text())["input"]["shape"][1]
    paths = list_photos(photo_directory / "test")[::7]
    load_images(paths, image_size).tofile(tmp_path / "pixels.rgb")
    command = ["node", ROOT / "examples" / "predict.cjs", graph_path, tmp_path / "pixels.rgb"]
    records = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    tolerance = 1e-3 if bundle_name == "model.zsl" else 0.1
    for record, expected in zip(records, Predictor(bundle_path).predict_many(paths), strict=True):
        assert record["nearest"] == expected.nearest
        assert record["unknown"] == (expected.status == "unknown")
        assert record["confidence"] == pytest.approx(expected.confidence, abs=tolerance)


def test_single_graph_replaces_only_its_own_sidecar(table_directory, tmp_path):
    for _ in range(2):
        export(table_directory / "model.zsl", tmp_path / "own.onnx")
    foreign_content = '{"labels": ["a"], "sha256": "0"}'
    (tmp_path / "foreign.json").write_text(foreign_content)
    with pytest.raises(InputError, match="foreign.json"):
        export(table_directory / "model.zsl", tmp_path / "foreign.onnx")
    assert (tmp_path / "foreign.json").read_text() == foreign_content
    assert sorted(os.listdir(tmp_path)) == ["foreign.json", "own.json", "own.onnx"]
