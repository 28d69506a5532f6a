"""Reads a Parquet file, or a folder of them as one table.

A folder may be partitioned as Hive and Spark do it, with subfolders such as year=2024, which become columns. Its files
must have the same column names, and each column takes the widest of their types.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import attrs
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from karush.core.errors import InputError
from karush.toolkit.tables.files.chunk import Chunk, check_names, chunk_rows
from karush.toolkit.tables.frames import from_arrow
from karush.toolkit.tables.table import Notation, TableSource

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TRANSACTION_LOGS = {"Delta Lake": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}
"""In these formats a folder keeps files that are no longer part of the table."""
_READ_BUFFER_BYTES = 2**18


def is_parquet(path: Path) -> bool:
    """Whether the name is that of a Parquet file.

    Example:
        >>> is_parquet(Path("rows.PQ"))
        True
    """
    return path.suffix.lower() in (".parquet", ".pq")


@attrs.frozen
class _ParquetPart:
    path: Path
    name: str
    rows: int
    schema: pa.Schema
    partition: dict[str, str | None]
    """The values that folders such as year=2024 give to all of its rows. They stay text, as in a CSV file."""

    @classmethod
    def open(cls, path: Path, relative: Path) -> "_ParquetPart":
        with parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            rows = file.metadata.num_rows
        check_names(schema.names)
        partition = {}
        for folder in relative.parts[:-1]:
            key, equals, value = map(unquote, folder.partition("="))
            if equals and key not in schema.names:
                partition[key] = None if value == _NULL_PARTITION else value
                schema = schema.append(pa.field(key, pa.string()))
        return cls(path, str(relative), rows, schema, partition)

    def batches(self) -> Iterator[pa.Table]:
        if not self.rows:
            yield self.schema.empty_table()
            return
        with parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=_READ_BUFFER_BYTES) as file:
            for batch in map(pa.table, file.iter_batches(chunk_rows(len(self.schema)), use_threads=False)):
                for name, value in self.partition.items():
                    batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
                batch.validate(full=True)
                yield batch


def read_parquet(path: Path, expected: Collection[str], notation: Notation) -> Iterator[Chunk]:
    parts = _folder_parts(path) if path.is_dir() else [_ParquetPart.open(path, Path(path.name))]
    parts = [part for part in parts if part.rows] or parts[:1]
    schema = _common_schema(parts)
    starts = np.cumsum([0, *(part.rows for part in parts[:-1])]).tolist()
    files = tuple(zip(starts, (part.name for part in parts), strict=True)) if path.is_dir() else ()
    source = TableSource(path.name, notation, files=files)
    done = 0
    for part, start in zip(parts, starts, strict=True):
        for batch in part.batches():
            batch = batch.select(schema.names).replace_schema_metadata(schema.metadata)
            table = attrs.evolve(from_arrow(batch, expected), places=done + np.arange(len(batch)), source=source)
            yield Chunk(table, list(zip(schema.names, batch.columns, strict=True)), schema)
            done += len(batch)
        if done != start + part.rows:
            raise ValueError(f"{part.name} is damaged: it promises {part.rows:,} rows, but holds {done - start:,}.")


def _folder_parts(folder: Path) -> list[_ParquetPart]:
    _refuse_transaction_log(folder)
    found = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if is_parquet(file) and file.is_file())
    # Spark and Hive keep unfinished files and checksums under such names.
    names = [file for file in found if not any(part.startswith((".", "_")) for part in file.parts)]
    if not names:
        raise InputError("it is a folder with no .parquet file.")
    return [_ParquetPart.open(folder / name, name) for name in names]


def _refuse_transaction_log(folder: Path) -> None:
    """The folder may also be one partition of such a table, or hold such tables."""
    root = folder.resolve()
    while "=" in root.name or (root.name == "data" and (root.parent / "metadata").is_dir()):
        root = root.parent
    for table_format, log in _TRANSACTION_LOGS.items():
        if any(root.glob(log)) or any(folder.rglob(log)):
            raise InputError(
                f"it is a table of {table_format} ({log}), whose files may hold rows that were deleted. "
                "Export its present rows as plain Parquet."
            )


def _common_schema(parts: list[_ParquetPart]) -> pa.Schema:
    first = parts[0]
    for part in parts[1:]:
        odd_names = set(part.schema.names) ^ set(first.schema.names)
        if odd_names:
            raise InputError(f"only one of {first.name} and {part.name} has the column {min(odd_names)!r}.")
    fields = [_common_field([part.schema.field(name) for part in parts]) for name in first.schema.names]
    return pa.schema(fields, first.schema.metadata)


def _common_field(fields: list[pa.Field]) -> pa.Field:
    """The widest of the types, or text if none holds all of the others."""
    with suppress(pa.ArrowException):
        return pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive").field(0)
    return pa.field(fields[0].name, pa.string())
