import itertools

import numpy as np
import onnx
import pytest

from tests.support.synthetic import measure_h
from tests.support.training import write_tiny_encoder
from zsl_export import export
from zsl_export.optimization.calibration_data import TrainingImages
from zsl_export.optimization.config import SearchConfig
from zsl_runtime.bundle.archive import Bundle
from zsl_train import train


def list_weight_types(graph):
    return {weight.data_type for weight in onnx.load_from_string(graph).graph.initializer}


def test_search_rejects_candidates_that_exceed_max_drop(photo_directory, tmp_path, monkeypatch):
    encode_with_graph = TrainingImages.encode_with_graph

    def encode_and_misalign(*arguments, **options):
        return encode_with_graph(*arguments, **options).roll(4, 0)

    monkeypatch.setattr(TrainingImages, "encode_with_graph", encode_and_misalign)
    result = export(photo_directory / "run", tmp_path / "model.zsl", optimize="cpu")
    assert result.selected is None
    assert {bool(candidate.cascade) for candidate in result.candidates} == {True, False}
    assert all(candidate.drop.measured > 10 for candidate in result.candidates)
    assert Bundle.load(result.path).manifest.input.precision == "fp32"


def test_search_encodes_only_validation_images_if_heads_are_stored(
    photo_directory, encoder_name, tmp_path, monkeypatch
):
    run = train(
        photo_directory / "train",
        photo_directory / "classes.csv",
        method="relation",
        settings={"steps": 100},
        encoder=encoder_name,
        image_size=64,
    )
    encode_with_graph = TrainingImages.encode_with_graph
    image_counts = []

    def encode_and_count(images, graph, encode_fn, indices, **options):
        image_counts.append(len(indices))
        return encode_with_graph(images, graph, encode_fn, indices, **options)

    monkeypatch.setattr(TrainingImages, "encode_with_graph", encode_and_count)
    config = SearchConfig(sufficient_cost=0)
    result = export(run, tmp_path / "model.zsl", optimize="cpu", max_drop=100, search_config=config)
    assert result.selected
    assert len(image_counts) > 1
    validation_indices = np.concatenate([fold.validation_indices for fold in run.folds])
    assert max(image_counts) == len(np.unique(validation_indices))


def test_search_gpu_converts_only_encoder_to_fp16(photo_directory, tmp_path):
    result = export(photo_directory / "run", tmp_path / "model.zsl", optimize="gpu", max_drop=5)
    files = Bundle.load(result.path).files
    assert onnx.TensorProto.FLOAT16 in list_weight_types(files["encoder.onnx"])
    assert onnx.TensorProto.FLOAT16 not in list_weight_types(files["embed.onnx"])
    expected_h = measure_h(photo_directory / "model.zsl", photo_directory)
    assert measure_h(result.path, photo_directory) == pytest.approx(expected_h, abs=3)


@pytest.mark.parametrize(("architecture", "parts"), [("test_resnet", 0), ("test_vit", 2)])
def test_search_cpu_quantizes_traced_encoders(photo_directory, tmp_path, architecture, parts):
    run = train(
        photo_directory / "train",
        photo_directory / "classes.csv",
        encoder=write_tiny_encoder(tmp_path / "encoder", architecture),
        image_size=64,
        parts=parts,
    )
    result = export(run, tmp_path / "model.zsl", optimize="cpu", max_drop=20)
    assert result.selected.precision == "int8"
    assert measure_h(result.path, photo_directory) > 50
    if parts:
        assert run.manifest.input.feature_dim == 5 * 64


def test_cascade_with_whole_fine_stage_follows_failed_partial_one(
    photo_directory, tmp_path, monkeypatch
):
    encode_with_graph = TrainingImages.encode_with_graph
    call_indices = itertools.count()

    def misalign_first_candidate(*arguments, **options):
        return encode_with_graph(*arguments, **options).roll(0 if next(call_indices) else 4, 0)

    monkeypatch.setattr(TrainingImages, "encode_with_graph", misalign_first_candidate)
    config = SearchConfig(sufficient_cost=1.1, fine_fractions=(0.7,))
    run_directory, path = photo_directory / "run", tmp_path / "model.zsl"
    result = export(run_directory, path, optimize="cpu", max_drop=8, search_config=config)
    assert result.selected.name == "int8 at 32 px, 70% again at 64 px in full"
    expected_h = measure_h(photo_directory / "model.zsl", photo_directory)
    assert measure_h(path, photo_directory) == pytest.approx(expected_h, abs=8)

    graph = export(path, tmp_path / "model.onnx").path  # checks parity with the bundle
    assert graph.stat().st_size < 2 * path.stat().st_size


def test_optimize_int8_tries_one_candidate(photo_directory, tmp_path):
    result = export(photo_directory / "run", tmp_path / "model.zsl", optimize="int8", max_drop=100)
    assert [candidate.name for candidate in result.candidates] == ["int8 at 64 px"]
    assert Bundle.load(result.path).manifest.input.precision == "int8"
