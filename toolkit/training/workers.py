"""Data parallelism. Each worker runs the model on its share of a batch, and all get the outputs for the whole batch.

So every count is summed over the workers before anything is divided by it, and whatever follows is as in one process.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import backend_of, get_backend, load_backend, use_backend
from karush.core.errors import InputError, KarushError
from karush.core.workers import Workers
from karush.toolkit.data.streams import is_stream

_ALONE = Workers()
_current: ContextVar[Workers | None] = ContextVar("karush_workers", default=None)
_started: ContextVar[Workers] = ContextVar("karush_started_workers", default=_ALONE)
"""Unlike the current ones, these stay as they are in a callback and in a block that fits alone."""


def workers() -> Workers:
    """This process among those of `torchrun`, or of the strategy in scope."""
    with distributed_fit():
        return _started.get()


@contextmanager
def alone() -> Iterator[None]:
    """Within the block, each process fits by itself."""
    with _among(_ALONE):
        yield


def current_workers() -> Workers:
    """Outside a fit, a process is alone."""
    return _current.get() or _ALONE


@contextmanager
def distributed_fit(
    model: object = None, x: object = None, backend: str | Backend | None = None, *, trains: bool = True
) -> Iterator[None]:
    """The block of a fit. The workers' framework, or else that of a stream `x`, is its default backend."""
    with ExitStack() as stack:
        if is_stream(x) and backend_of(x):
            stack.enter_context(use_backend(backend_of(x)))
        chosen = _current.get()
        own = [get_backend(model, None if is_stream(x) else x, backend=backend)] if trains else []
        backends = {each.name: each for each in (*own, *_imported())}.values()
        found = [stack.enter_context(each.workers(launch=chosen is None)) for each in backends]
        team = next((each for each in found if each.size > 1), _started.get())
        stack.callback(_started.reset, _started.set(team))
        stack.enter_context(_among(chosen or team))
        if current_workers().size > 1:
            stack.enter_context(use_backend(current_workers().backend))
        yield


def across_workers(function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """`function(*columns)` for a row-wise function, of which each worker computes its share. A column may be None.

    The mean of the workers' gradients is the gradient that one process would find.
    """
    team = current_workers()
    if team.size == 1:
        return function(*columns)
    rows = columns[0].shape[0]
    start, stop = (rows * rank // team.size for rank in (team.rank, team.rank + 1))
    # A worker with no row still needs the result's shape.
    own = function(*(None if each is None else each[start : max(stop, start + 1)] for each in columns))[: stop - start]

    def placed(share: Tensor) -> Tensor:
        before, after = (ops.zeros((count, *share.shape[1:]), share) for count in (start, rows - stop))
        return ops.concat([before, share, after])

    if not ops.is_tensor(own):
        return all_reduce(placed(own))
    fixed = ops.stop_gradient(own)
    return ops.stop_gradient(team.sum(placed(fixed))) + placed((own - fixed) * team.size)


def all_reduce_mean(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The workers' mean of each tensor, in one exchange."""
    team = current_workers()
    mean = team.sum(ops.concat([ops.reshape(each, (-1,)) for each in tensors])) / team.size
    pieces = ops.split(mean, [math.prod(each.shape) for each in tensors])
    return [ops.asarray(ops.reshape(piece, each.shape), each) for piece, each in zip(pieces, tensors, strict=True)]


def all_reduce(array: Array) -> Array:
    team = current_workers()
    return array if team.backend is None else ops.to_numpy(team.sum(load_backend(team.backend).tensor(array)))


def broadcast(data: bytes, source: int = 0) -> bytes:
    """The `data` of the worker `source`."""
    if (team := current_workers()).size == 1:
        return data
    own = data if team.rank == source else b""
    length = int(all_reduce(np.array([len(own)]))[0])
    # Adding zeros leaves the bits of an integer as they are.
    return all_reduce(np.frombuffer(own.ljust(length + 8 - length % 8, b"\0"), np.int64).copy()).tobytes()[:length]


def broadcast_arrays(arrays: Sequence[Array]) -> list[Array]:
    """The chief's values of arrays whose shapes and dtypes all workers share."""
    data = bytearray(broadcast(b"".join(array.tobytes() for array in arrays)))
    starts = np.cumsum([0, *(array.nbytes for array in arrays)])
    return [np.ndarray(each.shape, each.dtype, data, at).copy() for each, at in zip(arrays, starts, strict=False)]


def any_rank(flag: bool) -> bool:
    return bool(all_reduce(np.array([int(flag)]))[0])


@contextmanager
def sharing_errors() -> Iterator[None]:
    """A block with no exchange in it. If it fails on one worker it fails on all, and none is left waiting."""
    try:
        yield
    except Exception as error:
        _first_message(f"Worker {current_workers().rank} failed with {type(error).__name__}: {error}")
        raise
    if message := _first_message(""):
        raise KarushError(message)


def require_same(digest: bytes, what: str) -> None:
    if any_rank(broadcast(digest) != digest):
        raise InputError(
            f"The {current_workers().size} workers differ in {what}. To share a fit, each makes the same call. "
            "To run a separate fit on each, put it in a block `with karush.alone():`."
        )


def _first_message(own: str) -> str:
    team = current_workers()
    ranks = np.flatnonzero(all_reduce((np.arange(team.size) == team.rank) * len(own)))
    return broadcast(own.encode(errors="replace"), int(ranks[0])).decode() if len(ranks) else ""


@contextmanager
def _among(team: Workers) -> Iterator[None]:
    token = _current.set(team)
    try:
        yield
    finally:
        _current.reset(token)


def _imported() -> Iterator[Backend]:
    for name, spec in registry.components("backend").items():
        if sys.modules.keys() >= set(spec.requires):
            with suppress(KarushError):
                yield load_backend(name)
