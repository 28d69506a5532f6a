"""The promises of a `GLM` family."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.integrate import tanhsinh

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.glm import GLM
from karush.testing.promises import (
    CHECKED_ROWS,
    fresh,
    on_every_backend,
    require,
    require_close,
    require_storable,
    require_tensors,
)

_DRAWS = 20_000
_MASS_TOLERANCE = 1e-4
_MOMENT_TOLERANCE = 1e-3
_SAMPLING_TOLERANCE = 0.02
"""Over five standard errors of a share of the draws."""
_MAX_MULTIPLE_OF_DRAWS = 1e3
"""Labels this far beyond every draw add nothing to a moment, and may overflow."""
_UNBOUNDED = 1e12
_BISECTIONS = 200


def check_glm(family: Any, /, predictors: Sequence[float] = (0.4, 1.3), **options: Any) -> None:
    """Check that the likelihood is a distribution, and that the mean, variance and samples belong to it.

    Args:
        family: A registered name, a class or an unused instance.
        predictors: The values of eta to try.
        **options: The constructor's arguments.

    Example:
        >>> check_glm("poisson")
    """
    on_every_backend(lambda backend: _check(fresh("glm", family, GLM, **options), predictors, backend))


def _check(family: GLM, predictors: Sequence[float], backend: Backend) -> None:
    require_storable(family)
    family.build(dtype="float64", seed=0)
    for predictor in predictors:
        eta = np.full((_DRAWS, family.outputs) if family.outputs else _DRAWS, predictor)
        y = np.asarray(family.sample(eta, np.random.default_rng(0)), float)
        require(y.shape == (_DRAWS,), "sample gives one label for each row", f"the shape is {y.shape}")
        require(family.valid(y).all(), "every sample is a valid label")
        require_close(family.sample(eta, np.random.default_rng(0)), y, 0, "sample draws from the generator given")
        _check_distribution(family, eta, y)
        require_tensors(backend, partial(_formulas, family, y[:CHECKED_ROWS]), [eta[:CHECKED_ROWS]])
    require(not family.valid(np.array([np.nan, np.inf])).any(), "a label that is not finite is not valid")


def _formulas(family: GLM, y: Array, eta: Tensor) -> list[Tensor]:
    return [family.log_likelihood(eta, ops.asarray(y, eta)), family.mean(eta), family.variance(eta)]


def _check_distribution(family: GLM, eta: Array, y: Array) -> None:
    cuts = np.unique(np.quantile(y, np.linspace(0, 1, 11), method="lower"))
    masses = _moment(family, eta[0], y, cuts, power=0)
    require_close(
        masses.sum(), 1.0, _MASS_TOLERANCE, "the likelihood is normalised, so that it sums or integrates to 1"
    )
    shares = (y[:, None] <= cuts).mean(axis=0)
    require_close(shares, np.cumsum(masses)[:-1], _SAMPLING_TOLERANCE, "the samples follow the likelihood")
    mean = family.mean(eta[:1])[0]
    variance = family.variance(eta[:1])[0]
    if family.outputs:
        return
    require_close(
        mean, _moment(family, eta[0], y, cuts, power=1).sum(), _MOMENT_TOLERANCE, "mean is the likelihood's mean"
    )
    if np.isfinite(variance):
        square = _moment(family, eta[0], y, cuts, power=2).sum()
        require_close(variance, square - mean**2, _MOMENT_TOLERANCE, "variance is the likelihood's variance")


def _moment(family: GLM, eta: Array, draws: Array, cuts: Array, power: int) -> Array:
    """The part of E[y ** power] from below the first cut, from between each two, and from above the last."""

    def term(points: Array) -> Array:
        flat = points.ravel()
        values = np.zeros(points.size)
        with np.errstate(all="ignore"):
            valid = family.valid(flat) & (np.abs(flat) < _MAX_MULTIPLE_OF_DRAWS * np.abs(draws).max())
            if valid.any():
                etas = np.repeat(eta[None], valid.sum(), axis=0)
                values[valid] = np.exp(family.log_likelihood(etas, flat[valid])) * flat[valid] ** power
        return values.reshape(points.shape)

    is_discrete = (draws == draws.round()).all()
    values, counts = np.unique(draws, return_counts=True)
    reach = 10 * np.ptp(draws) + 10
    atoms = np.arange(values[0] - reach, values[-1] + reach) if is_discrete else values[counts > 2]
    masses = np.bincount(np.searchsorted(cuts, atoms), term(atoms), len(cuts) + 1)
    if is_discrete:
        return masses
    ends = np.array([_end_of_support(family, cuts[0], -np.inf), *cuts, _end_of_support(family, cuts[-1], np.inf)])
    between_atoms = tanhsinh(
        lambda y: np.where(np.isin(y, atoms), 0, term(y)), ends[:-1], ends[1:], atol=1e-8, maxlevel=7
    )
    return np.asarray(masses + between_atoms.integral)


def _end_of_support(family: GLM, inside: float, direction: float) -> float:
    """Where the support ends, by bisection. A density may be steep or infinite there."""
    outside = np.copysign(_UNBOUNDED, direction)
    if family.valid(np.array([outside]))[0]:
        return direction
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        if family.valid(np.array([middle]))[0]:
            inside = middle
        else:
            outside = middle
    return inside
