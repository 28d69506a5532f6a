"""Finds columns that are nearly linear functions of others, as a date of discharge is of the date of admission.

All that such a column adds lies in its residual, which may be a thousandth of its spread. A flow that standardises
each column on its own bends that thin ridge, and cannot learn its way back to it. So the flow is given the residual in
the column's place. That map is triangular with a unit diagonal, and leaves the density as it is.
"""

from collections.abc import Sequence
from itertools import compress

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows.tabular.columns import ColumnSpec

_MAX_RESIDUAL_OF_CLIPPED_FIT = 0.45
"""Clipping and stray rows add to the residual while parents are chosen, so the test that counts comes later."""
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
        floor, ceiling = self._bounds(rows)
        values = spec.nearest_valid(self.keep_order(self.predict(rows) + residuals, rows))
        if spec.whole:
            floor = np.ceil(floor)
            ceiling = np.floor(ceiling)
        return np.asarray(np.clip(values, floor, ceiling))

    def keep_order(self, values: Array, rows: Array) -> Array:
        """Values of the column, reflected at any parent in `rows` that they are on the wrong side of."""
        floor, ceiling = self._bounds(rows)
        values = np.maximum(values, 2 * floor - values)
        return np.asarray(np.minimum(values, 2 * ceiling - values))

    def _bounds(self, rows: Array) -> tuple[Array, Array]:
        floor = rows[:, list(self.not_below)].max(1, initial=-np.inf)
        return floor, rows[:, list(self.not_above)].min(1, initial=np.inf)


def find_relations(
    x: Array, columns: Sequence[int], max_relative_residual: float, first_child: int = 1
) -> list[LinearRelation]:
    """The relations of some `columns` of `x` to those before them in that list.

    Args:
        x: Independent rows, (n, features), with NaN for a missing value.
        columns: The positions of the columns that may take part.
        max_relative_residual: The largest spread of a residual, as a share of that of its column.
        first_child: The columns before this place in the list can only be parents.
    """
    if len(x) < 2 * _MIN_ROWS_PER_PARENT or len(columns) <= first_child:
        return []
    sample = _complete_sample(x[:, columns])
    clipped = np.clip(sample, *np.quantile(sample, (_CLIPPED_SHARE, 1 - _CLIPPED_SHARE), axis=0))
    standard = _standardise(clipped)
    correlations = standard.T @ standard / len(sample)
    relations = []
    for place in range(first_child, len(columns)):
        parents = [columns[chosen] for chosen in _select_parents(correlations, place, len(sample))]
        relation = _fit_relation(x, columns[place], parents, max_relative_residual) if parents else None
        if relation is not None:
            relations.append(relation)
    return relations


def _complete_sample(x: Array) -> Array:
    """Some rows with no missing value. Where there are too few, means stand in for what is missing."""
    is_known = ~np.isnan(x)
    is_complete = is_known.all(1)
    if is_complete.sum() >= min(_MAX_PARENTS * _MIN_ROWS_PER_PARENT, len(x) / 2):
        x = x[is_complete]
    else:
        x = np.where(is_known, x, np.nansum(x, 0) / np.maximum(is_known.sum(0), 1))
    return x[:: len(x) // _MAX_ROWS + 1]


def _select_parents(correlations: Array, target: int, rows: int) -> list[int]:
    """Forward stepwise regression on the columns before `target`. It gives none unless they explain most of it."""
    most = min(_MAX_PARENTS, rows // _MIN_ROWS_PER_PARENT - 1, target)
    # Each column's variance, and its covariance with the target, that the chosen ones leave unexplained.
    variances = correlations.diagonal()[: target + 1].copy()
    covariances = correlations[target, : target + 1].copy()
    factor = np.zeros((0, target + 1))
    chosen: list[int] = []
    while len(chosen) < most and variances[target] > _MIN_RELATIVE_STEP**2:
        explained = covariances[:target] ** 2 / np.maximum(variances[:target], _MIN_RELATIVE_STEP**2)
        best = int(explained.argmax())
        if explained[best] < max(_MIN_EXPLAINED_SHARE, _MIN_CHI_SQUARED / rows) * variances[target]:
            break
        chosen.append(best)
        # The next row of a pivoted Cholesky factor.
        direction = (correlations[best, : target + 1] - factor[:, best] @ factor) / np.sqrt(variances[best])
        factor = np.vstack([factor, direction])
        variances -= direction**2
        covariances -= direction * direction[target]
    return chosen if variances[target] < _MAX_RESIDUAL_OF_CLIPPED_FIT**2 else []


def _fit_relation(x: Array, column: int, parents: list[int], max_relative_residual: float) -> LinearRelation | None:
    """Trimmed least squares, or None if the residual is not small."""
    rows = x[:, [column, *parents]]
    rows = rows[~np.isnan(rows).any(1)]
    if len(rows) < _MIN_ROWS_PER_PARENT * len(parents):
        return None
    target = rows[:, 0]
    given = rows[:, 1:]
    centres = np.median(given, 0)
    spreads = central_width(given)
    if not spreads.all():
        return None
    design = np.column_stack([np.ones(len(rows)), (given - centres) / spreads])
    centred_target = target - np.median(target)
    spread = float(central_width(target))
    step = _MIN_RELATIVE_STEP * spread
    is_central = (np.abs(design[:, 1:]) < _MAX_INLIER_SPREADS).all(1)
    is_central &= np.abs(centred_target) <= _MAX_INLIER_SPREADS * spread
    is_inlier = is_central
    for _ in range(3):
        if is_inlier.sum() < _MIN_ROWS_PER_PARENT * len(parents):
            return None
        coefficients = np.linalg.lstsq(design[is_inlier], centred_target[is_inlier])[0]
        residuals = centred_target - design @ coefficients
        reach = _MAX_INLIER_SPREADS * max(float(central_width(residuals)), step)
        is_inlier = is_central & (np.abs(residuals - np.median(residuals)) <= reach)
    if not central_width(residuals) < max_relative_residual * spread:
        return None
    is_needed = np.abs(coefficients[1:]) > step
    if is_needed.any() and not is_needed.all():
        return _fit_relation(x, column, list(compress(parents, is_needed)), max_relative_residual)
    slopes = coefficients[1:] / spreads
    return LinearRelation(
        column=column,
        parents=tuple(parents),
        slopes=tuple(slopes.tolist()),
        intercept=float(np.median(target) + coefficients[0] - centres @ slopes),
        step=step,
        not_below=tuple(compress(parents, [(target >= parent).all() for parent in given.T])),
        not_above=tuple(compress(parents, [(target <= parent).all() for parent in given.T])),
    )


def central_width(values: Array) -> Array:
    """The width of the middle 90%."""
    low, high = np.quantile(values, (0.05, 0.95), axis=0)
    return np.asarray(high - low)


def _standardise(values: Array) -> Array:
    # The mean of a constant column may differ from it by rounding.
    centred = np.where(np.ptp(values, axis=0) > 0, values - values.mean(0), 0.0)
    # The squares of the values themselves could overflow.
    sizes = np.abs(centred).max(0)
    centred /= np.where(sizes > 0, sizes, 1)
    return np.asarray(centred / np.where(sizes > 0, centred.std(0), 1))
