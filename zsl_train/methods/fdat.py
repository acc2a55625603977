"""Fault description based attribute transfer: supervised PCA, then a classifier per attribute.

Feng and Zhao 2021, Fault Description Based Attribute Transfer for Zero-Sample Industrial Fault
Diagnosis. The paper's rule is `rule=hard`; the soft one also serves seen classes.
"""

import math
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from zsl_runtime.errors import InputError
from zsl_train.core.linalg import RANK_TOLERANCE
from zsl_train.data.statistics import FitData
from zsl_train.methods import base
from zsl_train.methods.base import Count, Grid
from zsl_train.methods.dap import AttributeMethod, binarize_descriptions, find_varying_columns

_MIN_PROBABILITY = 0.001
_MAX_PROBABILITY = 0.999
_MAX_LOGIT = math.log(_MAX_PROBABILITY / _MIN_PROBABILITY)
_MAX_ATTRIBUTES = {"nb": 1024, "forest": 64, "svm": 64}
_MAX_TREE_DEPTH = 32


class Config(base.Config, frozen=True, kw_only=True):
    """The settings of `Fdat`."""

    SEARCH: ClassVar[list[Grid]] = []
    scaling: base.Scaling = "range"
    classifier: Literal["nb", "forest", "svm"] = "nb"
    rule: Literal["soft", "hard"] = "soft"
    components: Count = 20  # for each attribute
    trees: Count = 50


class QuadraticForm(NamedTuple):
    """The function x² @ quadratic + x @ linear + bias, where x² is element-wise."""

    quadratic: Tensor  # (feature_dim, attributes)
    linear: Tensor  # (feature_dim, attributes)
    bias: Tensor  # (attributes,)


def compute_supervised_scatter(data: FitData, attribute: Tensor) -> Tensor:
    """Return X'H (L + 1e-5 I) H X, without any N×N matrix.

    H centres the N samples, and L_ij = exp(-(t_i - t_j)²) with t = attribute[labels], 0 or 1.
    """
    direction = (attribute * data.counts) @ (data.means - data.mean)
    scatter = data.get_or_compute("scatter", lambda: data.compute_scatter(centered=True))
    return 2 * (1 - math.exp(-1)) * direction.outer(direction) + 1e-5 * scatter


def _fit_supervised_pca(
    data: FitData, attributes: Tensor, component_count: int
) -> tuple[Tensor, Tensor]:
    """Return all attributes' leading directions as columns, and the deviation along each."""
    blocks = []
    for attribute in attributes.T:
        _, eigenvectors = torch.linalg.eigh(compute_supervised_scatter(data, attribute))
        blocks.append(eigenvectors[:, -component_count:])
    directions = torch.cat(blocks, dim=1)
    scatter = data.compute_scatter(centered=True)
    variance = (directions * (scatter @ directions)).sum(0) / data.counts.sum()
    return directions, variance.clamp(min=1e-12 * float(variance.max()) + 1e-30).sqrt()


def fit_naive_bayes(data: FitData, attributes: Tensor, smoothing: Tensor | float) -> QuadraticForm:
    """Return each attribute's logit under Gaussian naive Bayes.

    Args:
        data: The seen classes' samples.
        attributes: The 0/1 descriptions, (seen classes, attributes).
        smoothing: Added to each variance.
    """
    positive = _fit_log_joint(data, attributes, smoothing)
    negative = _fit_log_joint(data, 1 - attributes, smoothing)
    return QuadraticForm(
        quadratic=positive.quadratic - negative.quadratic,
        linear=positive.linear - negative.linear,
        bias=positive.bias - negative.bias,
    )


def _fit_log_joint(data: FitData, membership: Tensor, smoothing: Tensor | float) -> QuadraticForm:
    """Return log(prior × density), up to a constant, of the classes that each column marks."""
    counts = (membership * data.counts[:, None]).T
    total = counts.sum(1, keepdim=True).clamp(min=1)
    mean = counts @ data.means / total
    second_moment = counts @ (data.variances + data.means**2) / total
    variance = (second_moment - mean**2).clamp(min=0) + smoothing
    return QuadraticForm(
        quadratic=-0.5 / variance.T,
        linear=(mean / variance).T,
        bias=total[:, 0].log() - (variance.log() + mean**2 / variance).sum(1) / 2,
    )


def _fit_svms(components: np.ndarray, targets: np.ndarray, labels: np.ndarray) -> dict[str, Tensor]:
    """Return a linear SVM for each column of `targets`, with Platt scaling folded in."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import LinearSVC

    # Rows are time series, so the held-out samples are the last fifth of each class.
    is_held_out = np.zeros(len(components), bool)
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        is_held_out[indices[len(indices) - len(indices) // 5 :]] = True
    # The components span few dimensions, and a linear model is the same in a basis of those.
    eigenvalues, eigenvectors = np.linalg.eigh(components.T @ components)
    basis = eigenvectors[:, eigenvalues > RANK_TOLERANCE * eigenvalues[-1]]
    reduced = components @ basis
    linear = np.zeros((components.shape[1], targets.shape[1]))
    bias = np.zeros(targets.shape[1])
    for index, target in enumerate(targets.T):
        if target.min() == target.max():
            continue
        svm = LinearSVC(C=1, dual=False).fit(reduced[~is_held_out], target[~is_held_out])
        platt_mask = is_held_out if len(np.unique(target[is_held_out])) == 2 else ~is_held_out
        margins = svm.decision_function(reduced[platt_mask])
        platt = LogisticRegression().fit(margins[:, None], target[platt_mask])
        linear[:, index] = platt.coef_[0, 0] * basis @ svm.coef_[0]
        bias[index] = platt.coef_[0, 0] * svm.intercept_[0] + platt.intercept_[0]
    return {"linear": torch.from_numpy(linear), "bias": torch.from_numpy(bias)}


def _fit_forests(
    components: np.ndarray, targets: np.ndarray, tree_count: int, seed: int
) -> dict[str, Tensor]:
    """Return a random forest for each column of `targets`, with all nodes in flat arrays."""
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(
        tree_count, max_depth=_MAX_TREE_DEPTH, random_state=seed, n_jobs=torch.get_num_threads()
    )
    trees = [
        estimator.tree_
        for target in targets.T
        for estimator in forest.fit(components, target).estimators_
    ]
    roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
    child_nodes = []
    for root, tree in zip(roots, trees, strict=True):
        pairs = np.stack([tree.children_left, tree.children_right], axis=1)
        child_nodes.append(root + np.where(pairs < 0, np.arange(len(pairs))[:, None], pairs))
    arrays = {
        "roots": roots,
        "child_nodes": np.concatenate(child_nodes).ravel(),
        "split_components": np.concatenate([tree.feature for tree in trees]).clip(min=0),
        "split_thresholds": np.concatenate([tree.threshold for tree in trees]),
        "node_probabilities": np.concatenate([tree.value[:, 0, -1] for tree in trees]),
        "levels": np.zeros(max(tree.max_depth for tree in trees)),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _fit_classifiers(
    data: FitData, attributes: Tensor, deviation: Tensor, config: Config
) -> dict[str, Tensor]:
    """Return the tensors of `config.classifier`, fitted on components divided by `deviation`."""
    if config.classifier == "nb":
        # 1e-9 of the largest variance before the division, as in scikit-learn's GaussianNB.
        smoothing = 1e-9 * deviation.max() ** 2 / deviation**2
        return fit_naive_bayes(data, attributes, smoothing)._asdict()
    components = data.features.cpu().numpy()
    targets = attributes[data.labels].cpu().numpy()
    if config.classifier == "svm":
        return _fit_svms(components, targets, data.labels.cpu().numpy())
    return _fit_forests(components, targets, config.trees, data.seed)


class Fdat(AttributeMethod):
    """Attribute classifiers on supervised principal components.

    An instance has only the tensors of the classifier that its settings name.
    """

    config_type = Config
    STORED_KEYS = {
        **AttributeMethod.STORED_KEYS,
        "is_varying": "varies",
        "constant_logits": "constant",
        "child_nodes": "branches",
        "split_components": "component",
        "split_thresholds": "split",
        "node_probabilities": "vote",
    }
    config: Config
    mean: Tensor
    projection: Tensor
    is_varying: Tensor  # whether each attribute varies among the seen classes
    constant_logits: Tensor  # the prediction for an attribute that does not
    # Naive Bayes; the SVM has no quadratic term.
    quadratic: Tensor
    linear: Tensor
    bias: Tensor
    # The forests.
    roots: Tensor
    child_nodes: Tensor  # at 2 × node and 2 × node + 1; a leaf's children are the leaf itself
    split_components: Tensor
    split_thresholds: Tensor
    node_probabilities: Tensor
    levels: Tensor  # only its length is used: the depth of the deepest tree

    @classmethod
    def get_default_fold_count(cls, config: Config) -> int:
        """Return 3 for naive Bayes, and 1 for the slower classifiers."""
        return 3 if config.classifier == "nb" else 1

    @classmethod
    def fit(cls, data: FitData, config: Config) -> Self:
        """Fit the components and the classifiers, or raise InputError for too many attributes."""
        thresholds, attributes = binarize_descriptions(base.scaled(data, config))
        if len(thresholds) > _MAX_ATTRIBUTES[config.classifier]:
            raise InputError(
                f"FDAT fits a classifier per attribute; with {config.classifier!r} the limit is "
                f"{_MAX_ATTRIBUTES[config.classifier]}, and there are {len(thresholds)}."
            )
        directions, deviation = _fit_supervised_pca(data, attributes, config.components)
        # Unit variance changes no classifier's prediction, and keeps float32 accurate.
        projection = directions / deviation
        projected_data = data.map_features(lambda features: (features - data.mean) @ projection)
        return cls.of(
            data,
            config,
            thresholds=thresholds,
            mean=data.mean,
            projection=projection,
            is_varying=find_varying_columns(attributes),
            constant_logits=(2 * attributes[0] - 1) * _MAX_LOGIT,
            **_fit_classifiers(projected_data, attributes, deviation, config),
        ).to(data.device)

    def _compute_forest_logits(self, components: Tensor) -> Tensor:
        nodes = self.roots.expand(components.shape[0], -1)
        for _ in range(len(self.levels)):
            values = components.gather(1, self.split_components[nodes])
            is_right = values > self.split_thresholds[nodes]
            nodes = self.child_nodes[2 * nodes + is_right.long()]
        tree_probabilities = self.node_probabilities[nodes].unflatten(1, (-1, self.config.trees))
        probabilities = tree_probabilities.mean(2).clamp(_MIN_PROBABILITY, _MAX_PROBABILITY)
        return probabilities.log() - (1 - probabilities).log()

    def embed(self, features: Tensor) -> Tensor:
        """Return each attribute's logit, or with `rule=hard` its decision as ±1."""
        components = (features - self.mean) @ self.projection
        if self.config.classifier == "forest":
            logits = self._compute_forest_logits(components)
        else:
            logits = components @ self.linear + self.bias
        if self.config.classifier == "nb":
            logits = logits + (components * components) @ self.quadratic
        logits = torch.where(self.is_varying, logits, self.constant_logits)
        # With ±1 decisions, the dot product ranks classes as the Hamming distance does.
        return logits if self.config.rule == "soft" else (logits > 0).float() * 2 - 1
