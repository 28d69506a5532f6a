"""An evenly spread sample of a table's rows, from which an encoder learns kinds, formats and bins.

Row i is in it if the fractional part of i times the golden ratio is below a share, which is halved whenever the sample
grows too large. That depends on positions alone, so a frame and any kind of file, read in parts of any size, give the
same sample and the same model.

Such a sample seldom has two rows of one individual. A smaller, random one, the probe, is searched for those.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data.hashing import scramble
from karush.toolkit.data.privacy import MIN_ROWS_TO_STORE
from karush.toolkit.tables.encoding.evidence import ValueSupport
from karush.toolkit.tables.encoding.panel import Panel
from karush.toolkit.tables.table import Table, concatenate_tables

MAX_SAMPLE_ROWS = 2**16
MAX_SAMPLE_CELLS = 2**22

_MIN_SHARE_TO_STORE = 0.1
"""In a table of under 50 rows this share is enough, or such a table would have no category at all."""

_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples, modulo 1, are evenly spread and follow no period that the rows may have."""
_PROBE_ROWS_PER_ROOT = 24
"""Times the root of the rows. If each individual has five, the probe has some 1,000 pairs of them at any size."""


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
    panel: Panel | None = None
    """How to tell the individuals apart, if they have several rows each."""
    individuals: Array | None = None
    """In a panel, that of each row of the sample."""

    @classmethod
    def of(cls, read_parts: Callable[[], Iterable[Table]], *, find_individuals: bool = True) -> Self:
        """Go once through the parts that `read_parts` gives, of which there must be at least one."""
        even = _Reservoir()
        probe = _Reservoir()
        rows = 0
        for part in map(_rows_with_weight, read_parts()):
            positions = np.arange(rows, rows + part.rows)
            rows += part.rows
            limit = min(MAX_SAMPLE_ROWS, 1 + MAX_SAMPLE_CELLS // max(len(part.columns), 1))
            even.add(part, positions * _GOLDEN_RATIO % 1, limit)
            probe.add(part, _random_draws(positions), limit, _PROBE_ROWS_PER_ROOT / math.sqrt(max(rows, 1)))
        sample = concatenate_tables(even.parts)
        panel = Panel.find(concatenate_tables(probe.parts), sample, rows) if find_individuals else None
        return cls(sample, rows, read_parts, panel, panel.identify(sample) if panel else None)

    @property
    def is_whole(self) -> bool:
        return self.sample.rows == self.rows

    @cached_property
    def evidence(self) -> ValueSupport:
        """The independent observations in the sample."""
        return attrs.evolve(ValueSupport.of(self.sample), individuals=self.individuals)

    @property
    def min_rows(self) -> int:
        """How many independent rows must hold a value for it to be stored."""
        return min(MIN_ROWS_TO_STORE, math.ceil(_MIN_SHARE_TO_STORE * round(self.evidence.counts.sum())))

    def parts(self) -> Iterator[Table]:
        return iter([self.sample]) if self.is_whole else map(_rows_with_weight, self.read_parts())

    def without(self, names: Iterable[str]) -> Self:
        return attrs.evolve(self, sample=self.sample.without(names))

    def with_declared(self, kinds: Mapping[str, str] | None) -> Self:
        """Keys that the user declares categorical are products or places, whose rows are independent."""
        if self.panel is None:
            return self
        categories = {self.sample.name(name) for name, kind in (kinds or {}).items() if kind == "categorical"}
        if self.panel.is_declared(categories):
            return attrs.evolve(self, panel=None, individuals=None)
        return self

    def identify(self, part: Table) -> Array | None:
        """In a panel, the individual of each row of a part."""
        return self.panel.identify(part) if self.panel else None


@attrs.define
class _Reservoir:
    """The rows whose draws are below a share, which only falls."""

    parts: list[Table] = attrs.Factory(list)
    draws: Array = attrs.Factory(lambda: np.zeros(0))
    share: float = 1.0

    def add(self, part: Table, draws: Array, max_rows: int, max_share: float = 1.0) -> None:
        while self.share > max_share * math.sqrt(2) or self._count_below_share(draws) > max_rows:
            self.share /= 2
        is_kept = self.draws < self.share
        if not is_kept.all():
            self.parts = [concatenate_tables(self.parts).take(is_kept)]
        (rows,) = np.nonzero(draws < self.share)
        self.parts.append(part if self.share == 1 else part.take(rows))
        self.draws = np.append(self.draws[is_kept], draws[rows])

    def _count_below_share(self, draws: Array) -> int:
        return int(np.count_nonzero(self.draws < self.share) + np.count_nonzero(draws < self.share))


def _random_draws(positions: Array) -> Array:
    """A number from 0 to below 1 that depends on the position alone."""
    return np.asarray((scramble(positions.astype(np.uint64)) >> 11) / 2**53)


def _rows_with_weight(table: Table) -> Table:
    has_weight = table.row_masses() > 0
    return table if has_weight.all() else table.take(has_weight)
