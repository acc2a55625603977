"""The file formats of class descriptions that training reads."""

import h5py
import numpy as np
import pytest
import scipy.io

from zsl_runtime import InputError
from zsl_runtime.readers.arrays import ArrayFile
from zsl_runtime.readers.class_descriptions import read_classes
from zsl_runtime.readers.datasets import read_samples


def write_text(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def save_mat_v73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for key, array in arrays.items():
            if array.dtype != object:
                file[key] = array.T
                continue
            references = []
            for index, cell in enumerate(array.ravel()):
                is_text = isinstance(cell, str)
                data = np.uint16([[ord(character)] for character in cell]) if is_text else [cell]
                references.append(file.create_dataset(f"#refs#/{key}{index}", data=data).ref)
            file.create_dataset(key, data=[references], dtype=h5py.ref_dtype)


def create_column(*values):
    return np.uint8(values)[:, None]


def test_read_classes_looks_up_names_in_word_vectors(tmp_path):
    words = ["the", "of", "and", "in", "polar", "bear", "cat"]
    lines = "".join(f"{word} {index} 1.5\n" for index, word in enumerate(words))
    vectors_path = write_text(tmp_path / "glove.txt", "7 2\n" + lines)
    with pytest.raises(InputError, match="whole vocabulary"):
        read_classes([vectors_path])
    names_path = write_text(tmp_path / "names.txt", "Cat\n\npolar_bear\n")
    (descriptions,) = read_classes([names_path, vectors_path])
    assert descriptions.names == ["Cat", "polar_bear"]
    assert np.array(descriptions.values).tolist() == [[6, 1.5], [4.5, 1.5]]
    with pytest.raises(InputError, match="no vector for 'okapi'"):
        read_classes([write_text(names_path, "cat\nokapi\n"), vectors_path])


@pytest.mark.parametrize("line", ["d 1.5", "d 1.5 2.5 3.5", "d 1.5 nan", "d 1.5 x"])
def test_read_classes_names_line_of_invalid_vector(tmp_path, line):
    path = write_text(tmp_path / "vectors.txt", f"a 1 2\nb 1 2\nc 1 2\n{line}\n")
    with pytest.raises(InputError, match="line 4"):
        read_classes([path])


def test_read_classes_requires_every_class_in_each_source(tmp_path):
    paths = [
        write_text(tmp_path / f"{name}.csv", f"class,{name}\ncat,1\n{name},0\n")
        for name in ("zebra", "zebar")
    ]
    with pytest.raises(InputError, match="does not describe 'zebra'.*Did you mean 'zebar'"):
        read_classes(paths)


def test_read_classes_reads_published_awa_files(data_directory):
    directory = data_directory / "formats" / "awa"
    matrix_path = directory / "predicate-matrix-continuous.txt"
    (descriptions,) = read_classes([directory / "classes.txt", matrix_path])
    assert descriptions.names[1] == "grizzly+bear"
    assert np.shape(descriptions.values) == (50, 85)
    assert descriptions.values[1][0] == pytest.approx(39.25)
    with pytest.raises(InputError, match="no class names"):
        read_classes([matrix_path])


def test_read_classes_reads_published_tep_workbook(data_directory):
    actual = read_classes([data_directory / "tep" / "attribute_matrix.xlsx"])[0]
    expected = read_classes([data_directory / "tep" / "attributes.csv"])[0]
    assert actual.names == [str(number) for number in range(1, 16)]
    expected_rows = [list(row.values()) for row in expected.values]
    assert [list(row.values()) for row in actual.values] == expected_rows


@pytest.mark.parametrize("save_mat", [scipy.io.savemat, save_mat_v73])
def test_readers_read_xlsa17_files(tmp_path, caplog, save_mat):
    features = np.arange(16.0).reshape(2, 8)
    features_path = tmp_path / "res.mat"
    save_mat(features_path, {"features": features, "labels": create_column(1, 1, 2, 2, 3, 3, 1, 2)})
    splits = {
        "trainval_loc": create_column(1, 2, 3, 4, 7),
        "val_loc": create_column(3, 4, 7),
        "test_seen_loc": create_column(7, 8),
        "test_unseen_loc": create_column(5, 6),
        "att": np.eye(4, 3),
        "allclasses_names": np.array([["a"], ["b"], ["c"]], object),
    }
    save_mat(tmp_path / "att_splits.mat", splits)
    samples = read_samples(features_path, "train")
    assert samples.features.tolist() == features.T[:4].tolist()
    assert samples.labels == list("aabb")
    assert samples.validation_classes == ["b"]
    assert "'trainval_loc' overlaps" in caplog.text and "(index 7)" in caplog.text
    assert read_samples(features_path, "test").labels == list("abcc")
    descriptions = read_classes([tmp_path / "att_splits.mat"])[0]
    assert np.array(descriptions.values).tolist() == np.eye(3, 4).tolist()


@pytest.mark.parametrize("save_mat", [scipy.io.savemat, save_mat_v73])
def test_numeric_cell_array_is_read_or_refused_on_access(tmp_path, save_mat):
    vectors = np.empty((2, 1), object)
    vectors[:, 0] = [np.ones(2), np.ones(3)]
    labels = np.array([[1.0], [2.5]], object)
    save_mat(tmp_path / "cells.mat", {"labels": labels, "vectors": vectors})
    arrays = ArrayFile(tmp_path / "cells.mat")
    assert arrays["labels"].tolist() == [[1], [2.5]]
    with pytest.raises(InputError, match="cell array 'vectors'"):
        arrays["vectors"]
