"""Turns a data frame with categories into a design matrix, by treatment coding: a 0/1 column for each level but one.

The table encoder reads whatever is not a plain number, and chooses the levels. Numbers stay in their own units, so that
a coefficient means what it does for an array.
"""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import attrs
import narwhals.stable.v2 as nw
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.glm.newton.factor_matrix import REFERENCE, FactorMatrix, OneHot
from karush.toolkit.data import column_names, is_frame
from karush.toolkit.tables import (
    MIN_ROWS_TO_STORE,
    Category,
    CodedText,
    Quantity,
    Survey,
    Table,
    TableColumn,
    TableEncoder,
    as_table,
    fold,
    spelling,
)

_UNKNOWN = -2
"""In place of a term's position, for values unlike any in the training rows."""
_SURVEY_ROWS = 2048
"""Enough to tell each column's kind and format. Rare levels are counted in all rows."""
_MIN_COMMON_SAMPLE_ROWS = 4 * MIN_ROWS_TO_STORE
_NUMBER_IN_TEXT = re.compile(r"((?:(?<![\w.%])-)?(?:\d+(?:\.\d+)?|\binf\b))")
_GROUPED_DIGITS = re.compile(r"[^(\[]*\d,\d{3}")
"""A comma between digits groups thousands, except in an interval such as [0,100)."""
_WORD = re.compile(r"[^\W\d]+")
_NOT_UNITS = {"and", "or", "plus", "more", "less", "over", "under", "above", "below", "older", "st", "nd", "rd", "th"}
"""Words that may follow a number without changing its size, as in "65 and over" and "3rd"."""


@attrs.frozen(eq=False)
class FrameColumns:
    table: Table
    declared_orders: dict[str, list[str]]
    """The levels of the columns whose type gives them an order."""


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
    """The names of the design matrix's columns, such as "age" and "fuel[diesel]"."""

    @classmethod
    def fit(cls, table: Table, declared_orders: Mapping[str, Sequence[str]], intercept: bool) -> Self:
        """From the rows that have a weight, with their labels. With no intercept, one factor has no reference."""
        plain = _plain_columns(table)
        encoder = _fit_encoder(table, plain)
        encoded = {column.name: column for column in encoder.columns}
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

    def matrix(self, table: Table) -> FactorMatrix:
        """The design matrix, (rows, len(names))."""
        numbers = {position: self._read_numbers(table, name) for name, position in self.numbers.items()}
        factors = [self._read_factor(table, name) for name in self.factors]
        return FactorMatrix.of(numbers, factors, (table.rows, len(self.names)))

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

    def _read_factor(self, table: Table, name: str) -> OneHot:
        category = self.categories[name]
        positions = self.factors[name].positions
        column = table.column(name)
        if isinstance(column, CodedText) and len(column.values) <= len(positions):
            # The frame's own codes serve as they are, unless some value needs the check of the rows below.
            own_positions = positions[category.read(Table.of({name: column.values}))]
            if _UNKNOWN not in own_positions:
                return OneHot(column.codes.astype(np.intp, copy=False), own_positions[:, None])
        codes = category.read(table)
        if positions[-1] == _UNKNOWN:
            positions = positions[:-1]
            is_unknown = codes == len(positions)
            if is_unknown.any():
                raise table.error(name, is_unknown, "is no level that the fit saw, so it has no coefficient.")
        return OneHot(codes, positions[:, None])


def frame_to_encode(x: Any) -> FrameColumns | None:
    """The columns of x, if it is a data frame with some that are not plain numbers."""
    names = column_names(x) or ()
    if not is_frame(x) or len(set(names)) < len(names):
        return None
    frame = read_frame(x)
    return frame if len(_plain_columns(frame.table)) < len(frame.table.columns) else None


def read_frame(x: Any) -> FrameColumns:
    """As `as_table`, with the order of each column's levels where the frame has one."""
    frame = nw.from_native(x, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return FrameColumns(as_table(x), {})
    if frame.implementation.is_pandas() and column_names(x):
        return _read_pandas(x)
    table = as_table(x)
    orders = {}
    for index, (label, dtype) in enumerate(frame.schema.items()):
        if isinstance(dtype, nw.Enum):
            orders[str(label) if table.named else f"x{index}"] = list(map(spelling, dtype.categories))
    return FrameColumns(table, orders)


def _read_pandas(frame: Any) -> FrameColumns:
    """Categories keep their own codes, so that bands such as those of `cut` make no object for each row."""
    numbers = {}
    coded = {}
    orders = {}
    for name, dtype in frame.dtypes.items():
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            numbers[name] = frame[name].to_numpy()
        if dtype.name != "category":
            continue
        values = list(dtype.categories)
        levels = list(map(spelling, values))
        codes = frame[name].array.codes.astype(np.intp)
        if frame[name].hasnans:
            codes[codes < 0] = len(values)
            values.append(None)
        coded[name] = CodedText(np.fromiter(values, object), codes)
        # Pandas sorts the levels by itself, which declares nothing.
        if dtype.ordered or levels != sorted(levels):
            orders[name] = levels
    found: dict[str, TableColumn] = {**numbers, **coded}
    others = [name for name in frame.columns if name not in found]
    if others:
        found |= as_table(frame[others]).columns
    columns = {name: found[name] for name in frame.columns if name in found}
    return FrameColumns(Table(columns, np.arange(len(frame)), categorical=frozenset(coded)), orders)


def _plain_columns(table: Table) -> list[str]:
    numeric = [name for name, column in table.columns.items() if column.dtype.kind in "biuf"]
    return [name for name in numeric if name not in table.categorical]


def _fit_encoder(table: Table, plain: Sequence[str]) -> TableEncoder:
    """The encoder of the columns that are not `plain`, which spares those its statistics."""
    stride = table.rows // _SURVEY_ROWS + 1
    sample = _table_for_encoder(table.take(slice(None, None, stride)), plain)
    # A row whose values are all common in the sample changes no level, so the sample stands for such rows.
    has_rare_value = np.zeros(table.rows, bool)
    for name in table.without(plain).columns:
        column = table.column(name)
        values, codes = (column.values, column.codes) if isinstance(column, CodedText) else table.distinct(name)
        is_rare = np.bincount(codes[::stride], minlength=len(values)) < _MIN_COMMON_SAMPLE_ROWS
        if is_rare.any():
            has_rare_value |= is_rare[codes]
    common = sample.take(~has_rare_value[::stride])
    parts = [
        _table_for_encoder(table.take(np.flatnonzero(has_rare_value)), plain),
        attrs.evolve(common, counts=stride * common.row_counts()),
    ]
    encoder = TableEncoder.fit(Survey(sample, table.rows, lambda: [part for part in parts if part.rows]))
    return TableEncoder([column for column in encoder.columns if column.name not in plain])


def _table_for_encoder(table: Table, plain: Sequence[str]) -> Table:
    # The encoder counts copies of a row as one, so it must see what tells rows apart. An irregular sum does that.
    factors = np.sqrt(np.arange(len(plain)) + np.pi)
    fingerprints = np.array(table.labels, float)
    with np.errstate(all="ignore"):
        for name, factor in zip(plain, factors, strict=True):
            fingerprints += factor * table[name]
    # It refuses to leave out all of its columns, as it would a lone column of names, so one plain column goes along.
    return attrs.evolve(table.without(plain[1:]), labels=fingerprints)


def _order_levels(category: Category, declared: Sequence[str] | None) -> tuple[list[int], bool]:
    """`Factor.order` and `Factor.is_ordered`."""
    levels = {code: fold(level) for code, level in enumerate(category.levels) if level}
    if declared is not None:
        ranks = {fold(level): rank for rank, level in enumerate(declared)}
        return sorted(levels, key=lambda code: ranks[levels[code]]), True
    numbers = {code: tuple(map(float, _NUMBER_IN_TEXT.findall(level))) for code, level in levels.items()}
    if all(numbers.values()) and len(set(numbers.values())) == len(numbers):
        order = sorted(levels, key=numbers.__getitem__)
        in_turn = [number for code in order for number in numbers[code]]
        is_numbered_list = in_turn in (list(range(len(order))), list(range(1, len(order) + 1)))
        # Bands such as "500-1k" show their mixed units by numbers that fall somewhere.
        return order, in_turn == sorted(in_turn) and (is_numbered_list or _have_one_unit(levels.values()))
    return list(levels), all(len(level) == 1 for level in levels.values())


def _have_one_unit(levels: Collection[str]) -> bool:
    """Whether their numbers can be compared, as those of "6 months" and "1 year", or of "900" and "1,200", cannot."""
    if any(_GROUPED_DIGITS.match(level) for level in levels):
        return False
    units = set()
    for level in levels:
        after_last_number = _NUMBER_IN_TEXT.split(level)[-1]
        words = [word for word in _WORD.findall(after_last_number) if word not in _NOT_UNITS]
        units.add(tuple(word.removesuffix("s") for word in words))
    return len(units) == 1


def _term_labels(category: Category, order: list[int], table: Table, has_reference: bool) -> dict[int, str]:
    """By their codes, the levels that get a term. Rare values share one, unless even together they are too few."""
    labels = {code: category.levels[code] for code in order}
    if "" in category.levels:
        labels[category.levels.index("")] = "(missing)"
    if has_reference:
        del labels[next(iter(labels))]
    if category.has_other:
        other = len(category.levels)
        is_other = category.read(table) == other
        if not has_reference or table.row_counts()[is_other].sum() >= MIN_ROWS_TO_STORE:
            labels[other] = "(other)"
        else:
            message = f"In the column {category.name!r}, rare and new values count as the reference level."
            warnings.warn(f"{message} Merge them into a level of your choice.", stacklevel=2)
    return labels
