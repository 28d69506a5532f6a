"""Decides when a kernel is worth compiling, as the tiers of a JIT compiler do. Until then Python interprets it.

Compiling a solver takes seconds, and interpreting it on a small problem takes milliseconds. A kernel runs as machine
code from the first of these on:

- The cache has it.
- Interpreting it has taken half as long as compiling it would. A call that is under way then begins again.
- `_HOT_NODE_CALLS` calls of nodes have used it. That means a loop, and the cache will serve later processes too.

The environment variable `KARUSH_COMPILE` overrides this, with "always", or with "never" to interpret without a time
limit.
"""

import math
import os
import threading
from contextlib import suppress
from functools import cached_property, update_wrapper
from typing import Any

from karush.core.errors import check_choice
from karush.toolkit.jit.interpreter import Interpreter, NeedsCompiling
from karush.toolkit.jit.linking import AnyFunction, bytecode_size

__all__ = ["note_node_call"]

_HOT_NODE_CALLS = 10
_COMPILE_SECONDS_PER_BYTE = 4e-4
"""Of bytecode. The built-in kernels all lie within a factor of two or three of it."""
_NUMBA_START_SECONDS = 0.3
"""What the first kernel in a process waits for Numba, even if it is in the cache."""
_LONG_COMPILE_SECONDS = 1.0


class _NodeCalls:
    """How many solves this process has begun, and whether the one under way should do without Numba."""

    count = 0
    avoids_numba = False


def note_node_call(quick_start: bool) -> None:
    """Count a node's solve. With `quick_start`, a process's first one does not wait even for the cache."""
    _NodeCalls.count += 1
    _NodeCalls.avoids_numba = quick_start and _NodeCalls.count == 1


class TieredKernel:
    """A kernel that is interpreted at first, and compiled once that pays."""

    def __init__(self, function: AnyFunction) -> None:
        update_wrapper(self, function)
        self._function = function
        self._lock = threading.Lock()
        self.is_compiled = False
        self._interpreter = Interpreter(function)
        self._node_calls: set[int] = set()
        self._has_searched_cache = False

    def __call__(self, *arguments: object) -> Any:
        if not self.is_compiled:
            # Threads share the arrays that `Interpreter` restores, so none may go ahead while one interprets.
            with self._lock:
                with suppress(NeedsCompiling):
                    return self._interpret(arguments)
                self.is_compiled = True
        return self.dispatcher(*arguments)

    @cached_property
    def dispatcher(self) -> AnyFunction:
        """Numba's form of the kernel. It compiles, or reads the cache, when it is called."""
        from karush.toolkit.jit.compiler import compile_kernel

        return compile_kernel(self._function, is_slow=self._compile_seconds > _LONG_COMPILE_SECONDS)

    @cached_property
    def _compile_seconds(self) -> float:
        return _COMPILE_SECONDS_PER_BYTE * bytecode_size(self._function)

    def _interpret(self, arguments: tuple[object, ...]) -> Any:
        choice = os.environ.get("KARUSH_COMPILE", "auto")
        check_choice("KARUSH_COMPILE", choice, ("auto", "always", "never"))
        if self.is_compiled or choice == "always":
            raise NeedsCompiling
        if choice == "never":
            return self._interpreter.run(arguments, math.inf)

        self._node_calls.add(_NodeCalls.count)
        if _NodeCalls.avoids_numba:
            with suppress(NeedsCompiling):
                return self._interpreter.run(arguments, _NUMBA_START_SECONDS)
        if len(self._node_calls) >= _HOT_NODE_CALLS or self._is_newly_found_in_cache(arguments):
            raise NeedsCompiling
        return self._interpreter.run(arguments, max(self._compile_seconds / 2, _NUMBA_START_SECONDS))

    def _is_newly_found_in_cache(self, arguments: tuple[object, ...]) -> bool:
        """Only one call looks, because a fingerprint takes longer than most calls."""
        from karush.toolkit.jit.cache import is_cached

        if self._has_searched_cache:
            return False
        self._has_searched_cache = True
        return is_cached(self.dispatcher, arguments)
