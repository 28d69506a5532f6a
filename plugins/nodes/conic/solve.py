"""Solves and verifies a batch of cone programs: their `Verifier`, and the order in which solvers are tried."""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, ConeProblem, NodeSolver
from karush.plugins.nodes.conic.conditions import ConeConditions
from karush.plugins.nodes.conic.cones import CONES, NO_SLACK
from karush.plugins.nodes.conic.existence import check_existence
from karush.plugins.nodes.conic.polish import ConeInverse, polish
from karush.plugins.nodes.conic.retries import TryIfStalled, TryRescaled, move_origin
from karush.plugins.nodes.kkt.bounds import snap_batch_to_bounds
from karush.plugins.nodes.kkt.fallback import Retry, TrySolver, Verifier, fall_back, resolve_solver
from karush.plugins.nodes.kkt.feasibility import allowed_violations
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE, ROUGH_SOLVE
from karush.plugins.nodes.kkt.verified import AnyVerified, Verified
from karush.toolkit.jit.kernels import as_kernel_array
from karush.toolkit.nodes import vecmat


def solve_conic(problem: ConeProblem, solver: str | NodeSolver | None, outputs: Array) -> AnyVerified:
    """`outputs` lists the entries of x that the user sees."""
    verifier = ConeVerifier(problem, outputs)
    if solver is not None:
        return fall_back(verifier, verifier.solve_with(resolve_solver(solver)), [])
    rough: TrySolver[ConeProblem] = TrySolver("cvxpy", {"tolerance": ROUGH_SOLVE})
    retries: list[Retry[ConeProblem]] = [
        TrySolver("cvxpy"),
        TryRescaled("cvxpy"),
        TryRescaled("cvxpy", {"tolerance": ROUGH_SOLVE}, recentrings=2),
        TryIfStalled("cvxpy", {"method": "scs"}),
    ]
    return fall_back(verifier, verifier.solve_with(rough.make_solver()), retries)


@attrs.frozen(eq=False)
class ConeVerifier(Verifier[ConeProblem]):
    outputs: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        samples, rows, variables = self.problem.A.shape
        return samples, variables, rows

    def take(self, samples: Array) -> Self:
        return attrs.evolve(self, problem=self.problem.take(samples))

    def verify(self, attempt: Attempt) -> Verified[ConeInverse]:
        found = polish(self.problem, attempt, self.outputs)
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

    def _solve_around(self, centre: Array, solver: NodeSolver) -> Verified[ConeInverse]:
        problem = self.problem
        moved = move_origin(problem, centre)
        found = polish(moved, attrs.evolve(self, problem=moved).run_solver(solver), self.outputs)
        found.point[:, : centre.shape[1]] += centre
        # The units of the small correction would take a soft direction for a flat one.
        there = ConeConditions(problem, found.point)
        there.cases = found.factorization.cases
        found.factorization.inverse = there.invert(there.jacobian()).matrices
        check_existence(problem, found)
        return found


def _snap_to_bounds(problem: ConeProblem, found: Verified[ConeInverse]) -> None:
    active = found.factorization.cases == NO_SLACK
    active[:, problem.cones.zero + problem.cones.nonnegative :] = False
    snap_batch_to_bounds(found.point, np.zeros(problem.c.shape), -problem.b, as_kernel_array(problem.A), active)


def _find_violators(problem: ConeProblem, found: AnyVerified) -> Array:
    """The samples that passed, though they break a constraint by more than its allowance."""
    x = found.point[:, : problem.c.shape[1]]
    suspect = found.ok & (np.abs(x).max(axis=1) > 1)
    violated = np.zeros_like(suspect)
    if suspect.any():
        s = problem.b - vecmat(x, problem.A.mT)
        allowed = allowed_violations(problem.A, x)
        for kind, rows in problem.cones.blocks:
            slacks = s[:, rows] * (KKT_TOLERANCE / allowed[:, rows].max(axis=2, keepdims=True))
            violated |= (CONES[kind].locate(slacks, np.zeros_like(slacks)).error > KKT_TOLERANCE).any(axis=1)
    return np.flatnonzero(suspect & violated)
