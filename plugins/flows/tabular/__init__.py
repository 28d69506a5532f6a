"""`SplineFlow`, the density model for tables, and the parts of its fit that a model built on it needs."""

from karush.plugins.flows.tabular.calibration import Calibration, outliers
from karush.plugins.flows.tabular.checks import check_sample_size
from karush.plugins.flows.tabular.columns import ColumnSpec
from karush.plugins.flows.tabular.fitting import SIGNED_FLOOR, Likelihood, MeanLoss, ParameterPlacement, hold_out, train
from karush.plugins.flows.tabular.spline_flow import SplineFlow
from karush.plugins.flows.tabular.table_model import LatentRows, TableModel
from karush.plugins.flows.tabular.version_1 import coarsen_calibration

__all__ = [
    "SIGNED_FLOOR",
    "Calibration",
    "ColumnSpec",
    "LatentRows",
    "Likelihood",
    "MeanLoss",
    "ParameterPlacement",
    "SplineFlow",
    "TableModel",
    "check_sample_size",
    "coarsen_calibration",
    "hold_out",
    "outliers",
    "train",
]
