"""Reads the sheet of an Excel workbook that holds the table. A sheet is in memory as a whole."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import attrs
import fastexcel
import numpy as np

from karush.core.arrays import MAX_EXACT_INTEGER, Array
from karush.core.errors import InputError
from karush.toolkit.tables.files.chunk import Chunk
from karush.toolkit.tables.files.layout import MAX_TITLE_LINES, HeaderScore, chunks_of_rows, find_header, fold_names
from karush.toolkit.tables.frames import narrow_type
from karush.toolkit.tables.table import Notation, TableSource

MAX_UNPACKED_BYTES = 2**30
MAX_SHEET_CELLS = 2**24

_FILLED_REFERENCE = re.compile(rb'\sr="([A-Za-z]*)([0-9]+)"[^<>]*(?<!/)>')
"""In a sheet's XML, the column letters and row number of an element that is not empty, as in <c r="B7">."""
_BLOCK_BYTES = 2**24
_DAMAGE = (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_DAY_OF_A_BARE_TIME = "1899-12-31 "
"""Excel counts days from here, so a time with no date comes as text that starts so."""


def read_workbook(path: Path, expected: Collection[str], notation: Notation) -> Iterator[Chunk]:
    try:
        _check_size(path)
        workbook = fastexcel.read_excel(path)
        sheet, titles = _find_table(workbook, expected, path.name)
        rows = _sheet_rows(workbook, sheet)
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"it is damaged, locked or no workbook ({cause}).") from error
    numbered = enumerate(rows[titles:], start=titles + 1)
    for chunk in chunks_of_rows(numbered, TableSource(path.name, notation)):
        columns = {name: _with_own_type(np.asarray(column)) for name, column in chunk.table.columns.items()}
        yield attrs.evolve(chunk, table=attrs.evolve(chunk.table, columns=columns))


def _check_size(path: Path) -> None:
    """fastexcel allocates the whole rectangle up to a sheet's farthest cell, and ends the process if it cannot."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV or Parquet.")
        for name in archive.namelist():
            if "worksheets/" in name:
                with archive.open(name) as sheet:
                    if _cells_spanned(sheet) > MAX_SHEET_CELLS:
                        raise InputError(f"a sheet spans over {MAX_SHEET_CELLS:,} cells. Save it as CSV or Parquet.")


def _cells_spanned(sheet: IO[bytes]) -> int:
    rows = 0
    column_names: set[bytes] = set()
    for block in iter(partial(sheet.read, _BLOCK_BYTES), b""):
        references = _FILLED_REFERENCE.findall(block)
        column_names.update(letters for letters, _ in references)
        rows = max(rows, max((int(digits) for _, digits in references), default=0))
    return rows * max(map(_column_number, column_names), default=0)


def _column_number(letters: bytes) -> int:
    """A is 1, Z is 26 and AA is 27."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + letter - ord("A") + 1
    return number


def _find_table(workbook: fastexcel.ExcelReader, expected: Collection[str], file_name: str) -> tuple[str, int]:
    """The first sheet that names most of the expected columns, and the number of its rows above the header."""
    names = fold_names(expected)
    scores = {}
    for sheet in workbook.sheet_names:
        rows = list(zip(*_load_columns(workbook, sheet, "string", MAX_TITLE_LINES), strict=True))
        if rows:
            scores[sheet] = [HeaderScore.of(row, names) for row in rows]
    if not scores:
        raise InputError("it is empty.")
    most = max(max(sheet_scores).expected_names for sheet_scores in scores.values())
    sheet, *others = (name for name, sheet_scores in scores.items() if max(sheet_scores).expected_names == most)
    if others:
        warnings.warn(f"Only the sheet {sheet!r} of {file_name} is read, and not {others[0]!r}.", stacklevel=2)
    return sheet, find_header(scores[sheet])


def _sheet_rows(workbook: fastexcel.ExcelReader, sheet: str) -> list[list[Any]]:
    """Numbers as numbers, and every other cell as text.

    fastexcel gives a column one type. As text it rounds numbers, and as floats it also parses text such as 01234.
    As booleans it leaves out exactly the text, so the three together tell what each cell is.
    """
    texts = _load_columns(workbook, sheet, "string")
    numbers = _load_columns(workbook, sheet, "float")
    flags = _load_columns(workbook, sheet, "boolean")
    columns = [list(map(_cell, *column)) for column in zip(texts, numbers, flags, strict=True)]
    return list(map(list, zip(*columns, strict=True)))


def _load_columns(
    workbook: fastexcel.ExcelReader, sheet: str, dtype: Literal["string", "float", "boolean"], rows: int | None = None
) -> Iterator[list[Any]]:
    batch = workbook.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=rows, dtypes=dtype).to_arrow()
    return (column.to_pylist() for column in batch.columns)


def _cell(text: str | None, number: float | None, flag: bool | None) -> str | int | float:
    if text is None:
        return ""
    if number is None or flag is None or text in ("true", "false"):
        return text.removeprefix(_DAY_OF_A_BARE_TIME)
    return int(number) if number.is_integer() and abs(number) < MAX_EXACT_INTEGER else number


def _with_own_type(cells: Array) -> Array:
    return narrow_type(np.where(cells == "", np.array(None), cells))
