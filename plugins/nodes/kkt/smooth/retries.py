"""Ways to solve a smooth problem again without another solver: from another start, in other units, or by refinement."""

from collections.abc import Callable
from typing import Self, TypeAlias

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, Expansion, NodeProblem, NodeSolver, SparseExpansion
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.fallback import Retry, Verifier, resolve_solver
from karush.plugins.nodes.kkt.feasibility import is_feasible
from karush.plugins.nodes.kkt.scaling import nearest_power_of_two, one_if_zero, units_from_constraints, variable_units
from karush.plugins.nodes.kkt.smooth.inverse import restore_units
from karush.plugins.nodes.kkt.smooth.point import KKTPoint
from karush.plugins.nodes.kkt.smooth.refinement import refine
from karush.plugins.nodes.kkt.verified import AnyVerified

_Expand: TypeAlias = Callable[[NodeProblem, Array, Array], Expansion | SparseExpansion]
"""`NodeProblem.expand` or `NodeProblem.expand_sparse`: the one that the solve uses."""

_MAX_HALVINGS = 30
_SADDLE_NUDGE = 0.01
"""The share of the way to a random start. It breaks the symmetry, and stays in the valley that the search had found."""


def draw_directions(problem: NodeProblem, count: int, seed: int) -> list[Array]:
    """Random directions in mirrored pairs. All samples share them, so a sample's place in the batch does not matter."""
    if not count:
        return []
    draws = np.random.default_rng(seed).normal(size=((count + 1) // 2, problem.start.shape[1]))
    return [sign * draw for draw in draws for sign in (1, -1)][:count]


@attrs.frozen(eq=False)
class TryStart(Retry[NodeProblem]):
    """Solve every sample from a further start, and keep the lower minimum."""

    solver: NodeSolver
    direction: Array
    expand: _Expand = NodeProblem.expand

    def select(self, verifier: Verifier[NodeProblem], found: AnyVerified) -> Array:
        return np.ones(len(found.code), bool)

    def run(self, verifier: Verifier[NodeProblem], reached: Array) -> AnyVerified:
        return _solve_from(verifier, _move_start(verifier.problem, self.direction, self.expand), self.solver)

    def prefer(self, other: AnyVerified, found: AnyVerified, samples: Array) -> Array:
        best = found.objective[samples]
        # A tie, as between mirror images, goes to the earlier start.
        is_lower = other.objective < best - tol.TIE * np.abs(best) - tol.TINY
        preferred: Array = other.ok & (is_lower | ~found.ok[samples])
        return preferred


@attrs.frozen(eq=False)
class LeaveSaddle(Retry[NodeProblem]):
    """Symmetry can lead a descent method to a saddle, from which a small step in a random direction escapes."""

    solver: str
    direction: Array
    expand: _Expand = NodeProblem.expand

    def select(self, verifier: Verifier[NodeProblem], found: AnyVerified) -> Array:
        start = verifier.problem.start
        # A start that is a saddle itself is the user's to mend.
        has_moved = (found.point[:, : start.shape[1]] != start).any(axis=1)
        selected: Array = (found.code == Status.NOT_A_MINIMUM) & has_moved
        return selected

    def run(self, verifier: Verifier[NodeProblem], reached: Array) -> AnyVerified:
        elsewhere = _move_start(attrs.evolve(verifier.problem, start=reached), self.direction, self.expand)
        return _solve_from(verifier, reached + _SADDLE_NUDGE * (elsewhere - reached), resolve_solver(self.solver))


@attrs.frozen
class TryOtherUnits(Retry[NodeProblem]):
    """Solve in units that even out the problem at its start. A solver's safeguards expect variables of one size."""

    solver: str

    def run(self, verifier: Verifier[NodeProblem], reached: Array) -> AnyVerified:
        scaled = _ScaledProblem.of(verifier.problem)
        found = attrs.evolve(verifier, problem=scaled).solve_with(resolve_solver(self.solver))
        restore_units(found, scaled.units)
        # Those units shrink a far answer, and with it a conflict between its constraints.
        u = found.point[:, : scaled.units.shape[1]]
        local = verifier.problem.expand(u, verifier.problem.no_multipliers())
        found.code[~is_feasible(local, u, scaled.equalities)] = Status.NOT_CONVERGED
        return found


@attrs.frozen
class Refine(Retry[NodeProblem]):
    """Go on by refinement. One line search for all variables stalls if their sizes differ by many powers of ten.

    Only the samples whose residual is at least `min_residual` are tried.
    """

    min_residual: float = 0.0

    def select(self, verifier: Verifier[NodeProblem], found: AnyVerified) -> Array:
        stalled: Array = (found.code == Status.NOT_CONVERGED) & np.isfinite(found.objective)
        stalled &= found.residual >= self.min_residual
        return stalled

    def run(self, verifier: Verifier[NodeProblem], reached: Array) -> AnyVerified:
        problem = verifier.problem
        refined = refine(problem, KKTPoint.measure(problem, reached, problem.no_multipliers()))
        return verifier.verify(Attempt(refined.u, refined.multipliers))


def _solve_from(verifier: Verifier[NodeProblem], start: Array, solver: NodeSolver) -> AnyVerified:
    return attrs.evolve(verifier, problem=attrs.evolve(verifier.problem, start=start)).solve_with(solver)


def _move_start(problem: NodeProblem, direction: Array, expand: _Expand) -> Array:
    """The start moved along `direction` by about twice its size, or less if the functions are not finite there."""
    size = np.maximum(np.abs(problem.start).max(axis=1, keepdims=True), 1)
    offset = np.minimum(2 * size, problem.upper - problem.lower) * direction
    for _ in range(_MAX_HALVINGS):
        start: Array = np.clip(problem.start + offset, problem.lower, problem.upper)
        local = expand(problem, start, problem.no_multipliers())
        finite = np.isfinite(local.objective + local.gradient.sum(axis=1) + local.constraints.sum(axis=1))
        if finite.all():
            break
        offset = np.where(finite[:, None], offset, offset / 2)
    return start


@attrs.frozen(eq=False)
class _ScaledProblem(NodeProblem):
    """`original` in the variables u / `units`."""

    original: NodeProblem
    units: Array

    @classmethod
    def of(cls, problem: NodeProblem) -> Self:
        local = problem.expand(problem.start, problem.no_multipliers())
        if problem.quadratic:  # It came with its curvature evened out, which may have upset its constraints.
            units = units_from_constraints(local.jacobian)
        else:
            units = variable_units(local.hessian, local.jacobian)
        # The start has unit size in them or, if it is zero, a Newton step does.
        start_size = np.abs(problem.start / units).max(axis=1, keepdims=True)
        step_size = 1.0 if problem.quadratic else np.abs(local.gradient * units).max(axis=1, keepdims=True)
        units = nearest_power_of_two(units * one_if_zero(np.where(start_size > 0, start_size, step_size)))
        points = problem.start / units, problem.lower / units, problem.upper / units
        return cls(*points, problem.constraints, problem.equalities, problem, units)

    @property
    def quadratic(self) -> bool:
        return self.original.quadratic

    def take(self, samples: Array) -> Self:
        return self.narrow(samples, original=self.original.take(samples), units=self.units[samples])

    def evaluate(self, u: Array, multipliers: Array) -> Expansion:
        local = self.original.expand(u * self.units, multipliers)
        columns = self.units[:, None]
        hessian = local.hessian * columns * columns.mT
        return Expansion(
            local.objective, local.gradient * self.units, local.constraints, local.jacobian * columns, hessian
        )
