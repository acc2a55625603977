"""Adding, replacing and removing the classes of a loaded bundle."""

import dataclasses
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image

from tests.support.stored_cases import StoredCase
from tests.support.synthetic import list_photos
from zsl_runtime import InputError, Predictor, evaluate
from zsl_runtime.bundle.manifest import FewShotCalibration
from zsl_runtime.readers.datasets import Samples


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"triat 3": 1}, "no attribute 'triat 3'. Did you mean 'trait 3'"),
        ({"trait 3": 7}, "'trait 3' is 7, but it must lie between 0 and 1"),
        ({"trait 3": np.nan}, "'trait 3' is nan"),
        ({"trait 3": "lots"}, "'trait 3': 'lots' is not a number"),
        ({"Trait_3": 1}, "given twice"),
        (None, "missing for 'trait 1'"),
    ],
)
def test_add_class_refuses_invalid_attributes(predictor, synthetic_data, overrides, message):
    attributes = synthetic_data.classes["class 00"] | overrides if overrides else {"trait 0": 1}
    with pytest.raises(InputError, match=message):
        predictor.add_class("okapi", attributes)
    assert predictor.classes == list(synthetic_data.classes)


def test_add_class_refuses_unused_description(predictor, synthetic_data):
    with pytest.raises(InputError, match="no use for these texts"):
        predictor.add_class("new", synthetic_data.classes["class 00"], "striped")


def test_save_persists_replaced_and_removed_classes(predictor, synthetic_data, tmp_path, caplog):
    first_name, second_name = synthetic_data.unseen[:2]
    second_description = synthetic_data.classes[second_name]
    with pytest.raises(InputError, match="--replace"):
        predictor.add_class(first_name, second_description)
    predictor.add_class(first_name.upper(), second_description, replace=True)
    assert f"{first_name!r} is indistinguishable from {second_name!r}" in caplog.text
    predictor.remove_classes(second_name, "class 00")
    predictor.save(tmp_path / "new.zsl")
    reloaded = Predictor(tmp_path / "new.zsl")
    assert len(reloaded.classes) == len(synthetic_data.classes) - 2
    predictions = reloaded.predict_many(synthetic_data.get_test_rows(second_name))
    assert np.mean([prediction.nearest == first_name for prediction in predictions]) > 0.7
    with pytest.raises(InputError, match="every class"):
        reloaded.remove_classes(*reloaded.classes)


def test_confidence_stays_calibrated_with_single_class(predictor, synthetic_data):
    rows, labels = synthetic_data.test
    predictor.remove_classes(*predictor.classes[1:])
    confidence = predictor.predict_batch(rows).confidence
    assert confidence[labels == "class 00"].mean() > 0.8
    assert confidence[labels != "class 00"].mean() < 0.2


def test_add_class_is_safe_during_concurrent_predictions(predictor, synthetic_data):
    def predict_labels():
        predictions = predictor.predict_many(synthetic_data.test[0], top_k=2)
        return {prediction.nearest for prediction in predictions}

    futures = []
    with ThreadPoolExecutor(6) as executor:
        for index in range(30):
            futures.append(executor.submit(predict_labels))
            executor.submit(predictor.add_class, f"new {index}", [index / 50] * 8)
    assert all(future.result() <= set(predictor.classes) for future in futures)
    assert len(predictor.classes) == len(synthetic_data.classes) + 30


@pytest.mark.parametrize("label", ["", " ", None, np.nan])
def test_add_examples_refuses_missing_label(predictor, synthetic_data, label):
    with pytest.raises(InputError, match="label is missing"):
        predictor.add_examples(synthetic_data.test[0][:2], ["new", label])


def test_duplicate_examples_count_once_and_are_skipped_by_evaluate(predictor, synthetic_data):
    for name in (9, 9.0):
        predictor.add_class(name, examples=synthetic_data.test[0][[-1, -1]])
    assert predictor.classes[-2:] == [synthetic_data.unseen[-1], "9"]
    assert predictor.info()["holds_samples"]
    evaluation = evaluate(predictor, Samples.from_arrays(*synthetic_data.test))
    assert evaluation.skipped_training_count == 1


@pytest.mark.parametrize("is_same_description", [True, False])
def test_replacing_adapted_class_resets_score_bias(
    table_directory, synthetic_data, is_same_description
):
    bundle = Predictor(table_directory / "model.zsl").bundle
    few_shot = [
        FewShotCalibration(example_count=1, weight=0.5, score_bias=0.25, undescribed_score_bias=0.0)
    ]
    calibration = msgspec.structs.replace(bundle.manifest.calibration, few_shot=few_shot)
    predictor = Predictor(bundle.replace_manifest(calibration=calibration))
    name = predictor.adapt(synthetic_data.test[0])[0]
    index = predictor.classes.index(name)
    assert predictor.bundle.bank.score_bias[index] == 0.25
    description = synthetic_data.classes[name] if is_same_description else [0.5] * 8
    predictor.add_class(name, description, replace=True)
    assert predictor.bundle.bank.score_bias[index] == 0


def test_repeated_examples_count_once_across_save_and_load(predictor, synthetic_data, tmp_path):
    rows = synthetic_data.test[0][-3:]
    for _ in range(4):
        predictor.add_class("new", examples=rows[:2])
        predictor.save(tmp_path / "model.zsl")
        predictor = Predictor(tmp_path / "model.zsl")
    assert predictor.bundle.bank.classes[-1].info.example_count == 2
    predictor.add_examples(rows.tolist(), ["new"] * 3)
    predictor.add_class("reference", examples=rows)
    actual, expected = predictor.bundle.bank.classes[-2:]
    assert actual.info.example_count == expected.info.example_count == 3
    assert actual.example_mean == pytest.approx(expected.example_mean, abs=1e-5)


def test_image_example_counts_once_in_any_form(photo_directory):
    predictor = Predictor(photo_directory / "model.zsl")
    paths = list_photos(photo_directory / "test")[:2]
    for convert in (str, Path.read_bytes, lambda path: Image.open(io.BytesIO(path.read_bytes()))):
        predictor.add_class("new", examples=list(map(convert, paths)))
    assert predictor.bundle.bank.classes[-1].info.example_count == 2


@pytest.mark.parametrize("container", [list, set, np.array, iter])
def test_remove_classes_accepts_collection(predictor, container):
    names = predictor.classes
    predictor.remove_classes(container(names[:2]), names[2])
    assert predictor.classes == names[3:]


def test_embed_reports_index_of_unreadable_sample(predictor, synthetic_data):
    rows = synthetic_data.test[0][:7].copy()
    rows[[2, 5]] = np.nan
    batches = list(predictor.preprocessor.batch_samples(rows, 2))
    embedded = predictor.embed(batches, strict=False)
    assert list(embedded.errors) == [2, 5]
    assert len(embedded.embeddings) == 5
    with pytest.raises(InputError, match="index 2"):
        predictor.embed(batches, strict=True)


def test_examples_of_seen_class_add_appearance_and_keep_earlier_ones(photo_directory, tmp_path):
    def list_class_photos(name):
        return list_photos(photo_directory / "test" / name)

    predictor = Predictor(photo_directory / "model.zsl")
    # Photos of two removed classes serve as two changes of appearance.
    appearances = ["colour 000", "colour 222", "colour 020"]
    predictor.remove_classes(appearances[1:])
    for name in appearances[1:]:
        assert predictor.predict(list_class_photos(name)[-1]).label != "colour 000"
        for _ in range(2):  # a repeat adds no row
            predictor.add_class("colour 000", examples=list_class_photos(name)[:4])
        predictor.save(tmp_path / "model.zsl")
        predictor = Predictor(tmp_path / "model.zsl")
    predictor.add_class("colour 000", [0.1, 0, 0], replace=True)
    predictor.save(tmp_path / "model.zsl")
    predictor = Predictor(tmp_path / "model.zsl")
    for name in appearances:
        predictions = predictor.predict_many(list_class_photos(name)[4:])
        assert {prediction.nearest for prediction in predictions} == {"colour 000"}
    entry = predictor.bundle.bank.classes[0]
    assert (entry.info.seen, entry.info.example_count, len(entry.rows)) == (True, 8, 3)
    assert not predictor.info()["holds_samples"]
    predictor.add_class("colour 000", examples=list_class_photos("colour 222")[-1:])
    assert predictor.info()["holds_samples"]


@pytest.mark.parametrize("method", ["sensor", "cmt"])
def test_examples_of_seen_class_are_refused_by_classifier_methods(method):
    case = StoredCase(method)
    predictor = Predictor(case.bundle_path)
    name = next(entry.info.name for entry in predictor.bundle.bank.classes if entry.info.seen)
    with pytest.raises(InputError, match="cannot add examples to such a class"):
        predictor.add_class(name, examples=case.read_record()["samples"][:2])


def test_save_drops_text_encoder(tmp_path):
    case = StoredCase("prototype-text-encoder")
    bundle = Predictor(case.bundle_path).bundle
    text_files = {"text_encoder.onnx": bundle.files["score.onnx"], "tokenizer.json": b"{}"}
    predictor = Predictor(dataclasses.replace(bundle, files=bundle.files | text_files))
    predictor.save(tmp_path / "model.zsl", drop_text_encoder=True)
    reloaded = Predictor(tmp_path / "model.zsl")
    assert predictor.info()["holds_text_encoder"]
    assert reloaded.bundle.files == bundle.files
    sample = case.read_record()["samples"][0]
    assert reloaded.predict(sample) == predictor.predict(sample)
