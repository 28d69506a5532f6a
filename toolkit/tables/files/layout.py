"""Finds the table in a sheet or a text file: the header below any title, and the rows above any totals.

Files that people export hold more than data, and a row of totals would be learnt as one huge example. So empty rows,
repeated headers, and rows that are labelled as totals or hold their column's sum are left out, each with a warning.
A row's place is its line or row number in the file.
"""

import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.tables.cells import fold, is_missing_number, spelling
from karush.toolkit.tables.files.chunk import Chunk, check_names, chunk_rows
from karush.toolkit.tables.parsing.numbers import read_number
from karush.toolkit.tables.table import Table, TableSource

MAX_TITLE_LINES = 50

NumberedRow: TypeAlias = tuple[int, list[Any]]
"""A row's line or row number, and its cells. An empty cell is ""."""

_MAX_FOOTER_ROWS = 5
_SUMMARY_WORD = re.compile(
    r"((grand|sub|overall) ?)?"
    r"(totals?|sum|average|mean|totale|totaal|gesamt(summe)?|summe|somme|suma|razem|итого|合計|合计)"
    r"( general| général| \(.*\))?:?"
)
_MIN_ROWS_SUMMED = 5
_SUM_TOLERANCE = 1e-4
"""A sheet shows rounded cells, but adds up the exact ones."""


class HeaderScore(NamedTuple):
    """How much a row looks like the header. Of two, the greater is the likelier."""

    expected_names: int
    """How many of the expected columns it names."""
    width: int
    """Its cells up to the last filled one."""

    @classmethod
    def of(cls, row: Sequence[Any], folded_expected: set[str]) -> "HeaderScore":
        names = [fold(spelling(cell)) for cell in row]
        width = max((position + 1 for position, name in enumerate(names) if name), default=0)
        return cls(len(folded_expected.intersection(names)), width)


def find_header(scores: Sequence[HeaderScore]) -> int:
    """The position of the first wide row that names most of the expected columns.

    A title that names one is narrow. A row of data that holds such a name comes later.
    """
    best = max(scores, default=HeaderScore(0, 0))
    if not best.width:
        raise InputError("it is empty.")
    least_width = best.width / 2 if best.expected_names else best.width - 1
    return next(
        position
        for position, score in enumerate(scores)
        if score.expected_names == best.expected_names and score.width > least_width
    )


def fold_names(expected: Collection[str]) -> set[str]:
    return set(map(fold, expected)) - {""}


def chunks_of_rows(rows: Iterable[NumberedRow], source: TableSource) -> Iterator[Chunk]:
    """At least one chunk. The first of `rows` is the header."""
    rows = iter(rows)
    header = [cell if isinstance(cell, str) else spelling(cell) for cell in next(rows)[1]]
    check_names(header)
    data_rows = _data_rows(rows, header, source)
    size = chunk_rows(len(header))
    # Some rows are read ahead, so that the footer lies in the last chunk together with rows of data.
    ahead = 2 * _MAX_FOOTER_ROWS
    batch = list(islice(data_rows, size + ahead))
    is_only_chunk = len(batch) < size + ahead
    if is_only_chunk:
        batch = _without_leading_total(batch, source)
    while len(batch) == size + ahead:
        yield _chunk(header, batch[:size], source)
        batch = batch[size:] + list(islice(data_rows, size))
    yield _chunk(header, _without_footer(batch, source, is_only_chunk), source)


def _chunk(header: list[str], rows: list[NumberedRow], source: TableSource) -> Chunk:
    columns = np.array([cells for _, cells in rows], object).reshape(len(rows), len(header)).T
    cells: list[tuple[str, Array]] = list(zip(header, columns, strict=True))
    places = np.array([place for place, _ in rows], int)
    table = Table({name.strip(): column for name, column in cells if name.strip()}, places, source)
    return Chunk(table, cells)


def _data_rows(rows: Iterable[NumberedRow], header: list[str], source: TableSource) -> Iterator[NumberedRow]:
    """The rows that hold data, all of one width. A blank line is no row, unless the table has one column."""
    width = len(header)
    left_out = _LeftOutRows()
    totals_that_are_names = set()
    for place, cells in rows:
        if not any(map(_is_filled, cells)):
            if len(cells) > 1 or width == 1:
                left_out.add(place, "all of its cells are empty")
            continue
        if cells[-1] == header[-1] and _repeats_header(cells, header):
            left_out.add(place, "it repeats the header")
            continue
        if str(cells[0])[-len("total") :].lower() == "total":
            if cells[0] not in totals_that_are_names and _is_subtotal(cells):
                left_out.add(place, "it sums up rows")
                continue
            totals_that_are_names.add(cells[0])
        if len(cells) == width:
            yield place, cells
        elif len(cells) < width or any(map(_is_filled, cells[width:])):
            raise InputError(f"{source.row_word.lower()} {place} has {len(cells)} fields, but the header has {width}.")
        else:
            yield place, cells[:width]
    left_out.warn(source)


class _LeftOutRows:
    """Gathers rows by their reason, so that each reason gets one warning however long the file is."""

    def __init__(self) -> None:
        self._first_places: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def add(self, place: int, reason: str) -> None:
        self._first_places.setdefault(reason, place)
        self._counts[reason] += 1

    def warn(self, source: TableSource) -> None:
        for reason, place in self._first_places.items():
            where = f"{source.describe_place(place)} of {source.name}"
            warnings.warn(f"{where} is left out, as {reason} ({self._counts[reason]:,} such).", stacklevel=3)


def _repeats_header(row: list[Any], header: list[str]) -> bool:
    """As where files were joined, each with its byte-order mark. A single name could also be a value."""
    first = str(row[0]).removeprefix("\ufeff").strip('"')
    return [first, *row[1:]] == header and sum(map(_is_filled, header)) > 1


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _without_footer(rows: list[NumberedRow], source: TableSource, are_all_rows: bool) -> list[NumberedRow]:
    cells = [row for _, row in rows]
    end = len(rows)
    while end > max(len(rows) - _MAX_FOOTER_ROWS, 1):
        *above, last = cells[:end]
        if not (_is_labelled_summary(last, above) or (are_all_rows and _holds_a_sum(last, above))):
            break
        end -= 1
        _warn_of_summary(rows[end][0], source)
    return rows[:end]


def _without_leading_total(rows: list[NumberedRow], source: TableSource) -> list[NumberedRow]:
    """Statistical tables often put the total first. There it needs both its label and a true sum."""
    if not rows:
        return rows
    first, *below = (cells for _, cells in rows)
    if not (_is_labelled_summary(first, below) and _holds_a_sum(first, below)):
        return rows
    _warn_of_summary(rows[0][0], source)
    return rows[1:]


def _warn_of_summary(place: int, source: TableSource) -> None:
    warnings.warn(f"{source.describe_place(place)} of {source.name} is left out, as it sums up rows.", stacklevel=2)


def _is_subtotal(row: list[Any]) -> bool:
    """Among the data, where a plain "Total" could be a category, such a row must also have an empty cell."""
    could_be_a_category = fold(row[0]) == "total" and "" not in row
    return not could_be_a_category and _is_labelled_summary(row, others=[])


def _is_labelled_summary(row: list[Any], others: list[list[Any]]) -> bool:
    """Whether it has only numbers and one word such as "Total", which is no value of its column."""
    words = [
        (position, cell)
        for position, cell in enumerate(row)
        if not is_missing_number(cell) and not read_number(cell).is_number
    ]
    if len(words) != 1:
        return False
    ((position, word),) = words
    return bool(_SUMMARY_WORD.fullmatch(fold(word))) and all(other[position] != word for other in others)


def _holds_a_sum(row: list[Any], others: list[list[Any]]) -> bool:
    """Whether some cell is the sum of its column, and so far above each other cell that this is no chance."""
    return any(
        _is_sum(cell, (other[position] for other in others), decimal)
        for position, cell in enumerate(row)
        for decimal in ".,"
    )


def _is_sum(total_cell: Any, cells: Iterable[Any], decimal: str) -> bool:
    total = read_number(total_cell).under(decimal)
    if not math.isfinite(total) or total == 0:
        return False
    terms = []
    for cell in filter(_is_filled, cells):
        term = read_number(cell).under(decimal)
        if not abs(term) < abs(total) / 2:
            return False
        terms.append(term)
    has_enough_terms = len(terms) - terms.count(0) >= _MIN_ROWS_SUMMED
    return has_enough_terms and math.isclose(sum(terms), total, rel_tol=_SUM_TOLERANCE)
