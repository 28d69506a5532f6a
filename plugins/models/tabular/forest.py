"""A sum of decision trees as plain arrays, and its evaluation.

A tree's leaves are numbered from left to right. Each split that sends a row to the right rules out the leaves on its
left, and the row ends in the first leaf that is not ruled out (QuickScorer: Lucchese and others, 2015). That takes no
branch and follows no pointer, so it vectorises, and no damaged file can make it loop.
"""

from functools import cached_property
from typing import NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.jit.kernels import as_kernel_array, compiled_from, kernel

MAX_LEAVES = 63
"""The leaves that are still possible are the bits of one integer."""
NOT_CATEGORICAL = -1

_BLOCK_ROWS = 256
"""A block's columns stay in the cache while every tree reads them."""
_EXPLAINED_ROWS = 4096


class _Splits(NamedTuple):
    """What the kernel reads of each split."""

    tree_ends: Array
    columns: Array
    thresholds: Array
    missing_goes_right: Array
    category_sets: Array
    survivors: Array
    """The leaves that remain possible for a row that goes right, as bits."""
    goes_left: Array
    """(sets, codes + 1), with all bits set where a code goes left. The last entry is for any other value."""


class _Block(NamedTuple):
    """The kernel's memory for a block of rows."""

    values: Array
    """(inputs, rows)."""
    codes: Array
    """The same as indices into a row of `goes_left`."""
    possible: Array
    """Each row's leaves that are not ruled out yet, as bits."""


def _integers(values: Array) -> Array:
    return as_kernel_array(values, np.int64)


def _flags(values: Array) -> Array:
    return as_kernel_array(values, bool)


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Forest:
    """Tree t adds to the output t % `outputs`. The splits of all trees are listed one tree after another.

    Attributes:
        inputs: The number of columns.
        outputs: The number of scores.
        tree_ends: Where each tree's splits end, (trees,).
        columns: The column that each split reads, (splits,).
        thresholds: A number above it goes right.
        missing_goes_right: Where NaN goes.
        category_sets: For a split on a category, its row of `left_categories`.
        leaf_ranges: (splits, 3). The left side has the leaves from entry 0 up to 1, and the right from 1 up to 2.
        left_categories: Whether each code goes left, (sets, codes). Any other goes right.
        leaf_values: (trees, leaves).
        leaf_shares: The share of the training rows in each leaf, (trees, leaves).
    """

    inputs: int
    outputs: int
    tree_ends: Array = attrs.field(converter=_integers)
    columns: Array = attrs.field(converter=_integers)
    thresholds: Array = attrs.field(converter=as_kernel_array)
    missing_goes_right: Array = attrs.field(converter=_flags)
    category_sets: Array = attrs.field(converter=_integers)
    leaf_ranges: Array = attrs.field(converter=_integers)
    left_categories: Array = attrs.field(converter=_flags)
    leaf_values: Array = attrs.field(converter=as_kernel_array)
    leaf_shares: Array = attrs.field(converter=as_kernel_array)

    def __attrs_post_init__(self) -> None:
        # The kernel checks no index, and these arrays may come from a file.
        if not (self._has_matching_shapes() and self._has_valid_entries()):
            raise InputError("its trees are damaged.")

    def scores(self, x: Array) -> Array:
        """(n, outputs) for float64 rows (n, inputs)."""
        scores, _ = self._evaluate(x, keep_leaves=False)
        return scores

    def contributions(self, x: Array) -> Array:
        """(n, outputs, inputs + 1). A split's column gets the change in the tree's mean from the node to its child."""
        contributions = np.zeros((len(x), self.outputs, self.inputs + 1))
        for start in range(0, len(x), _EXPLAINED_ROWS):
            block = slice(start, start + _EXPLAINED_ROWS)
            _, leaves = self._evaluate(x[block], keep_leaves=True)
            for tree, own_leaves in enumerate(leaves):
                contributions[block, tree % self.outputs] += self._leaf_contributions(tree)[own_leaves]
        return contributions

    def _leaf_contributions(self, tree: int) -> Array:
        shares = self.leaf_shares[tree]
        share_up_to = np.append(0, np.cumsum(shares))
        value_up_to = np.append(0, np.cumsum(shares * self.leaf_values[tree]))

        def mean(first: int, end: int) -> float:
            return float((value_up_to[end] - value_up_to[first]) / (share_up_to[end] - share_up_to[first]))

        by_leaf = np.zeros((len(shares), self.inputs + 1))
        by_leaf[:, -1] = mean(0, len(shares))
        for split in range(self.tree_ends[tree - 1] if tree else 0, self.tree_ends[tree]):
            first, middle, end = self.leaf_ranges[split]
            by_leaf[first:middle, self.columns[split]] += mean(first, middle) - mean(first, end)
            by_leaf[middle:end, self.columns[split]] += mean(middle, end) - mean(first, end)
        return by_leaf

    def _evaluate(self, x: Array, keep_leaves: bool) -> tuple[Array, Array]:
        scores = np.zeros((self.outputs, len(x)))
        leaves = np.zeros((len(self.tree_ends) if keep_leaves else 0, len(x)), np.uint8)
        shape = self.inputs, min(len(x), _BLOCK_ROWS)
        block = _Block(np.empty(shape), np.empty(shape, np.uint32), np.empty(_BLOCK_ROWS, np.int64))
        _add_trees(as_kernel_array(x), self._splits, self.leaf_values, block, scores, leaves)
        return scores.T, leaves

    @cached_property
    def _splits(self) -> _Splits:
        left_leaves = (1 << self.leaf_ranges[:, 1]) - (1 << self.leaf_ranges[:, 0])
        return _Splits(
            self.tree_ends,
            self.columns,
            self.thresholds,
            self.missing_goes_right,
            self.category_sets,
            survivors=~left_leaves,
            goes_left=-np.pad(self.left_categories, ((0, 0), (0, 1))).astype(np.int8),
        )

    def _has_matching_shapes(self) -> bool:
        splits = len(self.columns)
        by_split = (self.columns, self.thresholds, self.missing_goes_right, self.category_sets)
        return (
            all(each.shape == (splits,) for each in by_split)
            and self.leaf_ranges.shape == (splits, 3)
            and self.left_categories.ndim == self.leaf_values.ndim == 2
            and self.leaf_values.shape == self.leaf_shares.shape
            and self.tree_ends.shape == self.leaf_values.shape[:1]
            and 1 <= self.leaf_values.shape[1] <= MAX_LEAVES
            and isinstance(self.inputs, int)
            and isinstance(self.outputs, int)
            and 1 <= self.outputs <= len(self.tree_ends)
        )

    def _has_valid_entries(self) -> bool:
        leaves = self.leaf_values.shape[1]
        # With its middle below `leaves`, no split rules out the last leaf, so some leaf is always left.
        range_steps = np.diff(self.leaf_ranges, prepend=-1, append=leaves + 1)
        return bool(
            (np.diff(self.tree_ends, prepend=0, append=len(self.columns)) >= 0).all()
            and ((self.tree_ends >= 0) & (self.tree_ends <= len(self.columns))).all()
            and ((self.columns >= 0) & (self.columns < self.inputs)).all()
            and ((self.category_sets >= NOT_CATEGORICAL) & (self.category_sets < len(self.left_categories))).all()
            and ((self.leaf_ranges >= 0) & (self.leaf_ranges <= leaves)).all()
            and (range_steps > 0).all()
            and np.isfinite(self.leaf_values).all()
        )


@compiled_from("numba.cpython.unsafe.numbers")
def trailing_zeros(bits: int) -> int:
    """The place of the lowest bit that is set."""
    return int(bits & -bits).bit_length() - 1


@kernel
def _add_trees(x: Array, splits: _Splits, leaf_values: Array, block: _Block, scores: Array, leaves: Array) -> None:
    """Add each tree's value to `scores`, (outputs, n), and note its leaf in `leaves`, unless that is empty."""
    possible = block.possible
    other_code = splits.goes_left.shape[1] - 1
    for start in range(0, len(x), _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, len(x) - start)
        for row in range(rows):
            for column in range(len(block.values)):
                value = x[start + row, column]
                block.values[column, row] = value
                block.codes[column, row] = int(value) if 0 <= value < other_code else other_code
        first_split = 0
        for tree in range(len(leaf_values)):
            for row in range(rows):
                possible[row] = -1
            for split in range(first_split, splits.tree_ends[tree]):
                values = block.values[splits.columns[split]]
                threshold = splits.thresholds[split]
                survivors = splits.survivors[split]
                if splits.category_sets[split] != NOT_CATEGORICAL:
                    codes = block.codes[splits.columns[split]]
                    goes_left = splits.goes_left[splits.category_sets[split]]
                    for row in range(rows):
                        possible[row] &= survivors | goes_left[codes[row]]
                elif splits.missing_goes_right[split]:
                    for row in range(rows):
                        possible[row] &= -1 if values[row] <= threshold else survivors
                else:
                    for row in range(rows):
                        possible[row] &= survivors if values[row] > threshold else -1
            first_split = splits.tree_ends[tree]
            own_scores = scores[tree % len(scores), start : start + rows]
            own_values = leaf_values[tree]
            for row in range(rows):
                own_scores[row] += own_values[trailing_zeros(possible[row])]
            if len(leaves):
                for row in range(rows):
                    leaves[tree, start + row] = trailing_zeros(possible[row])
