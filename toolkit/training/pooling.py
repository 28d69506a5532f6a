"""Gives every worker all the rows of a fit, whether each was given all of them or a shard."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data.hashing import row_hashes, scramble
from karush.toolkit.data.host import opened, plain
from karush.toolkit.data.lazy import Values, blocks
from karush.toolkit.data.spool import Spool, viewed
from karush.toolkit.data.streams import Path, flattened, spool, spooled
from karush.toolkit.training.workers import all_reduce, broadcast, current_workers, require_same, sharing_errors


def pooled(**arguments: Any) -> dict[str, Any]:
    """As `spool`, with the workers' shards one after another. Rows that several hold in full count once."""
    if (team := current_workers()).size == 1:
        return spool(**arguments)
    with sharing_errors():
        arguments = spool(**arguments)
        columns = {path: viewed(opened(column)) for path, column in sorted(flattened(arguments).items())}
        if len(set((lengths := {path[-1]: len(each) for path, each in columns.items()}).values())) > 1:
            raise InputError(f"Every column needs the same number of rows, but got {lengths}.")
        own = _digests(columns)
    names = tuple(getattr(arguments["x"], "columns", ()))
    require_same(repr((list(columns), names, [each.shape[1:] for each in columns.values()])).encode(), "their columns")
    digests = all_reduce(np.outer(np.arange(team.size) == team.rank, own))
    if (digests == digests[0]).all():
        return arguments
    spools = {path: Spool(path[-1]) for path in columns}
    for source in np.sort(np.unique(digests[:, 0], return_index=True)[1]).tolist():
        for path, column in columns.items():
            for block in _received(column, source):
                spools[path].append(block)
    return {**arguments, **spooled(spools, names)}


def _digests(columns: Mapping[Path, Values]) -> Array:
    """One of the rows in any order, and one of them in this order."""
    digests = np.zeros(2, np.uint64)
    for part in blocks(*columns.values()):
        places = np.arange(*part.indices(len(columns["x",])), dtype=np.uint64)
        hashes = np.zeros_like(places)
        for column in columns.values():
            hashes = row_hashes(_as_numbers(column[part]), hashes)
        digests += np.array([hashes.sum(), scramble(hashes + places).sum()])
    return digests.view(np.int64)


def _as_numbers(block: Array) -> Array:
    if block.dtype.kind in "biuf":
        return block
    return np.array([zlib.crc32(repr(each).encode()) % 2**24 for each in block.flat]).reshape(block.shape)


def _received(column: Values, source: int) -> Iterator[Array]:
    own = blocks(column) if current_workers().rank == source else iter(())
    while message := broadcast(b"" if (part := next(own, None)) is None else _packed(column[part]), source):
        header, _, data = message.partition(b"\n")
        dtype, shape, objects = json.loads(header)
        yield (np.frombuffer(data, dtype) if objects is None else np.fromiter(objects, object)).reshape(shape)


def _packed(block: Array) -> bytes:
    objects = block.ravel().tolist() if block.dtype.kind in "OT" else None
    header = json.dumps([block.dtype.str, block.shape, objects], default=plain).encode()
    return header + b"\n" + (block.tobytes() if objects is None else b"")
