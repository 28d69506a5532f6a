"""One rule, written out for the groups of a `CountTable`, with its counts in each period."""

from functools import cached_property

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.audit.count_table import DECISION, LABEL, PERIOD, CountTable
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.language.expressions import Constraint, Sum, rates_of
from karush.toolkit.data import Dataset, number_combinations, python_value

MAX_ENTRIES = 20_000_000
"""The most numbers in an array by period, which is 160 MB."""


class CountedRule:
    """A rule with its counts. An entry is a pair of a cell and a decision, as in `Cells`.

    A rule that uses labels counts only the rows that have one. Its groups are still those of all rows, so that a group
    with no label yet is inconclusive, and not left out.

    Attributes:
        rows: The number of rows, (periods, entries). Without periods there is one.
        tables: The tables of counts, (periods, measures * entries).
        products: The sums of the products of two measures, (periods, measures, measures, entries).
        heaviest: The most that one row has of each measure, (periods, measures).
        largest: The largest entry of each numeric column, (periods,).
    """

    def __init__(self, name: str, constraint: Constraint, table: CountTable, classes: Array) -> None:
        self.name = name
        rates = rates_of(*(side for _, each in constraint.parts for side in (each.left, each.right)))
        slices = [column for rate in rates for column in (*rate.by, *dict(rate.where), *map(str, rate.conditions))]
        columns = [*slices, *(rate.baseline for rate in rates if rate.baseline is not None)]
        table = table.group_by([*(role for role in (DECISION, LABEL, PERIOD) if role in table.columns), *columns])
        self.compiled = CompiledProblem(Sum(), {name: constraint}, _as_rows(table, columns, classes), classes)
        self.compiled.require_values()
        cells = self.compiled.cells
        self.uses_labels = any(cells.ratio(rate).needs_labels for rate in self.compiled.rates)
        if self.uses_labels and LABEL not in table.columns:
            raise InputError(f"{name} needs labels. Pass y, or on the command line, --target.")

        periods = len(table.columns[PERIOD].values) if PERIOD in table.columns else 1
        measures = len(cells.measures)
        entries = cells.table_size // measures
        check_size(periods * entries * measures**2, name)
        is_counted = table.is_labelled if self.uses_labels else np.ones(len(table.rows), bool)
        entry_of_line = cells.places(table.columns[DECISION].codes_in(cells.classes))[is_counted]
        table = table.take(is_counted).in_measures(cells.measures)
        period_of_line = table.columns[PERIOD].codes if PERIOD in table.columns else np.zeros(len(table.rows), int)

        by_entry = table.pool(period_of_line * entries + entry_of_line, periods * entries)
        self.rows = by_entry.rows.reshape(periods, entries)
        self.tables = by_entry.sums.reshape(periods, entries, measures).swapaxes(1, 2).reshape(periods, -1)
        self.products = np.moveaxis(by_entry.products.reshape(periods, entries, measures, measures), 1, -1)
        by_period = table.pool(period_of_line, periods)
        self.heaviest = by_period.heaviest
        self.largest = by_period.largest

        group_of_line, examples = number_combinations(
            [np.zeros_like(period_of_line), *(table.columns[each].codes for each in slices)]
        )
        by_group = np.bincount(period_of_line * len(examples) + group_of_line, table.rows, periods * len(examples))
        self._group_rows = by_group.reshape(periods, len(examples))

    def evidence(self, periods: slice = slice(None)) -> Evidence:
        """What some periods show when their rows are pooled."""
        heaviest = self.heaviest[periods].max(0)
        return Evidence(
            self.compiled,
            table=self.tables[periods].sum(0),
            products=self.products[periods].sum(0),
            # With no row at all, any weight gives the widest bounds.
            heaviest=np.where(heaviest > 0, heaviest, 1.0),
            units=float(self.rows[periods].sum()),
        )

    @cached_property
    def denominator_rows(self) -> Array:
        """The number of rows in each rate's denominator, whatever their weights, (periods, rates)."""
        in_each_measure = np.tile(self.rows, len(self.compiled.cells.measures))
        return np.asarray((self.compiled.denominators.sign() @ in_each_measure.T).T)

    @cached_property
    def needs_labels_across_decisions(self) -> Array:
        """Whether each rate compares labelled rows of several decisions, as recall does and precision does not."""
        cells = self.compiled.cells
        classes = len(cells.classes)
        in_denominator = abs(self.compiled.denominators)
        decisions = sum(in_denominator[:, decision::classes].sum(1) > 0 for decision in range(classes))
        needs_labels = np.array([cells.ratio(rate).needs_labels for rate in self.compiled.rates])
        return np.asarray(needs_labels & (decisions > 1))

    @property
    def subset_rows(self) -> Array:
        """The size of each set of rows that the rule's figures tell of: its groups and its denominators."""
        return np.hstack([self._group_rows, self.denominator_rows])


def check_size(entries: int, rule: str) -> None:
    if entries > MAX_ENTRIES:
        raise InputError(f"{rule} has too many groups for so many periods. Use longer periods, or fewer groups.")


def _as_rows(table: CountTable, columns: list[str], classes: Array) -> CodedRows:
    """The lines as rows from which a rule can be compiled. Their sums are not taken from these."""
    lines = len(table.rows)
    labels = np.zeros(lines, int)
    if LABEL in table.columns:
        positions = table.columns[LABEL].codes_in([python_value(label) for label in classes])
        labels = np.where(table.is_labelled, positions, 0)
    groups = {name: table.columns[name] for name in columns}
    return CodedRows(Dataset(np.zeros((lines, 0)), labels, groups, counts=table.rows, amounts=table.largest))
