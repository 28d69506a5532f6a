"""The one table encoder, which is saved with the model."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice
from karush.core.storage import Record
from karush.tables.cells import fold
from karush.tables.columns import Category, Indicators, Quantity
from karush.tables.table import Table

KINDS = ("number", "continuous", "integer", "rounded", "zero_inflated", "inflated", "date", "categorical")
MOST_CELLS = 2**31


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
        if weights is None:
            weights = np.ones(table.rows)
        else:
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

    def features(self, table: Table) -> Array:
        """Inputs for a classifier: standardised numbers with their bins, and one-hot categories."""
        # In order of name, so that the order of a file's columns does not change a fit.
        columns = sorted(self.columns, key=lambda column: fold(column.name))
        parts = [part for column in columns for part in column.features(table)]
        widths = [part.width if isinstance(part, Indicators) else 1 for part in parts]
        if table.rows * sum(widths) > MOST_CELLS:
            raise InputError(
                f"{table.rows:,} rows of {sum(widths):,} features are above the limit of {MOST_CELLS:,} cells. "
                "Use fewer rows, columns or bins."
            )
        features = np.zeros((table.rows, sum(widths)), np.float32)
        for part, start in zip(parts, np.cumsum([0, *widths[:-1]]), strict=True):
            if isinstance(part, Indicators):
                (rows,) = np.nonzero(part.positions < part.width)
                features[rows, start + part.positions[rows]] = 1
            else:
                features[:, start] = np.clip(part, -1e30, 1e30)
        return features

    def matrix(self, table: Table) -> Array:
        """Inputs for a flow: numbers in their own units, and the codes of categories."""
        return np.column_stack([part for column in self.columns for part in column.encode(table)]).astype(float)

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
