"""Bundles of every stored format load, give their recorded answers and survive a save."""

import numpy as np
import pytest

from tests.support.stored_cases import (
    FORMAT_1_DIRECTORY,
    StoredCase,
    assert_matches,
    collect_answers,
    list_cases,
    parametrize_cases,
    read_json,
    read_manifest,
)
from tests.support.synthetic import write_rows
from zsl_runtime import Predictor, evaluate

FORMAT_1_METHODS = [
    "cmt",
    "dap",
    "dmap",
    "eszsl",
    "fdat",
    "gazsl",
    "gdan",
    "prototype",
    "relation",
    "ridge",
    "rkt",
    "sae",
    "sensor",
    "transfer-increment",
    "vit-zsl",
]
FORMAT_1_GATES = ["bayes", "gaussian", "loop", "raw", "softmax"]
CASES = list_cases()


def read_manifests_of_cases_with_runs():
    cases = [case for case in CASES if case.format_directory == FORMAT_1_DIRECTORY]
    return [read_manifest(case.bundle_path) for case in cases if case.run_directory.is_dir()]


@pytest.mark.parametrize("method", FORMAT_1_METHODS)
def test_method_has_stored_run_and_bundle(method):
    assert method in {manifest["method"] for manifest in read_manifests_of_cases_with_runs()}


@pytest.mark.parametrize("gate", FORMAT_1_GATES)
def test_gate_has_stored_run_and_bundle(gate):
    manifests = read_manifests_of_cases_with_runs()
    assert gate in {manifest["calibration"]["gate"] for manifest in manifests}


@parametrize_cases(CASES)
def test_bundle_gives_recorded_answers(case):
    record = case.read_record()
    answers = collect_answers(case.bundle_path, record)
    assert_matches(answers, record["answers"], case.get_tolerance())


@parametrize_cases(CASES)
def test_save_preserves_manifest_and_answers(case, tmp_path):
    saved_path = tmp_path / "model.zsl"
    record = case.read_record()
    Predictor(case.bundle_path, "cpu").save(saved_path)
    assert read_manifest(saved_path) == read_manifest(case.bundle_path)
    assert_matches(collect_answers(saved_path, record), record["answers"], case.get_tolerance())


def test_table_bundle_gives_recorded_predictions():
    predictor = Predictor(FORMAT_1_DIRECTORY / "model.zsl")
    expected = read_json(FORMAT_1_DIRECTORY / "expected.json")
    predictions = predictor.predict_many(expected["rows"])
    for prediction, record in zip(predictions, expected["predictions"], strict=True):
        assert prediction.to_dict() == pytest.approx(record, abs=1e-3)
    predictor.add_class("new", [0.5] * 8, examples=expected["rows"][:2])
    assert predictor.classes[-1] == "new"


def test_cascade_bundle_gives_recorded_predictions():
    predictor = Predictor(FORMAT_1_DIRECTORY / "cascade.zsl")
    for record in read_json(FORMAT_1_DIRECTORY / "cascade.json"):
        prediction = predictor.predict(np.full((64, 64, 3), record["colour"], np.uint8))
        assert prediction.nearest == record["nearest"]
        # int8 kernels differ between CPUs.
        assert prediction.confidence == pytest.approx(record["confidence"], abs=0.05)


@pytest.mark.parametrize("reading", ["", "Bad", np.nan])
def test_table_bundle_gives_an_error_for_a_gap(reading, tmp_path):
    case = StoredCase("sensor")
    predictor = Predictor(case.bundle_path)
    columns = predictor.pipeline.manifest.input.columns
    valid_row = [1.0] * len(columns)
    rows = [[reading, *valid_row[1:]], valid_row]
    path = write_rows(tmp_path / "rows.csv", [[*columns, "label"], *([*row, "a"] for row in rows)])
    assert predictor.predict(rows[0]).status == "error"
    assert predictor.open_stream().predict(rows[0]).status == "error"
    (batch,) = predictor.batch_files([path])
    assert list(batch.errors) == [0]
    evaluation = evaluate(predictor, path)
    assert (len(evaluation.errors), len(evaluation.samples)) == (1, 1)
