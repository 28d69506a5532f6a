"""`Table`: named columns as their source holds them, which can say where each cell came from.

Cells stay unparsed, because what "1.250" means depends on the format that a fit saved. Each row keeps its place, which
is its line or row number, so that an error can point at it. A large source is read as several tables, called parts.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice, unknown
from karush.toolkit.tables import coded
from karush.toolkit.tables.cells import fold, spelling

PART_CELLS = 2**21
"""A larger table is encoded a part at a time, so that memory stays level."""

_QUOTED_CHARACTERS = 60


@attrs.frozen
class Notation:
    """How the user says that a file spells numbers and dates. It comes before what the cells or a fit say.

    Args:
        decimal: The decimal mark, "." or ",".
        date_order: Which of "day" and "month" comes first in 01/02/2024.

    Example:
        >>> Notation(decimal=",")
        Notation(decimal=',', date_order=None)
    """

    decimal: str | None = None
    date_order: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.decimal is not None:
            check_choice("decimal mark", self.decimal, (".", ","))
        if self.date_order is not None:
            check_choice("date order", self.date_order, ("day", "month"))


@attrs.define(eq=False)
class TableSource:
    """What all parts of one file or frame share."""

    name: str = "The table"
    notation: Notation = Notation()
    separator: str = ","
    row_word: str = "Row"
    """What a message calls a place: "Row" or "Line"."""
    files: tuple[tuple[int, str], ...] = ()
    """For a folder, the first place in each of its files."""
    conventions: dict[str, str] = attrs.Factory(dict)
    """The decimal mark or date order that each column has been read with, to which its later parts must keep."""

    def describe_place(self, place: int) -> str:
        for start, file in reversed(self.files):
            if start <= place:
                return f"{self.row_word} {place - start} of {file}"
        return f"{self.row_word} {place}"


@attrs.frozen(eq=False)
class Table:
    """Named columns of equal length. `as_table` makes one from a frame, and `TableFile` from a file.

    A name matches in any letter case or spacing.

    Example:
        >>> table = Table.of({"Age": np.array([30, 41, 52])})
        >>> table.take(slice(1, None))["age"].tolist()
        [41, 52]
    """

    columns: Mapping[str, coded.TableColumn]
    places: Array
    """The line or row of each row in its source."""
    source: TableSource = attrs.Factory(TableSource)
    named: bool = True
    """False if the names x0, x1 and so on were made up for an array."""
    categorical: frozenset[str] = frozenset()
    """The columns that the frame itself declares to be categories."""
    weights: Array | None = None
    """How much each row matters."""
    counts: Array | None = None
    """How many observations each row stands for."""
    parsed: dict[str, Array] = attrs.Factory(dict)
    """Columns of text that an encoder has read as numbers already, under its names for them."""
    labels: Array | None = None
    """Each row's label, at a fit. It only shows that two rows with equal cells are no copies."""

    @classmethod
    def of(cls, columns: dict[str, Array]) -> Self:
        rows = len(next(iter(columns.values())))
        return cls(dict(columns), np.arange(rows))

    @property
    def rows(self) -> int:
        return len(self.places)

    def name(self, wanted: str) -> str:
        """The column's name here, which may differ from `wanted` in letter case or spacing."""
        if wanted in self.columns:
            return wanted
        matches = self._names_by_folded.get(fold(wanted), [])
        if len(matches) != 1:
            cause = unknown("column", wanted, self.columns)
            raise InputError(f"{self.source.name} lacks a column that is needed. {cause}")
        return matches[0]

    def column(self, name: str) -> coded.TableColumn:
        return self.columns[self.name(name)]

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self.column(name))

    def without(self, names: Iterable[str]) -> "Table":
        dropped = set(map(self.name, names))
        kept = {name: column for name, column in self.columns.items() if name not in dropped}
        return attrs.evolve(self, columns=kept)

    def take(self, rows: Array | slice) -> "Table":
        return attrs.evolve(
            self,
            columns={name: column[rows] for name, column in self.columns.items()},
            places=self.places[rows],
            weights=None if self.weights is None else self.weights[rows],
            counts=None if self.counts is None else self.counts[rows],
            parsed={name: values[rows] for name, values in self.parsed.items()},
            labels=None if self.labels is None else self.labels[rows],
        )

    def part_slices(self) -> list[slice]:
        """At least one slice, which together cover the rows in parts of a bounded size."""
        size = part_rows(len(self.columns))
        return [slice(start, start + size) for start in range(0, max(self.rows, 1), size)]

    def parts(self) -> Iterator["Table"]:
        slices = self.part_slices()
        return iter([self]) if len(slices) == 1 else map(self.take, slices)

    def row_counts(self) -> Array:
        return np.ones(self.rows) if self.counts is None else self.counts

    def row_masses(self) -> Array:
        """Each row's share in an average, up to a factor: its count times its weight."""
        return self.row_counts() if self.weights is None else self.row_counts() * self.weights

    def distinct(self, name: str) -> tuple[Array, Array]:
        """The distinct cells of a column, and each row's position among them."""
        try:
            return coded.distinct(self.column(name))
        except TypeError as error:
            # scikit-learn's checks look for the words from "argument" on.
            raise _CellTypeError(
                f"The column {name!r} holds lists or records ({error}). Split it into columns, or leave it out: "
                "each cell of the argument must be a string or a number."
            ) from error

    def spellings(self, name: str) -> tuple[list[str], Array]:
        """`distinct`, with the cells as text."""
        cells, positions = self.distinct(name)
        return list(map(spelling, cells)), positions

    def error(self, name: str, rows: Array, problem: str) -> InputError:
        """The error that names the place and the value of the first of `rows`, which is a mask."""
        row = int(rows.argmax())
        cell = np.asarray(self.column(name)[row : row + 1])[0]
        text = "" if cell is None else str(cell)[:_QUOTED_CHARACTERS]
        return InputError(f"{self.source.describe_place(self.places[row])}, column {name!r}: {text!r} {problem}")

    @cached_property
    def _names_by_folded(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(fold(name), []).append(name)
        return names


class _CellTypeError(InputError, TypeError):
    """scikit-learn expects a TypeError for a cell such as a dict."""


def part_rows(columns: int) -> int:
    return 1 + PART_CELLS // max(columns, 1)


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Parts of one source, one after another."""
    first = tables[0]
    if len(tables) == 1:
        return first
    labels = [np.asarray(table.labels) for table in tables]
    return attrs.evolve(
        first,
        columns={name: coded.concatenate([table.columns[name] for table in tables]) for name in first.columns},
        places=np.concatenate([table.places for table in tables]),
        weights=None if first.weights is None else np.concatenate([np.asarray(table.weights) for table in tables]),
        counts=None if first.counts is None else np.concatenate([table.row_counts() for table in tables]),
        parsed={},
        labels=None if first.labels is None else np.asarray(coded.concatenate(labels)),
    )
