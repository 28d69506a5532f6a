"""Finds the non-zero entries of a matrix of derivatives, and their values, from a few products.

The matrix is the first columns of a symmetric one, S, which autodiff can multiply by any vector. Columns that share no
row get one colour, and one product with their sum gives all their entries: Curtis, Powell and Reid (1974). A row with
many entries, as that of a budget, would need as many colours, so it is read as a column of S instead.

The pattern is found by refinement. The colours of wide blocks of columns let a few products show which narrower blocks
each row touches, until a block is one column. That takes a number of products that grows as the logarithm of the width.
"""

import math
from collections.abc import Callable
from typing import Self, TypeAlias

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.node_solver import Pattern

Multiply: TypeAlias = Callable[[Array], Array]
"""From vectors of the shape (count, height) to their products with each sample's S: (samples, count, height)."""

_BRANCHES = 4
"""Each refinement splits a block into this many."""
_SEEDS_AT_ONCE = 16
"""The search multiplies this many vectors in each call, so that it needs one trace and little memory."""
_MAX_ROW_LENGTH = 200
"""A matrix of any width is dense if more than this many rows have more than this many entries."""
_PRODUCT_ROUNDING = 1e-11
"""Autodiff sums a product's terms in another order, and some cancel inside an entry."""


@attrs.frozen(eq=False)
class Compression:
    """The vectors whose products give the entries of a pattern.

    Attributes:
        pattern: In the order of its rows.
        seeds: One for each colour, one for each dense row, and last a random one, which checks the pattern.
        places: Where each entry stands among one sample's products, when they are flattened.
    """

    pattern: Pattern
    seeds: Array
    places: Array

    @classmethod
    def of(cls, pattern: Pattern) -> Self | None:
        """None if the pattern is too full for sparse matrices to pay."""
        height, width = pattern.shape
        limit = _longest_sparse_row(width)
        lengths = np.bincount(pattern.rows, minlength=height)
        dense_rows = _choose_dense_rows(lengths, limit)
        in_dense_row = np.isin(pattern.rows, dense_rows)
        colors = color_columns(pattern.rows[~in_dense_row], pattern.columns[~in_dense_row], pattern.shape)
        count = colors.max() + 1
        if count > 2 * limit:
            return None
        seeds = np.zeros((count + len(dense_rows) + 1, height))
        seeds[colors, np.arange(width)] = 1
        seeds[count + np.arange(len(dense_rows)), dense_rows] = 1
        seeds[-1, :width] = _random_weights(width)
        by_color = colors[pattern.columns] * height + pattern.rows
        by_symmetry = (count + np.searchsorted(dense_rows, pattern.rows)) * height + pattern.columns
        return cls(pattern, seeds, np.where(in_dense_row, by_symmetry, by_color))

    def read_entries(self, products: Array) -> tuple[Array, Array]:
        """Each sample's entries, and the mask of the samples whose matrix has others that the pattern lacks."""
        entries = products.reshape(len(products), -1).take(self.places, axis=1)
        pattern = self.pattern
        weights = self.seeds[-1].take(pattern.columns)
        is_incomplete = np.zeros(len(products), bool)
        for sample, own in enumerate(entries):
            terms = own * weights
            errors = np.bincount(pattern.rows, terms, pattern.shape[0]) - products[sample, -1]
            sizes = np.bincount(pattern.rows, np.abs(terms), pattern.shape[0])
            is_incomplete[sample] = (np.abs(errors) > _PRODUCT_ROUNDING * sizes).any()
        return entries, is_incomplete & np.isfinite(products).all(axis=(1, 2))


def find_pattern(multiply: Multiply, shape: tuple[int, int]) -> Pattern | None:
    """The entries that are not zero in some sample, or None if they are too many. A sample with NaN is left out."""
    height, width = shape
    limit = _longest_sparse_row(width)
    weights = _random_weights(width)  # With these, no two entries of a row cancel.
    columns = np.arange(width)
    block_width = _BRANCHES ** math.ceil(math.log(width + 1, _BRANCHES))
    rows = np.arange(height)
    blocks = np.zeros(height, int)
    is_dense = np.zeros(height, bool)
    while block_width > 1:
        colors = color_columns(rows, blocks, (height, math.ceil(width / block_width)))
        if colors.max() >= 2 * limit:
            return None
        narrower = block_width // _BRANCHES
        seeds = np.zeros((_BRANCHES * (colors.max() + 1), height))
        seeds[_BRANCHES * colors[columns // block_width] + columns // narrower % _BRANCHES, columns] = weights
        touches = _find_nonzeros(multiply, seeds).reshape(-1, _BRANCHES, height)[colors[blocks], :, rows]
        lengths = np.bincount(rows, touches.sum(axis=1), height)
        is_dense[_choose_dense_rows(_BRANCHES * lengths, limit - int(is_dense.sum()))] = True
        if lengths.max(where=~is_dense, initial=0) > limit:
            return None
        entries, branches = (touches & ~is_dense[rows, None]).nonzero()
        rows = rows[entries]
        blocks = _BRANCHES * blocks[entries] + branches
        block_width = narrower

    (dense_rows,) = is_dense.nonzero()
    seeds = np.zeros((len(dense_rows), height))
    seeds[np.arange(len(dense_rows)), dense_rows] = 1
    which, dense_columns = _find_nonzeros(multiply, seeds)[:, :width].nonzero()
    return merge_patterns(Pattern(rows, blocks, shape), Pattern(dense_rows[which], dense_columns, shape))


def merge_patterns(first: Pattern, second: Pattern) -> Pattern:
    """The entries of both, in the order of their rows."""
    width = first.shape[1]
    places = np.union1d(first.rows * width + first.columns, second.rows * width + second.columns)
    rows, columns = np.divmod(places, width)
    return Pattern(rows, columns, first.shape)


def color_columns(rows: Array, columns: Array, shape: tuple[int, int]) -> Array:
    """For each column in turn, the first colour that no column with an entry in one of its rows has."""
    by_column = sparse.csc_array((np.ones(len(rows), bool), (rows, columns)), shape)
    starts = by_column.indptr.tolist()
    all_rows = by_column.indices.tolist()
    colors_in_row = [0] * shape[0]  # A set of colours is the bits of an integer.
    colors = np.zeros(shape[1], int)
    for column in range(shape[1]):
        own_rows = all_rows[starts[column] : starts[column + 1]]
        taken = 0
        for row in own_rows:
            taken |= colors_in_row[row]
        lowest_free_bit = ~taken & (taken + 1)
        for row in own_rows:
            colors_in_row[row] |= lowest_free_bit
        colors[column] = lowest_free_bit.bit_length() - 1
    return colors


def _find_nonzeros(multiply: Multiply, seeds: Array) -> Array:
    nonzeros = np.zeros(seeds.shape, bool)
    for first in range(0, len(seeds), _SEEDS_AT_ONCE):
        chosen = (first + np.arange(_SEEDS_AT_ONCE)) % len(seeds)
        products = multiply(seeds[chosen])
        nonzeros[chosen] = products[np.isfinite(products).all(axis=(1, 2))].any(axis=0)
    return nonzeros


def _choose_dense_rows(costs: Array, most: int) -> Array:
    """The rows to read by a product each, so that the fewest are needed. The others take as many as the costliest."""
    costliest = np.argsort(-costs, kind="stable")[: most + 1]
    count = np.argmin(np.arange(len(costliest)) + costs[costliest])
    return np.sort(costliest[:count])


def _longest_sparse_row(width: int) -> int:
    """With longer rows, or more dense ones, the factor of a matrix this wide would be all but full."""
    return min(3 * math.isqrt(width), _MAX_ROW_LENGTH)


def _random_weights(width: int) -> Array:
    return np.random.default_rng(0).uniform(1, 2, width)
