"""Rewrites an expression as a sum of maxima of affine functions of its rates, which is convex in them.

    abs(a - b) + c  becomes  max(a - b + c, b - a + c)

Linear programs and Lagrangian training both need that form. An expression that has none is refused here.
"""

import math
from itertools import product
from typing import TypeAlias

from karush.core.errors import InputError
from karush.plugins.rates.language.expressions import Comparison, Expression, Extreme, Quotient, Sum, as_number

MAX_AFFINE_FUNCTIONS = 100_000

Affine: TypeAlias = dict[Expression | None, float]
"""The coefficient of each term, with the constant under None."""

SumOfMaxima: TypeAlias = list[list[Affine]]
"""The sum, over the outer list, of the largest function in each inner one."""

_MAX_MAGNITUDE = 1e100
"""Coefficients are multiplied by amounts and divided by each other, which must not overflow."""
_ABOVE_ZERO = 1e-6
"""0 / 0 counts as 0, so a quotient must clear a positive floor by this much once its divisor is multiplied out."""


def convex_form(tree: Expression) -> SumOfMaxima:
    """`tree`, with all of its affine summands merged into the first maximum."""
    maxima = _maxima(tree, 1.0)
    affine_part = _add([functions[0] for functions in maxima if len(functions) == 1])
    true_maxima = [functions for functions in maxima if len(functions) > 1]
    zero: Affine = {}
    first, *others = true_maxima or [[zero]]
    return [[_add([function, affine_part]) for function in first], *others]


def excess_of(comparison: Comparison) -> Expression:
    """An expression that is at most 0 where `comparison` holds, with a quotient's divisor multiplied out."""
    quotient = comparison.left
    bound = as_number(comparison.right)
    if not isinstance(quotient, Quotient) or bound is None:
        return comparison.violation
    difference = quotient.dividend - bound * quotient.divisor
    if comparison.sense == "<=":
        return difference
    return (_ABOVE_ZERO if bound > 0 else 0.0) - difference


def _maxima(tree: Expression, factor: float) -> SumOfMaxima:
    match tree:
        case Sum(terms, constant):
            inner = [functions for own, term in terms for functions in _maxima(term, factor * own)]
            return [*inner, [{None: factor * constant}]]
        case Quotient():
            raise InputError(f"A ratio such as {tree!r:.200} can only be compared with a number, as in a / b >= 0.8.")
        case Extreme(kind, terms):
            is_concave = factor < 0 if kind == "maximum" else factor > 0
            if len(terms) > 1 and is_concave:
                raise InputError(
                    f"{tree!r:.200} is used as a choice among its terms, which cannot be trained. "
                    "Bound a maximum or an abs from above, and a minimum from below."
                )
            return [[function for term in terms for function in _as_one_maximum(convex_form(factor * term))]]
    return [[{tree: factor}]]


def _as_one_maximum(form: SumOfMaxima) -> list[Affine]:
    """A sum of maxima is the maximum of the sums, over every choice of one function from each."""
    if math.prod(map(len, form)) > MAX_AFFINE_FUNCTIONS:
        raise InputError(f"The nested maxima come to more than {MAX_AFFINE_FUNCTIONS:,} terms.")
    return [_add(list(choice)) for choice in product(*form)]


def _add(functions: list[Affine]) -> Affine:
    total: Affine = {}
    for function in functions:
        for term, coefficient in function.items():
            total[term] = total.get(term, 0.0) + coefficient
            if coefficient and not 1 / _MAX_MAGNITUDE <= abs(coefficient) <= _MAX_MAGNITUDE:
                raise InputError(f"A factor or a bound of {coefficient:.3g} is too large or too small to work with.")
    return total
