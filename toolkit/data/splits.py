"""Decides which rows go to which side of a split. Copies of a row stay together, and counted rows are drawn singly."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data.copies import Copies
from karush.toolkit.data.hashing import scramble
from karush.toolkit.data.lazy import Values, full_column, is_lazy, map_lazily, sample_positions
from karush.toolkit.data.spool import map_once, true_positions

_MAX_SAMPLE_HELD = 8
"""Of a large table, at most one in this many rows of a sample are held out, so that they stay in memory."""


def draw_held_counts(copies: Copies, counts: Values, share: float, random: np.random.Generator) -> Values:
    """How many of each line's `counts` rows are held out, if each is with the probability `share`."""
    drawn = map_once(lambda block: random.binomial(block.astype(np.int64), share), counts)
    return drawn[copies.first_copy()] if copies.exist else drawn


def draw_held_individuals(individuals: Values, share: float, random: np.random.Generator) -> Values:
    """Whether each row is held out, if each of the hashed `individuals` is with the probability `share`."""
    salt = random.integers(2**64, dtype=np.uint64)
    return map_once(lambda block: scramble(block ^ salt) < share * 2.0**64, individuals)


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
    if counts is None and _is_strictly_sorted(copies.columns):
        rows = np.arange(len(copies.columns[0]))
        return rows, _deal(rows, strata, folds, random), np.ones_like(rows)
    hashes = np.asarray(copies.hashes)
    _, first_rows, line_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    line_order = lexicographic_order(copies.columns, first_rows)
    if counts is None and (len(first_rows) == len(hashes) or copies.exist):
        fold_of_line = _deal(line_order, None if strata is None else strata[first_rows], folds, random)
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


def assign_individuals(individuals: Array, strata: Array | None, folds: int, random: np.random.Generator) -> Array:
    """Each row's fold. An individual's stratum is the highest of its rows'."""
    distinct, individual_of_row = np.unique(individuals, return_inverse=True)
    highest = np.zeros(len(distinct), np.int64)
    if strata is not None:
        np.maximum.at(highest, individual_of_row, strata)
    return np.asarray(_deal(np.arange(len(distinct)), highest, folds, random)[individual_of_row])


def _deal(order: Array, strata: Array | None, folds: int, random: np.random.Generator) -> Array:
    """Each unit's fold, if they are shuffled from this `order` and dealt like cards, one stratum after another."""
    dealt = random.permutation(order)
    if strata is not None:
        dealt = dealt[np.argsort(strata[dealt], kind="stable")]
    fold_of_unit = np.empty(len(dealt), np.int64)
    fold_of_unit[dealt] = np.arange(len(dealt)) % folds
    return fold_of_unit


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
    for cells in _single_columns(columns):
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


def _is_strictly_sorted(columns: Sequence[Values]) -> bool:
    """Whether each row is above the one before, as after `Dataset.independent_rows`. A NaN can make it say no."""
    tied = np.arange(len(columns[0]) - 1)
    for cells in _single_columns(columns):
        earlier = cells[tied]
        later = cells[tied + 1]
        if not (earlier <= later).all():
            return False
        tied = tied[earlier == later]
    return not len(tied)


def _single_columns(columns: Sequence[Values]) -> Iterator[Array]:
    for column in columns:
        yield from np.asarray(column).reshape(len(column), -1).T
