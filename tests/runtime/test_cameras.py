"""The `Predictor`'s methods for regions, frames and videos."""

import os
import pickle
import runpy
import sys
import threading
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.support.cameras import (
    BLUE,
    QUADRANT_BOXES,
    QUADRANT_LABELS,
    RED,
    create_mosaic,
    create_patch,
    write_clip,
    write_image,
)
from tests.support.commands import ROOT
from tests.support.synthetic import write_rows
from zsl_runtime import InputError, Predictor, evaluate
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.readers.datasets import Samples

MOSAIC = create_mosaic()
BOX_COLUMNS = ["x_min", "y_min", "x_max", "y_max"]
# Red that flickers to blue in every fourth frame, and then blue.
FLICKERING_FRAMES = [
    create_patch(BLUE if index % 4 == 3 or index >= 20 else RED, index) for index in range(32)
]


def load_predictor(photo_directory, **options):
    predictor = Predictor(photo_directory / "model.zsl", threads=1, reject_rate=0, **options)
    predictor.remove_classes(set(predictor.classes) - set(QUADRANT_LABELS))
    return predictor


@pytest.fixture
def predictor(photo_directory):
    return load_predictor(photo_directory)


def count_changes(predictions):
    return sum(first.label != second.label for first, second in pairwise(predictions))


@pytest.mark.parametrize("name", ["model.zsl", "fast.zsl", "cascade.zsl"])
def test_predict_regions_equals_predicting_each_crop(photo_directory, name):
    predictor = Predictor(photo_directory / name, threads=1)
    actual = predictor.predict_regions(MOSAIC, np.array(QUADRANT_BOXES))
    for region, (x_min, y_min, x_max, y_max) in zip(actual, QUADRANT_BOXES, strict=True):
        expected = predictor.predict(MOSAIC[y_min:y_max, x_min:x_max]).to_dict()
        expected |= {"x_min": x_min, "y_min": y_min, "x_max": x_max, "y_max": y_max}
        assert region.to_dict() == pytest.approx(expected, abs=1e-3)


def test_predict_regions_reports_each_invalid_box(predictor):
    boxes = [(60, 0, 0, 40), (1, 2, 3), QUADRANT_BOXES[1], (0, 0, np.nan, 9)]
    reversed_box, short_box, valid_box, nan_box = predictor.predict_regions(MOSAIC, boxes)
    assert "reversed" in reversed_box.error
    assert "four numbers" in short_box.error
    assert valid_box.label == QUADRANT_LABELS[1]
    assert (nan_box.status, nan_box.x_max) == ("error", None)
    assert predictor.predict_regions(MOSAIC, np.empty((0, 4))) == []
    assert "not an image" in predictor.predict_regions(b"text", QUADRANT_BOXES)[3].error


def test_camera_methods_reject_model_of_rows(table_directory):
    with pytest.raises(InputError, match="needs a model of images"):
        Predictor(table_directory / "model.zsl").predict_regions(MOSAIC, QUADRANT_BOXES)


def test_frame_with_boxes_serves_prediction_evaluation_and_examples(predictor, tmp_path):
    frame = pd.DataFrame(QUADRANT_BOXES, columns=BOX_COLUMNS)
    frame["path"] = str(write_image(tmp_path / "a.jpg", MOSAIC, orientation=8))
    assert [item.label for item in predictor.predict_many(frame)] == QUADRANT_LABELS
    samples = Samples.from_arrays(frame, QUADRANT_LABELS)
    assert evaluate(predictor, samples).to_dict()["accuracy"] == 100
    predictor.add_examples(frame[:1], QUADRANT_LABELS[:1])
    assert evaluate(predictor, samples).skipped_training_count == 1


def test_bgr_applies_to_arrays_only(predictor, photo_directory, tmp_path):
    bgr_predictor = load_predictor(photo_directory, channel_order="bgr")
    rgb = create_patch(RED)
    bgr = rgb[..., ::-1].copy()
    bgra = np.dstack([bgr, np.full(bgr.shape[:2], 255, np.uint8)])
    samples = [bgr, bgra, bgr.transpose(2, 0, 1), bgr.tolist(), Image.fromarray(rgb)]
    samples.append(write_image(tmp_path / "a.png", rgb))
    actual = [
        *map(bgr_predictor.predict, samples),
        *bgr_predictor.predict_many(iter(samples)),
        *bgr_predictor.predict_batch(np.stack([bgr, bgr])),
        *bgr_predictor.predict_regions(bgr, [(0, 0, 60, 40)]),
        bgr_predictor.open_stream().predict(bgr),
    ]
    expected = predictor.predict(rgb).novelty
    assert [item.novelty for item in actual] == pytest.approx([expected] * len(actual), abs=1e-4)
    with pytest.raises(InputError, match="channel_order"):
        Predictor(photo_directory / "model.zsl", channel_order="grb")


def test_stream_smooths_flicker_and_follows_a_lasting_change(predictor):
    stream = predictor.open_stream(smooth=7, top_k=2, explain=True)
    smoothed = list(map(stream.predict, FLICKERING_FRAMES))
    assert count_changes(predictor.predict_many(FLICKERING_FRAMES)) == 9
    assert count_changes(smoothed) == 1
    assert (smoothed[0].label, smoothed[-1].label) == ("colour 200", "colour 002")
    assert [label for label, _ in smoothed[15].top] == ["colour 200", "colour 002"]
    assert smoothed[15].top[0][1] == pytest.approx(smoothed[15].confidence)
    assert stream.predict(b"text").status == "error"
    assert stream.predict(FLICKERING_FRAMES[0]).label == "colour 002"
    predictor.remove_classes("colour 002")
    assert stream.predict(FLICKERING_FRAMES[0]).label == "colour 200"
    with pytest.raises(InputError, match="smooth"):
        predictor.open_stream(smooth=0)


def test_predict_video_equals_predicting_its_extracted_frames(predictor, tmp_path):
    path = write_clip(tmp_path / "clip.mp4", FLICKERING_FRAMES)
    with pytest.importorskip("av").open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    stream = predictor.open_stream(smooth=5)
    actual = list(predictor.predict_video(path, every=3, smooth=5))
    assert len(actual) == 11
    for index, item in enumerate(actual):
        expected = stream.predict(frames[3 * index], str(path)).to_dict()
        expected |= {"frame": 3 * index, "time": 0.3 * index}
        assert item.to_dict() == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_live_source_drops_frames_for_slow_consumer(predictor, tmp_path):
    content = write_clip(tmp_path / "clip.ts", FLICKERING_FRAMES * 5).read_bytes()
    os.mkfifo(tmp_path / "live.ts")
    writer = threading.Thread(target=(tmp_path / "live.ts").write_bytes, args=[content])
    writer.start()
    predictions = predictor.predict_video(tmp_path / "live.ts")
    numbers = [next(predictions).frame]
    for thread in threading.enumerate():
        if thread.name == "zsl-video":
            thread.join(10)
    numbers += [item.frame for item in predictions]
    assert len(numbers) <= 2
    assert numbers[-1] == 159


def test_opencv_example_labels_bgr_frames(photo_directory, tmp_path, monkeypatch, capsys):
    pytest.importorskip("cv2")
    path = write_clip(tmp_path / "clip.mp4", FLICKERING_FRAMES[:3])
    model_path = tmp_path / "model.zsl"
    load_predictor(photo_directory).save(model_path)
    monkeypatch.setattr(sys, "argv", ["opencv_camera.py", str(model_path), str(path)])
    runpy.run_path(ROOT / "examples" / "opencv_camera.py")
    labels = [line.split(",")[1] for line in capsys.readouterr().out.splitlines()]
    assert labels == [QUADRANT_LABELS[0]] * 3


def test_regions_and_frames_survive_regrouping_for_another_process(predictor, tmp_path):
    image_path = write_image(tmp_path / "a.jpg", MOSAIC)
    rows = [["path", *BOX_COLUMNS], *([image_path, *box] for box in QUADRANT_BOXES)]
    paths = [write_rows(tmp_path / "a.csv", rows), write_clip(tmp_path / "a.mp4", [MOSAIC] * 3)]
    tasks = list(predictor.preprocessor.rebatch(predictor.batch_files(paths), 2))
    assert [len(task.names) for task in tasks] == [4, 2, 1]
    actual, expected = (
        [item for part in predictor.predict_batches(batches, PredictionOptions()) for item in part]
        for batches in (pickle.loads(pickle.dumps(tasks)), predictor.batch_files(paths))
    )
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert actual_item.to_dict() == pytest.approx(expected_item.to_dict(), abs=1e-4)
