"""Anderson acceleration of u <- g(u), for a batch: Walker and Ni, "Anderson acceleration for fixed-point iterations".

The next point is the combination of recent values of g whose residuals f = g(u) - u combine to the least length. It
needs no derivative, and its memory is a few copies of u.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.nodes import vecmat

_WINDOW = 10
"""How many recent steps are combined."""
_RIDGE = 1e-12
"""Keeps the least-squares problem regular when recent steps are nearly parallel."""
_MAX_GROWTH = 2.0
"""An accelerated step that lengthens the residual by more than this is dropped for a plain one."""


class BestIterates(NamedTuple):
    """For each sample, the point with the smallest residual, and that residual's largest entry."""

    value: Array
    residual: Array


def accelerate(
    step: Callable[[Array], Array], start: Array, tolerance: Callable[[Array], Array], max_iterations: int
) -> BestIterates:
    """Iterate until each sample's residual is at most `tolerance(u)`, or until a plain step is not finite."""
    u = start.copy()
    residual = step(u) - u
    best = BestIterates(u.copy(), np.nan_to_num(np.abs(residual).max(axis=1), nan=np.inf, posinf=np.inf))
    history = _History(*u.shape)
    running = np.isfinite(best.residual)
    takes_plain_step = np.ones(len(u), bool)
    for _ in range(max_iterations):
        running &= ~(best.residual <= tolerance(best.value))
        if not running.any():
            break
        residual[~running] = 0
        correction = np.where(takes_plain_step[:, None], 0, history.correction(residual))
        trial = u + residual - correction
        trial_residual = step(trial) - trial

        length = np.linalg.norm(trial_residual, axis=1)
        running &= np.isfinite(length) | ~takes_plain_step
        accepted = running & (takes_plain_step | (length <= _MAX_GROWTH * np.linalg.norm(residual, axis=1)))
        move = np.where(accepted[:, None], trial - u, 0)
        change = np.where(accepted[:, None], trial_residual - residual, 0)
        history.add(change, move + change)
        u[accepted] = trial[accepted]
        residual[accepted] = trial_residual[accepted]
        # Where the map pushes points apart, extrapolating would lead back to the fixed point that repels them.
        takes_plain_step = ~accepted | (np.vecdot(move, change) > 0)

        largest = np.abs(trial_residual).max(axis=1)
        improved = accepted & (largest < best.residual)
        best.value[improved] = trial[improved]
        best.residual[improved] = largest[improved]
    return best


class _History:
    """Recent changes of f and of g, scaled so that those of f have unit length, and their Gram matrix."""

    def __init__(self, samples: int, size: int) -> None:
        # More steps than unknowns would only add stale ones.
        window = min(_WINDOW, size)
        self._of_residual = np.zeros((samples, window, size))
        self._of_value = np.zeros((samples, window, size))
        self._gram = np.zeros((samples, window, window))
        self._oldest = 0

    def add(self, of_residual: Array, of_value: Array) -> None:
        lengths = np.linalg.norm(of_residual, axis=1, keepdims=True)
        factors = np.where(lengths > 0, 1 / lengths, 0)
        slot = self._oldest
        self._of_residual[:, slot] = factors * of_residual
        self._of_value[:, slot] = factors * of_value
        products = vecmat(self._of_residual[:, slot], self._of_residual.mT)
        self._gram[:, slot] = products
        self._gram[:, :, slot] = products
        self._oldest = (slot + 1) % self._gram.shape[1]

    def correction(self, residual: Array) -> Array:
        """What to take from the plain step."""
        regular = self._gram + _RIDGE * np.eye(self._gram.shape[1])
        coefficients = np.linalg.solve(regular, self._of_residual @ residual[..., None])[..., 0]
        correction: Array = vecmat(coefficients, self._of_value)
        return correction
