"""Where the rows of a `Lazy`, an array that is read in blocks, lie: in the user's own array, or in a temporary file.

`as_lazy` wraps what the user has, with no copy. A `Spool` takes rows that come only once, as from a stream, and keeps
them as raw bytes, row after row, so that any range is one read. Either way, memory does not grow with the rows.
"""

import mmap
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data import lazy
from karush.toolkit.data.coding import dictionary_codes
from karush.toolkit.data.foreign import is_sparse
from karush.toolkit.data.lazy import Lazy, Values, Where, concatenate, is_lazy, map_lazily, row_blocks, row_bytes

_MAX_SKIPPED_BYTES = 2**14
"""Reading through a gap of this size is cheaper than a second read."""
_MIN_FREE_DISK = 2**28


class Spool:
    """Takes a column block by block. A short one stays in memory, and a long one goes to a file with no name.

    Args:
        name: What an error message calls the column.
    """

    def __init__(self, name: str = "A column") -> None:
        self._name = name
        self._files: list[_RowFile] = []
        self._row_shape: tuple[int, ...] | None = None

    def append(self, block: Array) -> None:
        """Add rows. Their dtype may differ from that of the earlier ones, but their shape may not."""
        if block.dtype.kind in "UT":
            block = block.astype(object)
        if self._row_shape not in (None, block.shape[1:]):
            raise InputError(f"{self._name} has rows of the shape {self._row_shape}, and later of {block.shape[1:]}.")
        self._row_shape = block.shape[1:]
        if not self._files or self._files[-1].dtype != block.dtype:
            self._files.append(_RowFile(block))
        self._files[-1].append(block)

    def column(self) -> Values:
        """All the rows so far, as a `Lazy`."""
        return concatenate([file.column() for file in self._files])


def spool_pieces(pieces: Iterable[Array]) -> Values:
    """The pieces of a column as one `Lazy`."""
    spool = Spool()
    for piece in pieces:
        spool.append(piece)
    return spool.column()


def collect_pieces(pieces: Iterable[Array], like: Values) -> Values:
    """The pieces of a column that has a row for each row of `like`. It is in memory if `like` is."""
    return spool_pieces(pieces) if is_lazy(like) else np.concatenate(list(pieces))


def map_once(function: Callable[..., Array], *columns: Values) -> Values:
    """As `map_lazily`, but the function runs once on each block, in order, and its results are kept."""
    if not is_lazy(*columns):
        return function(*columns)
    return spool_pieces(function(*(column[block] for column in columns)) for block in row_blocks(*columns))


def map_widening(function: Callable[[Array], Array], column: Values) -> Values:
    """As `map_lazily`, for a function that makes rows wider, such as one-hot encoding. A large result is lazy."""
    result_bytes = len(column) * row_bytes(function(column[:1]))
    return map_lazily(function, as_lazy(column) if result_bytes > lazy.MAX_BYTES else column)


def true_positions(mask: Values) -> Values:
    """The positions at which `mask` is not zero."""
    if not is_lazy(mask):
        return np.flatnonzero(mask)
    return spool_pieces(np.flatnonzero(mask[block]) + block.start for block in row_blocks(mask))


def as_lazy(array: Any) -> Lazy:
    """An array, a memory map or a sparse matrix as a `Lazy`, with no copy."""
    if isinstance(array, Lazy):
        return array
    if is_sparse(array):
        matrix = array.tocsr()
        return Lazy(array.shape, array.dtype, lambda where: matrix[where].toarray())
    mapping = _shared_mapping(array)
    if mapping is None:
        return Lazy(array.shape, array.dtype, np.asarray(array).__getitem__)

    def read_range(start: int, stop: int) -> Array:
        # Pages that were read stay in the system's cache, but no longer count as this process's memory.
        mapping.madvise(mmap.MADV_DONTNEED)
        return np.asarray(array[start:stop])

    return Lazy(array.shape, array.dtype, partial(_read_in_runs, read_range, row_bytes(array)))


def _shared_mapping(array: Any) -> mmap.mmap | None:
    """The memory map behind an array, if its pages can be dropped. Those of a copy-on-write map may hold changes."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_shared = isinstance(array, np.memmap) and array.mode != "c" and isinstance(array.base, mmap.mmap)
    return array.base if is_shared and hasattr(mmap, "MADV_DONTNEED") else None


def _read_in_runs(read_range: Callable[[int, int], Array], bytes_per_row: int, where: Where) -> Array:
    """Rows from a source that reads ranges. Positions that lie close together are read as one range."""
    if isinstance(where, slice):
        return read_range(where.start, where.stop)
    skips_far = (np.diff(where) - 1) * bytes_per_row > _MAX_SKIPPED_BYTES
    enters_next_block = np.diff(where * bytes_per_row // lazy.BLOCK_BYTES) > 0
    run_starts = np.flatnonzero(skips_far | enters_next_block) + 1
    runs = [where[start:stop] for start, stop in pairwise([0, *run_starts, len(where)])]
    return np.concatenate([read_range(run[0], run[-1] + 1).take(run - run[0], 0) for run in runs])


class _RowFile:
    """Rows of one dtype in a temporary file. Text and other objects are written as dictionary codes."""

    def __init__(self, example: Array) -> None:
        self.dtype = example.dtype
        self._rows = 0
        self._row_shape = example.shape[1:]
        self._stored_dtype = np.dtype(np.int64) if self.dtype.hasobject else self.dtype
        self._dictionary: dict[object, int] = {}
        self._lock = threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(lazy.BLOCK_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, block: Array) -> None:
        if self.dtype.hasobject:
            block = dictionary_codes(block, self._dictionary)
        size = self._rows * row_bytes(block)
        enters_next_block = (size + block.nbytes) // lazy.BLOCK_BYTES > size // lazy.BLOCK_BYTES
        if enters_next_block:
            _require_free_disk()
        with self._lock:
            # A read may have moved the position.
            self._file.seek(size)
            self._file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        self._rows += len(block)

    def column(self) -> Values:
        bytes_per_row = row_bytes(np.empty((0, *self._row_shape), self._stored_dtype))
        read = partial(_read_in_runs, self._read_range, bytes_per_row)
        stored = Lazy((self._rows, *self._row_shape), self._stored_dtype, read)
        if self.dtype.hasobject:
            return map_lazily(np.fromiter(self._dictionary, object).take, stored)
        return stored

    def _read_range(self, start: int, stop: int) -> Array:
        rows = np.empty((stop - start, *self._row_shape), self._stored_dtype)
        with self._lock:
            self._file.seek(start * row_bytes(rows))
            self._file.readinto(rows.reshape(-1).view(np.uint8).data)
        return rows


def _require_free_disk() -> None:
    folder = tempfile.gettempdir()
    if shutil.disk_usage(folder).free < _MIN_FREE_DISK:
        raise InputError(
            f"{folder} has no room for a temporary copy of the rows. Set TMPDIR to a folder on a larger disk, "
            "and make sure that a stream ends after one pass."
        )
