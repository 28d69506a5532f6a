"""The functions that combine expressions: maxima, minima and two-sided bounds."""

from collections.abc import Sequence

from karush.core.errors import InputError
from karush.plugins.rates.language.expressions import (
    Constraint,
    Expression,
    Extreme,
    Operand,
    as_expression,
    as_number,
    compare,
)


def maximum(*terms: Operand | Sequence[Operand]) -> Expression:
    """The largest of the terms, over all of their groups. Minimise it, or bound it from above.

    Args:
        terms: Expressions and numbers, or one list of them.

    Example:
        >>> from karush import rates
        >>> rates.maximum(rates.fpr(by="race")) <= 0.1
        maximum(fpr(by='race')) <= 0.1
    """
    return _extreme("maximum", terms)


def minimum(*terms: Operand | Sequence[Operand]) -> Expression:
    """The smallest of the terms, over all of their groups. Maximise it, or bound it from below.

    Args:
        terms: Expressions and numbers, or one list of them.

    Example:
        >>> from karush import rates
        >>> rates.minimum(rates.precision(), rates.recall()) >= 0.7
        minimum(precision(), recall()) >= 0.7
    """
    return _extreme("minimum", terms)


def between(rate: Expression, low: Operand, high: Operand) -> Constraint:
    """Both `rate >= low` and `rate <= high`.

    Args:
        rate: The expression to bound.
        low: A number or an expression.
        high: Likewise. With `low`, a narrow band stands in for an equality.

    Example:
        >>> from karush import rates
        >>> rates.between(rates.positive_rate(), 0.2, 0.8)
        between(positive_rate(), 0.2, 0.8)
    """
    middle = as_expression(rate)
    floor = as_expression(low)
    ceiling = as_expression(high)
    width = as_number(ceiling - floor)
    if width is not None and width < 0:
        raise InputError(f"between takes the rate, the low bound, then the high one, but got {floor} and {ceiling}.")
    parts = (("low", compare(middle, ">=", floor)), ("high", compare(middle, "<=", ceiling)))
    return Constraint(f"between({middle}, {floor}, {ceiling})", parts)


def _extreme(kind: str, terms: Sequence[object]) -> Expression:
    if len(terms) == 1 and isinstance(terms[0], list | tuple):
        terms = terms[0]
    if not terms:
        raise InputError(f"{kind} needs at least one term.")
    return Extreme(kind, tuple(map(as_expression, terms)))
