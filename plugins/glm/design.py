"""A GLM's rows, and the sums over them that Newton's method needs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import combinations_with_replacement
from operator import add
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.glm import GLM
from karush.plugins.glm import generic
from karush.toolkit.jit.threads import in_place_of_blas, map_blocks

_BLOCK_CELLS = 2**18
_MIN_BLOCKS_FOR_THREADS = 4


@attrs.frozen(eq=False)
class Sums:
    """Coefficients run through one output after another, with the intercept first in each.

    `precision` is the information about a shift of every row's linear predictor.
    """

    deviance: float
    score: Array
    information: Array
    precision: float

    def __add__(self, other: Self) -> "Sums":
        return Sums(
            self.deviance + other.deviance,
            self.score + other.score,
            self.information + other.information,
            self.precision + other.precision,
        )

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.deviance + self.score.sum() + self.information.sum()))


@attrs.frozen(eq=False)
class Design:
    """Rows with a weight above 0. `centre` is taken from x, which keeps the information well conditioned.

    `x` is an array, a `Lazy` or a CSR matrix, and is only ever read in blocks.
    """

    x: Any
    y: Array
    weights: Array
    offset: Array
    centre: Array
    intercept: bool

    @property
    def width(self) -> int:
        return int(self.x.shape[1]) + self.intercept

    @property
    def cells(self) -> int:
        """How many numbers a pass over x reads."""
        return int(getattr(self.x, "nnz", len(self.y) * self.width))

    def every(self, stride: int) -> Self:
        """A subsample, weighted to stand for all the rows."""
        x, y, weights, offset = (each[::stride].astype(float) for each in (self.x, self.y, self.weights, self.offset))
        return attrs.evolve(self, x=x, y=y, weights=weights * stride, offset=offset)

    def total(self, term: Callable[[slice], Any], outputs: int = 1) -> Any:
        """The sum of `term` over blocks of rows that fit in the cache, on as many threads as BLAS may use."""

        def quietly(rows: slice) -> Any:
            with np.errstate(all="ignore"):
                return term(rows)

        blocks = self._blocks(outputs)
        return reduce(add, (map_blocks if len(blocks) >= _MIN_BLOCKS_FOR_THREADS else map)(quietly, blocks))

    def threads(self, outputs: int) -> AbstractContextManager[None]:
        """The context for calls of `total`. BLAS keeps its threads if there are too few blocks to share out."""
        return in_place_of_blas() if len(self._blocks(outputs)) >= _MIN_BLOCKS_FOR_THREADS else nullcontext()

    def score(self, family: GLM, unit: float, coefficients: Array) -> Array:
        """`Sums.score` alone, at a fraction of the cost."""

        def term(rows: slice) -> Array:
            x = self._block(rows)
            slopes = generic.score(family, self._predictor(family, x, coefficients, rows), self.y[rows], unit)
            return self._score(x, slopes.reshape(len(slopes), -1).T * self.weights[rows])

        score: Array = self.total(term, family.outputs or 1)
        return score

    def sums(self, family: GLM, unit: float, coefficients: Array | None, eta: Array, gram: bool = True) -> Sums:
        """The sums at `coefficients`, whose linear predictor is written to `eta`. Only `gram` gives the information.

        Without coefficients they are taken at `eta` as it is, and the score is that of a regression on it.
        """
        sums: Sums = self.total(partial(self._block_sums, family, unit, coefficients, eta, gram), family.outputs or 1)
        return sums

    def _blocks(self, outputs: int) -> list[slice]:
        size = max(_BLOCK_CELLS // max(self.cells // len(self.y), outputs**2, 16), 4 * self.width)
        return [slice(start, start + size) for start in range(0, len(self.y), size)]

    def _block_sums(
        self, family: GLM, unit: float, coefficients: Array | None, eta: Array, gram: bool, rows: slice
    ) -> Sums:
        x, y, weights, eta, outputs = (
            self._block(rows),
            self.y[rows],
            self.weights[rows],
            eta[rows],
            family.outputs or 1,
        )
        if coefficients is not None:
            eta[...] = self._predictor(family, x, coefficients, rows)
        slopes, curvatures = generic.working(family, eta, y, unit)
        slopes, curvatures = slopes.reshape(-1, outputs).T, curvatures.reshape(-1, outputs, outputs).T * weights
        if coefficients is None:
            curvatures = np.abs(curvatures) * np.eye(outputs)[:, :, None]
            slopes = curvatures.sum(0) * (eta - self.offset[rows]).reshape(-1, outputs).T
        else:
            slopes = slopes * weights
        deviance = float((weights * generic.deviance(family, eta, y)).sum())
        information = self._information(x, curvatures) if gram else np.zeros(())
        return Sums(deviance, self._score(x, slopes), information, np.abs(curvatures[0, 0]).sum())

    def _block(self, rows: slice) -> Any:
        if hasattr(self.x, "indptr"):
            return _sparse_rows(self.x, rows)
        return self.x[rows] - self.centre if self.centre.any() else self.x[rows].astype(float, copy=False)

    def _predictor(self, family: GLM, x: Any, coefficients: Array, rows: slice) -> Array:
        matrix = coefficients.reshape(family.outputs, -1).T if family.outputs else coefficients
        eta: Array = x.dot(matrix[int(self.intercept) :])
        eta += self.offset[rows] + matrix[0] if self.intercept else self.offset[rows]
        return eta

    def _score(self, x: Any, slopes: Array) -> Array:
        score = np.concatenate([slopes.sum(1)[None], x.T.dot(slopes.T)])
        return score[int(not self.intercept) :].T.ravel()

    def _information(self, x: Any, curvatures: Array) -> Array:
        outputs, first = len(curvatures), int(not self.intercept)
        information = np.empty((outputs, self.width) * 2)
        for one, other in combinations_with_replacement(range(outputs), 2):
            information[one, :, other] = information[other, :, one] = _gram(x, curvatures[one, other])[first:, first:]
        return information.reshape(outputs * self.width, -1)


def _sparse_rows(x: Any, rows: slice) -> Any:
    """SciPy's own slice tests the column of every entry, twice."""
    starts = x.indptr[rows.start : rows.stop + 1]
    entries = slice(starts[0], starts[-1])
    parts = x.data[entries].astype(float), x.indices[entries], starts - starts[0]
    return type(x)(parts, (len(starts) - 1, x.shape[1]))


def _gram(x: Any, weights: Array) -> Array:
    """[1 x]' diag(weights) [1 x]. Where one matrix times itself will do, BLAS does half the work.

    `dot` lets other threads run, which `@` does not for a small result.
    """
    gram, low, high = np.empty((x.shape[1] + 1,) * 2), weights.min(), weights.max()
    gram[0, 0] = weights.sum()
    gram[0, 1:] = gram[1:, 0] = x.T.dot(weights)
    if not isinstance(x, np.ndarray):
        scaled = x.copy()
        scaled.data *= np.repeat(weights, np.diff(x.indptr))
        gram[1:, 1:] = x.T.tocsr().dot(scaled).toarray()
    elif low == high:
        gram[1:, 1:] = low * x.T.dot(x)
    elif low >= 0 or high <= 0:
        scaled = np.einsum("ij,i->ij", x, np.sqrt(np.abs(weights)))
        gram[1:, 1:] = np.sign(low + high) * scaled.T.dot(scaled)
    else:
        gram[1:, 1:] = (x.T * weights).dot(x)
    return gram
