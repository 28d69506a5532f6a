"""Replaces each number of a table by that of its quantile bin, which is all that LightGBM gets to see.

LightGBM's own bins would depend on a column's offset, as it treats 0 apart, and its thresholds and its model text would
hold the values of single rows.
"""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.models.tabular.columns import count_levels, quantile_edges
from karush.toolkit.jit.kernels import as_kernel_array, kernel, with_formula

MAX_BINS = 250

_SEARCHED_EDGES = 255
"""A binary search of eight steps covers this many."""
_MIN_SAMPLED_ROWS = 500
_SAMPLED_ROWS_PER_LEVEL = 20


@attrs.frozen(eq=False)
class BinnedTable:
    """A table of codes.

    Attributes:
        codes: (n, columns). A number's bin from 1, a category's own code, or NaN for a missing value.
        edges: The edges of each column's bins. A categorical column has none.
        levels: Each column's number of categories, or 0 if it holds numbers.
    """

    codes: Array
    edges: list[Array]
    levels: Array

    @classmethod
    def of(cls, x: Array, categorical: tuple[int, ...], bins: int) -> Self:
        """A column of few values gets a bin for each, and any other about `bins`."""
        levels = count_levels(x, categorical)
        by_column = as_kernel_array(x.T)
        codes = np.empty(by_column.shape, np.float32)
        edges = []
        for column, level_count, own_codes in zip(by_column, levels, codes, strict=True):
            if level_count:
                edges.append(np.zeros(0))
                own_codes[:] = column
            else:
                edges.append(_bin_edges(column, bins))
                padding = np.full(_SEARCHED_EDGES - len(edges[-1]), np.inf)
                _find_bins(column, np.append(edges[-1], padding), own_codes)
        return cls(codes.T, edges, levels)

    def sample_with_every_code(self) -> Array:
        """Rows from which LightGBM learns to give each code a bin, much sooner than from all of them.

        Some are real, because it drops the rarest of very many categories.
        """
        is_categorical = self.levels > 0
        code_counts = np.where(is_categorical, self.levels, [len(each) + 1 for each in self.edges])
        every_code = np.arange(code_counts.max())[:, None] % code_counts + np.where(is_categorical, 0, 1)
        missing = np.where(np.isnan(self.codes).any(0), np.nan, self.codes[0])
        real_rows = max(_MIN_SAMPLED_ROWS, _SAMPLED_ROWS_PER_LEVEL * self.levels.max())
        stride = max(len(self.codes) // real_rows, 1)
        return np.vstack([every_code, missing, self.codes[::stride]], dtype=np.float32)


def _bin_edges(column: Array, bins: int) -> Array:
    edges = quantile_edges(column, MAX_BINS)
    is_continuous = len(edges) > 0.8 * MAX_BINS
    return edges[:: max(MAX_BINS // bins, 1)] if is_continuous else edges


def _bins_formula(values: Array, edges: Array, codes: Array) -> None:
    codes[:] = np.where(np.isnan(values), np.nan, np.searchsorted(edges, values) + 1)


@kernel
@with_formula(_bins_formula)
def _find_bins(values: Array, edges: Array, codes: Array) -> None:
    """Each value's bin from 1, or NaN, by a binary search with no branch among exactly 255 edges."""
    for row in range(len(values)):
        value = values[row]
        edges_below = 0
        for step in (128, 64, 32, 16, 8, 4, 2, 1):
            edges_below += step * int(edges[edges_below + step - 1] < value)
        codes[row] = value if np.isnan(value) else edges_below + 1
