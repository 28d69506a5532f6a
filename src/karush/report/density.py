"""What a report says of a DIGLM. No bar or point of its charts stands for only a few rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.glm import GLM
from karush.plugins.flows.tabular import diagnostics
from karush.plugins.models.diglm import BaseDIGLM
from karush.plugins.models.diglm.base import log_likelihoods
from karush.report.disclosure import MIN_ROWS, is_small
from karush.report.document import Chart, Charts, Document, FigureTable, Paragraph, Section
from karush.report.page import Assessment
from karush.toolkit.data import Values, full_column, map_once, sample_positions, sum_blocks
from karush.toolkit.tables import Category, Quantity, TableEncoder

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_COLUMNS_DRAWN = 24
_MAX_TICKS = 16
_MAX_TICK_LENGTH = 14
_FALSE_ALARM_RATE = 0.05
_MIN_ROWS_FOR_CURVES = 20 * MIN_ROWS
"""Neighbouring points of the rejection curve differ by a twentieth of the rows."""
_ROWS_PER_BAR = 3 * MIN_ROWS
"""Bars are widened to hold this many rows on average, so that few have to be left out."""


@attrs.frozen(eq=False, repr=False)
class DensityAssessment(Assessment):
    """A DIGLM on one set of rows.

    Attributes:
        rows: How many there are.
        charted: How many of them are behind the charts, the calibration error and the distances.
        figures: Means over all rows, by name.
        marginals: Each column beside the model's samples of it.
        reliability: Whether the stated uncertainty is right.
        rejection: What abstaining on unfamiliar rows gains.
        has_curves: Whether there are enough labelled rows to draw those two.
        encoder: What the columns mean, for the charts' axes.
    """

    rows: int
    charted: int
    figures: dict[str, float]
    marginals: list[diagnostics.Marginal]
    reliability: diagnostics.Reliability
    rejection: diagnostics.Rejection
    has_curves: bool
    encoder: TableEncoder

    @classmethod
    def of(
        cls, title: str, model: BaseDIGLM, encoder: TableEncoder, x: Values, y: Values, offset: Values, weights: Values
    ) -> Self:
        """Run `model` once on the encoded rows `x`, whose labels `y` are NaN where they are not known."""
        weights = full_column(x, 1.0) if weights is None else weights
        if offset is None:
            eta = map_once(model, x)
        else:
            eta = map_once(lambda rows, offsets: model(rows, offset=offsets), x, offset)
        log_prob = map_once(model.log_prob, x)

        charted = sample_positions(x)
        rows = x[charted]
        scored = _ScoredRows(model.family, eta[charted], log_prob[charted])
        reliability = diagnostics.reliability(scored, rows, y[charted], weights=weights[charted])
        rejection = diagnostics.rejection(scored, rows, y[charted], weights=weights[charted])

        label_weights = weights * ~np.isnan(y)
        label_log_prob = partial(log_likelihoods, model.family)
        qualifier = ", at most" if model.flow.log_prob_is_bound else ""
        figures = {
            rejection.metric: _mean(partial(_score, model.family), label_weights, eta, y),
            "calibration error": reliability.error,
            "label negative log-likelihood": -_mean(label_log_prob, label_weights, eta, y),
            f"feature negative log-likelihood{qualifier}": -_mean(np.asarray, weights, log_prob),
        }
        if model.flow.calibration and len(model.flow.calibration.scores) >= 1 / _FALSE_ALARM_RATE:
            is_outlier = partial(model.is_outlier, false_alarm_rate=_FALSE_ALARM_RATE)
            figures["share of outliers"] = _mean(is_outlier, weights, x)

        categories = {column.name for column in encoder.columns if isinstance(column, Category)}
        counted_rows = rows[weights[charted] > 0]
        marginals = [
            _without_small_bars(marginal, values, can_merge=marginal.name not in categories)
            for marginal, values in zip(
                diagnostics.marginals(model, rows, weights=weights[charted]), counted_rows.T, strict=True
            )
        ]
        has_curves = bool(np.count_nonzero(label_weights[charted]) >= _MIN_ROWS_FOR_CURVES)
        return cls(title, len(x), len(rows), figures, marginals, reliability, rejection, has_curves, encoder)

    def summary(self) -> dict[str, Any]:
        distances = {marginal.name: marginal.distance for marginal in self.marginals}
        return {"rows": self.rows, **self.figures, "kolmogorov_smirnov": distances}

    def document(self, earlier: Sequence[Self] = ()) -> Document:
        assessments = [*earlier, self]
        metric = self.rejection.metric
        lines = [[name.capitalize(), *(f"{each.figures[name]:.4g}" for each in assessments)] for name in self.figures]
        sections = [Section("Figures", [FigureTable(["Figure", *(f"On {each.title}" for each in assessments)], lines)])]
        if self.has_curves:
            curves = [Chart("Calibration", self.reliability.plot), Chart("Abstaining", self.rejection.plot)]
            sections.append(Section("Does it know when it is unsure?", [Charts(curves)]))
        drawable = sorted((each for each in self.marginals if each.data.any()), key=lambda each: -each.distance)
        columns = [Chart(each.name, partial(self._column_chart, each)) for each in drawable[:MAX_COLUMNS_DRAWN]]
        sections.append(Section("Do its samples look like the data?", [Charts(columns)]))
        headline = f"The model's {metric} is {self.figures[metric]:.4g} on {self.title}"
        text = f"That is counted on {self.rows:,} rows. The charts come from {self.charted:,} evenly spread rows."
        return Document("plain", headline, [Paragraph(text)], sections)

    def _column_chart(self, marginal: diagnostics.Marginal) -> "Figure":
        columns = {column.name: column for column in self.encoder.columns}
        # The caption has the name already.
        figure = attrs.evolve(marginal, name="").plot()
        _label_axis(figure.axes[0], columns.get(marginal.name))
        return figure


@attrs.frozen(eq=False)
class _ScoredRows:
    """Stands in for a DIGLM on rows that it has been run on already."""

    family: GLM
    _eta: Array
    _log_prob: Array

    def __call__(self, x: Array, offset: None) -> Array:
        return self._eta

    def log_prob(self, x: Array) -> Array:
        return self._log_prob


def _without_small_bars(marginal: diagnostics.Marginal, values: Array, *, can_merge: bool) -> diagnostics.Marginal:
    """The histogram of `values` with no bar for a few rows, and with an axis that ends where the other bars do."""
    edges = marginal.edges
    bars = len(edges) - 1
    bars_to_merge = math.ceil(bars * _ROWS_PER_BAR / len(values)) if can_merge else 1
    starts = np.arange(0, bars, bars_to_merge)
    rows = np.add.reduceat(np.histogram(values, edges)[0], starts)
    data = np.where(is_small(rows), 0, np.add.reduceat(marginal.data, starts))
    samples = np.add.reduceat(marginal.samples, starts)
    edges = np.append(edges[starts], edges[-1])

    shown = np.flatnonzero(data)
    if not len(shown):
        return attrs.evolve(marginal, edges=np.zeros(1), data=np.zeros(0), samples=np.zeros(0))
    span = slice(shown[0], shown[-1] + 1) if can_merge else slice(0, len(data))
    return attrs.evolve(marginal, edges=edges[span.start : span.stop + 1], data=data[span], samples=samples[span])


def _label_axis(axes: "Axes", column: object) -> None:
    match column:
        case Category(levels=levels) if len(levels) <= _MAX_TICKS:
            names = ["".join(filter(str.isprintable, level))[:_MAX_TICK_LENGTH] for level in levels]
            axes.set_xticks(range(len(levels)), names, rotation=40, ha="right", fontsize=8)
        case Category():
            axes.set_xlabel("Categories, in alphabetical order")
        case Quantity(kind="date"):
            axes.set_xlabel("Days since 1970")
        case Quantity(has_missing=True):
            axes.set_xlabel("Missing values are drawn at 0")


def _mean(function: Callable[..., Array], weights: Values, *columns: Values) -> float:
    """The weighted mean of a row-wise function of the columns."""
    total = sum_blocks(lambda block_weights, *blocks: block_weights @ function(*blocks), weights, *columns)
    return float(total / weights.sum())


def _score(family: GLM, eta: Array, y: Array) -> Array:
    """Whether each row's class is right, or else its absolute error. It is 0 for an unlabelled row."""
    classes = family.most_likely(eta)
    scores: Array = abs(family.mean(eta) - y) if classes is None else classes == y
    return np.nan_to_num(scores)
