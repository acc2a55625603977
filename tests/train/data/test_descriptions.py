"""The conversion of attributes and texts to description vectors."""

import numpy as np
import pandas as pd
import pytest

from tests.support.synthetic import write_rows
from zsl_export import export
from zsl_runtime import InputError, Predictor
from zsl_runtime.preprocessing.descriptions import encode_descriptions
from zsl_runtime.readers.class_descriptions import read_classes
from zsl_train import train
from zsl_train.data.descriptions import read_descriptions, vectorize_descriptions
from zsl_train.encoders.text import load_text_model

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["stripes", "hooves", "swimming", "horns", "feathers", "claws", "spots", "fur"]
SMALL_GAZSL_SETTINGS = {
    "steps": 200,
    "hidden": 64,
    "reduced": 16,
    "batch": 64,
    "rate": 3e-3,
    "critic_steps": 2,
}


def create_article(attributes):
    words = [word for word, value in zip(WORDS, attributes.values(), strict=True) if value]
    return "It has " + " and ".join(words)


def test_categorical_attributes_are_one_hot_encoded(tmp_path):
    path = tmp_path / "classes.csv"
    path.write_text("class,coat,wild\na,Red,yes\nb,red,no\nc,blue,Y\nd,blue,n\n")
    (source,), descriptions = vectorize_descriptions(read_classes([path]), np.ones(4, bool), None)
    assert source.names == ["wild", "coat=Red", "coat=blue"]
    assert descriptions.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 1], [0, 0, 1]]


@pytest.mark.parametrize("form", ["file", "frame", "indexed frame", "dict"])
def test_added_class_is_read_with_trained_schema(tmp_path, form):
    header = ["class", "cover", "sleep_time", "horns"]
    rows = [["a", "10%", 2, "no"], ["b", "80%", 2, "long"], ["c", "41%", 8, "long"]]
    path = write_rows(tmp_path / "classes.csv", [header, *rows])
    (source,), descriptions = vectorize_descriptions(read_classes([path]), np.ones(3, bool), None)
    assert [column.has_percent_sign for column in source.schema] == [True, False]
    frame = pd.DataFrame(rows[:1], columns=header).assign(name="unused")
    classes = {
        "file": write_rows(tmp_path / "new.csv", [header, rows[0]]),
        "frame": frame,
        "indexed frame": frame.set_index("class"),
        "dict": frame.set_index("class").to_dict("index"),
    }[form]
    (raw,) = read_descriptions(classes, model_sources=[source])
    assert raw.names == ["a"]
    assert encode_descriptions(source, raw.names, raw.values, None) == pytest.approx(
        descriptions[:1]
    )


@pytest.mark.parametrize(
    ("method", "settings"),
    [("prototype", {}), ("gazsl", SMALL_GAZSL_SETTINGS)],
    ids=["prototype", "gazsl"],
)
def test_tfidf_bundle_adds_class_from_article(synthetic_data, tmp_path, method, settings):
    directory = tmp_path / "articles"
    directory.mkdir()
    for name, attributes in list(synthetic_data.classes.items())[:-1]:
        (directory / f"{name}.txt").write_text(create_article(attributes))
    run = train(synthetic_data.train, directory, method=method, settings=settings)
    predictor = Predictor(export(run, tmp_path / "model.zsl").path)
    new_name = synthetic_data.unseen[-1]
    article = create_article(synthetic_data.classes[new_name])
    predictor.add_class(new_name, article.upper().replace("STRIPES", "striped"))
    rows = synthetic_data.get_test_rows(new_name)
    predictions = list(predictor.predict_many(rows, mode="zsl", explain=True))
    assert np.mean([prediction.nearest == new_name for prediction in predictions]) > 0.5
    terms = {term.split()[1] for prediction in predictions for term, _ in prediction.explanation}
    assert terms <= set(WORDS)
    with pytest.raises(InputError, match="shares no word"):
        predictor.add_class("blank", "Nothing familiar.")


def test_tfidf_pairs_color_with_its_noun(synthetic_data):
    suffixes = ["Red throat, yellow wings.", "A yellow throat and red wings."]
    texts = {
        name: f"{create_article(attributes)} {suffixes[index % 2]}"
        for index, (name, attributes) in enumerate(synthetic_data.classes.items())
    }
    run = train(synthetic_data.train, texts, text_encoder="tfidf")
    terms = run.manifest.sources[0].names
    first = dict(zip(terms, run.descriptions[0].tolist(), strict=True))
    second = dict(zip(terms, run.descriptions[1].tolist(), strict=True))
    assert first["red throat"] > 0 == second["red throat"]
    assert second["red wings"] > 0 == first["red wings"]
    assert first["red"] > 1.5 * first["throat"]


def test_tfidf_terms_that_predict_features_get_higher_relevance(synthetic_data):
    rng = np.random.default_rng(0)
    noise_words = [f"town{letter}" for letter in "bcdfghjklmnpqrtvwxz"]
    texts = {
        name: f"{' '.join(rng.choice(noise_words, 6, replace=False))} {create_article(attributes)}"
        for name, attributes in synthetic_data.classes.items()
    }
    run = train(synthetic_data.train, texts, text_encoder="tfidf")
    relevance = dict(zip(run.manifest.sources[0].names, run.head.method.term_weights, strict=True))
    noise_relevance = np.mean([relevance[word] for word in noise_words])
    assert np.mean([relevance[word] for word in WORDS]) > 1.2 * noise_relevance


def test_text_encoder_does_not_truncate_long_text():
    text = "A small brown bird that lives in hedges. " * 60
    extended_text = text + "It is a diesel locomotive. " * 30
    original, extended = load_text_model(MINI_LM).create_encoder()([text, extended_text])
    assert 0.9 < original @ extended < 0.995


def test_bundled_text_encoder_matches_training(synthetic_data, tmp_path):
    rows = [[name, create_article(values)] for name, values in synthetic_data.classes.items()]
    classes_path = write_rows(tmp_path / "classes.csv", [["class", "description"], *rows])
    run = train(synthetic_data.train, classes_path, text_encoder=MINI_LM)
    with pytest.raises(InputError, match="--with-text-encoder"):
        Predictor(export(run, tmp_path / "light.zsl").path).add_class("new", "It has fur")
    predictor = Predictor(export(run, tmp_path / "model.zsl", with_text_encoder=True).path)
    predictor.add_class("copy", rows[-1][1])
    trained_entry, added_entry = predictor.bundle.bank.classes[-2:]
    assert added_entry.description == pytest.approx(trained_entry.description, abs=1e-4)
