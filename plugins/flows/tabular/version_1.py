"""Flows from files of format version 1, which hold exact extremes of columns and log-densities of held-out rows.

Such a flow answers as it always did. Those values are made coarse when it is saved again.
"""

import numpy as np

from karush.core.storage import Record
from karush.plugins.flows.tabular.calibration import Calibration
from karush.plugins.flows.tabular.columns import ColumnSpec
from karush.plugins.flows.tabular.table_model import TableModel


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
            columns[position] = columns[position].with_coarse_limits(median, (upper - lower) / 2)
    return columns


def coarsen_calibration(calibration: Calibration | None) -> Calibration | None:
    """Thresholds that are no row's log-density."""
    if calibration is None:
        return None
    count = len(calibration.scores)
    return Calibration.from_weighted(calibration.scores, calibration.weights, count, calibration.is_unit_free)
