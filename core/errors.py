"""The errors that Karush raises, and the checks that most components share."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any

_MAX_CHOICES_LISTED = 20
_OUR_OPTIONS = {"lb": "lower", "ub": "upper", "integrality": "integer", "maxiter": "max_iterations", "tol": "tolerance"}
"""For SciPy's names, which are too unlike ours to be taken for misspellings."""


class KarushError(Exception):
    """The base of every error that Karush raises on purpose.

    Example:
        >>> import karush as ks
        >>> issubclass(ks.InputError, ks.KarushError), issubclass(ks.SolveError, ks.KarushError)
        (True, True)
    """


class InputError(KarushError, ValueError):
    """An argument, a setting or the data is not valid.

    Example:
        >>> import karush as ks
        >>> try:
        ...     ks.Training(steps=0)
        ... except ks.InputError as error:
        ...     print(error)
        steps must be a whole number of at least 1, but got 0.
    """


class PluginError(KarushError):
    """A component is registered but cannot be loaded.

    Example:
        >>> import karush as ks
        >>> try:
        ...     ks.Spec("selector", "mine", "mine:Mine", requires=["absent"]).load()
        ... except ks.PluginError as error:
        ...     print(error)
        The selector 'mine' is unavailable. It needs what is not installed: absent. Run: pip install absent
    """


class SolveError(KarushError):
    """A solver did not reach an answer.

    Example:
        >>> import karush as ks
        >>> from karush import nodes
        >>> try:
        ...     nodes.L2Ball()([float("nan"), 0.0])
        ... except ks.SolveError:
        ...     print("no answer")
        no answer
    """


class InfeasibleError(SolveError):
    """A fit found nothing that meets its constraints.

    Attributes:
        constraints: The names of those that do not hold.
        classifier: The closest one that the fit found.

    Example:
        >>> import karush as ks
        >>> from karush import glm
        >>> try:
        ...     glm.fit([0, 1, 2], [1.0, 2.0, 4.0], subject_to="1 <= coefficient('x0') <= 0")
        ... except ks.InfeasibleError as error:
        ...     print(error.constraints)
        ("1 <= coefficient('x0') <= 0",)
    """

    def __init__(self, message: str, constraints: Iterable[str] = (), classifier: Any = None) -> None:
        super().__init__(message)
        self.constraints = tuple(constraints)
        self.classifier = classifier


def unknown(what: str, name: object, known: Iterable[object], meant: str | None = None) -> InputError:
    """The error for a name that is not among `known`, with the one that was `meant` or else the nearest."""
    names = sorted(str(choice) for choice in known)
    by_lower_case = {choice.casefold(): choice for choice in names}
    nearest = difflib.get_close_matches(str(meant or name).casefold(), by_lower_case, n=1)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    choices = ", ".join(names[:_MAX_CHOICES_LISTED])
    if len(names) > _MAX_CHOICES_LISTED:
        choices += ", ..."
    return InputError(f"Unknown {what} {name!r}.{hint} Choices: {choices or 'none'}.")


def check_choice(what: str, name: object, known: Collection[str]) -> None:
    """Refuse a `name` that is not among `known`. `what` says what it names, such as "activation"."""
    if not isinstance(name, str) or name not in known:
        raise unknown(what, name, known)


def check_options(function: Callable[..., object], options: Collection[str]) -> None:
    """Refuse keywords that `function` does not name."""
    if not options:
        return
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return
    known = [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL and each.name != "self"]
    for option in options:
        if option not in known:
            ours = _OUR_OPTIONS.get(option)
            raise unknown("option", option, known, ours if ours in known else None)


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    """Refuse a `value` that is not a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, but got {value!r}.")
    if int(value) > most:
        raise InputError(f"{name} may be at most {most:,}, but got {value!r}.")


def check_positive(name: str, value: object, *, or_zero: bool = False) -> None:
    """Refuse a `value` that is not a finite number above 0, or with `or_zero`, at least 0."""
    is_valid = isinstance(value, Real) and (0 < float(value) < math.inf or (or_zero and value == 0))
    if not is_valid:
        limit = "at least 0" if or_zero else "above 0"
        raise InputError(f"{name} must be a finite number {limit}, but got {value!r}.")
