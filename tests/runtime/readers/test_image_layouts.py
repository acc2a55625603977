import pytest
from PIL import Image

from zsl_runtime.errors import InputError
from zsl_runtime.readers.datasets import read_samples
from zsl_runtime.readers.image_tables import find_path_column
from zsl_runtime.readers.sample_tables import open_sample_table


def create_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(root / name)


def read_labels(root, split=None, name=""):
    samples = read_samples(root / name, split)
    paths = (path.relative_to(root).as_posix() for path in samples.paths)
    return dict(zip(paths, samples.labels, strict=True))


def test_read_samples_selects_split_directory(tmp_path):
    create_images(tmp_path, "Train/cat/1.png", "valid/cat/2.png", "test/dog/3.png")
    assert read_labels(tmp_path, "train") == {"Train/cat/1.png": "cat"}
    assert read_labels(tmp_path, "test") == {"test/dog/3.png": "dog"}
    assert sorted(read_samples(tmp_path).splits) == ["Train", "test", "valid"]


def test_read_samples_suggests_directory_if_split_is_missing(tmp_path):
    create_images(tmp_path, "train/cat/1.png", "val/cat/2.png")
    with pytest.raises(InputError, match="no 'test'.*val"):
        read_samples(tmp_path, "test")


@pytest.mark.parametrize("names", [["bus", "train"], ["invalid", "valid"], ["train"]])
def test_read_samples_keeps_classes_with_a_split_name(tmp_path, names):
    create_images(tmp_path, *(f"{name}/1.png" for name in names))
    assert read_samples(tmp_path, "test").labels == names


@pytest.mark.parametrize("name", ["", "metadata.csv"])
def test_read_samples_reads_hugging_face_metadata(tmp_path, caplog, name):
    create_images(tmp_path, "images/1.png", "images/2.png", "images/3.png")
    (tmp_path / "metadata.csv").write_text(
        "file_name,label,width\nimages/1.png,cat,4\nimages/2.png,dog,5\n"
    )
    assert read_labels(tmp_path, "train", name) == {"images/1.png": "cat", "images/2.png": "dog"}
    assert name or "1 not listed in metadata.csv" in caplog.text


def test_read_samples_infers_split_from_metadata_paths(tmp_path):
    create_images(tmp_path, "train/1.png", "test/2.png")
    (tmp_path / "metadata.csv").write_text("file_name,label\ntrain/1.png,cat\ntest/2.png,dog\n")
    assert read_labels(tmp_path, "test") == {"test/2.png": "dog"}


def test_read_samples_reads_roboflow_export(tmp_path, caplog):
    for split in ("train", "test"):
        create_images(tmp_path / split, "1.jpg", "2.jpg", "3.jpg", "4.jpg")
        (tmp_path / split / "_classes.csv").write_text(
            "filename, cat, dog\n1.jpg, 1, 0\n2.jpg, 0, 1\n3.jpg, 1, 1\n4.jpg, 0, 0\n"
        )
    assert read_labels(tmp_path, "test") == {"test/1.jpg": "cat", "test/2.jpg": "dog"}
    assert "'3.jpg', '4.jpg'" in caplog.text


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        ("/data/upload/1/0a1b2c3d-x.jpg", "upload/1/0a1b2c3d-x.jpg"),
        ("/data/upload/1/0a1b2c3d-x.jpg", "images/0a1b2c3d-x.jpg"),
        ("/data/upload/1/0a1b2c3d-x.jpg", "x.jpg"),
        ("/data/local-files/?d=home/pets/my%20cat.jpg", "pets/my cat.jpg"),
        ("s3://bucket/pets/x.jpg", "pets/x.jpg"),
    ],
)
def test_read_samples_reads_label_studio_export(tmp_path, cell, name):
    create_images(tmp_path, name)
    (tmp_path / "export.csv").write_text(
        "annotation_id,annotator,choice,id,image,lead_time\n"
        f"1,1,cat,1,{cell},2.5\n2,1,,2,/data/upload/1/y.jpg,1.5\n"
    )
    assert read_labels(tmp_path, "train", "export.csv") == {name: "cat"}


def test_find_path_column_uses_cells(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("width,photo,label\n4,a.JPG,cat\n")
    assert find_path_column(open_sample_table(path)) == 1
    assert read_samples(path).kind == "image"
    path.write_text("width,label\n4,cat\n")
    with pytest.raises(InputError, match="no column 'path'"):
        find_path_column(open_sample_table(path))


def test_read_samples_repeats_label_for_each_page(tmp_path):
    create_images(tmp_path, "dog/1.png")
    (tmp_path / "cat").mkdir()
    page = Image.new("L", (4, 4))
    page.save(tmp_path / "cat" / "pages.tif", save_all=True, append_images=[page])
    samples = read_samples(tmp_path)
    assert samples.labels == ["cat", "cat", "dog"]
    assert [ref.frame_index for ref in samples.refs] == [0, 1, 0]


def test_read_samples_keeps_class_of_linked_directories(tmp_path):
    create_images(tmp_path, "a/1.png", "b/2.png")
    (tmp_path / "a" / "link").symlink_to(tmp_path / "b")
    (tmp_path / "b" / "link").symlink_to(tmp_path / "a")
    assert read_labels(tmp_path) == {"a/1.png": "a", "b/2.png": "b"}
