"""The report's table of rates by group, without the groups that are too small to hide a row."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.rates.evaluate.intervals import clopper_pearson
from karush.plugins.rates.evaluate.verdict import CONFIDENCE
from karush.report.confusion import ConfusionMatrix
from karush.report.disclosure import MIN_ROWS, choose_shown, is_small
from karush.report.document import Cell, FigureTable, Note, Paragraph, ReportBlock, Section, format_count
from karush.toolkit.data import CodedColumn, Scalar, Values, full_column, map_lazily, sum_blocks

MAX_GROUPS_SHOWN = 50
POSITIVE_DECISIONS = "Positive decisions"


@attrs.frozen
class Share:
    """A rate with its exact 95% interval. It is NaN if no row counts towards it."""

    value: float
    low: float
    high: float


@attrs.frozen
class GroupRates:
    """One line of the table. `column` is None for all rows together, and a rate is None where it is withheld."""

    column: str | None
    group: Scalar
    rows: float
    rates: dict[str, Share | None]

    @property
    def name(self) -> str:
        if self.column is None:
            return "Everyone"
        return f"{self.column}: {'(missing)' if self.group is None else self.group}"


@attrs.frozen
class GroupTable(Sequence[GroupRates]):
    """The lines that may be shown. `small_columns` are those with a group too small to have a line.

    `confusion` is the matrix of all rows together.
    """

    lines: list[GroupRates]
    small_columns: list[str]
    confusion: ConfusionMatrix

    def __getitem__(self, index: int) -> GroupRates:  # type: ignore[override]
        return self.lines[index]

    def __len__(self) -> int:
        return len(self.lines)

    def beside(self, denominators: Collection[float]) -> Self:
        """The table for a report whose requirements are counted on so many rows.

        A group's rows less those of its false positive rate are its positive labels. If that leaves a few, the groups
        of its column whose rates by label are withheld lose their lines.
        """
        partly_shown = [line for line in self.lines if None in line.rates.values()]
        at_risk = {line.column for line in partly_shown if any(is_small(line.rows - rows) for rows in denominators)}
        lines = [line for line in self.lines if line.column not in at_risk or line not in partly_shown]
        columns = [*self.small_columns, *sorted(filter(None, at_risk))]
        return attrs.evolve(self, lines=lines, small_columns=list(dict.fromkeys(columns)))

    def impact_ratio(self, line: GroupRates) -> float | None:
        """A group's share of positive decisions over the highest that is shown for its column, if there is one."""
        shares = [each.rates.get(POSITIVE_DECISIONS) for each in self.lines if each.column == line.column]
        own = line.rates.get(POSITIVE_DECISIONS)
        highest = max((share.value for share in shares if share is not None), default=0)
        if own is None or len(shares) < 2 or not highest:
            return None
        return own.value / highest

    def summary(self) -> list[dict[str, Any]]:
        """The lines as plain values."""
        return [{**attrs.asdict(line), "impact_ratio": self.impact_ratio(line)} for line in self.lines]

    def section(self, title: str) -> Section:
        if not self.lines:
            return Section("Rates by group", [Paragraph("There are too few rows to show any group.")])
        header = ["Group", "Rows", *self.lines[0].rates]
        cells: list[list[str | Cell]] = [
            [line.name, format_count(line.rows), *map(_share_cell, line.rates.values())] for line in self.lines
        ]
        note = (
            f"On {title}, for up to {MAX_GROUPS_SHOWN} of the largest groups of each column. "
            "Each bar is a 95% interval on a scale from 0 to 1."
        )
        if "Recall" in header:
            note += (
                " Recall is the share of rows with the positive label that get a positive decision."
                " The false positive rate is that share among the other rows."
            )
        if any(None in line.rates.values() for line in self.lines):
            note += " A rate is withheld if it would tell of a few rows with one label."
        ratios = [self.impact_ratio(line) for line in self.lines]
        if any(ratio is not None for ratio in ratios):
            header.append("Impact ratio")
            for line_cells, ratio in zip(cells, ratios, strict=True):
                line_cells.append("" if ratio is None else f"{ratio:.3f}")
            note += (
                " The impact ratio is a group's share of positive decisions, divided by the highest that is shown"
                " for its column."
            )
        blocks: list[ReportBlock] = [Note(note), FigureTable(header, cells)]
        if self.small_columns:
            left_out = (
                f"Groups whose figures would tell of fewer than {MIN_ROWS} rows are left out, and so are enough others "
                f"that those cannot be found by subtraction. That concerns: {', '.join(self.small_columns)}."
            )
            blocks.append(Paragraph(left_out))
        return Section("Rates by group", blocks)


@attrs.frozen(eq=False)
class _Grouping:
    """A column's largest groups. The last code stands for all the rest, which is never shown."""

    name: str | None
    values: list[Scalar]
    codes: Values
    has_small_group: bool

    @property
    def size(self) -> int:
        return len(self.values) + 1


def group_rates(
    y: Values,
    decisions: Values,
    classes: Array,
    groups: Mapping[str, Values],
    weights: Values | None,
    counts: Values | None = None,
    *,
    squared_weights: Values | None = None,
) -> GroupTable:
    """Rates for all rows, then for the largest groups of each column.

    Args:
        y: The labels, of shape (n,).
        decisions: The predicted labels, likewise.
        classes: The labels' values, with the positive one last.
        groups: Named columns of n rows.
        weights: How much each row matters. They narrow no interval, and make no group large enough to show.
        counts: How many rows each line stands for.
        squared_weights: The mean of the squared weights of a line's rows, if they differ. `weights` is then their mean.
    """
    weights = full_column(y, 1.0) if weights is None else weights
    counts = full_column(y, 1.0) if counts is None else counts
    rows = map_lazily(lambda weight, count: np.where(weight > 0, count, 0.0), weights, counts)
    squared_weights = weights * weights if squared_weights is None else squared_weights
    is_positive = map_lazily(lambda labels: (labels == classes[-1]).astype(int), y)
    is_wrong = map_lazily(lambda labels, decided: (labels != decided).astype(int), y, decisions)

    groupings = [_Grouping(None, [None], full_column(y, 0), has_small_group=False)]
    groupings += [_largest_groups(name, CodedColumn.of(name, values, len(y)), rows) for name, values in groups.items()]
    shown, shown_by_label = _choose_lines(groupings, is_positive, rows, is_binary=len(classes) == 2)

    lines = []
    for grouping, has_line, has_label_rates in zip(groupings, shown, shown_by_label, strict=True):
        axes = [(grouping.codes, grouping.size), (is_positive, 2), (is_wrong, 2)]
        totals = _cross_tabulate(axes, rows * weights)
        squares = _cross_tabulate(axes, rows * squared_weights)
        sizes = _cross_tabulate(axes[:1], rows)
        for index in np.flatnonzero(has_line):
            rates = _rates(totals[index], squares[index], len(classes), has_label_rates[index])
            lines.append(GroupRates(grouping.name, grouping.values[index], float(sizes[index]), rates))
    small_columns = [each.name for each in groupings if each.name is not None and each.has_small_group]
    by_class = _cross_tabulate([(_class_positions(each, classes), len(classes)) for each in (y, decisions)], rows)
    return GroupTable(lines, small_columns, ConfusionMatrix.from_counts(classes, by_class))


def _class_positions(labels: Values, classes: Array) -> Values:
    return map_lazily(lambda block: (block[:, None] == classes).argmax(axis=1), labels)


def _largest_groups(name: str, column: CodedColumn, rows: Values) -> _Grouping:
    sizes = _cross_tabulate([(column.codes, len(column.values))], rows)
    largest = np.sort(np.argsort(-sizes, kind="stable")[:MAX_GROUPS_SHOWN])
    new_codes = np.full(len(sizes), len(largest))
    new_codes[largest] = np.arange(len(largest))
    values = [column.values[index] for index in largest]
    return _Grouping(name, values, map_lazily(new_codes.take, column.codes), bool(is_small(sizes).any()))


def _choose_lines(
    groupings: Sequence[_Grouping], is_positive: Values, rows: Values, *, is_binary: bool
) -> tuple[list[Array], list[Array]]:
    """For each column: which groups get a line, and which of those get the rates that are counted by label."""
    label_axis = (is_positive, 2)
    axes = [(grouping.codes, grouping.size) for grouping in groupings]
    sizes = [_cross_tabulate([axis, label_axis], rows) for axis in axes]
    pairs = combinations(range(len(axes)), 2)
    overlaps = {(i, j): _cross_tabulate([axes[i], axes[j], label_axis], rows) for i, j in pairs}

    wanted = [np.append(each[:-1].any(axis=1), False) for each in sizes]
    shown = choose_shown(
        [each.sum(axis=-1, keepdims=True) for each in sizes],
        {pair: each.sum(axis=-1, keepdims=True) for pair, each in overlaps.items()},
        wanted,
    )
    return shown, choose_shown(sizes, overlaps, shown) if is_binary else shown


def _cross_tabulate(axes: Sequence[tuple[Values, int]], amounts: Values) -> Array:
    """The sum of `amounts` for each combination of codes. Each axis is a column of codes, and how many there are."""
    shape = tuple(size for _, size in axes)

    def tabulate_block(block_amounts: Array, *codes: Array) -> Array:
        return np.bincount(np.ravel_multi_index(codes, shape), block_amounts, math.prod(shape))

    return np.reshape(sum_blocks(tabulate_block, amounts, *(codes for codes, _ in axes)), shape)


def _rates(totals: Array, squares: Array, classes: int, has_label_rates: bool) -> dict[str, Share | None]:
    """From the sums of the weights and of their squares, by whether the label is positive and the decision wrong."""
    (_, false_positives), (true_positives, false_negatives) = totals
    error = _share(false_positives + false_negatives, totals, squares)
    if classes > 2:
        return {"Error": error}
    rates: dict[str, Share | None] = {
        "Error": error,
        POSITIVE_DECISIONS: _share(false_positives + true_positives, totals, squares),
        "Recall": _share(true_positives, totals[1], squares[1]),
        "False positive rate": _share(false_positives, totals[0], squares[0]),
    }
    if not has_label_rates:
        # The error would give the other two away.
        rates |= dict.fromkeys(["Error", "Recall", "False positive rate"])
    return rates


def _share_cell(share: Share | None) -> Cell:
    if share is None:
        return Cell("withheld")
    if math.isnan(share.value):
        return Cell("no rows")
    return Cell(f"{share.value:.3f}", small_print=f"{share.low:.3f} to {share.high:.3f}", bar=(share.low, share.high))


def _share(part: float, totals: Array, squares: Array) -> Share:
    whole = totals.sum()
    if not whole:
        return Share(np.nan, np.nan, np.nan)
    value = float(part / whole)
    # Kish's effective sample size.
    trials = whole**2 / squares.sum()
    low, high = clopper_pearson(np.array(value * trials), np.array(trials), (1 - CONFIDENCE) / 2)
    return Share(value, float(low), float(high))
