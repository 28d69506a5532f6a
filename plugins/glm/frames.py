"""Turns a data frame with categories into a design matrix, by treatment coding: a 0/1 column for each level but one.

The table encoder reads whatever is not a plain number, and chooses the levels. Numbers stay in their own units, so that
a coefficient means what it does for an array.
"""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data import column_names, is_frame
from karush.toolkit.tables import MIN_ROWS_TO_STORE, Category, Quantity, Table, TableEncoder, as_table, fold, spelling

REFERENCE = -1
"""In place of a term's position, for a level whose coefficient is fixed at 0."""

_UNKNOWN = -2
"""In place of a term's position, for values unlike any in the training rows."""
_MAX_DENSE_TERMS_PER_COLUMN = 8
"""With more terms than this for each column of the frame, the information is faster to sum from a sparse matrix."""
_NUMBER_IN_TEXT = re.compile(r"((?:(?<![\w.%])-)?(?:\d+(?:\.\d+)?|\binf\b))")


@attrs.frozen(eq=False)
class Factor:
    """The terms of one column of categories."""

    positions: Array
    """For each of the encoder's codes, the column of the design matrix that holds its 1, or `REFERENCE`."""
    order: list[int]
    """The codes of the levels from first to last, without that of a gap."""
    is_ordered: bool
    """Whether that order means something: the frame declared it, or the levels are numbered or lettered."""


@attrs.frozen(eq=False)
class FrameTerms:
    """How each column of a frame enters the design matrix. It is saved with the fit."""

    encoder: TableEncoder
    numbers: dict[str, int]
    """For each column of numbers or dates, its column in the design matrix."""
    factors: dict[str, Factor]
    names: tuple[str, ...]
    """Of the design matrix's columns, such as "age" and "fuel[diesel]"."""

    @classmethod
    def fit(cls, frame: Any, table: Table, intercept: bool) -> Self:
        """From a frame, and its `table` with the rows' weights. With no intercept, one factor has no reference."""
        plain = _plain_columns(table)
        encoder = TableEncoder.fit(table.without(plain))
        encoded = {column.name: column for column in encoder.columns}
        declared_orders = _declared_orders(frame, table)
        names: list[str] = []
        numbers = {}
        factors: dict[str, Factor] = {}
        for name in table.columns:
            column = encoded.get(name)
            if isinstance(column, Category):
                order, is_ordered = _order_levels(column, declared_orders.get(name))
                labels = _term_labels(column, order, table, has_reference=intercept or bool(factors))
                positions = np.full(len(column.levels) + 1, REFERENCE)
                positions[-1] = REFERENCE if column.has_other else _UNKNOWN
                positions[list(labels)] = len(names) + np.arange(len(labels))
                factors[name] = Factor(positions, order, is_ordered)
                names += [f"{name}[{label}]" for label in labels.values()]
            elif column is not None or name in plain:
                numbers[name] = len(names)
                names.append(name)
        return cls(encoder, numbers, factors, tuple(names))

    @property
    def categories(self) -> dict[str, Category]:
        return {column.name: column for column in self.encoder.columns if isinstance(column, Category)}

    @property
    def reference_levels(self) -> dict[str, str]:
        """For each factor, the level that its coefficients are relative to."""
        return {
            name: self.categories[name].levels[code]
            for name, factor in self.factors.items()
            for code in np.flatnonzero(factor.positions[:-1] == REFERENCE)
        }

    def matrix(self, table: Table) -> Any:
        """The design matrix, (rows, len(names)): an array, or a CSR matrix if most of it is zeros."""
        numbers = {position: self._read_numbers(table, name) for name, position in self.numbers.items()}
        ones = [self._read_positions(table, name) for name in self.factors]
        if len(self.names) > _MAX_DENSE_TERMS_PER_COLUMN * (len(numbers) + len(ones)):
            return _sparse_matrix(numbers, ones, (table.rows, len(self.names)))
        # A spare last column takes the ones of the reference levels.
        by_column = np.zeros((len(self.names) + 1, table.rows))
        for position, values in numbers.items():
            by_column[position] = values
        rows = np.arange(table.rows)
        for positions in ones:
            by_column[positions, rows] = 1
        return by_column[:-1].T

    def to_record(self) -> dict[str, Any]:
        factors = {name: attrs.asdict(factor, recurse=False) for name, factor in self.factors.items()}
        return attrs.asdict(self, recurse=False) | {"encoder": self.encoder.to_record(), "factors": factors}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        factors = {name: Factor(**factor) for name, factor in record["factors"].items()}
        return cls(TableEncoder.from_record(record["encoder"]), record["numbers"], factors, record["names"])

    def _read_numbers(self, table: Table, name: str) -> Array:
        quantities = {column.name: column for column in self.encoder.columns if isinstance(column, Quantity)}
        values = quantities[name].read(table) if name in quantities else table[name]
        if values.dtype.kind not in "biuf":
            raise InputError(f"The column {name!r} must hold numbers, as it did in the fit.")
        is_finite = np.isfinite(values)
        if not is_finite.all():
            raise table.error(name, ~is_finite, "is no finite number. Fill the gaps, or cut the column into bands.")
        return values

    def _read_positions(self, table: Table, name: str) -> Array:
        positions: Array = self.factors[name].positions[self.categories[name].read(table)]
        is_unknown = positions == _UNKNOWN
        if is_unknown.any():
            raise table.error(name, is_unknown, "is no level that the fit saw, so it has no coefficient.")
        return positions


def table_to_encode(x: Any) -> Table | None:
    """The columns of x, if it is a data frame with some that are not plain numbers."""
    names = column_names(x) or ()
    if not is_frame(x) or len(set(names)) < len(names):
        return None
    table = as_table(x)
    return table if len(_plain_columns(table)) < len(table.columns) else None


def _plain_columns(table: Table) -> list[str]:
    numeric = [name for name, column in table.columns.items() if column.dtype.kind in "biuf"]
    return [name for name in numeric if name not in table.categorical]


def _declared_orders(frame: Any, table: Table) -> dict[str, list[str]]:
    """The levels of the columns whose type gives them an order. Pandas sorts them by itself, which declares nothing."""
    wrapped = nw.from_native(frame, eager_only=True)
    orders = {}
    for label, dtype in wrapped.schema.items():
        name = str(label) if table.named else f"x{wrapped.columns.index(label)}"
        if isinstance(dtype, nw.Enum):
            orders[name] = list(map(spelling, dtype.categories))
        elif isinstance(dtype, nw.Categorical) and wrapped.implementation.is_pandas():
            levels = list(map(spelling, wrapped.get_column(label).cat.get_categories().to_list()))
            if levels != sorted(levels):
                orders[name] = levels
    return orders


def _order_levels(category: Category, declared: Sequence[str] | None) -> tuple[list[int], bool]:
    """`Factor.order` and `Factor.is_ordered`."""
    levels = {code: fold(level) for code, level in enumerate(category.levels) if level}
    if declared is not None:
        ranks = {fold(level): rank for rank, level in enumerate(declared)}
        return sorted(levels, key=lambda code: ranks[levels[code]]), True
    pieces = {code: _NUMBER_IN_TEXT.split(level) for code, level in levels.items()}
    numbers = {code: tuple(map(float, parts[1::2])) for code, parts in pieces.items()}
    if all(numbers.values()) and len(set(numbers.values())) == len(numbers):
        order = sorted(levels, key=numbers.__getitem__)
        # Bands in mixed units, such as "500-1k", show themselves by numbers that fall somewhere.
        in_turn = [number for code in order for number in numbers[code]]
        return order, in_turn == sorted(in_turn)
    return list(levels), all(len(level) == 1 for level in levels.values())


def _term_labels(category: Category, order: list[int], table: Table, has_reference: bool) -> dict[int, str]:
    """By their codes, the levels that get a term. Rare values share one, unless even together they are too few."""
    labels = {code: category.levels[code] for code in order}
    if "" in category.levels:
        labels[category.levels.index("")] = "(missing)"
    if has_reference:
        del labels[next(iter(labels))]
    if category.has_other:
        other = len(category.levels)
        is_other = (category.read(table) == other) & (table.row_masses() > 0)
        if not has_reference or table.row_counts()[is_other].sum() >= MIN_ROWS_TO_STORE:
            labels[other] = "(other)"
        else:
            message = f"In the column {category.name!r}, rare and new values count as the reference level."
            warnings.warn(f"{message} Merge them into a level of your choice.", stacklevel=2)
    return labels


def _sparse_matrix(numbers: Mapping[int, Array], ones: Sequence[Array], shape: tuple[int, int]) -> Any:
    rows = shape[0]
    columns = np.column_stack([*(np.full(rows, position) for position in numbers), *ones])
    values = np.column_stack([*numbers.values(), np.ones((rows, len(ones)))])
    is_stored = columns != REFERENCE
    row_starts = np.append(0, is_stored.sum(1).cumsum())
    return sparse.csr_array((values[is_stored], columns[is_stored], row_starts), shape)
