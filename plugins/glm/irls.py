"""Iteratively reweighted least squares, which is Newton's method with the expected information.

From Nelder and Wedderburn, "Generalized linear models" (1972). The information costs several times as much as the
score, so on a large table each one serves for as many steps as it can.
"""

from contextlib import suppress

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import SolveError
from karush.core.glm import GLM
from karush.plugins.glm import generic
from karush.plugins.glm.continuous import is_least_squares
from karush.plugins.glm.design import Design, Sums

_MAX_STEPS = 500
_MAX_HALVINGS = 40
_RANK_TOLERANCE = 1e-13
_STRIDES = 4, 16
_MAX_SUBSAMPLE_CELLS = 2**23
_MIN_CELLS_TO_COAST = 2**15
_MAX_INVERTED_WHOLE = 48
_NEAR = 0.02
"""Below this gain, the likelihood is close enough to a quadratic for steps that do not check the deviance."""
_SLOW = 0.1
"""A step that leaves more than this share of the gain shows that the information is out of date."""


@attrs.frozen(eq=False)
class Point:
    """Flat coefficients, their linear predictor, and the sums there with the penalty added."""

    coefficients: Array
    eta: Array
    sums: Sums


@attrs.frozen(eq=False)
class Solution:
    """`flat` and `runaway` say how much each coefficient takes part in a direction that has no maximum.

    The likelihood is constant along the first, and rises for ever along the second. Gains are measured by `scale`.
    """

    coefficients: Array
    covariance: Array
    eta: Array
    deviance: float
    rank: int
    flat: Array
    runaway: Array
    steps: int
    scale: float


class IRLS:
    """Minimises (deviance + ridge |coefficients|²) / 2. The intercept has no penalty.

    It stops when a step would move the linear predictor by less than `tolerance` times its spread.
    """

    def __init__(self, design: Design, family: GLM, ridge: float, tolerance: float = 1e-7) -> None:
        self._design, self._family, self._ridge, self._tolerance = design, family, ridge, tolerance
        self._outputs = family.outputs or 1
        self._penalty = np.tile(float(ridge) * (np.arange(design.width) >= design.intercept), self._outputs)
        self._unit = float(generic.start(family, design.y[:: len(design.y) // 4096 + 1]).std()) or 1.0
        self._information: Array | None = None

    def solve(self, warm: Array | None = None) -> Solution:
        """`warm` holds coefficients that are near the answer."""
        with np.errstate(all="ignore"):
            if warm is None and (solution := self._from_subsample()):
                return solution
            if warm is not None and (point := self._evaluate(warm)).sums.finite:
                return self._iterate(point, point.sums)
            return self._iterate(*self._cold_start())

    def _iterate(self, point: Point, first: Sums) -> Solution:
        """The `first` information sets the rank, the basis and the scale of the tolerances."""
        basis, flat, sizes = _whiten(first.information)
        scale = first.precision * self._unit**2
        for steps in range(1, _MAX_STEPS + 1):
            current = point.sums.information
            whitened, factor = point.sums.score @ basis, basis
            if current is not first.information:
                root = _positive_root(basis.T @ current @ basis)
                whitened, factor = root @ (whitened @ root), basis @ root
            step, covariance = basis @ whitened, factor @ factor.T
            gain, length = step @ point.sums.score / scale, whitened @ whitened / scale
            # The information along the step has all but gone, and yet the step is not small.
            runs_away = gain < 1e-9 * min(length, 1e-3) and length > 1e-9
            arrived = max(gain, 1e-4 * length) <= self._tolerance**2
            following = None if runs_away or arrived else self._advance(point, step, covariance, scale)
            if following:
                point = following
            elif gain > 1e-6 and not arrived:
                break
            else:
                return Solution(
                    coefficients=point.coefficients + step * arrived,
                    covariance=covariance,
                    eta=point.eta,
                    deviance=point.sums.deviance - self._penalty @ point.coefficients**2,
                    rank=basis.shape[1],
                    flat=flat,
                    runaway=np.abs(step * sizes) / np.abs(step * sizes).max() if runs_away else np.zeros_like(step),
                    steps=steps,
                    scale=scale,
                )
        raise SolveError("The GLM did not converge. Try the family's default link, or a ridge penalty.")

    def _advance(self, point: Point, step: Array, covariance: Array, scale: float) -> Point | None:
        is_near = step @ point.sums.score < _NEAR * scale
        if is_near and self._design.cells >= _MIN_CELLS_TO_COAST and self._information is None:
            further = self._coast(point.coefficients, covariance, scale, point.sums.score)[0]
            if further is not point.coefficients:
                trial = self._evaluate(further)
                if trial.sums.finite and trial.sums.deviance < point.sums.deviance + 1e-12 * scale:
                    return trial
        return self._search(point, step, scale)

    def _coast(self, coefficients: Array, covariance: Array, scale: float, score: Array) -> tuple[Array, float]:
        """Quasi-Newton steps (BFGS) from this `score`, for as long as they converge fast, and the last one's gain."""
        step = covariance @ score
        while True:
            following = self._score(coefficients + step)
            rate = following @ covariance @ following / (step @ score)
            if not 0 <= rate < 1:
                return coefficients, step @ score / scale
            coefficients, covariance = coefficients + step, _corrected(covariance, step, score - following)
            step, score = covariance @ following, following
            if rate > _SLOW or not 4 * rate * (step @ score) > scale * self._tolerance**2:
                return coefficients + step, step @ score / scale

    def _search(self, point: Point, step: Array, scale: float) -> Point | None:
        """Halve the step until the deviance falls. Near the answer rounding hides that, so the slope decides."""
        for halvings in range(_MAX_HALVINGS):
            trial = self._evaluate(point.coefficients + step / 2**halvings)
            flatter = abs(step @ trial.sums.score) < 0.99 * step @ point.sums.score
            slack = 1e-12 * (abs(point.sums.deviance) + scale) * flatter
            if trial.sums.finite and trial.sums.deviance < point.sums.deviance + slack:
                return trial
        return None

    def _from_subsample(self) -> Solution | None:
        """Start from a few of many rows, which saves most of the work on all of them, unless those mislead."""
        stride = min(len(self._design.y) // max(1000, 30 * self._design.width), _STRIDES[1])
        if stride < _STRIDES[0] or is_least_squares(self._family):
            return None
        few = self._design.every(max(stride, self._design.cells // _MAX_SUBSAMPLE_CELLS))
        with suppress(SolveError):
            rough = IRLS(few, self._family, self._ridge, tolerance=0.03).solve()
            if not rough.runaway.any():
                score = self._score(rough.coefficients)
                start, gain = self._coast(rough.coefficients, rough.covariance, rough.scale, score)
                if gain < _NEAR and (point := self._evaluate(start)).sums.finite:
                    return self._iterate(point, point.sums)
        return None

    def _cold_start(self) -> tuple[Point, Sums]:
        """Regress on the labels' own linear predictors. If that leaves the link's domain, start from a constant."""
        rough = generic.start(self._family, self._design.y)
        first = self._design.sums(self._family, self._unit, None, rough) + self._penalised(0 * self._penalty)
        if not np.isfinite(first.information).all():
            raise SolveError("The GLM's sums overflow. Rescale the columns or the labels.")
        basis = _whiten(first.information)[0]
        self._information = first.information if is_least_squares(self._family) else None
        point = self._evaluate(basis @ (basis.T @ first.score))
        if self._design.intercept and not (point.sums.finite and point.sums.deviance < 1e3 * abs(first.deviance)):
            constant = np.zeros((self._outputs, self._design.width))
            constant[:, 0] = (rough - self._design.offset).mean(0)
            other = self._evaluate(constant.ravel())
            point = point if point.sums.finite and point.sums.deviance < other.sums.deviance else other
        if not point.sums.finite:
            raise SolveError("The GLM found no start with a finite likelihood. Try the family's default link.")
        return point, first

    def _evaluate(self, coefficients: Array) -> Point:
        rows = len(self._design.y)
        eta = np.empty((rows, self._outputs) if self._family.outputs else rows)
        sums = self._design.sums(self._family, self._unit, coefficients, eta, gram=self._information is None)
        sums = sums + self._penalised(coefficients) if self._ridge else sums
        known = self._information
        return Point(coefficients, eta, sums if known is None else attrs.evolve(sums, information=known))

    def _score(self, coefficients: Array) -> Array:
        score: Array = self._design.score(self._family, self._unit, coefficients) - self._penalty * coefficients
        return score

    def _penalised(self, coefficients: Array) -> Sums:
        return Sums(self._penalty @ coefficients**2, -self._penalty * coefficients, np.diag(self._penalty), 0.0)


def _whiten(information: Array) -> tuple[Array, Array, Array]:
    """A basis in which the information is the identity, each column's part in what it leaves out, and their sizes."""
    sizes = np.sqrt(np.abs(np.diag(information)))
    sizes[sizes == 0] = 1
    scaled = information / np.outer(sizes, sizes)
    if (root := _inverse_root(scaled)) is not None:
        return root / sizes[:, None], np.zeros_like(sizes), sizes
    values, vectors = np.linalg.eigh(scaled)
    kept = np.abs(values) > _RANK_TOLERANCE * np.abs(values).max()
    basis = vectors[:, kept] / np.sqrt(np.abs(values[kept])) / sizes[:, None]
    return basis, np.linalg.norm(vectors[:, ~kept], axis=1), sizes


def _positive_root(information: Array) -> Array:
    """`_inverse_root` with every eigenvalue made positive, so that a step goes uphill on a convex stretch too."""
    if (root := _inverse_root(information)) is not None:
        return root
    values, vectors = np.linalg.eigh(information)
    scaled: Array = vectors / np.sqrt(np.maximum(np.abs(values), 1e-15 * np.abs(values).max(initial=1e-280)))
    return scaled


def _inverse_root(matrix: Array) -> Array | None:
    """R with R R' = inverse(matrix), if that is far from singular. It costs less than the eigenvalues."""
    try:
        root: Array = _lower_inverse(np.linalg.cholesky(matrix)).T
    except np.linalg.LinAlgError:
        return None
    return root if np.square(root).sum() * np.trace(matrix) < 0.01 / _RANK_TOLERANCE else None


def _lower_inverse(lower: Array) -> Array:
    """By halves, as NumPy's inverse cannot use the zeros, and SciPy's would wake a second pool of BLAS threads."""
    if len(lower) <= _MAX_INVERTED_WHOLE:
        return np.asarray(np.linalg.inv(lower))
    half, inverse = len(lower) // 2, np.zeros_like(lower)
    inverse[:half, :half] = first = _lower_inverse(lower[:half, :half])
    inverse[half:, half:] = second = _lower_inverse(lower[half:, half:])
    inverse[half:, :half] = -second @ (lower[half:, :half] @ first)
    return inverse


def _corrected(covariance: Array, step: Array, change: Array) -> Array:
    """The nearest matrix that maps this `change` in the score to the `step` that made it."""
    mapped, curvature = covariance @ change, step @ change
    half = np.outer(step * (1 + change @ mapped / curvature) / 2 - mapped, step / curvature)
    corrected: Array = covariance + half + half.T
    return corrected
