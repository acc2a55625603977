"""`benchmarks.prepare`, on miniature copies of the public data sets' layouts."""

import numpy as np
import pytest
import scipy.io
from PIL import Image

from tests.support.commands import ROOT
from zsl_runtime.readers.class_descriptions import read_classes
from zsl_runtime.readers.datasets import read_samples


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Return the module, whose import creates the work directory."""
    monkeypatch.setenv("ZSL_WORK", str(tmp_path / "work"))
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import prepare

    return prepare


def test_prepare_cub_writes_crops_split_and_attributes(prepare, encoder_name, tmp_path):
    cub_directory = tmp_path / "CUB_200_2011"
    output_directory = tmp_path / "cub"
    names = ["002.Gull/a.jpg", "001.Auk/b.jpg"]
    for index, name in enumerate(names):
        image_path = cub_directory / "images" / name
        image_path.parent.mkdir(parents=True)
        Image.new("L", (900, 600), 99 * index).save(image_path)
    (cub_directory / "images.txt").write_text(f"1 {names[1]}\n2 {names[0]}\n")
    boxes = "1 5.0 5.0 896.0 224.0\n2 0.0 0.0 50.0 40.0\n"
    (cub_directory / "bounding_boxes.txt").write_text(boxes)
    (tmp_path / "attributes.txt").write_text("1 has_bill_shape::dagger\n")
    image_files = np.array([[f"/somewhere/images/{name}"] for name in names], object)
    scipy.io.savemat(tmp_path / "res101.mat", {"image_files": image_files, "labels": [[1], [2]]})
    splits = {
        "trainval_loc": [[2]],
        "test_unseen_loc": [[1]],
        "test_seen_loc": [],
        "original_att": [[10.0, 70.0]],
        "allclasses_names": np.array([["002.Gull"], ["001.Auk"]], object),
    }
    scipy.io.savemat(tmp_path / "att_splits.mat", splits)

    prepare.prepare_cub(cub_directory, tmp_path, output_directory, encoder=encoder_name)

    image_samples = read_samples(output_directory / "samples.csv", "train")
    feature_samples = read_samples(output_directory / "xlsa17" / "dinov2s.mat", "train")
    assert image_samples.labels == feature_samples.labels == ["001.Auk"]
    assert Image.open(image_samples.paths[0]).size == (448, 112)
    (descriptions,) = read_classes([output_directory / "attributes.csv"])
    assert descriptions.values[1] == {"has_bill_shape::dagger": 70}


def test_prepare_cifar_writes_unseen_classes_only_for_testing(prepare, tmp_path):
    (tmp_path / "batches.meta.txt").write_text("bird\ncat\n\n")
    for name in ("data_batch_1.bin", "test_batch.bin"):
        np.uint8([[0] * 3073, [1] * 3073]).tofile(tmp_path / name)
    prepare.prepare_cifar(tmp_path, tmp_path / "cifar")
    assert read_samples(tmp_path / "cifar" / "train").labels == ["bird"]
    assert read_samples(tmp_path / "cifar" / "test").labels == ["bird", "cat"]


def test_prepare_tep_labels_rows_by_fault(prepare, tmp_path):
    for fault in range(1, 16):
        np.savetxt(tmp_path / f"d{fault:02}.dat", np.full((2, 52), fault / 4))
    np.savetxt(tmp_path / "d00.dat", np.zeros((52, 3)))
    for fault in range(19):
        np.savetxt(tmp_path / f"d{fault:02}_te.dat", np.ones((161, 52)), "%d")
    prepare.prepare_tep(tmp_path, tmp_path / "tep")
    samples = read_samples(tmp_path / "tep" / "samples.csv")
    assert samples.features.shape == (30, 52)
    assert samples.labels[-1] == "fault_15"
    assert samples.features[-1, 0] == 3.75
    assert read_samples(tmp_path / "tep" / "normal.csv").labels == ["normal"] * 3
    test_runs = read_samples(tmp_path / "tep" / "test_runs.csv", columns=samples.columns)
    assert (test_runs.runs[-1], test_runs.labels[-2:]) == ("d18_te", ["normal", "fault_18"])
