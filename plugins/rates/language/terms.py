"""Builds a term of the rate language from a registered rate's name, its own options, and a slice of the rows.

A term must print as text that reads back, since that is how a problem is saved. So an array or a data set that is given
in place of a name is attached to the term, under a name that is made from a hash of its content.
"""

import hashlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice
from karush.core.rate import Rate
from karush.core.storage import arguments_of
from karush.plugins.rates.language.conditions import Condition, parse_conditions
from karush.plugins.rates.language.expressions import RateTerm
from karush.toolkit.data import Dataset, Scalar, as_vector, named_columns, python_value, to_array


class Slice(TypedDict, total=False):
    """Which rows a rate counts, and how much each one counts."""

    by: str | Sequence[str]
    """One rate for each value of a group column, or for each combination of several."""
    where: Any
    """Only some rows: values such as {"race": ["Black", "Other"]}, a comparison such as "age >= 62", a boolean column
    or mask, or a list of these that must all hold."""
    on: str | Dataset
    """A data set of its own, or the name of one in `datasets=`."""
    weight: str
    """A numeric column, such as a balance, that weighs the rows in this rate alone."""


class ClassSlice(Slice, total=False):
    """Which class counts as positive, where there are more than two."""

    label: Any
    per_class: bool
    """One rate for each class."""


def rate(name: str, /, *arguments: Any, **options: Any) -> RateTerm:
    """Any registered rate, by its name. This is how Python code uses a plugin's rate.

    Args:
        name: One of `karush.available("rate")`.
        arguments: The rate's own options, by position.
        options: The rate's own options, and those that every rate takes: `by`, `where`, `on` and `weight`, with
            `label` and `per_class` if it has a positive class.

    Returns:
        The rate, as an `Expression`.

    Example:
        >>> from karush import rates
        >>> rates.rate("f_score", beta=2, by="sex") >= 0.7
        f_score(by='sex', beta=2.0) >= 0.7
    """
    if not isinstance(name, str):
        raise InputError(f"rate takes the name of a registered rate, but got {name!r:.80}.")
    factory = registry.find("rate", name).load()
    if not isinstance(factory, type) or not issubclass(factory, Rate):
        raise InputError(f"The rate {name!r} must be a subclass of rates.Rate, but is {factory!r}.")
    signature = inspect.signature(factory)
    shared = (ClassSlice if factory.has_positive_class else Slice).__annotations__
    for option in options:
        check_choice(f"option of {name}", option, [*shared, *signature.parameters])
    own_options = {option: value for option, value in options.items() if option not in shared}
    try:
        given = signature.bind(*arguments, **own_options).arguments
    except TypeError as error:
        raise InputError(f"Cannot build the rate {name}: {error}.") from error

    attached: dict[str, Any] = {}
    if "baseline" in given and not isinstance(given["baseline"], str):
        given["baseline"] = _attach("baseline", np.asarray(as_vector("baseline", given["baseline"], None)), attached)
    definition = factory(**{option: _as_literal(option, value) for option, value in given.items()})
    label = _as_value("label", options.get("label"))
    per_class = bool(options.get("per_class"))
    if per_class and label is not None:
        raise InputError(f"{name} takes label= or per_class=True, but got both.")
    where, conditions = _read_where(options.get("where"), attached)
    return RateTerm(
        name,
        definition,
        options=_changed_options(definition, signature),
        by=_column_names("by", options.get("by")),
        where=where,
        conditions=conditions,
        on=_dataset_name(options.get("on"), attached),
        label=label,
        per_class=per_class,
        weight=_weight_column(options.get("weight")),
        attached=attached,
    )


def _changed_options(definition: Rate, signature: inspect.Signature) -> tuple[tuple[str, object], ...]:
    kept = {option: _as_literal(option, value) for option, value in arguments_of(definition).items()}
    return tuple((option, value) for option, value in kept.items() if value != signature.parameters[option].default)


def _as_literal(option: str, value: object) -> object:
    """An option's value in a form that can be hashed, and that prints as text which the parser reads back."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_as_literal(option, item) for item in value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(f"{option} must be a finite number, text, a boolean or a list of those, but got {value!r:.80}.")


def _as_value(option: str, value: object) -> Scalar:
    if isinstance(value, list | tuple | set | dict):
        raise InputError(f"{option} needs a single value here, but got {value!r:.80}.")
    found = python_value(value)
    if isinstance(found, float) and math.isinf(found):
        raise InputError(f"{option} needs a finite value, but got {value!r}.")
    return found


def _column_names(option: str, given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        found = f"{type(given).__name__} {given!r:.80}"
        raise InputError(f"{option} takes the names of columns in groups=, but got {found}.")
    return tuple(dict.fromkeys(map(str, names)))


def _weight_column(given: object) -> str | None:
    if given is not None and not isinstance(given, str):
        raise InputError(f"weight takes the name of a numeric column in groups=, but got {given!r:.80}.")
    return given


def _read_where(
    where: Any, attached: dict[str, Any]
) -> tuple[tuple[tuple[str, tuple[Scalar, ...]], ...], tuple[Condition, ...]]:
    """The values that each named column may have, and the comparisons that must hold."""
    if where is None:
        return (), ()
    is_list = isinstance(where, list | tuple) and any(isinstance(each, str | Mapping) for each in where)
    allowed: dict[str, tuple[Scalar, ...]] = {}
    conditions: list[Condition] = []
    for each in where if is_list else [where]:
        comparisons = parse_conditions(each) if isinstance(each, str) else []
        conditions += comparisons
        if comparisons:
            continue
        for column, values in _allowed_values(each, attached).items():
            if allowed.setdefault(column, values) != values:
                raise InputError(f"where names the column {column!r} twice. Give its values in one list.")
    return tuple(allowed.items()), tuple(dict.fromkeys(conditions))


def _allowed_values(where: Any, attached: dict[str, Any]) -> dict[str, tuple[Scalar, ...]]:
    if isinstance(where, str):
        return {where: (True,)}
    if isinstance(where, Mapping):
        return {column: _listed_values(column, where[column]) for column in _column_names("where", list(where))}
    mask = np.asarray(as_vector("where", where, None))
    if mask.dtype != bool:
        raise InputError(
            f"where takes a dict of group values, a comparison or a boolean mask, but got the dtype {mask.dtype}."
        )
    return {_attach("mask", mask, attached): (True,)}


def _listed_values(column: str, values: Any) -> tuple[Scalar, ...]:
    listed = values if isinstance(values, list | tuple | set | np.ndarray) else [values]
    if not len(listed):
        raise InputError(f"where has no value for {column!r}.")
    return tuple(dict.fromkeys(_as_value("where", value) for value in listed))


def _dataset_name(on: object, attached: dict[str, Any]) -> str | None:
    if on is None or isinstance(on, str):
        return on
    if not isinstance(on, Dataset):
        raise InputError(f"on takes a rates.Dataset or the name of one, but got {type(on).__name__}.")
    name = _name_by_content("data", _dataset_content(on))
    attached[name] = on
    return name


def _dataset_content(data: Dataset) -> bytes:
    """All of its columns, since two data sets may share their features and differ in labels, groups or weights."""
    columns = {"y": data.y, "weights": data.weights, "counts": data.counts, "key": data.key}
    columns |= {f"groups[{name!r}]": column for name, column in named_columns(data.groups).items()}
    features = np.asarray(Dataset(data.x).check().x, np.float32).tobytes()
    others = (name.encode() + _content(to_array(column)) for name, column in columns.items() if column is not None)
    return b"".join([features, *others])


def _attach(prefix: str, array: Array, attached: dict[str, Any]) -> str:
    """Keep an array as a group column, and return the name that it gets."""
    name = _name_by_content(prefix, _content(array))
    attached[name] = array.copy()
    return name


def _content(array: Array) -> bytes:
    return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()


def _name_by_content(prefix: str, content: bytes) -> str:
    return f"{prefix}_{hashlib.sha256(content).hexdigest()[:8]}"
