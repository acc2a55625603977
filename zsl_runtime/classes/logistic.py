"""Logistic regression with a Gaussian prior, for training's calibration and for recalibration."""

import numpy as np

_CLIP_QUANTILES = (0.002, 0.998)  # scores have long tails
_MAX_ITERATIONS = 50
_TOLERANCE = 1e-6  # of a Newton step
_MAX_LOGIT_STEP = 4.0  # an undamped step can diverge from a start that is far from the optimum
# The standard deviations of the prior of a refit, in logits for each standardised term.
_SCALE_DEVIATION = 0.35
_SLOPE_DEVIATION = 0.1
_INTERCEPT_DEVIATION = 0.3


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logits`, without overflow."""
    return 0.5 + 0.5 * np.tanh(logits / 2)


def standardize_terms(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Standardise the columns of `terms`, with outliers clipped, and append a column of ones.

    Returns:
        The design matrix, and the matrix that maps its coefficients to the slopes of `terms`,
        followed by the intercept.
    """
    terms = terms.clip(*np.quantile(terms, _CLIP_QUANTILES, axis=0))
    mean = terms.mean(0)
    deviation = terms.std(0) + 1e-6 * np.abs(terms).max(0) + 1e-12
    scale = (np.ptp(terms, axis=0) > 0) / deviation  # a constant term gets no slope
    transform = np.diag(np.append(scale, 1))
    transform[-1, :-1] = -mean * scale
    return np.column_stack([(terms - mean) * scale, np.ones(len(terms))]), transform


def fit_logistic_regression(
    terms: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    prior_precision: np.ndarray,
    *,
    offsets: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Return the MAP coefficients w of P(target) = sigmoid(offsets + terms @ w).

    Args:
        terms: (samples, terms). An intercept needs a column of ones.
        targets: Each sample's outcome, or its probability.
        weights: Each sample's weight in the likelihood.
        prior_precision: The inverse variance of each coefficient's zero-mean prior.
        offsets: Each sample's logit at w = 0.
    """
    penalty = np.diag(prior_precision)
    coefficients = np.zeros(terms.shape[1])
    for iteration in range(_MAX_ITERATIONS):
        probabilities = compute_sigmoid(offsets + terms @ coefficients)
        gradient = terms.T @ (weights * (targets - probabilities)) - penalty @ coefficients
        hessian = (terms.T * (weights * probabilities * (1 - probabilities))) @ terms + penalty
        step = np.linalg.solve(hessian, gradient)
        logit_step = np.abs(terms @ step).max(initial=0)
        # The shrinking bound ends any oscillation between two saturated solutions.
        max_step = _MAX_LOGIT_STEP / (1 + iteration / 4)
        coefficients += step * max_step / max(logit_step, max_step)
        if logit_step < _TOLERANCE:
            break
    return coefficients


def refit_linear_model(
    stored: list[float], terms: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> list[float]:
    """Return slopes and an intercept that fit the samples, with the `stored` ones as the prior.

    The stored model's logit is a term too, so that its overall scale can change as one parameter.
    """
    if not weights.any():
        return stored
    logits = terms @ stored[:-1] + stored[-1]
    design, transform = standardize_terms(np.column_stack([logits, terms]))
    prior_deviations = [
        _SCALE_DEVIATION,
        *[_SLOPE_DEVIATION] * terms.shape[1],
        _INTERCEPT_DEVIATION,
    ]
    scale_change, *changes = transform @ fit_logistic_regression(
        design, targets, weights, np.array(prior_deviations) ** -2, offsets=logits
    )
    return ((1 + scale_change) * np.array(stored) + changes).tolist()
