"""The record writer: concurrent jobs, foreign files, permissions and resuming."""

import hashlib
import itertools
import json
import os
import stat
import time

import msgspec
import pytest

from tests.support.commands import run_zsl
from zsl_runtime import InputError, Predictor
from zsl_runtime.inference.pipeline import PredictionOptions
from zsl_runtime.inference.writers import RecordFormat, RecordWriter
from zsl_runtime.readers.options import DEFAULT_READ_OPTIONS, ReadOptions

OPTIONS = PredictionOptions()


@pytest.fixture
def write_records(predictor, synthetic_data):
    """Write four records as JSON lines, and call `on_progress` after the first two."""

    def write(path, on_progress=lambda: None, *, resume=False, options=DEFAULT_READ_OPTIONS):
        def predict_batches(batches):
            for index, batch in enumerate(batches):
                if index == 1:
                    on_progress()
                yield predictor.pipeline.predict(batch, OPTIONS)

        record_format = RecordFormat(OPTIONS, as_json=True)
        manifest = predictor.bundle.manifest
        writer = RecordWriter(path, record_format, manifest, resume=resume, read_options=options)
        writer.write(
            predictor.preprocessor.batch_samples(synthetic_data.test[0][:4], 2), predict_batches
        )
        return path.read_text().splitlines()

    return write


def interrupt_job():
    raise KeyboardInterrupt


def test_writer_finishes_after_second_job_is_refused(write_records, table_directory, tmp_path):
    path = tmp_path / "out.jsonl"

    def run_second_job():
        arguments = [table_directory / "model.zsl", table_directory / "samples.csv", "--out", path]
        assert "Another job is writing" in run_zsl("predict", *arguments, status=2).stderr

    assert write_records(path, run_second_job) == write_records(tmp_path / "expected.jsonl")
    assert sorted(os.listdir(tmp_path)) == ["expected.jsonl", "out.jsonl"]


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["out.jsonl.partial", "out.jsonl.partial.json"])
def test_writer_keeps_foreign_file(write_records, tmp_path, name, resume):
    (tmp_path / name).write_text('{"job": "nightly"}')
    with pytest.raises(InputError, match=f"{name} is not part of"):
        write_records(tmp_path / "out.jsonl", resume=resume)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"job": "nightly"}']


@pytest.mark.parametrize("resume", [False, True])
def test_writer_replaces_files_of_interrupted_job(write_records, tmp_path, resume):
    with pytest.raises(KeyboardInterrupt):
        write_records(tmp_path / "out.jsonl", interrupt_job)
    assert len(write_records(tmp_path / "out.jsonl", resume=resume)) == 4
    assert os.listdir(tmp_path) == ["out.jsonl"]


def test_writer_follows_link_and_keeps_permissions(write_records, tmp_path):
    path = tmp_path / "out.jsonl"
    path.touch(0o600)
    (tmp_path / "link.jsonl").symlink_to(path)

    def check_permissions():
        assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("out.*")} == {0o600}

    assert (
        write_records(tmp_path / "link.jsonl", check_permissions) == path.read_text().splitlines()
    )
    check_permissions()


def test_writer_resumes_only_with_same_read_options(write_records, tmp_path, monkeypatch):
    path = tmp_path / "out.jsonl"
    options = ReadOptions(encoding="cp1252")
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)  # checkpoint every batch
    with pytest.raises(KeyboardInterrupt):
        write_records(path, interrupt_job, options=options)
    monkeypatch.undo()
    assert json.loads((tmp_path / "out.jsonl.partial.json").read_text())["records"] == 2
    with pytest.raises(InputError, match="other options"):
        write_records(path, resume=True)
    assert write_records(path, resume=True, options=options) == write_records(path)


def test_json_lines_escape_control_characters(predictor, synthetic_data):
    name = "a\x9b\x7f\u2028b"
    predictor.add_class(name, examples=synthetic_data.test[0][:2])
    predictions = predictor.predict_batch(synthetic_data.test[0][:1], top_k=100)
    line = RecordFormat(OPTIONS, as_json=True).format_records(predictions).decode()
    assert line.removesuffix("\n").isprintable()
    assert json.dumps(name) in line


def test_job_hash_covers_only_and_min_confidence(predictor, tmp_path):
    def compute_job_hash(only=None, min_confidence=None):
        manifest = Predictor(predictor.bundle, min_confidence=min_confidence).bundle.manifest
        record_format = RecordFormat(PredictionOptions(only=only), as_json=True)
        return RecordWriter(
            tmp_path / "out", record_format, manifest, resume=True
        ).checkpoint.job_hash

    hashes = [compute_job_hash(), compute_job_hash(("class 00",)), compute_job_hash(None, 0.5)]
    assert len(set(hashes)) == 3
    # The job of a release that had neither option.
    options = {"mode": "gzsl", "top_k": 1, "explain": False}
    job = [predictor.bundle.manifest, {"options": options, "as_json": True}]
    assert hashes[0] == hashlib.sha256(msgspec.json.encode(job)).hexdigest()
