"""A fault monitor from training to its records, on a synthetic plant."""

import csv
import io
import json
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.support.commands import ZSL_COMMAND, read_checkpoint_record_count, run_zsl
from tests.support.plant import (
    PLANT_UNSEEN,
    SENSORS,
    create_samples,
    simulate_plant,
)
from tests.support.synthetic import write_rows
from zsl_cli.main import app
from zsl_runtime import InputError, Predictor, evaluate
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.inference.writers import RecordFormat, RecordWriter
from zsl_train.report import write_evaluation

HEADER = ["time", *SENSORS]


@pytest.fixture
def model_path(monitor_directory):
    return monitor_directory / "model.zsl"


@pytest.fixture
def readings():
    """Normal rows, an unseen fault from index 30, and normal rows from index 70."""
    periods = [("normal", 30), ("bd", 40), ("normal", 40)]
    rows = np.vstack([simulate_plant(*period, 100 + index) for index, period in enumerate(periods)])
    rows[10:15, 6] = rows[50:55, 7] = np.nan
    return rows


def list_lines(readings):
    return [
        [f"t{index:03}", *("Bad" if np.isnan(value) else value for value in row)]
        for index, row in enumerate(readings.tolist())
    ]


def invoke_predict(*arguments, text=None):
    result = CliRunner().invoke(app, ["predict", *map(str, arguments)], input=text)
    assert result.exit_code == 0, result.exception
    return result.stdout


@pytest.mark.parametrize("options", [{}, {"mode": "zsl"}, {"top_k": 2, "explain": True}])
def test_stream_gives_the_records_of_a_batch(model_path, readings, options):
    predictor = Predictor(model_path)
    stream = predictor.open_stream(**options)
    for row, expected in zip(readings, predictor.predict_batch(readings, **options), strict=True):
        actual = stream.predict(dict(zip(SENSORS, row, strict=True))).to_dict()
        assert list(actual) == list(expected.to_dict())
        for key, value in expected.to_dict().items():
            if isinstance(value, list):
                assert dict(actual[key]) == pytest.approx(dict(value), abs=1e-3)
            else:
                assert actual[key] == pytest.approx(value, abs=1e-3)


def test_monitor_detects_diagnoses_and_explains(model_path, readings):
    predictor = Predictor(model_path)
    records = list(predictor.predict_batch(readings, explain=True))
    assert {record.label for record in records[:30] + records[75:]} == {"normal"}
    assert {record.nearest for record in records[35:70]} == {"bd"}
    assert (bool(records[5].explanation), bool(records[45].explanation)) == (False, True)
    assert records[12].sensor_faults == {"s6": "missing"}
    assert {name for name, _ in records[45].sensors} == {"s1 high", "s3 high"}
    with pytest.raises(InputError, match="open_stream"):
        predictor.predict(readings[0])


def test_predict_reads_files_long_tables_and_standard_input_alike(model_path, readings, tmp_path):
    lines = list_lines(readings)
    wide = write_rows(tmp_path / "wide.csv", [HEADER, *lines])
    long_lines = [
        [line[0], *item] for line in lines for item in zip(SENSORS, line[1:], strict=True)
    ]
    long = write_rows(tmp_path / "long.csv", [["time", "tag", "value"], *long_lines])
    json_lines = "".join(json.dumps(dict(zip(HEADER, line, strict=True))) + "\n" for line in lines)
    sources = [
        (wide, None),
        (long, None),
        ("-", wide.read_text()),
        ("-", long.read_text()),
        ("-", json_lines),
    ]
    results = []
    for source, text in sources:
        output = invoke_predict(model_path, source, "--keep-columns", "time", text=text)
        keys = ("time", "label", "abnormality", "sensor_faults")
        results.append([[row[key] for key in keys] for row in csv.DictReader(io.StringIO(output))])
    assert results[0][12][::3] == ["t012", "s6 (missing)"]
    assert results == [results[0]] * len(sources)
    output = invoke_predict(model_path, wide, "--events", "--json", "--keep-columns", "time")
    event = json.loads(output)
    assert (event["state"], event["label"]) == ("cleared", "bd")
    assert "t030" <= event["start_time"] <= "t031"
    assert "t069" <= event["end_time"] <= "t073"


def test_predict_answers_a_row_before_the_next_arrives(model_path):
    command = [*ZSL_COMMAND, "predict", str(model_path), "-", "--json"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        print(json.dumps([100.0] * 8), file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["label"] == "normal"


def test_evaluate_reports_delay_and_timeline(model_path, readings, tmp_path):
    labels = ["normal"] * 30 + ["bd"] * 40
    samples = replace(
        create_samples(simulate_plant, ["a"], 1), features=readings[:70], labels=labels
    )
    evaluation = evaluate(model_path, samples)
    metrics = evaluation.to_dict()
    assert (metrics["false_alarms"], metrics["median_detection_delay"]) == (0, 4)
    write_evaluation(evaluation, tmp_path / "report.html")
    assert "bd from row 31: detection delay 4 rows" in (tmp_path / "report.html").read_text()


def test_calibrate_sets_the_detector_limit_from_normal_rows(model_path):
    predictor = Predictor(model_path)
    rows = simulate_plant("normal", 4000, 200) + 2.5
    assert (predictor.predict_batch(rows).abnormality > 1).mean() > 0.1
    stream = predictor.open_stream()
    predictor.calibrate(rows[:2000], ["normal"] * 2000, false_alarm_rate=0.03)
    expected = predictor.predict_batch(rows[:1]).abnormality[0]
    assert stream.predict(rows[0]).abnormality == pytest.approx(expected)
    alarm_rate = (predictor.predict_batch(rows[2000:]).abnormality > 1).mean()
    assert alarm_rate == pytest.approx(0.03, abs=0.02)


def write_runs(path, runs, run_column="run"):
    """Write 30 rows for each (run name, label)."""
    rows = [
        [name, *row, label]
        for index, (name, label) in enumerate(runs)
        for row in simulate_plant(label, 30, 300 + index).tolist()
    ]
    return write_rows(path, [[run_column, *SENSORS, "label"], *rows])


@pytest.mark.parametrize("run_column", ["run", "group"])
def test_window_restarts_at_each_run(model_path, tmp_path, run_column):
    path = write_runs(tmp_path / "runs.csv", [("r1", "ab"), ("r2", "normal")], run_column)
    evaluation = evaluate(model_path, path)
    assert [run.name for run in evaluation.runs] == ["r1", "r2"]
    assert evaluation.to_dict()["false_alarms"] == 0
    for source, text in [(path, None), ("-", path.read_text())]:
        lines = invoke_predict(model_path, source, "--json", text=text).splitlines()
        actual = [json.loads(line)["abnormality"] for line in lines]
        assert actual == pytest.approx(evaluation.abnormality, rel=1e-4)


def test_calibrate_ignores_fault_rows_before_normal_ones(model_path):
    normal_rows = simulate_plant("normal", 100, 400)
    rows = np.vstack([simulate_plant("ab", 30, 401), normal_rows])
    expected, actual = Predictor(model_path), Predictor(model_path)
    expected.calibrate(normal_rows, ["normal"] * 100, false_alarm_rate=0.01)
    actual.calibrate(rows, ["ab"] * 30 + ["normal"] * 100, false_alarm_rate=0.01)
    assert actual.predict_batch(rows).abnormality == pytest.approx(
        expected.predict_batch(rows).abnormality, rel=1e-4
    )


def test_classes_add_restarts_the_window_of_examples_at_each_run(model_path, tmp_path):
    path = write_runs(tmp_path / "runs.csv", [("r1", "bd"), ("r2", "bd"), ("r2", "ad")])
    run_zsl("classes", "add", model_path, "--examples", path, "--out", tmp_path / "added.zsl")
    expected = Predictor(model_path)
    for index, name in enumerate(["bd", "bd", "ad"]):
        expected.add_class(name, examples=simulate_plant(name, 30, 300 + index))
    actual = Predictor(tmp_path / "added.zsl")
    for index in map(actual.classes.index, PLANT_UNSEEN):
        assert actual.pipeline.bank.classes[index].example_mean == pytest.approx(
            expected.pipeline.bank.classes[index].example_mean, abs=1e-4
        )


def test_adapt_uses_only_alarms(model_path):
    predictor = Predictor(model_path)
    normal_rows = simulate_plant("normal", 3000, 500)
    with pytest.raises(InputError, match="No row raises an alarm"):
        predictor.adapt(normal_rows[:20])
    assert predictor.adapt(np.vstack([normal_rows, simulate_plant("bd", 40, 501)])) == ["bd"]


def test_resumed_job_writes_the_records_of_an_uninterrupted_one(model_path, tmp_path):
    predictor = Predictor(model_path)
    rows = simulate_plant("bd", 40, 600)
    record_format = RecordFormat(PredictionOptions(), as_json=True)

    def write_records(name, interrupted_index=None):
        def predict_batches(batches):
            for index, batch in enumerate(batches):
                if index == interrupted_index:
                    raise KeyboardInterrupt
                if index + 1 == interrupted_index:
                    time.sleep(0.6)  # longer than the interval between checkpoints
                yield predictor.pipeline.predict(batch, record_format.options)

        manifest = predictor.pipeline.manifest
        writer = RecordWriter(tmp_path / name, record_format, manifest, resume=True)
        writer.write(predictor.preprocessor.batch_samples(rows, 7), predict_batches)
        return (tmp_path / name).read_text()

    with pytest.raises(KeyboardInterrupt):
        write_records("resumed.jsonl", 3)
    assert read_checkpoint_record_count(tmp_path / "resumed.jsonl.partial.json") == 21
    assert write_records("resumed.jsonl") == write_records("expected.jsonl")
