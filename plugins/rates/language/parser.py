"""Reads the rate language from text. Python parses the syntax, and nothing in the text is ever run."""

import ast
import inspect
import operator
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from karush.core import registry
from karush.core.errors import InputError, check_choice, check_options
from karush.plugins.rates.language import combinators, fairness, score_terms, terms, vocabulary
from karush.plugins.rates.language.expressions import MAX_DEPTH, Constraint, Expression, as_expression

MAX_CHARACTERS = 20_000

FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": lambda term: abs(as_expression(term))} | {
    name: function
    for module in (combinators, fairness, score_terms, terms, vocabulary)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
"""The public functions of the language. Any other name in a text is looked up among the registered rates."""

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
    """The expression or constraint that `text` spells.

    Args:
        text: Calls of the functions of `karush.rates` and of registered rates, with numbers and arithmetic.

    Example:
        >>> from karush import rates
        >>> rule = rates.parse("recall(by='sex') >= recall() - 0.05")
        >>> rule == (rates.recall(by="sex") >= rates.recall() - 0.05)
        True
    """
    if not isinstance(text, str):
        raise InputError(f"parse takes text, but got {text!r}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"An expression may have at most {MAX_CHARACTERS:,} characters, but got {len(text):,}.")
    try:
        # Python warns of odd escapes and literals, which are either refused below or harmless.
        with warnings.catch_warnings(action="ignore"):
            syntax = ast.parse(text.replace("\n", " ").strip(), mode="eval")
        built = _build(syntax.body, 0)
        return built if isinstance(built, Constraint) else as_expression(built)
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
            as_expression(value)  # Refuses anything but a number or an expression.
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
            return _call(_find_function(name), node, depth + 1)
        case ast.Name(id=name):
            _find_function(name)
            raise InputError(f"Write {name}() with its brackets.")
    raise InputError(f"Only rates, numbers and arithmetic are allowed, but got {ast.unparse(node)[:80]!r}.")


def _apply(sign: ast.AST, left: object, right: object) -> Any:
    return _OPERATORS[type(sign)](as_expression(left), as_expression(right))


def _find_function(name: str) -> Callable[..., Any]:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    # A name that two plugins share is listed with its provider, and `rate` then says that it is ambiguous.
    registered = [listed.rpartition(":")[2] for listed in registry.components("rate")]
    check_choice("rate", name, {*FUNCTIONS, *registered})
    return partial(terms.rate, name)


def _call(function: Callable[..., Any], node: ast.Call, depth: int) -> Any:
    arguments = [_build(argument, depth) for argument in node.args]
    options = {str(keyword.arg): _build(keyword.value, depth) for keyword in node.keywords}
    if len(options) < len(node.keywords):
        raise InputError("A call may name each option only once.")
    check_options(function, options)
    return function(*arguments, **options)
