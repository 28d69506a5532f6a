"""Whether a cone program has a minimum, from its data alone. A far point hides a conflict or a ray in its size."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem, SparseMatrices
from karush.core.node import Status
from karush.core.node_solver import Expansion
from karush.plugins.nodes.conic.products import matvec
from karush.plugins.nodes.kkt.fallback import resolve_solver
from karush.plugins.nodes.kkt.feasibility import is_contradictory
from karush.plugins.nodes.kkt.rays import has_descent_ray
from karush.plugins.nodes.kkt.tolerances import FAR, KKT_TOLERANCE, POLISH_GOAL
from karush.plugins.nodes.kkt.verified import AnyVerified

_MAX_DENSE_UNKNOWNS = 4096
"""The exact tests of linear constraints decompose dense matrices. A larger problem has only the solver's word."""


def check_existence(problem: ConeProblem, found: AnyVerified) -> None:
    """Change the code of each sample that failed or whose answer is far, if its data show that it has no minimum."""
    x, y = np.split(np.abs(found.point), [problem.c.shape[1]], axis=1)
    ok = found.ok
    slopes = np.abs(problem.c).max(axis=1)
    may_be_infeasible = ~ok | (x.max(axis=1) > FAR)
    of_multipliers = matvec(problem.matrix, y, transpose=True, absolute=True)
    gradient_terms = (matvec(problem.hessian, x, absolute=True) + of_multipliers).max(axis=1)
    may_hide_slope = (found.residual + POLISH_GOAL) * gradient_terms > KKT_TOLERANCE * slopes
    may_be_unbounded = (slopes > 0) & (may_be_infeasible | may_hide_slope)
    for sample in np.flatnonzero(may_be_infeasible | may_be_unbounded):
        one = problem.take(np.array([sample]))
        if not all(np.isfinite(data).all() for data in (one.hessian.values, one.c, one.matrix.values, one.b)):
            found.code[sample] = Status.NOT_FINITE
        elif may_be_infeasible[sample] and _is_infeasible(one):
            found.code[sample] = Status.INFEASIBLE
        elif may_be_unbounded[sample] and _is_unbounded(one):
            found.code[sample] = Status.UNBOUNDED


def farthest_limit(problem: ConeProblem) -> Array:
    """How far from the origin each sample's farthest constraint lies, of the shape (samples, 1)."""
    _, row_sizes = problem.units
    distance: Array = np.abs(problem.b / row_sizes).max(axis=1, keepdims=True, initial=0)
    return distance


def _is_infeasible(problem: ConeProblem) -> bool:
    cones = problem.cones
    linear = np.arange(cones.linear)
    if _is_small(problem):
        if is_contradictory(problem.A[0, linear], -problem.b[0, linear], linear < cones.zero):
            return True
        if cones.linear == cones.rows:
            return False
    # Scaling b scales the feasible set, which a solver takes for empty if it is far.
    limits = problem.b / (farthest_limit(problem).item() or 1.0)
    constraints_alone = ConeProblem(_no_curvature(problem), np.zeros_like(problem.c), problem.matrix, limits, cones)
    return _ask_solver(constraints_alone) == Status.INFEASIBLE


def _is_unbounded(problem: ConeProblem) -> bool:
    cones = problem.cones
    if cones.linear == cones.rows and _is_small(problem):
        return has_descent_ray(Expansion(np.zeros(1), problem.c, -problem.b, problem.A, problem.P), cones.zero)
    # A ray has P d = 0, and -A d in the cones.
    P = problem.hessian
    A = problem.matrix
    curved, curvature_rows = np.unique(P.rows, return_inverse=True)
    rows = np.concatenate([curvature_rows, len(curved) + A.rows])
    columns = np.concatenate([P.columns, A.columns])
    values = np.concatenate([P.values, A.values], axis=1)
    order = np.argsort(columns, kind="stable")
    with_curvature = attrs.evolve(cones, zero=cones.zero + len(curved))
    stacked = SparseMatrices(rows[order], columns[order], (with_curvature.rows, A.shape[1]), values[:, order])
    rays = ConeProblem(_no_curvature(problem), problem.c, stacked, np.zeros((1, with_curvature.rows)), with_curvature)
    return _ask_solver(rays) == Status.UNBOUNDED


def _is_small(problem: ConeProblem) -> bool:
    return sum(problem.matrix.shape) <= _MAX_DENSE_UNKNOWNS


def _no_curvature(problem: ConeProblem) -> SparseMatrices:
    nowhere = np.zeros(0, int)
    return SparseMatrices(nowhere, nowhere, problem.hessian.shape, np.zeros((1, 0)))


def _ask_solver(problem: ConeProblem) -> Status:
    """Curved cones have no exact test. The solver's word only ever fails a sample."""
    causes = resolve_solver("cvxpy").solve(problem).causes
    return Status.NOT_CONVERGED if causes is None else Status(causes[0])
