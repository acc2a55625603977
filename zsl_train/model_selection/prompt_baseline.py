"""The baselines of plain prompts and of chance, and the calibration of prompts."""

import logging
from collections.abc import Mapping, Sequence

from zsl_runtime.bundle.manifest import MODES, Calibration, FewShotCalibration, ModeCalibration
from zsl_runtime.errors import InputError
from zsl_runtime.metrics import Margins
from zsl_train.core.config import Config
from zsl_train.model_selection.fold_evaluation import FoldEvaluator

log = logging.getLogger(__name__)

_NEAR_CHANCE_FRACTION = 0.1  # of the interval from chance to 100%
_BACKGROUND_LOGIT = -1000.0  # so low that it has no effect


def compute_baseline_metrics(evaluators: Sequence[FoldEvaluator]) -> dict[str, float]:
    """Return the accuracies of random guesses and, if the encoder has a text tower, of prompts."""
    seen = evaluators[0].seen
    unseen_count = int((~seen).sum())  # the held-out classes and the distractors
    metrics = {
        "unseen_candidates": unseen_count,
        "chance_zsl": 100 / unseen_count,
        "chance_h": 100 / len(seen),
    }
    dataset = evaluators[0].data.dataset
    alignment = dataset.text_alignment or dataset.prompt_alignment
    if alignment is None:
        return metrics
    fold_margins = []
    for evaluator in evaluators:
        fold = evaluator.data.fold
        logits = alignment.compute_logits(
            dataset.features[fold.validation_indices], dataset.descriptions[fold.classes]
        )
        fold_margins.append(
            Margins.from_scores(logits.cpu().numpy(), evaluator.labels, evaluator.seen)
        )
    accuracies = Margins.pool(fold_margins).compute_accuracies(0)
    return metrics | {f"prompts_{name}": value for name, value in accuracies.items()}


def warn_if_near_chance(validation: Mapping[str, float]) -> None:
    """Warn if the estimate for unseen classes is hardly better than a random guess."""
    if not validation:
        return
    metric = "zsl" if validation["chance_zsl"] < 100 else "h"
    chance = validation[f"chance_{metric}"]
    if validation[metric] < chance + _NEAR_CHANCE_FRACTION * (100 - chance):
        log.warning(
            "The estimated accuracy on unseen classes, %.1f%%, is near chance, %.1f%%: the "
            "descriptions say little about the samples. Describe what is observable, or add "
            "examples with `zsl classes add --examples`.",
            validation[metric],
            chance,
        )


def create_prompt_calibration(config: Config) -> Calibration:
    """Return the calibration of scores that are a vision-language model's logits.

    Confidence is the softmax probability. Nothing is rejected, as no threshold can be estimated.
    """
    if config.gate != "raw":
        raise InputError("The method 'prompts' has only the gate 'raw'.")
    mode_calibration = ModeCalibration(
        confidence=[0, 1, 0, 0, 0, 0],
        novelty=[-0.1, 0, 0, 0, 0, 0],
        reject_rates=[0.0],
        thresholds=[-_BACKGROUND_LOGIT],
    )
    return Calibration(
        gate="raw",
        gamma=0.0,
        temperature=1.0,
        background_score=_BACKGROUND_LOGIT,
        ood_transform=(0.0, _BACKGROUND_LOGIT),
        modes=dict.fromkeys(MODES, mode_calibration),
        reject_rate=0.0,
        few_shot=[
            FewShotCalibration(
                example_count=1, weight=0.5, score_bias=0.0, undescribed_score_bias=0.0
            )
        ],
        seen_to_unseen_rate=0.0,
    )
