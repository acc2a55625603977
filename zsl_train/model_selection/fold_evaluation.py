"""Evaluation of a fitted method on the validation samples of a fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from torch import Tensor

from zsl_runtime.decision import stack_scores
from zsl_runtime.errors import InputError
from zsl_runtime.metrics import Margins
from zsl_train.core.detectors import GATES
from zsl_train.core.head import Head
from zsl_train.core.method import Method
from zsl_train.core.scoring import apply_in_chunks, compute_fold_scores
from zsl_train.data.dataset import TrainingDataset
from zsl_train.data.purged_folds import gate_fold_scores
from zsl_train.data.splits import Fold
from zsl_train.data.statistics import FitData


@dataclass(frozen=True)
class FoldEvaluator:
    """Evaluates methods that were fitted on `data`. Classes are ordered as in `Fold.classes`."""

    data: FitData

    @cached_property
    def labels(self) -> np.ndarray:
        """The class of each validation sample."""
        fold = self.data.fold
        return fold.to_local_labels(self.data.dataset.labels[fold.validation_indices])

    @cached_property
    def seen(self) -> np.ndarray:
        """Whether each class is seen in this fold."""
        fold = self.data.fold
        return np.arange(len(fold.classes)) < len(fold.seen_classes)

    def get_features(self, method: Method) -> Tensor:
        """Return the validation features, from the encoder as `method` tuned it."""
        indices = self.data.fold.validation_indices
        return self.data.dataset.get_features(indices, method.encoder_weights)

    def compute_scores(self, method: Method, embeddings: Tensor) -> np.ndarray:
        """Return the raw scores, (samples, classes), or raise InputError if one is not finite."""
        scores = compute_fold_scores(method, embeddings, self.data)
        if not np.isfinite(scores).all():
            raise InputError("The method gives scores that are not finite. Check its settings.")
        return gate_fold_scores(scores, self.data.dataset, self.data.fold)

    def compute_margins(self, method: Method) -> Margins:
        """Return the validation margins. A head is fitted only if the gate needs a detector."""
        if method.config.gate in GATES:
            return FoldPredictions.compute(self, Head.fit(self.data, method)).compute_margins()
        embeddings = apply_in_chunks(method.embed, self.get_features(method))
        return Margins.from_scores(self.compute_scores(method, embeddings), self.labels, self.seen)

    def compute_selection_metric(self, method: Method) -> float:
        """Return the metric that `method.config.select` names, on this fold alone."""
        return float(compute_fold_metrics([self.compute_margins(method)], method.config.select)[0])


@dataclass(frozen=True)
class FoldPredictions:
    """A head's output on the validation samples of a fold, which is all that calibration needs.

    Attributes:
        embeddings: (samples, embedding_dim).
        signals: The OOD score and the seen score, (samples, 2).
        scores: The raw class scores, (samples, classes).
    """

    evaluator: FoldEvaluator
    head: Head
    embeddings: Tensor
    signals: np.ndarray
    scores: np.ndarray

    @classmethod
    def compute(
        cls, evaluator: FoldEvaluator, head: Head, features: Tensor | None = None
    ) -> "FoldPredictions":
        """Run `head` on the validation samples' `features`, by default the dataset's."""
        if features is None:
            features = evaluator.get_features(head.method)
        embeddings, signals = head.embed(features)
        scores = evaluator.compute_scores(head.method, embeddings)
        return cls(evaluator, head, embeddings, signals.cpu().numpy(), scores)

    def stack_scores(self, gamma: float = 0.0) -> np.ndarray:
        """Return the stacked scores at `gamma`, (samples, classes)."""
        gate = self.head.method.config.gate
        return stack_scores(self.scores, self.signals, self.evaluator.seen, gate, gamma=gamma)

    def compute_margins(self) -> Margins:
        """Return the margins of the stacked scores at γ = 0."""
        return Margins.from_scores(self.stack_scores(), self.evaluator.labels, self.evaluator.seen)


def compute_fold_metrics(
    fold_margins: Sequence[Margins], metric: Literal["h", "zsl"]
) -> np.ndarray:
    """Return each fold's ZSL accuracy, or its H at the γ that is best for the pooled folds."""
    if metric == "zsl":
        return np.array([100 * margins.unseen_gain.sum() for margins in fold_margins])
    gamma = Margins.pool(fold_margins).find_best_gamma()
    return np.array([margins.compute_accuracies(gamma)["h"] for margins in fold_margins])


def create_fold_evaluators(
    dataset: TrainingDataset, folds: Sequence[Fold], seed: int
) -> list[FoldEvaluator]:
    """Return an evaluator for each fold, whose data has a `validation_fn` for early stopping."""
    evaluators = []
    for fold in folds:
        data = FitData(dataset, fold, seed)
        validation_fn = FoldEvaluator(data).compute_selection_metric
        evaluators.append(FoldEvaluator(replace(data, validation_fn=validation_fn)))
    return evaluators
