"""Solves problems whose constraints conflict only because their data were rounded to float32.

Ten weights of at least float32(0.1) cannot sum to one. The limits are moved, by no more than their rounding, to where
the constraints just meet.
"""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import Expansion, NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.fallback import Retry, Verifier, resolve_solver
from karush.plugins.nodes.kkt.feasibility import linear_rows_conflict
from karush.plugins.nodes.kkt.smooth.diagnosis import expand_at
from karush.plugins.nodes.kkt.verified import AnyVerified
from karush.toolkit.nodes import vecmat

_MAX_SHIFT = 2 * tol.FLOAT32_ROUNDING
"""Both a constraint's row and its limit were rounded."""


@attrs.frozen
class Reconcile(Retry[NodeProblem]):
    """Solve again, from where the search ended, with the conflict there taken out of the limits."""

    solver: str

    def select(self, verifier: Verifier[NodeProblem], found: AnyVerified) -> Array:
        selected = ~found.ok
        (samples,) = selected.nonzero()
        if not len(samples):
            return selected
        reached = found.point[samples, : verifier.problem.start.shape[1]]
        _, conflicts = _spread_conflict(verifier.problem.take(samples), reached)
        selected[samples] = (conflicts > tol.FLOAT64_ROUNDING) & (conflicts < _MAX_SHIFT)
        for sample, u in zip(samples, reached, strict=True):
            if selected[sample]:
                # Far enough out, any conflict is within the rounding of u, so the data are tested without it.
                one = verifier.problem.take(np.array([sample]))
                jacobian = expand_at(one, u).jacobian[0]
                selected[sample] = not linear_rows_conflict(one, jacobian, rounding=2 * _MAX_SHIFT)
        return selected

    def run(self, verifier: Verifier[NodeProblem], reached: Array) -> AnyVerified:
        problem = verifier.problem
        offsets, _ = _spread_conflict(problem, reached)
        sizes = problem.constraints, problem.equalities
        shifted = _ShiftedProblem(reached, problem.lower, problem.upper, *sizes, problem, offsets)
        return attrs.evolve(verifier, problem=shifted).solve_with(resolve_solver(self.solver))


def _spread_conflict(problem: NodeProblem, u: Array) -> tuple[Array, Array]:
    """The least changes of the limits that let the constraints near u meet, and each sample's largest relative one."""
    local = problem.expand(u, problem.no_multipliers())
    sizes = np.abs(u) + tol.RECONCILE_FLOOR * np.abs(u).max(axis=1, keepdims=True) + tol.NEGLIGIBLE
    scales = vecmat(sizes, np.abs(local.jacobian).mT) + tol.TINY
    errors = local.constraints / scales
    meeting = (errors > -tol.FLOAT32_ROUNDING) | (np.arange(problem.constraints) < problem.equalities)
    errors = np.where(meeting, errors, 0)
    rows = np.where(meeting[..., None], local.jacobian * sizes[:, None] / scales[..., None], 0)
    rows = np.nan_to_num(rows, posinf=0, neginf=0)
    # The part that a step in u could remove is no conflict.
    errors -= (rows @ (np.linalg.pinv(rows, rtol=1 / tol.MAX_INVERSE) @ errors[..., None]))[..., 0]
    return errors * scales, np.abs(errors).max(axis=1)


@attrs.frozen(eq=False)
class _ShiftedProblem(NodeProblem):
    """`original` with `offsets` taken from its constraints."""

    original: NodeProblem
    offsets: Array

    @property
    def quadratic(self) -> bool:
        return self.original.quadratic

    def take(self, samples: Array) -> Self:
        return self.narrow(samples, original=self.original.take(samples), offsets=self.offsets[samples])

    def evaluate(self, u: Array, multipliers: Array) -> Expansion:
        local = self.original.expand(u, multipliers)
        return attrs.evolve(local, constraints=local.constraints - self.offsets)
