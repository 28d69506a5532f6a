"""Finds the rows that are copies of one another, which are one piece of evidence and must not straddle a split.

Equal rows are not always copies. In a coarse table, such as one of a few categories, independent draws are often
equal, and holding out all of them would hide a part of the population. So equal rows count as copies unless chance
explains them. Two independent rows are equal with about the probability p, the product over the columns of the chance
that two cells tie. Of d distinct rows, a share of about d · p is then repeated by chance. The table is coarse if that
is a good part of the share that is repeated, or if equal features often come with different labels.

Rows are compared by 64-bit hashes, in blocks, so that the table need not fit in memory.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data import lazy
from karush.toolkit.data.hashing import row_hashes
from karush.toolkit.data.lazy import Values, map_lazily, row_blocks, row_positions, sample_positions, sum_blocks
from karush.toolkit.data.spool import map_once

_COMMON_SHARE = 0.05
MIN_COMMON_ROWS = 20
"""A row that is repeated more often than both of these is needed on both sides of a split."""
_MIN_CHANCE_MATCHES = 0.05
"""A table is coarse if a fresh row would equal one of its rows by chance about this often..."""
_MIN_EXPLAINED_SHARE = 0.5
"""...and that accounts for this share of the rows that are repeated."""
_MIN_MIXED_SHARE = 0.25
"""It is also coarse if this share of its distinct features occur with several classes, as copies never do..."""
_MIN_MIXED_FEATURES = 20
"""...or that share of the features that are repeated, if those are common and at least this many are mixed."""
_MAX_CLASSES = 32
"""Labels with more values than this are taken for measurements."""
_MAX_ROWS_EXAMINED = 4096
_MIN_ROWS_FOR_DIVISOR = 16
"""That this many distinct rows all occur an even number of times by chance has a probability of 2^-16."""
_PARTITION_BLOCKS = 64
_MAX_PARTITIONS = 16
"""Hashes are sorted in partitions of about 64 blocks, each of which costs a pass over all of them."""


class RepeatedRows(NamedTuple):
    hashes: Array
    """The hashes that occur more than once, sorted."""
    sizes: Array
    """How often each does."""


@attrs.frozen(eq=False, slots=False)
class Copies:
    """The repeated rows of a table.

    Args:
        features: Numeric columns of the shape (n, ...), which with `labels` make up a row.
        labels: A numeric column, or None.
        tags: Integer columns, such as hashes, that also tell rows apart but say nothing about coarseness.
    """

    features: Sequence[Values]
    labels: Values | None
    tags: Sequence[Values] = ()

    @property
    def columns(self) -> list[Values]:
        return [*self.features] if self.labels is None else [*self.features, self.labels]

    @cached_property
    def hashes(self) -> Values:
        """A hash of each whole row."""
        return map_once(_hash_rows, *self.columns, *self.tags)

    @cached_property
    def repeated(self) -> RepeatedRows:
        rows_per_partition = _PARTITION_BLOCKS * lazy.BLOCK_ROWS
        partitions = min(len(self.hashes) // rows_per_partition + 1, _MAX_PARTITIONS)
        found = [_repeated_in_partition(self.hashes, index, partitions) for index in range(partitions)]
        hashes, sizes = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(hashes)
        return RepeatedRows(hashes[order], sizes[order])

    @property
    def exist(self) -> bool:
        """Whether some rows are equal, beyond what chance explains."""
        return len(self.repeated.hashes) > 0 and not self.is_coarse

    @cached_property
    def is_coarse(self) -> bool:
        """Whether independent rows could well be equal."""
        sizes = self.repeated.sizes
        distinct_rows = len(self.hashes) - int(sizes.sum()) + len(sizes)
        sample = np.r_[sample_positions(self.hashes)][:: self._stride]
        # Sorted by their hashes, the first of the distinct rows are a random choice.
        examined = sample[np.unique(self.hashes[sample], return_index=True)[1]]
        if self._has_mixed_labels(examined):
            return True
        examined = np.sort(examined[:_MAX_ROWS_EXAMINED])
        table = np.hstack([column[examined].reshape(len(examined), -1) for column in self.columns])
        chance_matches = distinct_rows * np.prod([_match_probability(column) for column in table.T])
        return bool(chance_matches >= max(_MIN_CHANCE_MATCHES, _MIN_EXPLAINED_SHARE * len(sizes) / distinct_rows))

    @property
    def max_rare_size(self) -> float:
        """A row that occurs more often than this is a common case of the population."""
        return max(_COMMON_SHARE * len(self.hashes), MIN_COMMON_ROWS)

    @property
    def times_pasted(self) -> int:
        """The common divisor of the equal rows' numbers, by which even a coarse table shows that it was copied."""
        sizes = self.repeated.sizes
        is_all_repeated = sizes.sum() == len(self.hashes) and len(sizes) >= _MIN_ROWS_FOR_DIVISOR
        return int(np.gcd.reduce(sizes)) if is_all_repeated else 1

    def first_copy(self) -> Values:
        """For each row, the position of the row that it must share a side of a split with. Usually that is itself."""
        positions = row_positions(self.hashes)
        if not self.exist:
            return positions
        hashes, sizes = self.repeated
        first_rows = np.full(len(hashes), len(self.hashes))
        for block in row_blocks(self.hashes):
            groups = _look_up(hashes, self.hashes[block])
            np.minimum.at(first_rows, groups[groups >= 0], positions[block][groups >= 0])
        is_rare = sizes <= self.max_rare_size

        def first_of_block(block_hashes: Array, block_positions: Array) -> Array:
            groups = _look_up(hashes, block_hashes)
            return np.where((groups >= 0) & is_rare[groups], first_rows[groups], block_positions)

        return map_once(first_of_block, self.hashes, positions)

    def total_over_copies(self, values: Values) -> Values:
        """For each row, the sum of `values` over the row and its copies."""
        if not self.exist:
            return values if self.times_pasted == 1 else values * self.times_pasted
        return self.total_over_equal_rows(values)

    def total_over_equal_rows(self, values: Values) -> Values:
        """The same, even where chance explains that they are equal."""
        hashes = self.repeated.hashes
        if not len(hashes):
            return values

        def group_totals(block_hashes: Array, block_values: Array) -> Array:
            groups = _look_up(hashes, block_hashes)
            return np.bincount(groups[groups >= 0], block_values[groups >= 0], len(hashes))

        totals = sum_blocks(group_totals, self.hashes, values)

        def totals_of_block(block_hashes: Array, block_values: Array) -> Array:
            groups = _look_up(hashes, block_hashes)
            return np.where(groups >= 0, totals[groups], block_values)

        return map_lazily(totals_of_block, self.hashes, values)

    @property
    def _stride(self) -> int:
        """Thins a sample of the hashes, so that the same rows of wide features fit in memory."""
        sampled_bytes = min(len(self.hashes), lazy.MAX_ROWS) * sum(map(lazy.row_bytes, self.columns))
        return sampled_bytes // (2 * lazy.MAX_BYTES) + 1

    def _has_mixed_labels(self, distinct_rows: Array) -> bool:
        if self.labels is None or self.labels.ndim > 1:
            return False
        rows = np.sort(distinct_rows)
        if len(np.unique(self.labels[rows])) > _MAX_CLASSES:
            return False
        unlabelled_hashes = _hash_rows(*(column[rows] for column in (*self.features, *self.tags)))
        _, features_of_row, label_counts = np.unique(unlabelled_hashes, return_inverse=True, return_counts=True)
        is_mixed = label_counts > 1
        if is_mixed.mean() >= _MIN_MIXED_SHARE:
            return True
        if not len(self.repeated.hashes) or is_mixed.sum() < _MIN_MIXED_FEATURES:
            return False
        # Correlated columns tie far more often than their product says, while most features still occur once.
        is_repeated = is_mixed.copy()
        is_repeated[features_of_row[_look_up(self.repeated.hashes, self.hashes[rows]) >= 0]] = True
        return bool(is_repeated.mean() >= _MIN_CHANCE_MATCHES and is_mixed[is_repeated].mean() >= _MIN_MIXED_SHARE)


def _hash_rows(*columns: Array) -> Array:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if column.dtype == np.uint64 and column.ndim == 1:
            hashes = row_hashes(np.zeros((len(column), 0)), hashes + column)
        else:
            hashes = row_hashes(column, hashes, np.float32 if column.dtype == np.float32 else np.float64)
    return hashes


def _repeated_in_partition(hashes: Values, index: int, partitions: int) -> tuple[Array, Array]:
    """`Copies.repeated`, among the hashes that leave the remainder `index`."""
    blocks = (hashes[block] for block in row_blocks(hashes))
    own = np.concatenate([block[block % partitions == index] for block in blocks])
    distinct, sizes = np.unique(own, return_counts=True)
    return distinct[sizes > 1], sizes[sizes > 1]


def _look_up(sorted_hashes: Array, hashes: Array) -> Array:
    """Each hash's position among the sorted ones, or -1."""
    positions = np.minimum(np.searchsorted(sorted_hashes, hashes), len(sorted_hashes) - 1)
    return np.where(sorted_hashes[positions] == hashes, positions, -1)


def _match_probability(column: Array) -> float:
    """The probability that two independent cells are equal: from the ties, or from the grid that the values lie on."""
    values, sizes = np.unique(column, return_counts=True)
    values = values[np.isfinite(values)].astype(float)
    if len(values) < 2:
        return float(np.square(sizes / len(column)).sum())
    from_ties = (sizes * (sizes - 1)).sum() / (len(column) * (len(column) - 1))
    step = np.diff(values).min()
    from_grid = step / (values[-1] - values[0] + step)
    return float(max(from_ties, from_grid))
