"""A table's columns as a report names and cuts them. No number that it shows of one is a single row's own."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.report import charts
from karush.toolkit.tables import Category, Quantity

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICKS = 16
_MAX_TICK_LENGTH = 14
_DATE_TICKS = 4


@attrs.frozen
class ReportColumn:
    """Its values are numbers, days since 1970 if it `is_date`, or positions among the `levels` if it has any."""

    name: str
    levels: Sequence[str] | None = None
    is_date: bool = False

    @classmethod
    def of(cls, column: Quantity | Category) -> Self:
        if isinstance(column, Category):
            return cls(column.name, column.levels)
        return cls(column.name, is_date=column.kind == "date")

    @property
    def is_categorical(self) -> bool:
        return self.levels is not None

    def spell(self, value: float) -> str:
        if self.levels is None:
            return str(np.datetime64(round(value), "D")) if self.is_date else f"{value:,.12g}"
        if value >= len(self.levels):
            return "(other)"
        return self.levels[int(value)] or "(missing)"

    def label_axis(self, axes: "Axes") -> None:
        """For a chart that has the values along its horizontal axis."""
        if self.levels is not None and len(self.levels) > _MAX_TICKS:
            axes.set_xlabel("categories, in alphabetical order")
        elif self.levels is not None:
            self.set_ticks(axes, range(len(self.levels)), range(len(self.levels)))
        elif self.is_date:
            days = np.linspace(*axes.get_xlim(), _DATE_TICKS + 2)[1:-1].round().tolist()
            self.set_ticks(axes, days, days)
        else:
            axes.locator_params(axis="x", nbins=5)

    def set_ticks(self, axes: "Axes", positions: Sequence[float], values: Sequence[float]) -> None:
        labels = [charts.short_label(self.spell(value), _MAX_TICK_LENGTH) for value in values]
        axes.set_xticks(positions, labels, rotation=40, horizontalalignment="right", fontsize=8)


def rounded_quantiles(values: Array, levels: Sequence[float]) -> Array:
    """The distinct quantiles of the known values, rounded to two digits of their range."""
    known = values[~np.isnan(values)]
    if not len(known):
        return known
    quantiles = np.quantile(known, levels)
    spread = float(np.ptp(quantiles) or known.std() or 1.0)
    decimals = 1 - math.floor(math.log10(spread))
    if (known == known.round()).all():
        decimals = min(decimals, 0)
    # Adding 0.0 turns -0.0 into 0.0.
    return np.asarray(np.unique(quantiles.round(decimals)) + 0.0)


def format_figure(value: float) -> str:
    """Four significant digits, or the whole number if that has more."""
    if math.isnan(value):
        return "not known"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"
