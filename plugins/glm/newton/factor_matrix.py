"""A design matrix of numbers and one-hot factors, which keeps each factor as its rows' codes.

A product with a factor's columns is then a table lookup or a sum by code, whatever its number of levels. Factors with
few levels are crossed into one, whose codes are their combinations, so that the rows are read fewer times.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, Self

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array

REFERENCE = -1
"""In place of a column of the matrix, for a level that has none."""

_MAX_CROSSED_LEVELS = 128
"""The table of two such factors against each other is still smaller than a block of rows."""
_MAX_NUMBERS_BY_VECTOR = 16
"""Up to this many columns, BLAS is quicker with a product for each than with one of two such thin matrices."""


class OneHot(NamedTuple):
    codes: Array
    """(rows,)"""
    columns: Array
    """(levels, k): for each code, the columns of the matrix that are 1, or `REFERENCE`."""

    def cross(self, other: "OneHot") -> "OneHot":
        """One factor with the columns of both."""
        own = np.repeat(self.columns, len(other.columns), axis=0)
        others = np.tile(other.columns, (len(self.columns), 1))
        return OneHot(self.codes * len(other.columns) + other.codes, np.hstack([own, others]))


@attrs.frozen(eq=False)
class FactorMatrix:
    """X = Z @ expansion, where Z has the numbers, and then a 0/1 column for each level of each crossed factor."""

    numbers: Array
    """(numbers, rows)"""
    codes: Sequence[Array]
    spans: Sequence[slice]
    """For each crossed factor, its columns in Z."""
    expansion: sparse.csr_array
    reduction: sparse.csr_array
    """The transpose of `expansion`."""

    @classmethod
    def of(cls, numbers: Mapping[int, Array], factors: Sequence[OneHot], shape: tuple[int, int]) -> Self:
        """From the `numbers` by their columns, and the factors that fill the other columns."""
        crossed: list[OneHot] = []
        for factor in sorted(factors, key=lambda factor: -len(factor.columns)):
            for index, partner in enumerate(crossed):
                if len(partner.columns) * len(factor.columns) <= _MAX_CROSSED_LEVELS:
                    crossed[index] = partner.cross(factor)
                    break
            else:
                crossed.append(factor)
        sources = [np.arange(len(numbers))]
        targets = [np.array(list(numbers), int)]
        spans = []
        size = len(numbers)
        for factor in crossed:
            has_column = factor.columns != REFERENCE
            sources.append(size + np.nonzero(has_column)[0])
            targets.append(factor.columns[has_column])
            spans.append(slice(size, size + len(factor.columns)))
            size += len(factor.columns)
        places = (np.concatenate(sources), np.concatenate(targets))
        expansion = sparse.csr_array((np.ones(len(places[0])), places), (size, shape[1]))
        values = np.array(list(numbers.values()), float).reshape(len(numbers), shape[0])
        return cls(values, [factor.codes for factor in crossed], spans, expansion, expansion.T.tocsr())

    @property
    def shape(self) -> tuple[int, int]:
        return self.numbers.shape[1], self.expansion.shape[1]

    @property
    def cells(self) -> int:
        """How many numbers and codes it holds."""
        return self.shape[0] * (len(self.numbers) + len(self.codes))

    def __getitem__(self, rows: slice) -> "FactorMatrix":
        numbers = self.numbers[:, rows]
        codes = [codes[rows] for codes in self.codes]
        if rows.step is not None:
            numbers = numbers.copy()
            codes = [each.copy() for each in codes]
        return FactorMatrix(numbers, codes, self.spans, self.expansion, self.reduction)

    def dot(self, coefficients: Array) -> Array:
        """X @ coefficients, for a vector or a matrix."""
        effects = self.expansion @ coefficients
        product: Array = self.numbers.T @ effects[: len(self.numbers)]
        for codes, span in zip(self.codes, self.spans, strict=True):
            product += effects[span].take(codes, axis=0)
        return product

    def column_sums(self, weights: Array) -> Array:
        """X' @ weights', for `weights` of the shape (k, rows): (columns, k)."""
        sums = np.empty((self.expansion.shape[0], len(weights)))
        sums[: len(self.numbers)] = self.numbers @ weights.T
        for codes, span in zip(self.codes, self.spans, strict=True):
            for index, row_weights in enumerate(weights):
                sums[span, index] = _sum_by_code(codes, row_weights, span.stop - span.start)
        return np.asarray(self.reduction @ sums)

    def gram(self, weights: Array) -> Array:
        """[1 X]' diag(weights) [1 X]."""
        count = len(self.numbers)
        weighted_numbers = self.numbers * weights
        sums = np.empty(self.expansion.shape[0])
        sums[:count] = weighted_numbers.sum(1)
        # Z' diag(weights) Z is this plus its transpose.
        half = np.zeros((len(sums), len(sums)))
        if count <= _MAX_NUMBERS_BY_VECTOR:
            for index, values in enumerate(weighted_numbers):
                half[index, index:count] = self.numbers[index:] @ values
                half[index, index] /= 2
        else:
            half[:count, :count] = weighted_numbers @ self.numbers.T / 2
        factors = list(zip(self.codes, self.spans, strict=True))
        for codes, span in factors:
            levels = span.stop - span.start
            sums[span] = _sum_by_code(codes, weights, levels)
            np.fill_diagonal(half[span, span], sums[span] / 2)
            for index, values in enumerate(weighted_numbers):
                half[index, span] = _sum_by_code(codes, values, levels)
        for (codes, span), (other_codes, other_span) in combinations(factors, 2):
            table = half[span, other_span]
            pairs = codes * table.shape[1] + other_codes
            table[...] = _sum_by_code(pairs, weights, table.size).reshape(table.shape)
        reduced = self.reduction @ (self.reduction @ half).T
        gram = np.empty((len(reduced) + 1, len(reduced) + 1))
        gram[0, 0] = weights.sum()
        gram[0, 1:] = gram[1:, 0] = self.reduction @ sums
        gram[1:, 1:] = reduced + reduced.T
        return gram

    def to_sparse(self) -> sparse.csr_array:
        rows = self.shape[0]
        parts = [sparse.csr_array(self.numbers.T)]
        for codes, span in zip(self.codes, self.spans, strict=True):
            parts.append(sparse.csr_array((np.ones(rows), codes, np.arange(rows + 1)), (rows, span.stop - span.start)))
        return sparse.hstack(parts, "csr") @ self.expansion


def _sum_by_code(codes: Array, weights: Array, levels: int) -> Array:
    """As `np.bincount`, which takes half as long again because it first looks for the largest code."""
    sums = np.zeros(levels)
    np.add.at(sums, codes, weights)
    return sums
