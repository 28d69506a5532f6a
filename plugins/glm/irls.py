"""Iteratively reweighted least squares, which is Newton's method with the expected information.

From Nelder and Wedderburn, "Generalized linear models" (1972).
"""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import SolveError
from karush.core.glm import GLM
from karush.plugins.glm import generic
from karush.plugins.glm.design import Design, Sums

_MOST_STEPS = 500
_MOST_HALVINGS = 40
_RANK_TOLERANCE = 1e-13
_SUBSAMPLE = 16


@attrs.frozen(eq=False)
class Point:
    """Flat coefficients, their linear predictor, and the sums there with the penalty added."""

    coefficients: Array
    eta: Array
    sums: Sums


@attrs.frozen(eq=False)
class Solution:
    """`flat` and `runaway` say how much each coefficient takes part in a direction that has no maximum.

    The likelihood is constant along the first, and rises for ever along the second.
    """

    coefficients: Array
    covariance: Array
    eta: Array
    deviance: float
    rank: int
    flat: Array
    runaway: Array
    steps: int


class IRLS:
    """Minimises (deviance + ridge |coefficients|²) / 2. The intercept has no penalty.

    It stops when a step would move the linear predictor by less than `tolerance` times its spread.
    """

    def __init__(self, design: Design, family: GLM, ridge: float, tolerance: float = 1e-7) -> None:
        self._design, self._family, self._ridge, self._tolerance = design, family, ridge, tolerance
        self._outputs = family.outputs or 1
        self._penalty = np.tile(float(ridge) * (np.arange(design.width) >= design.intercept), self._outputs)
        self._unit = float(generic.start(family, design.y[:: len(design.y) // 4096 + 1]).std()) or 1.0

    def solve(self, warm: Array | None = None) -> Solution:
        """`warm` holds coefficients that are near the answer."""
        with np.errstate(all="ignore"):
            warm = self._from_subsample() if warm is None else warm
            if warm is not None and (point := self._evaluate(warm)).sums.finite:
                return self._iterate(point, point.sums)
            return self._iterate(*self._cold_start())

    def _iterate(self, point: Point, first: Sums) -> Solution:
        """The `first` information sets the rank, the basis and the scale of the tolerances."""
        basis, flat, sizes = _whiten(first.information)
        scale = first.precision * self._unit**2
        for steps in range(1, _MOST_STEPS + 1):
            inverse = _inverse(basis.T @ point.sums.information @ basis)
            whitened = inverse @ (basis.T @ point.sums.score)
            step = basis @ whitened
            gain, length = step @ point.sums.score / scale, whitened @ whitened / scale
            # The information along the step has all but gone, and yet the step is not small.
            runs_away = gain < 1e-9 * min(length, 1e-3) and length > 1e-9
            arrived = max(gain, 1e-4 * length) <= self._tolerance**2
            following = None if runs_away or arrived else self._search(point, step, scale)
            if following:
                point = following
            elif gain > 1e-6 and not arrived:
                break
            else:
                return Solution(
                    coefficients=point.coefficients + step * arrived,
                    covariance=basis @ inverse @ basis.T,
                    eta=point.eta,
                    deviance=point.sums.deviance - self._penalty @ point.coefficients**2,
                    rank=basis.shape[1],
                    flat=flat,
                    runaway=np.abs(step * sizes) / np.abs(step * sizes).max() if runs_away else np.zeros_like(step),
                    steps=steps,
                )
        raise SolveError("The GLM did not converge. Try the family's default link, or a ridge penalty.")

    def _search(self, point: Point, step: Array, scale: float) -> Point | None:
        """Halve the step until the deviance falls. Near the answer rounding hides that, so the slope decides."""
        for halvings in range(_MOST_HALVINGS):
            trial = self._evaluate(point.coefficients + step / 2**halvings)
            flatter = abs(step @ trial.sums.score) < 0.99 * step @ point.sums.score
            slack = 1e-12 * (abs(point.sums.deviance) + scale) * flatter
            if trial.sums.finite and trial.sums.deviance < point.sums.deviance + slack:
                return trial
        return None

    def _from_subsample(self) -> Array | None:
        """A start from a few of many rows, which saves most of the passes over all of them."""
        if len(self._design.y) < _SUBSAMPLE * max(1000, 30 * self._design.width):
            return None
        try:
            rough = IRLS(self._design.every(_SUBSAMPLE), self._family, self._ridge, tolerance=0.03).solve()
        except SolveError:
            return None
        return None if rough.runaway.any() else rough.coefficients

    def _cold_start(self) -> tuple[Point, Sums]:
        """Regress on the labels' own linear predictors. If that leaves the link's domain, start from a constant."""
        rough = generic.start(self._family, self._design.y)
        first = self._design.sums(self._family, self._unit, None, rough) + self._penalised(0 * self._penalty)
        if not np.isfinite(first.information).all():
            raise SolveError("The GLM's sums overflow. Rescale the columns or the labels.")
        basis = _whiten(first.information)[0]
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
        sums = self._design.sums(self._family, self._unit, coefficients, eta)
        return Point(coefficients, eta, sums + self._penalised(coefficients) if self._ridge else sums)

    def _penalised(self, coefficients: Array) -> Sums:
        return Sums(self._penalty @ coefficients**2, -self._penalty * coefficients, np.diag(self._penalty), 0.0)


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
