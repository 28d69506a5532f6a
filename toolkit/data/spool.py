"""Where the rows of a `Lazy` lie: in the user's own array, or in a temporary file."""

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
from karush.toolkit.data.lazy import Lazy, Values, Where, blocks, is_lazy, joined, lazily, row_bytes

_SKIPPED_BYTES = 2**14
"""Reading through a gap of this size is cheaper than a second read."""
_SPARE_DISK = 2**28


class Spool:
    """Takes a column block by block. A short one stays in memory, and a long one goes to a file with no name."""

    def __init__(self, name: str = "A column") -> None:
        self._name = name
        self._files: list[_File] = []
        self._shape: tuple[int, ...] | None = None

    def append(self, block: Array) -> None:
        block = block.astype(object) if block.dtype.kind in "UT" else block
        if self._shape not in (None, block.shape[1:]):
            raise InputError(f"{self._name} has rows of the shape {self._shape}, and later of {block.shape[1:]}.")
        if not self._files or self._files[-1].dtype != block.dtype:
            self._shape = block.shape[1:]
            self._files.append(_File(block))
        self._files[-1].append(block)

    def column(self) -> Values:
        return joined([file.column() for file in self._files])


def stored(pieces: Iterable[Array]) -> Values:
    """The pieces of a column as one `Lazy`."""
    spool = Spool()
    for piece in pieces:
        spool.append(piece)
    return spool.column()


def computed(function: Callable[..., Array], *columns: Values) -> Values:
    """As `lazily`, but the function runs once on each block, in order."""
    if not is_lazy(*columns):
        return function(*columns)
    return stored(function(*(column[part] for column in columns)) for part in blocks(*columns))


def positions(mask: Values) -> Values:
    """Where `mask` is not zero."""
    if not is_lazy(mask):
        return np.flatnonzero(mask)
    return stored(np.flatnonzero(mask[part]) + part.start for part in blocks(mask))


def viewed(array: Any) -> Lazy:
    """An array, a memory map or a sparse matrix as a `Lazy`, with no copy."""
    if isinstance(array, Lazy):
        return array
    if hasattr(array, "tocsr"):
        matrix = array.tocsr()
        return Lazy(array.shape, array.dtype, lambda where: matrix[where].toarray())
    if (mapping := _shared_mapping(array)) is None:
        return Lazy(array.shape, array.dtype, np.asarray(array).__getitem__)

    def read(start: int, stop: int) -> Array:
        # Pages that were read stay in the system's cache, but no longer count as this process's memory.
        mapping.madvise(mmap.MADV_DONTNEED)
        return np.asarray(array[start:stop])

    return Lazy(array.shape, array.dtype, partial(_in_runs, read, row_bytes(array)))


def _shared_mapping(array: Any) -> mmap.mmap | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_shared = isinstance(array, np.memmap) and array.mode != "c" and isinstance(array.base, mmap.mmap)
    return array.base if is_shared and hasattr(mmap, "MADV_DONTNEED") else None


def _in_runs(read: Callable[[int, int], Array], width: int, where: Where) -> Array:
    """Rows from a source that reads ranges."""
    if isinstance(where, slice):
        return read(where.start, where.stop)
    is_break = (np.diff(where) - 1) * width > _SKIPPED_BYTES
    is_break |= np.diff(where * width // lazy.BLOCK_BYTES) > 0
    runs = [where[start:stop] for start, stop in pairwise([0, *np.flatnonzero(is_break) + 1, len(where)])]
    return np.concatenate([read(run[0], run[-1] + 1).take(run - run[0], 0) for run in runs])


class _File:
    """Rows of one dtype. Text and other objects are written as their places in a list."""

    def __init__(self, example: Array) -> None:
        self.dtype, self._rows = example.dtype, 0
        self._empty = np.zeros((0, *example.shape[1:]), np.int64 if self.dtype.hasobject else self.dtype)
        self._objects: dict[object, int] = {}
        self._file, self._lock = tempfile.SpooledTemporaryFile(lazy.BLOCK_BYTES), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, block: Array) -> None:
        block = dictionary_codes(block, self._objects) if self.dtype.hasobject else block
        before = self._file.tell()
        if (before + block.nbytes) // lazy.BLOCK_BYTES > before // lazy.BLOCK_BYTES:
            _require_room()
        self._file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        self._rows += len(block)

    def column(self) -> Values:
        read = partial(_in_runs, self._read, row_bytes(self._empty))
        column = Lazy((self._rows, *self._empty.shape[1:]), self._empty.dtype, read)
        return lazily(np.fromiter(self._objects, object).take, column) if self.dtype.hasobject else column

    def _read(self, start: int, stop: int) -> Array:
        rows = np.empty((stop - start, *self._empty.shape[1:]), self._empty.dtype)
        with self._lock:
            self._file.seek(start * row_bytes(rows))
            self._file.readinto(rows.reshape(-1).view(np.uint8).data)
        return rows


def _require_room() -> None:
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < _SPARE_DISK:
        raise InputError(
            f"{folder} has no room for a temporary copy of the rows. Set TMPDIR to a folder on a larger disk, "
            "and make sure that a stream ends after one pass."
        )
