"""Finds columns that are nearly linear functions of others, as a date of discharge is of the date of admission.

All that such a column adds lies in its residual, which may be a thousandth of its spread. A flow that standardises
each column on its own bends that thin ridge, and cannot learn its way back to it. So the flow is given the residual in
the column's place. That map is triangular with a unit diagonal, and leaves the density as it is.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows.tabular.columns import DISCRETE, INFLATED, ColumnSpec

_MAX_RELATIVE_RESIDUAL = 0.15
"""A residual counts as small below this share of the column's spread, which is an R² of about 0.98."""
_MIN_RELATIVE_STEP = 1e-5
"""The residual is dequantised over at least this share of the spread. Of an exact relation, it is rounding error."""
_MAX_PARENTS = 16
_MIN_ROWS_PER_PARENT = 10
_MAX_ROWS = 4096
_MIN_EXPLAINED_SHARE = 0.02
_MIN_CHI_SQUARED = 12.0
"""A further parent must explain both of these: that share of the variance that is left, and more than chance does."""
_CLIPPED_SHARE = 0.02
"""Of each tail, while parents are chosen. One wild row would make any two columns look collinear."""
_MAX_INLIER_SPREADS = 3.0


@attrs.frozen
class LinearRelation:
    """x[column] = intercept + sum(slopes * x[parents]) + residual. The fields are the keys of its saved record."""

    column: int
    parents: tuple[int, ...]
    slopes: tuple[float, ...]
    intercept: float
    step: float
    """The least width over which the residual is dequantised."""
    not_below: tuple[int, ...]
    not_above: tuple[int, ...]
    """The parents that the column was never below, or never above. Samples keep to that."""

    def predict(self, rows: Array) -> Array:
        """The column without its residual, (n,), for rows of the whole table."""
        return np.asarray(rows[:, list(self.parents)] @ np.array(self.slopes) + self.intercept)

    def restore(self, residuals: Array, rows: Array, spec: ColumnSpec) -> Array:
        """Valid values of the column, from draws of its residual and rows whose parents have been drawn already."""
        floor = rows[:, list(self.not_below)].max(1, initial=-np.inf)
        ceiling = rows[:, list(self.not_above)].min(1, initial=np.inf)
        values = self.predict(rows) + residuals
        values = np.maximum(values, 2 * floor - values)
        values = np.minimum(values, 2 * ceiling - values)
        values = spec.nearest_valid(values)
        if spec.whole:
            floor = np.ceil(floor)
            ceiling = np.floor(ceiling)
        return np.asarray(np.clip(values, floor, ceiling))


def find_relations(x: Array, specs: Sequence[ColumnSpec]) -> list[LinearRelation]:
    """The relations among the numeric columns of `x`, (n, features), in an order in which parents come first.

    An inflated column is never a parent, and is fitted on the rows that do not hold its point mass.
    """
    plain = [column for column, spec in enumerate(specs) if spec.kind not in (*DISCRETE, *INFLATED)]
    inflated = [column for column, spec in enumerate(specs) if spec.kind in INFLATED]
    sample = x[:: len(x) // _MAX_ROWS + 1]
    clipped = np.clip(sample, *np.quantile(sample, (_CLIPPED_SHARE, 1 - _CLIPPED_SHARE), axis=0))
    relations = []
    for position, column in enumerate(plain + inflated):
        candidates = plain[:position]
        is_used = (sample[:, column] != specs[column].spike) | (column in plain)
        target = clipped[is_used, column]
        chosen = _select_parents(clipped[np.ix_(is_used, candidates)], target)
        if chosen:
            rows = x if column in plain else x[x[:, column] != specs[column].spike]
            relations.append(_fit_relation(rows, column, [candidates[index] for index in chosen]))
    return [relation for relation in relations if relation is not None]


def _select_parents(candidates: Array, target: Array) -> list[int]:
    """Forward stepwise regression. It gives no parent unless they explain most of the target."""
    most = min(_MAX_PARENTS, len(target) // _MIN_ROWS_PER_PARENT - 1, candidates.shape[1])
    if most < 1 or not np.ptp(target):
        return []
    candidates = _standardise(candidates)
    residual = _standardise(target)
    chosen: list[int] = []
    while len(chosen) < most and residual.std() > _MIN_RELATIVE_STEP:
        norms = np.maximum(np.linalg.norm(candidates, axis=0), _MIN_RELATIVE_STEP)
        explained = np.square(residual @ candidates / norms) / (residual @ residual)
        best = int(explained.argmax())
        if explained[best] < max(_MIN_EXPLAINED_SHARE, _MIN_CHI_SQUARED / len(target)):
            break
        chosen.append(best)
        direction = candidates[:, best] / norms[best]
        residual = residual - direction * (direction @ residual)
        candidates = candidates - np.outer(direction, direction @ candidates)
    # Clipping and stray rows add to this residual, so the test that counts comes after the robust fit.
    return chosen if residual.std() < 3 * _MAX_RELATIVE_RESIDUAL else []


def _fit_relation(rows: Array, column: int, parents: list[int]) -> LinearRelation | None:
    """Trimmed least squares, or None if the residual is not small."""
    target = rows[:, column]
    given = rows[:, parents]
    centres = np.median(given, 0)
    spreads = _spread(given)
    if not spreads.all():
        return None
    design = np.column_stack([np.ones(len(rows)), (given - centres) / spreads])
    centred_target = target - np.median(target)
    spread = float(_spread(target))
    step = _MIN_RELATIVE_STEP * spread
    is_central = (np.abs(design[:, 1:]) < _MAX_INLIER_SPREADS).all(1)
    is_central &= np.abs(centred_target) <= _MAX_INLIER_SPREADS * spread
    is_inlier = is_central
    for _ in range(3):
        if is_inlier.sum() < _MIN_ROWS_PER_PARENT * len(parents):
            return None
        coefficients = np.linalg.lstsq(design[is_inlier], centred_target[is_inlier])[0]
        residuals = centred_target - design @ coefficients
        reach = _MAX_INLIER_SPREADS * max(float(_spread(residuals)), step)
        is_inlier = is_central & (np.abs(residuals - np.median(residuals)) <= reach)
    if not _spread(residuals) < _MAX_RELATIVE_RESIDUAL * spread:
        return None
    slopes = coefficients[1:] / spreads
    return LinearRelation(
        column=column,
        parents=tuple(parents),
        slopes=tuple(slopes.tolist()),
        intercept=float(np.median(target) + coefficients[0] - centres @ slopes),
        step=step,
        not_below=tuple(parent for parent in parents if (target >= rows[:, parent]).all()),
        not_above=tuple(parent for parent in parents if (target <= rows[:, parent]).all()),
    )


def _spread(values: Array) -> Array:
    """The width of the middle 90%."""
    low, high = np.quantile(values, (0.05, 0.95), axis=0)
    return np.asarray(high - low)


def _standardise(values: Array) -> Array:
    centred = values - values.mean(0)
    spreads = centred.std(0)
    return np.asarray(centred / np.where(spreads > 0, spreads, 1))
