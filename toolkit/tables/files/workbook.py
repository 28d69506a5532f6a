"""Reads the sheet of an Excel workbook that holds the table. A sheet is in memory as a whole."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import attrs
import fastexcel
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.tables.files.chunk import Chunk
from karush.toolkit.tables.files.layout import MAX_TITLE_LINES, HeaderMerit, chunks_of_rows, find_header, fold_names
from karush.toolkit.tables.frames import EXACT_FLOAT_LIMIT, narrow_type
from karush.toolkit.tables.table import Notation, TableSource

MAX_UNPACKED_BYTES = 2**30

_DAY_OF_A_BARE_TIME = "1899-12-31 "


def read_workbook(path: Path, expected: Collection[str], notation: Notation) -> Iterator[Chunk]:
    try:
        _check_size(path)
        workbook = fastexcel.read_excel(path)
        sheet, titles = _find_table(workbook, expected, path.name)
        rows = _sheet_rows(workbook, sheet)
    except (fastexcel.FastExcelError, zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"it is damaged, locked or no workbook ({str(error).splitlines()[0]}).") from error
    numbered = enumerate(rows[titles:], start=titles + 1)
    for chunk in chunks_of_rows(numbered, TableSource(path.name, notation)):
        columns = {name: _with_own_type(np.asarray(column)) for name, column in chunk.table.columns.items()}
        yield attrs.evolve(chunk, table=attrs.evolve(chunk.table, columns=columns))


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV or Parquet.")


def _find_table(workbook: fastexcel.ExcelReader, expected: Collection[str], file_name: str) -> tuple[str, int]:
    """The first sheet that names most of the expected columns, and the number of its rows above the header."""
    names = fold_names(expected)
    merits = {}
    for sheet in workbook.sheet_names:
        rows = _sheet_rows(workbook, sheet, MAX_TITLE_LINES)
        if rows:
            merits[sheet] = [HeaderMerit.of(row, names) for row in rows]
    if not merits:
        raise InputError("it is empty.")
    most = max(max(sheet_merits).expected_names for sheet_merits in merits.values())
    sheet, *others = (name for name, sheet_merits in merits.items() if max(sheet_merits).expected_names == most)
    if others:
        warnings.warn(f"Only the sheet {sheet!r} of {file_name} is read, and not {others[0]!r}.", stacklevel=2)
    return sheet, find_header(merits[sheet])


def _sheet_rows(workbook: fastexcel.ExcelReader, sheet: str, most: int | None = None) -> list[list[Any]]:
    """Numbers as numbers, and every other cell as text."""
    options: dict[str, Any] = {"header_row": None, "skip_rows": 0, "n_rows": most, "eager": True}
    texts = workbook.load_sheet(sheet, dtypes="string", **options)
    numbers = workbook.load_sheet(sheet, dtypes="float", **options)
    columns = [
        list(map(_cell, text_column.to_pylist(), number_column.to_pylist()))
        for text_column, number_column in zip(texts.columns, numbers.columns, strict=True)
    ]
    return list(map(list, zip(*columns, strict=True)))


def _cell(text: str | None, number: float | None) -> str | int | float:
    """fastexcel rounds a number to nine decimals as text, and reads the text 01234 as a number. So both are needed."""
    if text is None:
        return ""
    if number is None or text != f"{number:.9f}".rstrip("0").rstrip("."):
        return text.removeprefix(_DAY_OF_A_BARE_TIME)
    return int(number) if number.is_integer() and abs(number) < EXACT_FLOAT_LIMIT else number


def _with_own_type(cells: Array) -> Array:
    return narrow_type(np.where(cells == "", np.array(None), cells))
