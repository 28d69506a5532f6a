"""Reads the rate language from text. Python parses the syntax, and nothing in the text is ever run."""

import ast
import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any

from karush.core.errors import InputError, check_choice, check_options
from karush.plugins.rates.language import fairness, vocabulary
from karush.plugins.rates.language.expressions import MAX_DEPTH, Constraint, Expression, expression

MAX_CHARACTERS = 20_000

_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": lambda term: abs(expression(term))} | {
    name: function
    for module in (vocabulary, fairness)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.LtE: operator.le,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
}


def parse(text: str) -> Expression | Constraint:
    """The expression or constraint that `text` spells, as in "recall(by='sex') >= recall() - 0.05"."""
    if not isinstance(text, str):
        raise InputError(f"parse takes text, but got {text!r}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"An expression may have at most {MAX_CHARACTERS:,} characters, but got {len(text):,}.")
    try:
        with warnings.catch_warnings(action="ignore"):
            built = _build(ast.parse(" ".join(text.split("\n")).strip(), mode="eval").body, 0)
        return built if isinstance(built, Constraint) else expression(built)
    except (RecursionError, MemoryError) as error:
        raise InputError(f"An expression may not be nested more than {MAX_DEPTH} deep.") from error
    except (SyntaxError, ValueError, TypeError, OverflowError) as error:
        cause = f"{error.msg}." if isinstance(error, SyntaxError) else error
        raise InputError(f"Cannot read {text[:200]!r}: {cause}") from error


def _build(node: ast.expr, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise RecursionError
    match node:
        case ast.Constant(value=None | str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            value = _build(operand, depth + 1)
            expression(value)
            return -value if isinstance(sign, ast.USub) else value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_build(item, depth + 1) for item in items]
        case ast.Dict(keys=keys, values=values) if all(keys):
            pairs = zip(filter(None, keys), values, strict=True)
            return {_build(key, depth + 1): _build(value, depth + 1) for key, value in pairs}
        case ast.BinOp(op=sign) if type(sign) in _OPERATORS:
            # A long sum leans to the left, which is length and not depth.
            return _apply(sign, _build(node.left, depth), _build(node.right, depth + 1))
        case ast.Compare(left=left, ops=[sign], comparators=[right]) if type(sign) in _OPERATORS:
            return _apply(sign, _build(left, depth + 1), _build(right, depth + 1))
        case ast.Compare():
            raise InputError("Use one <= or >=. For two bounds or an equality, write between(rate, low, high).")
        case ast.Call(func=ast.Name(id=name)) if all(keyword.arg for keyword in node.keywords):
            return _call(name, node, depth + 1)
        case ast.Name(id=name):
            check_choice("rate", name, _FUNCTIONS)
            raise InputError(f"Write {name}() with its brackets.")
    raise InputError(f"Only rates, numbers and arithmetic are allowed, but got {ast.unparse(node)[:80]!r}.")


def _apply(sign: ast.AST, left: Any, right: Any) -> Any:
    return _OPERATORS[type(sign)](expression(left), expression(right))


def _call(name: str, node: ast.Call, depth: int) -> Any:
    check_choice("rate", name, _FUNCTIONS)
    options = {str(keyword.arg): _build(keyword.value, depth) for keyword in node.keywords}
    check_options(_FUNCTIONS[name], options)
    return _FUNCTIONS[name](*(_build(argument, depth) for argument in node.args), **options)
