"""Reads CSV files, Parquet files and folders of them, a chunk of rows at a time."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import attrs
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from karush.core.errors import InputError
from karush.toolkit.tables.cells import fold
from karush.toolkit.tables.table import Notation, Table, as_table, joined, part_rows

CHUNK_CELLS = 100_000
MAX_TITLE_LINES = 50
_PARQUET_CHUNKS = 5
"""How many times larger a chunk of Parquet is, as its cells are no Python objects."""
_SEPARATORS = ",;\t|"


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


@attrs.frozen(eq=False)
class Chunk:
    """Some rows: each column's name and `cells` as the file has them, and a `table` for a model to read."""

    cells: list[tuple[str, Any]]
    table: Table
    separator: str = ","
    metadata: Any = None
    """A Parquet file's, which may describe a pandas index."""


class TableFile:
    """A file's rows in parts of a bounded size, which can be gone through many times.

    In a CSV file, the header is the line that names most of the `expected` columns.
    """

    def __init__(self, path: Path, expected: Collection[str], notation: Notation) -> None:
        self._chunks = partial(read_chunks, path, expected, notation)
        with closing(self._chunks()) as chunks:
            self.first = next(_parts(chunks))
            self.is_whole = next(chunks, None) is None
            """Whether the `first` part is the only one."""
        if not self.first.rows:
            raise InputError(f"{path} has no rows below its header.")

    def __iter__(self) -> Iterator[Table]:
        return iter([self.first]) if self.is_whole else _parts(self._chunks())


def _parts(chunks: Iterable[Chunk]) -> Iterator[Table]:
    tables, rows = [], 0
    for chunk in chunks:
        tables.append(chunk.table)
        if (rows := rows + chunk.table.rows) >= part_rows(len(chunk.table.columns)):
            part, tables, rows = joined(tables), [], 0
            yield part
    if tables:
        yield joined(tables)


def read_chunks(path: Path, expected: Collection[str], notation: Notation) -> Generator[Chunk, None, None]:
    """At least one chunk, which is empty only if the file has no rows."""
    try:
        if is_parquet(path) or path.is_dir():
            yield from _parquet_chunks(path, notation)
        else:
            # Arrow decompresses by the file's extension.
            with io.TextIOWrapper(pa.input_stream(path.resolve()), "utf-8-sig", newline="") as file:
                yield from _csv_chunks(file, path.name, expected, notation)
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {path}: it is not UTF-8 text. Save it as CSV UTF-8, or as Parquet.") from error
    except FileNotFoundError as error:
        raise InputError(f"Cannot read {path}: there is no such file.") from error
    except (InputError, OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _parquet_chunks(path: Path, notation: Notation) -> Iterator[Chunk]:
    files, done, names = _parquet_files(path), 0, None
    starts = np.cumsum([0, *(parquet.read_metadata(file).num_rows for file in files)]).tolist()
    filled = {file: start for file, start, stop in zip(files, starts, starts[1:], strict=False) if stop > start}
    places = tuple((start, str(file.relative_to(path))) for file, start in filled.items() if file != path)
    for file in filled or list(files)[:1]:
        for batch in _batches(file, files[file]):
            if set(batch.column_names) != set(names := names or batch.column_names):
                odd = min(set(batch.column_names) ^ set(names))
                raise InputError(f"only one of {places[0][1]} and {file.relative_to(path)} has the column {odd!r}.")
            batch, rows = batch.select(names), done + np.arange(len(batch))
            table = attrs.evolve(as_table(batch), places=rows, source=path.name, notation=notation, files=places)
            yield Chunk(list(zip(names, batch.columns, strict=True)), table, metadata=batch.schema.metadata)
            done += len(batch)


def _parquet_files(path: Path) -> dict[Path, dict[str, Any]]:
    """Each file, with the values that folders such as year=2024 give to all of its rows."""
    if not path.is_dir():
        return {path: {}}
    from pyarrow import dataset

    found = (file.relative_to(path) for file in sorted(path.rglob("*")) if is_parquet(file) and file.is_file())
    # Spark and Hive keep unfinished files and checksums under such names.
    names = [str(path / file) for file in found if not any(part.startswith((".", "_")) for part in file.parts)]
    if not names:
        raise InputError("it is a folder with no .parquet file.")
    keys = dataset.dataset(names, partitioning="hive", partition_base_dir=str(path))
    values = (dataset.get_partition_keys(each.partition_expression) for each in keys.get_fragments())
    return dict(zip(map(Path, names), values, strict=True))


def _batches(path: Path, constants: dict[str, Any]) -> Iterator[Any]:
    with parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**18) as file:
        _check_names(names := file.schema_arrow.names)
        batches = file.iter_batches(1 + _PARQUET_CHUNKS * CHUNK_CELLS // len(names), use_threads=False)
        for batch in map(pa.table, batches if file.metadata.num_rows else [file.schema_arrow.empty_table()]):
            for name in sorted(constants.keys() - names):
                batch = batch.append_column(name, pa.repeat(constants[name], len(batch)))
            yield batch


def _csv_chunks(file: TextIO, source: str, expected: Collection[str], notation: Notation) -> Iterator[Chunk]:
    top = list(islice(file, MAX_TITLE_LINES))
    skipped, separator = _find_header(top, expected)
    rows = _rows(chain(top[skipped:], file), separator, skipped, any(f'{separator} "' in line for line in top))
    _, header = next(rows)
    _check_names(header)
    notation.usual_decimal = None if separator == ";" else "."
    size = 1 + CHUNK_CELLS // len(header)
    batch = list(islice(rows, size))
    while True:
        columns = np.array([row for _, row in batch], object).reshape(len(batch), len(header)).T
        named = {name.strip(): column for name, column in zip(header, columns, strict=True) if name.strip()}
        table = Table(named, np.array([line for line, _ in batch], int), unit="Line", source=source, notation=notation)
        yield Chunk(list(zip(header, columns, strict=True)), table, separator)
        if not (batch := list(islice(rows, size))):
            return


def _find_header(lines: list[str], expected: Collection[str]) -> tuple[int, str]:
    """The header's position and separator. If no line names an expected column, it is the widest one."""
    wanted = set(map(fold, expected))

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        names = {fold(name).strip('"') for name in lines[choice[0]].split(choice[1])} - {""}
        return len(wanted & names), len(names)

    if not "".join(lines).strip():
        raise InputError("it is empty.")
    return max(((index, separator) for index in range(len(lines)) for separator in _SEPARATORS), key=merit)


def _rows(lines: Iterable[str], separator: str, skipped: int, spaced_quotes: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line number. All are as wide as the first."""
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced_quotes)
    width, end = 0, skipped
    try:
        for row in reader:
            line, end = end + 1, skipped + reader.line_num
            if not any(map(str.strip, row)):
                continue
            width = width or len(row)
            if len(row) < width or any(map(str.strip, row[width:])):
                raise InputError(f"line {line} has {len(row)} fields, but the header has {width}.")
            yield line, row[:width]
    except csv.Error as error:
        raise InputError(
            f"the row that starts on line {end + 1} has a stray quote or a huge field ({error})."
        ) from error


def _check_names(names: Iterable[str]) -> None:
    for name, count in Counter(name.strip() for name in names).items():
        if name and count > 1:
            raise InputError(f"{count} columns are named {name!r}.")
