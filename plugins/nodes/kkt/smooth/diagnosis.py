"""Names the reason why a smooth problem of one sample was not solved. No solver's word is taken for it."""

import numpy as np
from scipy import optimize

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Expansion, NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.feasibility import linear_rows_conflict
from karush.plugins.nodes.kkt.rays import has_descent_ray, is_convex, is_same_qp

_LEAST_SQUARES_OPTIONS = {"ftol": 1e-12, "xtol": 1e-14, "gtol": 1e-14, "max_nfev": 100}
"""Tight enough that a violation which can be removed ends far below `KKT_TOLERANCE`."""


def find_cause(problem: NodeProblem, u: Array) -> Status:
    """The status of a search that ended at `u` without converging."""
    if problem.constraints and _is_infeasible(problem, u):
        return Status.INFEASIBLE
    if _is_unbounded(problem, u):
        return Status.UNBOUNDED
    if not problem.quadratic and _is_at_cusp(problem, u):
        return Status.NO_MULTIPLIERS
    return Status.NOT_CONVERGED


def lacks_multipliers(gradient: Array, rows: Array) -> bool:
    """Whether unit rows balance the gradient only by all but cancelling each other, as they do near a cusp."""
    _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
    least, most = tol.CUSP_SINGULAR_VALUES
    nearly_cancel = (singular_values > least) & (singular_values < most)
    needed = np.abs(directions @ gradient)[nearly_cancel]
    return bool((needed > tol.CUSP_SHARE * np.linalg.norm(gradient)).any())


def expand_at(problem: NodeProblem, u: Array) -> Expansion:
    """A problem of one sample at the vector `u`, with the Hessian of its objective alone."""
    return problem.expand(u[None], problem.no_multipliers())


def _row_lengths(local: Expansion) -> Array:
    lengths = np.linalg.norm(local.jacobian[0], axis=1)
    return np.where(np.isfinite(lengths) & (lengths > 0), lengths, 1.0)


def _is_infeasible(problem: NodeProblem, u: Array) -> bool:
    start = problem.start[0]
    if problem.quadratic:
        return linear_rows_conflict(problem, expand_at(problem, start).jacobian[0])
    # A row is known to be linear only if it stayed the same while every variable moved.
    if (u != start).all() and linear_rows_conflict(problem, expand_at(problem, u).jacobian[0]):
        return True
    return _stays_infeasible(problem, u) and _stays_infeasible(problem, start)


def _stays_infeasible(problem: NodeProblem, start: Array) -> bool:
    """Whether a constraint is still broken after minimising the violations alone, from `start`."""
    is_equality = np.arange(problem.constraints) < problem.equalities
    lengths = _row_lengths(expand_at(problem, start))

    def violations(u: Array) -> Array:
        values = expand_at(problem, u).constraints[0] / lengths
        amounts: Array = np.where(is_equality, values, np.maximum(values, 0))
        return amounts

    def jacobian(u: Array) -> Array:
        counts = is_equality | (violations(u) > 0)
        rows = expand_at(problem, u).jacobian[0] / lengths[:, None]
        slopes: Array = np.where(counts[:, None], np.nan_to_num(rows), 0)
        return slopes

    if not np.isfinite(violations(start)).all() or np.abs(start).max() > tol.RAN_OFF:
        return True
    closest = optimize.least_squares(violations, start, jacobian, **_LEAST_SQUARES_OPTIONS)
    allowed = tol.KKT_TOLERANCE * (np.abs(closest.x).max() + tol.CONFLICT_MIN_SIZE)
    return bool(closest.success and np.abs(closest.fun).max() > allowed)


def _is_unbounded(problem: NodeProblem, u: Array) -> bool:
    start = problem.start[0]
    at_start = expand_at(problem, start)
    at_end = expand_at(problem, u)
    start_size = max(np.abs(start).max(), 1)
    ran_off = np.abs(u).max() > tol.RAN_OFF * start_size
    plunged = at_end.objective[0] < -(tol.RAN_OFF**2) * max(abs(at_start.objective[0]), 1)
    # The minimum of an ill-conditioned convex QP is far away too. Only a ray shows that there is none.
    if (ran_off or plunged) and not (problem.quadratic and is_convex(at_start)):
        return True
    went_far = np.abs(u - start).max() > tol.WENT_FAR * start_size
    is_qp = problem.quadratic or (went_far and is_same_qp(at_start, at_end))
    return is_qp and has_descent_ray(at_start, problem.equalities)


def _is_at_cusp(problem: NodeProblem, u: Array) -> bool:
    local = expand_at(problem, u)
    lengths = _row_lengths(local)
    distances = np.abs(local.constraints[0]) / lengths
    nearly_active = distances < tol.NEARLY_ACTIVE * (np.abs(u).max() + tol.CONFLICT_MIN_SIZE)
    rows = (local.jacobian[0] / lengths[:, None])[nearly_active]
    return bool(np.isfinite(rows).all()) and lacks_multipliers(local.gradient[0], rows)
