"""Run directories: a damaged one is refused, and a stored one exports to a working bundle."""

import pytest

from tests.support.stored_cases import FORMAT_1_DIRECTORY, read_json
from zsl_export import export
from zsl_runtime import BundleError, Predictor
from zsl_train import Run


def test_run_load_refuses_truncated_tensors(table_directory, tmp_path):
    Run.load(table_directory / "run").save(tmp_path)
    (tensors_path,) = tmp_path.glob("*.safetensors")
    tensors_path.write_bytes(tensors_path.read_bytes()[:-1])
    with pytest.raises(BundleError, match="altered"):
        Run.load(tmp_path)


def test_exported_format_1_run_gives_recorded_predictions(tmp_path):
    predictor = Predictor(export(FORMAT_1_DIRECTORY / "run", tmp_path / "model.zsl").path)
    expected = read_json(FORMAT_1_DIRECTORY / "expected.json")
    predictions = predictor.predict_many(expected["rows"])
    for prediction, record in zip(predictions, expected["predictions"], strict=True):
        assert prediction.to_dict() == pytest.approx(record, abs=1e-3)
    predictor.add_class("new", [0.5] * 8, examples=expected["rows"][:2])
    assert predictor.classes[-1] == "new"
