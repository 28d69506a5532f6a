"""Some rows of a file, both as they were written and as a `Table`."""

from collections import Counter
from collections.abc import Iterable

import attrs
import pyarrow as pa

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.tables.table import Table

CHUNK_CELLS = 400_000
"""As Python text, this many cells take about 30 MB."""


@attrs.frozen(eq=False)
class Chunk:
    """Some rows of a file: a `table` for a model to read, and its `cells` to copy.

    Example:
        >>> import numpy as np
        >>> ages = np.array(["36", "41"], object)
        >>> Chunk(Table.of({"age": ages}), cells=[(" age", ages)]).table.rows
        2
    """

    table: Table
    cells: list[tuple[str, Array | pa.ChunkedArray]] = attrs.Factory(list)
    """Each column's name and cells as the file has them, with or without a name."""
    schema: pa.Schema | None = None
    """For Parquet, types that hold the cells of every chunk, with the metadata that may describe a pandas index."""


def chunk_rows(columns: int) -> int:
    return 1 + CHUNK_CELLS // max(columns, 1)


def check_names(names: Iterable[str]) -> None:
    for name, count in Counter(name.strip() for name in names).items():
        if name and count > 1:
            raise InputError(f"{count} columns are named {name!r}.")
