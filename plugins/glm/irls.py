"""Iteratively reweighted least squares, which is Newton's method with the expected information.

From Nelder and Wedderburn, "Generalized linear models" (1972). Each pass reads the rows once, in blocks that
fit in the cache, and adds up the deviance, the score and the information.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import SolveError
from karush.core.glm import GLM
from karush.plugins.glm import generic

_BLOCK_CELLS = 2**17
_MOST_STEPS = 500
_MOST_HALVINGS = 40
_RANK_TOLERANCE = 1e-13
_SUBSAMPLE = 16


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

    def blocks(self, outputs: int) -> Iterator[tuple[slice, Array]]:
        """Each block of the design matrix, transposed. One buffer holds them all in turn."""
        size = min(max(_BLOCK_CELLS // max(self.width, outputs**2, 16), 512), len(self.x))
        buffer = np.ones((self.width, size))
        for start in range(0, len(self.x), size):
            rows = slice(start, start + size)
            block = buffer[:, : len(self.y[rows])]
            np.subtract(self.x[rows].T, self.centre[:, None], out=block[int(self.intercept) :])
            yield rows, block


@attrs.frozen(eq=False)
class Point:
    """Flat coefficients, those of one output after another, and the penalised sums there."""

    coefficients: Array
    eta: Array
    deviance: float
    score: Array
    information: Array
    precision: float
    """The information about a shift of every row's linear predictor."""


@attrs.frozen(eq=False)
class Solution:
    """`flat` and `runaway` say how much each coefficient takes part in a direction that has no maximum.

    The likelihood is constant along the first, and rises for ever along the second.
    """

    point: Point
    covariance: Array
    rank: int
    flat: Array
    runaway: Array
    steps: int


class IRLS:
    """Minimises (deviance + ridge |coefficients|²) / 2. The intercept has no penalty."""

    def __init__(self, design: Design, family: GLM, ridge: float) -> None:
        self._design, self._family, self._ridge, self._outputs = design, family, ridge, family.outputs or 1
        self._penalty = np.tile(ridge * (np.arange(design.width) >= design.intercept), self._outputs)
        self._unit = float(generic.start(family, design.y[:: len(design.y) // 4096 + 1]).std()) or 1.0

    def solve(self, warm: Array | None = None) -> Solution:
        """`warm` holds coefficients that are near the answer."""
        with np.errstate(all="ignore"):
            warm = self._from_subsample() if warm is None else warm
            if warm is not None and _is_finite(point := self._evaluate(warm)):
                return self._iterate(point, point)
            return self._iterate(*self._cold_start())

    def _iterate(self, point: Point, first: Point) -> Solution:
        """The information at the `first` point sets the rank, the basis and the tolerances."""
        basis, flat, sizes = _whiten(first.information)
        scale = first.precision * self._unit**2
        for steps in range(1, _MOST_STEPS + 1):
            inverse = _inverse(basis.T @ point.information @ basis)
            whitened = inverse @ (basis.T @ point.score)
            step, length = basis @ whitened, float(whitened @ whitened)
            gain = float(step @ point.score)
            # The information along the step has all but gone, and yet the step is not small.
            runs_away = gain < 1e-9 * min(length, 1e-3 * scale) and length > 1e-9 * scale
            following = None if runs_away or gain <= 1e-16 * scale else self._search(point, step, scale)
            if following is None and gain <= 1e-6 * scale:
                runaway = np.abs(step * sizes) / np.abs(step * sizes).max() if runs_away else np.zeros_like(step)
                return Solution(point, basis @ inverse @ basis.T, basis.shape[1], flat, runaway, steps)
            if following is None:
                break
            point = following
        raise SolveError("The GLM did not converge. Try the family's default link, or a ridge penalty.")

    def _search(self, point: Point, step: Array, scale: float) -> Point | None:
        """Halve the step until the deviance falls. Near the answer rounding hides that, so the slope decides."""
        for halvings in range(_MOST_HALVINGS):
            trial = self._evaluate(point.coefficients + step / 2**halvings)
            slack = 1e-12 * (abs(point.deviance) + scale) if abs(step @ trial.score) < step @ point.score else 0.0
            if _is_finite(trial) and trial.deviance < point.deviance + slack:
                return trial
        return None

    def _from_subsample(self) -> Array | None:
        """A start from a few of many rows, which saves most of the passes over all of them."""
        if len(self._design.y) < _SUBSAMPLE * max(2000, 50 * self._design.width):
            return None
        try:
            rough = IRLS(self._design.every(_SUBSAMPLE), self._family, self._ridge).solve()
        except SolveError:
            return None
        return None if rough.runaway.any() else rough.point.coefficients

    def _cold_start(self) -> tuple[Point, Point]:
        """Regress on the labels' own linear predictors. If that leaves the link's domain, start from a constant."""
        rough = generic.start(self._family, self._design.y)
        first = self._evaluate(np.zeros_like(self._penalty, float), rough)
        basis = _whiten(first.information)[0]
        point = self._evaluate(basis @ (basis.T @ first.score))
        if self._design.intercept and not (_is_finite(point) and point.deviance < 1e3 * abs(first.deviance)):
            constant = np.zeros((self._outputs, self._design.width))
            constant[:, 0] = (rough - self._design.offset).mean(0)
            point = min(point, self._evaluate(constant.ravel()), key=lambda each: (not _is_finite(each), each.deviance))
        if not _is_finite(point):
            raise SolveError("The GLM found no start with a finite likelihood. Try the family's default link.")
        return point, first

    def _evaluate(self, coefficients: Array, rough: Array | None = None) -> Point:
        """With `rough` predictors, the sums are taken there, and the score is that of a regression on them."""
        design, outputs = self._design, self._outputs
        matrix = coefficients.reshape(outputs, design.width)
        eta = np.empty((len(design.y), outputs) if self._family.outputs else len(design.y))
        score, information = np.zeros_like(matrix), np.zeros((outputs, design.width) * 2)
        deviance = precision = 0.0
        for rows, block in design.blocks(outputs):
            y, weights, offset = design.y[rows], design.weights[rows], design.offset[rows]
            eta[rows] = (matrix @ block).T.reshape(eta[rows].shape) + offset if rough is None else rough[rows]
            deviance += weights @ generic.deviance(self._family, eta[rows], y)
            slopes, curvatures = generic.working(self._family, eta[rows], y, self._unit)
            slopes, curvatures = slopes.reshape(-1, outputs), curvatures.reshape(-1, outputs, outputs)
            if rough is not None:
                curvatures = np.abs(curvatures) * np.eye(outputs)
                slopes = np.einsum("nii->ni", curvatures) * (rough[rows] - offset).reshape(-1, outputs)
            score += (slopes.T * weights) @ block.T
            precision += weights @ np.abs(curvatures[:, 0, 0])
            for one, other in combinations_with_replacement(range(outputs), 2):
                information[one, :, other] += (block * (weights * curvatures[:, one, other])) @ block.T
        upper, pull = np.triu(information.reshape(matrix.size, matrix.size)), self._penalty * coefficients
        information = upper + np.triu(upper, 1).T + np.diag(self._penalty)
        return Point(coefficients, eta, deviance + pull @ coefficients, score.ravel() - pull, information, precision)


def _is_finite(point: Point) -> bool:
    return bool(np.isfinite(point.deviance) and np.isfinite(point.score).all() and np.isfinite(point.information).all())


def _whiten(information: Array) -> tuple[Array, Array, Array]:
    """A basis in which the information is the identity, each column's part in what it leaves out, and their sizes."""
    sizes = np.sqrt(np.abs(np.diag(information)))
    sizes[sizes == 0] = 1
    values, vectors = np.linalg.eigh(information / np.outer(sizes, sizes))
    kept = np.abs(values) > _RANK_TOLERANCE * np.abs(values).max()
    basis = vectors[:, kept] / np.sqrt(np.abs(values[kept])) / sizes[:, None]
    return basis, np.linalg.norm(vectors[:, ~kept], axis=1), sizes


def _inverse(information: Array) -> Array:
    """With every eigenvalue made positive, so that a step goes uphill where the likelihood is not concave too."""
    values, vectors = np.linalg.eigh(information)
    inverse: Array = vectors / np.maximum(np.abs(values), 1e-15 * np.abs(values).max(initial=1e-280)) @ vectors.T
    return inverse
