"""Saving, loading and updating a run."""

import json
import os
import stat
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import torch

from tests.support.locks import lock_in_subprocess
from zsl_runtime import InputError
from zsl_train import Run, train


@pytest.mark.parametrize("increment", ["iwm", "iom"])
def test_add_classes_equals_training_with_them(synthetic_data, tmp_path, increment):
    settings = {"increment": increment, "folds": 2, "aggressiveness": 0.1}

    def train_regressor(classes, out=None):
        run = train(
            synthetic_data.train, classes, out, method="transfer-increment", settings=settings
        )
        return run.head.method.regressor

    items = list(synthetic_data.classes.items())
    initial = train_regressor(dict(items[:-3]), tmp_path)
    updated = Run.load(tmp_path).add_classes(dict(reversed(items[-3:]))).head.method.regressor
    assert not torch.allclose(updated, initial, atol=1e-4)
    torch.testing.assert_close(updated, train_regressor(synthetic_data.classes))


@pytest.fixture
def run(table_directory):
    return Run.load(table_directory / "run")


@pytest.fixture
def other_run(run):
    return replace(run, descriptions=run.descriptions + 1)


def test_save_refuses_locked_directory(run, other_run, tmp_path):
    run.save(tmp_path)
    with lock_in_subprocess(tmp_path / "run.json"), pytest.raises(InputError, match="Another job"):
        other_run.save(tmp_path)
    assert torch.equal(Run.load(tmp_path).descriptions, run.descriptions)


@pytest.mark.parametrize("content", [b'{"format": 1, "seed": 0}', b"[]", b"", b'{"\xff": 1}'])
def test_save_keeps_foreign_record(run, tmp_path, content):
    (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(InputError, match="not the record of a zsl run"):
        run.save(tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_save_keeps_permissions_and_removes_files_of_killed_saves(run, other_run, tmp_path):
    run.save(tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    for suffix in ("0123abcd.tmp", "zsl-lock"):
        (tmp_path / f".zsl-{'0' * 16}.safetensors.{suffix}").touch()
    other_run.save(tmp_path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 2


@pytest.mark.parametrize(("fingerprints", "expected"), [(msgspec.UNSET, 1), ([1], 2)])
def test_save_writes_oldest_sufficient_format(run, tmp_path, fingerprints, expected):
    manifest = run.manifest
    replace_fields = msgspec.structs.replace
    modes = {
        mode: replace_fields(curve, short_list=msgspec.UNSET)
        for mode, curve in manifest.calibration.modes.items()
    }
    run.replace_manifest(
        format=3 - expected,
        calibration=replace_fields(manifest.calibration, modes=modes, novelty_gamma=msgspec.UNSET),
        input=replace_fields(manifest.input, schema=msgspec.UNSET, monitor=msgspec.UNSET),
        sources=[replace_fields(source, schema=msgspec.UNSET) for source in manifest.sources],
        classes=[
            replace_fields(info, example_fingerprints=fingerprints) for info in manifest.classes
        ],
    ).save(tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format"] == record["manifest"]["format"] == expected


def test_load_reads_run_that_is_replaced_meanwhile(run, other_run, tmp_path, monkeypatch):
    run.save(tmp_path)
    read_bytes = Path.read_bytes

    def replace_run_before_reading_tensors(path):
        if path.suffix == ".safetensors":
            monkeypatch.undo()
            other_run.save(tmp_path)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", replace_run_before_reading_tensors)
    assert torch.equal(Run.load(tmp_path).descriptions, other_run.descriptions)
    assert len(os.listdir(tmp_path)) == 2
