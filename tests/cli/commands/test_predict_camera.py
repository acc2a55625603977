import csv
import io
import json
import time

import numpy as np
import pytest
from PIL import Image

from tests.support.cameras import (
    BLUE,
    QUADRANT_BOXES,
    QUADRANT_LABELS,
    RED,
    create_mosaic,
    create_patch,
    get_box,
    invoke_predict,
    write_clip,
    write_image,
)
from tests.support.commands import read_checkpoint_record_count
from tests.support.synthetic import write_rows
from zsl_runtime import InputError
from zsl_runtime.inference.writers import RecordFormat
from zsl_runtime.readers.video import VideoReader

MOSAIC = create_mosaic()
GREEN_BOX = QUADRANT_BOXES[1]
FRAMES = [create_patch(BLUE if index % 4 == 3 else RED, index) for index in range(20)]


@pytest.fixture
def predict(photo_directory, tmp_path, monkeypatch):
    """Run `zsl predict` in a directory that has `photos/a.jpg`, a mosaic that EXIF rotates."""
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "photos" / "a.jpg", MOSAIC, orientation=6)
    options = [photo_directory / "model.zsl", "--threads=1", "--reject-rate=0"]
    options.append(f"--only={','.join(QUADRANT_LABELS)}")
    return lambda *arguments, status=0: invoke_predict(*options, *arguments, status=status)


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def create_coco(bbox=(60, 0, 60, 40), size=(120, 80), file_name="a.jpg"):
    return {
        "images": [{"id": 7, "file_name": file_name, "width": size[0], "height": size[1]}],
        "annotations": [{"id": 1, "image_id": 7, "category_id": 3, "bbox": bbox}],
        "categories": [{"id": 3, "name": "animal"}],
    }


def create_megadetector(*images):
    return {"images": images, "detection_categories": {"1": "animal", "2": "person"}, "info": {}}


def create_detection(category="1", conf=0.9, **fields):
    return {"category": category, "conf": conf, "bbox": [0.5, 0, 0.5, 0.5], **fields}


def test_table_rows_are_regions(predict, tmp_path):
    boxes = [*QUADRANT_BOXES, (60, 0, 0, 40), (0, 0, "", 9), [""] * 4]
    rows = [["photos/a.jpg", *box] for box in boxes]
    write_rows(tmp_path / "boxes.csv", [["path", "xmin", "ymin", "X Max", "y_max"], *rows])
    records, _ = predict("boxes.csv", status=1)
    assert [record["label"] for record in records[:4]] == QUADRANT_LABELS
    assert list(map(get_box, records[:5])) == boxes[:5]
    assert "reversed" in records[4]["error"]
    assert "row 7, column 'X Max'" in records[5]["error"]
    assert (records[6]["error"], records[6]["x_min"]) == ("", "")
    predict("boxes.csv", "--out=out.jsonl", status=1)
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert (get_box(lines[1]), lines[6]["x_min"]) == (GREEN_BOX, None)
    write_rows(tmp_path / "boxes.csv", [["path", "x_min", "y_min"], ["photos/a.jpg", 1, 2]])
    with pytest.raises(InputError, match="'x_max', 'y_max' are missing"):
        predict("boxes.csv")


@pytest.mark.parametrize("threads", [1, 2])
def test_tiles_divide_the_upright_image(predict, threads):
    records, _ = predict("photos", "--tiles=2x2", f"--threads={threads}")
    assert list(map(get_box, records)) == QUADRANT_BOXES
    assert [record["label"] for record in records] == QUADRANT_LABELS


@pytest.mark.parametrize(
    "documents",
    [
        [create_coco()],
        [create_coco((30, 0, 30, 20), (60, 40), "C:\\data\\images\\a.jpg")],
        [create_coco((0, 0, 40, 60), (80, 120))],  # before the EXIF rotation
        [[{"image_id": "a", "category_id": "animal", "bbox": [60, 0, 60, 40], "score": 0.9}]],
        [[{"image_id": 7, "category_id": 3, "bbox": [60, 0, 60, 40]}], create_coco((0, 0, 9, 9))],
        [create_megadetector({"file": "/old/photos/a.jpg", "detections": [create_detection()]})],
        [[{"file": "a.jpg", "detections": [{"category": "animal", "bbox": GREEN_BOX}]}]],
    ],
)
def test_detections_reads_json(predict, tmp_path, documents):
    paths = [write_json(tmp_path / f"{index}.json", item) for index, item in enumerate(documents)]
    (record,), _ = predict("photos", *(f"--detections={path}" for path in paths))
    assert (get_box(record), record["label"]) == (GREEN_BOX, QUADRANT_LABELS[1])
    assert record["detection_category"] == "animal"


@pytest.mark.parametrize(
    ("line", "confidence"),
    [
        ("1 0.75 0.25 0.5 0.5", ""),
        ("1 0.75 0.25 0.5 0.5 0.9", "0.9"),
        ("1 0.75 0.25 0.5 0.5 12", ""),
        ("1 0.75 0.25 0.5 0.5 0.9 1", "0.9"),
        ("1 0.5 0 1 0 1 0.5 0.5 0.5 0.9", "0.9"),
        ("1 0.5 0 1 0.1 0.7 0.5", ""),
        ("1 0.75 0.25 0.5 0.5 0.6 0.1 2 0.7 0.2 2 0 0 0", ""),
    ],
)
def test_detections_reads_yolo_labels(predict, tmp_path, line, confidence):
    write_image(tmp_path / "photos" / "empty.jpg", MOSAIC)
    (tmp_path / "run" / "labels").mkdir(parents=True)
    (tmp_path / "run" / "labels" / "a.txt").write_text(f"{line}\r\n\r\n{line}")
    (tmp_path / "run" / "classes.txt").write_text("person\nwild animal\n")
    (record, _), messages = predict("photos", "--detections=run")
    assert (get_box(record), record["label"]) == (GREEN_BOX, QUADRANT_LABELS[1])
    assert record["detection_category"] == "wild animal"
    assert record["detection_confidence"] == confidence
    assert "1 of 2 files have no detection" in messages


def test_detections_filters_and_reports_each_image(predict, tmp_path):
    for name in ("site1/1.jpg", "site1/2.jpg", "site1/3.jpg", "site2/1.jpg"):
        write_image(tmp_path / "traps" / name, MOSAIC)
    detections = [create_detection(), create_detection(conf=0.1), create_detection("2")]
    document = create_megadetector(
        {"file": "site1/1.jpg", "detections": detections},
        {"file": "site1/2.jpg", "detections": []},
        {"file": "site1/3.jpg", "failure": "Failure image access", "detections": None},
    )
    option = f"--detections={write_json(tmp_path / 'md.json', document)}"
    records, messages = predict("traps", option, "--detection-categories=animal", status=1)
    assert [record["label"] for record in records] == [QUADRANT_LABELS[1], "", ""]
    assert "Failure image access" in records[1]["error"]
    assert "site2/1.jpg is not listed" in records[2]["error"]
    assert "Skipped 2 detections" in messages
    assert len(predict("traps/site1/1.jpg", option, "--detection-threshold=0")[0]) == 3
    assert predict("traps/site1/2.jpg", option)[0] == []
    with pytest.raises(InputError, match="none of the inputs"):
        predict("traps/site2", option)
    with pytest.raises(InputError, match="Did you mean 'animal'"):
        predict("traps", option, "--detection-categories=animals")
    write_json(tmp_path / "md.json", create_coco(file_name="1.jpg"))
    assert "ambiguous" in predict("traps", option, status=1)[0][0]["error"]


def test_yolo_labels_of_another_split_do_not_apply(predict, tmp_path):
    for split, name in [("train", "a"), ("valid", "b")]:
        (tmp_path / "set" / split / "labels").mkdir(parents=True)
        (tmp_path / "set" / split / "labels" / f"{name}.txt").write_text("0 0.5 0.5 1 1")
        write_image(tmp_path / "set" / "valid" / "images" / f"{name}.jpg", MOSAIC)
    (record,), _ = predict("set/valid/images", "--detections=set")
    assert record["input"].endswith("b.jpg")


def test_detections_reports_invalid_boxes(predict, tmp_path):
    (tmp_path / "a.txt").write_text("0 90 20 60 40")
    assert "line 1" in predict("photos", "--detections=a.txt", status=1)[0][0]["error"]
    for document, cause in [
        (create_coco(size=(100, 100)), "100×100"),
        (create_coco((0.5, 0, 0.5, 0.5)), "fractions"),
    ]:
        write_json(tmp_path / "coco.json", document)
        assert cause in predict("photos", "--detections=coco.json", status=1)[0][0]["error"]


@pytest.mark.parametrize("content", ["", "{}", '{"images": [{"file": 3}]}', "[1]", '[{"a": 1}]'])
def test_detections_rejects_other_json(predict, tmp_path, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(InputError, match="not COCO's or MegaDetector's JSON"):
        predict("photos", "--detections=other.json")


def test_detections_selects_frames_of_clip(predict, tmp_path):
    write_clip(tmp_path / "clip.mp4", [MOSAIC] * 6)
    (tmp_path / "clip_5.txt").write_text("0 0.75 0.25 0.5 0.5")
    image = {"file": "clip.mp4", "detections": [create_detection(frame_number=4)]}
    for path in ("clip_5.txt", write_json(tmp_path / "md.json", create_megadetector(image))):
        (record,), _ = predict("clip.mp4", "--detections", path)
        assert (record["frame"], get_box(record)) == ("4", GREEN_BOX)


def test_annotate_draws_upright_copies_with_distinct_names(predict, tmp_path):
    write_image(tmp_path / "other" / "a.jpg", MOSAIC[::-1])
    write_image(tmp_path / "other" / "b.png", MOSAIC)
    rows = [["other/b.png", *QUADRANT_BOXES[0]], ["photos/a.jpg", *GREEN_BOX]]
    rows.append(["other/b.png", *QUADRANT_BOXES[3]])
    write_rows(tmp_path / "boxes.csv", [["path", "x_min", "y_min", "x_max", "y_max"], *rows])
    predict("boxes.csv", "other/a.jpg", "--annotate=out")
    outputs = {path.name: np.asarray(Image.open(path)) for path in (tmp_path / "out").iterdir()}
    assert set(outputs) == {"a.jpg", "a-2.jpg", "b.png"}
    assert outputs["a.jpg"].shape == MOSAIC.shape
    is_drawn = (outputs["b.png"] != MOSAIC).any(axis=2)
    assert is_drawn[39, :60].all() and is_drawn[79, 60:].all()
    assert not is_drawn[60:, :60].any()


def test_annotate_never_overwrites_an_input(predict, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.jpg").symlink_to(tmp_path / "photos" / "a.jpg")
    for source, directory in [
        ("photos/a.jpg", "photos"),
        ("photos", "photos/x"),
        ("photos", "links"),
    ]:
        with pytest.raises(InputError, match="input"):
            predict(source, "--annotate", directory)


def test_clips_are_smoothed_summarized_and_annotated_separately(predict, tmp_path):
    (tmp_path / "clips").mkdir()
    write_clip(tmp_path / "clips" / "1.mp4", FRAMES)
    write_clip(tmp_path / "clips" / "2.mkv", [FRAMES[3]] * 2)
    (tmp_path / "clips" / "3.mp4").write_text("not a clip")
    options = ["--smooth=7", "--summary=summary.csv", "--annotate=out"]
    records, messages = predict("clips", *options, status=1)
    expected_labels = ["colour 200"] * 20 + ["colour 002"] * 2 + [""]
    assert [record["label"] for record in records] == expected_labels
    assert (records[19]["frame"], records[19]["time"]) == ("19", "1.9")
    assert "1.mp4: 20 of frames 0 to 19 (0.0 to 1.9 s): colour 200 100%." in messages
    summaries = csv.DictReader(io.StringIO((tmp_path / "summary.csv").read_text()))
    actual = [(summary["label"], summary["frames"]) for summary in summaries]
    assert actual == [("colour 200", "20"), ("colour 002", "2")]
    frames = list(VideoReader(tmp_path / "out" / "1.mp4").read_frames())
    assert [frame.time for frame in frames] == pytest.approx(np.arange(20) / 10)
    assert (tmp_path / "out" / "2.mkv.mp4").exists()


def test_clips_beside_photos_are_read_on_request(predict, tmp_path):
    write_clip(tmp_path / "photos" / "a.mov", FRAMES)
    (record,), messages = predict("photos")
    assert "frame" not in record
    assert "--every" in messages
    assert [record["frame"] for record in predict("photos", "--every=10")[0]] == ["", "0", "10"]


@pytest.mark.parametrize(
    "options", [["--tiles=2x1"], ["--smooth=5"], ["--smooth=3", "--tiles=2x1"]]
)
def test_resume_within_clip_gives_same_records(predict, tmp_path, monkeypatch, options):
    write_clip(tmp_path / "clip.mp4", FRAMES)
    arguments = ["photos", "clip.mp4", *options]
    predict(*arguments, "--out=expected.csv")
    format_records = RecordFormat.format_records

    def format_until_checkpoint(*arguments):
        if read_checkpoint_record_count(tmp_path / "actual.csv.partial.json") >= 12:
            raise OSError("interrupted")
        return format_records(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="interrupted"):
        patch.setattr(RecordFormat, "format_records", format_until_checkpoint)
        patch.setattr(time, "monotonic", lambda clock=time.monotonic: 1e6 * clock())
        predict(*arguments, "--out=actual.csv")
    for option in ("--every=2", "--smooth=9"):
        with pytest.raises(InputError, match="cannot be resumed"):
            predict(*arguments, option, "--out=actual.csv", "--resume")
    predict(*arguments, "--out=actual.csv", "--resume")
    assert (tmp_path / "actual.csv").read_text() == (tmp_path / "expected.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos", "--smooth=3"], "no input is one"),
        (["photos", "--tiles=2x2", "--detections=a.json"], "Give one"),
        (["photos", "--detection-threshold=0.5"], "need --detections"),
        (["photos", "--detections=absent"], "no such file"),
        (["camera:99", "--out=a.csv"], "Redirect stdout"),
        (["camera:99"], "camera:99 cannot be read"),
    ],
)
def test_invalid_options_are_rejected(predict, arguments, message):
    with pytest.raises(InputError, match=message):
        predict(*arguments)
