"""A hash of everything that goes into a kernel's machine code, and of nothing else.

Numba's own cache looks only at the file that defines a kernel, so it serves stale code once a callee or a constant in
another file changes. This follows the names in the bytecode instead, through every function, overload and constant
that the kernel can reach. Paths, line numbers, comments and docstrings play no part.
"""

import enum
import functools
import hashlib
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba.core import extending, imputils
from numba.core.dispatcher import Dispatcher
from numba.core.typing import templates

from karush.toolkit.jit.linking import names_in

_LIBRARIES = {"numba": numba.__version__, "llvmlite": llvmlite.__version__, "numpy": np.__version__}
"""Their code is not followed: the version stands for it, as Python's does for the standard library."""
_LITERALS = (int, float, complex, str, bytes, slice, range, np.generic, np.dtype)


def fingerprint(*values: object) -> str:
    """A SHA-256 digest of kernels, Numba types and constants, with all the code that they reach."""
    walk = _Walk()
    walk.write(sys.version, _LIBRARIES)
    walk.add(values)
    return walk.digest.hexdigest()


class _Walk:
    """A depth-first walk through objects. `write` hashes plain facts, and `add` a value with all that it refers to."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self._visited: dict[int, int] = {}
        """By its id, the order in which each callable was met. That number stands for it later, which ends cycles."""
        self._overloads = list(_overloads())

    def write(self, *facts: object) -> None:
        self.digest.update(repr(facts).encode())

    def add(self, value: Any) -> None:
        self.write(type(value).__qualname__)
        if isinstance(value, enum.Enum):
            self.add((value.name, value.value))
        elif isinstance(value, _LITERALS):
            self.write(value)
        elif isinstance(value, np.ndarray):
            self.write(value.dtype, value.shape, value.tobytes())
        elif isinstance(value, tuple | list):
            self.write(len(value), getattr(value, "_fields", ()))
            for item in value:
                self.add(item)
        elif isinstance(value, dict):
            self.add(tuple(value.items()))
        elif isinstance(value, set | frozenset):
            self.write(sorted(map(repr, value)))
        elif isinstance(value, ir.Type):
            self.write(str(value))
        elif isinstance(value, numba.types.Type):
            self.add(value.key)
        elif isinstance(value, weakref.ref):
            self.add(value())
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, _items(value.keywords)))
        elif isinstance(value, CodeType):
            self._add_code(value)
        elif isinstance(value, ModuleType):
            self.write(value.__name__)
        elif callable(value):
            self._add_callable(value)

    def _add_callable(self, value: Any) -> None:
        if id(value) in self._visited:
            self.write(self._visited[id(value)])
            return
        self._visited[id(value)] = len(self._visited)
        self.write(getattr(value, "__module__", None), getattr(value, "__name__", None))
        if isinstance(value, Dispatcher):
            self.add((_items(value.targetoptions), _items(value.locals), value.py_func))
        elif isinstance(value, extending._Intrinsic):
            # The module of an intrinsic also defines the operators of its types, which no name leads to.
            self.write(_module_source(value._defn))
            self.add(value._defn)
        elif isinstance(value, type):
            self._add_class(value)
        else:
            self._add_implementations(value)

    def _add_implementations(self, function: Any) -> None:
        for target, template in self._overloads:
            if target is function:
                self.add((template._overload_func, _items(template._jit_options)))
        if _is_library(function):
            return
        lowerings = tuple(code for code, target, _ in imputils.builtin_registry.functions if target is function)
        if lowerings:
            self.add(lowerings)
        elif isinstance(function, FunctionType):
            self._add_function(function)

    def _add_function(self, function: FunctionType) -> None:
        self._add_code(function.__code__, function.__doc__)
        self.add((function.__defaults__, _items(function.__kwdefaults__ or {})))
        names = names_in(function.__code__)
        free_values = [cell.cell_contents for cell in function.__closure__ or ()]
        global_values = [function.__globals__[name] for name in names if name in function.__globals__]
        for value in free_values + global_values:
            self._add_with_attributes(value, names, parents=())
        for target, template in self._overloads:
            if isinstance(target, str) and target in names:
                self.add(template._overload_func)

    def _add_with_attributes(self, value: object, names: list[str], parents: tuple[object, ...]) -> None:
        """A value and, if it is a module, those of its attributes that the code may read."""
        self.add(value)
        if not isinstance(value, ModuleType) or value in parents:
            return
        is_library = _is_library(value)
        for name in names:
            if is_library:
                # Which of a library's lazy attributes are loaded differs from one process to the next.
                attribute = vars(value).get(name)
                if any(target is attribute for target, _ in self._overloads):
                    self.add(attribute)
            elif hasattr(value, name):
                self._add_with_attributes(getattr(value, name), names, (*parents, value))

    def _add_code(self, code: CodeType, docstring: str | None = None) -> None:
        self.write(code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, code.co_argcount)
        self.write(code.co_kwonlyargcount, code.co_flags)
        self.add(tuple(None if constant is docstring else constant for constant in code.co_consts))

    def _add_class(self, kind: Any) -> None:
        if _is_library(kind):
            return
        if issubclass(kind, enum.Enum):
            self.add(tuple(kind))
        elif issubclass(kind, tuple):
            self.add((getattr(kind, "_fields", ()), _items(getattr(kind, "_field_defaults", {}))))
        else:
            self.write(_module_source(kind))


def _overloads() -> Iterator[tuple[object, Any]]:
    """Each overload from outside the libraries: the function or the attribute name that it implements, and itself."""
    registry = templates.builtin_registry
    found: list[tuple[object, Any]] = [(getattr(template, "_attr", None), template) for template in registry.attributes]
    found += [(template.key, template) for template in registry.functions if hasattr(template, "key")]
    for target, template in found:
        implementation = getattr(template, "_overload_func", None)
        if implementation is None:
            continue
        # `register_jitable` wraps a function from outside in one of Numba's own.
        is_jitable = isinstance(target, FunctionType) and not _is_library(target)
        if is_jitable or not _is_library(implementation):
            yield target, template


def _is_library(value: object) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    package = (module or "builtins").partition(".")[0]
    return package in _LIBRARIES or package.lstrip("_") in sys.stdlib_module_names


def _module_source(definition: Any) -> str:
    return inspect.getsource(sys.modules[definition.__module__])


def _items(mapping: dict[str, object]) -> tuple[tuple[str, object], ...]:
    return tuple(sorted(mapping.items()))
