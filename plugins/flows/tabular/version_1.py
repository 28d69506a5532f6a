"""Flows from files of format version 1, which hold exact extremes of columns and log-densities of held-out rows.

Such a flow answers as it always did. Those values are made coarse when it is saved again.
"""

import attrs
import numpy as np

from karush.core.storage import Record
from karush.plugins.flows.tabular.calibration import Calibration
from karush.plugins.flows.tabular.columns import INFLATED, ColumnSpec, natural_limits
from karush.plugins.flows.tabular.table_model import TableModel

_LIMIT_RATIO = 2**0.25
"""A limit that stands in for an extreme is up to this many times as far from the median."""


def upgrade_column(column: Record) -> Record:
    """Version 1 worked out a column's step from its other fields."""
    step = np.median(np.diff(column["levels"])) if column["kind"] == "rounded" else column["whole"]
    return {**column, "step": float(step)}


def coarsen_columns(model: TableModel) -> list[ColumnSpec]:
    """The model's columns, with limits that are no row's values."""
    columns = list(model.layout.columns)
    if model.standardise:
        quantiles = model.standardise.restore(np.array([[-1.0, 0.0, 1.0]]))
        for position, (lower, median, upper) in zip(model.layout.numeric, quantiles, strict=True):
            if columns[position].kind in ("integer", *INFLATED):
                columns[position] = _widen_limits(columns[position], median, (upper - lower) / 2)
    return columns


def coarsen_calibration(calibration: Calibration | None) -> Calibration | None:
    """Thresholds that are no row's log-density."""
    if calibration is None:
        return None
    count = len(calibration.scores)
    return Calibration.from_weighted(calibration.scores, calibration.weights, count, calibration.is_unit_free)


def _widen_limits(column: ColumnSpec, median: float, scale: float) -> ColumnSpec:
    """Move the limits outward, to whole powers of `_LIMIT_RATIO` scales from the median."""
    distances = np.maximum([median - column.low, column.high - median], scale) / scale
    below, above = scale * _LIMIT_RATIO ** (np.floor(np.log(distances) / np.log(_LIMIT_RATIO)) + 1)
    limits = np.clip([median - below, median + above], *natural_limits(column.low, column.high))
    low, high = (np.round(limits) if column.whole else limits).tolist()
    return attrs.evolve(column, low=low, high=high)
