"""The rows from which a model learns its scales and levels, when there are too many to hold."""

from collections.abc import Iterator

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data.lazy import Values, blocks, is_lazy, sample_of

MAX_LEVELS = 4096
"""A column with more distinct values than this is not discrete."""


def representative(*columns: Values) -> list[Array]:
    """All rows of plain arrays. Of lazy ones, a sample and the rows that show what the sample missed."""
    if not is_lazy(*columns):
        return list(columns)
    sample = sample_of(columns[0])
    if isinstance(sample, slice):
        return [column[sample] for column in columns]
    found = [each for column in columns if column.ndim <= 2 for each in _witnesses(column, column[sample])]
    rows = np.unique(np.concatenate([sample, *found]))
    return [column[rows] for column in columns]


def _witnesses(table: Values, sample: Array) -> Iterator[Array]:
    """The rows with each column's extremes, its rare levels, and a fraction among whole numbers."""
    columns = sample.reshape(len(sample), -1).T
    levels = {at: found for at, column in enumerate(columns) if len(found := np.unique(column)) <= MAX_LEVELS}
    whole = {at for at, column in enumerate(columns) if not (column % 1 > 0).any()} - levels.keys()
    low, high = np.fmin.reduce(columns, 1), np.fmax.reduce(columns, 1)
    extremes = np.full((2, len(columns)), -1)
    for part in blocks(table):
        block = np.ascontiguousarray(table[part].reshape(-1, len(columns)).T)
        for best, places, pick in zip((low, high), extremes, (np.fmin, np.fmax), strict=True):
            own = pick.reduce(block, 1)
            for at in np.flatnonzero((pick(own, best) != best) & ~np.isnan(own)).tolist():
                best[at], places[at] = own[at], part.start + np.argmax(block[at] == own[at])
        for at in [*whole]:
            if len(fractions := np.flatnonzero(block[at] % 1 > 0)):
                whole.remove(at)
                yield part.start + fractions[:1]
        # One-hot columns are many, and hold only their extremes.
        is_flag = ((block == low[:, None]) | (block == high[:, None])).all(1) & (extremes < 0).all(0)
        for at in [at for at in levels if not is_flag[at]]:
            strangers = np.flatnonzero(~np.isin(block[at], levels[at]) & ~np.isnan(block[at]))
            new, firsts = np.unique(block[at, strangers], return_index=True)
            levels[at] = np.append(levels[at], new)
            if len(levels[at]) > MAX_LEVELS:
                del levels[at]
            yield part.start + strangers[firsts[:MAX_LEVELS]]
    yield extremes[extremes >= 0]
