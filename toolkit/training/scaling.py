"""Estimates the units in which a problem's terms are written, from the lengths of their gradients.

At a solution, a multiplier is about the objective's gradient over the constraint's. The solvers' step sizes suit
multipliers near 1, so terms in very different units must be scaled. This is gradient-based scaling, as in Wächter and
Biegler, "On the implementation of an interior-point filter line-search algorithm" (2006), section 3.8.

One gradient can be tiny or huge by accident, near a minimum or far from it. So a problem is scaled only if some term's
gradient is out of the ordinary at every one of several points.
"""

from collections.abc import Callable, Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.problem import Problem
from karush.toolkit.training.snapshots import restore, take_snapshot

_ORDINARY_FACTOR = 30.0
"""A gradient whose length is within this factor of 1 is ordinary."""


def estimate_units(problem: Problem, terms: Sequence[Callable[[], Tensor]]) -> Array:
    """A unit for each of the `terms`, which are scalar functions of the variables. Those keep their values."""
    start = take_snapshot(problem)
    variables = start[: len(problem.variables)]
    buffers = start[len(problem.variables) :]
    norms_by_point = []
    try:
        for point in _points_around(variables):
            restore(problem, [*point, *buffers])
            norms_by_point.append([_gradient_norm(problem, term) for term in terms])
    finally:
        restore(problem, start)

    norms_by_term = [_usable(norms) for norms in np.transpose(norms_by_point)]
    if all(norms.min() <= _ORDINARY_FACTOR and norms.max() >= 1 / _ORDINARY_FACTOR for norms in norms_by_term):
        return np.ones(len(terms))
    return np.array([np.median(norms) for norms in norms_by_term])


def _points_around(variables: Sequence[Array]) -> list[list[Array]]:
    """The start, a point on either side of it, and the start shrunk to a size of at most 1."""
    random = np.random.default_rng(0)
    above = []
    below = []
    shrunk = []
    for array in variables:
        root_mean_square = np.linalg.norm(array) / np.sqrt(max(array.size, 1))
        # With half the entries' size, most keep their sign.
        move = random.normal(size=array.shape) * (root_mean_square or 1.0) / 2
        above.append(array + move)
        below.append(array - move)
        shrunk.append(array / max(root_mean_square, 1.0))
    return [list(variables), above, below, shrunk]


def _gradient_norm(problem: Problem, term: Callable[[], Tensor]) -> float:
    try:
        with problem.backend.seeded(0):
            _, gradients = problem.backend.gradients(term, problem.variables)
    except Exception:
        # The point may lie outside the term's domain. A term that fails everywhere raises in the first step.
        return np.nan
    return float(np.linalg.norm([np.linalg.norm(ops.to_numpy(each).astype(float)) for each in gradients]))


def _usable(norms: Array) -> Array:
    """The norms that say something about a term's size. A term that has none counts as ordinary."""
    usable: Array = norms[np.isfinite(norms) & (norms > 0)]
    return usable if len(usable) else np.ones(1)
