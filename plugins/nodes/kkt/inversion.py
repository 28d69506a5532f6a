"""Inverts batches of square matrices, some of which may be singular.

A regular matrix is inverted by blocked Gauss-Jordan elimination. Unlike LAPACK it skips zeros, of which a KKT matrix is
mostly made: with `np.linalg.inv`, a whole `Convex` call takes 1.4 to 2 times as long. The others get an SVD.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import abs_dot, add_multiple, add_rows, clear, max_abs, set_multiple
from karush.plugins.nodes.kkt.scaling import one_if_zero
from karush.plugins.nodes.kkt.tolerances import MAX_INVERSE, NULL_COMPONENT, TINY
from karush.toolkit.jit.kernels import inlined, inner, kernel, run_on_all_cores, with_formula

_PANEL_WIDTH = 12
_POWER_STEPS = 3
_PIVOT_THRESHOLD = 10.0
"""A diagonal pivot keeps the zeros, so it gives way only to an entry that is this much larger."""


class Inverses(NamedTuple):
    matrices: Array
    """(samples, size, size): the inverse, or the pseudo-inverse in the given units."""
    undetermined: Array
    """(samples, size): the unknowns that the equations leave free."""
    regular: Array
    """(samples,): whether elimination succeeded."""


class _Workspace(NamedTuple):
    row_scales: Array
    pivot_rows: Array
    """The row that was swapped into each place."""
    panel: Array
    """The columns that are being eliminated."""
    panel_rows: Array
    """A copy of their pivots' rows."""


def invert(matrices: Array, units: Array, trust_small_entries: bool = False) -> Inverses:
    """Invert each matrix, with its unknowns measured in `units`, of the shape (samples, size).

    `trust_small_entries` says that no entry is mere rounding, so a matrix counts as regular if it is in any units.
    """
    samples, size = units.shape
    inverses = Inverses(np.empty_like(matrices), np.zeros(units.shape, bool), np.zeros(samples, bool))

    def invert_range(first: int, last: int) -> None:
        panels = np.empty((size, _PANEL_WIDTH)), np.empty((_PANEL_WIDTH, size))
        workspace = _Workspace(np.empty(size), np.empty(size, np.int64), *panels)
        _invert_regular(first, last, matrices, units, inverses, workspace)

    run_on_all_cores(invert_range, samples, size**3)
    if trust_small_entries and not inverses.regular.all():
        _invert_in_best_units(matrices, units, inverses)
    for sample in np.flatnonzero(~inverses.regular):
        inverses.matrices[sample], inverses.undetermined[sample] = _pseudo_invert(matrices[sample], units[sample])
    return inverses


def _invert_in_best_units(matrices: Array, units: Array, inverses: Inverses) -> None:
    """Invert the matrices that only seemed singular because of their units.

    The least condition number in any units is the spectral radius of |M⁻¹| |M|, and its eigenvector has those units:
    Bauer, "Optimally scaled matrices" (1963). A few steps of the power method bound the one and find the other.
    """
    for sample in np.flatnonzero(~inverses.regular):
        unused = ~matrices[sample].any(axis=0)
        matrix = matrices[sample] + np.diag(unused)
        best_units = units[sample]
        for _ in range(_POWER_STEPS):
            scaled = matrix * best_units
            row_sizes = np.abs(scaled).max(axis=1) + TINY
            scaled /= row_sizes[:, None]
            try:
                inverse = np.linalg.inv(scaled)
            except np.linalg.LinAlgError:
                break
            growth = np.abs(inverse) @ np.abs(scaled).sum(axis=1)
            if growth.max() < MAX_INVERSE:
                inverses.matrices[sample] = inverse * best_units[:, None] / row_sizes
                inverses.undetermined[sample] = unused
                inverses.regular[sample] = True
                break
            best_units = best_units * growth


def _pseudo_invert(matrix: Array, units: Array) -> tuple[Array, Array]:
    matrix = np.nan_to_num(matrix * units, posinf=0, neginf=0)
    row_sizes = np.abs(matrix).max(axis=1)
    row_scales = np.where(row_sizes > TINY, 1 / (row_sizes + TINY), 0)
    left, singular_values, right = np.linalg.svd(matrix * row_scales[:, None])
    kept = singular_values * MAX_INVERSE > singular_values[0]
    inverse = right[kept].T / singular_values[kept] @ left[:, kept].T
    undetermined = np.linalg.norm(right[~kept], axis=0) > NULL_COMPONENT
    return inverse * row_scales * units[:, None], undetermined


def _inverse_formula(first: int, last: int, matrices: Array, units: Array, out: Inverses, work: _Workspace) -> None:
    """What `_invert_regular` computes, by LAPACK."""
    for b in range(first, last):
        unused = ~matrices[b].any(axis=0)
        scaled = matrices[b] * units[b]
        row_scales = 1 / one_if_zero(np.abs(scaled).max(axis=1, initial=0))
        scaled *= row_scales[:, None]
        scaled[unused, unused] = 1.0
        out.undetermined[b] = unused
        with suppress(np.linalg.LinAlgError):
            inverse = np.linalg.inv(scaled)
            out.regular[b] = (np.abs(inverse) < MAX_INVERSE).all()
            out.matrices[b] = inverse * units[b, :, None] * row_scales


@kernel
@with_formula(_inverse_formula)
def _invert_regular(first: int, last: int, matrices: Array, units: Array, out: Inverses, work: _Workspace) -> None:
    size = units.shape[1]
    for b in range(first, last):
        inverse = out.matrices[b]
        _scale(matrices[b], units[b], inverse, work.row_scales, out.undetermined[b])
        regular = _gauss_jordan(inverse, work)
        for i in range(size):
            regular &= max_abs(inverse[i], size) < MAX_INVERSE
            for j in range(size):
                inverse[i, j] *= units[b, i] * work.row_scales[j]
        out.regular[b] = regular


@inner
def _scale(matrix: Array, units: Array, scaled: Array, row_scales: Array, unused: Array) -> None:
    """Scale the columns by `units` and the rows to a largest entry of one.

    An unknown that is in no equation, as is cvxpy's bound on a slack norm, is pinned by a one on the diagonal.
    """
    size = len(matrix)
    for j in range(size):
        unused[j] = True
    for i in range(size):
        for j in range(size):
            scaled[i, j] = matrix[i, j] * units[j]
            unused[j] &= matrix[i, j] == 0
        row_scales[i] = 1 / (max_abs(scaled[i], size) or 1.0)
        set_multiple(scaled[i], row_scales[i], scaled[i], size)
    for j in range(size):
        if unused[j]:
            scaled[j, j] = 1.0


@inner
def _gauss_jordan(matrix: Array, work: _Workspace) -> bool:
    """Invert in place, a panel of columns at a time. It begins with the last: the multipliers', which are sparse."""
    size = len(matrix)
    for stop in range(size, 0, -_PANEL_WIDTH):
        start = max(stop - _PANEL_WIDTH, 0)
        if not _eliminate_panel(matrix, start, stop, work):
            return False
        _apply_panel(matrix, start, stop, work)
    # Swapping the rows of a matrix swaps the columns of its inverse.
    for k in range(size):
        other = work.pivot_rows[k]
        if other != k:
            _swap(matrix[:, k], matrix[:, other])
    return True


@inlined
def _eliminate_panel(matrix: Array, start: int, stop: int, work: _Workspace) -> bool:
    """Move some columns into the panel, and eliminate within it. False if there is no pivot."""
    panel = work.panel
    width = stop - start
    for i in range(len(matrix)):
        set_multiple(panel[i], 1.0, matrix[i, start:], width)
        clear(matrix[i, start:], width)
    for k in range(stop - 1, start - 1, -1):
        pivot_row = _choose_pivot(panel[:, k - start], k)
        work.pivot_rows[k] = pivot_row
        if not abs(panel[pivot_row, k - start]) * MAX_INVERSE > 1:
            return False
        if pivot_row != k:
            _swap(panel[k], panel[pivot_row])
            _swap(matrix[k], matrix[pivot_row])
        _eliminate_column(panel, k, k - start, width)
    return True


@inlined
def _apply_panel(matrix: Array, start: int, stop: int, work: _Workspace) -> None:
    """Apply the panel's row operations to the other columns as one product, and move the panel back."""
    size = len(matrix)
    width = stop - start
    for k in range(width):
        set_multiple(work.panel_rows[k], 1.0, matrix[start + k], size)
        clear(matrix[start + k], size)
    for i in range(size):
        weights = work.panel[i]
        _, sum_of_sizes = abs_dot(weights, weights, width)
        if sum_of_sizes != 0:
            if width < size:
                add_rows(matrix[i], 1.0, weights[:width], work.panel_rows, size, 0)
            set_multiple(matrix[i, start:], 1.0, weights, width)


@inlined
def _choose_pivot(column: Array, diagonal: int) -> int:
    best = diagonal
    size_to_beat = _PIVOT_THRESHOLD * abs(column[diagonal])
    for i in range(diagonal):
        if abs(column[i]) > size_to_beat:
            best = i
            size_to_beat = abs(column[i])
    return best


@inlined
def _swap(a: Array, b: Array) -> None:
    for j in range(len(a)):
        a[j], b[j] = b[j], a[j]


@inlined
def _eliminate_column(panel: Array, row: int, column: int, width: int) -> None:
    """One step of Gauss-Jordan, in which the cleared column makes room for one of the inverse."""
    pivot = panel[row, column]
    panel[row, column] = 1.0
    set_multiple(panel[row], 1 / pivot, panel[row], width)
    for i in range(len(panel)):
        weight = panel[i, column]
        if i != row and weight != 0:
            add_multiple(panel[i], -weight, panel[row], width)
            panel[i, column] = -weight * panel[row, column]
