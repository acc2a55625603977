"""Helpers for the tests of methods and solvers."""

import torch

from zsl_train import train
from zsl_train.methods import METHODS

# Small models and few steps, so that each method fits the synthetic data in seconds.
FAST_SETTINGS = {
    "cmt": {"iterations": 60, "hidden": 32, "sparsity": 0.1},
    "gazsl": {"steps": 120, "hidden": 64, "batch": 64, "rate": 3e-3, "critic_steps": 2},
    "gdan": {
        "steps": 100,
        "pretraining": 200,
        "hidden": 64,
        "regressor_hidden": 32,
        "rate": 3e-3,
        "critic_rate": 3e-3,
        "encoder_hidden": (32, 32),
    },
    "relation": {"steps": 400, "hidden": 64, "description_hidden": 32},
    "vit-zsl": {"steps": 10, "head_steps": 200, "rate": 0.02},
    "fdat": {"trees": 10, "components": 5},
    "rkt": {"steps": 20},
}
# (method name, settings): each method for attributes, and settings that select another code path.
VARIANTS = [
    *((name, {}) for name in METHODS if name != "prompts"),
    ("sae", {"direction": "encoder", "unit_columns": True}),
    ("ridge", {"direction": "forward", "metric": "euclidean"}),
    ("rkt", {"rule": "regression"}),
    ("transfer-increment", {"increment": "iom", "aggressiveness": 0.1}),
    ("fdat", {"classifier": "forest", "rule": "hard"}),
    ("fdat", {"classifier": "svm"}),
    ("dmap", {"rounds": 2}),
    ("cmt", {"gate": "bayes", "layers": 1}),
    ("prototype", {"gate": "loop"}),
    ("eszsl", {"gate": "gaussian"}),
    ("gazsl", {"rule": "knn"}),
    ("gdan", {"rule": "regressor"}),
    ("gdan", {"rule": "discriminator", "steps": 400}),
]


def fit_variant(synthetic_data, method, variant, classes=None, device="cpu"):
    """Train one of `VARIANTS` and return the run. `classes` replaces the data's descriptions."""
    settings = {"folds": 2} | FAST_SETTINGS.get(method, {}) | variant
    classes = classes or synthetic_data.classes
    return train(synthetic_data.train, classes, method=method, settings=settings, device=device)


def sample_normal(*shape, seed=0):
    """Return reproducible standard normal values in float64."""
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
