"""Maximum likelihood for a family's own parameters, such as a dispersion, at fixed linear predictors."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy

from karush.core.arrays import Array
from karush.core.glm import GLM

_SUBSAMPLE_ROWS = 2000
_INFINITE_LOSS = 1e300
"""Stands for a loss that is not finite, which SciPy's line searches cannot compare."""
_GRADIENT_TOLERANCE = 1e-7
_DIFFERENCE_STEP = 1e-5
_MAX_NEWTON_STEPS = 8
_MAX_NEWTON_STEP_SIZE = 0.1
_MIN_RELATIVE_CURVATURE = 1e-13
"""A second difference below this share of the loss is rounding error."""


def fit_family_parameters(family: GLM, eta: Array, y: Array, weights: Array, near: bool = False) -> dict[str, Array]:
    """The most likely values of a family's parameters. The family itself is not changed.

    Args:
        family: Any family.
        eta: The linear predictors, (n,) or (n, outputs).
        y: The labels.
        weights: The rows' weights, (n,).
        near: Whether the family's present values are known to be close.

    Returns:
        A state for `load_state` or `on_host`. It is empty if the family has no parameters.
    """
    trial = family.on_host()
    parameters = trial.parameters()
    if not parameters:
        return {}
    ends = np.cumsum([parameter.size for parameter in parameters])

    def assign(values: Array) -> None:
        for parameter, part in zip(parameters, np.split(values, ends[:-1]), strict=True):
            parameter[...] = part.reshape(parameter.shape)

    def loss(values: Array, rows: slice) -> float:
        assign(values)
        mean = -np.average(trial.log_likelihood(eta[rows], y[rows]), weights=weights[rows])
        return float(mean) if np.isfinite(mean) else _INFINITE_LOSS

    full_loss = partial(loss, rows=slice(None))
    subsample_loss = partial(loss, rows=slice(None, None, len(y) // _SUBSAMPLE_ROWS + 1))
    values = np.concatenate([parameter.ravel() for parameter in parameters])
    with np.errstate(all="ignore"):
        best = _newton_minimum(full_loss, values) if near else None
        if best is None:
            # Powell's line searches cross orders of magnitude, and the other methods then find the last digits.
            rough = scipy.optimize.minimize(subsample_loss, values, method="Powell").x
            values = min(values, rough, key=full_loss)
            best = _newton_minimum(full_loss, values)
        if best is None:
            options = {"gtol": _GRADIENT_TOLERANCE}
            best = scipy.optimize.minimize(full_loss, values, method="BFGS", jac="3-point", options=options).x
    assign(best)
    return trial.state()


def _newton_minimum(loss: Callable[[Array], float], values: Array) -> Array | None:
    """The minimum over a single parameter, if it is so near that short Newton steps find it."""
    if len(values) != 1:
        return None
    for _ in range(_MAX_NEWTON_STEPS):
        below, at, above = (loss(values + shift) for shift in (-_DIFFERENCE_STEP, 0.0, _DIFFERENCE_STEP))
        second_difference = below - 2 * at + above
        if not second_difference > _MIN_RELATIVE_CURVATURE * abs(at):
            return None
        step = (below - above) / 2 / second_difference * _DIFFERENCE_STEP
        if abs(step) > _MAX_NEWTON_STEP_SIZE:
            return None
        values = values + step
        if abs(step) < _DIFFERENCE_STEP:
            return values
    return None
