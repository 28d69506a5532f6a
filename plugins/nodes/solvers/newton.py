"""Newton's method on the KKT conditions, for the whole batch at once."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import check_count
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver
from karush.plugins.nodes.solvers import sqp

_ENTRIES_WORTH_SKIPPING = 20_000


@attrs.frozen
class Newton(NodeSolver):
    """Sequential quadratic programming with exact Hessians and a line search. A convex QP takes one step.

    Each of the `max_iterations` evaluates the problem once, whether for a new step or for a shorter one.
    """

    max_iterations: int = attrs.field(default=500, validator=lambda _, field, value: check_count(field.name, value))

    def solve(self, problem: NodeProblem) -> Attempt:
        # Polishing takes the last step.
        return iterate(problem, Attempt(problem.start, problem.no_multipliers()), self.max_iterations, goal=1e-7)


def iterate(problem: NodeProblem, begin: Attempt, limit: int, goal: float, fewest_steps: int = 0) -> Attempt:
    """Step until each sample's residual meets the goal or stops falling, and return the last accepted points."""
    if begin.multipliers is None:
        state = sqp.Iterates(begin.value, problem.no_multipliers(), sqp.ESTIMATE)
    else:
        state = sqp.Iterates(begin.value, begin.multipliers, sqp.START)
    samples = np.arange(len(begin.value))
    for _ in range(limit):
        expansion = problem.expand(*_split(state.point.take(samples, 0), state.size))
        state.advance(samples, expansion, problem.equalities, goal, fewest_steps)
        (running,) = state.progress["phase"][samples].nonzero()
        if not len(running):
            break
        if (
            len(samples) >= 4 * len(running)
            and len(samples) * state.size * state.point.shape[1] > _ENTRIES_WORTH_SKIPPING
        ):
            problem, samples = problem.take(running), samples[running]
    return Attempt(*_split(state.search[:, 0], state.size))


def _split(points: Array, size: int) -> tuple[Array, Array]:
    return points[:, :size].copy(), points[:, size:].copy()
