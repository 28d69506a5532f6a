"""Ways to solve a cone program again. Conic solvers expect an answer of about unit size, near the origin."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem
from karush.core.node_solver import Attempt, NodeSolver
from karush.plugins.nodes.conic.existence import farthest_limit
from karush.plugins.nodes.conic.products import matvec
from karush.plugins.nodes.kkt.fallback import TrySolver, Verifier
from karush.plugins.nodes.kkt.scaling import one_if_zero
from karush.plugins.nodes.kkt.verified import AnyVerified


def move_origin(problem: ConeProblem, centre: Array) -> ConeProblem:
    """The same problem in the variables x - centre. Its multipliers are unchanged."""
    c = problem.c + matvec(problem.hessian, centre)
    return attrs.evolve(problem, c=c, b=problem.b - matvec(problem.matrix, centre))


@attrs.frozen
class TryIfStalled(TrySolver[ConeProblem]):
    """A first-order method can pass a stall. An answer so far out that Clarabel saw none is beyond its accuracy."""

    def select(self, verifier: Verifier[ConeProblem], found: AnyVerified) -> Array:
        stalled: Array = super().select(verifier, found) & np.isfinite(found.point).all(axis=1)
        return stalled


@attrs.frozen
class TryRescaled(TrySolver[ConeProblem]):
    """Solve in units of the farthest limit, and then `recentrings` times for the correction to that answer.

    When a point of size 1e6 is projected onto the unit ball, the first solve finds the large residual, and only the
    next can see the ball.
    """

    recentrings: int = 0

    def make_solver(self) -> NodeSolver:
        return _Rescaled(super().make_solver(), self.recentrings)


@attrs.frozen
class _Rescaled(NodeSolver):
    solver: NodeSolver
    recentrings: int

    def supports(self, problem: object) -> bool:
        return isinstance(problem, ConeProblem)

    def solve(self, problem: ConeProblem) -> Attempt:
        attempt = self._solve_in_units(problem)
        for _ in range(self.recentrings):
            correction = self._solve_in_units(move_origin(problem, attempt.value))
            attempt = attrs.evolve(correction, value=attempt.value + correction.value)
        return attempt

    def _solve_in_units(self, problem: ConeProblem) -> Attempt:
        unit = one_if_zero(farthest_limit(problem))
        hessian = problem.hessian.with_values(problem.hessian.values * unit)
        attempt = self.solver.solve(attrs.evolve(problem, P=hessian, b=problem.b / unit))
        return attrs.evolve(attempt, value=attempt.value * unit)
