"""Data parallelism. Each worker runs the model on its share of a batch, and all get the outputs for the whole batch.

So every count is summed over the workers before anything is divided by it, and whatever follows is as in one process.
A backend provides one collective, a sum, and the others here are built on it. Every worker must make the same
collective calls in the same order. In a single process they do nothing. The chief is the worker of rank 0.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import backend_in_block, backend_of, get_backend, load_backend
from karush.core.errors import InputError, KarushError
from karush.core.workers import Workers
from karush.toolkit.data import is_stream

_ALONE = Workers()
_WORD_BYTES = np.dtype(np.int64).itemsize

_current: ContextVar[Workers | None] = ContextVar("karush_workers", default=None)
"""The workers that share the present fit. None outside any fit."""
_launched: ContextVar[Workers] = ContextVar("karush_launched_workers", default=_ALONE)
"""Unlike the current ones, these stay as they are in a callback and in a block that fits alone."""


def workers() -> Workers:
    """This process among those of `torchrun`, or of the TensorFlow strategy in scope.

    Returns:
        A record with this process's `rank`, the `size` of the group, and `is_chief`.

    Example:
        >>> import karush as ks
        >>> ks.workers().is_chief
        True
    """
    with distributed_fit():
        return _launched.get()


def is_launched() -> bool:
    """Whether the environment names other workers, as torchrun and TF_CONFIG do. It imports no framework."""
    return os.environ.get("WORLD_SIZE", "1") != "1" or "TF_CONFIG" in os.environ


@contextmanager
def alone() -> Iterator[None]:
    """Within the block, each process fits by itself, as for a search with one setting on each worker.

    Example:
        >>> import karush as ks
        >>> with ks.alone():
        ...     current_workers().size
        1
    """
    with _use_workers(_ALONE):
        yield


def current_workers() -> Workers:
    """The workers that share the present fit. Outside a fit, a process is alone."""
    return _current.get() or _ALONE


@contextmanager
def distributed_fit(
    model: object = None, x: object = None, backend: str | Backend | None = None, *, trains: bool = True
) -> Iterator[None]:
    """The block of a fit, in which the collectives reach any other workers.

    The workers' framework, or else that of a stream `x`, is the default backend within it.

    Args:
        model: The model to train, whose framework may have workers.
        x: The features, or a stream of batches.
        backend: The backend that the user named.
        trains: False for a fit that needs no framework, so that none is imported for it.

    Example:
        >>> import numpy as np
        >>> with distributed_fit():
        ...     rows_in_all = all_reduce(np.array([100]))
        >>> rows_in_all.tolist()
        [100]
    """
    with ExitStack() as stack:
        stream_backend = backend_of(x) if is_stream(x) else None
        if stream_backend:
            stack.enter_context(backend_in_block(stream_backend))
        backends = []
        if trains:
            backends.append(get_backend(model, None if is_stream(x) else x, backend=backend))
        backends.extend(_imported_backends())

        enclosing = _current.get()
        distinct = {each.name: each for each in backends}
        groups = [stack.enter_context(each.workers(launch=enclosing is None)) for each in distinct.values()]
        launched = next((group for group in groups if group.size > 1), _launched.get())
        token = _launched.set(launched)
        stack.callback(_launched.reset, token)
        stack.enter_context(_use_workers(enclosing or launched))
        team = current_workers()
        if team.size > 1 and team.backend is not None:
            stack.enter_context(backend_in_block(load_backend(team.backend)))
        yield


def across_workers(function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """`function(*columns)` for a row-wise function, of which each worker computes its share of the rows.

    The mean of the workers' gradients is the gradient that one process would find.

    Args:
        function: Maps columns of r rows to a result of r rows, each of which depends on its own row only.
        *columns: Each of shape (n, ...), or None after the first. Every worker passes the same.

    Returns:
        The result for all rows, of shape (n, ...).

    Example:
        >>> import numpy as np
        >>> across_workers(lambda x: 2 * x, np.array([1.0, 2.0]))
        array([2., 4.])
    """
    group = current_workers()
    if group.size == 1:
        return function(*columns)
    rows = columns[0].shape[0]
    start = rows * group.rank // group.size
    stop = rows * (group.rank + 1) // group.size
    # A worker with no row still needs the result's shape, so it computes one and drops it.
    computed = slice(start, max(stop, start + 1))
    share = function(*(None if column is None else column[computed] for column in columns))[: stop - start]

    def pad(part: Tensor) -> Tensor:
        before = ops.zeros((start, *part.shape[1:]), part)
        after = ops.zeros((rows - stop, *part.shape[1:]), part)
        return ops.concat([before, part, after])

    if not ops.is_tensor(share):
        return all_reduce(pad(share))
    constant = ops.stop_gradient(share)
    gathered = ops.stop_gradient(group.sum(pad(constant)))
    # This is 0, but carries the share's derivative, scaled for the mean that is later taken over the workers.
    derivative = pad((share - constant) * group.size)
    return gathered + derivative


def all_reduce_mean(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The workers' mean of each tensor, in one exchange."""
    group = current_workers()
    flat = ops.concat([ops.reshape(tensor, (-1,)) for tensor in tensors])
    means = ops.split(group.sum(flat) / group.size, [math.prod(tensor.shape) for tensor in tensors])
    return [ops.asarray(ops.reshape(mean, tensor.shape), tensor) for mean, tensor in zip(means, tensors, strict=True)]


def all_reduce(array: Array) -> Array:
    """The sum over the workers of a NumPy array, whose shape and dtype they share."""
    group = current_workers()
    if group.backend is None:
        return array
    return ops.to_numpy(group.sum(load_backend(group.backend).tensor(array)))


def broadcast(data: bytes, source: int = 0) -> bytes:
    """The `data` of the worker `source`. That of the others is ignored."""
    group = current_workers()
    if group.size == 1:
        return data
    own = data if group.rank == source else b""
    length = int(all_reduce(np.array([len(own)]))[0])
    # The others add zeros, which leaves the bits of an integer as they are.
    padded = own.ljust((length // _WORD_BYTES + 1) * _WORD_BYTES, b"\0")
    words = np.frombuffer(padded, np.int64).copy()
    return all_reduce(words).tobytes()[:length]


def broadcast_arrays(arrays: Sequence[Array]) -> list[Array]:
    """The chief's values of arrays whose shapes and dtypes all workers share."""
    data = broadcast(b"".join(array.tobytes() for array in arrays))
    received = []
    offset = 0
    for array in arrays:
        received.append(np.ndarray(array.shape, array.dtype, data, offset).copy())
        offset += array.nbytes
    return received


def any_rank(flag: bool) -> bool:
    """Whether `flag` is true on any worker."""
    return bool(all_reduce(np.array([int(flag)]))[0])


@contextmanager
def sharing_errors() -> Iterator[None]:
    """A block with no exchange in it. If it fails on one worker it fails on all, and none is left waiting."""
    try:
        yield
    except Exception as error:
        _first_message(f"Worker {current_workers().rank} failed with {type(error).__name__}: {error}")
        raise
    message = _first_message("")
    if message:
        raise KarushError(message)


def require_same(digest: bytes, what: str) -> None:
    """Raise on every worker unless all have the same `digest`. `what` names its content for the message."""
    if any_rank(broadcast(digest) != digest):
        raise InputError(
            f"The {current_workers().size} workers differ in {what}. To share a fit, each makes the same call. "
            "To run a separate fit on each, put it in a block `with karush.alone():`."
        )


def _first_message(own: str) -> str:
    """The message of the lowest rank that has one, or ""."""
    group = current_workers()
    lengths = np.zeros(group.size, np.int64)
    lengths[group.rank] = len(own)
    senders = np.flatnonzero(all_reduce(lengths))
    if not len(senders):
        return ""
    return broadcast(own.encode(errors="replace"), int(senders[0])).decode()


@contextmanager
def _use_workers(group: Workers) -> Iterator[None]:
    token = _current.set(group)
    try:
        yield
    finally:
        _current.reset(token)


def _imported_backends() -> Iterator[Backend]:
    """Those whose framework the program has imported already, and which may so have started workers."""
    for name, spec in registry.components("backend").items():
        if all(module in sys.modules for module in spec.requires):
            with suppress(KarushError):
                yield load_backend(name)
