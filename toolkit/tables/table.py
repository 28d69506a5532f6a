"""Named columns from any frame, array or file, and their values as numbers, dates or categories."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import attrs
import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from narwhals.exceptions import DuplicateError
from scipy import sparse
from sklearn.utils import check_array

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice, unknown
from karush.toolkit.tables import cells, coded

PART_CELLS = 2**21
"""A larger table is encoded a part at a time."""

_SAMPLE, _FEW_COLUMNS = 2000, 8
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
    columns: dict[str, Any]
    """Arrays, or the smaller forms in `coded`."""
    places: Array
    """Where each row is in its source, counted in `unit`."""
    unit: str = "Row"
    source: str = "The table"
    named: bool = True
    categorical: frozenset[str] = frozenset()
    """The columns that the frame itself declares to be categories."""
    notation: Notation = attrs.Factory(Notation)
    files: tuple[tuple[int, str], ...] = ()
    """For a folder, the first place in each of its files."""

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
        return np.asarray(self.columns[self.name(name)])

    def without(self, names: Iterable[str]) -> "Table":
        dropped = set(map(self.name, names))
        return attrs.evolve(self, columns={name: each for name, each in self.columns.items() if name not in dropped})

    def take(self, rows: Array | slice) -> "Table":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return attrs.evolve(self, columns=columns, places=self.places[rows])

    def parts(self) -> Iterator[slice]:
        """At least one slice, which together cover the rows."""
        size = part_rows(len(self.columns))
        return (slice(start, start + size) for start in range(0, max(self.rows, 1), size))

    def error(self, name: str, row: int, problem: str) -> InputError:
        place = self.places[row]
        first, file = max((each for each in self.files if each[0] <= place), default=(0, ""))
        where = f"{self.unit} {place - first}{f' of {file}' * bool(file)}, column {name!r}"
        return InputError(f"{where}: {str(self[name][row])[:60]!r} {problem}")

    def kind(self, name: str) -> str:
        """Whether most of the column's cells are of the kind "number", "date" or "categorical"."""
        values = self.columns[self.name(name)]
        if name in self.categorical or values.dtype.kind == "b":
            return "categorical"
        if values.dtype.kind in "iufM":
            return "date" if values.dtype.kind == "M" else "number"
        sample = Table({name: values}, self.places).take(slice(None, None, 1 + self.rows // _SAMPLE))
        spellings, positions = sample.categories(name)
        texts: Counter[str] = Counter()
        for text, count in zip(map(cells.fold, spellings), np.bincount(positions).tolist(), strict=True):
            if text not in cells.NO_VALUE:
                texts[text] += count
        if not any(map(cells.is_code, texts)):
            for kind, read in (("number", cells.read_number), ("date", cells.read_date)):
                if cells.mostly_readable(texts, read):
                    return kind
        return "categorical"

    def categories(self, name: str) -> tuple[list[str], Array]:
        """The spellings in a column, and each row's position among them."""
        try:
            values, positions = coded.distinct(self.columns[self.name(name)])
        except TypeError as error:
            raise _CellTypeError(f"In column {name!r}, each argument must be a string or a number: {error}.") from error
        return list(map(cells.spelling, values)), positions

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
        texts = (each for own in self.columns.values() for each in np.asarray(own[:_SAMPLE]) if isinstance(each, str))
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


def part_rows(columns: int) -> int:
    return 1 + PART_CELLS // max(columns, 1)


def joined(tables: Sequence[Table]) -> Table:
    """Tables from one source, one after another."""
    if len(tables) == 1:
        return tables[0]
    columns = {name: coded.concatenate([table.columns[name] for table in tables]) for name in tables[0].columns}
    return attrs.evolve(tables[0], columns=columns, places=np.concatenate([table.places for table in tables]))


def as_table(data: Any) -> Table:
    """A pandas, Polars or Arrow frame keeps its column names. An array's columns are x0, x1 and so on."""
    if isinstance(data, Table):
        return data
    try:
        frame = nw.from_native(data, eager_only=True, pass_through=True)
    except DuplicateError as error:
        raise InputError(" ".join(str(error).split())) from error
    if not isinstance(frame, nw.DataFrame):
        return _from_array(check_array(data, accept_sparse="csc", dtype=None, ensure_all_finite=False))
    schema = frame.schema
    named, floats = any(isinstance(name, str) for name in schema), _float_columns(frame, schema)
    # Arrow stores a pandas index as a column, which would leak the order of the rows into the features.
    names = {
        own: str(own) if named else f"x{index}"
        for index, own in enumerate(schema)
        if not re.fullmatch(r"__index_level_\d+__", str(own))
    }
    categorical = frozenset(name for own, name in names.items() if isinstance(schema[own], nw.Categorical | nw.Enum))
    columns = {name: floats[own] if own in floats else _column(frame.get_column(own)) for own, name in names.items()}
    return Table(columns, np.arange(len(frame)), named=named, categorical=categorical)


def _from_array(array: Any) -> Table:
    if sparse.issparse(array) and array.shape[0] <= part_rows(array.shape[1]):
        array = array.toarray()
    columns: Iterable[Any] = coded.sparse_columns(array) if sparse.issparse(array) else map(_plain, array.T)
    return Table({f"x{index}": each for index, each in enumerate(columns)}, np.arange(array.shape[0]), named=False)


def _float_columns(frame: Any, schema: Any) -> dict[str, Array]:
    """For a few rows, a frame takes longer to hand out its columns one by one than to copy them all."""
    found: dict[str, Array] = {}
    for kind in (nw.Float32, nw.Float64) if len(frame) <= _SAMPLE else ():
        places = [place for place, own in enumerate(schema.values()) if isinstance(own, kind)]
        if len(places) > _FEW_COLUMNS and (block := (chosen := frame[:, places]).to_numpy()).dtype.kind == "f":
            found |= zip(chosen.columns, block.T, strict=True)
    return found


def _column(series: Any) -> Any:
    if len(series) > _SAMPLE and series.dtype in (nw.String, nw.Categorical, nw.Enum):
        # A column of objects may only begin with text.
        with suppress(pa.ArrowException, UnicodeError):
            return coded.Coded.of(series.to_arrow()) or _values(series)
    return _values(series)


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
    if sparse.issparse(data):
        return data.tocsr()[:, np.delete(np.arange(data.shape[1]), list(positions))]
    return np.delete(data, list(positions), axis=1)
