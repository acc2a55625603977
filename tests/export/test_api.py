import shutil
import zipfile

import onnx
import pytest
import torch

from tests.support.commands import ROOT
from tests.support.synthetic import measure_h
from zsl_export import api, export
from zsl_export.graphs.tracing import trace_head
from zsl_export.parity import ParityError
from zsl_runtime import InputError
from zsl_train import train


@pytest.mark.parametrize("bundle_name", ["model.zsl", "fast.zsl", "cascade.zsl"])
def test_bundle_is_portable_and_contains_no_local_path(photo_directory, bundle_name):
    with zipfile.ZipFile(photo_directory / bundle_name) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name, content in members.items():
        for local_path in (photo_directory.parent, ROOT, "site-packages"):
            assert str(local_path).encode() not in content, name
        if name.endswith(".onnx"):
            model = onnx.load_from_string(content)
            assert model.ir_version == 8
            assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    assert measure_h(photo_directory / bundle_name, photo_directory) > 70


def test_export_leaves_output_unchanged_on_parity_error(table_directory, tmp_path, monkeypatch):
    def trace_perturbed_head(head, features, descriptions):
        head.method.mean += 0.05
        graphs = trace_head(head, features, descriptions)
        head.method.mean -= 0.05
        return graphs

    monkeypatch.setattr(api, "trace_head", trace_perturbed_head)
    (tmp_path / "model.zsl").write_text("previous content")
    with pytest.raises(ParityError):
        export(table_directory / "run", tmp_path / "model.zsl")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous content"]


def test_export_locates_moved_images_by_content(photo_directory, encoder_name, tmp_path):
    directory = shutil.copytree(photo_directory / "train", tmp_path / "train")
    run = train(directory, photo_directory / "classes.csv", encoder=encoder_name, image_size=64)
    directory.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--samples"):
        export(run, tmp_path / "model.zsl")
    assert export(run, tmp_path / "model.zsl", samples=tmp_path / "moved").path.exists()


@pytest.mark.parametrize(
    ("method", "settings"),
    [("gdan", {"steps": 2, "pretraining": 2}), ("prototype", {"gate": "loop"})],
)
def test_head_stores_training_samples_only_with_keep_samples(synthetic_data, method, settings):
    def measure_min_distance(extra_settings):
        head = train(
            synthetic_data.train,
            synthetic_data.classes,
            method=method,
            settings=settings | {"folds": 1} | extra_settings,
        ).head
        stored_points = head.gate.points if head.gate else head.method.seen_rows
        embeddings, _ = head.embed(torch.from_numpy(synthetic_data.train[0]))
        return (embeddings[:, None] - stored_points).norm(dim=2).min()

    assert measure_min_distance({}) > 0.01
    assert measure_min_distance({"keep_samples": True}) < 1e-4
