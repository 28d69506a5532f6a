"""Gives every worker all the rows of a fit, whether each was given all of them or a shard.

Workers compare digests of their rows. If all agree, nothing is sent. Otherwise each distinct shard is broadcast in
blocks, and every worker appends it to temporary files. So the fit that follows is the same as one on the whole table.
"""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data.dataset import STREAM_FIELDS, Dataset
from karush.toolkit.data.foreign import check_aligned, column_names
from karush.toolkit.data.hashing import row_hashes, scramble
from karush.toolkit.data.host import as_values, python_value
from karush.toolkit.data.lazy import Values, row_blocks
from karush.toolkit.data.spool import Spool, as_lazy
from karush.toolkit.data.streams import ColumnPath, arguments_from_spools, flatten_arguments
from karush.toolkit.training.workers import all_reduce, broadcast, current_workers, require_same, sharing_errors

_FLOAT32_INTEGERS = 2**24
"""Row hashes round to float32, which holds every integer below this."""


def gather_dataset(data: Dataset, fields: Sequence[str] | None = None) -> Dataset:
    """`data.read(fields)`, with the workers' shards one after another. Rows that several hold in full count once.

    Every worker of a `distributed_fit` must call it. In a single process it only reads a stream.
    """
    team = current_workers()
    if team.size == 1:
        return data.read(fields)
    with sharing_errors():
        data = data.read(fields)
        columns = _lazy_columns({name: getattr(data, name) for name in fields or STREAM_FIELDS})
        own_digests = _digests(columns)
    feature_names = column_names(data.x) or ()
    layout = (list(columns), feature_names, [column.shape[1:] for column in columns.values()])
    require_same(repr(layout).encode(), "their columns")
    # Each worker fills its own row, so the sum is everyone's digests: (workers, 2).
    digests = all_reduce(np.outer(np.arange(team.size) == team.rank, own_digests))
    if (digests == digests[0]).all():
        return data
    ranks_with_new_rows = np.sort(np.unique(digests[:, 0], return_index=True)[1])
    spools = {path: Spool(path[-1]) for path in columns}
    for source in ranks_with_new_rows.tolist():
        for path, column in columns.items():
            for block in _broadcast_blocks(column, source):
                spools[path].append(block)
    return data.replace(**arguments_from_spools(spools, feature_names), is_streamed=True)


def _lazy_columns(arguments: Mapping[str, Any]) -> dict[ColumnPath, Values]:
    check_aligned(**arguments)
    columns = {path: as_lazy(as_values(column)) for path, column in sorted(flatten_arguments(arguments).items())}
    lengths = {path[-1]: len(column) for path, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"Every column needs the same number of rows, but got {lengths}.")
    return columns


def _digests(columns: Mapping[ColumnPath, Values]) -> Array:
    """Two digests: one of the rows in any order, and one of them in this order."""
    digests = np.zeros(2, np.uint64)
    for block in row_blocks(*columns.values()):
        positions = np.arange(*block.indices(len(columns["x",])), dtype=np.uint64)
        hashes = np.zeros_like(positions)
        for column in columns.values():
            hashes = row_hashes(_hashable_numbers(column[block]), hashes)
        digests += np.array([hashes.sum(), scramble(hashes + positions).sum()])
    return digests.view(np.int64)


def _hashable_numbers(block: Array) -> Array:
    if block.dtype.kind in "biuf":
        return block
    checksums = [zlib.crc32(repr(cell).encode()) % _FLOAT32_INTEGERS for cell in block.flat]
    return np.array(checksums).reshape(block.shape)


def _broadcast_blocks(column: Values, source: int) -> Iterator[Array]:
    """The blocks of the worker `source`'s column. An empty message marks their end."""
    is_source = current_workers().rank == source
    messages = (_serialise(column[block]) for block in (row_blocks(column) if is_source else ()))
    while True:
        message = broadcast(next(messages, b""), source)
        if not message:
            return
        yield _deserialise(message)


def _serialise(block: Array) -> bytes:
    """A line of JSON, then the bytes of the numbers. Text and other objects go in the JSON, so no pickle is sent."""
    objects = block.ravel().tolist() if block.dtype.kind in "OT" else None
    header = json.dumps([block.dtype.str, block.shape, objects], default=python_value).encode()
    return header + b"\n" + (block.tobytes() if objects is None else b"")


def _deserialise(message: bytes) -> Array:
    header, _, data = message.partition(b"\n")
    dtype, shape, objects = json.loads(header)
    cells = np.frombuffer(data, dtype) if objects is None else np.fromiter(objects, object)
    return cells.reshape(shape)
