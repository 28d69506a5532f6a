"""What the search for a panel's keys needs to know of each column: which of its rows tie."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import attrs
import numpy as np
from scipy.stats import rankdata

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.tables import coded
from karush.toolkit.tables.cells import is_missing_number
from karush.toolkit.tables.parsing.dates import DateFormat
from karush.toolkit.tables.parsing.kinds import kind_of
from karush.toolkit.tables.parsing.numbers import NumberFormat
from karush.toolkit.tables.table import Table

MIN_INDIVIDUALS = 20
"""A column of fewer values is an ordinary category."""
_COMMON_SHARE = 0.1
"""A value that fills more of its column, such as a salary of 0, identifies nobody."""
_MAX_PAIRS = 256
"""This bounds the time that each key takes."""
_MAX_ROUGHNESS = 0.35
"""How far the ranks of a smooth function move between neighbouring values, as a share of their move at random."""


@attrs.frozen(eq=False, slots=False)
class ProbeColumn:
    """A column of the probe, as each row's position among the distinct `cells`."""

    table: Table
    name: str
    cells: Array
    codes: Array

    @cached_property
    def sizes(self) -> Array:
        return np.bincount(self.codes)

    @property
    def is_common(self) -> Array:
        return np.asarray(self.sizes[self.codes] > _COMMON_SHARE * len(self.codes))

    @cached_property
    def identifying_rows(self) -> Array:
        return np.flatnonzero(self._is_identifying[self.codes])

    @cached_property
    def _is_identifying(self) -> Array:
        """Which of the `cells` could be an individual's."""
        is_excluded = self.sizes > _COMMON_SHARE * len(self.codes)
        # A gap matters only if it outnumbers the values.
        commonest = int(np.where(is_excluded, 0, self.sizes).argmax())
        is_excluded[commonest] |= is_missing_number(self.cells[commonest])
        return np.asarray(~is_excluded)

    @cached_property
    def pairs(self) -> Array:
        """The first and the last row of some of the values that repeat, (2, pairs)."""
        codes = np.flatnonzero(self._is_identifying & (self.sizes > 1))
        codes = codes[:: 1 + len(codes) // _MAX_PAIRS]
        positions = np.arange(len(self.codes))
        first_rows = np.full(len(self.cells), len(self.codes))
        last_rows = np.zeros(len(self.cells), int)
        np.minimum.at(first_rows, self.codes, positions)
        np.maximum.at(last_rows, self.codes, positions)
        return np.array([first_rows[codes], last_rows[codes]])

    @cached_property
    def kind(self) -> str:
        return kind_of(self.table, self.name)

    @cached_property
    def numbers(self) -> Array | None:
        return None if self.kind == "categorical" else self.read(self.table)

    def read(self, table: Table) -> Array | None:
        """The column's numbers or days. An unreadable cell is left for the encoder to report."""
        # What a few rows show of a decimal mark or a date order must not bind the later parts.
        table = attrs.evolve(table, source=attrs.evolve(table.source, conventions={}))
        with suppress(InputError):
            return (DateFormat if self.kind == "date" else NumberFormat).fit(table, self.name)[0]
        return None

    def agreement_within(self, key: "ProbeColumn") -> float:
        """How often two rows with one value of `key` agree in this column."""
        first, second = self.codes[key.pairs]
        return float(np.mean(first == second))

    def is_derived_from(self, key: "ProbeColumn") -> bool:
        """Whether two numbers agree only because one follows from the other, as its logarithm, its band or its sine."""
        if key.numbers is None or self.numbers is None:
            return False
        first, second = key.pairs
        rows = first[self.codes[first] == self.codes[second]]
        numbers = np.array([key.numbers[rows], self.numbers[rows]])
        keys, values = numbers[:, ~np.isnan(numbers).any(0)]
        return np.array_equal(keys, values) or _is_smooth_function(keys, values) or _is_smooth_function(values, keys)


def varying_columns(table: Table) -> Iterator[ProbeColumn]:
    for name, column in table.columns.items():
        # A pipeline may take cells that cannot be compared, such as lists.
        with suppress(TypeError):
            cells, codes = coded.distinct(column)
            if len(cells) > 1:
                yield ProbeColumn(table, name, cells, codes.astype(np.int64))


def count_pairs(sizes: Array) -> int:
    """The pairs of rows within groups of these sizes."""
    return int(sizes @ (sizes - 1)) // 2


def count_ties(codes: Array) -> int:
    """The pairs of rows that have the same code."""
    return count_pairs(np.unique(codes, return_counts=True)[1])


def _is_smooth_function(arguments: Array, results: Array) -> bool:
    _, in_order = np.unique(arguments, return_index=True)
    if len(in_order) < MIN_INDIVIDUALS:
        return False
    results = results[in_order]
    # Against its sine, an angle's cosine has two branches, which differ only in their sign.
    for ranks in map(rankdata, (results, np.abs(results))):
        random_step = np.abs(ranks[:, None] - ranks).mean()
        if np.abs(np.diff(ranks)).mean() < _MAX_ROUGHNESS * random_step:
            return True
    return False
