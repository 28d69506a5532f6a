"""The one table encoder, which is saved with the model. It makes three forms of input from the same columns.

- `features`, for linear models and networks: standardised numbers, with one-hot bins and categories.
- `ordinal`, for trees: numbers with their gaps, and the codes of categories.
- `matrix`, for flows: numbers in their own units and codes, from which `decode` gets the columns back. It is
  made from `values`, which has one column for each of the table's.

`features` is a row of blocks, each of which is one number or a one-hot group. `compact` holds one entry for each block,
so that a large table can be kept small and be expanded a batch at a time.

A `Quantity` is a column of numbers or dates, and an `Interval` is the days between two dates that go together.
"""

import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.tables.cells import fold
from karush.toolkit.tables.encoding.category import Category
from karush.toolkit.tables.encoding.fitting import fit_columns
from karush.toolkit.tables.encoding.interval import Interval
from karush.toolkit.tables.encoding.quantity import Quantity
from karush.toolkit.tables.encoding.survey import Survey
from karush.toolkit.tables.parsing.numbers import NumberFormat
from karush.toolkit.tables.table import Table

MAX_CELLS = 2**31
MAX_LEVELS = 2000
"""The levels of all categories together. Each is a column of `features`, and so costs time in every step."""

_NO_FEATURE = 2.0**50
"""In `compact`, the place of the 1 for a value that sets no feature."""
_LARGEST_FEATURE = 1e30
_DESCRIBED_CHARACTERS = 400
_VERSION_1_FIRST_YEAR = 1977
"""Models of format version 1 were fitted with years of two digits read as the hundred from this one."""


class OrdinalColumn(NamedTuple):
    """One column of `TableEncoder.ordinal`."""

    name: str
    sources: tuple[str, ...]
    """The table's column that it comes from, or the two for the time between dates."""
    is_categorical: bool


@attrs.frozen(eq=False)
class TableEncoder:
    """Turns the columns that it was fitted on into numbers, whatever their order and spelling in a later table.

    It keeps no value that only a few rows hold.

    Example:
        >>> table = Table.of({"size": np.array([1.0, np.nan, 3.0]), "town": np.array(["Ulm", "Rom", "Ulm"], object)})
        >>> encoder = TableEncoder.fit(table)
        >>> encoder.features(table).tolist()
        [[-1.0, 0.0, 0.0, 1.0], [-1.0, 1.0, 1.0, 0.0], [1.0, 0.0, 0.0, 1.0]]
        >>> encoder.ordinal(table).tolist()
        [[1.0, 1.0], [nan, 0.0], [3.0, 1.0]]
    """

    columns: list[Quantity | Category]
    intervals: list[Interval] = attrs.Factory(list)
    may_hold_rare_values: bool = False
    """True of one from a file of format version 1. See `conceal`."""

    @classmethod
    def fit(
        cls,
        rows: Table | Survey,
        kinds: Mapping[str, str] | None = None,
        *,
        bins: int = 0,
        max_levels: int = MAX_LEVELS,
    ) -> Self:
        """Learn each column's kind, format and statistics.

        Args:
            rows: The training rows, with any weights and counts. A `Survey` stands for rows that come in parts.
            kinds: Kinds by name where the cells mislead: "number", "date", "categorical", or a flow's numeric kinds.
            bins: How many quantile bins each number adds to `features`.
            max_levels: How many levels all categories keep together. Each may keep 100 in any case.
        """
        survey = rows if isinstance(rows, Survey) else Survey.of(lambda: [rows])
        return cls(*fit_columns(survey, kinds or {}, bins, max_levels))

    @property
    def names(self) -> list[str]:
        """The columns that a table needs."""
        return [column.name for column in self.columns]

    def parse(self, table: Table) -> Table:
        """The table with its text read as numbers and dates once, for all later calls and all of its parts."""
        parsed = {
            column.name: column.read(table)
            for column in self.columns
            if isinstance(column, Quantity) and table.column(column.name).dtype.kind == "O"
        }
        return attrs.evolve(table, parsed=table.parsed | parsed) if parsed else table

    @cached_property
    def width(self) -> int:
        """The number of `features`."""
        return int(np.maximum(self._widths, 1).sum())

    @property
    def feature_sources(self) -> list[tuple[str, ...]]:
        """For each of `features`, the table's columns that it comes from."""
        sources = []
        for own_sources, column in self._inputs:
            sources += [own_sources] * sum(max(width, 1) for width in column.widths)
        return sources

    def features(self, table: Table) -> Array:
        """Standardised numbers with their bins, and one-hot categories, as float32 of the shape (rows, width)."""
        if table.rows * self.width > MAX_CELLS:
            raise InputError(
                f"{table.rows:,} rows of {self.width:,} features are above the limit of {MAX_CELLS:,} cells. "
                "Use fewer rows, columns or bins."
            )
        return self.expand(self.compact(table))

    def compact(self, table: Table) -> Array:
        """`features` in a fraction of the room: the numbers, and then for each one-hot block the column of its 1."""
        by_feature = np.empty((len(self._widths), table.rows), np.float32)
        features = (feature for column, values in self._read_inputs(table) for feature in column.features(values))
        with np.errstate(over="ignore"):
            for index, feature in enumerate(features):
                by_feature[index] = feature
        is_one_hot = self._widths > 0
        numbers = np.clip(by_feature[~is_one_hot], -_LARGEST_FEATURE, _LARGEST_FEATURE).T
        positions = by_feature[is_one_hot].T
        places = np.where(positions < self._widths[is_one_hot], positions + self._starts[is_one_hot], _NO_FEATURE)
        return np.concatenate([numbers, places], axis=1, out=np.empty(by_feature.shape[::-1], np.float32))

    def expand(self, compact: Array) -> Array:
        """The `features` that rows of `compact` stand for."""
        number_places = self._starts[self._widths == 0]
        if len(number_places) == self.width:
            return compact
        rows = len(compact)
        ones = compact[:, len(number_places) :].astype(np.int64) + self.width * np.arange(rows)[:, None]
        # A place beyond the features is clipped to a spare last entry.
        flat = np.zeros(rows * self.width + 1, np.float32)
        flat.put(ones, 1, mode="clip")
        features = flat[:-1].reshape(rows, self.width)
        features[:, number_places] = compact[:, : len(number_places)]
        return features

    @cached_property
    def ordinal_columns(self) -> list[OrdinalColumn]:
        """What each column of `ordinal` is."""
        return [
            OrdinalColumn(name, sources, isinstance(column, Category))
            for sources, column in self._inputs
            for name in column.ordinal_names
        ]

    def ordinal(self, table: Table) -> Array:
        """Inputs for trees, as float64 of the shape (rows, len(ordinal_columns)).

        A number is in its own unit, with NaN for a gap. A date is its days since 1970, month, weekday and hour.
        A category is its code from 0, and a rare or new value has the code after the last level.
        """
        matrix = np.empty((table.rows, len(self.ordinal_columns)))
        ordinals = (ordinal for column, values in self._read_inputs(table) for ordinal in column.ordinal(values))
        for index, ordinal in enumerate(ordinals):
            matrix[:, index] = ordinal
        return matrix

    def layout(self) -> list[tuple[str, str | None]]:
        """The name of each column of `matrix`, with its kind where the flow is not to infer it."""
        return [entry for column in self.columns for entry in self._for_flow(column).layout().items()]

    @cached_property
    def matrix_sources(self) -> list[int]:
        """For each column of `matrix`, the position in `names` of the one that it comes from."""
        return [source for source, column in enumerate(self.columns) for _ in self._for_flow(column).layout()]

    def matrix(self, table: Table, *, keep_gaps: bool = False) -> Array:
        """Inputs for a flow, as float64 of the shape (rows, len(layout())).

        A date that closely follows another is given as the days since that one, which leaves the density unchanged.
        A column that had gaps at the fit has a flag or a level for them. In any other, a gap is NaN with `keep_gaps`,
        and else the median or a new category.
        """
        values = self.values(table)
        is_unknown = self.gaps(table, values) & ~self.models_gaps if keep_gaps else np.zeros(values.shape, bool)
        return self.encode(values, is_unknown)

    def decode(self, matrix: Array) -> dict[str, Array]:
        """The columns that rows of `matrix` stand for."""
        return self.to_cells(self.decode_values(matrix))

    def values(self, table: Table) -> Array:
        """A column for each of `names`, in float64: a number, a date's days, NaN for a gap in either, or a code."""
        return np.array([column.read(table) for column in self.columns], float).T

    def gaps(self, table: Table, values: Array) -> Array:
        """Which cells of the table's `values` are empty."""
        is_gap = np.isnan(values)
        for position, column in enumerate(self.columns):
            if isinstance(column, Category):
                is_gap[:, position] = column.gaps(table)
        return is_gap

    @property
    def models_gaps(self) -> Array:
        """For each of `names`, whether the fit saw gaps in it, so that a gap is an outcome like any other."""
        return np.array([column.has_missing for column in self.columns])

    def to_cells(self, values: Array) -> dict[str, Array]:
        """The columns that rows of `values` stand for, in the types that a frame would have."""
        return {column.name: column.to_cells(own) for column, own in zip(self.columns, values.T, strict=True)}

    def encode(self, values: Array, is_unknown: Array) -> Array:
        """The `matrix` for rows of `values`. Where `is_unknown` it has NaN, and any flag says there is a value."""
        by_name = dict(zip(self.names, values.T, strict=True))
        unknown = dict(zip(self.names, is_unknown.T, strict=True))
        intervals = self._flow_intervals.items()
        by_name |= {end: by_name[end] - by_name[interval.start] for end, interval in intervals}
        unknown |= {end: unknown[end] | unknown[interval.start] for end, interval in intervals}
        parts = []
        for column in self.columns:
            value, *flags = self._for_flow(column).encode(by_name[column.name])
            parts.append(np.where(unknown[column.name], np.nan, value))
            parts += [flag & ~unknown[column.name] for flag in flags]
        return np.ascontiguousarray(np.array(parts, float).T)

    def decode_values(self, matrix: Array, known: Array | None = None) -> Array:
        """The inverse of `encode`. Any cells of `known` values that are not NaN are kept."""
        parts = iter(matrix.T)
        values = {}
        for column in self.columns:
            encoding = self._for_flow(column)
            values[column.name] = encoding.decode(*islice(parts, len(encoding.layout())))
        if known is None:
            known = np.full((len(matrix), len(self.columns)), np.nan)
        kept = dict(zip(self.names, known.T, strict=True))
        # Where only the later of two dates is known, the earlier one is counted back from it.
        for end, interval in reversed(self._flow_intervals.items()):
            kept[interval.start] = _first_known(kept[interval.start], kept[end] - values[end])
        for name in self.names:
            if name not in self._flow_intervals:
                values[name] = _first_known(kept[name], values[name])
        for end, interval in self._flow_intervals.items():
            values[end] = _first_known(kept[end], values[interval.start] + values[end])
        return np.column_stack(list(values.values()))

    def unseen(self, table: Table) -> dict[str, Array]:
        """For each column, a mask of the rows that hold what training hardly showed: another category, or a gap."""
        return {column.name: column.unseen(column.read(table)) for column in self.columns}

    def rescaled(self, table: Table) -> list[str]:
        """The columns whose numbers are far larger or smaller than at the fit, as after a change of unit."""
        return [
            column.name
            for column in self.columns
            if isinstance(column, Quantity)
            and isinstance(column.format, NumberFormat)
            and column.format.is_far_from(column.read(table))
        ]

    def describe(self, offered: Iterable[str]) -> str:
        """How each of the `offered` columns is used."""
        kinds = {column.name: "categorical" if isinstance(column, Category) else column.kind for column in self.columns}
        names_by_kind = defaultdict(list)
        for name in offered:
            names_by_kind[kinds.get(name, "no feature")].append(name)
        return "\n".join(
            f"{kind}: {textwrap.shorten(', '.join(names), _DESCRIBED_CHARACTERS)}"
            for kind, names in names_by_kind.items()
        )

    def conceal(self, common_codes: Mapping[str, Collection[int]]) -> "TableEncoder":
        """An encoder that `may_hold_rare_values`, made fit to be saved again.

        It does not know how many rows held each level, so all but the `common_codes` of each column become hashes.
        """
        columns: list[Quantity | Category] = []
        for column in self.columns:
            if isinstance(column, Category):
                codes = set(range(len(column.levels))).difference(common_codes.get(column.name, ()))
                columns.append(column.conceal(codes))
            else:
                columns.append(column.with_coarse_median())
        return TableEncoder(columns, self.intervals)

    def to_record(self) -> dict[str, Any]:
        return {
            "columns": [column.to_record() for column in self.columns],
            "intervals": [interval.to_record() for interval in self.intervals],
        }

    @classmethod
    def from_record(cls, record: dict[str, Any] | list[dict[str, Any]]) -> Self:
        """Format version 1 has just the list of columns."""
        if isinstance(record, list):
            columns = [_column_from_record(column | _version_1_format(column)) for column in record]
            return cls(columns, may_hold_rare_values=True)
        return cls(
            list(map(_column_from_record, record["columns"])), list(map(Interval.from_record, record["intervals"]))
        )

    @cached_property
    def _inputs(self) -> list[tuple[tuple[str, ...], Quantity | Category]]:
        """Each column and interval after its sources. They go by name, so a file's order does not change a fit."""
        by_name = sorted(self.columns, key=lambda column: fold(column.name))
        inputs: list[tuple[tuple[str, ...], Quantity | Category]] = [((column.name,), column) for column in by_name]
        return inputs + [((interval.start, interval.end), interval.days) for interval in self.intervals]

    def _read_inputs(self, table: Table) -> Iterable[tuple[Quantity | Category, Array]]:
        """Each of `_inputs` with its values. Only dates are held on to, since a wide table's columns add up."""
        dates: dict[str, Array] = {}
        for sources, column in self._inputs:
            if len(sources) == 2:
                start, end = sources
                yield column, dates[end] - dates[start]
                continue
            values = column.read(table)
            if isinstance(column, Quantity) and column.kind == "date":
                dates[column.name] = values
            yield column, values

    @cached_property
    def _flow_intervals(self) -> dict[str, Interval]:
        """By their ends, the intervals that a flow models in place of a date. That takes a start with no gaps."""
        has_missing = {column.name: column.has_missing for column in self.columns if isinstance(column, Quantity)}
        return {
            interval.end: interval
            for interval in self.intervals
            if not has_missing[interval.start] and has_missing[interval.end] == interval.days.has_missing
        }

    def _for_flow(self, column: Quantity | Category) -> Quantity | Category:
        interval = self._flow_intervals.get(column.name)
        return column if interval is None else interval.days

    @cached_property
    def _widths(self) -> Array:
        """For each block of `features`, its number of one-hot columns, or 0 if it is one plain number."""
        return np.array([width for _, column in self._inputs for width in column.widths], np.int32)

    @cached_property
    def _starts(self) -> Array:
        """The column of `features` at which each block begins."""
        return np.cumsum([0, *np.maximum(self._widths[:-1], 1)])


def _first_known(first: Array, second: Array) -> Array:
    return np.where(np.isnan(first), second, first)


def _version_1_format(record: dict[str, Any]) -> dict[str, Any]:
    if "levels" in record:
        return {}
    return {"format": {"first_year": _VERSION_1_FIRST_YEAR} if record["kind"] == "date" else {}}


def _column_from_record(record: dict[str, Any]) -> Quantity | Category:
    return Category(**record) if "levels" in record else Quantity.from_record(record)
