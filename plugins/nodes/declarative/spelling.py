"""Refuses a `DeclarativeNode` that lacks a method, or has one under a name that Karush never calls.

A misnamed method would silently drop its constraints. A helper that another method uses may have any name.
"""

import difflib
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import TYPE_CHECKING

from karush.core.errors import InputError

if TYPE_CHECKING:
    from karush.plugins.nodes.declarative.node import DeclarativeNode

_METHODS = ("objective", "equalities", "inequalities", "bounds", "start", "minimizer")
_SPELLINGS = {
    **{name: name for name in _METHODS},
    "equality": "equalities",
    "equality_constraints": "equalities",
    "inequality": "inequalities",
    "inequality_constraints": "inequalities",
}
"""Names that a user may give a method, or misspell, each with the one that Karush calls."""
_LIKENESS_OF_A_MISSPELLING = 0.88
_OTHER_NAMES = {
    **dict.fromkeys(("constraint", "constraints", "subject_to"), ("equalities", "inequalities")),
    **dict.fromkeys(("eq", "eq_constraint", "eq_constraints"), ("equalities",)),
    **dict.fromkeys(("ineq", "ineq_constraint", "ineq_constraints"), ("inequalities",)),
}
"""These count only as they stand, because a name like them, such as `n_constraints`, may well be meant."""


def check_methods(node: "DeclarativeNode") -> None:
    name = type(node).__name__
    if node.objective is None:
        raise InputError(f"{name} needs the method objective. Write `def objective(self, x, u)`.")
    if node.start is None and node.minimizer is None:
        raise InputError(f"{name} needs the method start. Write `def start(self, x)`.")
    kind: type = type(node)
    for own, meant in _suspect_methods(kind).items():
        missing = [repr(method) for method in meant if getattr(node, method) is None]
        if missing:
            raise InputError(
                f"{name} has a method {own!r} that is never called. Did you mean {' or '.join(missing)}? "
                "If it is only for your own use, begin its name with an underscore."
            )


@lru_cache(256)
def _suspect_methods(kind: type) -> dict[str, tuple[str, ...]]:
    """The methods that no other uses and that are named like one of ours, each with those that it may stand for."""
    # Karush's own classes use names such as `constraints` for other things.
    own_classes = [base for base in kind.__mro__ if not base.__module__.startswith("karush.")]
    members = [member for base in own_classes for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    used = {name for function in functions if inspect.isfunction(function) for name in _names_in(function.__code__)}
    methods = [name for base in own_classes for name in vars(base) if callable(getattr(kind, name, None))]
    unused = [name for name in methods if name not in used and name not in _METHODS]
    return {name: _meant_methods(name) for name in unused if not name.startswith("_") and _meant_methods(name)}


def _meant_methods(name: str) -> tuple[str, ...]:
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    close = difflib.get_close_matches(name, _SPELLINGS, 1, _LIKENESS_OF_A_MISSPELLING)
    return tuple(_SPELLINGS[spelling] for spelling in close)


def _names_in(code: CodeType) -> Iterator[str]:
    """The attributes and globals that a function reads, also in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
