"""The search for settings."""

import numpy as np

from zsl_train import train


def test_search_downweights_uninformative_source(synthetic_data):
    random_vectors = {
        name: np.random.default_rng(seed).normal(size=8)
        for seed, name in enumerate(synthetic_data.classes)
    }
    run = train(synthetic_data.train, [synthetic_data.classes, random_vectors])
    assert run.record.settings["source_weights"][1] <= 0.25
