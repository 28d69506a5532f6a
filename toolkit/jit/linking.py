"""Joins a kernel to the functions that it calls, either for Numba or for the Python interpreter.

The decorators in `kernels` only note what a function is, so importing a kernel does not import Numba. Linking copies a
function, and gives the copy globals in which each noted function is replaced: by its compiled form, or by its formula.
"""

from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

AnyFunction: TypeAlias = Callable[..., Any]

COMPILER_OPTIONS: dict[AnyFunction, Mapping[str, object]] = {}
"""The functions that kernels may call, each with its options for `numba.njit`."""
INTRINSICS: dict[AnyFunction, str] = {}
"""Functions that are not compiled from their source, each with the module that has an intrinsic of its name."""
FORMULAS: dict[AnyFunction, AnyFunction] = {}
"""For some functions, NumPy code that does the same, and is faster than their loops while those are not compiled."""


def link(function: Any, replace: Callable[[Any], object], builtins: Mapping[str, object]) -> FunctionType:
    """A copy of `function` that calls `replace(callee)` for each noted callee, and that has some other `builtins`."""
    names = names_in(function.__code__)

    def resolve(value: object) -> object:
        if _is_noted(value):
            return replace(value)
        if not isinstance(value, ModuleType) or not any(_callees_in(value, names)):
            return value
        stand_in = ModuleType(value.__name__)
        vars(stand_in).update(vars(value))
        vars(stand_in).update({name: replace(callee) for name, callee in _callees_in(value, names)})
        return stand_in

    namespace = {**builtins, **function.__globals__}
    namespace |= {name: resolve(namespace[name]) for name in names if name in namespace}
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def bytecode_size(function: AnyFunction) -> int:
    """The bytes of bytecode that Numba would compile for `function` and for all that it calls."""
    reached: set[Any] = set()

    def visit(callee: AnyFunction) -> None:
        if callee not in reached and callee not in INTRINSICS:
            reached.add(callee)
            link(callee, visit, {})

    visit(function)
    return sum(len(callee.__code__.co_code) for callee in reached)


def names_in(code: CodeType) -> list[str]:
    """The global and attribute names in some code, and in the functions nested in it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(names_in(constant))
    return sorted(names)


def _is_noted(value: object) -> bool:
    return isinstance(value, FunctionType) and (value in COMPILER_OPTIONS or value in INTRINSICS)


def _callees_in(module: ModuleType, names: list[str]) -> Iterator[tuple[str, object]]:
    return ((name, vars(module)[name]) for name in names if _is_noted(vars(module).get(name)))
