import shutil

import pytest

from tests.support.synthetic import list_photos
from zsl_export import export
from zsl_export.optimization.accuracy_drop import AccuracyDrop, pool_drops
from zsl_export.optimization.config import SearchConfig
from zsl_export.optimization.unlabelled import load_unlabelled_images
from zsl_runtime import InputError
from zsl_train import Run


def test_training_images_repeats_and_unreadable_files_are_skipped(photo_directory, tmp_path):
    run = Run.load(photo_directory / "run")
    encoder = run.encoder.load_pretrained()
    shutil.copy(list_photos(photo_directory / "train")[0], tmp_path / "trained.png")
    with pytest.raises(InputError, match="no image that is not a training image"):
        load_unlabelled_images(tmp_path, run, encoder)

    first, second = list_photos(photo_directory / "test")[:2]
    for name, path in [("a.png", first), ("copy.png", first), ("b.png", second)]:
        shutil.copy(path, tmp_path / name)
    (tmp_path / "damaged.png").write_bytes(b"no image")
    images = load_unlabelled_images(tmp_path, run, encoder)
    assert len(images.refs) == len(images.features) == 2


def test_unlabelled_images_need_optimize(photo_directory, tmp_path):
    with pytest.raises(InputError, match="--unlabelled needs --optimize"):
        export(photo_directory / "run", tmp_path / "model.zsl", unlabelled=photo_directory)


def test_pooled_drop_of_equal_sets_has_smaller_margin():
    labelled = AccuracyDrop.create(measured=0.8, expected=0.2, margin=1)
    unlabelled = AccuracyDrop.create(measured=5, expected=0.4, margin=1)
    pooled = pool_drops(labelled, unlabelled, weight=0.5)
    assert (pooled.measured, pooled.expected) == pytest.approx((0.6, 0.3))
    assert pooled.margin == pytest.approx(0.5**0.5)


def test_unlabelled_images_tighten_bound(photo_directory, tmp_path):
    def measure_margin(unlabelled):
        result = export(
            photo_directory / "run",
            tmp_path / "model.zsl",
            optimize="cpu",
            max_drop=100,
            unlabelled=unlabelled,
            search_config=SearchConfig(fine_fractions=(0.2,), min_distillation_size=10_000),
        )
        return result.selected.drop.margin

    assert 0 < measure_margin(photo_directory / "test") < measure_margin(None)
