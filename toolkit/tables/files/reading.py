"""Opens a table of any supported kind by its path."""

from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import pyarrow as pa

from karush.core.errors import InputError
from karush.toolkit.tables.files.chunk import Chunk
from karush.toolkit.tables.files.delimited import read_delimited
from karush.toolkit.tables.files.parquet import is_parquet, read_parquet
from karush.toolkit.tables.files.workbook import read_workbook
from karush.toolkit.tables.table import Notation, Table, concatenate_tables, part_rows

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")


class TableFile:
    """A file's rows in parts of a bounded size, which can be gone through many times.

    Args:
        path: A CSV file, a workbook, a Parquet file or a folder of Parquet files.
        expected: Columns that the table should have. The header is the line that names most of them.
        notation: How the file spells numbers and dates, where its cells do not show it.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Path(folder, "staff.csv")
        ...     _ = path.write_text("Staff in 2024\\nname;age\\nAda;36\\n")
        ...     [part["age"].tolist() for part in TableFile(path, ["age"])]
        [['36']]
    """

    first: Table
    """The first part."""
    is_whole: bool
    """Whether the first part is the only one."""

    def __init__(self, path: Path, expected: Collection[str] = (), notation: Notation | None = None) -> None:
        self._read_chunks = partial(read_chunks, path, expected, notation)
        with closing(self._read_chunks()) as chunks:
            self.first = next(_join_into_parts(chunks))
            self.is_whole = next(chunks, None) is None
        if not self.first.rows:
            raise InputError(f"{path} has no rows below its header.")

    def __iter__(self) -> Iterator[Table]:
        return iter([self.first]) if self.is_whole else _join_into_parts(self._read_chunks())


def read_chunks(
    path: Path, expected: Collection[str] = (), notation: Notation | None = None
) -> Generator[Chunk, None, None]:
    """A file's rows once through, with their cells as written. The arguments are those of `TableFile`.

    There is at least one chunk, which is empty only if the file has no rows.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Path(folder, "staff.csv")
        ...     _ = path.write_text("name,age\\nAda,36\\nAlan,41\\n")
        ...     [chunk.table.rows for chunk in read_chunks(path)]
        [2]
    """
    suffix = path.suffix.lower()
    read = read_delimited
    if is_parquet(path) or path.is_dir():
        read = read_parquet
    elif suffix in _WORKBOOK_SUFFIXES:
        read = read_workbook
    elif suffix in _UNREAD_SUFFIXES:
        raise InputError(f"Cannot read {path}: save it as .xlsx, CSV or Parquet.")
    try:
        yield from read(path, expected, notation or Notation())
    except UnicodeError as error:
        raise InputError(
            f"Cannot read {path}: its text is not all UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8."
        ) from error
    except FileNotFoundError as error:
        raise InputError(f"Cannot read {path}: there is no such file.") from error
    except (ValueError, OverflowError, OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _join_into_parts(chunks: Iterable[Chunk]) -> Iterator[Table]:
    tables = []
    rows = 0
    for chunk in chunks:
        tables.append(chunk.table)
        rows += chunk.table.rows
        if rows >= part_rows(len(chunk.table.columns)):
            part = concatenate_tables(tables)
            tables.clear()
            rows = 0
            yield part
    if tables:
        yield concatenate_tables(tables)
