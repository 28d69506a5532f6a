"""What the models for tables share: which columns hold categories, and quantile bins for the others."""

import math
from collections.abc import Iterable

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_count
from karush.toolkit.data import MIN_ROWS_TO_STORE

MAX_LEVELS = 100_000

_EDGE_POSITION = math.sqrt(2) - 1
"""Where an edge lies between its neighbours. Half way is often a value that later rows hold, up to rounding."""


def column_positions(positions: Iterable[int]) -> tuple[int, ...]:
    """The converter of an argument `categorical`."""
    listed = tuple(positions)
    for position in listed:
        check_count("The position of a categorical column", position, least=0)
    return tuple(map(int, listed))


def count_levels(x: Array, categorical: tuple[int, ...]) -> Array:
    """For each column, 1 more than its largest code if it is categorical, and else 0."""
    levels = np.zeros(x.shape[1], np.int64)
    for position in categorical:
        if position >= x.shape[1]:
            raise InputError(f"categorical= names the column {position}, but x has {x.shape[1]} columns.")
        codes = x[~np.isnan(x[:, position]), position]
        if ((codes < 0) | (codes >= MAX_LEVELS) | (codes != np.floor(codes))).any():
            raise InputError(f"The categorical column {position} must hold whole numbers from 0 to {MAX_LEVELS - 1:,}.")
        levels[position] = codes.max(initial=0) + 1
    return levels


def quantile_edges(column: Array, bins: int) -> Array:
    """Rising edges of at most `bins` bins. They move with the column's unit and offset, and none is a row's value."""
    ordered = np.sort(column)
    ordered = ordered[: np.searchsorted(ordered, np.nan)]
    rows = len(ordered)
    run_ends = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    if len(run_ends) >= bins:
        # A tied value fills at most one bin, so that a column of mostly zeros keeps its detail.
        masses = np.minimum(np.diff(run_ends, prepend=0), max(rows // bins, 1))
        mass_up_to = np.cumsum(masses)
        run_ends = run_ends[np.searchsorted(mass_up_to * bins, mass_up_to[-1] * np.arange(1, bins))]
    run_ends = run_ends[(run_ends >= MIN_ROWS_TO_STORE) & (run_ends <= rows - MIN_ROWS_TO_STORE)]
    neighbours = np.arange(MIN_ROWS_TO_STORE)
    below = ordered[run_ends[:, None] - 1 - neighbours].mean(1)
    above = ordered[run_ends[:, None] + neighbours].mean(1)
    return np.asarray(np.unique(below + _EDGE_POSITION * (above - below)))


def as_table(x: Array, columns: int | None = None) -> Array:
    """The rows as float64. `columns` is their number at the fit."""
    table = np.asarray(x, float)
    if table.ndim != 2 or columns not in (None, table.shape[1]):
        raise InputError(f"Expected the shape (rows, {columns or 'columns'}), but got {table.shape}.")
    return table
