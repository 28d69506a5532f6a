"""Blocks of host work on as many threads as BLAS may use."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Block = TypeVar("Block")
Result = TypeVar("Result")


def map_blocks(function: Callable[[Block], Result], blocks: Sequence[Block], fewest: int = 2) -> Iterator[Result]:
    """The results in order, whatever the number of threads. Below the `fewest` blocks, none is started."""
    threads = min(_blas_threads(), len(blocks)) if len(blocks) >= fewest else 1
    if threads <= 1:
        yield from map(function, blocks)
        return
    with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, blocks)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    return min((int(library.num_threads) for library in _blas().lib_controllers), default=1)
