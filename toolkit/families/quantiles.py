"""Prediction intervals and quantile residuals for any family: exact where SciPy knows it, and else from draws."""

from numbers import Real
from typing import Any

import numpy as np
import scipy

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.toolkit.families.terms import likelihood_terms

_INTERVAL_DRAWS = 4000
_RANK_DRAWS = 99


def prediction_interval(family: GLM, eta: Array, level: float) -> tuple[Array, Array]:
    """The central interval that holds a new label with a probability of at least `level`, if the model is right.

    Returns:
        The lower and the upper ends, each (n,).

    Example:
        >>> import numpy as np
        >>> from karush import glm
        >>> np.ravel(prediction_interval(glm.Poisson(), np.log([100.0]), 0.95)).tolist()
        [81.0, 120.0]
    """
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, but got {level!r}.")
    if family.outputs:
        raise InputError("Classes have no order, and so no interval. predict gives their probabilities.")
    tails = np.array([1 - level, 1 + level]) / 2
    distribution = likelihood_terms(family).distribution(eta)
    if distribution is not None:
        return _quantile(distribution, tails[0]), _quantile(distribution, tails[1])
    draws = (family.sample(np.full(_INTERVAL_DRAWS, predictor), np.random.default_rng(0)) for predictor in eta)
    ends = np.array([np.quantile(labels, tails, method="inverted_cdf") for labels in draws]).reshape(-1, 2)
    return ends[:, 0], ends[:, 1]


def randomised_ranks(family: GLM, eta: Array, y: Array) -> Array:
    """Each label's rank among draws for its row, with ties broken at random: (n,), uniform if the model is right.

    These are the randomised quantile residuals of Dunn and Smyth (1996), before the normal quantile is taken.
    """
    random = np.random.default_rng(0)
    below = np.zeros(len(y))
    tied = np.zeros(len(y))
    for _ in range(_RANK_DRAWS):
        drawn = family.sample(eta, random)
        below += drawn < y
        tied += drawn == y
    return np.asarray((below + random.random(len(y)) * (tied + 1)) / (_RANK_DRAWS + 1))


def _quantile(distribution: Any, level: float) -> Array:
    """SciPy's is NaN or far off for huge counts, which are normal to the last digits that matter."""
    exact: Array = distribution.ppf(level)
    mean = distribution.mean()
    deviation = distribution.std()
    # By Chebyshev's inequality, no true quantile lies further from the mean.
    reach = deviation / np.sqrt(min(level, 1 - level))
    is_wrong = np.isnan(exact) | (np.abs(exact - mean) > reach + 1)
    return np.where(is_wrong, np.round(mean + scipy.special.ndtri(level) * deviation), exact)
