"""What a report says of a DIGLM."""

from typing import Any, ClassVar, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows import diagnostics
from karush.plugins.models.diglm import DIGLM
from karush.report.page import Assessment
from karush.tables.columns import Category, Quantity
from karush.tables.encoder import TableEncoder

MOST_COLUMNS_DRAWN = 24
_MOST_TICKS = 16
_FALSE_ALARM_RATE = 0.05


@attrs.frozen(eq=False, repr=False)
class DensityAssessment(Assessment):
    template: ClassVar[str] = "density.html"
    rows: int
    figures: dict[str, float]
    marginals: list[diagnostics.Marginal]
    reliability: diagnostics.Reliability
    rejection: diagnostics.Rejection
    encoder: TableEncoder

    @classmethod
    def of(cls, title: str, model: DIGLM, encoder: TableEncoder, x: Array, y: Array, offset: Any, weights: Any) -> Self:
        reliability = diagnostics.reliability(model, x, y, offset=offset, weights=weights)
        rejection = diagnostics.rejection(model, x, y, offset=offset, weights=weights)
        counts = np.ones(len(x)) if weights is None else weights
        label_nll = -np.average(model.label_log_prob(x, y, offset=offset), weights=counts * ~np.isnan(y))
        bound = ", at most" if model.flow.log_prob_is_bound else ""
        figures = {
            rejection.metric: rejection.score[0],
            "calibration error": reliability.error,
            "label negative log-likelihood": label_nll,
            f"feature negative log-likelihood{bound}": -np.average(model.log_prob(x), weights=counts),
        }
        if model.flow.calibration and len(model.flow.calibration.scores) >= 1 / _FALSE_ALARM_RATE:
            figures["share of outliers"] = np.average(model.is_outlier(x, _FALSE_ALARM_RATE), weights=counts)
        marginals = diagnostics.marginals(model, x, weights=weights)
        plain = {name: float(value) for name, value in figures.items()}
        return cls(title, len(x), plain, marginals, reliability, rejection, encoder)

    def summary(self) -> dict[str, Any]:
        distances = {marginal.name: marginal.distance for marginal in self.marginals}
        return {"rows": self.rows, **self.figures, "kolmogorov_smirnov": distances}

    def column_charts(self) -> dict[str, Any]:
        """The columns whose samples are least like the data, worst first."""
        columns, charts = {column.name: column for column in self.encoder.columns}, {}
        for marginal in sorted(self.marginals, key=lambda each: -each.distance)[:MOST_COLUMNS_DRAWN]:
            charts[marginal.name] = figure = attrs.evolve(marginal, name="").plot()
            match columns.get(marginal.name):
                case Category(levels=levels) if len(levels) <= _MOST_TICKS:
                    names = ["".join(filter(str.isprintable, level))[:14] for level in levels]
                    figure.axes[0].set_xticks(range(len(levels)), names, rotation=40, ha="right", fontsize=8)
                case Category():
                    figure.axes[0].set_xlabel("Categories, in alphabetical order")
                case Quantity(kind="date"):
                    figure.axes[0].set_xlabel("Days since 1970")
                case Quantity(has_missing=True):
                    figure.axes[0].set_xlabel("Missing values are drawn at 0")
        return charts

    def __repr__(self) -> str:
        lines = [f"  {name}: {value:.4g}" for name, value in self.figures.items()]
        return "\n".join([f"On {self.title} ({self.rows:,} rows):", *lines])
