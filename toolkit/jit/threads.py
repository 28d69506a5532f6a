"""Runs blocks of host work on several threads, by default as many as BLAS may use."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import TypeVar

from threadpoolctl import ThreadpoolController

__all__ = ["default_threads", "map_blocks", "single_threaded_blas"]

Block = TypeVar("Block")
Result = TypeVar("Result")

_MAX_WAITING = 32
"""How many results a thread may hold before the caller takes them."""
_threads_from_blas: ContextVar[int] = ContextVar("karush_threads", default=0)
_blas_is_limited = threading.Lock()


def map_blocks(function: Callable[[Block], Result], blocks: Sequence[Block], threads: int = 0) -> Iterator[Result]:
    """`map(function, blocks)` on several threads. No thread outlives the iterator.

    Each thread takes a run of blocks, and the caller works too, because waking a thread is slow.

    Args:
        function: Work that releases the GIL, as NumPy and kernels do.
        blocks: Its arguments, such as slices of rows.
        threads: How many to use. With 0, as many as BLAS may use.

    Returns:
        The results, in the order of the blocks.

    Example:
        >>> from karush.toolkit.jit.threads import map_blocks
        >>> list(map_blocks(sum, [range(3), range(4), range(5)], threads=2))
        [3, 6, 10]
    """
    if len(blocks) > 1:
        threads = min(threads or default_threads(), len(blocks))
    if len(blocks) <= 1 or threads == 1:
        yield from map(function, blocks)
        return
    with ThreadPoolExecutor(threads - 1) as pool:
        for start in range(0, len(blocks), threads * _MAX_WAITING):
            pending = blocks[start : start + threads * _MAX_WAITING]
            bounds = (len(pending) * part // threads for part in range(threads + 1))
            own_share, *other_shares = (pending[first:last] for first, last in pairwise(bounds))
            futures = [pool.submit(list, map(function, share)) for share in other_shares]
            yield from map(function, own_share)
            for future in futures:
                yield from future.result()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Give BLAS's threads to `map_blocks` for a while. Its own would spin on the same cores after each product.

    The limit is the whole process's. So while one caller holds it, any other leaves it alone: that one would take the
    limit for the user's setting, and put it back for good.
    """
    if not _blas_is_limited.acquire(blocking=False):
        yield
        return
    token = _threads_from_blas.set(default_threads())
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _threads_from_blas.reset(token)
        _blas_is_limited.release()


def default_threads() -> int:
    """How many threads `map_blocks` uses unless it is told.

    Example:
        >>> from karush.toolkit.jit.threads import default_threads
        >>> default_threads() >= 1
        True
    """
    if _threads_from_blas.get():
        return _threads_from_blas.get()
    return min((int(library.num_threads) for library in _blas().lib_controllers), default=1)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
