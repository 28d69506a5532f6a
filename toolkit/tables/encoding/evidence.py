"""Counts the independent rows of a table: a row and its copies are one, and so are the rows of an individual.

The encoder stores only values that several rows hold. Pasting a table five times must not lift each person's name over
that bar. Rows are equal if their cells, label and declared count are, whatever their weights. `Copies` decides whether
equal rows are copies, or the independent draws of a coarse table, such as one of a few categories.
"""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.data.copies import MIN_COMMON_ROWS, Copies
from karush.toolkit.data.hashing import row_hashes
from karush.toolkit.data.privacy import is_repeat
from karush.toolkit.tables import coded
from karush.toolkit.tables.table import Table


@attrs.frozen(eq=False)
class ValueSupport:
    """How many independent observations the rows of a table are."""

    counts: Array
    """For each row, its declared count or 1, shared equally with its copies: (rows,)."""
    is_coarse: bool = False
    """Whether some rows are equal, and chance explains it."""
    individuals: Array | None = None
    """In a panel, whose each row is: (rows,)."""

    @classmethod
    def of(cls, table: Table) -> Self:
        counts = table.row_counts()
        codes = []
        for name in table.columns:
            values, positions = table.distinct(name)
            if len(values) == table.rows:
                return cls(counts)
            codes.append(positions)
        labels = None if table.labels is None else coded.distinct(table.labels)[1]
        copies = Copies(codes, labels, tags=[counts])
        if not len(copies.repeated.hashes):
            return cls(counts)
        sizes = np.asarray(copies.total_over_copies(np.ones(table.rows)))
        # More equal rows than this are a common case of the population, or the replicates of a balanced design.
        most_copies = MIN_COMMON_ROWS if copies.is_coarse else copies.max_rare_size
        return cls(np.where(sizes <= most_copies, counts / sizes, counts), copies.is_coarse)

    def total(self, where: Array | slice = slice(None)) -> int:
        """The independent observations among these rows."""
        if self.individuals is not None:
            return len(np.unique(self.individuals[where]))
        return round(float(self.counts[where].sum()))

    def counts_for(self, values: Array) -> Array:
        """What each row adds to the support of its value in a column. An individual adds to a value once."""
        return self.counts if self.individuals is None else (~is_repeat(values, self.individuals)).astype(float)


def hash_rows(table: Table) -> Array:
    """A uint64 for each row, which is the same for equal rows in any part of a table, within one process."""
    labels = [] if table.labels is None else [table.labels]
    hashes = np.zeros(table.rows, np.uint64)
    for column in [*table.columns.values(), *labels, table.row_counts()]:
        if column.dtype.kind in "biuf":
            hashes = row_hashes(np.asarray(column), hashes, np.float64)
        else:
            values, positions = coded.distinct(column)
            cell_hashes = np.fromiter(map(hash, values.tolist()), np.int64, len(values))
            hashes = row_hashes(cell_hashes[positions], hashes, np.float64)
    return hashes
