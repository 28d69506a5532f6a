"""Restarted GMRES for a batch of linear systems: Saad and Schultz (1986).

Each product with the matrices is a call into the framework, which costs about the same for one sample as for all. So
all samples take their steps together, which SciPy's solvers cannot do, each in a Krylov space of its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.nodes import vecmat

_FIRST_RESTART = 30
"""The Krylov basis holds this many copies of the unknowns. It doubles after a cycle that made little progress..."""
_MAX_BASIS_ENTRIES = 2**25
"""...up to 268 MB."""
_GOOD_PROGRESS = 0.1
_BREAKDOWN = 1e-14
"""A product that keeps less of its length after orthogonalising adds nothing to the Krylov space."""
_MAX_ROUNDING = 1e-6
"""A product's rounding grows with x, so an ill-conditioned system has a floor under its residual. Up to this height the
floor counts as convergence. A higher one is the mark of a system with no solution."""


class KrylovSolution(NamedTuple):
    """For each row: x, the length of its residual relative to that of the right side, and whether it converged."""

    value: Array
    errors: Array
    converged: Array
    products: int
    """How many the whole batch took."""


def solve_by_gmres(
    product: Callable[[Array], Array], right: Array, tolerance: float, max_products: int
) -> KrylovSolution:
    """The x with `product(x) = right` for each row, to the `tolerance` or as near as rounding allows."""
    # Rows of unit size keep the squares in range.
    sizes = np.abs(right).max(axis=1, keepdims=True)
    right = _divide(right, sizes)
    lengths = np.linalg.norm(right, axis=1)
    x = np.zeros_like(right)
    residual = right
    errors = np.where(lengths > 0, 1.0, 0.0)
    restart = _FIRST_RESTART
    products = 0
    converged = errors <= tolerance
    running = ~converged
    while products < max_products and running.any():
        steps = min(restart, right.shape[1], max_products - products)
        # Aiming lower allows for the difference between the estimated residual and the true one.
        goals = tolerance / 2 * lengths
        correction, estimates, used = _cycle(product, np.where(running[:, None], residual, 0), goals, steps)
        x += correction
        products += used
        residual = right - product(x)
        previous_errors = errors
        errors = _divide(np.linalg.norm(residual, axis=1), lengths)
        # In exact arithmetic the estimate is the residual, so what remains of one that no longer falls is rounding.
        has_stalled = (estimates <= goals) & (errors > _GOOD_PROGRESS * previous_errors)
        converged |= (errors <= tolerance) | (has_stalled & (errors <= _MAX_ROUNDING))
        running = ~converged & np.isfinite(errors)
        is_slow = running & (errors > _GOOD_PROGRESS * previous_errors)
        if is_slow.any() and 2 * restart * right.size <= _MAX_BASIS_ENTRIES:
            restart *= 2
    return KrylovSolution(x * sizes, errors, converged, products)


def _cycle(product: Callable[[Array], Array], residual: Array, goals: Array, steps: int) -> tuple[Array, Array, int]:
    """The best correction in a Krylov space, the estimated length of its residual, and the number of products."""
    samples, size = residual.shape
    basis = np.zeros((samples, steps + 1, size))
    # Givens rotations turn the Hessenberg matrix into `triangle`, and the residual's coordinates into `target`.
    triangle = np.zeros((samples, steps, steps))
    rotations = np.zeros((steps, 2, samples))
    target = np.zeros((samples, steps + 1))
    target[:, 0] = np.linalg.norm(residual, axis=1)
    basis[:, 0] = _divide(residual, target[:, :1])
    for k in range(steps):
        vector = np.nan_to_num(product(np.ascontiguousarray(basis[:, k])), posinf=0, neginf=0)
        noise = _BREAKDOWN * np.linalg.norm(vector, axis=1)
        column = np.zeros((samples, k + 1))
        for _ in range(2):  # Gram-Schmidt needs a second pass to be orthogonal to rounding.
            coordinates = vecmat(vector, basis[:, : k + 1].mT)
            vector -= vecmat(coordinates, basis[:, : k + 1])
            column += coordinates
        below = np.linalg.norm(vector, axis=1)
        below[below <= noise] = 0

        for i, (cos, sin) in enumerate(rotations[:k]):
            upper = cos * column[:, i] + sin * column[:, i + 1]
            column[:, i + 1] = cos * column[:, i + 1] - sin * column[:, i]
            column[:, i] = upper
        radius = np.hypot(column[:, k], below)
        radius[radius <= noise] = 0
        cos, sin = rotations[k] = _divide(np.stack([column[:, k], below]), radius)
        # A sample that has finished gets an equation 1 * y = 0.
        column[:, k] = np.where(radius > 0, radius, 1)
        triangle[:, : k + 1, k] = column
        target[:, k + 1] = -sin * target[:, k]
        target[:, k] *= cos

        running = np.abs(target[:, k + 1]) > goals
        if not running.any():
            break
        basis[running, k + 1] = _divide(vector, below[:, None])[running]
    used = k + 1
    coefficients = np.linalg.solve(triangle[:, :used, :used], target[:, :used, None])[..., 0]
    return vecmat(coefficients, basis[:, :used]), np.abs(target[:, used]), used


def _divide(values: Array, divisors: Array) -> Array:
    """Zero where the divisor is."""
    quotients: Array = np.divide(values, divisors, out=np.zeros_like(values), where=divisors != 0)
    return quotients
