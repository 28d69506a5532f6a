"""Whether a cone program has a minimum, from its data alone. A far point hides a conflict or a ray in its size."""

import attrs
import numpy as np

from karush.core.node import Status
from karush.core.node_solver import Expansion
from karush.core.registry import create
from karush.plugins.nodes.conic.polish import Polished
from karush.plugins.nodes.conic.problem import ConeProblem
from karush.plugins.nodes.kkt.feasibility import FAR, conflict
from karush.plugins.nodes.kkt.rays import falls_forever
from karush.plugins.nodes.kkt.residual import GOAL, TOLERANCE
from karush.toolkit.nodes.implicit import times


def review(problem: ConeProblem, found: Polished) -> None:
    """Change the code of each sample that failed or whose answer is far, if its program is infeasible or unbounded."""
    code = found.code
    x, y = np.split(np.abs(found.point), [problem.c.shape[1]], axis=1)
    failed = (code > Status.DEGENERATE) & (code != Status.NOT_FINITE)
    ok, slopes = code <= Status.DEGENERATE, np.abs(problem.c).max(axis=1)
    far = ok & (x.max(axis=1) > FAR)
    forces = (times(x, np.abs(problem.P)) + times(y, np.abs(problem.A))).max(axis=1)
    steep = ok & (slopes > 0) & ((found.residual + GOAL) * forces > TOLERANCE * slopes)
    for sample in np.flatnonzero(failed | far | steep):
        one = problem.take(np.array([sample]))
        if (failed[sample] or far[sample]) and _is_infeasible(one):
            code[sample] = Status.INFEASIBLE
        elif slopes[sample] > 0 and _has_ray(one):
            code[sample] = Status.UNBOUNDED
        elif failed[sample]:
            # A solver takes a far minimum for none.
            code[sample] = Status.NOT_CONVERGED


def _is_infeasible(problem: ConeProblem) -> bool:
    cones = problem.cones
    linear = np.arange(cones.zero + cones.nonnegative)
    if conflict(problem.A[0, linear], -problem.b[0, linear], linear < cones.zero):
        return True
    if not _is_curved(problem):
        return False
    # Scaling b scales the feasible set, which a solver takes for empty if it is far.
    limits = problem.b / (np.abs(problem.b / problem.units[1]).max() or 1.0)
    alone = ConeProblem(np.zeros_like(problem.P), np.zeros_like(problem.c), problem.A, limits, cones)
    return _verdict(alone) == Status.INFEASIBLE


def _has_ray(problem: ConeProblem) -> bool:
    cones = problem.cones
    if not _is_curved(problem):
        return falls_forever(Expansion(np.zeros(1), problem.c, -problem.b, problem.A, problem.P), cones.zero)
    rows = np.concatenate([problem.P[:, problem.P[0].any(axis=1)], problem.A], axis=1)
    flat = attrs.evolve(cones, zero=cones.zero + rows.shape[1] - problem.A.shape[1])
    rays = ConeProblem(np.zeros_like(problem.P), problem.c, rows, np.zeros(rows.shape[:2]), flat)
    return _verdict(rays) == Status.UNBOUNDED


def _is_curved(problem: ConeProblem) -> bool:
    return bool(problem.cones.zero + problem.cones.nonnegative < problem.b.shape[1])


def _verdict(problem: ConeProblem) -> Status:
    """Curved cones have no exact test. The solver's word only ever fails a sample."""
    return Status(create("node_solver", "cvxpy").solve(problem).causes[0])
