"""From class names to predictions with a tiny vision-language model, through the public API."""

import numpy as np
import pytest
import torch

from tests.support.synthetic import list_photos, write_photos
from tests.support.vision_language import write_tiny_vision_language_model
from zsl_export import export
from zsl_runtime import InputError, Predictor
from zsl_train import train
from zsl_train.data.loading import DataConfig, build_dataset


@pytest.fixture(scope="module")
def model_name(tmp_path_factory):
    return write_tiny_vision_language_model(tmp_path_factory.mktemp("towers"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), count=3)


def describe(samples, classes, model_name):
    config = DataConfig(encoder=model_name)
    return build_dataset(samples, classes, config, device=torch.device("cpu"))


def test_names_alone_give_the_probabilities_of_prompts(model_name, photos, tmp_path):
    import transformers

    (tmp_path / "names.txt").write_text("Red_Fox\nowl\n")
    run = train(classes=tmp_path / "names.txt", out=tmp_path / "run", encoder=model_name)
    predictor = Predictor(export(tmp_path / "run", tmp_path / "model.zsl").path)
    paths = list_photos(photos / "test")[::20]
    predictions = predictor.predict_batch(paths)

    model = transformers.AutoModel.from_pretrained(model_name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    prompts = ["a photo of a red fox.", "a photo of a owl."]
    tokens = tokenizer(prompts, padding="max_length", max_length=32, return_tensors="pt")
    (batch,) = predictor.preprocessor.batch_samples(paths, len(paths))
    pixels = torch.from_numpy(predictor.preprocessor.decode(batch).values)
    with torch.no_grad():
        pixel_values = run.encoder.load().normalize_pixels(pixels)
        logits = model(input_ids=tokens["input_ids"], pixel_values=pixel_values).logits_per_image
    assert predictions.nearest.tolist() == logits.argmax(1).tolist()
    assert np.allclose(predictions.confidence, logits.softmax(1).amax(1), atol=1e-3)
    assert {prediction.status for prediction in predictions} == {"unseen"}
    assert predictor.info()["format"] == 2


def test_directory_names_are_the_default_descriptions(model_name, photos):
    run = train(photos / "train", encoder=model_name, settings={"folds": 3})
    names = [info.name for info in run.manifest.classes]
    assert names == sorted(path.name for path in (photos / "train").iterdir())
    assert run.record.settings["text_weight"] == 0  # a random model's texts mean nothing
    assert "prompts_h" in run.manifest.validation


def test_short_description_is_prompted_like_a_name(model_name):
    by_name = describe(None, {"Oat milk": None, "owl": None}, model_name)
    by_text = describe(None, {"SKU-1": "Oat milk", "SKU-2": "The owl."}, model_name)
    assert [source.kind for source in by_text.sources] == ["text"]
    assert torch.allclose(by_text.descriptions[0], by_name.descriptions[0], atol=1e-6)
    assert not torch.allclose(by_text.descriptions[1], by_name.descriptions[1], atol=1e-3)


def test_names_join_texts_if_samples_can_test_them(model_name, photos):
    texts = {path.name: f"A patch of {path.name}." for path in (photos / "test").iterdir()}
    dataset = describe(photos / "train", texts, model_name)
    assert [source.kind for source in dataset.sources] == ["text", "names"]


def test_attributes_without_samples_are_an_error(model_name, photos):
    with pytest.raises(InputError, match="at least 3 classes, and there are 0"):
        describe(None, photos / "classes.csv", model_name)


def test_neither_samples_nor_classes_is_an_error():
    with pytest.raises(InputError, match="Give samples"):
        train()
