"""Export of runs that have too few training images for validation."""

from dataclasses import replace

import msgspec
import pytest
import torch

from zsl_export import export
from zsl_export.optimization import candidates
from zsl_export.optimization.calibration_data import TrainingImages
from zsl_export.optimization.config import SearchConfig
from zsl_export.optimization.search import EncoderSearch
from zsl_runtime import InputError
from zsl_runtime.bundle.archive import Bundle
from zsl_train.run import Run


@pytest.fixture
def run(photo_directory):
    """A run of two classes, without training images."""
    run = Run.load(photo_directory / "run")
    run.head.method.seen_rows = run.head.method.seen_rows[:2]
    run = run.replace_manifest(classes=run.manifest.classes[0:3:2])
    return replace(
        run,
        record=msgspec.structs.replace(run.record, paths=[]),
        descriptions=run.descriptions[0:3:2],
        labels=run.labels[:0],
        fingerprints=run.fingerprints[:0],
        parity_features=run.parity_features[:1],
        folds=[],
    )


def test_optimize_gpu_compares_features_and_keeps_calibration(run, tmp_path):
    result = export(run, tmp_path / "model.zsl", optimize="gpu")
    manifest = Bundle.load(result.path).manifest
    assert result.selected.drop is None
    assert result.selected.min_cosine > 0.999
    assert manifest.input.precision == "fp16"
    assert manifest.calibration == run.manifest.calibration


def test_optimize_gpu_rejects_graph_with_other_features(run, photo_directory, monkeypatch):
    graph = Bundle.load(photo_directory / "model.zsl").files["encoder.onnx"]

    def load_other_encoder(images):
        encoder = images.artifact.load()
        encoder.model.norm.weight[::2] *= 2
        return encoder

    monkeypatch.setattr(candidates, "convert_encoder", lambda *_: graph)
    monkeypatch.setattr(TrainingImages, "load_encoder", load_other_encoder)
    search = EncoderSearch(TrainingImages(run, None, torch.device("cpu")), 1.0, SearchConfig())
    search.search_gpu()
    assert search.best is None
    assert [result.passed for result in search.results] == [False]


def test_optimize_cpu_requires_folds(run, tmp_path):
    with pytest.raises(InputError, match="images of at least 3 classes"):
        export(run, tmp_path / "model.zsl", optimize="cpu")
