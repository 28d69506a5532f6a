"""Quantiles, intervals and quantile residuals for any family: exact where it has a `distribution`, else from draws."""

from numbers import Real
from typing import Any

import numpy as np
import scipy

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM

_DRAWS = 4000
_RANK_DRAWS = 199
_BISECTIONS = 24
"""They find a mixture's quantile to 1e-7 of the distance between those of its components."""


def interval_tails(level: float) -> Array:
    """The levels of the two quantiles that a central interval lies between.

    Example:
        >>> interval_tails(0.5).tolist()
        [0.25, 0.75]
    """
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, but got {level!r}.")
    return np.array([1 - level, 1 + level]) / 2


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
    lower, upper = label_quantiles(family, eta, interval_tails(level)).T
    return lower, upper


def label_quantiles(family: GLM, eta: Array, levels: Array) -> Array:
    """Each row's quantiles at the `levels`, which lie between 0 and 1: (n, levels).

    Example:
        >>> import numpy as np
        >>> from karush import glm
        >>> label_quantiles(glm.Poisson(), np.log([100.0]), np.array([0.5])).tolist()
        [[100.0]]
    """
    if family.outputs and not family.is_distributional:
        raise InputError("Classes have no order, and so no interval. predict gives their probabilities.")
    distribution = family.distribution(eta)
    if distribution is None:
        return _quantiles_of_draws(family, eta[:, None], levels)
    return np.column_stack([_quantile(distribution, level) for level in levels])


def mixture_quantiles(family: GLM, eta: Array, levels: Array) -> Array:
    """As `label_quantiles`, where each row's label comes from one of k equally likely components.

    Args:
        family: Any family whose labels have an order.
        eta: The components' linear predictors, (n, k) or (n, k, outputs).
        levels: Each between 0 and 1.

    Example:
        >>> import numpy as np
        >>> from karush import glm
        >>> mixture_quantiles(glm.Poisson(), np.log([[1.0, 100.0]]), [0.25, 0.75]).tolist()
        [[1.0, 100.0]]
    """
    components = eta.reshape(-1, *eta.shape[2:])
    distribution = family.distribution(components)
    if distribution is None:
        return _quantiles_of_draws(family, eta, levels)
    own_quantiles = label_quantiles(family, components, levels).reshape(*eta.shape[:2], len(levels))

    def cdf(y: Array) -> Array:
        return np.asarray(distribution.cdf(np.repeat(y, eta.shape[1])).reshape(eta.shape[:2]).mean(1))

    columns = []
    for level, bracket in zip(levels, np.moveaxis(own_quantiles, 2, 0), strict=True):
        is_whole = (bracket == np.round(bracket)).all(1)
        low = bracket.min(1)
        # The least value may hold enough probability by itself, as a zero can.
        high = np.where(cdf(low) >= level, low, bracket.max(1))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            is_enough = cdf(middle) >= level
            high = np.where(is_enough, middle, high)
            low = np.where(is_enough, low, middle)
        columns.append(np.where(is_whole, np.round(high), high))
    return np.column_stack(columns)


def randomised_ranks(family: GLM, eta: Array, y: Array) -> Array:
    """The probability of a label below each of `y`, with ties broken at random: (n,), uniform if the model is right.

    These are the randomised quantile residuals of Dunn and Smyth (1996), before the normal quantile is taken.
    """
    random = np.random.default_rng(0)
    distribution = family.distribution(eta)
    if distribution is not None:
        less = distribution.cdf(np.nextafter(y, -np.inf))
        return np.asarray(less + random.random(len(y)) * (distribution.cdf(y) - less))
    below = np.zeros(len(y))
    tied = np.zeros(len(y))
    for _ in range(_RANK_DRAWS):
        drawn = family.sample(eta, random)
        below += drawn < y
        tied += drawn == y
    return np.asarray((below + random.random(len(y)) * (tied + 1)) / (_RANK_DRAWS + 1))


def _quantiles_of_draws(family: GLM, eta: Array, levels: Array) -> Array:
    """Every row draws from a generator of its own, so that its result depends on no other row."""
    quantiles = np.empty((len(eta), len(levels)))
    chosen = np.arange(_DRAWS) % eta.shape[1]
    for row, components in enumerate(eta):
        labels = family.sample(components[chosen], np.random.default_rng(0))
        quantiles[row] = np.quantile(labels, levels, method="inverted_cdf")
    return quantiles


def _quantile(distribution: Any, level: float) -> Array:
    """SciPy's is NaN or far off for huge counts, which are normal to the last digits that matter."""
    exact: Array = distribution.ppf(level)
    mean = distribution.mean()
    deviation = np.sqrt(np.maximum(distribution.var(), 0))
    # By Chebyshev's inequality, no true quantile lies further from the mean.
    reach = deviation / np.sqrt(min(level, 1 - level))
    is_wrong = np.isnan(exact) | (np.abs(exact - mean) > reach + 1)
    return np.where(is_wrong, np.round(mean + scipy.special.ndtri(level) * deviation), exact)
