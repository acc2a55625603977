"""Fitting the weight and the score bias of a class that is given a few examples."""

from collections.abc import Sequence

import numpy as np
import torch

from zsl_runtime.bundle.manifest import FewShotCalibration
from zsl_runtime.decision import stack_scores
from zsl_runtime.metrics import Margins
from zsl_train.core.scoring import compute_class_scores
from zsl_train.model_selection.fold_evaluation import FoldPredictions

_EXAMPLE_COUNTS = (1, 2, 4, 8, 16, 32)
# The examples' weight against the description's. The last applies to an undescribed class.
_EXAMPLE_WEIGHTS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.8, 1.0)
_MIN_SAMPLES_PER_EXAMPLE = 1.5  # so that enough samples remain for evaluation


def list_held_out_classes(fold: FoldPredictions) -> np.ndarray:
    """Return the fold's unseen classes that have validation samples. The others are distractors."""
    labels = fold.evaluator.labels
    return np.unique(labels[~fold.evaluator.seen[labels]])


def fit_few_shot_calibration(
    predictions: Sequence[FoldPredictions], gamma: float
) -> list[FewShotCalibration]:
    """Return the weight and the score biases of each example count that the folds can simulate.

    The weight is the lowest positive one whose H is within one standard error of the highest, or
    else 0. A score bias is the best γ with examples minus `gamma`, the γ without.
    """
    unseen_fraction = predictions[0].head.method.config.unseen_share
    calibrations = []
    for example_count in _EXAMPLE_COUNTS:
        fold_margins = [
            margins
            for fold in predictions
            if (margins := _compute_few_shot_margins(fold, example_count))
        ]
        if not fold_margins:
            break
        margins_by_weight = [Margins.pool(group) for group in zip(*fold_margins, strict=True)]
        sample_count = np.mean([len(margins[0].margin) for margins in fold_margins])
        gammas = [
            pooled.estimate_gamma(sample_count, unseen_fraction) for pooled in margins_by_weight
        ]
        harmonic_means = [
            pooled.compute_accuracies(best_gamma)["h"]
            for pooled, best_gamma in zip(margins_by_weight, gammas, strict=True)
        ]
        if not harmonic_means[-1]:
            break  # there is no γ to compare with `gamma`
        # Field examples often come from one shoot, so they are less typical than a fold's.
        best_h = max(harmonic_means)
        standard_error = np.sqrt(max(best_h * (100 - best_h), 0) / len(margins_by_weight[0].margin))
        indices = [*range(1, len(_EXAMPLE_WEIGHTS)), 0]
        best_index = next(
            index for index in indices if harmonic_means[index] >= best_h - standard_error
        )
        calibrations.append(
            FewShotCalibration(
                example_count=example_count,
                weight=_EXAMPLE_WEIGHTS[best_index],
                score_bias=gammas[best_index] - gamma,
                undescribed_score_bias=gammas[-1] - gamma,
            )
        )
    return calibrations or [
        FewShotCalibration(example_count=1, weight=0.5, score_bias=0.0, undescribed_score_bias=0.0)
    ]


def _compute_few_shot_margins(fold: FoldPredictions, example_count: int) -> list[Margins] | None:
    """Return the margins at each weight, with `example_count` examples of each held-out class.

    The result is None if those classes have too few validation samples. Distractors are omitted,
    as they have no examples and would get no score bias.
    """
    head = fold.head
    seen_count = int(fold.evaluator.seen.sum())  # a fold's seen classes come first
    held_out_classes = list_held_out_classes(fold)
    if not seen_count or not len(held_out_classes):
        return None
    classes = np.append(np.arange(seen_count), held_out_classes)
    labels = np.searchsorted(classes, fold.evaluator.labels)
    seen = classes < seen_count
    indices_by_class = [np.flatnonzero(labels == label) for label in np.flatnonzero(~seen)]
    median_size = np.median([len(indices) for indices in indices_by_class])
    if median_size < _MIN_SAMPLES_PER_EXAMPLE * example_count:
        return None
    # A fold's validation samples are shuffled, so the first ones are a random draw.
    support_sets = [indices[: min(example_count, len(indices) - 1)] for indices in indices_by_class]
    has_examples = fold.embeddings.new_tensor([len(indices) > 0 for indices in support_sets])
    means = torch.stack([fold.embeddings[indices.tolist()].mean(0) for indices in support_sets])
    means = means.nan_to_num()
    query_indices = np.setdiff1d(np.arange(len(labels)), np.concatenate(support_sets))
    embeddings = fold.embeddings[torch.from_numpy(query_indices)]
    scores = fold.scores[np.ix_(query_indices, classes)]
    signals = fold.signals[query_indices]
    descriptions = fold.evaluator.data.unseen_descriptions
    rows = head.entry(descriptions[(held_out_classes - seen_count).tolist()])
    class_indices = torch.arange(len(rows), device=rows.device).repeat_interleave(rows.shape[1])
    is_seen_row = torch.zeros_like(class_indices, dtype=torch.bool)
    margins = []
    for weight in _EXAMPLE_WEIGHTS:
        blended_rows = head.teach(rows, means, weight * has_examples).flatten(0, 1)
        scores[:, ~seen] = compute_class_scores(
            head.method, embeddings, blended_rows, class_indices, is_seen_row
        )
        stacked = stack_scores(scores, signals, seen, head.method.config.gate)
        margins.append(Margins.from_scores(stacked, labels[query_indices], seen))
    return margins
