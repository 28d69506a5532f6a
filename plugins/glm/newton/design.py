"""A GLM's design matrix, and the sums over its rows that Newton's method needs: deviance, score and information.

The rows are read in blocks that fit in the processor's cache, on several threads.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from itertools import combinations_with_replacement
from operator import add
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.glm import LikelihoodTerms
from karush.plugins.glm.newton.factor_matrix import FactorMatrix
from karush.toolkit.data import is_sparse
from karush.toolkit.jit.threads import map_blocks, single_threaded_blas

_BLOCK_CELLS = 2**18
_MIN_CELLS_PER_ROW = 16
"""A row's labels, predictors and other temporary values take about this much room, however narrow x is."""
_MIN_BLOCK_ROWS_PER_COLUMN = 4
"""Below this, adding up the blocks' information matrices would cost as much as computing them."""
_FACTOR_BLOCK_ROWS = 2**15
"""A block of a `FactorMatrix` has a fixed cost in the tables of its levels."""
_MIN_BLOCKS_FOR_THREADS = 4


@attrs.frozen(eq=False)
class NewtonSums:
    """Coefficients run through one output after another, with the intercept first in each."""

    deviance: float
    score: Array
    information: Array
    shift_information: float
    """The information about a shift of every row's linear predictor."""

    @classmethod
    def of_ridge(cls, penalties: Array, coefficients: Array) -> Self:
        """What sum(penalties · coefficients²) adds to the deviance, and to the other sums."""
        return cls(penalties @ coefficients**2, -penalties * coefficients, np.diag(penalties), 0.0)

    def __add__(self, other: Self) -> "NewtonSums":
        return NewtonSums(
            self.deviance + other.deviance,
            self.score + other.score,
            self.information + other.information,
            self.shift_information + other.shift_information,
        )

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.deviance + self.score.sum() + self.information.sum()))


@attrs.frozen(eq=False)
class Design:
    """The rows of a fit whose weight is not 0."""

    x: Any
    """(n, features): an array, a lazy one, a CSR matrix or a `FactorMatrix`. It is only ever read in blocks."""
    y: Array
    weights: Array
    offset: Array
    centre: Array
    """What is subtracted from each column of x, which keeps the information well conditioned."""
    intercept: bool
    outputs: int | None
    """As the family's."""

    @property
    def first_feature(self) -> int:
        """The position of x's first column among the coefficients of an output."""
        return 1 if self.intercept else 0

    @property
    def width(self) -> int:
        """The number of coefficients for each output."""
        return self.first_feature + int(self.x.shape[1])

    @property
    def cells(self) -> int:
        """How many numbers a pass over x reads."""
        if isinstance(self.x, FactorMatrix):
            return self.x.cells
        return int(self.x.nnz) if is_sparse(self.x) else len(self.y) * self.width

    @property
    def has_negative_weights(self) -> bool:
        return bool(self.weights.min() < 0)

    def penalties(self, penalty: float | Array) -> Array:
        """A penalty for all columns of x, or one for each, as one for each coefficient. An intercept has none."""
        one_output = np.zeros(self.width)
        one_output[self.first_feature :] = penalty
        return np.tile(one_output, self.outputs or 1)

    def subsample(self, stride: int) -> Self:
        """Every `stride`-th row, weighted to stand for all of them."""
        x = self.x[::stride] if isinstance(self.x, FactorMatrix) else self.x[::stride].astype(float)
        y, weights, offset = (each[::stride].astype(float) for each in (self.y, self.weights, self.offset))
        return attrs.evolve(self, x=x, y=y, weights=weights * stride, offset=offset)

    def with_plain_matrix(self) -> Self:
        """With a sparse matrix in place of a `FactorMatrix`, for work that needs the cells themselves."""
        return attrs.evolve(self, x=self.x.to_sparse()) if isinstance(self.x, FactorMatrix) else self

    def blocks(self) -> list[slice]:
        """Slices that cover the rows."""
        cells_per_row = max(self.cells // len(self.y), (self.outputs or 1) ** 2, _MIN_CELLS_PER_ROW)
        size = max(_BLOCK_CELLS // cells_per_row, _MIN_BLOCK_ROWS_PER_COLUMN * self.width)
        if isinstance(self.x, FactorMatrix) and not self.outputs:
            size = max(size, _FACTOR_BLOCK_ROWS)
        return [slice(start, start + size) for start in range(0, len(self.y), size)]

    def read(self, rows: slice) -> Any:
        """A block of x, centred and in float64. A sparse one stays sparse."""
        if isinstance(self.x, FactorMatrix):
            return self.x[rows]
        if is_sparse(self.x):
            return _sparse_rows(self.x, rows)
        return self.x[rows] - self.centre if self.centre.any() else self.x[rows].astype(float, copy=False)

    def sum_blocks(self, term: Callable[[slice], Any]) -> Any:
        """The sum of `term` over the blocks, on as many threads as BLAS may use."""

        def without_warnings(rows: slice) -> Any:
            with np.errstate(all="ignore"):
                return term(rows)

        blocks = self.blocks()
        if len(blocks) < _MIN_BLOCKS_FOR_THREADS:
            return reduce(add, map(without_warnings, blocks))
        return reduce(add, map_blocks(without_warnings, blocks))

    def threads(self) -> AbstractContextManager[None]:
        """The context for calls of `sum_blocks`. BLAS keeps its threads if there are too few blocks to share out."""
        return single_threaded_blas() if len(self.blocks()) >= _MIN_BLOCKS_FOR_THREADS else nullcontext()

    def score(self, terms: LikelihoodTerms, coefficients: Array) -> Array:
        """`NewtonSums.score` alone, at a fraction of the cost."""

        def block_score(rows: slice) -> Array:
            x = self.read(rows)
            slopes = terms.score(self._linear_predictor(x, coefficients, rows), self.y[rows])
            return self._score(x, slopes.reshape(len(slopes), -1).T * self.weights[rows])

        return np.asarray(self.sum_blocks(block_score))

    def sums(self, terms: LikelihoodTerms, coefficients: Array, eta: Array, *, information: bool) -> NewtonSums:
        """The sums at `coefficients`, whose linear predictor is written to `eta`. The information is optional."""

        def block_sums(rows: slice) -> NewtonSums:
            x = self.read(rows)
            eta[rows] = self._linear_predictor(x, coefficients, rows)
            slopes, curvatures = self._working_terms(terms, eta, rows)
            matrix = self._information(x, curvatures) if information else np.zeros(())
            score = self._score(x, slopes * self.weights[rows])
            return NewtonSums(self._deviance(terms, eta, rows), score, matrix, np.abs(curvatures[0, 0]).sum())

        sums: NewtonSums = self.sum_blocks(block_sums)
        return sums

    def regression_sums(self, terms: LikelihoodTerms, eta: Array) -> NewtonSums:
        """The normal equations of a weighted regression of `eta` on x, with the deviance at `eta`."""
        outputs = self.outputs or 1

        def block_sums(rows: slice) -> NewtonSums:
            x = self.read(rows)
            # Each output is regressed by itself, with positive weights.
            curvatures = np.abs(self._working_terms(terms, eta, rows)[1]) * np.eye(outputs)[:, :, None]
            targets = (eta[rows] - self.offset[rows]).reshape(-1, outputs).T
            score = self._score(x, curvatures.sum(0) * targets)
            matrix = self._information(x, curvatures)
            return NewtonSums(self._deviance(terms, eta, rows), score, matrix, curvatures[0, 0].sum())

        sums: NewtonSums = self.sum_blocks(block_sums)
        return sums

    def gram(self) -> Array:
        """X' diag(|weights|) X for the centred design X, with the intercept's column: (width, width)."""
        return self.outer_product_sum(lambda rows: np.abs(self.weights[None, None, rows]))

    def outer_product_sum(self, factors: Callable[[slice], Array]) -> Array:
        """The sum of kron(F, x x') over the rows, where `factors` gives a block's F as (outputs, outputs, rows)."""
        return np.asarray(self.sum_blocks(lambda rows: self._information(self.read(rows), factors(rows))))

    def weighted_sums(self, factors: Array) -> Array:
        """factors @ X, for `factors` of the shape (k, rows): (k, width)."""
        sums = self.sum_blocks(lambda rows: self._score(self.read(rows), factors[:, rows]))
        return np.reshape(sums, (len(factors), -1))

    def _working_terms(self, terms: LikelihoodTerms, eta: Array, rows: slice) -> tuple[Array, Array]:
        """The slopes in eta, (outputs, rows), and the weighted curvatures, (outputs, outputs, rows)."""
        outputs = self.outputs or 1
        slopes, curvatures = terms.working(eta[rows], self.y[rows])
        return slopes.reshape(-1, outputs).T, curvatures.reshape(-1, outputs, outputs).T * self.weights[rows]

    def _deviance(self, terms: LikelihoodTerms, eta: Array, rows: slice) -> float:
        return float((self.weights[rows] * terms.unit_deviance(eta[rows], self.y[rows])).sum())

    def _linear_predictor(self, x: Any, coefficients: Array, rows: slice) -> Array:
        matrix = coefficients.reshape(self.outputs, -1).T if self.outputs else coefficients
        eta: Array = x.dot(matrix[self.first_feature :])
        eta += self.offset[rows] + matrix[0] if self.intercept else self.offset[rows]
        return eta

    def _score(self, x: Any, slopes: Array) -> Array:
        score = x.column_sums(slopes) if isinstance(x, FactorMatrix) else x.T.dot(slopes.T)
        if self.intercept:
            score = np.concatenate([slopes.sum(1)[None], score])
        return np.ravel(score.T)

    def _information(self, x: Any, curvatures: Array) -> Array:
        outputs = len(curvatures)
        kept = slice(None) if self.intercept else slice(1, None)
        information = np.empty((outputs, self.width, outputs, self.width))
        for one, other in combinations_with_replacement(range(outputs), 2):
            gram = _weighted_gram(x, curvatures[one, other])[kept, kept]
            information[one, :, other] = gram
            information[other, :, one] = gram
        return information.reshape(outputs * self.width, -1)


def _sparse_rows(x: Any, rows: slice) -> Any:
    """SciPy's own slice tests the column of every entry, twice."""
    starts = x.indptr[rows.start : rows.stop + 1]
    entries = slice(starts[0], starts[-1])
    parts = (x.data[entries].astype(float), x.indices[entries], starts - starts[0])
    return type(x)(parts, (len(starts) - 1, x.shape[1]))


def _weighted_gram(x: Any, weights: Array) -> Array:
    """[1 x]' diag(weights) [1 x]. Where one matrix times itself will do, BLAS does half the work.

    `dot` lets other threads run, which `@` does not for a small result.
    """
    if isinstance(x, FactorMatrix):
        return x.gram(weights)
    size = x.shape[1] + 1
    gram = np.empty((size, size))
    gram[0, 0] = weights.sum()
    gram[0, 1:] = gram[1:, 0] = x.T.dot(weights)
    lowest = weights.min()
    highest = weights.max()
    if is_sparse(x):
        scaled = x.copy()
        scaled.data *= np.repeat(weights, np.diff(x.indptr))
        gram[1:, 1:] = x.T.tocsr().dot(scaled).toarray()
    elif lowest == highest:
        gram[1:, 1:] = lowest * x.T.dot(x)
    elif lowest >= 0 or highest <= 0:
        scaled = np.einsum("ij,i->ij", x, np.sqrt(np.abs(weights)))
        gram[1:, 1:] = np.sign(lowest + highest) * scaled.T.dot(scaled)
    else:
        gram[1:, 1:] = (x.T * weights).dot(x)
    return gram
