"""Platt scaling: one slope and an intercept for each class, which turn held-out scores into probabilities."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

from karush.core.arrays import Array

_MIN_SLOPE = 0.05
"""The least slope on standardised scores. Cross-fitting gives useless scores a negative one, which reverses them."""
_PENALTY = 0.02
"""The ridge penalty on the standardised slope and intercepts. It keeps them finite if the classes are separable."""
_MAX_START = 5.0
"""The search starts from the scores as they are, unless their spread or mean is larger than this."""
_GRADIENT_TOLERANCE = 1e-4


def to_probabilities(logits: Array) -> Array:
    """Each class's probability, (n, classes), from logits (n, 1) for two classes or else (n, classes)."""
    if logits.shape[1] > 1:
        return np.asarray(softmax(logits, 1))
    positive = expit(logits)
    return np.hstack([1 - positive, positive])


def log_losses(logits: Array, labels: Array) -> Array:
    """The negative log-probability of each row's label."""
    if logits.shape[1] > 1:
        return np.asarray(-log_softmax(logits, 1)[np.arange(len(labels)), labels])
    against_label = np.where(labels == 1, -logits[:, 0], logits[:, 0])
    # This is logaddexp(0, against_label), which takes eight times as long.
    return np.asarray(np.maximum(against_label, 0) + np.log1p(np.exp(-np.abs(against_label))))


def fit_calibration(scores: Array, labels: Array, weights: Array) -> tuple[float, Array]:
    """The slope and the intercepts (outputs,) of the likeliest logits `slope * scores + intercepts`."""
    outputs = scores.shape[1]
    weights = weights / weights.mean()
    if outputs > 1:
        scores = scores - scores.mean(1, keepdims=True)
    centres = scores.mean(0)
    spread = float((scores - centres).std()) or 1.0
    standardised = (scores - centres) / spread
    indicators = (labels[:, None] == np.arange(max(outputs, 2)))[:, -outputs:]

    def mean_loss(parameters: Array) -> tuple[float, Array]:
        logits = parameters[0] * standardised + parameters[1:]
        residuals = weights[:, None] * (to_probabilities(logits)[:, -outputs:] - indicators)
        loss = weights @ log_losses(logits, labels) + _PENALTY * parameters @ parameters / 2
        gradient = np.append(np.vdot(residuals, standardised), residuals.sum(0)) + _PENALTY * parameters
        return loss / len(labels), gradient / len(labels)

    start = np.clip(np.append(spread, centres), -_MAX_START, _MAX_START)
    bounds = [(_MIN_SLOPE, None)] + [(None, None)] * outputs
    options = {"gtol": _GRADIENT_TOLERANCE}
    found = minimize(mean_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    slope = float(found[0] / spread)
    return slope, found[1:] - slope * centres
