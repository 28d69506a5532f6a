"""What a report says of a `TableDensity`, and the one pass through the rows that a DIGLM's report shares."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.estimators.explaining import made_up_rows
from karush.estimators.rows import LabelledRows
from karush.report import DensityAssessment, ModelFacts
from karush.report.density.assessment import FALSE_ALARM_RATE, OUTLIERS, ROW_LOSS
from karush.report.density.columns import ReportColumn
from karush.report.density.samples import SampleQuality, sample_count
from karush.report.disclosure import is_small
from karush.toolkit.tables import Survey, Table

if TYPE_CHECKING:
    from karush.estimators.density import TableDensity

MAX_CHARTED_ROWS = 20_000
_BASELINE_ROWS = (20, 1000)
_BASELINE_CELLS = 10_000
"""A wide table's baseline gets fewer rows, within `_BASELINE_ROWS`, since each column takes the model a pass."""


class ScoredPart(NamedTuple):
    """Some rows' encoded labels, and by name a score for each row. Both are NaN where a row has none."""

    y: Array
    scores: Mapping[str, Array]


@attrs.frozen(eq=False)
class RowSummary:
    """The weighted mean of each score over all `rows`, and an even `sample` of them with its `y` and its `masses`."""

    rows: int
    means: dict[str, float]
    sample: Table
    y: Array
    masses: Array


def summarise_rows(parts: Iterable[LabelledRows], score: Callable[[LabelledRows], ScoredPart]) -> RowSummary:
    """One pass, in level memory. A mean is NaN if the rows that have its score are too few to hide one."""
    totals: dict[str, Array] = defaultdict(lambda: np.zeros(3))
    rows = 0

    def scored_tables() -> Iterator[Table]:
        nonlocal rows
        for part in parts:
            y, scores = score(part)
            masses = signed_masses(part)
            rows += part.table.rows
            for name, values in scores.items():
                counts = ~np.isnan(values) & (masses != 0)
                totals[name] += masses[counts] @ values[counts], masses[counts].sum(), counts.sum()
            yield attrs.evolve(part.table, labels=np.column_stack([y, masses]))

    sample = Survey.of(scored_tables, find_individuals=False).sample
    sample = sample.take(slice(None, None, math.ceil(sample.rows / MAX_CHARTED_ROWS)))
    means = {
        name: float(total / mass) if mass > 0 and not is_small(count) else math.nan
        for name, (total, mass, count) in totals.items()
    }
    y, masses = np.asarray(sample.labels).T
    return RowSummary(rows, means, sample, y, masses)


def signed_masses(part: LabelledRows) -> Array:
    masses = part.table.row_masses()
    return masses if part.signs is None else masses * part.signs


def outlier_score(is_outlier: Callable[[Table, float], Array], table: Table) -> dict[str, Array]:
    """Nothing for a model whose fit held out too few rows to set a threshold."""
    with suppress(InputError):
        return {OUTLIERS: is_outlier(table, FALSE_ALARM_RATE).astype(float)}
    return {}


def assess_density(
    estimator: "TableDensity", parts: Iterable[LabelledRows], title: str, model: ModelFacts
) -> DensityAssessment:
    def score(part: LabelledRows) -> ScoredPart:
        scores = {ROW_LOSS: -estimator.log_prob(part.table), **outlier_score(estimator.is_outlier, part.table)}
        return ScoredPart(np.full(part.table.rows, np.nan), scores)

    with made_up_rows():
        summary = summarise_rows(parts, score)
    encoder = estimator.encoder_
    columns = list(map(ReportColumn.of, encoder.columns))
    samples = Table.of(estimator.sample(sample_count(len(columns)), random_state=0))
    return DensityAssessment(
        title,
        model=model,
        rows=summary.rows,
        charted=summary.sample.rows,
        figures=summary.means,
        baseline="Independent columns",
        baseline_figures={ROW_LOSS: summary.means[ROW_LOSS] + _gain_over_independence(estimator, summary)},
        samples=SampleQuality.of(columns, encoder.values(summary.sample), summary.masses, encoder.values(samples)),
    )


def _gain_over_independence(estimator: "TableDensity", summary: RowSummary) -> float:
    """The mean of log p(x) - sum_j log p(x_j). The model gives each p(x_j) with the other columns unknown."""
    encoder = estimator.encoder_
    width = len(encoder.columns)
    count = int(np.clip(_BASELINE_CELLS // width, *_BASELINE_ROWS))
    chosen = slice(None, None, math.ceil(summary.sample.rows / count))
    table = summary.sample.take(chosen)
    values = encoder.values(table)
    is_unknown = encoder.gaps(table, values) & ~encoder.models_gaps
    gains = estimator.model_.log_prob(values, is_unknown)
    for position in range(width):
        gains = gains - estimator.model_.log_prob(values, is_unknown | (np.arange(width) != position))
    masses = summary.masses[chosen]
    return float(np.average(gains, weights=masses)) if masses.sum() > 0 else math.nan
