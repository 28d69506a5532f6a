"""Whether constraints hold, judged so that a large u cannot hide that they do not.

The KKT residual divides a constraint by the size of its terms. At |u| = 1e9 that would pass a conflict of 1. So a far
answer gets an allowance that grows only with rounding, and linear constraints are tested by Farkas's lemma.
"""

import numpy as np
from scipy import optimize

from karush.core.arrays import Array
from karush.core.node_solver import Expansion, NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.scaling import one_if_zero
from karush.toolkit.nodes import vecmat

_SPREAD_OF_ROUNDING = 0.1
"""A linear solve leaves about this share of the largest entry's rounding in every other entry."""
_NNLS_STEPS_PER_ROW = 30


def allowed_violations(jacobians: Array, u: Array, rounding: float = tol.FLOAT64_ROUNDING) -> Array:
    """By how much each sample may break each constraint."""
    allowed: Array = vecmat(allowed_errors(u, rounding), np.abs(jacobians).mT) + tol.TINY
    return allowed


def allowed_errors(u: Array, rounding: float = tol.FLOAT64_ROUNDING) -> Array:
    """How far off each entry of u may be. Beyond |u| = 1, only the part for rounding grows with u."""
    size = np.abs(u).max(axis=1, keepdims=True)
    tolerated = tol.KKT_TOLERANCE * np.clip(size, tol.ALLOWANCE_MIN_SIZE, 1)
    allowed: Array = tolerated + rounding * (np.abs(u) + _SPREAD_OF_ROUNDING * size)
    return allowed


def is_feasible(local: Expansion, u: Array, equalities: int) -> Array:
    """The mask of the samples whose constraints hold within their allowances, at the polished points `u`."""
    values = local.constraints
    violations = np.where(np.arange(values.shape[1]) < equalities, np.abs(values), values)
    return np.asarray((violations <= allowed_violations(local.jacobian, u, tol.POLISH_GOAL)).all(axis=1))


def linear_rows_conflict(
    problem: NodeProblem, jacobian: Array, among: Array | bool = True, rounding: float = tol.FLOAT64_ROUNDING
) -> bool:
    """Whether the linear constraints of a problem of one sample, `among` those in a mask, contradict each other.

    A constraint counts as linear if its row of `jacobian`, which was taken elsewhere, is the same at the start.
    """
    start = problem.start[0]
    at_start = problem.expand(problem.start, problem.no_multipliers())
    is_linear = (at_start.jacobian[0] == jacobian).all(axis=1)
    (rows,) = (among & is_linear).nonzero()
    constants = at_start.constraints[0, rows] - jacobian[rows] @ start
    # A far start leaves its own rounding in the constants.
    noise = rounding * np.abs(jacobian[rows]) @ np.abs(start)
    return is_contradictory(jacobian[rows], constants, rows < problem.equalities, noise, rounding)


def is_contradictory(
    jacobian: Array,
    constants: Array,
    is_equality: Array,
    noise: Array | float = 0.0,
    rounding: float = tol.FLOAT64_ROUNDING,
) -> bool:
    """Whether no u has J u + c <= 0, with equality in the marked rows. No point enters, so none can hide a conflict.

    `noise` is the absolute error of c, and `rounding` the relative error of J and c.
    """
    if not jacobian.size or not np.isfinite(jacobian.sum() + constants.sum()):
        return False
    noise = np.broadcast_to(noise, is_equality.shape)
    rows = np.concatenate([jacobian, -jacobian[is_equality]])
    constants = np.concatenate([constants - noise, (-constants - noise)[is_equality]])
    lengths = one_if_zero(np.abs(rows).max(axis=1))
    rows = rows / lengths[:, None]
    constants = constants / lengths
    constants -= tol.KKT_TOLERANCE * np.clip(constants.max(), tol.CONFLICT_MIN_SIZE, 1) + rounding * np.abs(constants)
    if not constants.max() > 0:  # u = 0 is feasible.
        return False
    # A limit of 1e20 that stands for none would drown the others.
    near = constants > -tol.FAR * constants.max()
    if not near.all() and _has_farkas_certificate(rows[near], constants[near], rounding):
        return True
    return _has_farkas_certificate(rows, constants, rounding)


def _has_farkas_certificate(rows: Array, constants: Array, rounding: float) -> bool:
    """Whether some weights y >= 0 have Jᵀy = 0 and cᵀy > 0."""
    rows = rows / one_if_zero(np.abs(rows).max(axis=0))
    span, singular_values, _ = np.linalg.svd(rows, full_matrices=False)
    nonzero = singular_values > tol.FLOAT64_ROUNDING * singular_values[0]
    # An error in the rows counts for as much as the place where they meet is far.
    reliable = singular_values > rounding * singular_values[0]
    distance = np.linalg.norm(constants @ span[:, reliable] / singular_values[reliable])
    constants = constants - rounding * distance
    # Such weights see only the part of c outside the span, beside which a thin conflict is no longer small.
    excess = constants - span[:, nonzero] @ (constants @ span[:, nonzero])
    if not excess.any():
        return False
    system = np.vstack([excess / np.linalg.norm(excess), rows.T])
    try:
        weights, _ = optimize.nnls(system, np.eye(1, len(system))[0], maxiter=_NNLS_STEPS_PER_ROW * len(rows))
    except RuntimeError:  # It cycled, so there is no proof.
        return False
    rows_cancel = np.abs(weights @ rows).max() <= tol.POLISH_GOAL * weights.sum()
    return bool(rows_cancel and constants @ weights > 0)
