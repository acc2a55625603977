"""`Predictor`: input forms, options, streaming, threads and side effects."""

import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageSequence

from tests.support.synthetic import list_photos
from zsl_runtime import InputError, Predictor


def get_decision(prediction):
    return prediction.nearest, prediction.confidence, prediction.novelty


def measure_resident_bytes():
    """Return this process's resident set size on Linux, and 0 elsewhere."""
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("bundle_name", ["model.zsl", "fast.zsl"])
def test_image_prediction_is_independent_of_input_form_and_batch(photo_directory, bundle_name):
    predictor = Predictor(photo_directory / bundle_name, "cpu")
    path = list_photos(photo_directory / "test")[0]
    missing_path = photo_directory / "absent.jpg"
    forms = [path, str(path), path.read_bytes(), Image.open(path), np.asarray(Image.open(path))]
    white_image = np.full((50, 50, 3), 255, np.uint8)
    samples = [white_image, *forms, b"invalid", missing_path, white_image]
    predictions = list(predictor.predict_many(samples))
    assert set(map(get_decision, predictions[1:6])) == {get_decision(predictor.predict(path))}
    assert [prediction.status == "error" for prediction in predictions[6:]] == [True, True, False]
    assert predictions[7].to_dict() == {
        **dict.fromkeys(["label", "nearest", "confidence", "novelty"]),
        "input": str(missing_path),
        "status": "error",
        "error": f"{missing_path} cannot be read: No such file or directory.",
    }


def test_predict_matches_columns_by_index_or_name(predictor, synthetic_data):
    row = synthetic_data.test[0][0]
    frame = pd.DataFrame([row], columns=[column.upper() for column in synthetic_data.columns])
    frame = frame.iloc[:, ::-1].assign(note="x")
    predictions = [
        *predictor.predict_many(frame),
        *predictor.predict_many([row.tolist(), frame.iloc[0], frame.iloc[0].to_dict()]),
    ]
    expected = pytest.approx(get_decision(predictor.predict(row)), abs=1e-4)
    assert list(map(get_decision, predictions)) == [expected] * 4
    assert "no column 'sensor 3'" in predictor.predict(frame.iloc[0].drop("SENSOR 3")).error


def test_predict_reports_invalid_and_outlying_rows(predictor, synthetic_data):
    row = synthetic_data.test[0][0]
    predictions = predictor.predict_many(np.stack([row, row * np.nan, row * 1e6]))
    assert [prediction.status for prediction in predictions][1:] == ["error", "unknown"]
    assert "20 numbers" in predictor.predict(row[:5]).error


def test_mode_restricts_candidate_classes(predictor, synthetic_data):
    def predict_classes(mode):
        predictions = predictor.predict_many(synthetic_data.test[0], mode=mode)
        return {prediction.nearest for prediction in predictions}

    unseen_names = set(synthetic_data.unseen)
    assert predict_classes("zsl") == unseen_names
    assert predict_classes("seen") == set(synthetic_data.classes) - unseen_names
    with pytest.raises(InputError, match="mode must be"):
        predictor.predict_many([], mode="all")


def test_top_k_ranks_candidates_by_probability(predictor, synthetic_data):
    row = synthetic_data.test[0][0]
    prediction = predictor.predict(row, top_k=3)
    probabilities = [probability for _, probability in prediction.top]
    assert prediction.top[0] == (prediction.nearest, prediction.confidence)
    assert probabilities == sorted(probabilities, reverse=True)
    assert len(predictor.predict(row, mode="zsl", top_k=99).top) == len(synthetic_data.unseen)


def test_predict_many_is_lazy(predictor, synthetic_data):
    counter = itertools.count()
    infinite_rows = (synthetic_data.test[0][0] for _ in counter)
    predictions = itertools.islice(predictor.predict_many(infinite_rows), 100)
    assert [prediction.input for prediction in predictions] == list(map(str, range(100)))
    assert next(counter) < 500 * predictor.threads


def test_concurrent_predictions_match_serial_in_constant_memory(predictor, synthetic_data):
    rows = synthetic_data.test[0][::8][:80]
    expected = [get_decision(predictor.predict(row)) for row in rows]

    def check_predictions(count):
        return all(
            get_decision(predictor.predict(rows[index % 80])) == expected[index % 80]
            for index in range(count)
        )

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(check_predictions, [200] * 8))
        initial_bytes = measure_resident_bytes()
        assert all(executor.map(check_predictions, [2500] * 8))
        assert measure_resident_bytes() - initial_bytes < 2e6


def test_predictor_has_no_output_sockets_or_training_imports(photo_directory):
    code = """
import os, sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and os._exit(9))
from zsl_runtime import Predictor
predictor = Predictor(sys.argv[1], "cpu")
predictor.add_class("new", {"red": 0.2, "green": 0.9, "blue": 0.7}, examples=sys.argv[2:])
assert predictor.predict(sys.argv[2]).status != "error"
assert not {"torch", "onnx", "scipy", "pandas"} & set(sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    photo = list_photos(photo_directory / "test")[0]
    command = [sys.executable, "-c", code, photo_directory / "fast.zsl", photo]
    environment = dict(os.environ)
    del environment["ORT_DISABLE_TELEMETRY"]
    process = subprocess.run(command, capture_output=True, env=environment)
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")
    if strace := shutil.which("strace"):  # native code triggers no audit hook
        traced_command = [strace, "-f", "-e", "trace=socket,connect", *command]
        process = subprocess.run(traced_command, capture_output=True, env=environment)
        assert b"exited with 0" in process.stderr
        assert b"socket(" not in process.stderr


def iter_in_shared_buffer(samples):
    buffer = np.empty_like(samples[0])
    for sample in samples:
        buffer[:] = sample
        yield buffer


def test_predict_many_copies_reused_buffer(photo_directory, predictor, synthetic_data, tmp_path):
    image_predictor = Predictor(photo_directory / "fast.zsl")
    rows = synthetic_data.test[0][::24]
    images = [Image.open(path) for path in list_photos(photo_directory / "test")[::8]]
    frames = [np.asarray(image) for image in images]
    images[0].save(tmp_path / "frames.tiff", save_all=True, append_images=images[1:])
    with Image.open(tmp_path / "frames.tiff") as multiframe_image:
        for model, samples, stream in (
            (predictor, rows, iter_in_shared_buffer(rows)),
            (image_predictor, frames, iter_in_shared_buffer(frames)),
            (image_predictor, frames, ImageSequence.Iterator(multiframe_image)),
        ):
            expected = [model.predict(sample).nearest for sample in samples]
            assert [prediction.nearest for prediction in model.predict_many(stream)] == expected
            assert len(set(expected)) > 10


def test_min_confidence_rejects_exactly_the_samples_below_it(predictor, synthetic_data):
    rows = synthetic_data.test[0]
    threshold = float(np.median(predictor.predict_batch(rows).confidence))
    strict = Predictor(predictor.bundle, reject_rate=0, min_confidence=threshold)
    for prediction in strict.predict_many(rows):
        assert (prediction.label is None) == (prediction.confidence < np.float32(threshold))
    with pytest.raises(InputError, match="from 0 to 1, not 90"):
        Predictor(predictor.bundle, min_confidence=90)


def test_only_equals_removing_the_other_classes(predictor, synthetic_data):
    rows = synthetic_data.test[0]
    names = ["class 03", "class 07", synthetic_data.unseen[0]]
    actual = list(predictor.predict_many(rows, top_k=5, only=iter(names)))
    assert predictor.predict(rows[0], only="Class 07").nearest == "class 07"
    predictor.remove_classes(set(predictor.classes) - set(names))
    for prediction, expected in zip(actual, predictor.predict_many(rows, top_k=5), strict=True):
        assert (prediction.status, prediction.nearest) == (expected.status, expected.nearest)
        assert dict(prediction.top) == pytest.approx(dict(expected.top), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": []}, "at least one class"),
        ({"only": ["clas 03"]}, "Did you mean 'class 03'"),
        ({"only": ["class 03"], "mode": "zsl"}, "excludes every class"),
    ],
)
def test_only_refuses_invalid_names(predictor, synthetic_data, options, message):
    with pytest.raises(InputError, match=message):
        predictor.predict_many(synthetic_data.test[0], **options)
