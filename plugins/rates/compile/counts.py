"""Counts rows by cell and decision, and reads every rate off that table.

A cell holds the rows that share a data set, a label and all group values. Each numerator and denominator is
linear in the table, so the cost of a constraint does not grow with the number of rows.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError, unknown
from karush.plugins.rates.compile.columns import ABSENT, Column, combinations
from karush.plugins.rates.compile.rows import Rows
from karush.plugins.rates.language.expressions import Rate, Value
from karush.toolkit.data.host import plain
from karush.toolkit.data.lazy import Values, total

MAX_GROUPS = 5000

Group: TypeAlias = tuple[Value, ...]


@attrs.frozen(eq=False)
class _Outcomes:
    """Arrays that broadcast to (cells, decisions)."""

    actual: Array
    decided: Array
    right: Array
    changed: Array
    was_right: Array
    beta: float


_DEFINITIONS: dict[str, Callable[[_Outcomes], tuple[Array, Array | bool]]] = {
    "error": lambda o: (~o.right, True),
    "accuracy": lambda o: (o.right, True),
    "recall": lambda o: (o.actual & o.decided, o.actual),
    "fnr": lambda o: (o.actual & ~o.decided, o.actual),
    "fpr": lambda o: (~o.actual & o.decided, ~o.actual),
    "tnr": lambda o: (~o.actual & ~o.decided, ~o.actual),
    "positive_rate": lambda o: (o.decided, True),
    "precision": lambda o: (o.actual & o.decided, o.decided),
    "f_score": lambda o: (1.0 * (o.actual & o.decided), (o.beta**2 * o.actual + o.decided) / (1 + o.beta**2)),
    "churn": lambda o: (o.changed, True),
    "wins": lambda o: (o.right & ~o.was_right, True),
    "losses": lambda o: (~o.right & o.was_right, True),
}
_ABOUT_ONE_CLASS = {"recall", "fnr", "fpr", "tnr", "positive_rate", "precision", "f_score"}
_NEED_NO_LABELS = {"positive_rate", "churn"}
VARYING = {"precision", "f_score"}
"""The rates whose denominators depend on the decisions."""


class Tally:
    """A table is flat, with the entry for a cell and a decision at `cell * len(classes) + decision`."""

    def __init__(self, rows: Rows, classes: Array) -> None:
        self.rows, self.classes = rows, [plain(label) for label in classes]
        codes = [rows.sources.codes, rows.labels, *(rows.columns[name].codes for name in sorted(rows.columns))]
        self.cells, examples = combinations(codes)
        self.size = len(examples) * len(classes)
        self.totals = _weighed(self.cells, rows.weights, len(examples))
        self.labels, self._sources = rows.labels[examples], rows.sources.take(examples)
        self._columns = {name: column.take(examples) for name, column in rows.columns.items()}
        self._codes = {
            name: {value: code for code, value in enumerate(column.values)} for name, column in rows.columns.items()
        }

    def blocks(self) -> Iterator["Tally"]:
        """Tallies of the same cells, each for a piece of the rows that fits in memory."""
        for part, rows in self.rows.blocks():
            block = copy.copy(self)
            block.rows, block.cells = rows, self.cells[part]
            yield block

    def table(self, decisions: Values) -> Array:
        return _weighed(self.cells * len(self.classes) + decisions, self.rows.weights, self.size)

    def groups(self, rate: Rate, columns: Sequence[str]) -> list[Group]:
        """The combinations of `columns` among the rows that `rate` counts."""
        cells = self._slice(rate)
        found = [self._column(name, cells, rate).take(cells) for name in columns]
        examples = combinations([column.codes for column in found])[1]
        if len(examples) > MAX_GROUPS:
            raise InputError(f"{rate} has {len(examples):,} groups, which is above the limit of {MAX_GROUPS:,}.")
        return [tuple(column.values[column.codes[cell]] for column in found) for cell in examples]

    def matrices(self, rates: Sequence[Rate]) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The maps from a table to the numerators and to the denominators of rates that have no `by`."""
        numerators, denominators = zip(*map(self._entries, rates), strict=True)
        return self._matrix(numerators), self._matrix(denominators)

    def check_values(self, rate: Rate) -> None:
        for name, values in rate.where:
            for value in values:
                if value not in self._codes[name]:
                    raise unknown(f"value of {name!r}:", value, self._codes[name])

    def _slice(self, rate: Rate) -> Array:
        cells = np.flatnonzero(self._sources.recoded([rate.on]) == 0)
        for name, values in rate.where:
            codes = self._column(name, cells, rate).codes[cells]
            cells = cells[np.any([codes == self._codes[name].get(value, ABSENT) for value in values], axis=0)]
        return cells

    def _column(self, name: str, cells: Array, rate: Rate) -> Column:
        if (self._columns[name].codes[cells] == ABSENT).any():
            raise InputError(f"{rate} needs the group column {name!r}, which its data set lacks.")
        return self._columns[name]

    def _entries(self, rate: Rate) -> list[tuple[Array, Array]]:
        cells, decisions = self._slice(rate), np.arange(len(self.classes))
        labels, positive = self.labels[cells, None], self._positive(rate)
        if rate.kind not in _NEED_NO_LABELS and (labels == ABSENT).any():
            raise InputError(f"{rate} needs labels, but its data set has none.")
        old = self._baseline(rate, cells)[:, None] if rate.baseline else labels
        outcomes = _Outcomes(
            labels == positive, decisions == positive, labels == decisions, old != decisions, old == labels, rate.beta
        )
        places = cells[:, None] * len(decisions) + decisions
        counts = [np.zeros(places.shape) + count for count in _DEFINITIONS[rate.kind](outcomes)]
        return [(places[count > 0], count[count > 0]) for count in counts]

    def _positive(self, rate: Rate) -> int:
        if rate.label is None:
            if len(self.classes) > 2 and rate.kind in _ABOUT_ONE_CLASS:
                raise InputError(f"There are {len(self.classes)} classes, so {rate} needs label= or per_class=True.")
            return 1
        if rate.label not in self.classes:
            raise unknown("label", rate.label, self.classes)
        return self.classes.index(rate.label)

    def _baseline(self, rate: Rate, cells: Array) -> Array:
        column = self._column(str(rate.baseline), cells, rate).take(cells)
        is_boolean = len(self.classes) == 2 and all(isinstance(value, bool) for value in column.values)
        own_labels = all(value in self.classes for value in column.values)
        decisions = column.recoded([False, True] if is_boolean and not own_labels else self.classes)
        if (decisions == ABSENT).any():
            found = column.values[column.codes[decisions.argmin()]]
            raise InputError(f"The baseline of {rate} must hold decisions among {self.classes}, but has {found!r}.")
        return np.asarray(decisions)

    def _matrix(self, entries: Sequence[tuple[Array, Array]]) -> sparse.csr_array:
        places, counts = zip(*entries, strict=True)
        starts = np.cumsum([0, *map(len, places)])
        return sparse.csr_array((np.concatenate(counts), np.concatenate(places), starts), (len(entries), self.size))


def _weighed(places: Values, weights: Values, size: int) -> Array:
    return np.asarray(total(partial(np.bincount, minlength=size), places, weights))
