"""Counts rows in a contingency table, and maps that table to the numerator and denominator of every rate.

A cell holds the rows that share a data set, a label and all group values. Each numerator and denominator is linear in
the table, so the cost of a constraint does not grow with the number of rows. Amounts, such as each row's balance, do
not split the cells: the table has a further layer, which sums them in place of the rows.

A layer is called a measure. A rate's slice is the cells that its `on` and `where` select. A rate is written out once it
stands for one group and one ratio, as `recall(where={"sex": "F"})` does and `recall(by="sex")` does not.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError, unknown
from karush.core.rate import Confusion
from karush.plugins.rates.compile.ratios import RatioWeights, evaluate_ratios
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.language.expressions import RateTerm
from karush.toolkit.data import (
    ABSENT,
    CodedColumn,
    Scalar,
    Values,
    first_true,
    full_column,
    map_lazily,
    number_combinations,
    python_value,
    sum_blocks,
)

MAX_GROUPS = 5000

Group: TypeAlias = tuple[Scalar, ...]


class Measure(NamedTuple):
    """What one layer of the table sums: each row's weight, times its entries in up to two columns."""

    weight: str | None = None
    """A rate's `weight=`. It is scaled to a mean of 1, which leaves ratios alone and keeps denominators in rows."""
    amount: str | None = None
    """A ratio's `amount`."""


def measures_for(rates: Iterable[RateTerm]) -> list[Measure]:
    """The distinct measures that the rates read, after that of the rows' own weights."""
    needed = (Measure(rate.weight, amount) for rate in rates for amount in (None, *rate.definition.amount_columns()))
    return list(dict.fromkeys([Measure(), *needed]))


class Cells:
    """The layout of a table of counts. A table is flat, in the order (measure, cell, decision).

    Measure 0 is the rows' own weights, and is the only one unless a rate has `weight=` or an amount.

    Attributes:
        of_row: Each row's cell, (n,).
        weights: What each row adds to its cell in each measure, (n, measures).
        totals: Their sums, flat in the order (measure, cell).
        labels: Each cell's label, (cells,).
    """

    def __init__(self, rows: CodedRows, classes: Array, rates: Sequence[RateTerm]) -> None:
        self.rows = rows
        self.classes = [python_value(label) for label in classes]
        columns = dict(sorted(rows.columns.items()))
        sources = rows.sources
        keys = [sources.codes, rows.labels, *(column.codes for column in columns.values())]
        self.of_row, example_rows = number_combinations(keys)
        self.cell_count = len(example_rows)
        self.labels = rows.labels[example_rows]
        self._sources = sources.take(example_rows)
        self._columns = {name: column.take(example_rows) for name, column in columns.items()}
        self._code_of = {
            name: {value: code for code, value in enumerate(each.values)} for name, each in columns.items()
        }
        self._slices: dict[object, Array] = {}
        self._ratios: dict[object, list[RatioWeights]] = {}

        self.measures = measures_for(rates)
        self._weight_scales = {name: _mean_amount(rows, name) for name in rows.data.amounts}
        self.table_size = len(self.measures) * self.cell_count * len(classes)
        self.weights = self.in_each_measure(rows.weights)
        self.totals = sum_by_place(self.of_row, self.weights, self.cell_count)
        self._row_counts = self.totals[: self.cell_count]
        if rows.data.weights is not None:
            counts = full_column(rows.x, 1.0) if rows.data.counts is None else rows.data.counts
            self._row_counts = sum_by_place(self.of_row, counts[:, None], self.cell_count)

    def in_each_measure(self, weights: Values) -> Values:
        """Weights of the shape (n,), times each measure's columns: (n, measures)."""
        amounts = self.rows.data.amounts

        def multiply(own: Array, *columns: Array) -> Array:
            by_name = dict(zip(amounts, columns, strict=True))
            layers = []
            for measure in self.measures:
                layer = own
                if measure.weight is not None:
                    layer = layer * (by_name[measure.weight] / self._weight_scales[measure.weight])
                if measure.amount is not None:
                    layer = layer * by_name[measure.amount]
                layers.append(layer)
            return own[:, None] if len(layers) == 1 else np.column_stack(layers)

        return map_lazily(multiply, weights, *amounts.values())

    def blocks(self) -> Iterator["Cells"]:
        """The same cells, each time with a block of the rows that fits in memory."""
        for place, rows in self.rows.blocks():
            block = copy.copy(self)
            block.rows = rows
            block.of_row = self.of_row[place]
            block.weights = self.weights[place]
            yield block

    def table(self, decisions: Values) -> Array:
        """The table of counts for a decision on each row."""
        return sum_by_place(self.places(decisions), self.weights, self.cell_count * len(self.classes))

    def constant_tables(self) -> Array:
        """For each class, the table of the classifier that gives it to every row, (classes, table size)."""
        return np.array([np.outer(self.totals, one_hot).ravel() for one_hot in np.eye(len(self.classes))])

    def has_one_decision(self, table: Array) -> bool:
        """Whether all rows of a table got the same decision."""
        by_decision = table.reshape(-1, len(self.classes)).sum(0)
        return bool(np.count_nonzero(by_decision) == 1)

    def places(self, decisions: Values) -> Values:
        """Where each row goes within one layer of the table."""
        return self.of_row * len(self.classes) + decisions

    def row_costs(self, costs: Array) -> Values:
        """Turn a cost for each entry of a table into each row's cost for each decision, (n, classes).

        The sum of the rows' costs for their decisions is `costs @ table(decisions)`.
        """
        by_measure = costs.reshape(len(self.measures), self.cell_count, len(self.classes))
        return map_lazily(
            lambda cells, weights: np.einsum("nm,mnk->nk", weights, by_measure[:, cells]), self.of_row, self.weights
        )

    def groups(self, rate: RateTerm, columns: Sequence[str]) -> dict[Group, float]:
        """The combinations of `columns` among the rows that `rate` counts, each with its number of rows."""
        cells = self.slice_of(rate)
        found = [self._column(name, cells, rate).take(cells) for name in columns]
        group_of_cell, examples = number_combinations([column.codes for column in found])
        if len(examples) > MAX_GROUPS:
            raise InputError(f"{rate} has {len(examples):,} groups, which is above the limit of {MAX_GROUPS:,}.")
        groups = [tuple(column.values[column.codes[cell]] for column in found) for cell in examples]
        return dict(zip(groups, np.bincount(group_of_cell, self._row_counts[cells]).tolist(), strict=True))

    def count_rows(self, rate: RateTerm) -> float:
        """The number of rows in the rate's slice, whatever their labels and weights."""
        return float(self._row_counts[self.slice_of(rate)].sum())

    def slice_of(self, rate: RateTerm) -> Array:
        """The cells that meet the rate's `on` and `where`."""
        key = rate.on, rate.where, rate.conditions
        if key not in self._slices:
            self._slices[key] = self._find_slice(rate)
        return self._slices[key]

    def _find_slice(self, rate: RateTerm) -> Array:
        cells = np.flatnonzero(self._sources.codes_in([rate.on]) == 0)
        comparisons = ((str(condition), (True,)) for condition in rate.conditions)
        for name, values in (*rate.where, *comparisons):
            codes = self._column(name, cells, rate).codes[cells]
            cells = cells[np.any([codes == self._code_of[name].get(value, ABSENT) for value in values], axis=0)]
        return cells

    def require_values(self, rate: RateTerm) -> None:
        """Refuse a value in `where` that no row has, which is most likely misspelt."""
        for name, values in rate.where:
            for value in values:
                if value not in self._code_of[name]:
                    raise unknown(f"value of {name!r}:", value, self._code_of[name])

    def ratios(self, rate: RateTerm) -> list[RatioWeights]:
        """All of the ratios of a rate that has no `per_class`."""
        key = rate.kind, rate.options, rate.label
        if key not in self._ratios:
            confusion = Confusion(len(self.classes), self.positive_class(rate))
            self._ratios[key] = evaluate_ratios(rate.kind, rate.definition, confusion)
        return self._ratios[key]

    def ratio(self, rate: RateTerm) -> RatioWeights:
        """The one ratio of a rate that has been written out."""
        return self.ratios(rate)[rate.part or 0]

    def measures_of(self, rate: RateTerm) -> tuple[int, int]:
        """The layers of the table that the numerator and the denominator read."""
        numerator = Measure(rate.weight, self.ratio(rate).amount)
        return self.measures.index(numerator), self.measures.index(Measure(rate.weight))

    def typical_size(self, rate: RateTerm) -> float:
        """About the most that a rate can be: 1 for a share, and the price of a mistake for a cost."""
        ratio = self.ratio(rate)
        mean_amount = 1.0 if ratio.amount is None else self._weight_scales[ratio.amount]
        return float(np.abs(ratio.numerator).max() / ratio.denominator.max() * mean_amount)

    def positive_class(self, rate: RateTerm) -> int:
        if rate.label is None:
            if len(self.classes) > 2 and rate.definition.has_positive_class:
                raise InputError(f"There are {len(self.classes)} classes, so {rate} needs label= or per_class=True.")
            return 1
        if rate.label not in self.classes:
            raise unknown("label", rate.label, self.classes)
        return self.classes.index(rate.label)

    def matrices(self, rates: Sequence[RateTerm]) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The maps from a table to the numerators and to the denominators of rates that have been written out."""
        numerators, denominators = zip(*map(self._nonzero_entries, rates), strict=True)
        return self._matrix(numerators), self._matrix(denominators)

    def _column(self, name: str, cells: Array, rate: RateTerm) -> CodedColumn:
        if (self._columns[name].codes[cells] == ABSENT).any():
            raise InputError(f"{rate} needs the group column {name!r}, which its data set lacks.")
        return self._columns[name]

    def _nonzero_entries(self, rate: RateTerm) -> list[tuple[Array, Array]]:
        """The places in the table and the coefficients, for the numerator and then for the denominator."""
        ratio = self.ratio(rate)
        cells = self.slice_of(rate)
        labels = self.labels[cells]
        if ratio.needs_labels and (labels == ABSENT).any():
            raise InputError(f"{rate} needs labels, but its data set has none.")
        baselines = 0 if rate.baseline is None else self._baseline_decisions(rate, cells)
        classes = len(self.classes)
        places = cells[:, None] * classes + np.arange(classes)
        entries = []
        for coefficients, measure in zip(ratio.at(baselines, labels), self.measures_of(rate), strict=True):
            is_used = coefficients != 0
            entries.append((places[is_used] + measure * self.cell_count * classes, coefficients[is_used]))
        return entries

    def _baseline_decisions(self, rate: RateTerm, cells: Array) -> Array:
        column = self._column(str(rate.baseline), cells, rate).take(cells)
        is_boolean = len(self.classes) == 2 and all(isinstance(value, bool) for value in column.values)
        holds_labels = all(value in self.classes for value in column.values)
        decisions = column.codes_in([False, True] if is_boolean and not holds_labels else self.classes)
        if (decisions == ABSENT).any():
            found = column.values[column.codes[decisions.argmin()]]
            raise InputError(f"The baseline of {rate} must hold decisions among {self.classes}, but has {found!r}.")
        return np.asarray(decisions)

    def _matrix(self, entries: Sequence[tuple[Array, Array]]) -> sparse.csr_array:
        places, coefficients = zip(*entries, strict=True)
        row_starts = np.cumsum([0, *map(len, places)])
        shape = len(entries), self.table_size
        return sparse.csr_array((np.concatenate(coefficients), np.concatenate(places), row_starts), shape)


def sum_by_place(places: Values, weights: Values, size: int) -> Array:
    """For each column of `weights` in turn, its sums over the rows at each of `size` places."""
    return np.asarray(sum_blocks(partial(_sum_block, size), places, weights))


def _sum_block(size: int, places: Array, weights: Array) -> Array:
    return np.concatenate([np.bincount(places, column, size) for column in weights.T])


def require_not_negative(name: str, amounts: Values) -> None:
    """Refuse a negative entry in a column that weighs or prices the rows."""
    row = first_true(amounts < 0)
    if row is not None:
        raise InputError(f"A column of costs or weights cannot be negative, but {name!r} has {amounts[row]}.")


def _mean_amount(rows: CodedRows, name: str) -> float:
    amounts = rows.data.amounts[name]
    require_not_negative(name, amounts)
    mean = float((amounts * rows.weights).sum() / rows.weights.sum())
    return mean if mean > 0 else 1.0
