"""What a report says of a DIGLM."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.glm import GLM
from karush.plugins.flows.tabular import diagnostics
from karush.plugins.flows.tabular.calibration import outliers
from karush.plugins.models.diglm import DIGLM
from karush.report.page import Assessment
from karush.toolkit.data.lazy import Values, filled, sample_of, total
from karush.toolkit.data.spool import computed
from karush.toolkit.tables.columns import Category, Quantity
from karush.toolkit.tables.encoder import TableEncoder

MAX_COLUMNS_DRAWN = 24
_MAX_TICKS = 16
_FALSE_ALARM_RATE = 0.05


@attrs.frozen(eq=False, repr=False)
class DensityAssessment(Assessment):
    template: ClassVar[str] = "density.html"
    rows: int
    charted: int
    """How many of the rows are behind the charts, the calibration error and the distances."""
    figures: dict[str, float]
    marginals: list[diagnostics.Marginal]
    reliability: diagnostics.Reliability
    rejection: diagnostics.Rejection
    encoder: TableEncoder

    @classmethod
    def of(
        cls, title: str, model: DIGLM, encoder: TableEncoder, x: Values, y: Values, offset: Values, weights: Values
    ) -> Self:
        weights = filled(x, 1.0) if weights is None else weights
        eta = computed(model, x) if offset is None else computed(lambda rows, own: model(rows, offset=own), x, offset)
        log_prob, some = computed(model.log_prob, x), sample_of(x)
        scored, rows = _Scored(model.family, eta[some], log_prob[some]), x[some]
        reliability = diagnostics.reliability(scored, rows, y[some], weights=weights[some])
        rejection = diagnostics.rejection(scored, rows, y[some], weights=weights[some])

        def mean(function: Callable[..., Array], counts: Values, *columns: Values) -> float:
            return float(total(lambda own, *blocks: own @ function(*blocks), counts, *columns) / counts.sum())

        counted, bound = weights * ~np.isnan(y), ", at most" if model.flow.log_prob_is_bound else ""
        label_log_prob = partial(model.ready(rows)[1].log_likelihood, model.family)
        figures = {
            rejection.metric: mean(partial(_score, model.family), counted, eta, y),
            "calibration error": reliability.error,
            "label negative log-likelihood": -mean(label_log_prob, counted, eta, y),
            f"feature negative log-likelihood{bound}": -mean(np.asarray, weights, log_prob),
        }
        if model.flow.calibration and len(model.flow.calibration.scores) >= 1 / _FALSE_ALARM_RATE:
            figures["share of outliers"] = mean(partial(_is_outlier, model), weights, log_prob)
        marginals = diagnostics.marginals(model, rows, weights=weights[some])
        return cls(title, len(x), len(rows), figures, marginals, reliability, rejection, encoder)

    def summary(self) -> dict[str, Any]:
        distances = {marginal.name: marginal.distance for marginal in self.marginals}
        return {"rows": self.rows, **self.figures, "kolmogorov_smirnov": distances}

    def column_charts(self) -> dict[str, Any]:
        """The columns whose samples are least like the data, worst first."""
        columns, charts = {column.name: column for column in self.encoder.columns}, {}
        for marginal in sorted(self.marginals, key=lambda each: -each.distance)[:MAX_COLUMNS_DRAWN]:
            charts[marginal.name] = figure = attrs.evolve(marginal, name="").plot()
            match columns.get(marginal.name):
                case Category(levels=levels) if len(levels) <= _MAX_TICKS:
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


@attrs.frozen(eq=False)
class _Scored:
    """Stands in for a DIGLM on rows that it has been run on already."""

    family: GLM
    _eta: Array
    _log_prob: Array

    def __call__(self, x: Array, offset: None) -> Array:
        return self._eta

    def log_prob(self, x: Array) -> Array:
        return self._log_prob


def _score(family: Any, eta: Array, y: Array) -> Array:
    """Whether each row's class is right, or else its absolute error. It is 0 for an unlabelled row."""
    scores: Array = family.most_likely(eta) == y if hasattr(family, "most_likely") else abs(family.mean(eta) - y)
    return np.nan_to_num(scores)


def _is_outlier(model: DIGLM, log_prob: Array) -> Array:
    return outliers(model.flow.calibration, np.ravel, log_prob[:, None], _FALSE_ALARM_RATE)
