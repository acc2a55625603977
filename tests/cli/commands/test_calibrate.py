"""`zsl calibrate`."""

import json

from tests.support.commands import run_zsl
from zsl_runtime import Predictor


def test_calibrate_prints_report_and_stores_thresholds(table_directory, tmp_path):
    output_path = tmp_path / "calibrated.zsl"
    arguments = [
        table_directory / "model.zsl",
        table_directory / "samples.csv",
        "--out",
        output_path,
    ]
    run_zsl("calibrate", *arguments, "--precision", "0.9999999", status=2)
    assert not output_path.exists()
    stdout = run_zsl("calibrate", *arguments, "--precision", "0.98").stdout
    assert "Used 768 samples" in stdout
    assert "Skipped 624" in stdout
    assert Predictor(output_path).info()["min_confidence"] > 0
    stdout = run_zsl("calibrate", *arguments, "--false-alarm-rate", "0.1", "--json").stdout
    assert 5 < json.loads(stdout)["after"]["rejected_listed"] <= 10
