"""Jobs with few or no seen classes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.aligned import create_aligned_data
from zsl_runtime import InputError
from zsl_train import Run, train
from zsl_train.api import fit_run


def test_without_samples_scores_are_the_prompts(tmp_path):
    data = create_aligned_data(seen=0)
    fit_run(data.dataset, "auto", {}, 0).save(tmp_path)
    run = Run.load(tmp_path)
    assert run.manifest.method == "prompts"
    assert_close(torch.from_numpy(data.compute_scores(run)[0]), data.compute_prompt_scores())


@pytest.mark.parametrize("seen", [1, 2, 3])
def test_few_seen_classes_add_to_prompts(seen):
    gains = []
    for seed in range(3):
        data = create_aligned_data(seen=seen, unseen=20, text_noise=2, seed=seed)
        run = fit_run(data.dataset, "auto", {"folds": 3}, 0)
        gains.append(data.measure_run(run)["h"] - data.measure_prompts()["h"])
    assert min(gains) > -1
    assert np.mean(gains) > 2


def test_two_classes_with_meaningless_names_are_separated_by_their_photos():
    data = create_aligned_data(seen=2, unseen=0).shuffle_texts()
    scores, _ = data.compute_scores(fit_run(data.dataset, "auto", {}, 0))
    assert (scores.argmax(1) == data.test_labels).mean() > 0.95


def test_examples_win_back_a_class_whose_name_means_nothing():
    data = create_aligned_data(seen=0, noise=0.6)
    texts = data.dataset.descriptions.clone()
    texts[0] = data.shuffle_texts().dataset.descriptions[0]
    head = fit_run(replace(data.dataset, descriptions=texts), "auto", {}, 0).head
    embeddings, _ = head.embed(data.test_features)
    rows = head.entry(texts)
    rows[:1] = head.teach(rows[:1], embeddings[:5].mean(0, keepdim=True), torch.tensor([1.0]))
    predicted = (embeddings @ rows.flatten(0, 1).T).argmax(1).numpy() // 2
    assert (predicted[5:30] == 0).mean() > 0.5
    assert (predicted[30:] == 0).mean() < 0.05


def test_features_without_a_text_tower_are_an_error(synthetic_data):
    with pytest.raises(InputError, match="'prompts' needs photos"):
        train(synthetic_data.train, synthetic_data.classes, method="prompts")
