"""Labels and groups as plain Python values, matched to the ones that a fit knows by their spelling."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.tables.cells import alias_of, fold, plain_value, spelling
from karush.toolkit.tables.table import Table


def plain_values(table: Table, name: str, known: Iterable[Any] = ()) -> Array:
    """A column of labels or groups as booleans, numbers or text, with None for a gap.

    Args:
        table: The rows.
        name: The column.
        known: Values to keep to. A cell that spells one of them, in any letter case or spacing, becomes that value.

    Returns:
        An array of the shape (rows,).

    Example:
        >>> table = Table.of({"sex": np.array(["FEMALE ", "Male", ""], object)})
        >>> plain_values(table, "sex", known=["Female"]).tolist()
        ['Female', 'Male', None]
    """
    values, positions = distinct_values(table, name, known)
    return values.take(positions)


def distinct_values(table: Table, name: str, known: Iterable[Any] = ()) -> tuple[Array, Array]:
    """`plain_values` for each distinct cell, and each row's position among them.

    Example:
        >>> values, positions = distinct_values(Table.of({"grade": np.array(["2", "1", "2"], object)}), "grade")
        >>> values.tolist(), positions.tolist()
        ([2, 1], [0, 1, 0])
    """
    spellings, positions = table.spellings(name)
    warn_of_merged_spellings(name, spellings)
    keys = list(map(fold, spellings))
    values = _known_by_key(known, present=set(keys))
    known_are_text = any(isinstance(value, str) for value in values.values())
    own_values = _as_text(spellings) if known_are_text else values_of_one_type(spellings).tolist()
    commonest_first = np.argsort(-np.bincount(positions), kind="stable")
    for position in commonest_first.tolist():
        values.setdefault(keys[position], own_values[position])
    return _as_array([values[key] for key in keys]), positions


def values_of_one_type(spellings: list[str]) -> Array:
    """The plain values of `spellings`. Labels such as 1, 2 and 3+ are all text, so that they can be sorted together."""
    values = list(map(plain_value, spellings))
    has_text = any(isinstance(value, str) for value in values)
    return _as_array(_as_text(spellings) if has_text else values)


def warn_of_merged_spellings(name: str, spellings: Iterable[str]) -> None:
    first_spellings: dict[str, str] = {}
    for text in spellings:
        first = first_spellings.setdefault(fold(text), text)
        if first != text:
            warnings.warn(f"In the column {name!r}, {first!r} and {text!r} count as the same value.", stacklevel=3)
            return


def _known_by_key(known: Iterable[Any], present: set[str]) -> dict[str, Any]:
    """An alias stands for a known value only in a column that does not spell the value itself."""
    values: dict[str, Any] = {}
    for value in known:
        values.setdefault(fold(spelling(value)), value)
    for key, value in list(values.items()):
        alias = alias_of(key)
        if alias is not None and key not in present:
            values.setdefault(alias, value)
    return values


def _as_text(spellings: list[str]) -> list[Any]:
    return [text or None for text in spellings]


def _as_array(values: list[Any]) -> Array:
    has_numpy_type = set(map(type, values)) in ({int}, {bool}, {float})
    return np.array(values, None if has_numpy_type else object)
