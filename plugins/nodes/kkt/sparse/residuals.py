"""The residual K z - right of a sparse KKT system, with the size of each row's terms, in one pass over the matrix.

Iterative refinement asks for it at every step. As in `kkt_residual`, a row whose own terms vanish is measured against a
share of the largest ones.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.tolerances import RESIDUAL_FLOOR, RIGHT_SIDE_FLOOR, TINY
from karush.toolkit.jit.kernels import kernel, with_formula


class CompressedRows(NamedTuple):
    """K, in which no row is empty. Its first `variables` rows are those of u."""

    starts: Array
    columns: Array
    entries: Array
    variables: int


class Residuals(NamedTuple):
    """With an entry for each row."""

    values: Array
    kept_values: Array
    """The same, with zeros for the rows that are not kept."""
    scales: Array


def _formula(matrix: CompressedRows, z: Array, right: Array, kept: Array, out: Residuals) -> float:
    size = matrix.variables
    terms = matrix.entries * z[matrix.columns]
    out.values[:] = np.add.reduceat(terms, matrix.starts[:-1]) - right
    out.kept_values[:] = np.where(kept, out.values, 0)
    out.scales[:] = np.add.reduceat(np.abs(terms), matrix.starts[:-1]) + np.abs(right)
    floor = RIGHT_SIDE_FLOOR * (np.abs(right).max(where=kept, initial=0) or np.abs(z).max()) + TINY
    out.scales[:size] += RESIDUAL_FLOOR * out.scales[:size].max() + floor
    out.scales[size:] += RESIDUAL_FLOOR * np.abs(z[:size]).max() + floor
    return float((np.abs(out.kept_values) / out.scales).max())


@kernel
@with_formula(_formula)
def measure_residuals(matrix: CompressedRows, z: Array, right: Array, kept: Array, out: Residuals) -> float:
    """Fill in `out`, and return the largest share of its scale in a row that is kept. It is NaN if any of them is."""
    largest_right = 0.0
    largest_z = 0.0
    largest_u = 0.0
    largest_gradient = 0.0
    for row in range(len(z)):
        value = -right[row]
        scale = abs(right[row])
        # An unsigned index spares Numba the test for a negative one.
        for k in range(np.uint64(matrix.starts[row]), np.uint64(matrix.starts[row + 1])):
            term = matrix.entries[k] * z[np.uint64(matrix.columns[k])]
            value += term
            scale += abs(term)
        out.values[row] = value
        out.kept_values[row] = value if kept[row] else 0.0
        out.scales[row] = scale
        largest_z = max(largest_z, abs(z[row]))
        if kept[row]:
            largest_right = max(largest_right, abs(right[row]))
        if row < matrix.variables:
            largest_u = largest_z
            largest_gradient = max(largest_gradient, scale)

    floor = RIGHT_SIDE_FLOOR * (largest_right or largest_z) + TINY
    error = 0.0
    for row in range(len(z)):
        out.scales[row] += RESIDUAL_FLOOR * (largest_gradient if row < matrix.variables else largest_u) + floor
        share = abs(out.kept_values[row]) / out.scales[row]
        if share > error or np.isnan(share):
            error = share
    return error
