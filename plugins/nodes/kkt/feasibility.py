"""Whether constraints hold, judged so that a large u cannot hide that they do not.

The KKT residual divides a constraint by the size of its terms. At |u| = 1e9 that would pass a conflict of 1.
"""

import numpy as np
from scipy import optimize

from karush.core.arrays import Array
from karush.core.node_solver import NodeProblem
from karush.plugins.nodes.kkt.residual import GOAL, TOLERANCE
from karush.toolkit.nodes.implicit import times

FAR = TOLERANCE / GOAL
"""Beyond this size of u, what passes for rounding in a constraint exceeds the tolerance."""
_ROUNDING = 1e-14


def allowances(jacobians: Array, u: Array, rounding: float = _ROUNDING) -> Array:
    """By how much each sample may break each constraint. Beyond |u| = 1, only the part for rounding grows with u."""
    reach = np.abs(u).max(axis=1, keepdims=True)
    sizes = TOLERANCE * np.clip(reach, 1e-5, 1) + rounding * (np.abs(u) + 0.1 * reach)
    allowed: Array = times(sizes, np.abs(jacobians).mT) + 1e-300
    return allowed


def linear_rows_conflict(
    problem: NodeProblem, jacobian: Array, among: Array | bool = True, rounding: float = _ROUNDING
) -> bool:
    """For one sample. A constraint counts as linear if its row of a `jacobian` from afar is that at the start."""
    start = problem.expand(problem.start, problem.no_multipliers())
    (rows,) = (among & (start.jacobian[0] == jacobian).all(axis=1)).nonzero()
    constants = start.constraints[0, rows] - jacobian[rows] @ problem.start[0]
    # A far start leaves its own rounding in the constants.
    noise = rounding * np.abs(jacobian[rows]) @ np.abs(problem.start[0])
    return conflict(jacobian[rows], constants, rows < problem.equalities, noise, rounding)


def conflict(
    jacobian: Array, constants: Array, is_equality: Array, noise: Array | float = 0.0, rounding: float = _ROUNDING
) -> bool:
    """Whether no u has J u + c <= 0, with equality in the marked rows. No point enters, so none can hide a conflict.

    `noise` is the absolute error of c, and `rounding` the relative error of J and c.
    """
    if not jacobian.size or not np.isfinite(jacobian.sum() + constants.sum()):
        return False
    rows, constants = (np.concatenate([x, -x[is_equality]]) for x in (jacobian, constants))
    noise = np.broadcast_to(noise, is_equality.shape)
    lengths = _largest(rows, 1)
    rows, constants = rows / lengths[:, None], (constants - np.concatenate([noise, noise[is_equality]])) / lengths
    constants -= TOLERANCE * np.clip(constants.max(), 1e-3, 1) + rounding * np.abs(constants)
    # A limit of 1e20 that stands for none would drown the others.
    near = constants > -FAR * constants.max()
    subsets = [near] if near.all() else [near, np.ones_like(near)]
    return constants.max() > 0 and any(_has_certificate(rows[each], constants[each], rounding) for each in subsets)


def _has_certificate(rows: Array, constants: Array, rounding: float) -> bool:
    """Whether some weights y >= 0 have Jᵀy = 0 and cᵀy > 0, as Farkas's lemma asks."""
    rows = rows / _largest(rows, 0)
    span, singular, _ = np.linalg.svd(rows, full_matrices=False)
    kept = singular > _ROUNDING * singular[0]
    # An error in the rows counts for as much as the place where they meet is far.
    sure = singular > rounding * singular[0]
    constants = constants - rounding * np.linalg.norm(constants @ span[:, sure] / singular[sure])
    # Such weights see only the part of c outside the span, beside which a thin conflict is no longer small.
    excess = constants - span[:, kept] @ (constants @ span[:, kept])
    if not excess.any():
        return False
    system = np.vstack([excess / np.linalg.norm(excess), rows.T])
    try:
        weights = optimize.nnls(system, np.eye(1, len(system))[0], maxiter=30 * len(rows))[0]
    except RuntimeError:  # It cycled, so there is no proof.
        return False
    return bool(constants @ weights > 0 and np.abs(weights @ rows).max() <= 10 * _ROUNDING * weights.sum())


def _largest(matrix: Array, axis: int) -> Array:
    sizes = np.abs(matrix).max(axis=axis)
    return np.where(sizes > 0, sizes, 1.0)
