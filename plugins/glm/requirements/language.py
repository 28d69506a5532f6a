"""Reads the text of a requirement on a GLM. It is parsed as a Python expression, and is never run.

A requirement is `increasing(column)`, `decreasing(column)`, or a comparison of linear combinations of
`coefficient(...)`, `mean_prediction(...)` and `mean_label(...)`.
"""

import ast
import math
from itertools import pairwise
from typing import TypeAlias

import attrs

from karush.core.errors import InputError, check_choice
from karush.toolkit.tables import spelling

_MAX_CHARACTERS = 2000
_TRENDS = ("increasing", "decreasing")
_QUANTITIES = ("coefficient", "mean_prediction", "mean_label")


@attrs.frozen
class Coefficient:
    column: str
    """A column or a term."""
    level: str | None = None


@attrs.frozen
class GroupMean:
    """The mean prediction or label of the rows that have each of these values in its column."""

    of_labels: bool
    conditions: tuple[tuple[str, str], ...]


LinearForm: TypeAlias = dict[Coefficient | GroupMean | None, float]
"""The factor of each quantity in a sum. That of None is the constant."""


@attrs.frozen
class LinearRequirement:
    """The sum is at most 0, or exactly 0."""

    form: LinearForm
    is_equality: bool = False


@attrs.frozen
class Trend:
    """The prediction never falls, or never rises, along a column or from one of its levels to the next."""

    column: str
    is_increasing: bool
    order: tuple[str, ...] | None


def parse_requirement(text: str) -> list[LinearRequirement | Trend]:
    """The parts of one requirement. A chain of comparisons or an `abs` has several."""
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"It may have at most {_MAX_CHARACTERS:,} characters.")
    try:
        node = ast.parse(text.strip(), mode="eval").body
        if isinstance(node, ast.Compare):
            sides = pairwise([node.left, *node.comparators])
            return [part for pair, sign in zip(sides, node.ops, strict=True) for part in _comparison(*pair, sign)]
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        raise InputError(f"It cannot be read: {error}.") from error
    if not isinstance(node, ast.Call) or _function_name(node) in _QUANTITIES:
        raise InputError("It must be a comparison with <=, >= or ==, or increasing(...) or decreasing(...).")
    return [_trend(node)]


def _trend(call: ast.Call) -> Trend:
    name = _function_name(call)
    check_choice("requirement", name, _TRENDS)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    order = keywords.pop("order", None)
    if len(call.args) != 1 or keywords or not isinstance(order, ast.List | ast.Tuple | None):
        raise InputError(f"Write {name}('column') or {name}('column', order=['low', 'high']).")
    return Trend(
        _literal(call.args[0]), name == "increasing", None if order is None else tuple(map(_literal, order.elts))
    )


def _comparison(left: ast.expr, right: ast.expr, sign: ast.cmpop) -> list[LinearRequirement]:
    if isinstance(sign, ast.Eq):
        return [LinearRequirement(_add(_linear(left), _linear(right), -1), is_equality=True)]
    if not isinstance(sign, ast.LtE | ast.GtE):
        raise InputError("Compare with <=, >= or ==. A best fit may lie on the bound itself.")
    lower, upper = (left, right) if isinstance(sign, ast.LtE) else (right, left)
    minus_upper = _scale(_linear(upper), -1)
    if isinstance(lower, ast.Call) and _function_name(lower) == "abs" and len(lower.args) == 1:
        inner = _linear(lower.args[0])
        return [LinearRequirement(_add(minus_upper, inner, factor)) for factor in (1, -1)]
    return [LinearRequirement(_add(minus_upper, _linear(lower), 1))]


def _linear(node: ast.expr) -> LinearForm:
    match node:
        case ast.Constant(value=int() | float() as number):
            return _scale({None: 1.0}, float(number))
        case ast.Call():
            return {_quantity(node): 1.0}
        case ast.UnaryOp(op=ast.USub()):
            return _scale(_linear(node.operand), -1)
        case ast.BinOp(op=ast.Add()):
            return _add(_linear(node.left), _linear(node.right), 1)
        case ast.BinOp(op=ast.Sub()):
            return _add(_linear(node.left), _linear(node.right), -1)
        case ast.BinOp(op=ast.Mult() | ast.Div()):
            return _product(_linear(node.left), _linear(node.right), divides=isinstance(node.op, ast.Div))
    raise InputError(f"{ast.unparse(node)} is not a number, or a sum of multiples of {', '.join(_QUANTITIES)}.")


def _product(left: LinearForm, right: LinearForm, divides: bool) -> LinearForm:
    if right.keys() == {None}:
        if divides and right[None] == 0:
            raise InputError("It divides by 0.")
        return _scale(left, 1 / right[None] if divides else right[None])
    if left.keys() == {None} and not divides:
        return _scale(right, left[None])
    raise InputError("It must be linear. Write a ratio such as a / b <= 1.05 as a <= 1.05 * b.")


def _quantity(call: ast.Call) -> Coefficient | GroupMean:
    name = _function_name(call)
    if name == "abs":
        raise InputError("abs(...) must stand alone on the smaller side, as in abs(a - b) <= 0.1.")
    check_choice("quantity", name, _QUANTITIES)
    if name == "coefficient":
        if call.keywords or len(call.args) not in (1, 2):
            raise InputError("Write coefficient('column') or coefficient('column', 'level').")
        return Coefficient(*map(_literal, call.args))
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    where = keywords.pop("where", ast.Dict([], []))
    if call.args or keywords or not isinstance(where, ast.Dict) or None in where.keys:
        raise InputError(f"Write {name}() or {name}(where={{'column': 'value'}}).")
    columns = [_literal(key) for key in where.keys if key is not None]
    conditions = zip(columns, map(_literal, where.values), strict=True)
    return GroupMean(name == "mean_label", tuple(sorted(conditions)))


def _function_name(call: ast.Call) -> str:
    return ast.unparse(call.func)


def _literal(node: ast.expr) -> str:
    """A name or a value, spelled as a table's cell is."""
    match node:
        case ast.Constant(value=value):
            return spelling(value)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return spelling(-number)
    raise InputError(f"{ast.unparse(node)} must be a number, or text in quotes.")


def _scale(form: LinearForm, factor: float) -> LinearForm:
    scaled = {quantity: factor * value for quantity, value in form.items()}
    if not all(map(math.isfinite, scaled.values())):
        raise InputError("Its numbers must be finite.")
    return scaled


def _add(form: LinearForm, other: LinearForm, factor: float) -> LinearForm:
    """form + factor · other"""
    return {quantity: form.get(quantity, 0.0) + factor * other.get(quantity, 0.0) for quantity in form | other}
