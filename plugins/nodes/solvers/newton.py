"""Newton's method on the KKT conditions, for the whole batch at once.

The framework evaluates all samples' derivatives in one call, and a compiled kernel then moves each sample on.
"""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import check_count
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver
from karush.plugins.nodes.solvers import sqp
from karush.plugins.nodes.solvers.line_search import DONE, ESTIMATE, START

_ONE_STEP_FROM_EXACT = 1e-7
"""The solver stops at this residual, because polishing takes the last step."""
_ENTRIES_WORTH_SKIPPING = 20_000
"""A smaller batch is evaluated whole to the end, because a new size needs a new trace."""


@attrs.frozen
class Newton(NodeSolver):
    """Sequential quadratic programming with exact Hessians and a line search. A convex QP takes one step.

    Each of the `max_iterations` evaluates the problem once, whether for a new step or for a shorter one.
    """

    max_iterations: int = attrs.field(default=500, validator=lambda _, field, value: check_count(field.name, value))

    def solve(self, problem: NodeProblem) -> Attempt:
        begin = Attempt(problem.start, problem.no_multipliers())
        return iterate(problem, begin, self.max_iterations, goal=_ONE_STEP_FROM_EXACT)


def iterate(problem: NodeProblem, begin: Attempt, limit: int, goal: float, fewest_steps: int = 0) -> Attempt:
    """Step until each sample's residual meets the goal or stops falling, and return the last accepted points."""
    if begin.multipliers is None:
        iterates = sqp.first_iterates(begin.value, problem.no_multipliers(), ESTIMATE)
    else:
        iterates = sqp.first_iterates(begin.value, begin.multipliers, START)
    stopping = sqp.Stopping(goal, fewest_steps)
    size = begin.value.shape[1]
    entries_per_sample = size * iterates.trial.shape[1]
    samples = np.arange(len(begin.value))
    for _ in range(limit):
        expansion = problem.expand(*_split(iterates.trial.take(samples, 0), size))
        sqp.advance(iterates, samples, expansion, problem.equalities, stopping)
        (running,) = (iterates.progress["phase"][samples] != DONE).nonzero()
        if not len(running):
            break
        most_are_done = len(samples) >= 4 * len(running)
        if most_are_done and len(samples) * entries_per_sample > _ENTRIES_WORTH_SKIPPING:
            problem = problem.take(running)
            samples = samples[running]
    return Attempt(*_split(iterates.accepted, size))


def _split(points: Array, size: int) -> tuple[Array, Array]:
    """u and the multipliers."""
    return points[:, :size].copy(), points[:, size:].copy()
