"""Blocks of host work on several threads, by default as many as BLAS may use."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Block = TypeVar("Block")
Result = TypeVar("Result")

_MAX_WAITING = 32
"""How many results a thread may hold before the caller takes them."""
_taken_over: ContextVar[int] = ContextVar("karush_threads", default=0)


def map_blocks(function: Callable[[Block], Result], blocks: Sequence[Block], threads: int = 0) -> Iterator[Result]:
    """The results in order. Each thread gets a run of blocks, and the caller works too: waking a thread is slow."""
    threads = min(threads or _threads(), len(blocks)) if len(blocks) > 1 else 1
    if threads == 1:
        yield from map(function, blocks)
        return
    with ThreadPoolExecutor(threads - 1) as pool:
        for start in range(0, len(blocks), threads * _MAX_WAITING):
            wave = blocks[start : start + threads * _MAX_WAITING]
            own, *others = (wave[len(wave) * at // threads : len(wave) * (at + 1) // threads] for at in range(threads))
            waiting = [pool.submit(list, map(function, run)) for run in others]
            yield from map(function, own)
            for future in waiting:
                yield from future.result()


@contextmanager
def in_place_of_blas() -> Iterator[None]:
    """Give BLAS's threads to `map_blocks`. Its own would otherwise spin on the same cores after each product."""
    token = _taken_over.set(_threads())
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _taken_over.reset(token)


def _threads() -> int:
    return _taken_over.get() or min((int(library.num_threads) for library in _blas().lib_controllers), default=1)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
