"""Hands a kernel, and the functions that it calls, to Numba."""

import importlib
from functools import cache

import numba

from karush.toolkit.jit.cache import compile_with_cache
from karush.toolkit.jit.linking import COMPILER_OPTIONS, INTRINSICS, AnyFunction, link

_OPTIONS = {"no_cfunc_wrapper": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}, "_nrt": False}
"""`_nrt` is Numba's runtime, which allocates and counts references. The two flags allow reordering and fused adds."""


def compile_kernel(function: AnyFunction, is_slow: bool) -> AnyFunction:
    """A dispatcher that Python can call. If it `is_slow` to compile, it tells the user when it begins to."""
    return compile_with_cache(link(function, _compile_callee, {}), _OPTIONS, announce=is_slow)


@cache
def _compile_callee(function: AnyFunction) -> object:
    if function in INTRINSICS:
        return getattr(importlib.import_module(INTRINSICS[function]), function.__name__)
    linked = link(function, _compile_callee, {})
    return numba.njit(linked, no_cpython_wrapper=True, **_OPTIONS, **COMPILER_OPTIONS[function])
