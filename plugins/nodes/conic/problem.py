"""The problem that a `Convex` node hands to its solver."""

from functools import cached_property
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver


@attrs.frozen
class ConeSizes:
    """Cones, in this order. A semidefinite one lists its upper triangle by columns, times √2 off the diagonal."""

    zero: int = 0
    nonnegative: int = 0
    second_order: tuple[int, ...] = ()
    semidefinite: tuple[int, ...] = ()
    exponential: int = 0

    @cached_property
    def blocks(self) -> list[tuple[str, Array]]:
        """The kind and the rows, of the shape (cones, length), for each group of cones of one kind and length."""
        cones = [("zero", 1)] * self.zero + [("nonnegative", 1)] * self.nonnegative
        cones += [("second_order", length) for length in self.second_order]
        cones += [("semidefinite", side * (side + 1) // 2) for side in self.semidefinite]
        cones += [("exponential", 3)] * self.exponential
        starts: dict[tuple[str, int], list[int]] = {}
        row = 0
        for cone in cones:
            starts.setdefault(cone, []).append(row)
            row += cone[1]
        return [(kind, np.add.outer(firsts, np.arange(length))) for (kind, length), firsts in starts.items()]

    def lower_triangle_order(self) -> Array:
        """The rows in the order that lists each semidefinite cone's lower triangle by columns."""
        order = list(range(self.zero + self.nonnegative + sum(self.second_order)))
        for side in self.semidefinite:
            rows, columns = np.triu_indices(side)
            order += list(len(order) + columns * (columns + 1) // 2 + rows)
        return np.array([*order, *range(len(order), len(order) + 3 * self.exponential)])


@attrs.frozen(eq=False)
class ConeProblem:
    """For each sample, minimise xᵀP x / 2 + cᵀx with b - A x in the cones. Every array has a row for each sample."""

    P: Array
    c: Array
    A: Array
    b: Array
    cones: ConeSizes

    @classmethod
    def of_quadratic(cls, problem: NodeProblem) -> Self:
        _, *arrays = problem.expand(np.zeros_like(problem.start), problem.no_multipliers()).arrays
        c, values, jacobian, hessian = (np.broadcast_to(x, (len(problem.start), *x.shape[1:])) for x in arrays)
        return cls(
            hessian, c, jacobian, -values, ConeSizes(problem.equalities, problem.constraints - problem.equalities)
        )

    def take(self, samples: Array) -> "ConeProblem":
        return ConeProblem(self.P[samples], self.c[samples], self.A[samples], self.b[samples], self.cones)

    @cached_property
    def units(self) -> tuple[Array, Array]:
        """The size of the objective, of the shape (samples, 1), and of each row, which is the same within a cone."""
        weight = np.maximum(np.abs(self.P).max(axis=(1, 2)), np.abs(self.c).max(axis=1))[:, None]
        lengths = np.abs(self.A).max(axis=2)
        for _, rows in self.cones.blocks:
            lengths[:, rows] = lengths[:, rows].max(axis=2, keepdims=True)
        return np.where(weight > 0, weight, 1), np.where(lengths > 0, lengths, 1)


@attrs.frozen
class Rescaled(NodeSolver):
    """`solver`, with x measured in units of the farthest limit. Conic solvers expect an answer of about unit size."""

    solver: NodeSolver

    def supports(self, problem: object) -> bool:
        return isinstance(problem, ConeProblem)

    def solve(self, problem: ConeProblem) -> Attempt:
        reach = np.abs(problem.b / problem.units[1]).max(axis=1, keepdims=True, initial=1)
        found = self.solver.solve(attrs.evolve(problem, P=problem.P * reach[..., None], b=problem.b / reach))
        return attrs.evolve(found, value=found.value * reach)
