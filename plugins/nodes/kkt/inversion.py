"""Inverts batches of square matrices, some of which may be singular."""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import add_multiple, add_rows, clear, largest, set_multiple, weigh
from karush.toolkit.jit.kernels import inlined, inner, kernel, on_all_cores

_LARGEST_INVERSE = 1e11
_PANEL = 12


def invert(matrices: Array, units: Array) -> tuple[Array, Array]:
    """Each matrix's inverse, or pseudo-inverse in the given units, and the unknowns that it leaves undetermined."""
    inverses, loose, done = np.empty_like(matrices), np.zeros(units.shape, bool), np.zeros(len(units), bool)
    size = units.shape[1]
    scratch = size, size, (size, _PANEL), (_PANEL, size)
    on_all_cores(_invert_regular, len(units), size**3, matrices, units, inverses, loose, done, scratch=scratch)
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
    matrices, units, inverses, loose, done, rows, swaps, panel, pivots = batch
    for b in range(first, last):
        inverse, size = inverses[b], len(rows)
        _equilibrate(matrices[b], units[b], inverse, rows, loose[b])
        done[b] = _gauss_jordan(inverse, swaps.view(np.int64), panel, pivots)
        for i in range(size):
            done[b] &= largest(inverse[i], size) < _LARGEST_INVERSE
            for j in range(size):
                inverse[i, j] *= units[b, i] * rows[j]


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
def _gauss_jordan(matrix: Array, swaps: Array, panel: Array, pivots: Array) -> bool:
    """Invert in place, a panel of columns at a time. Unlike LAPACK it skips zeros, and it can say no.

    It begins with the last columns: those of the multipliers, which are sparse.
    """
    size = len(matrix)
    for stop in range(size, 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        width = stop - start
        for i in range(size):
            set_multiple(panel[i], 1.0, matrix[i, start:], width)
            clear(matrix[i, start:], width)
        for k in range(stop - 1, start - 1, -1):
            swaps[k] = _choose_pivot(panel[:, k - start], k)
            if not abs(panel[swaps[k], k - start]) * _LARGEST_INVERSE > 1:
                return False
            if swaps[k] != k:
                _swap(panel[k], panel[swaps[k]])
                _swap(matrix[k], matrix[swaps[k]])
            _eliminate(panel, k, k - start, width)
        for k in range(width):
            set_multiple(pivots[k], 1.0, matrix[start + k], size)
            clear(matrix[start + k], size)
        for i in range(size):
            if weigh(panel[i], panel[i], width)[1] != 0:
                add_rows(matrix[i], 1.0, panel[i, :width], pivots, size if width < size else 0, 0)
                set_multiple(matrix[i, start:], 1.0, panel[i], width)
    for k in range(size):
        for i in range(size if swaps[k] != k else 0):
            matrix[i, k], matrix[i, swaps[k]] = matrix[i, swaps[k]], matrix[i, k]
    return True


@inlined
def _choose_pivot(column: Array, k: int) -> int:
    """The diagonal keeps the zeros, so it gives way only to a much larger entry."""
    best, size = k, 10 * abs(column[k])
    for i in range(k):
        if abs(column[i]) > size:
            best, size = i, abs(column[i])
    return best


@inlined
def _swap(a: Array, b: Array) -> None:
    for j in range(len(a)):
        a[j], b[j] = b[j], a[j]


@inlined
def _eliminate(panel: Array, row: int, column: int, width: int) -> None:
    pivot, panel[row, column] = panel[row, column], 1.0
    set_multiple(panel[row], 1 / pivot, panel[row], width)
    for i in range(len(panel)):
        weight = panel[i, column]
        if i != row and weight != 0:
            add_multiple(panel[i], -weight, panel[row], width)
            panel[i, column] = -weight * panel[row, column]
