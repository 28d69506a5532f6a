"""Minimises a quadratic plus a weighted sum of absolute values, which is one step of a lasso fit.

This is feature-sign search (Lee, Battle, Raina and Ng, "Efficient sparse coding algorithms", 2007). With the signs of
the coefficients fixed, the minimum solves a linear system. So, unlike coordinate descent, it ends with exact values
however correlated the columns are.
"""

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import SolveError

_MAX_ROUNDS = 1000
_ENTRY_MARGIN = 1 + 1e-9
"""A slope must pass the penalty by this factor to free a coefficient, so that rounding error starts no cycle."""


def minimise_lasso(hessian: Array, score: Array, start: Array, penalties: Array) -> Array:
    """The b that minimises d'·hessian·d / 2 - score'·d + penalties'·|b|, where d = b - start.

    The Hessian must be positive definite.
    """
    coefficients = start
    for _ in range(_MAX_ROUNDS):
        coefficients = _minimise_on_support(hessian, score - hessian @ (coefficients - start), coefficients, penalties)
        slopes = score - hessian @ (coefficients - start)
        entering = np.flatnonzero((coefficients == 0) & (penalties > 0) & (np.abs(slopes) > _ENTRY_MARGIN * penalties))
        if not len(entering):
            return coefficients
        # One pass of coordinate descent gives the new coefficients their signs.
        for index in entering:
            excess = max(abs(slopes[index]) - penalties[index], 0.0)
            coefficients[index] = np.sign(slopes[index]) * excess / hessian[index, index]
            slopes -= hessian[index] * coefficients[index]
    raise SolveError("The lasso did not converge. Try an l1_ratio below 1.")


def _minimise_on_support(hessian: Array, slopes: Array, coefficients: Array, penalties: Array) -> Array:
    """Newton steps on the coefficients that are not 0. One that would change its sign stops at 0, and stays there."""
    while True:
        support = np.flatnonzero((coefficients != 0) | (penalties == 0))
        signed_slopes = slopes - penalties * np.sign(coefficients)
        step = np.zeros_like(coefficients)
        step[support] = np.linalg.solve(hessian[np.ix_(support, support)], signed_slopes[support])
        crosses_zero = (penalties > 0) & (coefficients * (coefficients + step) < 0)
        if not crosses_zero.any():
            return np.asarray(coefficients + step)
        # Stopping all of them at once is quickest, but only the way to the first crossing is sure to lead down.
        change = np.where(crosses_zero, -coefficients, step)
        if change @ hessian @ change / 2 >= signed_slopes @ change:
            crossing = np.flatnonzero(crosses_zero)
            shares = -coefficients[crossing] / step[crossing]
            change = shares.min() * step
            first = crossing[shares.argmin()]
            change[first] = -coefficients[first]
        coefficients = coefficients + change
        slopes = slopes - hessian @ change
