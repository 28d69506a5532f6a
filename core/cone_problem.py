"""The cone programs that `Convex` gives a node solver. Their matrices are sparse, with dense copies on request."""

from functools import cached_property
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import NodeProblem, take_rows


@attrs.frozen(eq=False)
class SparseMatrices:
    """A matrix for each sample, on one pattern. Its entries are listed once each, by column and then by row.

    Attributes:
        rows: The row of each entry.
        columns: The column of each entry.
        shape: The shape of one matrix.
        values: The shape is (samples, entries), or (1, entries) if all samples share the matrix.
    """

    rows: Array
    columns: Array
    shape: tuple[int, int]
    values: Array

    def with_values(self, values: Array) -> "SparseMatrices":
        """Other matrices on the same pattern."""
        return SparseMatrices(self.rows, self.columns, self.shape, np.ascontiguousarray(values))

    def take(self, samples: Array) -> "SparseMatrices":
        """The matrices of the samples with these indices."""
        return self.with_values(take_rows(self.values, samples))

    def column_starts(self) -> Array:
        """With `rows` and a row of `values`, this makes a matrix in compressed sparse column format."""
        return np.searchsorted(self.columns, np.arange(self.shape[1] + 1))

    def to_dense(self) -> Array:
        """A matrix for each row of `values`."""
        height, width = self.shape
        dense = np.zeros((len(self.values), height * width))
        dense[:, self.rows * width + self.columns] = self.values
        return dense.reshape(len(dense), height, width)


def _as_sparse(matrices: SparseMatrices | Array) -> SparseMatrices:
    if isinstance(matrices, SparseMatrices):
        return matrices
    columns, rows = map(np.ascontiguousarray, np.nonzero(matrices.any(axis=0).T))
    _, height, width = matrices.shape
    return SparseMatrices(rows, columns, (height, width), np.ascontiguousarray(matrices[:, rows, columns], float))


@attrs.frozen(cache_hash=True)
class ConeSizes:
    """The cones of a `ConeProblem`, in the order of its rows.

    Attributes:
        zero: The number of equalities.
        nonnegative: The number of inequalities.
        second_order: The length of each cone s[0] >= |s[1:]|.
        semidefinite: The side of each matrix. Its rows list the upper triangle by columns, times √2 off the diagonal.
        exponential: The number of cones (a, b, c) with b exp(a / b) <= c.
        power: The exponent t of each cone (a, b, c) with a^t b^(1 - t) >= |c|.
    """

    zero: int = 0
    nonnegative: int = 0
    second_order: tuple[int, ...] = attrs.field(default=(), converter=tuple)
    semidefinite: tuple[int, ...] = attrs.field(default=(), converter=tuple)
    exponential: int = 0
    power: tuple[float, ...] = attrs.field(default=(), converter=tuple)

    @property
    def linear(self) -> int:
        """The number of equalities and inequalities."""
        return self.zero + self.nonnegative

    @cached_property
    def rows(self) -> int:
        """The number of rows in all cones."""
        triangles = sum(side * (side + 1) // 2 for side in self.semidefinite)
        return self.linear + sum(self.second_order) + triangles + 3 * (self.exponential + len(self.power))

    @cached_property
    def blocks(self) -> list[tuple[str, Array]]:
        """The kind and the rows, of the shape (cones, length), for each group of cones of one kind and length."""
        sides = np.array(self.semidefinite, int)
        lengths_by_kind = {
            "zero": np.ones(self.zero, int),
            "nonnegative": np.ones(self.nonnegative, int),
            "second_order": np.array(self.second_order, int),
            "semidefinite": sides * (sides + 1) // 2,
            "exponential": np.full(self.exponential, 3),
            "power": np.full(len(self.power), 3),
        }
        blocks = []
        row = 0
        for kind, lengths in lengths_by_kind.items():
            firsts = row + lengths.cumsum() - lengths
            for length in np.unique(lengths):
                blocks.append((kind, np.add.outer(firsts[lengths == length], np.arange(length))))
            row += lengths.sum()
        return blocks

    def lower_triangle_order(self) -> Array:
        """The rows in the order that lists each semidefinite cone's lower triangle by columns, as SCS wants them."""
        order = np.arange(self.rows)
        first = self.linear + sum(self.second_order)
        for side in self.semidefinite:
            rows, columns = np.triu_indices(side)
            order[first : first + len(rows)] = first + columns * (columns + 1) // 2 + rows
            first += len(rows)
        return order


@attrs.frozen(eq=False)
class ConeProblem:
    """For each sample, minimise xᵀP x / 2 + cᵀx with b - A x in the cones.

    The multipliers y lie in the dual cones, and P x + c + Aᵀy = 0 at the answer.

    Attributes:
        hessian: P, which is symmetric and positive semidefinite. Both of its triangles are stored.
        c: The shape is (samples, variables).
        matrix: A.
        b: The shape is (samples, rows).
        cones: The cone that each row belongs to.

    Example:
        >>> import numpy as np
        >>> at_least_one = {"A": -np.ones((1, 1, 1)), "b": -np.ones((1, 1)), "cones": ConeSizes(nonnegative=1)}
        >>> problem = ConeProblem(P=np.ones((1, 1, 1)), c=np.zeros((1, 1)), **at_least_one)
        >>> problem.matrix.values.tolist(), problem.cones.rows
        ([[-1.0]], 1)
    """

    hessian: SparseMatrices = attrs.field(alias="P", converter=_as_sparse)
    c: Array
    matrix: SparseMatrices = attrs.field(alias="A", converter=_as_sparse)
    b: Array
    cones: ConeSizes

    @classmethod
    def of_quadratic(cls, problem: NodeProblem) -> Self:
        """The cone program of a problem that is `quadratic`, with the same variables and multipliers."""
        at_zero = problem.expand(np.zeros_like(problem.start), problem.no_multipliers())
        return cls(
            P=at_zero.hessian,
            c=np.broadcast_to(at_zero.gradient, problem.start.shape),
            A=at_zero.jacobian,
            b=np.broadcast_to(-at_zero.constraints, (len(problem.start), problem.constraints)),
            cones=ConeSizes(problem.equalities, problem.constraints - problem.equalities),
        )

    @cached_property
    def P(self) -> Array:
        """A dense copy of `hessian`, of the shape (samples, variables, variables)."""
        return np.broadcast_to(self.hessian.to_dense(), (len(self.c), *self.hessian.shape))

    @cached_property
    def A(self) -> Array:
        """A dense copy of `matrix`, of the shape (samples, rows, variables)."""
        return np.broadcast_to(self.matrix.to_dense(), (len(self.c), *self.matrix.shape))

    def take(self, samples: Array) -> "ConeProblem":
        """The problems of the samples with these indices."""
        hessian = self.hessian.take(samples)
        return ConeProblem(hessian, self.c[samples], self.matrix.take(samples), self.b[samples], self.cones)

    @cached_property
    def units(self) -> tuple[Array, Array]:
        """The size of the objective, of the shape (samples, 1), and of each row, which is the same within a cone.

        A solver whose tolerances are absolute should divide by these.
        """
        curvature = np.abs(self.hessian.values).max(axis=1, initial=0)
        objective_size = np.maximum(curvature, np.abs(self.c).max(axis=1))[:, None]
        values = self.matrix.values
        row_sizes = np.zeros((len(values), self.cones.rows))
        places = np.add.outer(np.arange(len(values)) * self.cones.rows, self.matrix.rows)
        np.maximum.at(row_sizes.reshape(-1), places.ravel(), np.abs(values).ravel())
        for _, rows in self.cones.blocks:
            if rows.shape[1] > 1:
                row_sizes[:, rows] = row_sizes[:, rows].max(axis=2, keepdims=True)
        row_sizes = np.where(row_sizes > 0, row_sizes, np.ones(self.b.shape))
        return np.where(objective_size > 0, objective_size, 1), row_sizes
