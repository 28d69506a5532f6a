"""Whether a cone program has a minimum, from its data alone. A far point hides a conflict or a ray in its size."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import ConeProblem, Expansion
from karush.plugins.nodes.kkt.fallback import resolve_solver
from karush.plugins.nodes.kkt.feasibility import is_contradictory
from karush.plugins.nodes.kkt.rays import has_descent_ray
from karush.plugins.nodes.kkt.tolerances import FAR, KKT_TOLERANCE, POLISH_GOAL
from karush.plugins.nodes.kkt.verified import AnyVerified
from karush.toolkit.nodes import vecmat


def check_existence(problem: ConeProblem, found: AnyVerified) -> None:
    """Change the code of each sample that failed or whose answer is far, if its data show that it has no minimum."""
    x, y = np.split(np.abs(found.point), [problem.c.shape[1]], axis=1)
    ok = found.ok
    slopes = np.abs(problem.c).max(axis=1)
    may_be_infeasible = ~ok | (x.max(axis=1) > FAR)
    gradient_terms = (vecmat(x, np.abs(problem.P)) + vecmat(y, np.abs(problem.A))).max(axis=1)
    may_hide_slope = (found.residual + POLISH_GOAL) * gradient_terms > KKT_TOLERANCE * slopes
    may_be_unbounded = (slopes > 0) & (may_be_infeasible | may_hide_slope)
    for sample in np.flatnonzero(may_be_infeasible | may_be_unbounded):
        one = problem.take(np.array([sample]))
        if not all(np.isfinite(data).all() for data in (one.P, one.c, one.A, one.b)):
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
    linear = np.arange(cones.zero + cones.nonnegative)
    if is_contradictory(problem.A[0, linear], -problem.b[0, linear], linear < cones.zero):
        return True
    if _is_polyhedral(problem):
        return False
    # Scaling b scales the feasible set, which a solver takes for empty if it is far.
    limits = problem.b / (farthest_limit(problem).item() or 1.0)
    constraints_alone = ConeProblem(np.zeros_like(problem.P), np.zeros_like(problem.c), problem.A, limits, cones)
    return _ask_solver(constraints_alone) == Status.INFEASIBLE


def _is_unbounded(problem: ConeProblem) -> bool:
    cones = problem.cones
    if _is_polyhedral(problem):
        return has_descent_ray(Expansion(np.zeros(1), problem.c, -problem.b, problem.A, problem.P), cones.zero)
    # A ray has P d = 0, and -A d in the cones.
    curvature_rows = problem.P[:, problem.P[0].any(axis=1)]
    rows = np.concatenate([curvature_rows, problem.A], axis=1)
    with_curvature = attrs.evolve(cones, zero=cones.zero + curvature_rows.shape[1])
    rays = ConeProblem(np.zeros_like(problem.P), problem.c, rows, np.zeros(rows.shape[:2]), with_curvature)
    return _ask_solver(rays) == Status.UNBOUNDED


def _is_polyhedral(problem: ConeProblem) -> bool:
    return bool(problem.cones.zero + problem.cones.nonnegative == problem.b.shape[1])


def _ask_solver(problem: ConeProblem) -> Status:
    """Curved cones have no exact test. The solver's word only ever fails a sample."""
    causes = resolve_solver("cvxpy").solve(problem).causes
    return Status.NOT_CONVERGED if causes is None else Status(causes[0])
