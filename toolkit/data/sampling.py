"""Chooses the rows from which a model learns its scales and levels, when there are too many to hold.

A random sample gets the scales right, but misses rare levels and extremes. One pass finds a row for each of those.
"""

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data.lazy import Values, Where, is_lazy, row_blocks, sample_positions

MAX_LEVELS = 4096
"""A column with more distinct values than this is not discrete."""

_NO_ROW = -1


def representative_rows(*columns: Values) -> list[Array]:
    """All rows of NumPy arrays. Of long lazy ones, a sample and the rows that show what the sample missed."""
    if not is_lazy(*columns):
        return list(columns)
    rows = representative_positions(*columns)
    return [column[rows] for column in columns]


def representative_positions(*columns: Values) -> Where:
    """The positions of the `representative_rows`."""
    sample = sample_positions(columns[0])
    if isinstance(sample, slice):
        return sample
    tables = [column for column in columns if column.ndim <= 2 and column.dtype.kind in "biuf"]
    return np.unique(np.concatenate([sample, *(_missed_rows(table, table[sample]) for table in tables)]))


def _missed_rows(table: Values, sample: Array) -> Array:
    missed = _MissedRows(sample.reshape(len(sample), -1).T)
    for block in row_blocks(table):
        rows = table[block]
        missed.add(np.ascontiguousarray(rows.reshape(len(rows), -1).T), block.start)
    return missed.rows()


class _MissedRows:
    """Notes the rows with each column's extremes, its rare levels, and a fraction among whole numbers.

    Every block has the shape (columns, rows).
    """

    def __init__(self, sample: Array) -> None:
        all_levels = dict(enumerate(map(np.unique, sample)))
        self._levels = {column: levels for column, levels in all_levels.items() if len(levels) <= MAX_LEVELS}
        whole_columns = {column for column, cells in enumerate(sample) if not (cells % 1 > 0).any()}
        self._whole_columns = whole_columns - self._levels.keys()
        self._low = np.fmin.reduce(sample, 1)
        self._high = np.fmax.reduce(sample, 1)
        self._extreme_rows = np.full((2, len(sample)), _NO_ROW)
        """For each column, the rows of its least and of its greatest value, where the sample lacks those."""
        self._other_rows: list[Array] = []

    def add(self, block: Array, start: int) -> None:
        self._note_extremes(block, start, np.fmin, self._low, self._extreme_rows[0])
        self._note_extremes(block, start, np.fmax, self._high, self._extreme_rows[1])
        self._note_fractions(block, start)
        self._note_levels(block, start)

    def rows(self) -> Array:
        return np.concatenate([self._extreme_rows[self._extreme_rows != _NO_ROW], *self._other_rows])

    @staticmethod
    def _note_extremes(block: Array, start: int, pick: np.ufunc, extremes: Array, rows: Array) -> None:
        in_block = pick.reduce(block, 1)
        is_new = (pick(in_block, extremes) != extremes) & ~np.isnan(in_block)
        for column in np.flatnonzero(is_new).tolist():
            extremes[column] = in_block[column]
            rows[column] = start + np.argmax(block[column] == in_block[column])

    def _note_fractions(self, block: Array, start: int) -> None:
        for column in list(self._whole_columns):
            fractions = np.flatnonzero(block[column] % 1 > 0)
            if len(fractions):
                self._whole_columns.remove(column)
                self._other_rows.append(start + fractions[:1])

    def _note_levels(self, block: Array, start: int) -> None:
        # One-hot columns are many, and are skipped quickly: they hold only the extremes that the sample has.
        holds_only_extremes = ((block == self._low[:, None]) | (block == self._high[:, None])).all(1)
        has_nothing_new = holds_only_extremes & (self._extreme_rows == _NO_ROW).all(0)
        for column in [column for column in self._levels if not has_nothing_new[column]]:
            cells = block[column]
            unseen = np.flatnonzero(~np.isin(cells, self._levels[column]) & ~np.isnan(cells))
            new_levels, firsts = np.unique(cells[unseen], return_index=True)
            self._other_rows.append(start + unseen[firsts[:MAX_LEVELS]])
            self._levels[column] = np.append(self._levels[column], new_levels)
            if len(self._levels[column]) > MAX_LEVELS:
                del self._levels[column]
