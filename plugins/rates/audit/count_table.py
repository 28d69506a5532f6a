"""Reduces any number of rows to one line for each combination of decision, label, period and groups.

Each row is one independent draw. A fit merges equal rows as copies, but a table of a decision and a group has only a
few different rows, and a million of them are still a million people.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.compile.cells import MAX_GROUPS, Measure, measures_for
from karush.plugins.rates.language.expressions import RateTerm
from karush.toolkit.data import CodedColumn, Dataset, Scalar, number_combinations, sort_values

DECISION = "<decision>"
LABEL = "<label>"
PERIOD = "<period>"
"""The names of these columns in a table, which cannot clash with a group column's."""

MAX_LINES = 1_000_000
"""It bounds the memory, whatever the number of rows."""

_ADVICE_ON_MANY_VALUES = {
    DECISION: "The decisions have {count}. If they are scores, apply the threshold first.",
    LABEL: "The labels have {count}.",
    PERIOD: "The periods have {count}. If they are times, round them to the day, the week or the month.",
}


@attrs.frozen(eq=False)
class CountTable:
    """Sums over the rows of each line. A measure is a row's weight, times its entries in up to two numeric columns.

    Attributes:
        columns: Each line's decision, label, period and groups. A label that has not arrived is None.
        measures: What the last axes below stand for. The first is the weight alone.
        rows: How many rows each line stands for, (lines,).
        sums: The sums of the rows' measures, (lines, measures).
        products: The sums of the products of two measures, (lines, measures, measures).
        heaviest: The most that one row has of each measure, (lines, measures).
        largest: The largest entry of each numeric column, (lines,).
        is_weighted: Whether the rows came with weights.
    """

    columns: Mapping[str, CodedColumn]
    measures: Sequence[Measure]
    rows: Array
    sums: Array
    products: Array
    heaviest: Array
    largest: Mapping[str, Array]
    is_weighted: bool

    @classmethod
    def from_blocks(cls, blocks: Iterable[Dataset], rates: Sequence[RateTerm]) -> Self:
        """Count checked rows, whose `groups` hold all of the table's columns, in the measures that `rates` need."""
        measures = measures_for(rates)
        total = None
        for block in blocks:
            counted = block.drop_weightless()
            if not len(counted):
                continue
            table = cls._from_rows(counted, measures).group_by(block.groups)
            total = table if total is None else total._append(table).group_by(block.groups)
            total._check_size()
        if total is None:
            raise InputError("There is no row to audit, or none with a weight and a count above 0.")
        return total

    def group_by(self, names: Iterable[str]) -> Self:
        """One line for each combination of these columns, and no other column."""
        columns = {name: self.columns[name] for name in names}
        line_of, examples = number_combinations([column.codes for column in columns.values()])
        merged = self.pool(line_of, len(examples))
        return attrs.evolve(merged, columns={name: column.take(examples) for name, column in columns.items()})

    def pool(self, places: Array, size: int) -> Self:
        """A table of `size` lines and no columns, to each of which go the lines that have it as their place."""

        def reduce(operation: np.ufunc, values: Array) -> Array:
            flat = values.reshape(len(values), math.prod(values.shape[1:]))
            pooled = np.zeros((flat.shape[1], size))
            # `at` is fast only along a single axis.
            for target, column in zip(pooled, flat.T, strict=True):
                operation.at(target, places, column)
            return pooled.T.reshape(size, *values.shape[1:])

        return attrs.evolve(
            self,
            columns={},
            rows=reduce(np.add, self.rows),
            sums=reduce(np.add, self.sums),
            products=reduce(np.add, self.products),
            heaviest=reduce(np.maximum, self.heaviest),
            largest={name: reduce(np.maximum, values) for name, values in self.largest.items()},
        )

    def take(self, lines: Array) -> Self:
        """The lines at some positions, or under a mask."""
        return attrs.evolve(
            self,
            columns={name: column.take(lines) for name, column in self.columns.items()},
            rows=self.rows[lines],
            sums=self.sums[lines],
            products=self.products[lines],
            heaviest=self.heaviest[lines],
            largest={name: values[lines] for name, values in self.largest.items()},
        )

    def in_measures(self, measures: Sequence[Measure]) -> Self:
        """With only some of the measures, in their order."""
        kept = [self.measures.index(measure) for measure in measures]
        return attrs.evolve(
            self,
            measures=measures,
            sums=self.sums[:, kept],
            products=self.products[:, kept][:, :, kept],
            heaviest=self.heaviest[:, kept],
        )

    def with_column(self, name: str, column: CodedColumn) -> Self:
        return attrs.evolve(self, columns={**self.columns, name: column})

    def with_values(self, name: str, values: Sequence[Scalar]) -> Self:
        """With a new value for each of a column's `values`. Several may get the same."""
        distinct = sort_values(values)
        codes = CodedColumn(self.columns[name].codes, tuple(values)).codes_in(distinct)
        return self.with_column(name, CodedColumn(codes, distinct))

    def values_present(self, name: str) -> list[Scalar]:
        """The values of a column that some row has."""
        column = self.columns[name]
        return [column.values[code] for code in np.unique(column.codes)]

    @property
    def is_labelled(self) -> Array:
        """Which lines have a label."""
        if LABEL not in self.columns:
            return np.zeros(len(self.rows), bool)
        return np.asarray(self.columns[LABEL].codes_in([None]) != 0)

    @classmethod
    def _from_rows(cls, data: Dataset, measures: Sequence[Measure]) -> Self:
        counts = np.ones(len(data)) if data.counts is None else data.counts
        of_one_row = np.ones((len(data), len(measures)))
        if data.weights is not None:
            of_one_row *= data.weights[:, None]
        for position, measure in enumerate(measures):
            for name in filter(None, measure):
                of_one_row[:, position] *= data.amounts[name]
        sums = counts[:, None] * of_one_row
        products = sums[:, :, None] * of_one_row[:, None, :]
        return cls(data.groups, measures, counts, sums, products, of_one_row, data.amounts, data.weights is not None)

    def _append(self, other: Self) -> Self:
        return attrs.evolve(
            self,
            columns={name: CodedColumn.concatenate([each, other.columns[name]]) for name, each in self.columns.items()},
            rows=np.concatenate([self.rows, other.rows]),
            sums=np.concatenate([self.sums, other.sums]),
            products=np.concatenate([self.products, other.products]),
            heaviest=np.concatenate([self.heaviest, other.heaviest]),
            largest={name: np.concatenate([each, other.largest[name]]) for name, each in self.largest.items()},
        )

    def _check_size(self) -> None:
        for name, column in self.columns.items():
            if len(column.values) > MAX_GROUPS:
                count = f"more than {MAX_GROUPS:,} different values, which is the limit"
                if name in _ADVICE_ON_MANY_VALUES:
                    raise InputError(_ADVICE_ON_MANY_VALUES[name].format(count=count))
                raise InputError(f"The column {name!r} has {count}.")
        if len(self.rows) > MAX_LINES:
            raise InputError(
                f"The groups and periods have more than {MAX_LINES:,} combinations. Audit fewer columns at a time."
            )
        if not np.isfinite(self.products).all():
            raise InputError("The weights or costs are too large to be squared. State them in a larger unit.")
