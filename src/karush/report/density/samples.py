"""Whether a model's samples look like the data, and whether they copy it. No bar of a chart is only a few rows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows.tabular.diagnostics import Marginal, Nearness, detector_auc, nearness
from karush.report import charts
from karush.report.density.columns import ReportColumn
from karush.report.disclosure import MIN_ROWS, is_small
from karush.report.document import (
    Chart,
    Charts,
    FigureTable,
    Note,
    Paragraph,
    ReportBlock,
    Section,
    Subheading,
    format_count,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_COLUMNS_DRAWN = 24
_SAMPLE_ROWS = (500, 4000)
_SAMPLE_CELLS = 100_000
"""A wide table gets fewer samples, within `_SAMPLE_ROWS`, since each column takes the model a pass."""
_MIN_ROWS_TO_TEST = 100
_ROWS_TO_MEASURE_NEARNESS = 500
_MAX_CELLS_NEAR = 300_000
_SHARE_SET_APART = 0.2
_ROWS_PER_BAR = 3 * MIN_ROWS
"""Bars are widened to hold this many rows on average, so that few have to be left out."""


def sample_count(columns: int) -> int:
    """How many rows to draw for `SampleQuality`."""
    return int(np.clip(_SAMPLE_CELLS // columns, *_SAMPLE_ROWS))


@attrs.frozen(eq=False)
class SampleTests:
    """The tests on whole rows.

    Attributes:
        detector_auc: How well boosted trees tell the samples from the real rows.
        independent_auc: The same for samples whose columns were shuffled apart.
        nearness: Of the samples to `compared_rows` of the real rows, beside that of real rows that were set apart.
    """

    detector_auc: float
    independent_auc: float
    nearness: Nearness
    compared_rows: int


@attrs.frozen(eq=False)
class SampleQuality:
    """Samples beside one set of real rows. There are no `tests` if those are too few, or have negative weights."""

    columns: Sequence[ReportColumn]
    marginals: Sequence[Marginal]
    tests: SampleTests | None

    @classmethod
    def of(cls, columns: Sequence[ReportColumn], real: Array, masses: Array, samples: Array) -> Self:
        """`real` and `samples` have the shape (rows, columns), with NaN for a missing number."""
        compared = {}
        for column, values, drawn in zip(columns, real.T, samples.T, strict=True):
            is_known = ~np.isnan(values)
            drawn = drawn[np.isfinite(drawn)]
            if len(drawn) and masses[is_known].sum() > 0 and not is_small(is_known.sum()):
                marginal = Marginal.of(column.name, values[is_known], drawn, masses[is_known])
                compared[column.name] = column, _without_small_bars(marginal, values[is_known], column)
        tests = _test_samples(real, masses, samples, [column.is_categorical for column in columns])
        return cls([column for column, _ in compared.values()], [each for _, each in compared.values()], tests)

    def summary(self) -> dict[str, Any]:
        distances = {marginal.name: marginal.distance for marginal in self.marginals}
        return {"kolmogorov_smirnov": distances, "samples": self.tests and attrs.asdict(self.tests)}

    def likeness_section(self, title: str) -> Section:
        blocks: list[ReportBlock] = [Paragraph(_UNTESTED)]
        if self.tests is not None:
            aucs = [f"{self.tests.detector_auc:.3f}", f"{self.tests.independent_auc:.3f}", "0.500"]
            blocks = [
                Note(
                    f"A detector, made of boosted trees, tries to tell samples from the rows of {title}. An AUC of 0.5 "
                    "means that it cannot, and 1 that it always can. The baseline has each column right, but no "
                    "relation between them. Rows that the model was fitted on make the test too easy to pass."
                ),
                FigureTable(["Figure", "This model", "Independent columns", "Perfect"], [["Detector's AUC", *aucs]]),
            ]
        drawable = [pair for pair in zip(self.columns, self.marginals, strict=True) if pair[1].data.any()]
        least_alike = sorted(drawable, key=lambda pair: -pair[1].distance)[:MAX_COLUMNS_DRAWN]
        blocks += [
            Note(
                f"Up to {MAX_COLUMNS_DRAWN} columns follow, with the least alike first. The Kolmogorov-Smirnov "
                f"distance runs from 0, for the same distribution, to 1. A bar of under {MIN_ROWS} rows is left out."
            ),
            Charts([Chart(column.name, partial(_histograms, column, marginal)) for column, marginal in least_alike]),
        ]
        return Section("Do its samples look like the data?", blocks)

    def copying_section(self, title: str) -> Section:
        heading = "Do its samples copy training rows?"
        if self.tests is None:
            return Section(heading, [Paragraph(_UNTESTED)])
        found = self.tests.nearness
        lines = [
            ["Exact copies", f"{found.sample_copies:.1%}", f"{found.held_out_copies:.1%}"],
            ["Median distance to the closest row", f"{found.sample_distance:.4f}", f"{found.held_out_distance:.4f}"],
        ]
        note = (
            "A model that memorises has more copies, or a smaller distance, than other real rows have. The distance is "
            "the mean over the columns of how far two rows are apart in rank, from 0 to 1. This tests for copying only "
            "if the model was fitted on these rows, and it is no proof of privacy."
        )
        blocks = [
            Subheading(f"Beside {format_count(self.tests.compared_rows)} rows of {title}"),
            Note(note),
            FigureTable(["Figure", "Samples", "Other real rows"], lines),
        ]
        return Section(heading, blocks)


_UNTESTED = f"This test needs {_MIN_ROWS_TO_TEST} rows of like weight, and no negative weight."


def _test_samples(real: Array, masses: Array, samples: Array, is_categorical: Sequence[bool]) -> SampleTests | None:
    random = np.random.default_rng(0)
    # Rejection sampling follows the weights and repeats no row, which the detector would learn by heart.
    weighted = random.permutation(real[random.random(len(real)) * masses.max() < masses])
    if (masses < 0).any() or len(weighted) < _MIN_ROWS_TO_TEST:
        return None
    set_apart = min(int(_SHARE_SET_APART * len(real)), _ROWS_TO_MEASURE_NEARNESS)
    other_rows, compared = np.split(random.permutation(real), [set_apart])
    compared = compared[: max(_MAX_CELLS_NEAR // real.shape[1], _MIN_ROWS_TO_TEST)]
    return SampleTests(
        detector_auc(weighted, samples, is_categorical),
        detector_auc(weighted, random.permuted(samples, axis=0), is_categorical),
        nearness(compared, other_rows, samples[:_ROWS_TO_MEASURE_NEARNESS], is_categorical),
        len(compared),
    )


def _without_small_bars(marginal: Marginal, values: Array, column: ReportColumn) -> Marginal:
    """The histogram of `values` with no bar for a few rows, and with an axis that ends where the other bars do."""
    edges = marginal.edges
    bars = len(edges) - 1
    bars_to_merge = 1 if column.is_categorical else math.ceil(bars * _ROWS_PER_BAR / len(values))
    starts = np.arange(0, bars, bars_to_merge)
    rows = np.add.reduceat(np.histogram(values, edges)[0], starts)
    data = np.where(is_small(rows), 0, np.add.reduceat(marginal.data, starts))
    samples = np.add.reduceat(marginal.samples, starts)
    edges = np.append(edges[starts], edges[-1])

    shown = np.flatnonzero(data)
    if not len(shown):
        return attrs.evolve(marginal, edges=np.zeros(1), data=np.zeros(0), samples=np.zeros(0))
    span = slice(0, len(data)) if column.is_categorical else slice(shown[0], shown[-1] + 1)
    return attrs.evolve(marginal, edges=edges[span.start : span.stop + 1], data=data[span], samples=samples[span])


def _histograms(column: ReportColumn, marginal: Marginal) -> "Figure":
    figure, axes = charts.new_chart(2.8)
    axes.stairs(marginal.data, marginal.edges, fill=True, color=charts.GREY, alpha=0.45, label="data")
    axes.stairs(marginal.samples, marginal.edges, color=charts.BLUE, linewidth=1.5, label="samples")
    axes.set_ylabel("share of rows")
    axes.set_title(f"distance {marginal.distance:.3f}", fontsize=10)
    column.label_axis(axes)
    axes.legend(frameon=False, fontsize=9)
    return figure
