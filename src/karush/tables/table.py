"""Named columns from any frame, array or file, and their values as numbers, dates or categories."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import date
from typing import Any

import attrs
import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError
from sklearn.utils import check_array

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice, unknown
from karush.tables import cells

_SAMPLE = 2000
_PLAIN_NUMBERS = re.compile(r"[-+\d.eE \n]*")


@attrs.define
class Notation:
    """How one source spells numbers and dates: as the user says, or as its cells have shown so far."""

    decimal: str | None = None
    """The decimal mark: a point or a comma."""
    date_order: str | None = None
    """Which of "day" and "month" comes first."""
    usual_decimal: str | None = "."
    """What "1.234" means when no cell shows it. None makes that an error."""

    def __attrs_post_init__(self) -> None:
        check_choice("decimal mark", self.decimal or ".", (".", ","))
        check_choice("date order", self.date_order or "day", ("day", "month"))


@attrs.frozen(eq=False)
class Table:
    columns: dict[str, Array]
    places: Array
    """Where each row is in its source, counted in `unit`."""
    unit: str = "Row"
    source: str = "The table"
    named: bool = True
    categorical: frozenset[str] = frozenset()
    """The columns that the frame itself declares to be categories."""
    notation: Notation = attrs.Factory(Notation)

    @property
    def rows(self) -> int:
        return len(self.places)

    def name(self, wanted: str) -> str:
        """The column's name here, which may differ from `wanted` in letter case or spacing."""
        if wanted in self.columns:
            return wanted
        matches = [name for name in self.columns if cells.fold(name) == cells.fold(wanted)]
        if len(matches) != 1:
            raise InputError(f"{self.source} lacks a column that is needed. {unknown('column', wanted, self.columns)}")
        return matches[0]

    def __getitem__(self, name: str) -> Array:
        return self.columns[self.name(name)]

    def without(self, names: Iterable[str]) -> "Table":
        dropped = set(map(self.name, names))
        return attrs.evolve(self, columns={name: each for name, each in self.columns.items() if name not in dropped})

    def take(self, rows: Array | slice) -> "Table":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return attrs.evolve(self, columns=columns, places=self.places[rows])

    def error(self, name: str, row: int, problem: str) -> InputError:
        return InputError(f"{self.unit} {self.places[row]}, column {name!r}: {str(self[name][row])[:60]!r} {problem}")

    def kind(self, name: str) -> str:
        """Whether most of the column's cells are of the kind "number", "date" or "categorical"."""
        values = self[name]
        if name in self.categorical or values.dtype.kind == "b":
            return "categorical"
        if values.dtype.kind in "iufM":
            return "date" if values.dtype.kind == "M" else "number"
        texts = [cells.fold(cells.spelling(value)) for value in values[:: 1 + self.rows // _SAMPLE]]
        texts = [text for text in texts if text not in cells.NO_VALUE]
        if not any(map(cells.is_code, texts)):
            for kind, read in (("number", cells.read_number), ("date", cells.read_date)):
                if cells.mostly_readable(texts, read):
                    return kind
        return "categorical"

    def categories(self, name: str) -> tuple[list[str], Array]:
        """The spellings in a column, and each row's position among them."""
        values = self[name]
        if values.dtype.kind != "O":
            distinct, positions = np.unique(values, return_inverse=True)
            return list(map(cells.spelling, distinct)), positions
        items = values.tolist()
        try:
            position = {value: index for index, value in enumerate(dict.fromkeys(items))}
        except TypeError as error:
            raise _CellTypeError(f"In column {name!r}, each argument must be a string or a number: {error}.") from error
        return list(map(cells.spelling, position)), np.fromiter(map(position.__getitem__, items), np.int64, self.rows)

    def numbers(self, name: str) -> Array:
        """The column as float64, with NaN where a value is missing."""
        values = self[name]
        if values.dtype.kind == "M":
            raise self.error(name, 0, "is not a number.")
        numbers = values.astype(float) if values.dtype.kind in "biuf" else self._parse_numbers(name)
        if (infinite := np.isinf(numbers)).any():
            raise self.error(name, int(infinite.argmax()), "is not finite.")
        return numbers

    def days(self, name: str) -> Array:
        """A column of dates as days since 1970, with NaN where one is missing."""
        values = self[name]
        if values.dtype.kind == "M":
            return np.asarray((values.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D"))
        readings, positions = self._readings(name, cells.read_date, "date")
        order = self.notation.date_order = self.notation.date_order or self._shown(readings, cells.read_date)
        return self._settle(name, readings, positions, order, "Say which comes first: date_order 'day' or 'month'.")

    def _parse_numbers(self, name: str) -> Array:
        with suppress(TypeError, ValueError):
            text = "\n".join(items := self[name].tolist())
            if _PLAIN_NUMBERS.fullmatch(text) and ("." not in text or self.notation.decimal == "."):
                return np.array(items, float)
        readings, positions = self._readings(name, cells.read_number, "number")
        mark = self.notation.decimal or self._shown(readings, cells.read_number)
        if mark is None and any(map(_is_ambiguous, readings)) and "," not in "".join(self.categories(name)[0]):
            mark = self.notation.usual_decimal
        self.notation.decimal = mark
        return self._settle(name, readings, positions, mark, "Say which is the decimal mark: decimal '.' or ','.")

    def _readings(
        self, name: str, read: Callable[[str], dict[str, float]], kind: str
    ) -> tuple[list[dict[str, float]], Array]:
        spellings, positions = self.categories(name)
        texts = list(map(cells.fold, spellings))
        readings = [{} if text in cells.NO_VALUE else read(text) for text in texts]
        for position, text in enumerate(texts):
            if not readings[position] and text not in cells.NO_VALUE:
                advice = f"is not a {kind}. Correct it, or when fitting, declare the column 'categorical'."
                raise self.error(name, int((positions == position).argmax()), advice)
        return readings, positions

    def _shown(self, readings: list[dict[str, float]], read: Callable[[str], dict[str, float]]) -> str | None:
        """The convention that a column's cells show or, if they need one and show none, the other columns'."""
        if (own := _most_shown(readings)) or not any(map(_is_ambiguous, readings)):
            return own
        texts = (each for values in self.columns.values() for each in values[:_SAMPLE] if isinstance(each, str))
        return _most_shown([read(cells.fold(text)) for text in set(texts)])

    def _settle(
        self, name: str, readings: list[dict[str, float]], positions: Array, convention: str | None, advice: str
    ) -> Array:
        values = np.full(len(readings), np.nan)
        for position, reading in enumerate(readings):
            fitting = {value for key, value in reading.items() if convention in (None, key)}
            if reading and len(fitting) != 1:
                problem = "can be read in two ways." if fitting else "is spelt unlike the other cells."
                raise self.error(name, int((positions == position).argmax()), f"{problem} {advice}")
            values[position] = fitting.pop() if fitting else np.nan
        return values[positions]


class _CellTypeError(InputError, TypeError):
    """scikit-learn expects a TypeError for a cell such as a dict."""


def _is_ambiguous(reading: dict[str, float]) -> bool:
    return len(set(reading.values())) > 1


def _most_shown(readings: Collection[dict[str, float]]) -> str | None:
    """The convention that most of the cells which fit only one have."""
    only = [next(iter(reading)) for reading in readings if len(reading) == 1]
    return max(sorted(set(only)), key=only.count, default=None)


def as_table(data: Any) -> Table:
    """A pandas, Polars or Arrow frame keeps its column names. An array's columns are x0, x1 and so on."""
    if isinstance(data, Table):
        return data
    try:
        frame = nw.from_native(data, eager_only=True, pass_through=True)
    except DuplicateError as error:
        raise InputError(" ".join(str(error).split())) from error
    if not isinstance(frame, nw.DataFrame):
        array = check_array(data, dtype=None, ensure_all_finite=False)
        columns = {f"x{index}": _plain(column) for index, column in enumerate(array.T)}
        return Table(columns, np.arange(len(array)), named=False)
    named = any(isinstance(name, str) for name in frame.columns)
    series = {str(each.name) if named else f"x{index}": each for index, each in enumerate(frame.iter_columns())}
    # Arrow stores a pandas index as a column, which would leak the order of the rows into the features.
    series = {name: each for name, each in series.items() if not re.fullmatch(r"__index_level_\d+__", name)}
    categorical = frozenset(name for name, each in series.items() if each.dtype in (nw.Categorical, nw.Enum))
    columns = {name: _values(each) for name, each in series.items()}
    return Table(columns, np.arange(len(frame)), named=named, categorical=categorical)


def as_column(data: Any) -> Array:
    """A series, list or array as a NumPy array in which a missing value is None, NaN or NaT."""
    series = nw.from_native(data, series_only=True, pass_through=True)
    return _values(series) if isinstance(series, nw.Series) else np.asarray(data)


def _values(series: Any) -> Array:
    values = series.to_numpy()
    if values.dtype.kind == "O":
        values = np.where(series.is_null().to_numpy(), np.array(None), values)
    return _plain(values)


def _plain(values: Array) -> Array:
    """Objects that are all numbers, or all dates, take NumPy's own type. Text becomes objects."""
    if values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "s"))
    if values.dtype.kind != "O":
        return values.astype(object) if values.dtype.kind in "UT" else values
    kinds = set(map(type, values.tolist())) - {type(None)}
    if kinds and all(issubclass(kind, float | np.floating) for kind in kinds):
        return values.astype(float)
    if kinds == {int}:
        return values.astype(float) if np.equal(values, np.array(None)).any() else np.array(values.tolist())
    if kinds == {date}:
        return values.astype("datetime64[D]")
    return values


def without_columns(data: Any, positions: Collection[int]) -> Any:
    """A frame or array of the same type, less some columns."""
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return frame.drop([frame.columns[position] for position in positions]).to_native()
    return np.delete(data, list(positions), axis=1)
