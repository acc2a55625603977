import csv
import io
import json

import pandas as pd

from tests.support.commands import run_zsl
from tests.support.synthetic import list_photos
from zsl_runtime import Predictor

COLUMNS = ["input", "status", "label", "nearest", "confidence", "novelty", "error"]


def predict_records(*arguments, status=0):
    stdout = run_zsl("predict", *arguments, status=status).stdout
    return list(csv.DictReader(io.StringIO(stdout)))


def test_predict_continues_after_unreadable_file(photo_directory, tmp_path):
    broken_path = tmp_path / "broken.jpg"
    broken_path.write_text("not a photo")
    class_directory = photo_directory / "test" / "colour 000"
    records = predict_records(
        photo_directory / "fast.zsl", tmp_path, class_directory, "--top-k=2", "--explain", status=1
    )
    expected_inputs = [str(path) for path in [broken_path, *list_photos(class_directory)]]
    assert [record["input"] for record in records] == expected_inputs
    assert records[0]["status"] == "error"
    assert "not an image" in records[0]["error"]
    assert list(records[1])[: len(COLUMNS)] == COLUMNS
    assert records[1]["top"].startswith(records[1]["nearest"])
    assert any(record["explanation"] for record in records)


def test_predict_matches_columns_by_name_and_reports_invalid_row(table_directory, tmp_path):
    model_path = table_directory / "model.zsl"
    output_path = tmp_path / "out.jsonl"
    frame = pd.read_csv(table_directory / "samples.csv", dtype=str).head(5).iloc[:, ::-1]
    frame.loc[0, "sensor 4"] = ""
    frame.loc[1, "sensor 4"] = "1.2.3"
    frame.to_csv(tmp_path / "rows.csv", sep=";")
    run_zsl("predict", model_path, tmp_path / "rows.csv", "--out", output_path, status=1)
    actual = [json.loads(line) for line in output_path.read_text().splitlines()]
    expected = predict_records(model_path, table_directory / "samples.csv")
    assert [row["nearest"] for row in actual[2:]] == [row["nearest"] for row in expected[2:5]]
    assert actual[0]["sensor_faults"] == {"sensor 4": "missing"}
    assert list(expected[0]) == [*COLUMNS, "sensor_faults"]
    assert actual[1]["input"].endswith("rows.csv:3")
    assert "column 'sensor 4'" in actual[1]["error"]


def test_predict_and_classes_list_escape_class_names(table_directory, synthetic_data, tmp_path):
    model_path = tmp_path / "model.zsl"
    predictor = Predictor(table_directory / "model.zsl")
    predictor.remove_classes(*synthetic_data.unseen)
    new_names = ["=1+1", "<b>[red]", "\x1b[2J"]
    for new_name, old_name in zip(new_names, synthetic_data.unseen, strict=False):
        predictor.add_class(new_name, synthetic_data.classes[old_name])
    predictor.save(model_path)
    records = predict_records(model_path, table_directory / "samples.csv", "--mode", "zsl")
    assert {record["nearest"] for record in records} == {"'=1+1", "<b>[red]", "\\x1b[2J"}
    listing = run_zsl("classes", "list", model_path).stdout
    assert "<b>[red]" in listing
    assert "\\x1b[2J" in listing


def test_predict_applies_only_and_min_confidence(
    predictor, synthetic_data, table_directory, tmp_path
):
    for name, old_name in zip(["milk, 3%", "milk, 1%"], synthetic_data.unseen, strict=False):
        predictor.remove_classes(old_name)
        predictor.add_class(name, synthetic_data.classes[old_name])
    predictor.save(tmp_path / "model.zsl")
    records = predict_records(
        tmp_path / "model.zsl",
        table_directory / "samples.csv",
        *("--only", "milk, 3%", "--only", 'class 00, "milk, 1%"', "--min-confidence", "0.9"),
    )
    assert {record["nearest"] for record in records} == {"milk, 3%", "milk, 1%", "class 00"}
    assert min(float(record["confidence"]) for record in records if record["label"]) >= 0.9
