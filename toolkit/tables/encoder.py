"""The one table encoder, which is saved with the model."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice
from karush.core.storage import Record
from karush.toolkit.tables.cells import fold
from karush.toolkit.tables.columns import Category, Quantity
from karush.toolkit.tables.table import Table

KINDS = ("number", "continuous", "integer", "rounded", "zero_inflated", "inflated", "date", "categorical")
MAX_CELLS = 2**31
_NOWHERE = 2.0**50


@attrs.frozen(eq=False)
class TableEncoder:
    """Turns the columns that it was fitted on into numbers, whatever their order in a later table."""

    columns: list[Quantity | Category]

    @classmethod
    def fit(cls, table: Table, kinds: Mapping[str, str], weights: Array | None = None, bins: int = 0) -> Self:
        """`kinds` overrides what the cells suggest. `bins` adds quantile bins to `features`."""
        for kind in kinds.values():
            check_choice("kind of column", kind, KINDS)
        declared = {table.name(name): kind for name, kind in kinds.items()}
        weights = np.ones(table.rows) if weights is None else weights
        if not weights.all():
            table, weights = table.take(weights > 0), weights[weights > 0]
        columns: list[Quantity | Category] = []
        for name in table.columns:
            kind = declared.get(name) or table.kind(name)
            if kind == "categorical":
                columns.append(Category.fit(table, name, weights))
            else:
                columns.append(Quantity.fit(table, name, kind, weights, bins))
        columns = [column for column in columns if isinstance(column, Quantity) or column.levels]
        if not columns:
            raise InputError("No column is left to learn from, apart from groups and columns that identify rows.")
        return cls(columns)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def width(self) -> int:
        """The number of `features`."""
        return int(np.maximum(self._widths, 1).sum())

    def features(self, table: Table) -> Array:
        """Inputs for a classifier: standardised numbers with their bins, and one-hot categories."""
        if table.rows * self.width > MAX_CELLS:
            raise InputError(
                f"{table.rows:,} rows of {self.width:,} features are above the limit of {MAX_CELLS:,} cells. "
                "Use fewer rows, columns or bins."
            )
        return self.expand(self.compact(table))

    def compact(self, table: Table) -> Array:
        """`features` in a fraction of the room: the numbers, and then the place of each 1."""
        parts = np.empty((len(self._widths), table.rows), np.float32)
        with np.errstate(over="ignore"):
            for place, part in enumerate(part for column in self._in_order for part in column.features(table)):
                parts[place] = part
        is_hot = self._widths > 0
        numbers, positions = np.clip(parts[~is_hot], -1e30, 1e30), parts[is_hot].T
        places = np.where(positions < self._widths[is_hot], positions + self._starts[is_hot], _NOWHERE)
        return np.concatenate([numbers.T, places], 1, out=np.empty(parts.shape[::-1], np.float32))

    def expand(self, compact: Array) -> Array:
        """The `features` that rows of `compact` stand for."""
        numbers, rows, width = self._starts[self._widths == 0], len(compact), self.width
        if len(numbers) == width:
            return compact
        # A place beyond the features is clipped to a spare last entry.
        flat = np.zeros(rows * width + 1, np.float32)
        flat.put(compact[:, len(numbers) :].astype(np.int64) + width * np.arange(rows)[:, None], 1, mode="clip")
        features = flat[:-1].reshape(rows, width)
        features[:, numbers] = compact[:, : len(numbers)]
        return features

    def matrix(self, table: Table) -> Array:
        """Inputs for a flow: numbers in their own units, and the codes of categories."""
        return np.ascontiguousarray(np.array([part for each in self.columns for part in each.encode(table)], float).T)

    def layout(self) -> list[tuple[str, str | None]]:
        """The name of each column of `matrix`, with its kind where the flow is not to infer it."""
        return [entry for column in self.columns for entry in column.layout().items()]

    def decode(self, matrix: Array) -> dict[str, Array]:
        """The columns that rows of `matrix` stand for."""
        parts = iter(matrix.T)
        return {column.name: column.decode(*islice(parts, len(column.layout()))) for column in self.columns}

    def unseen(self, table: Table) -> dict[str, Array]:
        """For each column, the rows that hold what training never showed: another category, or a gap."""
        return {column.name: column.unseen(table) for column in self.columns}

    def describe(self, offered: Iterable[str]) -> str:
        """How each of the `offered` columns is used."""
        kinds = {column.name: "categorical" if isinstance(column, Category) else column.kind for column in self.columns}
        groups = defaultdict(list)
        for name in offered:
            groups[kinds.get(name, "no feature")].append(name)
        return "\n".join(f"{kind}: {textwrap.shorten(', '.join(names), 400)}" for kind, names in groups.items())

    def to_record(self) -> list[Record]:
        return [attrs.asdict(column, recurse=False) for column in self.columns]

    @classmethod
    def from_record(cls, record: list[dict[str, Any]]) -> Self:
        return cls([(Category if "levels" in column else Quantity)(**column) for column in record])

    @cached_property
    def _in_order(self) -> list[Quantity | Category]:
        """By name, so that the order of a file's columns does not change a fit."""
        return sorted(self.columns, key=lambda column: fold(column.name))

    @cached_property
    def _widths(self) -> Array:
        return np.array([width for column in self._in_order for width in column.widths], np.int32)

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *np.maximum(self._widths[:-1], 1)])
