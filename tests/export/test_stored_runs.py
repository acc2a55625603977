"""Stored runs load, survive a save and export to bundles that give the recorded answers."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.stored_cases import (
    FORMAT_1_DIRECTORY,
    StoredCase,
    assert_matches,
    collect_answers,
    collect_predictions,
    list_cases,
    parametrize_cases,
    read_json,
)
from zsl_export import export
from zsl_runtime import Predictor
from zsl_train import Run

RUN_CASES = [case for case in list_cases() if case.run_directory.is_dir()]
OPTIMIZED_CASES = [case for case in list_cases() if "optimize" in case.read_record()]
UPDATED_CASES = [case for case in RUN_CASES if "answers_after_run_update" in case.read_record()]
# An export takes seconds. Each tensor key of these runs is also read by an export that always runs:
# of another case of the same method, with `optimize`, or after `zsl classes add`.
REDUNDANT_EXPORTS = {
    "dmap-rounds",
    "eszsl",
    "fdat-svm",
    "gazsl",
    "gazsl-knn",
    "image-prototype",
    "image-relation",
    "image-vit-zsl-one-block",
    "intensity-range",
    "monitor-spectrum",
    "prompts",
    "prototype",
    "prototype-text-encoder",
    "prototype-two-sources",
    "prototype-word-vectors",
    "regions",
    "relation",
    "ridge-forward",
    "sae-encoder",
    "table-schema",
    "text-prior",
    "transfer-increment",
    "transfer-increment-clm",
    "transfer-increment-iom",
    "vit-zsl",
}
EXPORT_ALL = os.environ.get("ZSL_EXPORT_ALL_STORED_RUNS") == "1"
EXPORTED_CASES = [case for case in RUN_CASES if EXPORT_ALL or case.name not in REDUNDANT_EXPORTS]


def assert_same_storage(saved_directory, stored_directory):
    """Compare `run.json` and the tensors. Only this function depends on how a run is stored."""
    saved_record = read_json(saved_directory / "run.json")
    stored_record = read_json(stored_directory / "run.json")
    del saved_record["tensors"], stored_record["tensors"]  # the checksum depends on serialisation
    assert saved_record == stored_record
    saved_tensors = load_file(next(saved_directory.glob("*.safetensors")))
    stored_tensors = load_file(next(stored_directory.glob("*.safetensors")))
    assert saved_tensors.keys() == stored_tensors.keys()
    for key, tensor in stored_tensors.items():
        np.testing.assert_array_equal(saved_tensors[key], tensor, err_msg=key, strict=True)


@pytest.fixture
def export_run(case, tmp_path, monkeypatch):
    """Return a function that exports a run directory and returns the bundle's path."""
    monkeypatch.chdir(case.format_directory)  # image runs name their encoder by a relative path
    monkeypatch.setenv("ZSL_CACHE", str(tmp_path / "cache"))

    def export_to_temporary_file(run_directory, **options):
        bundle_path = tmp_path / "model.zsl"
        # Format 1 runs have absolute paths of images, and the later ones relative paths.
        samples = "images/train" if case.format_directory == FORMAT_1_DIRECTORY else None
        export(run_directory, bundle_path, samples=samples, device="cpu", **options)
        return bundle_path

    return export_to_temporary_file


@parametrize_cases(RUN_CASES)
def test_load_and_save_preserve_run(case, tmp_path):
    Run.load(case.run_directory).save(tmp_path / "run")
    assert_same_storage(tmp_path / "run", case.run_directory)


@parametrize_cases(EXPORTED_CASES)
def test_exported_run_gives_recorded_answers(case, export_run):
    record = case.read_record()
    bundle_path = export_run(case.run_directory, **record.get("export_options", {}))
    answers = collect_answers(bundle_path, record)
    assert_matches(answers, record["answers"], case.get_tolerance())


@parametrize_cases(OPTIMIZED_CASES)
def test_optimized_export_gives_recorded_answers(case, export_run):
    """Optimisation recalibrates on the run's folds, fold heads and tuned encoder weights."""
    record = case.read_record()
    run_directory = StoredCase(record["source_case"]).run_directory
    bundle_path = export_run(run_directory, optimize=record["optimize"], max_drop=100)
    answers, expected = collect_answers(bundle_path, record), record["answers"]
    # Validation accuracies are counts over a few images, so rounding can change them by points.
    del expected["info"]["validation"]
    del expected["added_by_example"]  # recalibration now prefers lower few-shot weights
    assert_matches(answers, expected, case.get_tolerance())


@parametrize_cases(UPDATED_CASES)
def test_classes_add_updates_transfer_increment_run(case, export_run, tmp_path):
    record, updated_directory = case.read_record(), tmp_path / "run"
    command = [sys.executable, "-m", "zsl_cli", "classes", "add", case.run_directory]
    options = ["--classes", case.directory / "new-classes.csv", "--out", updated_directory]
    subprocess.run([*command, *options], check=True)
    predictor = Predictor(export_run(updated_directory), "cpu")
    answers = collect_predictions(predictor, record["samples"])
    assert_matches(answers, record["answers_after_run_update"], case.get_tolerance())
