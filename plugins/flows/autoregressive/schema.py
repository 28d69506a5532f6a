"""The variables that the network models: a table's columns, and the residual of each identity among them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.storage import Record
from karush.plugins.flows.autoregressive.identities import ColumnIdentity, find_identities
from karush.plugins.flows.autoregressive.marginals import (
    UNKNOWN_BIN,
    CategoryMarginal,
    EncodedCells,
    MarginalModel,
    NumberMarginal,
)
from karush.plugins.flows.autoregressive.network import block_key
from karush.plugins.flows.autoregressive.rules import Lookup, find_lookups, find_orderings
from karush.toolkit.data import Dataset

RESIDUAL = -1
"""In place of a column's position, for a variable that is the residual of the next one."""


class Levels(NamedTuple):
    """A category's codes run from 0 to `other_code`, which is the code of any rare or new value."""

    other_code: int
    missing_code: int | None


class Schema:
    """They come in the order in which a row is scored and drawn: from the fewest distinct values to the most.

    So a total comes after its parts, and the order of a table's columns matters only among equals.

    Attributes:
        columns: Each variable's position in the table, or `RESIDUAL`.
        marginals: Each variable's own distribution.
        identities: By the variable that is its residual, each identity.
        lookups: The columns that a category determines.
        orderings: Pairs of positions in the table, of which the first is never above the second.
    """

    def __init__(
        self,
        columns: Sequence[int],
        marginals: Sequence[MarginalModel],
        identities: Sequence[ColumnIdentity],
        lookups: Sequence[Lookup],
        orderings: Sequence[tuple[int, int]],
    ) -> None:
        self.lookups = list(lookups)
        self.orderings = list(orderings)
        self.columns = list(columns)
        self.marginals = list(marginals)
        residuals = [variable for variable, column in enumerate(columns) if column == RESIDUAL]
        self.identities = dict(zip(residuals, identities, strict=True))
        self.features = len(columns) - len(residuals)
        positions = sorted(column for column in columns if column != RESIDUAL)
        if positions != list(range(self.features)) or len(marginals) != len(columns):
            raise InputError("The variables are not the columns of one table.")

    def __len__(self) -> int:
        return len(self.columns)

    @classmethod
    def fit(cls, dataset: Dataset, categories: Mapping[int, Levels]) -> Self:
        """From the training rows, whose columns are numbers but for the `categories`."""
        rows = dataset.representative()
        x = rows.x
        masses = np.asarray(rows.total_weights)
        distinct_rows = rows.distinct()
        distinct = distinct_rows.x
        own: dict[int, MarginalModel] = {}
        for column, values in enumerate(x.T):
            if column in categories:
                own[column] = CategoryMarginal.fit(values, masses, *categories[column])
            else:
                own[column] = NumberMarginal.fit(values, masses, distinct_rows.without_repeats(distinct[:, column]))

        def fineness(column: int) -> tuple[tuple[bool, int], int]:
            return block_key(own[column]), len(np.unique(distinct[:, column]))

        order = sorted(own, key=fineness)
        numbers = [column for column in order if column not in categories]
        identities = find_identities(distinct, numbers)
        identity_of = {identity.child: identity for identity in identities}
        columns = []
        marginals: list[MarginalModel] = []
        for column in order:
            if column in identity_of:
                identity = identity_of[column]
                has_parents = ~np.isnan(x[:, identity.parents]).any(1)
                residuals = identity.residuals(x[has_parents])
                columns.append(RESIDUAL)
                independent = distinct_rows.without_repeats(identity.residuals(distinct))
                marginals.append(NumberMarginal.fit(residuals, masses[has_parents], independent, identity.resolution))
            columns.append(column)
            marginals.append(own[column])
        lookups = find_lookups(distinct_rows, {column: own[column] for column in categories})
        return cls(columns, marginals, identities, lookups, find_orderings(distinct, numbers))

    def marginal_of(self, column: int) -> MarginalModel:
        """For a position in the table."""
        return self.marginals[self.columns.index(column)]

    def values(self, x: Array, is_unknown: Array) -> tuple[Array, Array]:
        """Each variable's value, and whether it is unknown, as (variables, n), from the table's, (n, features).

        A residual is missing where its child is. It is unknown where a member is, or where a parent is missing.
        """
        values = x.T[self.columns]
        unknown = is_unknown.T[self.columns]
        for variable, identity in self.identities.items():
            values[variable] = identity.residuals(x)
            unknown[variable] = is_unknown[:, identity.members].any(1) | np.isnan(x[:, identity.parents]).any(1)
        return values, unknown

    def encode(self, values: Array, unknown: Array) -> Array:
        """The fields of `EncodedCells` for what `values` gives, as (n, fields, variables) in float32."""
        cells = np.empty((len(self), len(EncodedCells._fields), values.shape[1]), np.float32)
        for variable, marginal in enumerate(self.marginals):
            cells[variable] = marginal.encode(values[variable])
        cells[:, EncodedCells._fields.index("bin")][unknown] = UNKNOWN_BIN
        return np.ascontiguousarray(cells.T)

    def to_record(self) -> Record:
        return {
            "columns": self.columns,
            "marginals": [attrs.asdict(marginal) for marginal in self.marginals],
            "identities": [attrs.asdict(identity) for identity in self.identities.values()],
            "lookups": [attrs.asdict(lookup) for lookup in self.lookups],
            "orderings": self.orderings,
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        marginals = [(NumberMarginal if "knots" in each else CategoryMarginal)(**each) for each in record["marginals"]]
        identities = list(map(ColumnIdentity.from_record, record["identities"]))
        lookups = [Lookup(**lookup) for lookup in record["lookups"]]
        return cls(record["columns"], marginals, identities, lookups, record["orderings"])
