"""Chooses between the two ways to read a column: a decimal point or comma, and the day or the month first.

In order of authority:

1. what the user declared;
2. what earlier parts of the same column were read with;
3. the column's own cells, where some fit only one way;
4. the convention that the fit saved, or the usual one.

A cell that is left with two meanings, or that does not fit the choice, is an error.
"""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.tables.table import Table

_MIN_SHARE_TO_OVERRULE = 0.02
"""Fewer cells than this share of the ambiguous ones may be slips, so they do not overrule the expected convention."""


@attrs.frozen(eq=False)
class Readings:
    """The distinct cells of one column, read in both ways."""

    table: Table
    name: str
    positions: Array
    """Each row's position among the distinct cells."""
    values: dict[str, Array]
    """For each of the two conventions, the value of each distinct cell, or NaN if it does not fit."""

    def ambiguous(self) -> Array:
        """Which distinct cells have two values."""
        first, second = self.values.values()
        return np.asarray(~np.isnan(first) & ~np.isnan(second) & (first != second))

    def unreadable(self) -> Array:
        """Which distinct cells have no value."""
        first, second = self.values.values()
        return np.asarray(np.isnan(first) & np.isnan(second))

    def refuse(self, cells: Array, problem: str) -> None:
        """Raise for the first row that holds one of `cells`, which is a mask over the distinct ones."""
        if cells.any():
            raise self.table.error(self.name, cells[self.positions], problem)

    def choose(self, declared: str | None, expected: str | None, advice: str) -> str | None:
        """The column's convention, or None if no cell depends on one."""
        conventions = self.table.source.conventions
        earlier = conventions[self.name] if conventions.get(self.name) in self.values else None
        convention = declared or earlier or self._own_convention(expected, advice)
        if convention is not None:
            misfits = np.isnan(self.values[convention]) & ~self.unreadable()
            self.refuse(misfits, f"is spelt unlike the other cells. Correct it. {advice}")
            conventions[self.name] = convention
        return convention

    def under(self, convention: str | None) -> Array:
        """The value of each distinct cell."""
        return self.values[convention] if convention else next(iter(self.values.values()))

    def _own_convention(self, expected: str | None, advice: str) -> str | None:
        rows = np.bincount(self.positions, minlength=len(self.unreadable()))
        first, second = self.values
        fits_first = ~np.isnan(self.values[first])
        fits_second = ~np.isnan(self.values[second])
        evidence = {first: rows[fits_first & ~fits_second].sum(), second: rows[fits_second & ~fits_first].sum()}
        shown = first if evidence[first] >= evidence[second] else second
        ambiguous = self.ambiguous()
        if not ambiguous.any():
            return shown if evidence[shown] else None
        if expected is None and not evidence[shown]:
            self.refuse(ambiguous, f"can be read in two ways. {advice}")
        if expected is not None and evidence[shown] < _MIN_SHARE_TO_OVERRULE * rows[ambiguous].sum():
            return expected
        return shown
