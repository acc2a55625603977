"""A scikit-learn classifier that wraps `train`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from typing_extensions import Self

from zsl_runtime.bundle.manifest import Mode
from zsl_runtime.decision import DecisionRule, Decisions
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing import create_preprocessor
from zsl_runtime.preprocessing.monitor_state import MonitorColumns
from zsl_runtime.readers.arrays import coerce_names
from zsl_train.api import train
from zsl_train.core.scoring import compute_class_scores


class ZeroShotClassifier(ClassifierMixin, BaseEstimator):
    """Predicts every described class from features, including classes that are not in `y`.

    Args:
        classes: The descriptions, in any form that `train` takes.
        method: A method's name, or "auto".
        settings: The keys and values of `--set`.
        mode: Which classes to choose among: "gzsl", "zsl" or "seen".
        device: The training device: "auto", "cpu" or "cuda".
        random_state: The random seed.

    Attributes:
        classes_: All described classes, sorted. They are integers if `y` was and the names allow.
        run_: The trained run, which `zsl_export.export` turns into a bundle.
    """

    def __init__(
        self,
        classes: Any = None,
        *,
        method: str = "auto",
        settings: Mapping[str, Any] | None = None,
        mode: Mode = "gzsl",
        device: str = "auto",
        random_state: int = 0,
    ) -> None:
        self.classes = classes
        self.method = method
        self.settings = settings
        self.mode = mode
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Train on a matrix or pandas frame `X`. No validation fold splits one of `groups`."""
        if self.classes is None:
            raise InputError("The estimator needs `classes`, the description of each class.")
        self.run_ = train(
            (X, y, groups),
            self.classes,
            method=self.method,
            settings=self.settings,
            device=self.device,
            seed=self.random_state,
            normal_class="",  # scikit-learn shuffles rows, and a detector needs their order
        )
        if self.run_.record.encoder:
            raise InputError("The estimator takes features. For images, use `zsl_train.train`.")
        self.bank_ = self.run_.build_bank()
        # `classes_` spells each name as `y` does, so that predictions compare equal to labels.
        spellings = {self.bank_.index[name]: name for name in set(coerce_names(y))}
        names = np.array(
            [spellings.get(index, name) for index, name in enumerate(self.bank_.names)]
        )
        has_numeric_labels = np.asarray(y).dtype.kind in "iuf"
        if has_numeric_labels and all(name.lstrip("-").isdigit() for name in names):
            names = names.astype(int)
        # `class_columns_` maps a class's index in the bank to its index in `classes_`.
        self.classes_, self.class_columns_ = np.unique(names, return_inverse=True)
        self.n_features_in_ = self.run_.manifest.input.feature_dim
        return self

    @torch.no_grad()
    def _compute_decisions(self, X: Any) -> tuple[DecisionRule, Decisions]:
        check_is_fitted(self)
        bank = self.bank_
        head = self.run_.head
        manifest = self.run_.manifest
        if not len(X):
            raise InputError("There are no samples to predict.")
        (batch,) = create_preprocessor(manifest.input).batch_samples(X, len(X))
        for row_index, message in batch.errors.items():
            raise InputError(f"Sample {row_index + 1}: {message}")
        features = batch.values
        if manifest.input.monitor:
            features = MonitorColumns.split(features, manifest.input.monitor).features
        embeddings, signals = head.embed(torch.tensor(features))
        rows, class_indices, seen = map(torch.from_numpy, bank.graph_inputs.values())
        scores = compute_class_scores(head.method, embeddings, rows, class_indices, seen)
        rule = DecisionRule.create(manifest.calibration, bank.seen, bank.score_bias, self.mode)
        return rule, rule.decide(scores, signals.numpy())

    def predict(self, X: Any) -> np.ndarray:
        """Return each sample's nearest class, even where a bundle would answer unknown."""
        _, decisions = self._compute_decisions(X)
        return self.classes_[self.class_columns_[decisions.nearest]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (samples, len(classes_)) probabilities; 0 for the classes that `mode` excludes."""
        rule, decisions = self._compute_decisions(X)
        candidate_probabilities = rule.compute_probabilities(decisions).astype(float)
        candidate_probabilities /= candidate_probabilities.sum(axis=1, keepdims=True)
        probabilities = np.zeros((len(candidate_probabilities), len(self.classes_)))
        probabilities[:, self.class_columns_[rule.candidates]] = candidate_probabilities
        return probabilities
