"""The Jacobian of a cone program's optimality conditions, as a sparse matrix whose pattern is worked out once.

If the cones' equations have the Jacobians S in the slack and Y in the multiplier, it is [[P, Aᵀ], [-S A, Y]].
"""

import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem, SparseMatrices
from karush.plugins.nodes.conic.cones import cone_blocks
from karush.plugins.nodes.conic.linear_systems import ColumnOrder
from karush.plugins.nodes.conic.products import ONE, BilinearMap


class JacobianPattern:
    """Serves every problem with the patterns and the cones of `problem`. The whole diagonal is stored."""

    def __init__(self, problem: ConeProblem) -> None:
        P = problem.hessian
        A = problem.matrix
        size = problem.c.shape[1]
        self.width = size + problem.cones.rows
        self.column_order = ColumnOrder()
        cone_rows, cone_columns = _cone_pattern(problem)
        of_s, of_a = _matching_pairs(cone_columns, A.rows)
        diagonal = np.arange(self.width)
        blocks = [
            (P.rows, P.columns),
            (A.columns, size + A.rows),
            (size + cone_rows[of_s], A.columns[of_a]),
            (size + cone_rows, size + cone_columns),
            (diagonal, diagonal),
        ]
        keys = [columns * self.width + rows for rows, columns in blocks]
        entries, places = np.unique(np.concatenate(keys), return_inverse=True)
        self._columns, self._rows = np.divmod(entries, self.width)
        in_p, in_a, in_product, in_y, _ = np.split(places, np.cumsum([len(each) for each in keys[:-1]]))
        self._from_p = _copy_to(in_p)
        self._from_a = _copy_to(in_a)
        self._from_y = _copy_to(in_y)
        self._from_product = BilinearMap(in_product, of_s, of_a, np.full(len(of_s), -1.0))
        self._transposed_s = BilinearMap(cone_columns, np.arange(len(cone_rows)), cone_rows, np.ones(len(cone_rows)))

    def assemble(self, problem: ConeProblem, in_s: Array, in_y: Array) -> SparseMatrices:
        """`in_s` and `in_y` have the entries of S and Y, block by block."""
        values = np.zeros((len(in_s), len(self._rows)))
        self._from_p.add_to(values, problem.hessian.values, ONE)
        self._from_a.add_to(values, problem.matrix.values, ONE)
        self._from_y.add_to(values, in_y, ONE)
        self._from_product.add_to(values, in_s, problem.matrix.values)
        return SparseMatrices(self._rows, self._columns, (self.width, self.width), values)

    def pull_back_to_slacks(self, in_s: Array, weights: Array) -> Array:
        """Sᵀ times the weights of the cones' equations."""
        result = np.zeros(weights.shape)
        self._transposed_s.add_to(result, in_s, weights)
        return result


def _cone_pattern(problem: ConeProblem) -> tuple[Array, Array]:
    """The rows and the columns of the entries of S and Y."""
    rows = [np.zeros(0, int)]
    columns = [np.zeros(0, int)]
    for cone, block in cone_blocks(problem.cones):
        own_rows, own_columns = cone.pattern(block.shape[1])
        rows.append(block[:, own_rows].ravel())
        columns.append(block[:, own_columns].ravel())
    return np.concatenate(rows), np.concatenate(columns)


def _matching_pairs(left: Array, right: Array) -> tuple[Array, Array]:
    """All i and j with left[i] == right[j]."""
    order = np.argsort(right, kind="stable")
    firsts = np.searchsorted(right[order], left)
    counts = np.searchsorted(right[order], left, side="right") - firsts
    of_left = np.repeat(np.arange(len(left)), counts)
    ranks = np.arange(len(of_left)) - (counts.cumsum() - counts)[of_left]
    return of_left, order[firsts[of_left] + ranks]


def _copy_to(places: Array) -> BilinearMap:
    return BilinearMap(places, np.arange(len(places)), np.zeros_like(places), np.ones(len(places)))
