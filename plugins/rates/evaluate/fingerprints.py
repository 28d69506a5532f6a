"""Hashes by which a row is known again after it was saved with six decimals, or in another precision.

Each number is rounded to a grid before it is hashed. A coarse grid forgives more, and a fine one confuses fewer
distinct rows, so the grid is the coarsest that still tells the rows of the fit apart.
"""

import math
from typing import Any

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data import (
    Values,
    as_values,
    is_frame,
    key_hashes,
    map_lazily,
    map_once,
    named_columns,
    row_hashes,
    sample_positions,
    to_array,
)

_DECIMALS = 6
"""What "%f" keeps, and many exports with it. Rounding to it first gives a number and its export the same hash."""
_MIN_ROUNDED_SPREAD = 1e-3
"""If no column spreads more than this, six decimals would erase the table, so they are not applied."""
_LEVELS = (-5, -8, -11, -14, -17, -20)
"""The steps that are tried, as powers of 2 times a column's spread."""
_MAX_CHANCE_MATCHES = 1e-4
_COARSER = 8
"""The rows must stay apart on a grid this many times coarser, so that new rows are unlikely to meet them."""
_OFFSET = (math.sqrt(5) - 1) / 2
"""Keeps round numbers, which are common, away from the edges of the grid's cells."""
_MAX_SAMPLED_CELLS = 2**20
_MIN_ROWS_TO_SHOW_ROUNDING = 20
_FIRST_ROWS = 256
_MAX_MISSED_SHARE = 0.02
"""Rounding may move this share of a fit's rows to another cell of the grid before a table is refused for it."""
_TEXT_BITS = 20
"""Text becomes this many bits of its hash, which float32 holds exactly."""
_MISSING = -1e300
"""The cell of the grid for NaN, whose own bits may vary."""


@attrs.frozen(eq=False)
class Grid:
    steps: Array
    """One for each column. Each is a power of 2, and so is no row's value."""
    rounds_decimals: bool
    decimals: Array | None = None
    """For each column, how many decimals most rows of the fit have, up to six."""


def feature_numbers(x: Any) -> Values:
    """Any features as numbers, (n, columns). Text becomes a number that depends on that text alone."""
    if is_frame(x):
        return np.column_stack([feature_numbers(to_array(column)) for column in named_columns(x).values()])
    return map_lazily(_block_as_numbers, as_values(x))


def choose_grid(table: Values) -> Grid:
    """The coarsest grid that keeps the rows apart."""
    sample = _sample_of(table)
    low, high = np.quantile(sample, [0.1, 0.9], axis=0)
    varies = high > low
    spreads = 2.0 ** np.round(np.log2(np.where(varies, high - low, 1)))
    distinct_rows = _count_distinct(sample, spreads * 2.0 ** _LEVELS[-1])
    for level in _LEVELS:
        steps = spreads * 2.0**level
        is_sparse = len(table) * 2.0 ** (level * int(varies.sum())) <= _MAX_CHANCE_MATCHES
        if is_sparse and _count_distinct(sample, _COARSER * steps) >= distinct_rows:
            break
    rounds_decimals = bool(not varies.any() or spreads[varies].max() > _MIN_ROUNDED_SPREAD)
    return Grid(steps, rounds_decimals, np.quantile(_count_decimals(sample), 0.5, axis=0, method="lower"))


def refuse_coarser_rounding(table: Values, grid: Grid) -> None:
    """Refuse a table with so many fewer decimals than the fit's that rows of the fit would pass as new in it."""
    if grid.decimals is None or len(table) < _MIN_ROWS_TO_SHOW_ROUNDING or table.shape[1] != len(grid.decimals):
        return
    # The first rows mostly show all the decimals already.
    if (_count_decimals(_sample_of(table[:_FIRST_ROWS])).max(0) >= grid.decimals).all():
        return
    decimals = _count_decimals(_sample_of(table)).max(0)
    # A rounding error averages a quarter of the last digit, and crosses a cell's edge in proportion.
    missed_shares = np.where(decimals < grid.decimals, 10.0**-decimals / 4 / grid.steps, 0)
    if missed_shares.sum() > _MAX_MISSED_SHARE:
        column = missed_shares.argmax()
        raise InputError(
            f"Feature {column} has {decimals[column]:g} decimals here, and had more at the fit. Rows of the fit cannot "
            "be known again after such rounding, so certify on rows in the fit's precision, or fit on rounded rows."
        )


def fingerprints(table: Values, grid: Grid) -> Values:
    """A hash of each row's cell in the grid, (n,) in uint64."""
    # A pipeline may take rows of another width.
    steps = np.resize(grid.steps, table.shape[1])

    def hash_block(block: Array) -> Array:
        numbers = block.astype(float)
        if grid.rounds_decimals:
            with np.errstate(over="ignore", invalid="ignore"):
                numbers = numbers.round(_DECIMALS)
        return _hash_cells(numbers, steps)

    return map_once(hash_block, table)


def _sample_of(table: Values) -> Array:
    sample = table[sample_positions(table)]
    return np.asarray(np.nan_to_num(sample[:: sample.size // _MAX_SAMPLED_CELLS + 1].astype(float), posinf=0, neginf=0))


def _count_decimals(numbers: Array) -> Array:
    """The fewest decimals, up to six, that give each number to within the precision of float32."""
    tolerance = np.finfo(np.float32).eps * np.abs(numbers)
    with np.errstate(over="ignore", invalid="ignore"):
        needs_more = [np.abs(numbers.round(decimals) - numbers) > tolerance for decimals in range(_DECIMALS)]
    return np.asarray(np.sum(needs_more, axis=0), float)


def _hash_cells(numbers: Array, steps: Array) -> Array:
    with np.errstate(over="ignore"):
        cells = numbers / steps
    cells += _OFFSET
    np.floor(cells, out=cells)
    cells[np.isnan(cells)] = _MISSING
    return row_hashes(cells, np.zeros(len(cells), np.uint64), np.float64)


def _count_distinct(numbers: Array, steps: Array) -> int:
    return len(np.unique(_hash_cells(numbers, steps)))


def _block_as_numbers(block: Array) -> Array:
    table = block.reshape(len(block), math.prod(block.shape[1:]))
    if table.dtype.kind in "biuf":
        return table
    return np.column_stack([_column_as_numbers(column) for column in table.T])


def _column_as_numbers(column: Array) -> Array:
    try:
        return column.astype(float)
    except (TypeError, ValueError):
        hashes = key_hashes(np.array([str(cell) for cell in column.tolist()], object), len(column))
        return np.asarray(hashes >> np.uint64(64 - _TEXT_BITS), float)
