"""Ridge-penalised logistic and linear regression on a table's numbers, their quantile bins and its categories."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self, TypeAlias

import attrs
import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from karush.core.arrays import Array
from karush.core.errors import InputError, check_count
from karush.core.model import SelfFittingModel
from karush.core.storage import Record
from karush.plugins.models.tabular.columns import (
    as_table,
    column_positions,
    count_levels,
    quantile_edges,
)
from karush.toolkit.data import MIN_ROWS_TO_STORE

Loss: TypeAlias = Callable[[Array], tuple[Array, Array]]
"""From scores (n, outputs) to each row's loss, (n,), and its derivatives, (n, outputs)."""

_SLOPE_PENALTY = 1.0
_LEVEL_PENALTY = 2.0
_BIN_PENALTY = 30.0
_INTERCEPT_PENALTY = 1e-3
"""Each is 1 / variance of a normal prior. Bins only correct a column's slope, so they need the most evidence."""
_MIN_ROWS_PER_BIN = 100
_MAX_ITERATIONS = 200
_TOLERANCE = 5e-5
"""The fit stops once an iteration lowers the loss by less than this share."""
_LARGEST_INPUT = 1e6
"""In standard deviations. It keeps the scores finite."""
_BLOCK_CELLS = 2**15


@attrs.frozen(eq=False, slots=False, kw_only=True)
class _Design:
    """Turns rows into regressors. A column has a slope, and an effect for each of its bins or levels and for a gap.

    Attributes:
        centres: Each column's mean, (columns,).
        reciprocal_scales: 1 / its standard deviation, or 0 if it has no slope.
        levels: Its number of codes, or 0 if it holds numbers.
        edges: The edges of its bins.
    """

    centres: Array
    reciprocal_scales: Array
    levels: Array
    edges: list[Array]

    @classmethod
    def fit(cls, x: Array, categorical: tuple[int, ...], bins: int) -> Self:
        levels = count_levels(x, categorical)
        bins = min(bins, len(x) // _MIN_ROWS_PER_BIN)
        centres = np.zeros(x.shape[1])
        reciprocal_scales = np.zeros(x.shape[1])
        edges = [np.zeros(0) for _ in levels]
        for position in np.flatnonzero(levels == 0):
            cells = x[:, position].copy()
            column = cells[~np.isnan(cells)]
            if len(column) >= min(MIN_ROWS_TO_STORE, len(x)) and np.ptp(column) > 0:
                centres[position] = column.mean()
                reciprocal_scales[position] = 1 / column.std()
                edges[position] = quantile_edges(column, max(bins, 1))
        return cls(centres=centres, reciprocal_scales=reciprocal_scales, levels=levels, edges=edges)

    @cached_property
    def widths(self) -> Array:
        """Each column's number of effects. The last is for a gap or a new code."""
        bins = np.array([len(each) + 1 for each in self.edges], np.int64)
        return np.asarray(np.where(self.levels > 0, self.levels, bins) + 1)

    @cached_property
    def _edges_by_rank(self) -> Array:
        """(most edges, columns), with infinity after a column's last."""
        table = np.full((max(map(len, self.edges), default=0), len(self.edges)), np.inf)
        for position, edges in enumerate(self.edges):
            table[: len(edges), position] = edges
        return table

    def standardise(self, x: Array) -> Array:
        standardised = np.clip((x - self.centres) * self.reciprocal_scales, -_LARGEST_INPUT, _LARGEST_INPUT)
        standardised[np.isnan(standardised)] = 0
        return np.asarray(standardised)

    def effect_positions(self, x: Array) -> Array:
        """For each cell, the position of its effect among those of all columns, (n, columns)."""
        # NumPy is slow along a short last axis, so the rows go there.
        by_column = np.ascontiguousarray(x.T)
        # With so few edges, comparing with each is several times quicker than a binary search.
        is_above = by_column > self._edges_by_rank[..., None]
        bins = is_above.view(np.uint8).sum(0, dtype=np.min_scalar_type(len(is_above)))
        positions = np.where(self.levels[:, None] > 0, by_column, bins)
        widths = self.widths[:, None]
        is_known = (positions >= 0) & (positions < widths - 1) & ~np.isnan(by_column)
        ends = np.cumsum(widths, 0)
        return np.ascontiguousarray(np.where(is_known, positions + (ends - widths), ends - 1).T, np.int32)

    def effect_penalties(self) -> Array:
        penalties = np.repeat(np.where(self.levels > 0, _LEVEL_PENALTY, _BIN_PENALTY), self.widths)
        penalties[np.cumsum(self.widths) - 1] = _LEVEL_PENALTY
        return np.asarray(penalties)


def _in_blocks(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of each row, worked out on blocks whose temporary arrays stay in the processor's cache."""
    if x.size <= _BLOCK_CELLS:
        return function(x)
    rows = max(_BLOCK_CELLS // x.shape[1], 1)
    return np.concatenate([function(x[start : start + rows]) for start in range(0, len(x), rows)])


@attrs.frozen(eq=False, kw_only=True)
class _Coefficients:
    design: _Design
    slopes: Array
    """(columns, outputs)."""
    effects: Array
    """(effects, outputs)."""
    intercepts: Array
    """(outputs,)."""


@attrs.frozen(eq=False, kw_only=True)
class LinearModel(SelfFittingModel):
    """A score that is a sum over the columns: a slope and an effect for each quantile bin, or an effect for each level.

    It takes gaps as NaN, and needs no framework.

    Args:
        categorical: The positions of the columns that hold the codes of categories, as whole numbers from 0.
        bins: The most bins for a column of numbers. With 0, the score is linear in the numbers.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> fitted = ks.LinearModel().fit_regressor(x, 3 * x[:, 0], weights=np.ones(200), seed=0)
        >>> fitted.scores(np.array([[1.0, 5.0]])).round(1).tolist()
        [3.0]
    """

    categorical: tuple[int, ...] = attrs.field(default=(), converter=column_positions)
    bins: int = 16
    _coefficients: _Coefficients | None = attrs.field(default=None, repr=False)
    takes_gaps = True

    def __attrs_post_init__(self) -> None:
        check_count("bins", self.bins, least=0)

    def for_codes(self, categorical: Sequence[int]) -> Self:
        return attrs.evolve(self, categorical=tuple(categorical))

    def fit_classifier(self, x: Array, labels: Array, *, classes: int, weights: Array, seed: int) -> Self:
        indicators = labels[:, None] == np.arange(classes)

        def logistic_loss(scores: Array) -> tuple[Array, Array]:
            probabilities = expit(scores)
            of_label = np.where(indicators[:, 1:], probabilities, 1 - probabilities)
            return -np.log(of_label[:, 0] + np.finfo(float).tiny), probabilities - indicators[:, 1:]

        def softmax_loss(scores: Array) -> tuple[Array, Array]:
            log_probabilities = log_softmax(scores, 1)
            return -log_probabilities[indicators], np.exp(log_probabilities) - indicators

        shares = np.average(indicators, 0, weights)
        curvature = max(float(np.mean(shares * (1 - shares))), 1 / len(x))
        if classes == 2:
            return attrs.evolve(self, coefficients=self._fit(x, weights, logistic_loss, 1, curvature))
        return attrs.evolve(self, coefficients=self._fit(x, weights, softmax_loss, classes, curvature))

    def fit_regressor(self, x: Array, targets: Array, *, weights: Array, seed: int) -> Self:
        mean = np.average(targets, weights=weights)
        scale = np.sqrt(np.average((targets - mean) ** 2, weights=weights)) or 1.0
        standardised = (targets[:, None] - mean) / scale

        def squared_loss(scores: Array) -> tuple[Array, Array]:
            residuals = scores - standardised
            return residuals[:, 0] ** 2 / 2, residuals

        found = self._fit(x, weights, squared_loss, 1, 1.0)
        in_units = attrs.evolve(
            found,
            slopes=scale * found.slopes,
            effects=scale * found.effects,
            intercepts=scale * found.intercepts + mean,
        )
        return attrs.evolve(self, coefficients=in_units)

    def scores(self, x: Array) -> Array:
        return _in_blocks(self._score_block, as_table(x))

    def _score_block(self, x: Array) -> Array:
        fitted, standardised, positions = self._read(x)
        # A matrix product's rounding would depend on the other rows.
        by_output = [
            (standardised * slopes + effects[positions]).sum(1)
            for slopes, effects in zip(fitted.slopes.T, fitted.effects.T, strict=True)
        ]
        scores = np.transpose(by_output) + fitted.intercepts
        return np.asarray(scores[:, 0] if len(by_output) == 1 else scores)

    def contributions(self, x: Array) -> Array:
        fitted, standardised, positions = self._read(x)
        contributions = np.empty((len(positions), len(fitted.intercepts), positions.shape[1] + 1))
        for output, (slopes, effects) in enumerate(zip(fitted.slopes.T, fitted.effects.T, strict=True)):
            contributions[:, output, :-1] = standardised * slopes + effects[positions]
        contributions[..., -1] = fitted.intercepts
        return contributions[:, 0] if len(fitted.intercepts) == 1 else contributions

    def to_record(self) -> Record:
        coefficients = None if self._coefficients is None else attrs.asdict(self._coefficients)
        return {"settings": {"categorical": self.categorical, "bins": self.bins}, "coefficients": coefficients}

    @classmethod
    def from_record(cls, record: Record, architecture: Any = None) -> Self:
        stored = record["coefficients"]
        if stored is None:
            return cls(**record["settings"])
        fields = {**stored, "design": _Design(**stored["design"])}
        return cls(**record["settings"], coefficients=_Coefficients(**fields))

    def _read(self, x: Array) -> tuple[_Coefficients, Array, Array]:
        fitted = self._coefficients
        if fitted is None:
            raise InputError("This linear model is not fitted. Use the model that a fit returns.")
        table = np.ascontiguousarray(as_table(x, len(fitted.slopes)))
        return fitted, fitted.design.standardise(table), fitted.design.effect_positions(table)

    def _fit(self, x: Array, weights: Array, loss: Loss, outputs: int, curvature: float) -> _Coefficients:
        """L-BFGS, in variables whose Hessian is near the identity if the loss has about this `curvature`."""
        table = as_table(x)
        weights = weights / weights.mean()
        design = _Design.fit(table, self.categorical, self.bins)
        numbers = _in_blocks(design.standardise, table)
        rows, columns = table.shape
        positions = _in_blocks(design.effect_positions, table).ravel()
        shape = rows, int(design.widths.sum())
        one_hot = sparse.csr_array((np.ones(len(positions)), positions, np.arange(rows + 1) * columns), shape)
        transposed = one_hot.T
        # Centred effects are uncorrelated with the intercept, and are what `contributions` should show.
        shares = transposed @ weights / rows
        is_stored = np.bincount(positions, minlength=shape[1]) >= MIN_ROWS_TO_STORE
        penalties = np.concatenate([np.full(columns, _SLOPE_PENALTY), design.effect_penalties(), [_INTERCEPT_PENALTY]])
        effect_scales = is_stored / np.sqrt(curvature * rows * shares * (1 - shares) + penalties[columns:-1])
        scales = np.append(effect_scales, 1 / np.sqrt(curvature * rows))[:, None]
        slope_hessian = curvature * (numbers.T * weights) @ numbers + _SLOPE_PENALTY * np.eye(columns)
        whitening = np.linalg.inv(np.linalg.cholesky(slope_hessian)).T

        def to_coefficients(variables: Array) -> Array:
            by_output = variables.reshape(-1, outputs)
            return np.vstack([whitening @ by_output[:columns], scales * by_output[columns:]])

        def objective(variables: Array) -> tuple[float, Array]:
            coefficients = to_coefficients(variables)
            effects = coefficients[columns:-1]
            scores = numbers @ coefficients[:columns] + one_hot @ effects + (coefficients[-1] - shares @ effects)
            losses, slopes = loss(scores)
            slopes *= weights[:, None]
            total = slopes.sum(0)
            gradient = np.vstack([numbers.T @ slopes, transposed @ slopes - np.outer(shares, total), total])
            gradient += penalties[:, None] * coefficients
            value = weights @ losses + penalties @ np.square(coefficients).sum(1) / 2
            return value, np.vstack([whitening.T @ gradient[:columns], scales * gradient[columns:]]).ravel()

        options = {"maxiter": _MAX_ITERATIONS, "ftol": _TOLERANCE}
        result = minimize(objective, np.zeros(len(penalties) * outputs), jac=True, method="L-BFGS-B", options=options)
        coefficients = to_coefficients(result.x)
        effects = coefficients[columns:-1]
        column_means = np.add.reduceat(shares[:, None] * effects, np.cumsum(design.widths) - design.widths)
        centred = effects - np.repeat(column_means, design.widths, 0)
        return _Coefficients(design=design, slopes=coefficients[:columns], effects=centred, intercepts=coefficients[-1])
