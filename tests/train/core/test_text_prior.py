"""The text prior, on features and texts that share a space."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.aligned import create_aligned_data
from tests.support.training import create_fit_data
from zsl_export.comparison import create_head_bundle
from zsl_runtime import InputError, Predictor
from zsl_train import Run
from zsl_train.api import fit_run
from zsl_train.core.text_prior import TextPrior


@pytest.fixture(scope="module")
def data():
    return create_aligned_data()


@pytest.fixture(scope="module")
def run(data):
    return fit_run(data.dataset, "auto", {}, 0)


def test_training_adds_to_prompts(data, run):
    assert isinstance(run.head.method, TextPrior)
    assert data.measure_run(run)["h"] > data.measure_prompts()["h"] + 5
    validation = run.manifest.validation
    assert validation["prompts_h"] == pytest.approx(data.measure_prompts()["h"], abs=10)
    assert validation["chance_zsl"] == pytest.approx(10)  # as many candidates as unseen classes


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("sae", {}),
        ("eszsl", {}),
        ("ridge", {"gate": "gaussian"}),
        ("transfer-increment", {"alpha": 0.1, "beta": 0.1}),
        ("relation", {"steps": 10}),
        ("gdan", {"steps": 2, "pretraining": 2, "hidden": 16, "encoder_hidden": (16, 16)}),
    ],
)
def test_prior_adds_scaled_prompt_scores_to_any_method(data, tmp_path, method, settings):
    run = fit_run(data.dataset, method, settings | {"folds": 1, "text_weight": 4.0}, 0)
    run.save(tmp_path)
    loaded = Run.load(tmp_path)
    scores, _ = data.compute_scores(loaded)
    assert_close(scores, data.compute_scores(run)[0], atol=0, rtol=0)
    prior = loaded.head.method
    loaded.head.method = prior.inner
    expected = data.compute_prompt_scores().numpy() * float(prior.scale) / 30
    difference = scores - data.compute_scores(loaded)[0]
    assert np.abs(difference - expected).max() < 1e-3 * np.ptp(scores)


def test_weight_is_zero_for_meaningless_names(data):
    run = fit_run(data.shuffle_texts().dataset, "auto", {"folds": 2}, 0)
    assert run.record.settings["text_weight"] == run.record.settings["text_share"] == 0
    assert not isinstance(run.head.method, TextPrior)


def test_weight_without_text_tower_is_an_error(synthetic_data):
    with pytest.raises(InputError, match="text_weight needs class names"):
        fit_run(create_fit_data(synthetic_data).dataset, "prototype", {"text_weight": 1}, 0)


def test_bundle_matches_pytorch_and_learns_from_examples(data, run):
    features = data.test_features.numpy()
    predictor = Predictor(create_head_bundle(run))
    pipeline = predictor.pipeline
    scores = pipeline.head.score(pipeline.head.embed(features)[0], pipeline.bank)
    assert_close(torch.tensor(scores), torch.tensor(data.compute_scores(run)[0]), atol=1e-4, rtol=0)

    rows = features[data.test_labels == len(predictor.classes) - 1]
    predictor.remove_classes(predictor.classes[-1])
    predictor.add_class("by example", examples=rows[:5])
    nearest = predictor.predict_batch(features).nearest == len(predictor.classes) - 1
    assert nearest[-25:].mean() > 0.7
    assert nearest[:-30].mean() < 0.02
