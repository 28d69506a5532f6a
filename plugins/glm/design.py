"""A GLM's rows, and the sums over them that Newton's method needs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from itertools import combinations_with_replacement
from operator import add
from typing import Any, Self

import attrs
import numpy as np
from threadpoolctl import ThreadpoolController

from karush.core.arrays import Array
from karush.core.glm import GLM
from karush.plugins.glm import generic

_BLOCK_CELLS = 2**18
_FEWEST_BLOCKS_FOR_THREADS = 4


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
    """Rows with a weight above 0. `centre` is taken from x, which keeps the information well conditioned."""

    x: Array
    y: Array
    weights: Array
    offset: Array
    centre: Array
    intercept: bool

    @property
    def width(self) -> int:
        return int(self.x.shape[1]) + self.intercept

    def every(self, stride: int) -> Self:
        """A subsample, weighted to stand for all the rows."""
        x, y, weights, offset = (each[::stride].copy() for each in (self.x, self.y, self.weights, self.offset))
        return attrs.evolve(self, x=x, y=y, weights=weights * stride, offset=offset)

    def total(self, term: Callable[[slice], Any], outputs: int = 1) -> Any:
        """The sum of `term` over blocks of rows that fit in the cache, on as many threads as BLAS may use."""

        def quietly(rows: slice) -> Any:
            with np.errstate(all="ignore"):
                return term(rows)

        size = max(_BLOCK_CELLS // max(self.width, outputs**2, 16), 2 * self.width)
        blocks = [slice(start, start + size) for start in range(0, len(self.y), size)]
        threads = _blas_threads() if len(blocks) >= _FEWEST_BLOCKS_FOR_THREADS else 1
        if threads == 1:
            return reduce(add, map(quietly, blocks))
        with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            return reduce(add, pool.map(quietly, blocks))

    def sums(self, family: GLM, unit: float, coefficients: Array | None, eta: Array) -> Sums:
        """The sums at `coefficients`, whose linear predictor is written to `eta`.

        Without coefficients they are taken at `eta` as it is, and the score is that of a regression on it.
        """
        sums: Sums = self.total(partial(self._block_sums, family, unit, coefficients, eta), family.outputs or 1)
        return sums

    def _block_sums(self, family: GLM, unit: float, coefficients: Array | None, eta: Array, rows: slice) -> Sums:
        x = self.x[rows] - self.centre if self.centre.any() else self.x[rows].astype(float, copy=False)
        y, weights, offset, eta, outputs = (
            self.y[rows],
            self.weights[rows],
            self.offset[rows],
            eta[rows],
            family.outputs or 1,
        )
        if coefficients is not None:
            matrix = coefficients.reshape(outputs, -1).T
            linear = x.dot(matrix[1:]) + matrix[0] if self.intercept else x.dot(matrix)
            np.add(linear.reshape(eta.shape), offset, out=eta)
        slopes, curvatures = generic.working(family, eta, y, unit)
        slopes, curvatures = slopes.reshape(-1, outputs).T, curvatures.reshape(-1, outputs, outputs).T * weights
        if coefficients is None:
            curvatures = np.abs(curvatures) * np.eye(outputs)[:, :, None]
            slopes = curvatures.sum(0) * (eta - offset).reshape(-1, outputs).T
        else:
            slopes = slopes * weights
        first = int(not self.intercept)
        score = np.hstack([slopes.sum(1, keepdims=True), slopes.dot(x)])[:, first:].ravel()
        information = np.empty((outputs, self.width) * 2)
        for one, other in combinations_with_replacement(range(outputs), 2):
            information[one, :, other] = information[other, :, one] = _gram(x, curvatures[one, other])[first:, first:]
        deviance = float(weights @ generic.deviance(family, eta, y))
        return Sums(deviance, score, information.reshape(len(score), -1), np.abs(curvatures[0, 0]).sum())


def _gram(x: Array, weights: Array) -> Array:
    """[1 x]' diag(weights) [1 x]. Where one matrix times itself will do, BLAS does half the work.

    `dot` lets other threads run, which `@` does not for a small result.
    """
    gram = np.empty((x.shape[1] + 1,) * 2)
    gram[0, 0] = weights.sum()
    gram[0, 1:] = gram[1:, 0] = weights.dot(x)
    if weights.min() >= 0:
        scaled = x * np.sqrt(weights)[:, None]
        gram[1:, 1:] = scaled.T.dot(scaled)
    else:
        gram[1:, 1:] = (x.T * weights).dot(x)
    return gram


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    return min((int(library["num_threads"]) for library in _blas().info()), default=1)
