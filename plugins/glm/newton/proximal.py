"""IRLS with a lasso penalty or constraints: each step minimises the quadratic model together with those.

With a lasso, that is the proximal Newton method (Lee, Sun and Saunders, 2014). With constraints it is sequential
quadratic programming, whose line search is on the objective plus the weighted violations (Nocedal and Wright,
"Numerical Optimization", chapter 18).
"""

from collections.abc import Sequence
from contextlib import suppress

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InfeasibleError, SolveError
from karush.core.glm import GLM
from karush.plugins.glm.newton.constrained_step import LinearConstraints, constrained_step, find_conflict
from karush.plugins.glm.newton.constraints import CoefficientConstraints
from karush.plugins.glm.newton.design import Design, NewtonSums
from karush.plugins.glm.newton.irls import (
    BFGS_SAFETY,
    IRLS,
    SUBSAMPLE_TOLERANCE,
    TOLERANCE,
    IRLSResult,
    choose_subsample,
    predictor_spread,
    shows_separation,
)
from karush.plugins.glm.newton.lasso import minimise_lasso
from karush.plugins.glm.newton.whitening import column_norms, whiten
from karush.toolkit.families import initial_predictor, likelihood_terms

_MAX_STEPS = 200
_MAX_HALVINGS = 40
_MERIT_ROUNDING = 1e-12
"""A rise in the objective by this share of it is rounding error."""
_DAMPING = 1e-11
"""This share of its diagonal makes the information positive definite. It changes the steps, and not the answer."""
_MULTIPLIER_MARGIN = 1.5
"""The line search weighs a violation by more than its multiplier, which makes every step lead down."""
_VIOLATION_SHARES = 0.25 ** np.arange(6)
"""Where the linearised means cannot meet their constraints, a step removes only a share of the violations."""
_FEASIBILITY_TOLERANCE = 1e-9
"""A constraint holds if a change of this relative size in the linear predictor would mend it."""
_MIN_ROWS_PER_COLUMN_FOR_BFGS = 100
"""With fewer, a step's own linear algebra costs more than the information does."""
_MAX_BFGS_STEPS = 20
_MIN_FREE_LOADING = 1e-9
"""In a null space of rows of unit length, a smaller singular value or entry is rounding error."""


@attrs.frozen(eq=False)
class _ConstrainedIterate:
    coefficients: Array
    eta: Array
    sums: NewtonSums
    """With the ridge penalty, and without the lasso."""
    constraints: LinearConstraints


class ProximalIRLS:
    """Minimises (deviance + ridge · |coefficients|²) / 2 + lasso · sum(|coefficients|) under constraints.

    The intercept has no penalty.
    """

    def __init__(
        self,
        design: Design,
        family: GLM,
        ridge: float | Array,
        lasso: float,
        constraints: CoefficientConstraints,
        tolerance: float = TOLERANCE,
    ) -> None:
        self._design = design
        self._family = family
        self._ridge = ridge
        self._ridges = design.penalties(ridge)
        self._lasso = lasso
        self._lassos = design.penalties(lasso)
        self._constraints = constraints
        self._tolerance = tolerance
        self._eta_spread = predictor_spread(design, family)
        self._terms = likelihood_terms(family, self._eta_spread)
        self._suits_bfgs = not constraints.owners and len(design.y) >= _MIN_ROWS_PER_COLUMN_FOR_BFGS * design.width

    def solve(self, warm_start: Array | None = None) -> IRLSResult:
        """Find the coefficients, from `warm_start` if those are given."""
        with np.errstate(all="ignore"):
            point = self._subsample_start() if warm_start is None else self._evaluate(warm_start)
            if point is None:
                point = self._cold_start()
            return self._iterate(self._meet_linear_constraints(point))

    def _iterate(self, point: _ConstrainedIterate) -> IRLSResult:
        first = point.sums
        scale = first.shift_information * self._eta_spread**2
        multipliers = np.zeros(len(self._constraints.owners))
        merit_weights = np.zeros_like(multipliers)
        for steps in range(1, _MAX_STEPS + 1):
            step, multipliers = self._step(point, multipliers)
            decrement = abs(step @ point.sums.information @ step) / scale
            length = abs(step @ first.information @ step) / scale
            is_separated = shows_separation(decrement, length)
            has_converged = max(decrement, length) <= self._tolerance**2
            if has_converged:
                point = _take_last_step(point, step)
            if (has_converged or is_separated) and not self._unmet(point, first):
                scaled_step = np.abs(step) * np.sqrt(np.abs(np.diag(first.information)))
                separation = scaled_step / scaled_step.max() if is_separated else np.zeros_like(step)
                return self._result(point, multipliers, separation, steps, scale)
            least_weights = _MULTIPLIER_MARGIN * np.abs(multipliers)
            merit_weights = np.maximum(least_weights, (merit_weights + least_weights) / 2)
            next_point = None
            if self._suits_bfgs:
                reached, _ = self._bfgs_steps(point.coefficients, point.sums.score, point.sums.information, scale)
                next_point = self._line_search(point, reached - point.coefficients, merit_weights, scale, halvings=1)
            if next_point is None:
                next_point = self._line_search(point, step, merit_weights, scale)
            if next_point is None:
                break
            point = next_point
        raise _failure(self._unmet(point, first))

    def _subsample_start(self) -> _ConstrainedIterate | None:
        """The answer, by BFGS from a fit to a few of many rows. None if the rows are few, or if those mislead."""
        subsample = choose_subsample(self._design, self._family) if self._suits_bfgs else None
        if subsample is None:
            return None
        solver = ProximalIRLS(subsample, self._family, self._ridge, self._lasso, self._constraints, SUBSAMPLE_TOLERANCE)
        with suppress(SolveError):
            rough = solver.solve()
            if not rough.separation_loadings.any():
                score = self._score(rough.coefficients)
                sums = subsample.sums(self._terms, rough.coefficients, rough.eta, information=True)
                information = sums.information + np.diag(self._ridges)
                coefficients, has_converged = self._bfgs_steps(rough.coefficients, score, information, rough.scale)
                if has_converged:
                    point = self._evaluate(coefficients)
                    return point if point.sums.is_finite else None
        return None

    def _cold_start(self) -> _ConstrainedIterate:
        """A constant prediction or, if that leaves the link's domain, the fit with no lasso and no constraints."""
        point = self._evaluate(_constant_start(self._design, self._family))
        if point.sums.is_finite:
            return point
        return self._evaluate(IRLS(self._design, self._family, self._ridge).solve().coefficients)

    def _meet_linear_constraints(self, point: _ConstrainedIterate) -> _ConstrainedIterate:
        """The nearest point that meets the constraints on coefficients alone. All later steps keep to those."""
        is_linear = ~self._constraints.has_means
        linear = point.constraints.take(is_linear)
        if not linear.violations.any():
            return point
        hessian = _positive_definite(point.sums.information)
        zeros = np.zeros(len(hessian))
        found = constrained_step(hessian, zeros, point.coefficients, zeros, linear)
        if found is None:
            owners = [self._constraints.owners[row] for row in np.flatnonzero(is_linear)]
            raise _failure(find_conflict(hessian, linear, owners))
        nearest = self._evaluate(point.coefficients + found[0])
        if not nearest.sums.is_finite:
            raise SolveError("The GLM found no start that meets the requirements. Try the family's default link.")
        return nearest

    def _step(self, point: _ConstrainedIterate, multipliers: Array) -> tuple[Array, Array]:
        """The minimum of the quadratic model, and its multipliers. The last `multipliers` set its curvature."""
        constraints = self._constraints
        score = point.sums.score
        hessian = _positive_definite(point.sums.information)
        if not constraints.owners:
            return minimise_lasso(hessian, score, point.coefficients, self._lassos) - point.coefficients, multipliers
        if multipliers[constraints.has_means].any():
            curvature = constraints.curvature(self._design, self._family, point.eta, self._eta_spread, multipliers)
            hessian = _positive_definite(hessian + curvature)
        is_relaxed = constraints.has_means & (point.constraints.violations > 0)
        for share in _VIOLATION_SHARES:
            values = np.where(is_relaxed, share, 1.0) * point.constraints.values
            relaxed = attrs.evolve(point.constraints, values=values)
            found = constrained_step(hessian, score, point.coefficients, self._lassos, relaxed)
            if found is not None:
                return found
        raise _failure(find_conflict(hessian, relaxed, constraints.owners) or self._unmet(point, point.sums))

    def _bfgs_steps(self, coefficients: Array, score: Array, information: Array, scale: float) -> tuple[Array, bool]:
        """Lasso steps that need the score alone, for as long as they shorten: their end, and whether they converged."""
        hessian = _positive_definite(information)
        step = minimise_lasso(hessian, score, coefficients, self._lassos) - coefficients
        for _ in range(_MAX_BFGS_STEPS):
            coefficients = coefficients + step
            next_score = self._score(coefficients)
            observed_change = score - next_score
            expected_change = hessian @ step
            decrement = step @ expected_change
            if not 0 < step @ observed_change < np.inf:
                break
            hessian += np.outer(observed_change, observed_change) / (step @ observed_change)
            hessian -= np.outer(expected_change, expected_change) / decrement
            score = next_score
            try:
                step = minimise_lasso(hessian, score, coefficients, self._lassos) - coefficients
            except np.linalg.LinAlgError:  # After a step that far overshot, the update drowns the rest in rounding.
                break
            next_decrement = step @ hessian @ step
            if next_decrement >= decrement:
                break
            expected_decrement = next_decrement * min(BFGS_SAFETY * next_decrement / decrement, 1)
            if expected_decrement <= scale * self._tolerance**2:
                return coefficients + step, True
        return coefficients, False

    def _score(self, coefficients: Array) -> Array:
        return np.asarray(self._design.score(self._terms, coefficients) - self._ridges * coefficients)

    def _line_search(
        self, point: _ConstrainedIterate, step: Array, merit_weights: Array, scale: float, halvings: int = _MAX_HALVINGS
    ) -> _ConstrainedIterate | None:
        """Halve the step until the objective falls, with each violation added at its weight."""

        def merit(at: _ConstrainedIterate) -> float:
            penalties = self._lassos @ np.abs(at.coefficients) + merit_weights @ at.constraints.violations
            return float(at.sums.deviance / 2 + penalties)

        limit = merit(point) + _MERIT_ROUNDING * (abs(point.sums.deviance) + scale)
        for halving in range(halvings):
            trial = self._evaluate(point.coefficients + step / 2**halving)
            if trial.sums.is_finite and merit(trial) < limit:
                return trial
        return None

    def _evaluate(self, coefficients: Array) -> _ConstrainedIterate:
        design = self._design
        eta = np.empty((len(design.y), design.outputs) if design.outputs else len(design.y))
        sums = design.sums(self._terms, coefficients, eta, information=True)
        sums += NewtonSums.of_ridge(self._ridges, coefficients)
        constraints = self._constraints.linearise(design, self._family, coefficients, eta, self._eta_spread)
        return _ConstrainedIterate(coefficients, eta, sums, constraints)

    def _unmet(self, point: _ConstrainedIterate, sums: NewtonSums) -> list[str]:
        """The requirements that do not hold. The `sums` say how far each coefficient moves the linear predictor."""
        typical_changes = self._eta_spread * np.sqrt(sums.shift_information) / column_norms(sums.information)
        tolerances = _FEASIBILITY_TOLERANCE * np.abs(point.constraints.jacobian) @ typical_changes
        unmet = np.flatnonzero(~(point.constraints.violations <= tolerances))
        return list(dict.fromkeys(self._constraints.owners[row] for row in unmet))

    def _result(
        self, point: _ConstrainedIterate, multipliers: Array, separation: Array, steps: int, scale: float
    ) -> IRLSResult:
        """The covariance is that of a fit with the lasso's zeros and the active constraints held fixed."""
        information = point.sums.information
        is_active = self._constraints.is_equality | (multipliers > 0)
        support = np.flatnonzero((point.coefficients != 0) | (self._lassos == 0))
        norms = column_norms(information)
        free = np.zeros((len(norms), 0))
        null_loadings = np.zeros(len(norms))
        directions = _null_space((point.constraints.jacobian[is_active] / norms)[:, support])
        if directions.size:
            unit_directions = np.zeros((len(norms), directions.shape[1]))
            unit_directions[support] = directions
            scaled_directions = unit_directions / norms[:, None]
            whitening = whiten(scaled_directions.T @ information @ scaled_directions)
            free = scaled_directions @ whitening.basis
            null_loadings = np.abs(unit_directions) @ whitening.null_loadings
        return IRLSResult(
            coefficients=point.coefficients,
            covariance=free @ free.T,
            free_directions=free,
            eta=point.eta,
            deviance=point.sums.deviance - self._ridges @ point.coefficients**2,
            condition=whiten(information).condition,
            null_loadings=null_loadings,
            separation_loadings=separation,
            steps=steps,
            scale=scale,
            active=tuple(dict.fromkeys(self._constraints.owners[row] for row in np.flatnonzero(is_active))),
        )


def _constant_start(design: Design, family: GLM) -> Array:
    """Coefficients that predict about the labels' weighted mean for every row, or zeros if there is no intercept."""
    coefficients = np.zeros((design.outputs or 1, design.width))
    labels = design.y
    # Classes and pairs have no such mean.
    if labels.ndim == 1 and not design.outputs:
        labels = np.average(labels, weights=np.abs(design.weights), keepdims=True)
    if design.intercept:
        coefficients[:, 0] = initial_predictor(family, labels).mean(0) - design.offset.mean(0)
    return coefficients.ravel()


def _take_last_step(point: _ConstrainedIterate, step: Array) -> _ConstrainedIterate:
    """A step within the tolerance leaves the sums as they are, but it sets the lasso's zeros and meets the bounds."""
    values = point.constraints.values + point.constraints.jacobian @ step
    constraints = attrs.evolve(point.constraints, values=values)
    return attrs.evolve(point, coefficients=point.coefficients + step, constraints=constraints)


def _failure(unmet: Sequence[str]) -> SolveError:
    if not unmet:
        return SolveError(
            "The GLM did not converge. Try the family's default link, a ridge penalty, or centred columns."
        )
    return InfeasibleError(f"No coefficients were found that meet: {'; '.join(unmet)}.", unmet)


def _positive_definite(matrix: Array) -> Array:
    """The matrix with a little damping, and with any negative eigenvalues flipped, as signed weights can cause."""
    norms = column_norms(matrix)
    scales = np.outer(norms, norms)
    damped = matrix / scales + _DAMPING * np.eye(len(matrix))
    try:
        np.linalg.cholesky(damped)
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(damped)
        damped = vectors * (np.abs(values) + _DAMPING) @ vectors.T
    return np.asarray(damped * scales)


def _null_space(rows: Array) -> Array:
    """An orthonormal basis of the vectors that `rows` maps to 0. An entry that they pin down is exactly 0 in it."""
    rows = rows[rows.any(1)]
    if not len(rows):
        return np.eye(rows.shape[1])
    _, singular_values, directions = np.linalg.svd(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    basis = directions[np.count_nonzero(singular_values > _MIN_FREE_LOADING) :].T
    return np.where(np.abs(basis) > _MIN_FREE_LOADING, basis, 0.0)
