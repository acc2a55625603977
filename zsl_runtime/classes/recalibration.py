"""Refitting γ, confidence and thresholds to a few labelled field samples.

The stored calibration is the prior of every fit, so the samples move it only as far as their number
and their variety justify.
"""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from zsl_runtime.bundle.manifest import (
    MAX_REJECT_RATE,
    MODES,
    REJECT_RATES,
    Mode,
    ModeCalibration,
    ShortListCalibration,
)
from zsl_runtime.classes.field_samples import FieldSamples
from zsl_runtime.classes.logistic import refit_linear_model
from zsl_runtime.classes.precision import find_confidence_threshold
from zsl_runtime.decision import THRESHOLD_MARGIN, DecisionRule, Decisions, stack_scores
from zsl_runtime.errors import InputError
from zsl_runtime.inference.pipeline import Pipeline
from zsl_runtime.metrics import (
    Margins,
    compute_calibration_error,
    compute_percentage,
    compute_weighted_quantiles,
)
from zsl_runtime.results import CalibrationReport

log = logging.getLogger(__name__)
_INTRACLASS_CORRELATION = 0.3  # of the outcomes of one class's samples
_GAMMA_PRIOR_SCALE = 0.1  # in standard deviations of the margins
_THRESHOLD_PRIOR_SAMPLES = 50  # that the stored thresholds are worth
_THRESHOLD_GRID_SIZE = 1000


@dataclass(frozen=True)
class CalibrationTargets:
    """The optional targets of `Predictor.calibrate`."""

    precision: float | None = None
    false_alarm_rate: float | None = None

    def __post_init__(self) -> None:
        if self.precision is not None and not 0 < self.precision < 1:
            raise InputError(
                f"The precision must be a fraction above 0 and below 1, not {self.precision}."
            )
        rate = self.false_alarm_rate
        if rate is not None and not 0 <= rate <= MAX_REJECT_RATE:
            raise InputError(
                f"The false-alarm rate must be a fraction from 0 to {MAX_REJECT_RATE}, not {rate}."
            )


class _Evidence(NamedTuple):
    """The samples of a rule's candidate classes, and what they are worth.

    Attributes:
        indices: The samples' indices.
        weights: Each sample's worth in independent samples. It is below 1 if they cover few of the
            classes, because a class's samples resemble each other.
        balance: From 1 if both sides have their fraction of the samples, to 0 if one has none.
    """

    indices: np.ndarray
    weights: np.ndarray
    balance: float

    @classmethod
    def compute(cls, rule: DecisionRule, labels: np.ndarray) -> "_Evidence":
        indices = np.flatnonzero(np.isin(labels, rule.candidates))
        labels = labels[indices]
        class_sizes = np.bincount(labels)
        missing_fraction = 1 - np.count_nonzero(class_sizes) / len(rule.candidates)
        weights = 1 / (1 + _INTRACLASS_CORRELATION * missing_fraction * (class_sizes[labels] - 1))
        balance = min(
            side[labels].sum() / max(len(labels), 1) / side[rule.candidates].mean()
            for side in (rule.seen, ~rule.seen)
            if side[rule.candidates].any()
        )
        return cls(indices, weights, float(balance))


def recalibrate(
    pipeline: Pipeline, samples: FieldSamples, targets: CalibrationTargets
) -> tuple[Pipeline, CalibrationReport]:
    """Return `pipeline` with a calibration that fits `samples` and meets `targets`.

    Raises:
        InputError: No sample is of a listed class, or the precision is unreachable.
    """
    if (samples.labels < 0).all():
        raise InputError("No sample is of a class that the model lists. Check the labels.")
    before = measure_calibration(pipeline, samples)
    calibration = pipeline.manifest.calibration
    pipeline = pipeline.replace_calibration(
        gamma=_refit_gamma(pipeline, samples),
        novelty_gamma=(
            calibration.gamma if calibration.novelty_gamma is UNSET else calibration.novelty_gamma
        ),
    )
    if targets.false_alarm_rate and (samples.labels >= 0).sum() < 1 / targets.false_alarm_rate:
        log.warning(
            "It takes %d samples of listed classes to confirm a false-alarm rate of %g.",
            math.ceil(1 / targets.false_alarm_rate),
            targets.false_alarm_rate,
        )
    if targets.false_alarm_rate is not None:
        pipeline = pipeline.replace_calibration(reject_rate=float(targets.false_alarm_rate))
    pipeline = pipeline.replace_calibration(
        modes={mode: _refit_mode(pipeline, mode, samples, targets) for mode in MODES}
    )
    if targets.precision is not None:
        pipeline = pipeline.replace_calibration(min_confidence=UNSET)
        decisions = _decide(pipeline, samples)
        is_accepted = ~decisions.unknown
        is_correct = decisions.nearest == samples.labels
        threshold = find_confidence_threshold(
            decisions.confidence[is_accepted], is_correct[is_accepted], targets.precision
        )
        pipeline = pipeline.replace_calibration(min_confidence=threshold or UNSET)
    if targets.false_alarm_rate is not None and pipeline.manifest.calibration.min_confidence:
        log.warning(
            "The false-alarm rate bounds the rejections for novelty. The minimum confidence "
            "rejects further samples."
        )
    return pipeline, create_report(before, pipeline, samples)


def create_report(
    before: dict[str, float | None], pipeline: Pipeline, samples: FieldSamples
) -> CalibrationReport:
    """Return the report of the refitted `pipeline`. `before` is from `measure_calibration`."""
    return CalibrationReport(
        before=before,
        after=measure_calibration(pipeline, samples),
        sample_count=len(samples.labels),
        unlisted_count=int((samples.labels < 0).sum()),
        skipped_count=samples.skipped_count,
        errors=samples.errors,
    )


def _decide(pipeline: Pipeline, samples: FieldSamples) -> Decisions:
    return pipeline.get_rule("gzsl").decide(samples.scores, samples.signals)


def _compute_margins(pipeline: Pipeline, samples: FieldSamples) -> Margins:
    """Return the margins of the listed classes' samples."""
    bank = pipeline.bank
    is_listed = samples.labels >= 0
    stacked = stack_scores(
        samples.scores[is_listed],
        samples.signals[is_listed],
        bank.seen,
        pipeline.manifest.calibration.gate,
        score_bias=bank.score_bias,
    )
    return Margins.from_scores(stacked, samples.labels[is_listed], bank.seen)


def _refit_gamma(pipeline: Pipeline, samples: FieldSamples) -> float:
    """Return the posterior mean of γ, which is the stored γ unless both sides have samples."""
    manifest = pipeline.manifest
    gamma = manifest.calibration.gamma
    evidence = _Evidence.compute(pipeline.get_rule("gzsl"), samples.labels)
    is_seen = pipeline.bank.seen[samples.labels[evidence.indices]]
    if not evidence.balance:
        log.warning(
            "There is no sample of %s class, so γ and confidence stay as they are.",
            "an unseen" if is_seen.all() else "a seen",
        )
    if is_seen.all() or not is_seen.any() or manifest.calibration.gate == "bayes":
        return gamma
    margins = _compute_margins(pipeline, samples)
    # The size of a balanced sample in which the mean of S and U has the same variance.
    sample_count = 4 / (1 / evidence.weights[is_seen].sum() + 1 / evidence.weights[~is_seen].sum())
    return margins.estimate_gamma(
        sample_count,
        manifest.provenance.get("settings", {}).get("unseen_share", 0.5),
        prior=(gamma, _GAMMA_PRIOR_SCALE * float(margins.margin.std()) + 1e-6),
    )


def _refit_mode(
    pipeline: Pipeline, mode: Mode, samples: FieldSamples, targets: CalibrationTargets
) -> ModeCalibration:
    """Return the confidence model and the novelty thresholds of `mode`."""
    stored = pipeline.manifest.calibration.modes[mode]
    seen = pipeline.bank.seen[samples.labels[samples.labels >= 0]]
    if (mode == "zsl" and seen.all()) or (mode == "seen" and not seen.any()):
        return stored
    rule = pipeline.get_rule(mode)
    evidence = _Evidence.compute(rule, samples.labels)
    decisions = rule.decide(samples.scores[evidence.indices], samples.signals[evidence.indices])
    features = rule.compute_features(decisions.stacked)
    # Among samples of one side, every prediction of the other is wrong, which is no evidence.
    confidence = refit_linear_model(
        stored.confidence,
        features.stack_terms(),
        decisions.nearest == samples.labels[evidence.indices],
        evidence.balance * evidence.weights,
    )
    refitted = replace(stored, confidence=confidence)
    rate = targets.false_alarm_rate
    if np.ptp(stored.thresholds) > 0:
        return _refit_thresholds(refitted, rule, decisions.novelty, evidence, rate)
    if not rate:
        return refitted
    # A model without training samples has no novelty model. A low best score then serves as one.
    center = float(np.median(features.best_score))
    scale = 2 * float(features.best_score.std()) or 1.0
    refitted = replace(refitted, novelty=[-1 / scale, 0, 0, 0, 0, center / scale])
    rule = pipeline.replace_calibration(modes=dict.fromkeys(MODES, refitted)).get_rule(mode)
    decisions = rule.decide(samples.scores[evidence.indices], samples.signals[evidence.indices])
    rates = sorted({*REJECT_RATES, rate})
    thresholds = [_compute_conformal_threshold(decisions.novelty, value) for value in rates]
    return replace(refitted, reject_rates=rates, thresholds=thresholds, short_list=UNSET)


def _compute_conformal_threshold(novelty: np.ndarray, rate: float) -> float:
    """Return the novelty that a new sample exceeds with a probability of at most `rate`.

    With fewer than 1 / `rate` samples there is no such bound, and the result is their maximum.
    """
    rank = min(math.ceil((len(novelty) + 1) * (1 - rate)), len(novelty))
    return float(np.partition(novelty, rank - 1)[rank - 1]) + THRESHOLD_MARGIN


def _refit_thresholds(
    stored: ModeCalibration,
    rule: DecisionRule,
    novelty: np.ndarray,
    evidence: _Evidence,
    false_alarm_rate: float | None,
) -> ModeCalibration:
    """Return the quantiles of a mixture of the stored novelty distribution and of `novelty`."""
    seen = rule.seen[rule.candidates]
    rates = np.unique([*stored.reject_rates, false_alarm_rate or 0])
    current = np.interp(rates, stored.reject_rates, stored.compute_thresholds(seen))
    # Evenly spaced quantiles represent the stored distribution, of which the upper half is known.
    grid_rates = (np.arange(_THRESHOLD_GRID_SIZE) + 0.5) / _THRESHOLD_GRID_SIZE
    values = np.append(np.interp(grid_rates, rates, current), novelty + THRESHOLD_MARGIN)
    prior_weights = np.full(_THRESHOLD_GRID_SIZE, _THRESHOLD_PRIOR_SAMPLES / _THRESHOLD_GRID_SIZE)
    # Samples of one side can show that a threshold is too low, but not that it is too high.
    thresholds = np.maximum(
        *(
            compute_weighted_quantiles(values, np.append(prior_weights, weights), 1 - rates)
            for weights in (evidence.weights, (evidence.balance + 1e-9) * evidence.weights)
        )
    )
    if false_alarm_rate:
        bound = _compute_conformal_threshold(novelty, false_alarm_rate)
        thresholds = np.where(rates <= false_alarm_rate, np.maximum(thresholds, bound), thresholds)
    short_list = stored.short_list
    if short_list:
        increase = np.interp(rates, stored.reject_rates, short_list.thresholds) - current
        short_list = ShortListCalibration(
            class_counts=(float(seen.sum()), float((~seen).sum())),
            thresholds=np.maximum.accumulate((thresholds + increase)[::-1])[::-1].tolist(),
        )
    return replace(
        stored, reject_rates=rates.tolist(), thresholds=thresholds.tolist(), short_list=short_list
    )


def measure_calibration(pipeline: Pipeline, samples: FieldSamples) -> dict[str, float | None]:
    """Return the parameters of `pipeline`, and its metrics under the keys of `evaluate`."""
    calibration = pipeline.manifest.calibration
    decisions = _decide(pipeline, samples)
    is_listed = samples.labels >= 0
    is_seen = pipeline.bank.seen[samples.labels[is_listed]]
    is_correct = decisions.nearest == samples.labels
    accuracies = _compute_margins(pipeline, samples).compute_accuracies(calibration.gamma)
    threshold = pipeline.get_rule("gzsl").novelty_threshold
    return {
        "gamma": calibration.gamma,
        "novelty_threshold": threshold if calibration.reject_rate else None,
        "min_confidence": calibration.min_confidence or None,
        "h": accuracies["h"] if is_seen.any() and not is_seen.all() else None,
        "accuracy": compute_percentage(is_correct[is_listed]),
        "calibration_error": compute_calibration_error(
            decisions.confidence[is_listed], is_correct[is_listed]
        ),
        "rejected_listed": compute_percentage(decisions.unknown[is_listed]),
        "rejected_unlisted": compute_percentage(decisions.unknown[~is_listed]),
        "precision": compute_percentage(is_correct[~decisions.unknown]),
        "coverage": compute_percentage(~decisions.unknown),
    }
