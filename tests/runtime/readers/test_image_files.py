import os

import pytest
from PIL import Image

from zsl_runtime.readers.image_files import list_images


def test_list_images_skips_hidden_files_and_symlink_cycles(tmp_path):
    for name in ("b.JPG", ".DS_Store", "._b.JPG", "Thumbs.db", "__MACOSX/c.jpg", "nested/a.Png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "nested" / "cycle").symlink_to(tmp_path)
    assert [path.name for path in list_images(tmp_path)] == ["b.JPG", "a.Png"]


@pytest.mark.parametrize("image_format", ["BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"])
def test_list_images_reads_signatures_and_counts_other_files(tmp_path, caplog, image_format):
    for name in ("a", "b.jpg_large"):
        Image.new("RGB", (4, 4)).save(tmp_path / name, image_format)
    (tmp_path / "notes.txt").write_text("BMW photos, taken on the second day")
    (tmp_path / "empty").touch()
    assert [path.name for path in list_images(tmp_path)] == ["a", "b.jpg_large"]
    assert len(caplog.records) == 1
    assert "2 not in a supported image format: 'empty', 'notes.txt'" in caplog.text


def test_list_images_reads_mutually_linked_directories_once(tmp_path):
    for name, other_name in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.png").touch()
        (tmp_path / name / "link").symlink_to(tmp_path / other_name)
    for root in (tmp_path, tmp_path / "a"):
        assert [path.name for path in list_images(root)] == ["a.png", "b.png"]


def test_list_images_skips_unreadable_directory(tmp_path, caplog):
    (tmp_path / "a.png").touch()
    (tmp_path / "lost+found").mkdir(mode=0)
    try:
        if os.access(tmp_path / "lost+found", os.R_OK):
            pytest.skip("This user can read any directory.")
        assert [path.name for path in list_images(tmp_path)] == ["a.png"]
    finally:
        (tmp_path / "lost+found").chmod(0o700)
    assert "unreadable (Permission denied): 'lost+found'" in caplog.text
