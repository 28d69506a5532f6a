"""Writes chunks of rows, with new columns beside them, as CSV or Parquet."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from karush.core.arrays import Array
from karush.core.storage import replacing
from karush.toolkit.tables.cells import fold, read_number
from karush.toolkit.tables.reading import Chunk, is_parquet
from karush.toolkit.terminal import printable

Extended: TypeAlias = tuple[Chunk, Mapping[str, Array]]
"""Rows to copy as they are, and the columns to add."""


def is_table(path: Path) -> bool:
    return is_parquet(path) or bool(re.search(r"(\.(csv|tsv|txt)(\.(gz|bz2|zst))?|^[^.]*)$", path.name.lower()))


def write_chunks(chunks: Iterable[Extended], path: Path | None) -> None:
    """The file appears only when it is whole. With no `path`, CSV goes to standard output."""
    if path is None:
        _write_csv(chunks, sys.stdout)
        return
    with replacing(path) as temporary:
        if is_parquet(path):
            _write_parquet(chunks, temporary)
        else:
            with io.TextIOWrapper(pa.output_stream(temporary), "utf-8", newline="") as file:
                _write_csv(chunks, file, "\t" if ".tsv" in path.name.lower() else None)


def _write_parquet(chunks: Iterable[Extended], path: Path) -> None:
    tables = map(_as_arrow, chunks)
    first = next(tables)
    with parquet.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _as_arrow(extended: Extended) -> Any:
    chunk, added = extended
    columns = [*chunk.cells, *added.items()]
    arrays = [
        pa.array(values, pa.string() if values.dtype == object else None, from_pandas=True)
        if isinstance(values, np.ndarray)
        else values
        for _, values in columns
    ]
    return pa.table(
        arrays, [name or f"column {place + 1}" for place, (name, _) in enumerate(columns)], metadata=chunk.metadata
    )


def _write_csv(chunks: Iterable[Extended], file: TextIO, separator: str | None = None) -> None:
    writer, mark = None, "."
    for chunk, added in chunks:
        rows: list[Iterable[Iterable[Any]]] = []
        if writer is None:
            writer = csv.writer(file, delimiter=separator or chunk.separator, lineterminator="\n")
            mark = chunk.table.notation.decimal or "."
            rows.append([[*(name for name, _ in chunk.cells), *map(_as_text, added)]])
        copied = [each.tolist() if isinstance(each, np.ndarray) else each.to_pylist() for _, each in chunk.cells]
        rows.append(zip(*copied, *(_composed(values, mark) for values in added.values()), strict=True))
        writer.writerows(_for_terminal(chain(*rows)) if file.isatty() else chain(*rows))


def _composed(values: Array, mark: str) -> list[Any]:
    if values.dtype.kind == "f":
        return ["" if text == "nan" else text.replace(".", mark) for text in values.astype(str).tolist()]
    cells = values.tolist()
    safe = {cell: _as_text(cell) if isinstance(cell, str) else cell for cell in set(cells)}
    return [safe[cell] for cell in cells]


def _as_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    runs = len(text) > 1 and text.lstrip().startswith(("=", "+", "-", "@")) and not read_number(fold(text))
    return f"'{text}" if runs else text


def _for_terminal(rows: Iterable[Iterable[Any]]) -> Iterator[list[Any]]:
    return ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
