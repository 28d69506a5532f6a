"""Iteratively reweighted least squares (IRLS), which is Newton's method with the expected information.

From Nelder and Wedderburn, "Generalized linear models" (1972). The information costs several times as much as the
score, so a large fit starts on a subsample, and goes on by quasi-Newton (BFGS) steps that need the score alone.

Progress is measured by the Newton decrement, step · score. Here it is divided by a `scale`, so that it is the square
of the step's typical effect on the linear predictor, relative to that predictor's spread.
"""

from contextlib import suppress

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import SolveError
from karush.core.glm import GLM
from karush.plugins.glm.family import is_least_squares
from karush.plugins.glm.newton.design import Design, NewtonSums
from karush.plugins.glm.newton.whitening import positive_inverse_root, whiten
from karush.toolkit.families import initial_predictor, likelihood_terms

TOLERANCE = 1e-7
"""A fit stops when a step would move the linear predictor by less than this share of its spread."""

_MAX_STEPS = 500
_MAX_HALVINGS = 40
_SCALE_SAMPLE_ROWS = 4096
_DEVIANCE_ROUNDING = 1e-12
_MIN_SLOPE_REDUCTION = 0.99
"""A step may raise the deviance by that rounding error if it leaves less than this share of the slope."""
_LENGTH_WEIGHT = 1e-4
"""Convergence also bounds the step's length in the first information, to 100 times the tolerance."""
_MAX_STALLED_DECREMENT = 1e-6
"""A line search that fails below this has met rounding error. Above it, the fit has failed."""
_VANISHED_INFORMATION = 1e-9
_LONG_STEP = 1e-3
"""Under separation, the information along a step falls to that share of the first, while the step stays long."""
_MAX_START_DEVIANCE_RATIO = 1e3
"""A first regression whose deviance is this many times that of its targets has left the link's domain."""

_MIN_SUBSAMPLE_STRIDE = 4
_MAX_SUBSAMPLE_STRIDE = 16
_MIN_SUBSAMPLE_ROWS = 2000
_MIN_SUBSAMPLE_ROWS_PER_COEFFICIENT = 30
_MAX_SUBSAMPLE_CELLS = 2**23
SUBSAMPLE_TOLERANCE = 0.03
"""About the subsample's own sampling error."""

_MIN_CELLS_FOR_BFGS = 2**15
_QUADRATIC_DECREMENT = 0.02
"""Below this, the likelihood is close enough to a quadratic for steps that do not check the deviance."""
_MAX_BFGS_CONTRACTION = 0.1
"""A step that leaves more than this share of the decrement shows that the information is out of date."""
BFGS_SAFETY = 4
"""The steps go on until the next decrement is expected to be this many times below the goal."""


@attrs.frozen(eq=False)
class _Iterate:
    """Flat coefficients, their linear predictor, and the sums there with the penalty added."""

    coefficients: Array
    eta: Array
    sums: NewtonSums


@attrs.frozen(eq=False)
class IRLSResult:
    """The flat coefficients of a `Design`, with their covariance at a dispersion of 1."""

    coefficients: Array
    covariance: Array
    free_directions: Array
    """(coefficients, rank): a basis of the changes that the rows determine, and that no constraint forbids."""
    eta: Array
    deviance: float
    condition: float
    """The condition number of an information matrix on the way."""
    null_loadings: Array
    """Each coefficient's part in the directions along which the likelihood is constant: collinearity."""
    separation_loadings: Array
    """Each coefficient's part in a direction along which the likelihood rises for ever: separation."""
    steps: int
    scale: float
    """What divides the Newton decrement."""
    active: tuple[str, ...] = ()
    """The requirements that hold the coefficients back."""

    @property
    def rank(self) -> int:
        return int(self.free_directions.shape[1])


def predictor_spread(design: Design, family: GLM) -> float:
    """A typical change in the linear predictor, from a sample of the labels."""
    some_labels = design.y[:: len(design.y) // _SCALE_SAMPLE_ROWS + 1]
    return float(initial_predictor(family, some_labels).std()) or 1.0


def choose_subsample(design: Design, family: GLM) -> Design | None:
    """A few of the rows to start a fit on, or None if that would not pay."""
    rows_needed = max(_MIN_SUBSAMPLE_ROWS, _MIN_SUBSAMPLE_ROWS_PER_COEFFICIENT * design.width)
    stride = min(len(design.y) // rows_needed, _MAX_SUBSAMPLE_STRIDE)
    if stride < _MIN_SUBSAMPLE_STRIDE or is_least_squares(family):
        return None
    return design.subsample(max(stride, design.cells // _MAX_SUBSAMPLE_CELLS))


def shows_separation(decrement: float, length: float) -> bool:
    """Whether a step has next to no information now, though its `length` in the first information is not small."""
    return decrement < _VANISHED_INFORMATION * min(length, _LONG_STEP) and length > _VANISHED_INFORMATION


class IRLS:
    """Minimises (deviance + sum(ridge · coefficients²)) / 2. The intercept has no penalty.

    Args:
        design: The rows.
        family: A family on the host.
        ridge: One penalty for all columns of x, or one for each.
        tolerance: As `TOLERANCE`.
    """

    def __init__(self, design: Design, family: GLM, ridge: float | Array, tolerance: float = TOLERANCE) -> None:
        self._design = design
        self._family = family
        self._ridge = ridge
        self._tolerance = tolerance
        self._outputs = family.outputs or 1
        self._penalty = design.penalties(ridge)
        self._eta_spread = predictor_spread(design, family)
        self._terms = likelihood_terms(family, self._eta_spread)
        self._constant_information: Array | None = None
        """The information of least squares, which is computed once."""

    def solve(self, warm_start: Array | None = None) -> IRLSResult:
        """Find the coefficients, from `warm_start` if those are given and have a finite likelihood."""
        with np.errstate(all="ignore"):
            if warm_start is None:
                warm_start = self._subsample_start()
            if warm_start is not None:
                point = self._evaluate(warm_start)
                if point.sums.is_finite:
                    return self._iterate(point, point.sums)
            return self._iterate(*self._cold_start())

    def _iterate(self, point: _Iterate, first: NewtonSums) -> IRLSResult:
        """Newton steps from `point`. The `first` information sets the rank, the basis and the scale."""
        whitening = whiten(first.information)
        basis = whitening.basis
        scale = first.shift_information * self._eta_spread**2
        for steps in range(1, _MAX_STEPS + 1):
            whitened_step = point.sums.score @ basis
            covariance_root = basis
            if point.sums.information is not first.information:
                root = positive_inverse_root(basis.T @ point.sums.information @ basis)
                whitened_step = root @ (whitened_step @ root)
                covariance_root = basis @ root
            step = basis @ whitened_step
            covariance = covariance_root @ covariance_root.T
            decrement = step @ point.sums.score / scale
            length = whitened_step @ whitened_step / scale

            has_converged = max(decrement, _LENGTH_WEIGHT * length) <= self._tolerance**2
            is_separated = shows_separation(decrement, length)
            if not (has_converged or is_separated):
                next_point = self._advance(point, step, covariance, scale)
                if next_point is not None:
                    point = next_point
                    continue
            if decrement > _MAX_STALLED_DECREMENT and not has_converged:
                break
            scaled_step = np.abs(step * whitening.column_norms)
            return IRLSResult(
                coefficients=point.coefficients + step if has_converged else point.coefficients,
                covariance=covariance,
                free_directions=covariance_root,
                eta=point.eta,
                deviance=point.sums.deviance - self._penalty @ point.coefficients**2,
                condition=whitening.condition,
                null_loadings=whitening.null_loadings,
                separation_loadings=scaled_step / scaled_step.max() if is_separated else np.zeros_like(step),
                steps=steps,
                scale=scale,
            )
        raise SolveError("The GLM did not converge. Try the family's default link, or a ridge penalty.")

    def _advance(self, point: _Iterate, step: Array, covariance: Array, scale: float) -> _Iterate | None:
        """The next iterate: after several BFGS steps where those pay, and else after one Newton step."""
        is_quadratic = step @ point.sums.score < _QUADRATIC_DECREMENT * scale
        information_is_costly = self._design.cells >= _MIN_CELLS_FOR_BFGS and self._constant_information is None
        if is_quadratic and information_is_costly:
            coefficients, _ = self._bfgs_steps(point.coefficients, covariance, scale, point.sums.score)
            if coefficients is not point.coefficients:
                trial = self._evaluate(coefficients)
                if trial.sums.is_finite and trial.sums.deviance < point.sums.deviance + _DEVIANCE_ROUNDING * scale:
                    return trial
        return self._line_search(point, step, scale)

    def _bfgs_steps(self, coefficients: Array, covariance: Array, scale: float, score: Array) -> tuple[Array, float]:
        """Step for as long as that converges fast. Returns the coefficients, and the last step's decrement."""
        step = covariance @ score
        while True:
            next_score = self._score(coefficients + step)
            contraction = next_score @ covariance @ next_score / (step @ score)
            if not 0 <= contraction < 1:
                return coefficients, step @ score / scale
            coefficients = coefficients + step
            covariance = _bfgs_update(covariance, step, score - next_score)
            score = next_score
            step = covariance @ score
            is_worth_another = BFGS_SAFETY * contraction * (step @ score) > scale * self._tolerance**2
            if contraction > _MAX_BFGS_CONTRACTION or not is_worth_another:
                return coefficients + step, step @ score / scale

    def _line_search(self, point: _Iterate, step: Array, scale: float) -> _Iterate | None:
        """Halve the step until the deviance falls. Near the answer rounding hides that, so the slope decides."""
        rounding = _DEVIANCE_ROUNDING * (abs(point.sums.deviance) + scale)
        for halvings in range(_MAX_HALVINGS):
            trial = self._evaluate(point.coefficients + step / 2**halvings)
            is_flatter = abs(step @ trial.sums.score) < _MIN_SLOPE_REDUCTION * step @ point.sums.score
            slack = rounding if is_flatter else 0.0
            if trial.sums.is_finite and trial.sums.deviance < point.sums.deviance + slack:
                return trial
        return None

    def _subsample_start(self) -> Array | None:
        """Coefficients near the answer, from a few of many rows. None if the rows are few, or if those mislead."""
        subsample = choose_subsample(self._design, self._family)
        if subsample is None:
            return None
        with suppress(SolveError):
            rough = IRLS(subsample, self._family, self._ridge, SUBSAMPLE_TOLERANCE).solve()
            if not rough.separation_loadings.any():
                score = self._score(rough.coefficients)
                start, decrement = self._bfgs_steps(rough.coefficients, rough.covariance, rough.scale, score)
                if decrement < _QUADRATIC_DECREMENT:
                    return start
        return None

    def _cold_start(self) -> tuple[_Iterate, NewtonSums]:
        """Regress on the labels' own linear predictors. If that leaves the link's domain, start from a constant."""
        rough_eta = initial_predictor(self._family, self._design.y)
        first = self._design.regression_sums(self._terms, rough_eta)
        first += NewtonSums.of_ridge(self._penalty, np.zeros_like(self._penalty))
        if not np.isfinite(first.information).all():
            raise SolveError("The GLM's sums overflow. Rescale the columns or the labels.")
        # That regression takes the weights' absolute values.
        if is_least_squares(self._family) and not self._design.has_negative_weights:
            self._constant_information = first.information
        basis = whiten(first.information).basis
        point = self._evaluate(basis @ (basis.T @ first.score))
        is_plausible = point.sums.is_finite and point.sums.deviance < _MAX_START_DEVIANCE_RATIO * abs(first.deviance)
        if self._design.intercept and not is_plausible:
            intercepts = np.zeros((self._outputs, self._design.width))
            intercepts[:, 0] = (rough_eta - self._design.offset).mean(0)
            constant = self._evaluate(intercepts.ravel())
            if not (point.sums.is_finite and point.sums.deviance < constant.sums.deviance):
                point = constant
        if not point.sums.is_finite:
            raise SolveError("The GLM found no start with a finite likelihood. Try the family's default link.")
        return point, first

    def _evaluate(self, coefficients: Array) -> _Iterate:
        rows = len(self._design.y)
        eta = np.empty((rows, self._outputs) if self._family.outputs else rows)
        sums = self._design.sums(self._terms, coefficients, eta, information=self._constant_information is None)
        if self._penalty.any():
            sums += NewtonSums.of_ridge(self._penalty, coefficients)
        if self._constant_information is not None:
            sums = attrs.evolve(sums, information=self._constant_information)
        return _Iterate(coefficients, eta, sums)

    def _score(self, coefficients: Array) -> Array:
        return np.asarray(self._design.score(self._terms, coefficients) - self._penalty * coefficients)


def _bfgs_update(covariance: Array, step: Array, score_change: Array) -> Array:
    """The nearest inverse information that maps this change in the score to the step that made it."""
    mapped = covariance @ score_change
    curvature = step @ score_change
    half = np.outer(step * (1 + score_change @ mapped / curvature) / 2 - mapped, step / curvature)
    return np.asarray(covariance + half + half.T)
