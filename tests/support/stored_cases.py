"""Loads the cases in `stored/format-*`, and compares a predictor's answers with recorded ones."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from zsl_runtime import Predictor

STORED_DIRECTORY = Path(__file__).parent.parent / "stored"
FORMAT_1_DIRECTORY = STORED_DIRECTORY / "format-1"
MONITOR_FIELDS = ("abnormality", "sensor_faults")
MODES = ("gzsl", "zsl", "seen")
# Absolute and relative, by encoder precision. Quantised and fp16 kernels differ between CPUs.
TOLERANCES = {"fp32": 2e-3, "fp16": 3e-2, "int8": 0.1}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_manifest(bundle_path):
    with zipfile.ZipFile(bundle_path) as archive:
        return json.loads(archive.read("manifest.json"))


@dataclass(frozen=True)
class StoredCase:
    """A directory with `case.json`, `model.zsl` and, unless the bundle is derived, `run`."""

    name: str
    format_directory: Path = FORMAT_1_DIRECTORY

    @property
    def directory(self):
        return self.format_directory / self.name

    @property
    def bundle_path(self):
        return self.directory / "model.zsl"

    @property
    def run_directory(self):
        return self.directory / "run"

    def read_record(self):
        """Return `case.json`, with each relative image path made absolute."""
        record = read_json(self.directory / "case.json")
        for key in record.keys() & {"samples", "new_class_examples"}:
            record[key] = [
                self.format_directory / sample if isinstance(sample, str) else sample
                for sample in record[key]
            ]
        return record

    def get_tolerance(self):
        return TOLERANCES[read_manifest(self.bundle_path)["input"]["precision"]]


def list_cases():
    paths = sorted(STORED_DIRECTORY.glob("format-*/*/case.json"))
    return [StoredCase(path.parent.name, path.parent.parent) for path in paths]


def parametrize_cases(cases):
    ids = [f"{case.format_directory.name}/{case.name}" for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


def collect_predictions(predictor, samples):
    """Return the class names, and the predictions for `samples` in each mode."""
    answers = {"classes": predictor.classes}
    for mode in MODES if predictor.pipeline.bank.seen.any() else MODES[:2]:
        answers[mode] = [
            {
                "status": prediction.status,
                "nearest": prediction.nearest,
                "confidence": prediction.confidence,
                "novelty": prediction.novelty,
                "top": dict(prediction.top),
            }
            | {key: getattr(prediction, key) for key in MONITOR_FIELDS if hasattr(prediction, key)}
            for prediction in predictor.predict_many(samples, mode=mode, top_k=3)
        ]
    return answers


def collect_answers(bundle_path, record):
    """Return the bundle's `info()`, and its predictions before and after each edit in `record`."""
    predictor, samples = Predictor(bundle_path, "cpu", threads=1), record["samples"]
    answers = {"info": predictor.info(), "unedited": collect_predictions(predictor, samples)}
    if descriptions := record.get("new_class_descriptions"):
        predictor.add_class("added by description", *descriptions)
        answers["added_by_description"] = collect_predictions(predictor, samples)
    if examples := record.get("new_class_examples"):
        predictor.add_class("added by example", examples=examples)
        answers["added_by_example"] = collect_predictions(predictor, samples)
    return answers


def assert_matches(actual, expected, tolerance, location="answers"):
    """Compare JSON values: floats within `tolerance`, and all other values exactly.

    A dict in `actual` may have keys that `expected` lacks, so that a release can add fields.
    """
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location} has no key {key!r}"
            if key == "top":
                assert_ranking_matches(actual[key], value, tolerance, f"{location}.top")
            else:
                assert_matches(actual[key], value, tolerance, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, (item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_matches(item, expected_item, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=tolerance, rel=tolerance), location
    else:
        assert actual == expected, location


def assert_ranking_matches(actual, expected, tolerance, location):
    """Compare top-k probabilities by rank and by class. Classes that tie may change order."""
    assert_matches(list(actual.values()), list(expected.values()), tolerance, location)
    lowest_probability = min(actual.values())
    for name, probability in expected.items():
        actual_probability = actual.get(name, lowest_probability)
        assert_matches(actual_probability, probability, tolerance, f"{location}.{name}")
