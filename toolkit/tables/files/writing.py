"""Writes chunks of rows, with new columns beside them, as CSV or Parquet. Cells that were read are copied unchanged.

New text that a spreadsheet would run as a formula is escaped, and new numbers take the decimal mark of the source.
"""

import csv
import io
import re
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import attrs
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from karush.core.arrays import Array
from karush.core.storage import replacing
from karush.toolkit.tables.files.chunk import Chunk
from karush.toolkit.tables.files.parquet import is_parquet
from karush.toolkit.tables.parsing.numbers import read_number
from karush.toolkit.tables.table import TableSource
from karush.toolkit.terminal import printable

ExtendedChunk: TypeAlias = tuple[Chunk, Mapping[str, Array]]
"""Rows to copy as they are, and the columns to add."""

_TEXT_TABLE_NAME = re.compile(r"(\.(csv|tsv|txt)(\.(gz|bz2|zst))?|^[^.]*)$")
_FORMULA_STARTS = ("=", "+", "-", "@")


def is_table(path: Path) -> bool:
    """Whether `write_chunks` can write a file of this name.

    Example:
        >>> is_table(Path("out.csv.gz")), is_table(Path("model.karush"))
        (True, False)
    """
    return is_parquet(path) or bool(_TEXT_TABLE_NAME.search(path.name.lower()))


def write_chunks(chunks: Iterable[ExtendedChunk], path: Path | None) -> None:
    """Write rows with new columns beside them. The file appears only when it is whole.

    Args:
        chunks: At least one pair of a chunk and the columns to add to it.
        path: A Parquet or CSV file. With None, CSV goes to standard output.

    Example:
        >>> from karush.toolkit.tables import Table
        >>> names = np.array(["Ada", "Alan"], object)
        >>> write_chunks([(Chunk(Table.of({"name": names}), [("name", names)]), {"score": np.array([0.5, 1])})], None)
        name,score
        Ada,0.5
        Alan,1.0
    """
    if path is None:
        _write_csv(chunks, sys.stdout)
        return
    with replacing(path) as temporary:
        if is_parquet(path):
            _write_parquet(chunks, temporary)
        else:
            with io.TextIOWrapper(pa.output_stream(temporary), "utf-8", newline="") as file:
                _write_csv(chunks, file, "\t" if ".tsv" in path.name.lower() else None)


def fill_cells(chunk: Chunk, name: str, rows: Array, values: Array) -> Chunk:
    """The chunk with some cells of one column replaced, for `write_chunks`. The others stay as they were written.

    Args:
        chunk: Some rows of a file.
        name: The column, as the chunk's table names it.
        rows: A mask of the cells to replace.
        values: One for each of those cells.

    Example:
        >>> from karush.toolkit.tables import Table
        >>> ages = np.array(["036", ""], object)
        >>> chunk = Chunk(Table.of({"age": ages}), [("age", ages)])
        >>> write_chunks([(fill_cells(chunk, "age", ages == "", np.array([41])), {})], None)
        age
        036
        41
    """
    cells = list(chunk.cells)
    position = next(position for position, (header, _) in enumerate(cells) if name in (header, header.strip()))
    header, column = cells[position]
    if isinstance(column, np.ndarray):
        column = column.copy()
        column[rows] = list(map(str, _composed_cells(values, _decimal_mark(chunk.table.source))))
        cells[position] = header, column
        return attrs.evolve(chunk, cells=cells)
    assert chunk.schema is not None
    field = chunk.schema.field(position)
    new_cells = pa.array(values, from_pandas=True)
    # A column with no value has no type either, and categories that a dictionary lacks are new to it.
    own_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_null(own_type):
        own_type = pa.float64() if values.dtype.kind in "iuf" else new_cells.type
    if pa.types.is_integer(own_type) and values.dtype.kind == "f":
        new_cells = pa.array(values.round())
    joined = pa.concat_arrays([*column.cast(own_type).chunks, new_cells.cast(own_type, safe=False)])
    filled = joined.take(np.where(rows, len(rows) + np.cumsum(rows) - 1, np.arange(len(rows))))
    if pa.types.is_dictionary(field.type):
        filled = filled.dictionary_encode().cast(field.type)
    cells[position] = header, pa.chunked_array([filled])
    return attrs.evolve(chunk, cells=cells, schema=chunk.schema.set(position, field.with_type(filled.type)))


def _write_parquet(chunks: Iterable[ExtendedChunk], path: Path) -> None:
    tables = (_as_arrow(chunk, added) for chunk, added in chunks)
    first = next(tables)
    with parquet.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _as_arrow(chunk: Chunk, added: Mapping[str, Array]) -> pa.Table:
    if chunk.schema is None:
        arrays = [pa.array(map(str, cells), pa.string()) for _, cells in chunk.cells]
    else:
        arrays = [cells.cast(field.type) for (_, cells), field in zip(chunk.cells, chunk.schema, strict=True)]  # type: ignore[union-attr]
    for values in added.values():
        if values.dtype == object:
            arrays.append(pa.array([None if value is None else str(value) for value in values], pa.string()))
        else:
            arrays.append(pa.array(values, from_pandas=True))
    names = [name or f"column {position}" for position, (name, _) in enumerate(chunk.cells, start=1)]
    return pa.table(arrays, [*names, *added], metadata=None if chunk.schema is None else chunk.schema.metadata)


class _NewlineEnds:
    """The `csv` module quotes a carriage return only if its lines end in one, so that is added and taken off again."""

    TERMINATOR = "\r\n"

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._is_terminal = file.isatty()

    def write(self, line: str) -> None:
        line = line.removesuffix(self.TERMINATOR)
        self._file.write((printable(line) if self._is_terminal else line) + "\n")


def _write_csv(chunks: Iterable[ExtendedChunk], file: TextIO, separator: str | None = None) -> None:
    chunks = iter(chunks)
    first_chunk, first_added = next(chunks)
    source = first_chunk.table.source
    decimal = _decimal_mark(source)
    writer = csv.writer(
        _NewlineEnds(file), delimiter=separator or source.separator, lineterminator=_NewlineEnds.TERMINATOR
    )
    writer.writerow([*(name for name, _ in first_chunk.cells), *map(_escape_formula, first_added)])
    for chunk, added in chain([(first_chunk, first_added)], chunks):
        copied = [_copied_cells(cells) for _, cells in chunk.cells]
        composed = [_composed_cells(values, decimal) for values in added.values()]
        writer.writerows(zip(*copied, *composed, strict=True))


def _decimal_mark(source: TableSource) -> str:
    return source.notation.decimal or ("," if "," in source.conventions.values() else ".")


def _copied_cells(cells: Array | pa.ChunkedArray) -> list[Any]:
    """Python has no type for float32, nanoseconds or the year 10000, so Arrow spells those."""
    if isinstance(cells, np.ndarray):
        return list(cells)
    if pa.types.is_float32(cells.type) or (pa.types.is_temporal(cells.type) and "[ns" in str(cells.type)):
        cells = cells.cast(pa.string())
    try:
        return list(cells.to_pylist())
    except (OverflowError, ValueError):
        return list(cells.cast(pa.string()).to_pylist())


def _composed_cells(values: Array, decimal: str) -> list[Any]:
    if values.dtype.kind == "f":
        return ["" if text == "nan" else text.replace(".", decimal) for text in values.astype(str).tolist()]
    cells = values.tolist()
    escaped = {cell: _escape_formula(cell) if isinstance(cell, str) else cell for cell in set(cells)}
    return [escaped[cell] for cell in cells]


def _escape_formula(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    would_run = len(text) > 1 and text.lstrip().startswith(_FORMULA_STARTS) and not read_number(text).is_number
    return f"'{text}" if would_run else text
