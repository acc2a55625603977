import re

import msgspec
from typer.testing import CliRunner

from zsl_cli.main import app
from zsl_export.api import Export
from zsl_export.optimization.accuracy_drop import AccuracyDrop
from zsl_export.optimization.result import CandidateResult


def test_export_prints_drop_and_result_of_each_candidate(tmp_path, monkeypatch):
    output_path = tmp_path / "model.zsl"
    output_path.touch()
    drop = AccuracyDrop(measured=0.123, expected=0.456, upper_bound=0.789)
    slower = CandidateResult("int8", image_size=224, milliseconds=20.0, drop=drop, passed=True)
    selected = msgspec.structs.replace(slower, image_size=168, milliseconds=15.0)
    failed = msgspec.structs.replace(slower, image_size=112, milliseconds=10.0, passed=False)
    result = Export(output_path, [slower, selected, failed], selected)
    monkeypatch.setattr("zsl_export.export", lambda *arguments, **options: result)

    arguments = ["export", str(tmp_path / "run"), "--out", str(output_path), "--optimize", "cpu"]
    stdout = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    assert [re.split(r" {2,}", line) for line in stdout.splitlines()[:-1]] == [
        [
            "encoder",
            "ms on one core",
            "measured drop",
            "expected drop",
            "90% upper bound",
            "result",
        ],
        [slower.name, "20.0", "0.12", "0.46", "0.79", "slower"],
        [selected.name, "15.0", "0.12", "0.46", "0.79", "selected"],
        [failed.name, "10.0", "0.12", "0.46", "0.79", "exceeds max_drop"],
    ]


def test_export_prints_cosine_of_candidate_without_drop(tmp_path, monkeypatch):
    output_path = tmp_path / "model.zsl"
    output_path.touch()
    candidate = CandidateResult("fp16", 224, 20.0, drop=None, passed=True, min_cosine=0.99987)
    result = Export(output_path, [candidate], candidate)
    monkeypatch.setattr("zsl_export.export", lambda *arguments, **options: result)

    arguments = ["export", str(tmp_path / "run"), "--out", str(output_path), "--optimize", "gpu"]
    stdout = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    assert re.match(r"fp16 at 224 px is selected: .* 0\.99987 .* no validation folds", stdout)
