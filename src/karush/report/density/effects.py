"""Each column's effect on a model's predictions, beside that on its baseline's.

Its size is the mean change in a prediction when the column is shuffled, as in permutation importance (Breiman, 2001).
For a category, its shape is the partial dependence: the mean prediction when every row is given one level (Friedman,
2001). For a number it is the accumulated local effect (Apley and Zhu, 2020), which moves each row only a little. Where
columns go together, as a stone's weight and width do, a partial dependence would rest on rows that cannot exist.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.report import charts
from karush.report.density.columns import ReportColumn, format_figure, rounded_quantiles
from karush.report.disclosure import MIN_ROWS
from karush.report.document import Chart, Charts, FigureTable, Note, Paragraph, ReportBlock, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WhatIf: TypeAlias = Callable[[Array, dict[int, Array]], Array]
"""From the positions of some rows, and other values for some of their columns, to predictions: (n,) or (n, classes)."""

MIN_ROWS_FOR_EFFECTS = 20 * MIN_ROWS
"""Then several rows lie beyond the outermost of `_GRID_LEVELS`."""
_GRID_LEVELS = (0.05, 0.15, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 0.95)
_MAX_LEVELS_DRAWN = 8
_MAX_COLUMNS_DRAWN = 8
_MAX_COLUMNS_LISTED = 24
_SHUFFLED_ROWS = (100, 1000)
_SHUFFLED_CELLS = 20_000
"""A wide table gets fewer rows, within `_SHUFFLED_ROWS`, since each column takes the model a pass."""
_AVERAGED_ROWS = 200


@attrs.frozen(eq=False)
class ColumnEffect:
    """One column's effect on the model, and then on the baseline.

    Attributes:
        position: The column's place among those of the model.
        changes: The mean size of the change in a prediction when the column is shuffled, (2,).
        grid: The values at which its shape is known. Only the strongest columns have any.
        curves: There, the mean prediction for a category, or its change for a number, (2, len(grid)).
    """

    column: ReportColumn
    position: int
    changes: Array
    grid: Array = attrs.field(factory=lambda: np.zeros(0))
    curves: Array = attrs.field(factory=lambda: np.zeros((2, 0)))


def column_effects(
    columns: Sequence[ReportColumn], values: Array, masses: Array, predictors: Sequence[WhatIf], shown_class: int
) -> list[ColumnEffect]:
    """Strongest first. `values` are (rows, columns), and `predictors` are the model and its baseline.

    Where a prediction has a probability for each class, the curves show that of `shown_class`.
    """
    if len(values) < MIN_ROWS_FOR_EFFECTS:
        return []
    count = int(np.clip(_SHUFFLED_CELLS // len(columns), *_SHUFFLED_ROWS))
    rows, donors = np.random.default_rng(0).choice(len(values), (2, count), p=abs(masses) / abs(masses).sum())
    unchanged = [predict(rows, {}) for predict in predictors]
    effects = []
    for position, column in enumerate(columns):
        shuffled = [predict(rows, {position: values[donors, position]}) for predict in predictors]
        effects.append(ColumnEffect(column, position, np.array(list(map(_mean_change, unchanged, shuffled)))))
    effects.sort(key=lambda effect: -effect.changes[0])

    for rank, effect in enumerate(effects[:_MAX_COLUMNS_DRAWN]):
        own_values = values[:, effect.position]
        grid = _grid(effect.column, own_values)
        if len(grid) < 2:
            continue
        curves = []
        for predict in predictors:
            predict_at = partial(_predict_at, predict, effect.position, shown_class)
            if effect.column.is_categorical:
                curves.append(_partial_dependence(predict_at, rows[:_AVERAGED_ROWS], grid))
            else:
                curves.append(
                    _accumulated_local_effect(predict_at, rows[~np.isnan(own_values[rows])], own_values, grid)
                )
        effects[rank] = attrs.evolve(effect, grid=grid, curves=np.array(curves))
    return effects


def effects_section(effects: Sequence[ColumnEffect], prediction: str, baseline: str) -> Section:
    """`prediction` and `baseline` are what to call those."""
    heading = "Each column's effect"
    if not effects:
        return Section(heading, [Paragraph(f"It takes {MIN_ROWS_FOR_EFFECTS} rows to measure.")])
    lines = [[each.column.name, *map(format_figure, each.changes)] for each in effects[:_MAX_COLUMNS_LISTED]]
    drawn = [each for each in effects if len(each.grid)]
    blocks: list[ReportBlock] = [
        Paragraph("The figure is how much a prediction moves, on average, when that column is shuffled."),
        FigureTable(["Column", "This model", baseline], lines, "grid"),
    ]
    if len(effects) > len(lines):
        blocks.append(Paragraph(f"The other {len(effects) - len(lines):,} columns have less effect."))
    blocks += [
        Note(
            "Each chart shows how the mean prediction changes with one column while the others stay as they are: the "
            "accumulated local effect of a number, or the partial dependence on a category. That is what the model "
            "does, and not what causes the label. Columns that go together share their effect, or offset each other."
        ),
        Charts([Chart(each.column.name, partial(_dependence_chart, each, prediction, baseline)) for each in drawn]),
    ]
    return Section(heading, blocks)


def _mean_change(before: Array, after: Array) -> float:
    """Of several classes, the probability that moves from some to others."""
    changes = np.abs(after - before)
    return float(changes.mean() if changes.ndim == 1 else changes.sum(axis=1).mean() / 2)


def _predict_at(predict: WhatIf, position: int, shown_class: int, rows: Array, values: Array) -> Array:
    found = predict(rows, {position: values})
    return found if found.ndim == 1 else found[:, shown_class]


def _partial_dependence(predict_at: Callable[[Array, Array], Array], rows: Array, grid: Array) -> Array:
    found = predict_at(np.tile(rows, len(grid)), np.repeat(grid, len(rows)))
    return np.asarray(found.reshape(len(grid), -1).mean(axis=1))


def _accumulated_local_effect(
    predict_at: Callable[[Array, Array], Array], rows: Array, values: Array, grid: Array
) -> Array:
    """Each step of the grid adds the mean change across it, of the rows that lie in it. `values` are of all rows."""
    if not len(rows):
        return np.full(len(grid), np.nan)
    steps = np.clip(np.searchsorted(grid, values[rows]) - 1, 0, len(grid) - 2)
    changes = predict_at(rows, grid[steps + 1]) - predict_at(rows, grid[steps])
    rows_in_step = np.bincount(steps, minlength=len(grid) - 1)
    accumulated = np.append(0, np.cumsum(np.bincount(steps, changes, len(grid) - 1) / np.maximum(rows_in_step, 1)))
    return np.asarray(accumulated - np.interp(values[rows], grid, accumulated).mean())


def _grid(column: ReportColumn, values: Array) -> Array:
    if column.levels is None:
        has_rows = np.count_nonzero(~np.isnan(values)) >= MIN_ROWS_FOR_EFFECTS
        return rounded_quantiles(values, _GRID_LEVELS) if has_rows else np.zeros(0)
    rows = np.bincount(values.astype(int))[: len(column.levels)]
    commonest = np.argsort(-rows, kind="stable")[:_MAX_LEVELS_DRAWN]
    return np.sort(commonest[rows[commonest] >= MIN_ROWS]).astype(float)


def _dependence_chart(effect: ColumnEffect, prediction: str, baseline: str) -> "Figure":
    figure, axes = charts.new_chart()
    is_categorical = effect.column.is_categorical
    places = np.arange(len(effect.grid)) if is_categorical else effect.grid
    own, plain = effect.curves
    axes.plot(places, own, "o" if is_categorical else ".-", color=charts.BLUE, label="This model")
    axes.plot(places, plain, "x" if is_categorical else "--", color=charts.GREY, label=baseline)
    if is_categorical:
        effect.column.set_ticks(axes, places.tolist(), effect.grid.tolist())
    else:
        effect.column.label_axis(axes)
    axes.set_ylabel(
        charts.short_label(prediction if is_categorical else f"change in {prediction}", charts.AXIS_LABEL_WIDTH)
    )
    charts.add_legend(figure)
    return figure
