"""Inverts batches of square matrices, some of which may be singular."""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.node_solvers.compiled import inner, kernel, on_all_cores
from karush.plugins.node_solvers.dense import add_multiple, largest, set_multiple

_LARGEST_INVERSE = 1e11


def invert(matrices: Array, units: Array) -> tuple[Array, Array]:
    """Each matrix's inverse, or pseudo-inverse in the given units, and the unknowns that it leaves undetermined."""
    inverses, loose, done = np.empty_like(matrices), np.zeros(units.shape, bool), np.zeros(len(units), bool)
    size = units.shape[1]
    on_all_cores(_invert_regular, len(units), size**3, matrices, units, inverses, loose, done, scratch=[size, size])
    for sample in np.flatnonzero(~done):
        matrix = np.nan_to_num(matrices[sample] * units[sample], posinf=0, neginf=0)
        rows = np.abs(matrix).max(axis=1) + 1e-300
        left, singular, right = np.linalg.svd(matrix / rows[:, None])
        kept = singular * _LARGEST_INVERSE > singular[0]
        inverses[sample] = (
            right[kept].T / singular[kept] @ (left[:, kept].T * (rows > 1e-300) / rows) * units[sample, :, None]
        )
        loose[sample] = np.linalg.norm(right[~kept], axis=0) > 1e-6
    return inverses, loose


@kernel
def _invert_regular(first: int, last: int, *batch: Any) -> None:
    matrices, units, inverses, loose, done, swaps, rows = batch
    swaps = swaps.view(np.int64)
    for b in range(first, last):
        _equilibrate(matrices[b], units[b], inverses[b], rows, loose[b])
        done[b] = (
            _gauss_jordan(inverses[b], swaps) and largest(inverses[b].reshape(-1), inverses[b].size) < _LARGEST_INVERSE
        )
        for i in range(len(rows)):
            for j in range(len(rows)):
                inverses[b, i, j] *= units[b, i] * rows[j]


@inner
def _equilibrate(matrix: Array, units: Array, scaled: Array, rows: Array, unused: Array) -> None:
    """An unknown that is in no equation, as is cvxpy's bound on a slack norm, is pinned where it stands."""
    for j in range(len(rows)):
        unused[j] = True
    for i in range(len(rows)):
        for j in range(len(rows)):
            scaled[i, j] = matrix[i, j] * units[j]
            unused[j] &= matrix[i, j] == 0
        rows[i] = 1 / (largest(scaled[i], len(rows)) or 1.0)
        set_multiple(scaled[i], rows[i], scaled[i], len(rows))
    for j in range(len(rows)):
        scaled[j, j] += unused[j]


@inner
def _gauss_jordan(matrix: Array, swaps: Array) -> bool:
    """Invert in place. Unlike LAPACK it skips zeros, of which slack constraints bring many, and it can say no."""
    size = len(matrix)
    for k in range(size):
        swaps[k] = k
        for i in range(k + 1, size):
            swaps[k] = i if abs(matrix[i, k]) > abs(matrix[swaps[k], k]) else swaps[k]
        row, other, pivot = matrix[k], matrix[swaps[k]], matrix[swaps[k], k]
        if not abs(pivot) * _LARGEST_INVERSE > 1:
            return False
        for j in range(size if swaps[k] != k else 0):
            row[j], other[j] = other[j], row[j]
        row[k] = 1.0
        set_multiple(row, 1 / pivot, row, size)
        for i in range(size):
            if i != k and matrix[i, k] != 0:
                weight, matrix[i, k] = matrix[i, k], 0.0
                add_multiple(matrix[i], -weight, row, size)
    for i in range(size):
        for k in range(size - 1, -1, -1):
            matrix[i, k], matrix[i, swaps[k]] = matrix[i, swaps[k]], matrix[i, k]
    return True
