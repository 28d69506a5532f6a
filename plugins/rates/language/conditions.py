"""Comparisons of a numeric column with a number, as in `where="age >= 62"`."""

import math
import operator
import re

import attrs

from karush.core.arrays import Array
from karush.core.errors import InputError

_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_OPERATOR = re.compile(r"([<>=!]=|[<>])")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


@attrs.frozen
class Condition:
    """`column` `sense` `number`. A row whose value is missing meets no condition."""

    column: str
    sense: str
    number: float

    def holds_for(self, values: Array) -> Array:
        # NaN alone differs from itself.
        is_present = values == values
        holds: Array = _OPERATORS[self.sense](values, self.number) & is_present
        return holds

    def __str__(self) -> str:
        return f"{self.column} {self.sense} {format_number(self.number)}"


def parse_conditions(text: str) -> list[Condition]:
    """The conditions in "age >= 62" or "18 <= age < 25". Text with no operator and number is a name, and has none."""
    words = [word.strip() for word in _OPERATOR.split(text)]
    operands = words[::2]
    senses = words[1::2]
    if not senses or not any(_NUMBER.fullmatch(operand) for operand in operands):
        return []
    match [_read_operand(operand) for operand in operands]:
        case [str(column), float(number)] if column:
            return [Condition(column, senses[0], number)]
        case [float(number), str(column)] if column:
            return [Condition(column, _MIRRORED[senses[0]], number)]
        case [float(first), str(column), float(last)] if column:
            return [Condition(column, _MIRRORED[senses[0]], first), Condition(column, senses[1], last)]
    raise InputError(
        f"where compares one column with numbers, as in 'age >= 62' or '18 <= age < 25', but got {text!r:.200}. "
        "Put several conditions in a list."
    )


def format_number(value: float) -> str:
    return repr(value).removesuffix(".0")


def _read_operand(word: str) -> str | float:
    if not _NUMBER.fullmatch(word):
        return word
    number = float(word)
    if not math.isfinite(number):
        raise InputError(f"where needs a finite number, but got {word:.80}.")
    return number
