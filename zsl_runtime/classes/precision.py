"""Selection of the confidence threshold that gives a precision, from few labelled samples."""

import math

import numpy as np

from zsl_runtime.classes.logistic import compute_sigmoid, fit_logistic_regression
from zsl_runtime.errors import InputError

# The standard errors by which each estimate of the precision must exceed the target.
_WILSON_Z = 0.7
_MODEL_Z = 1.64
_SUFFICIENT_WILSON_Z = 2.58  # counts that pass with this margin need no model
_PRIOR_PRECISION = np.array([1.0, 0.1])  # of the slope's difference from 1, and of the intercept
_MAX_ODDS = 1e6
_ROUNDING_MARGIN = 1e-6  # relative; confidence is float32


def _compute_wilson_bounds(is_correct: np.ndarray, z: float) -> np.ndarray:
    """Return the Wilson lower bound on the precision of each prefix of the samples."""
    counts = np.arange(1, len(is_correct) + 1)
    observed = is_correct.cumsum() / counts
    z_squared = z**2 / counts
    spread = np.sqrt(z_squared * observed * (1 - observed) + z_squared**2 / 4)
    return (observed + z_squared / 2 - spread) / (1 + z_squared)


def _compute_model_bounds(confidence: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return the delta-method lower bound on each prefix's precision, under Platt scaling."""
    logits = np.log((confidence + 1 / _MAX_ODDS) / (1 - confidence + 1 / _MAX_ODDS))
    terms = np.column_stack([logits, np.ones_like(logits)])
    coefficients = fit_logistic_regression(
        terms, is_correct, np.ones_like(logits), _PRIOR_PRECISION, offsets=logits
    )
    probabilities = compute_sigmoid(logits + terms @ coefficients)
    gradients = terms * (probabilities * (1 - probabilities))[:, None]
    covariance = np.linalg.inv(gradients.T @ terms + np.diag(_PRIOR_PRECISION))
    gradient_sums = gradients.cumsum(axis=0)
    errors = np.sqrt((gradient_sums @ covariance * gradient_sums).sum(axis=1))
    return (probabilities.cumsum() - _MODEL_Z * errors) / np.arange(1, len(logits) + 1)


def find_confidence_threshold(
    confidence: np.ndarray, is_correct: np.ndarray, precision: float
) -> float:
    """Return the lowest threshold at which two lower bounds on the precision reach `precision`.

    The bound from counts assumes nothing, but a lucky run of correct answers misleads it. The bound
    from a logistic curve pools all samples, but cannot see errors that the curve does not fit.

    Raises:
        InputError: There is no such threshold.
    """
    order = np.argsort(-confidence, kind="stable")
    confidence = confidence[order].astype(float)
    is_correct = is_correct[order]
    lower_bounds = np.minimum(
        _compute_wilson_bounds(is_correct, _WILSON_Z), _compute_model_bounds(confidence, is_correct)
    )
    lower_bounds = np.maximum(
        lower_bounds, _compute_wilson_bounds(is_correct, _SUFFICIENT_WILSON_Z)
    )
    lower_bounds[:-1][confidence[:-1] == confidence[1:]] = 0  # no threshold separates a tie
    (passing,) = np.nonzero(lower_bounds >= precision)
    if not len(passing):
        raise InputError(
            f"A precision of {precision} is unreachable: these {len(order)} samples support at "
            f"most {math.floor(1000 * lower_bounds.max(initial=0)) / 1000}. Lower --precision, "
            "or give more samples."
        )
    # The samples show nothing about a lower confidence than theirs, even if all of them pass.
    return float(confidence[passing[-1]]) * (1 - _ROUNDING_MARGIN)
