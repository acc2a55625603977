"""Correction of domain shift with a pool of unlabelled field data."""

from collections.abc import Callable, Iterator

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from zsl_runtime.backends.head import EmbeddedBatch
from zsl_runtime.bundle.class_bank import ClassBank
from zsl_runtime.bundle.manifest import Mode
from zsl_runtime.classes.editing import blend_examples
from zsl_runtime.classes.logistic import refit_linear_model
from zsl_runtime.decision import Decisions
from zsl_runtime.inference.pipeline import MAX_SCORES_PER_BATCH, Pipeline, ScoredBatch

_ITERATION_COUNT = 6
_MAX_FALSE_POSITIVE_INFLATION = 16
_MIN_SUPPORT = 3.0  # samples, weighted by confidence
_ADAPTED_MODES: tuple[Mode, ...] = ("gzsl", "zsl")
_MAX_REFIT_SAMPLES = 20_000
_HALF_WEIGHT_CLASS_SIZE = 12
_MIN_INITIAL_WEIGHT = 0.3
_SOFT_LABEL_WEIGHT = 10.0  # in labelled samples: a probability is less noisy than an outcome


def _score_pool(pipeline: Pipeline, pool: EmbeddedBatch) -> Iterator[ScoredBatch]:
    """Yield the raw scores of `pool` in batches of bounded memory."""
    batch_size = max(1, MAX_SCORES_PER_BATCH // len(pipeline.bank.class_indices))
    for start in range(0, len(pool.embeddings), batch_size):
        rows = slice(start, start + batch_size)
        embedded = EmbeddedBatch(pool.embeddings[rows], pool.signals[rows], {})
        yield ScoredBatch(embedded, pipeline.head.score(embedded.embeddings, pipeline.bank))


def decide_pool(pipeline: Pipeline, pool: EmbeddedBatch) -> tuple[Decisions, np.ndarray]:
    """Return the decisions for `pool`, without their scores, and each best unseen class."""
    decisions, best_unseen = [], []
    for scored in _score_pool(pipeline, pool):
        decisions.append(pipeline.decide(scored)._replace(stacked=np.empty(0)))
        best_unseen.append(pipeline.compare_seen_unseen(scored)[1][:, 1])
    columns = map(np.concatenate, zip(*decisions, strict=True))
    return Decisions(*columns), np.concatenate(best_unseen)


def _estimate_false_positives(
    pipeline: Pipeline, decisions: Decisions, best_unseen: np.ndarray
) -> np.ndarray:
    """Return, for each class, a pessimistic count of the seen classes' samples that it wins."""
    rate = pipeline.manifest.calibration.seen_to_unseen_rate
    is_seen = pipeline.bank.seen[decisions.nearest]
    counts = np.bincount(
        best_unseen[is_seen & ~decisions.unknown], minlength=len(pipeline.bank.classes)
    )
    expected = counts * rate / max(1 - rate, 0.1)
    # Errors concentrate on a few similar classes, so the estimate grows with the fraction of the
    # pool's unseen predictions that errors could explain.
    unseen_count = int(np.count_nonzero(~is_seen & ~decisions.unknown))
    explained_fraction = min(1, expected.sum() / max(unseen_count, 1))
    return expected * (1 + _MAX_FALSE_POSITIVE_INFLATION * explained_fraction**2)


def adapt_classes(pipeline: Pipeline, pool: EmbeddedBatch) -> ClassBank:
    """Self-train: treat the samples that each unseen class wins as examples of it.

    Unknown samples are ignored. Some samples of seen classes are always mistaken for a similar
    unseen class, and would move it even if it were absent from `pool`. Their expected count is
    subtracted from each class's support, and a class with little support left does not move.
    """
    initial_bank = bank = pipeline.bank
    class_count = len(bank.classes)
    decisions, best_unseen = decide_pool(pipeline, pool)
    false_positives = _estimate_false_positives(pipeline, decisions, best_unseen)
    is_known = ~decisions.unknown
    for _ in range(_ITERATION_COUNT):
        weights = decisions.confidence * is_known
        class_weights = np.bincount(decisions.nearest, weights, class_count)
        support = class_weights - false_positives
        indices = np.flatnonzero(~initial_bank.seen & (support >= _MIN_SUPPORT))
        if not len(indices):
            return initial_bank
        sums = np.zeros((class_count, pool.embeddings.shape[1]))
        np.add.at(sums, decisions.nearest, weights[:, None] * pool.embeddings)
        entries = [initial_bank.classes[index] for index in indices]
        example_counts = np.array([entry.info.example_count for entry in entries])
        for index, entry in zip(indices, entries, strict=True):
            if entry.example_mean is not None:
                sums[index] += entry.example_mean * entry.info.example_count
        means = sums[indices] / (class_weights[indices] + example_counts)[:, None]
        bank = initial_bank.upsert_classes(
            blend_examples(pipeline, entries, means, support[indices] + example_counts)
        )
        decisions, _ = decide_pool(pipeline.replace_bank(bank), pool)
    return bank


def adapt_pipeline(
    pipeline: Pipeline, pool: EmbeddedBatch, method: Callable[[Pipeline, EmbeddedBatch], ClassBank]
) -> Pipeline:
    """Return `pipeline` with the bank that `method` gives, and confidence models to match it."""
    # A sample below the minimum confidence is still of a listed class.
    initial = pipeline.replace_calibration(min_confidence=UNSET)
    adapted = pipeline.replace_bank(method(initial, pool)).replace_manifest(transductive=True)
    if adapted.bank is initial.bank:
        return adapted
    stride = len(pool.embeddings) // _MAX_REFIT_SAMPLES + 1
    subsample = EmbeddedBatch(pool.embeddings[::stride], pool.signals[::stride], {})
    initial_weight = _compute_initial_weight(adapted, subsample, stride)
    modes = dict(pipeline.manifest.calibration.modes)
    for mode in _ADAPTED_MODES:
        confidence = _refit_confidence(initial, adapted, subsample, mode, initial_weight)
        modes[mode] = replace(modes[mode], confidence=confidence)
    return adapted.replace_calibration(modes=modes)


def _compute_initial_weight(adapted: Pipeline, subsample: EmbeddedBatch, stride: int) -> float:
    """Return the weight of the initial probability in a soft label.

    A sample inflates its own score less, the more samples its class wins. Errors that a whole
    class shares remain at any size, so the weight has a lower bound.
    """
    nearest = decide_pool(adapted, subsample)[0].nearest
    class_sizes = stride * np.bincount(nearest)[nearest[~adapted.bank.seen[nearest]]]
    weights = _HALF_WEIGHT_CLASS_SIZE / (_HALF_WEIGHT_CLASS_SIZE + class_sizes)
    return max(float(weights.sum()) / max(len(weights), 1), _MIN_INITIAL_WEIGHT)


def _refit_confidence(
    initial: Pipeline, adapted: Pipeline, pool: EmbeddedBatch, mode: Mode, initial_weight: float
) -> list[float]:
    """Fit the confidence model of `mode` to soft labels of the adapted decisions.

    Self-training raises the scores of all samples that a class wins, the wrong ones too, so the
    adapted confidence is too high. The initial probability of the same class is too low, as it
    ignores what adaptation has learnt. The soft label is a weighted mean of the two.
    """
    initial_rule = initial.get_rule(mode)
    rule = adapted.get_rule(mode)
    terms = []
    targets = []
    weights = []
    for scored in _score_pool(adapted, pool):
        initial_scores = initial.head.score(scored.embedded.embeddings, initial.bank)
        initial_decisions = initial_rule.decide(initial_scores, scored.embedded.signals)
        decisions = adapted.decide(scored, mode)
        features = rule.compute_features(decisions.stacked)
        probabilities = initial_rule.compute_probabilities(initial_decisions)
        initial_probability = np.take_along_axis(probabilities, features.best_index[:, None], 1)
        terms.append(features.stack_terms())
        targets.append(
            initial_weight * initial_probability[:, 0] + (1 - initial_weight) * decisions.confidence
        )
        is_candidate = np.isin(adapted.decide(scored).nearest, rule.candidates)
        weights.append(_SOFT_LABEL_WEIGHT * (is_candidate & ~initial_decisions.unknown))
    return refit_linear_model(
        rule.calibration.modes[mode].confidence,
        np.concatenate(terms),
        np.concatenate(targets),
        np.concatenate(weights),
    )
