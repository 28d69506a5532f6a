"""Decides which rows go to which side of a split. Copies of a row stay together, and counted rows are drawn singly."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data.copies import Copies
from karush.toolkit.data.lazy import Values, full_column, is_lazy, map_lazily, sample_positions
from karush.toolkit.data.spool import map_once, true_positions

_MAX_SAMPLE_HELD = 8
"""Of a large table, at most one in this many rows of a sample are held out, so that they stay in memory."""


def draw_held_counts(copies: Copies, counts: Values, share: float, random: np.random.Generator) -> Values:
    """How many of each line's `counts` rows are held out, if each is with the probability `share`."""
    drawn = map_once(lambda block: random.binomial(block.astype(np.int64), share), counts)
    return drawn[copies.first_copy()] if copies.exist else drawn


def draw_held_weights(weights: Array, share: float, eligible: Array | None) -> Array:
    """The part of each eligible line's weight that is held out. Whole weights are drawn as that many rows would be."""
    if eligible is not None:
        weights = np.where(eligible, weights, 0.0)
    if (weights % 1).any():
        return weights * share
    return np.asarray(np.random.default_rng(0).binomial(weights.astype(np.int64), share), float)


def choose_held_rows(copies: Copies, size: int, eligible: Values | None) -> tuple[Values, Array]:
    """About `size` of the eligible rows, the same at every call.

    Returns:
        The positions of the rows that are left, and those of the chosen ones.
    """
    first_copy = copies.first_copy()
    candidates = true_positions(full_column(first_copy, True) if eligible is None else eligible)
    if is_lazy(candidates):
        candidates = candidates[sample_positions(copies.features[0][candidates])]
        size = min(size, len(candidates) // _MAX_SAMPLE_HELD)
    originals = first_copy[candidates]
    distinct, sizes = np.unique(originals, return_counts=True)
    order = np.random.default_rng(0).permutation(len(distinct))
    sizes = sizes[order]
    midpoints = np.cumsum(sizes) - sizes / 2
    # The last original is never held out, so that training has a row.
    chosen = distinct[order[midpoints < min(size, len(candidates) - sizes[-1])]]
    is_chosen = map_lazily(partial(np.isin, test_elements=chosen), first_copy)
    return true_positions(~is_chosen), candidates[np.isin(originals, chosen)]


def choose_held_individuals(individuals: Values, size: int, eligible: Values | None) -> tuple[Values, Array]:
    """As `choose_held_rows`, with all eligible rows of the `individuals` whose hashes are the lowest."""
    is_eligible = full_column(individuals, True) if eligible is None else eligible
    candidates = individuals[true_positions(is_eligible)]
    sample = np.sort(candidates[sample_positions(candidates)])
    if len(sample) < len(candidates):
        size = min(size, len(sample) // _MAX_SAMPLE_HELD)
    last_held = sample[min(size * len(sample) // len(candidates), len(sample) - 1)]

    def is_held_in(block: Array, is_eligible_in_block: Array) -> Array:
        # The last individual is never held out, so that training has a row.
        return np.asarray(is_eligible_in_block & (block <= last_held) & (block < sample[-1]))

    is_held = map_lazily(is_held_in, individuals, is_eligible)
    return true_positions(~is_held), np.asarray(true_positions(is_held))


def assign_folds(
    copies: Copies, counts: Array | None, strata: Array | None, folds: int, random: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Deal the rows into folds, in a way that depends on neither their order nor the units of their columns.

    Returns:
        Three columns of one length: a line's position, a fold, and how many of the line's rows go to that fold.
    """
    hashes = np.asarray(copies.hashes)
    _, first_rows, line_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    line_order = lexicographic_order(copies.columns, first_rows)
    if counts is None and (len(first_rows) == len(hashes) or copies.exist):
        dealt = random.permutation(line_order)
        if strata is not None:
            dealt = dealt[np.argsort(strata[first_rows[dealt]], kind="stable")]
        fold_of_line = np.empty(len(dealt), np.int64)
        fold_of_line[dealt] = np.arange(len(dealt)) % folds
        return np.arange(len(hashes)), fold_of_line[line_of_row], np.ones(len(hashes), np.int64)

    # Equal rows are independent here, so each distinct line's rows are dealt at random.
    row_counts = np.ones(len(hashes), np.int64) if counts is None else counts.astype(np.int64)
    line_counts = np.bincount(line_of_row, row_counts).astype(np.int64)
    dealt_counts = random.multinomial(line_counts[line_order], np.full(folds, 1 / folds))
    rows_in_order = np.argsort(np.argsort(line_order)[line_of_row], kind="stable")
    # Lay all rows end to end. A piece lies between two neighbouring ends, of a row or of a line's share of a fold.
    row_ends = np.cumsum(row_counts[rows_in_order])
    share_ends = np.cumsum(dealt_counts)
    piece_ends = np.union1d(row_ends, share_ends[share_ends > 0])
    rows = rows_in_order[np.searchsorted(row_ends, piece_ends)]
    piece_folds = np.searchsorted(share_ends, piece_ends) % folds
    original_order = np.argsort(rows, kind="stable")
    return rows[original_order], piece_folds[original_order], np.diff(piece_ends, prepend=0)[original_order]


def spread_counts(counts: Array, max_lines: int) -> tuple[Array, Array]:
    """Cut lines into pieces of about equal counts: single rows, if there is room for that many lines.

    Returns:
        Each piece's line, and its count.
    """
    total = counts.sum()
    piece_size = 1 if total <= max_lines else np.ceil(total / max(max_lines - len(counts), 1))
    pieces = np.ceil(counts / piece_size).astype(np.int64)
    lines = np.repeat(np.arange(len(counts)), pieces)
    rank_in_line = np.arange(len(lines)) - (np.cumsum(pieces) - pieces)[lines]
    base, remainder = np.divmod(counts, pieces)
    return lines, np.where(rank_in_line < remainder[lines], base[lines] + 1, base[lines])


def lexicographic_order(columns: Sequence[Values], rows: Array) -> Array:
    """Sorts distinct `rows` by their values. Each column is read only for the rows that the earlier ones leave tied."""
    order = np.arange(len(rows))
    tied = np.arange(len(rows))
    runs = np.zeros(len(rows), np.int64)
    tables = (np.asarray(column).reshape(len(column), -1) for column in columns)
    for cells in (cells for table in tables for cells in table.T):
        levels, level_of_row = np.unique(cells[rows[order[tied]]], return_inverse=True)
        keys = runs * len(levels) + level_of_row
        by_key = np.argsort(keys, kind="stable")
        order[tied] = order[tied[by_key]]
        runs = np.cumsum(np.diff(keys[by_key], prepend=0) > 0)
        is_tied = np.bincount(runs)[runs] > 1
        tied = tied[is_tied]
        runs = runs[is_tied]
        if not len(tied):
            break
    return order
