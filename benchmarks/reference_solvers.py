"""Unoptimised numpy versions of the closed-form methods, as baselines for `training_speed`.

Each `fit_` function takes features (samples, feature_dim), their labels, the seen classes'
descriptions (classes, description_dim) and the method's config.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import torch

from zsl_runtime.metrics import Margins
from zsl_runtime.preprocessing.text import l2_normalize
from zsl_train.core.config import Config
from zsl_train.methods import dmap, eszsl, prototype, ridge, sae
from zsl_train.model_selection.fold_evaluation import FoldEvaluator

# From query features and all classes' descriptions, seen classes first, to (queries, classes).
Scorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
Solver = Callable[[np.ndarray, np.ndarray, np.ndarray, Any], Scorer]


def _invert_with_ridge(matrix: np.ndarray, penalty: float) -> np.ndarray:
    return np.linalg.inv(matrix + penalty * np.eye(len(matrix)))


def _compute_cosines(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return l2_normalize(left) @ l2_normalize(right).T


def fit_sae(
    features: np.ndarray, labels: np.ndarray, descriptions: np.ndarray, config: sae.Config
) -> Scorer:
    """Solve the semantic autoencoder's Sylvester equation."""
    features = l2_normalize(features)
    targets = descriptions[labels]
    projection = scipy.linalg.solve_sylvester(
        config.weight * features.T @ features,
        targets.T @ targets + 1e-8 * np.eye(targets.shape[1]),
        (1 + config.weight) * features.T @ targets,
    )
    if config.direction == "encoder":
        return lambda queries, classes: _compute_cosines(queries @ projection, classes)
    return lambda queries, classes: _compute_cosines(queries, classes @ projection.T)


def fit_eszsl(
    features: np.ndarray, labels: np.ndarray, descriptions: np.ndarray, config: eszsl.Config
) -> Scorer:
    """Solve for ESZSL's bilinear form with two matrix inverses."""
    feature_inverse = _invert_with_ridge(features.T @ features, config.alpha)
    description_inverse = _invert_with_ridge(descriptions.T @ descriptions, config.beta)
    one_hot_labels = np.eye(len(descriptions))[labels]
    bilinear = feature_inverse @ features.T @ one_hot_labels @ descriptions @ description_inverse
    return lambda queries, classes: queries @ bilinear @ classes.T


def fit_ridge(
    features: np.ndarray, labels: np.ndarray, descriptions: np.ndarray, config: ridge.Config
) -> Scorer:
    """Regress features on descriptions."""
    feature_mean = features.mean(0)
    description_mean = descriptions[labels].mean(0)
    inputs = descriptions[labels] - description_mean
    inverse = _invert_with_ridge(inputs.T @ inputs, config.ridge)
    projection = inverse @ inputs.T @ (features - feature_mean)

    def compute_scores(queries: np.ndarray, classes: np.ndarray) -> np.ndarray:
        rows = (classes - description_mean) @ projection
        if config.metric == "cosine":
            return _compute_cosines(queries - feature_mean, rows)
        return (queries - feature_mean) @ rows.T - (rows**2).sum(1) / 2

    return compute_scores


def fit_dmap(
    features: np.ndarray, labels: np.ndarray, descriptions: np.ndarray, config: dmap.Config
) -> Scorer:
    """Alternate a ridge regression with moving each class's row to its nearest samples' mean."""
    feature_mean = l2_normalize(features).mean(0)
    description_mean = descriptions[labels].mean(0)
    features = l2_normalize(features) - feature_mean
    descriptions = descriptions - description_mean
    neighbor_count = int(min(100, np.median(np.bincount(labels))))
    inverse = _invert_with_ridge(features.T @ features, config.ridge)
    rows = descriptions
    projection = inverse @ (features.T @ rows[labels])
    for _ in range(config.rounds):
        projected = features @ projection
        neighbors = np.argsort(-rows @ l2_normalize(projected).T)[:, :neighbor_count]
        rows = projected[neighbors].mean(1)
        projection = inverse @ (features.T @ rows[labels])
    row_map = descriptions.T @ _invert_with_ridge(descriptions @ descriptions.T, 1e-4) @ rows
    return lambda queries, classes: _compute_cosines(
        (l2_normalize(queries) - feature_mean) @ projection, (classes - description_mean) @ row_map
    )


def fit_prototype(
    features: np.ndarray, labels: np.ndarray, descriptions: np.ndarray, config: prototype.Config
) -> Scorer:
    """Whiten the features, and predict unseen class means by RBF kernel ridge regression."""
    seen_count = len(descriptions)
    feature_mean = l2_normalize(features).mean(0)
    features = l2_normalize(features) - feature_mean
    means = np.stack([features[labels == label].mean(0) for label in range(seen_count)])
    covariance = np.cov((features - means[labels]).T) + config.between * np.cov(means.T)
    whitening = np.linalg.cholesky(
        _invert_with_ridge(
            (1 - config.shrinkage) * covariance, config.shrinkage * covariance.diagonal().mean()
        )
    )
    seen_rows = l2_normalize(means @ whitening)
    row_mean = seen_rows.mean(0)
    squared_distances = 2 - 2 * descriptions @ descriptions.T
    precision = config.sharpness / squared_distances.mean()
    kernel_inverse = _invert_with_ridge(np.exp(-precision * squared_distances), config.ridge)

    def compute_scores(queries: np.ndarray, classes: np.ndarray) -> np.ndarray:
        kernel = np.exp(-precision * (2 - 2 * classes[seen_count:] @ descriptions.T))
        unseen_rows = l2_normalize(kernel @ kernel_inverse @ (seen_rows - row_mean) + row_mean)
        embeddings = l2_normalize((l2_normalize(queries) - feature_mean) @ whitening)
        seen_similarity = np.sort(unseen_rows @ seen_rows.T)[:, -2:].mean(1)
        unseen_scores = embeddings @ unseen_rows.T - config.handicap * seen_similarity
        return np.hstack([embeddings @ seen_rows.T, unseen_scores])

    return compute_scores


SOLVERS: dict[str, Solver] = {
    "prototype": fit_prototype,
    "sae": fit_sae,
    "eszsl": fit_eszsl,
    "ridge": fit_ridge,
    "dmap": fit_dmap,
}


def evaluate_candidate(solver: Solver, evaluator: FoldEvaluator, config: Config) -> float:
    """Fit and score one candidate on a fold, and return its γ by zsl's own exact search."""
    data = evaluator.data
    descriptions = torch.cat([data.descriptions, data.unseen_descriptions]).double().numpy()
    descriptions = l2_normalize(descriptions**config.power)
    seen_descriptions = descriptions[: len(data.descriptions)]
    scorer = solver(data.features.double().numpy(), data.labels.numpy(), seen_descriptions, config)
    queries = data.dataset.features[data.fold.validation_indices].double().numpy()
    scores = scorer(queries, descriptions)
    return Margins.from_scores(scores, evaluator.labels, evaluator.seen).find_best_gamma()
