"""The errors that Karush raises, and the checks that most components share."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any


class KarushError(Exception):
    """The base of every error that Karush raises on purpose."""


class InputError(KarushError, ValueError):
    """An argument, a setting or the data is not valid."""


class PluginError(KarushError):
    """A component is registered but cannot be loaded."""


class SolveError(KarushError):
    """A solver did not reach an answer."""


class InfeasibleError(SolveError):
    """The named `constraints` do not hold. `classifier` is the closest one that the fit found."""

    def __init__(self, message: str, constraints: Iterable[str] = (), classifier: Any = None) -> None:
        super().__init__(message)
        self.constraints = tuple(constraints)
        self.classifier = classifier


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one."""
    names = sorted(map(str, known))
    by_folded = {choice.casefold(): choice for choice in names}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    hint = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    choices = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return InputError(f"Unknown {what} {name!r}.{hint} Choices: {choices or 'none'}.")


def check_choice(what: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise unknown(what, name, known)


def check_options(function: Callable[..., object], options: Collection[str]) -> None:
    """Refuse keywords that `function` does not name."""
    if not options:
        return
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in options:
            check_choice("option", option, parameters)


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, but got {value!r}.")
    if int(value) > most:
        raise InputError(f"{name} may be at most {most:,}, but got {value!r}.")


def check_positive(name: str, value: object, *, or_zero: bool = False) -> None:
    if not isinstance(value, Real) or not (0 < float(value) < math.inf or (or_zero and value == 0)):
        limit = "at least 0" if or_zero else "above 0"
        raise InputError(f"{name} must be a finite number {limit}, but got {value!r}.")
