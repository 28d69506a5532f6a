"""An evenly spread sample of a table's rows, from which an encoder learns kinds, formats and bins.

Row i is in it if the fractional part of i times the golden ratio is below a share, which is halved whenever the sample
grows too large. That depends on positions alone, so a frame and any kind of file, read in parts of any size, give the
same sample and the same model.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Self

import attrs
import numpy as np

from karush.toolkit.data.privacy import MIN_ROWS_TO_STORE
from karush.toolkit.tables.encoding.evidence import ValueSupport
from karush.toolkit.tables.table import Table, concatenate_tables

MAX_SAMPLE_ROWS = 2**16
MAX_SAMPLE_CELLS = 2**22

_MIN_SHARE_TO_STORE = 0.1
"""In a table of under 50 rows this share is enough, or such a table would have no category at all."""

_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples, modulo 1, are evenly spread and follow no period that the rows may have."""


@attrs.frozen(eq=False)
class Survey:
    """A sample of a table that comes in parts, and a way to go through all of them again.

    Rows of weight 0 are no part of it.

    Example:
        >>> table = Table.of({"age": np.arange(200_000)})
        >>> survey = Survey.of(table.parts)
        >>> survey.rows, round(survey.sample.rows, -3)
        (200000, 50000)
    """

    sample: Table
    rows: int
    """How many rows the whole table has."""
    read_parts: Callable[[], Iterable[Table]]

    @classmethod
    def of(cls, read_parts: Callable[[], Iterable[Table]]) -> Self:
        """Go once through the parts that `read_parts` gives, of which there must be at least one."""
        kept: list[Table] = []
        draws = np.zeros(0)
        share = 1.0
        rows = 0
        for part in map(_rows_with_weight, read_parts()):
            part_draws = np.arange(rows, rows + part.rows) * _GOLDEN_RATIO % 1
            rows += part.rows
            limit = min(MAX_SAMPLE_ROWS, 1 + MAX_SAMPLE_CELLS // max(len(part.columns), 1))
            while np.count_nonzero(draws < share) + np.count_nonzero(part_draws < share) > limit:
                share /= 2
            if (draws >= share).any():
                kept = [concatenate_tables(kept).take(draws < share)]
                draws = draws[draws < share]
            kept.append(part if share == 1 else part.take(part_draws < share))
            draws = np.append(draws, part_draws[part_draws < share])
        return cls(concatenate_tables(kept), rows, read_parts)

    @property
    def is_whole(self) -> bool:
        return self.sample.rows == self.rows

    @cached_property
    def evidence(self) -> ValueSupport:
        """The independent observations in the sample."""
        return ValueSupport.of(self.sample)

    @property
    def min_rows(self) -> int:
        """How many independent rows must hold a value for it to be stored."""
        return min(MIN_ROWS_TO_STORE, math.ceil(_MIN_SHARE_TO_STORE * self.evidence.total()))

    def parts(self) -> Iterator[Table]:
        return iter([self.sample]) if self.is_whole else map(_rows_with_weight, self.read_parts())

    def without(self, names: Iterable[str]) -> Self:
        return attrs.evolve(self, sample=self.sample.without(names))


def _rows_with_weight(table: Table) -> Table:
    has_weight = table.row_masses() > 0
    return table if has_weight.all() else table.take(has_weight)
