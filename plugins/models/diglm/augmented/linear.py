"""Where a fit starts: the plain GLM of the columns, and then the additive model with a piecewise-linear term for each.

Both are ridge fits by `glm.fit`, with the strength that is best on held-out rows. A category of hundreds of levels
would make Newton's method slow, so its effects are added afterwards, by steps that take its levels one at a time.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import attrs
import numpy as np
import scipy

from karush.core.arrays import Array
from karush.core.errors import SolveError
from karush.plugins.glm.fit import fit
from karush.plugins.models.diglm.augmented.columns import ColumnEncoding, EncodedRows
from karush.plugins.models.diglm.augmented.loss import MeanCriterion
from karush.toolkit.data import Dataset
from karush.toolkit.families import initial_predictor

_RIDGES = (1e-3, 1.0, 10.0, 100.0, 1000.0)
"""Each is the number of rows that the prior of a standardised coefficient is worth."""
_FIRST_RIDGE = 1
"""The position among those at which the search begins."""
_BAND_RIDGES = (1.0, 10.0, 100.0)
_BANDS = 8
_MAX_COEFFICIENTS = 1200
"""Newton's method costs their square for each row. A larger model starts from a constant."""
_MAX_COEFFICIENTS_WITH_BANDS = 300
_MAX_LEVELS_IN_DESIGN = 200
_LEVEL_RIDGES = (0.3, 1.0, 3.0, 10.0, 30.0)
_LEVEL_SWEEPS = 3
_MAX_DESIGN_CELLS = 2**24
_REACH = 0.1
_LEAST_SQUARES_REACH = 2.0
"""How far beyond its usual range a column still acts, in units of that range. Under a log link, one wild value would
make a wild mean.
"""


@attrs.frozen(eq=False)
class LinearStart:
    """eta = intercept + [numbers, flags] @ slopes + the sum of `effects` at the row's places.

    Each array has a last axis for the outputs, if the family has several.
    """

    intercept: Array
    slopes: Array
    effects: Array
    reach: float

    def __call__(self, columns: ColumnEncoding, rows: EncodedRows) -> Array:
        linear = _linear_inputs(columns, rows, self.reach) @ self.slopes
        return np.asarray(self.intercept + linear + columns.interpolation(rows.places) @ self.effects)


@attrs.frozen(eq=False)
class ScoredStart:
    start: LinearStart
    held_out_predictor: Array
    """With the offset."""
    loss: float
    ridge: float


class LinearSearch:
    """Fits the `training` rows, and judges by the `held_out` ones. Both are in memory, and have labels."""

    def __init__(self, columns: ColumnEncoding, criterion: MeanCriterion, training: Dataset, held_out: Dataset) -> None:
        self._columns = columns
        self._criterion = criterion
        self._held_out = held_out
        self._held_out_rows = columns.encode(held_out.x)
        self._outputs = criterion.family.outputs or 1
        self._reach = _LEAST_SQUARES_REACH if criterion.is_nearly_linear else _REACH
        is_category = np.arange(len(columns.sizes)) >= len(columns.numeric)
        self._is_large = is_category & (columns.sizes > _MAX_LEVELS_IN_DESIGN)
        self._all_training = training
        width = min(self._basis(1.0).shape[1] + len(columns.numeric), _MAX_COEFFICIENTS)
        self._training = training.take(slice(None, None, len(training) * width // _MAX_DESIGN_CELLS + 1))
        rows = columns.encode(self._training.x)
        self._linear = _linear_inputs(columns, rows, self._reach)
        self._interpolation = columns.interpolation(rows.places)
        self._information = criterion.typical_information(self._training.y)
        self._fit = cache(self._fit_anew)

    def first_guess(self) -> ScoredStart:
        """The plain GLM with a usual ridge, which is enough to compare links."""
        return self._fit(_RIDGES[_FIRST_RIDGE], None)

    def plain(self) -> ScoredStart:
        return _descend(lambda ridge: self._fit(ridge, None), _RIDGES, _FIRST_RIDGE)

    def additive(self, plain: ScoredStart) -> ScoredStart:
        """The `plain` GLM with a term for each band of each number, if that is better."""
        coefficients = (self._linear.shape[1] + self._basis(1.0).shape[1]) * self._outputs
        if not self._columns.numeric or coefficients > _MAX_COEFFICIENTS_WITH_BANDS:
            return plain
        banded = _descend(lambda band_ridge: self._fit(plain.ridge, band_ridge), _BAND_RIDGES, 1)
        return banded if banded.loss < plain.loss else plain

    def with_large_categories(self, scored: ScoredStart) -> LinearStart:
        """The start with an effect for each level that the design left out, if that is better."""
        if not self._is_large.any():
            return scored.start
        rows = self._columns.encode(self._all_training.x)
        best = _descend(lambda ridge: self._add_level_effects(scored.start, rows, ridge), _LEVEL_RIDGES, 1)
        return best.start if best.loss < scored.loss else scored.start

    def _add_level_effects(self, start: LinearStart, rows: EncodedRows, ridge: float) -> ScoredStart:
        """Backfitting: a Newton step for each large category in turn, in which its levels do not interact."""
        training = self._all_training
        eta = with_offset(start(self._columns, rows), training.offset)
        effects = start.effects.copy()
        prior = ridge * self._information
        weights = training.total_weights * training.row_count / np.abs(training.total_weights).sum()
        for entries in [*rows.places.T[self._is_large].astype(np.int64)] * _LEVEL_SWEEPS:
            by_level = scipy.sparse.csr_array((weights, (entries, np.arange(len(entries)))), (len(effects), len(eta)))
            score, information = self._criterion.score_and_information(eta, training.y)
            # A row that the model is sure of has no curvature, and must not make the step a leap.
            curvature = abs(by_level) @ np.maximum(information, self._information) + prior
            step = (by_level @ score - prior * effects) / curvature
            own = np.unique(entries)
            effects[own] += step[own]
            eta = eta + step[entries]
        return self._score(attrs.evolve(start, effects=effects), ridge)

    def _score(self, start: LinearStart, ridge: float) -> ScoredStart:
        predictor = with_offset(start(self._columns, self._held_out_rows), self._held_out.offset)
        return ScoredStart(start, predictor, self._criterion.mean_loss(predictor, self._held_out), ridge)

    def _fit_anew(self, ridge: float, band_ridge: float | None) -> ScoredStart:
        # A larger column has a smaller coefficient, and so a weaker penalty.
        basis = self._basis(None if band_ridge is None else math.sqrt(ridge / band_ridge))
        estimates = self._estimates(basis, ridge)
        slopes, basis_coefficients = np.split(estimates[1:], [self._linear.shape[1]])
        start = LinearStart(np.asarray(estimates[0]), slopes, basis @ basis_coefficients, self._reach)
        return self._score(start, ridge)

    def _estimates(self, basis: Any, ridge: float) -> Array:
        """The intercept and then the coefficients. Where Newton's method is too slow or fails, those are 0."""
        rows = self._training
        family = self._criterion.family
        width = self._linear.shape[1] + basis.shape[1]
        if 0 < width * self._outputs <= _MAX_COEFFICIENTS:
            design = np.hstack([self._linear, (self._interpolation @ basis).toarray()])
            weights = None if rows.weights is None else rows.weights / np.abs(rows.weights).mean()
            exposures = np.ones(len(rows)) if self._criterion.is_quasi else None
            options = {"offset": rows.offset, "weights": weights, "counts": rows.counts, "variance_weights": exposures}
            try:
                return fit(design, rows.y, family, ridge=ridge * self._information, **options).estimates
            except SolveError:
                pass
        rough = initial_predictor(family, rows.y)
        intercept = np.mean(with_offset(rough, None if rows.offset is None else -rows.offset), 0)
        return np.concatenate([[intercept], np.zeros((width, *np.shape(intercept)))])

    def _basis(self, band_height: float | None) -> Any:
        """Functions on the lookup table, (entries, functions): a ramp for each band, and a 1 for each level."""
        numeric = len(self._columns.numeric)
        blocks = []
        for size in self._columns.sizes[:numeric]:
            bins = size - 2
            bands = min(_BANDS, bins) if band_height and bins > 1 else 0
            progress = np.arange(size)[:, None] * bands / max(bins, 1)
            blocks.append(scipy.sparse.csr_array(np.clip(progress - np.arange(bands), 0, 1) * (band_height or 0)))
        for size, is_large in zip(self._columns.sizes[numeric:], self._is_large[numeric:], strict=True):
            blocks.append(scipy.sparse.csr_array((size, 0)) if is_large else scipy.sparse.eye_array(size, size - 2))
        return scipy.sparse.block_diag(blocks, "csr")


def with_offset(predictor: Array, offset: Array | None) -> Array:
    return predictor if offset is None else predictor + offset


def _linear_inputs(columns: ColumnEncoding, rows: EncodedRows, reach: float) -> Array:
    return np.hstack([columns.clip(rows.numbers, reach), rows.flags])


def _descend(fit_with: Callable[[float], ScoredStart], ridges: tuple[float, ...], first: int) -> ScoredStart:
    """Go from the `first` of the ridges to stronger ones while the loss falls, and failing that to weaker ones."""
    best = fit_with(ridges[first])
    for direction in (ridges[first + 1 :], ridges[:first][::-1]):
        start = best
        for ridge in direction:
            candidate = fit_with(ridge)
            if not candidate.loss < best.loss:
                break
            best = candidate
        if best is not start:
            break
    return best
