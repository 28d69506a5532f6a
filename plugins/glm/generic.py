"""What a fit needs of a family, worked out numerically for any `GLM` that is not a `Family`."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import scipy

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.glm.family import Family

_DRAWS = 4000
_RANK_DRAWS = 99
_FIRST_LOOK = 2000
_NUDGE = 1e-5


def start(family: GLM, y: Array) -> Array:
    """A rough linear predictor for each row, from its label alone."""
    with np.errstate(all="ignore"):
        if isinstance(family, Family):
            eta = family.start(y)
        elif family.outputs:
            eta = np.zeros((len(y), family.outputs))
        else:
            eta = _solve_monotone(family.mean, (y + y.mean()) / 2)
    reached = np.isfinite(eta)
    if not reached.any():
        raise InputError(f"The link cannot give a mean near the labels, whose own mean is {y.mean():g}.")
    return eta if reached.all() else np.where(reached, eta, eta[reached].min())


def deviance(family: GLM, eta: Array, y: Array) -> Array:
    """Each row's deviance. For a family that states none, -2 log-likelihood."""
    rows: Array = family.unit_deviance(eta, y) if isinstance(family, Family) else -2 * family.log_likelihood(eta, y)
    return rows


def score(family: GLM, eta: Array, y: Array, unit: float) -> Array:
    """The slope of the log-likelihood in `eta`. `unit` is a typical change in `eta`."""
    if isinstance(family, Family):
        return family.score(eta, y)
    return _slope(lambda at: family.log_likelihood(at, y), eta, unit)


def working(family: GLM, eta: Array, y: Array, unit: float) -> tuple[Array, Array]:
    """`score` and the information."""
    if isinstance(family, Family):
        return family.working(eta, y)
    return score(family, eta, y, unit), -_slope(lambda at: score(family, at, y, unit), eta, unit)


def fit_parameters(family: GLM, eta: Array, y: Array, weights: Array, near: bool = False) -> dict[str, Array]:
    """The family's own parameters, such as a dispersion, at their most likely values for these predictions.

    `near` says that they are close to those already.
    """
    trial = family.on_host()
    if not (parameters := trial.parameters()):
        return {}
    ends = np.cumsum([parameter.size for parameter in parameters])

    def assign(values: Array) -> None:
        for parameter, part in zip(parameters, np.split(values, ends), strict=False):
            parameter[...] = part.reshape(parameter.shape)

    def loss(values: Array, rows: slice) -> float:
        assign(values)
        mean = -np.average(trial.log_likelihood(eta[rows], y[rows]), weights=weights[rows])
        return float(mean) if np.isfinite(mean) else 1e300

    values = np.concatenate([parameter.ravel() for parameter in parameters])
    few, every = slice(None, None, len(y) // _FIRST_LOOK + 1), slice(None)
    with np.errstate(all="ignore"):
        if (best := _newton(lambda each: loss(each, every), values) if near else None) is None:
            # Powell's line searches cross orders of magnitude, and the others then find the last digits.
            rough = scipy.optimize.minimize(loss, values, few, "Powell").x
            values = min(values, rough, key=lambda each: loss(each, every))
            best = _newton(lambda each: loss(each, every), values)
        if best is None:
            best = scipy.optimize.minimize(loss, values, every, "BFGS", "3-point", options={"gtol": 1e-7}).x
    assign(best)
    return trial.state()


def interval(family: GLM, eta: Array, level: float) -> tuple[Array, Array]:
    """The central interval that holds a new label with a chance of at least `level`, given the fitted model."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, but got {level!r}.")
    if family.outputs:
        raise InputError("Classes have no order, and so no interval. predict gives their probabilities.")
    tails = np.array([1 - level, 1 + level]) / 2
    exact = family.distribution(eta) if isinstance(family, Family) else None
    if exact is not None:
        return _quantile(exact, tails[0]), _quantile(exact, tails[1])
    draws = (family.sample(np.full(_DRAWS, each), np.random.default_rng(0)) for each in eta)
    low, high = np.array([np.quantile(each, tails, method="inverted_cdf") for each in draws]).reshape(-1, 2).T
    return low, high


def ranks(family: GLM, eta: Array, y: Array) -> Array:
    """Each label's place among draws for its row, ties broken at random: uniform if the model is right."""
    random = np.random.default_rng(0)
    below, tied = np.zeros((2, len(y)))
    for _ in range(_RANK_DRAWS):
        drawn = family.sample(eta, random)
        below, tied = below + (drawn < y), tied + (drawn == y)
    places: Array = (below + random.random(len(y)) * (tied + 1)) / (_RANK_DRAWS + 1)
    return places


def _slope(function: Callable[[Array], Array], eta: Array, unit: float) -> Array:
    shifts = 1e-4 * unit * np.eye(eta.shape[1] if eta.ndim == 2 else 1)
    slopes: Array = np.stack([function(eta + shift) - function(eta - shift) for shift in shifts], -1) / (2e-4 * unit)
    return slopes if eta.ndim == 2 else slopes[..., 0]


def _newton(loss: Callable[[Array], float], values: Array) -> Array | None:
    """The minimum over a single parameter, if it is so near that short steps find it."""
    for _ in range(8 if len(values) == 1 else 0):
        below, at, above = (loss(values + shift) for shift in (-_NUDGE, 0.0, _NUDGE))
        bend = below - 2 * at + above
        if not bend > 1e-13 * abs(at) or abs(step := (below - above) / 2 / bend * _NUDGE) > 0.1:
            break
        values = values + step
        if abs(step) < _NUDGE:
            return values
    return None


def _quantile(distribution: Any, level: float) -> Array:
    """SciPy gives NaN for counts beyond about 1e11, which are normal to the last digits that matter."""
    found: Array = distribution.ppf(level)
    if not np.isnan(found).any():
        return found
    return np.where(
        np.isnan(found), np.round(distribution.mean() + scipy.special.ndtri(level) * distribution.std()), found
    )


def _solve_monotone(function: Callable[[Array], Array], target: Array) -> Array:
    """Bisection on asinh(eta), which covers every scale."""
    rising = np.diff(function(np.array([0.5, 1.0])))[0] > 0
    middle, reach = np.zeros_like(target), 32.0
    for _ in range(56):
        reach /= 2
        middle += np.where((function(np.sinh(middle)) < target) == rising, reach, -reach)
    return np.where(np.abs(middle) < 31, np.sinh(middle), np.nan)
