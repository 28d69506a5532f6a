"""Solves and verifies a batch of cone programs: their `Verifier`, and the order in which solvers are tried."""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeSolver
from karush.plugins.nodes.conic.conditions import ConeConditions
from karush.plugins.nodes.conic.cones import cone_blocks
from karush.plugins.nodes.conic.cones.base import NO_SLACK
from karush.plugins.nodes.conic.existence import check_existence
from karush.plugins.nodes.conic.factors import ConeFactors, ConeJacobians
from karush.plugins.nodes.conic.jacobian import JacobianPattern
from karush.plugins.nodes.conic.polish import polish
from karush.plugins.nodes.conic.products import matvec
from karush.plugins.nodes.conic.retries import TryIfStalled, TryRescaled, move_origin
from karush.plugins.nodes.kkt.fallback import Retry, TrySolver, Verifier, fall_back, resolve_solver
from karush.plugins.nodes.kkt.feasibility import allowed_errors
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE, ROUGH_SOLVE, TINY
from karush.plugins.nodes.kkt.verified import AnyVerified, Verified

_FIRST_ORDER_SIDE = 20
"""An interior-point step costs the sixth power of a semidefinite cone's side, and one of SCS only the third."""
_FIRST_ORDER_TOLERANCE = 1e-5
_FIRST_ORDER_ITERATIONS = 500
"""From that tolerance, polishing finds the ranks. If SCS does not reach it in these steps, Clarabel takes over."""


def solve_conic(verifier: "ConeVerifier", solver: str | NodeSolver | None) -> AnyVerified:
    if solver is not None:
        return fall_back(verifier, verifier.solve_with(resolve_solver(solver)), [])
    rough: TrySolver[ConeProblem] = TrySolver("cvxpy", {"tolerance": ROUGH_SOLVE})
    retries: list[Retry[ConeProblem]] = [
        TrySolver("cvxpy"),
        TryRescaled("cvxpy"),
        TryRescaled("cvxpy", {"tolerance": ROUGH_SOLVE}, recentrings=2),
        TryIfStalled("cvxpy", {"method": "scs"}),
    ]
    first = rough
    if max(verifier.problem.cones.semidefinite, default=0) >= _FIRST_ORDER_SIDE:
        options = {"method": "scs", "tolerance": _FIRST_ORDER_TOLERANCE, "max_iterations": _FIRST_ORDER_ITERATIONS}
        first = TrySolver("cvxpy", options)
        retries.insert(0, rough)
    return fall_back(verifier, verifier.solve_with(first.make_solver()), retries)


@attrs.frozen(eq=False)
class ConeVerifier(Verifier[ConeProblem]):
    """`outputs` lists the entries of z that the user sees."""

    pattern: JacobianPattern
    outputs: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, variables = self.problem.matrix.shape
        return len(self.problem.c), variables, rows

    def take(self, samples: Array) -> Self:
        return attrs.evolve(self, problem=self.problem.take(samples))

    def verify(self, attempt: Attempt) -> Verified[ConeFactors]:
        found = polish(self.problem, attempt, self.pattern, self.outputs)
        check_existence(self.problem, found)
        return found

    def solve_with(self, solver: NodeSolver) -> AnyVerified:
        """Beside a large x, the residual misses a thin slack. An answer that breaks one is solved around itself."""
        found = super().solve_with(solver)
        samples = _find_violators(self.problem, found)
        if len(samples):
            _, variables, _ = self.shape
            mended = self.take(samples)._solve_around(found.point[samples, :variables], solver)
            found.replace(samples, mended, np.ones(len(samples), bool))
            found.code[_find_violators(self.problem, found)] = Status.NOT_CONVERGED
        _snap_to_bounds(self.problem, found)
        return found

    def worth_retrying(self, found: AnyVerified) -> Array:
        unexplained: Array = found.code == Status.NOT_CONVERGED.value
        return unexplained

    def _solve_around(self, centre: Array, solver: NodeSolver) -> Verified[ConeFactors]:
        problem = self.problem
        moved = move_origin(problem, centre)
        found = polish(moved, attrs.evolve(self, problem=moved).run_solver(solver), self.pattern, self.outputs)
        found.point[:, : centre.shape[1]] += centre
        # The units of the small correction would take a soft direction for a flat one.
        there = ConeConditions(problem, found.point)
        there.cases = found.factorization.cases
        found.factorization = ConeFactors.of(ConeJacobians(there, self.pattern), there.cases)
        check_existence(problem, found)
        return found


def _snap_to_bounds(problem: ConeProblem, found: Verified[ConeFactors]) -> None:
    """Solve each active row that has a single variable for it, so that a bound holds exactly."""
    A = problem.matrix
    is_present = A.values != 0
    counts = matvec(A.with_values(is_present.astype(float)), np.ones((1, A.shape[1])))
    is_bound = (found.factorization.cases == NO_SLACK) & (counts == 1)
    is_bound[:, problem.cones.linear :] = False
    samples, entries = (is_bound[:, A.rows] & is_present).nonzero()
    limits = problem.b[samples, A.rows[entries]] / A.values[samples % len(A.values), entries]
    found.point[samples, A.columns[entries]] = limits + 0.0  # The sum turns -0.0 into 0.0.


def _find_violators(problem: ConeProblem, found: AnyVerified) -> Array:
    """The samples that passed, though they break a constraint by more than its allowance."""
    x = found.point[:, : problem.c.shape[1]]
    suspect = found.ok & (np.abs(x).max(axis=1) > 1)
    violated = np.zeros_like(suspect)
    if suspect.any():
        s = problem.b - matvec(problem.matrix, x)
        allowed = matvec(problem.matrix, allowed_errors(x), absolute=True) + TINY
        for cone, rows in cone_blocks(problem.cones):
            slacks = s[:, rows] * (KKT_TOLERANCE / allowed[:, rows].max(axis=2, keepdims=True))
            violated |= (cone.locate(slacks, np.zeros_like(slacks)).error > KKT_TOLERANCE).any(axis=1)
    return np.flatnonzero(suspect & violated)
