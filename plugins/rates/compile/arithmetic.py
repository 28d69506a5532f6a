"""Evaluates an expression by interval arithmetic: from bounds on its rates to bounds on the whole.

Confidence bounds on single rates so become bounds on a constraint, such as a gap between groups. An expression is a
tree of sums, quotients, maxima, minima and absolute values, whose leaves are its terms.
"""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from karush.core.arrays import Array
from karush.plugins.rates.language.expressions import Expression, Extreme, Quotient, Sum, rates_of

Intervals: TypeAlias = Mapping[Expression, tuple[Array, Array]]
"""A lower and an upper bound for each term. All of them broadcast against each other."""

_HUGE = 1e12
"""Stands for infinity, which would give NaN when it is subtracted or multiplied by 0."""


def safe_divide(numerators: Array, denominators: Array) -> Array:
    """Their quotient, with 0 / 0 as 0."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, 1))


def interval(tree: Expression, known: Intervals) -> tuple[Array, Array]:
    """Bounds on `tree`, from bounds on its terms. Equal bounds give its value."""
    match tree:
        case Sum(terms, constant):
            low = high = np.asarray(constant)
            for factor, term in terms:
                term_low, term_high = interval(term, known)
                if factor < 0:
                    term_low, term_high = term_high, term_low
                low = low + factor * term_low
                high = high + factor * term_high
            return low, high
        case Quotient(dividend, divisor):
            corners = [_divide(a, b) for a in interval(dividend, known) for b in interval(divisor, known)]
            return np.min(corners, axis=0), np.max(corners, axis=0)
        case Extreme("abs", (term,)):
            low, high = interval(term, known)
            return np.maximum(np.maximum(low, -high), 0), np.maximum(high, -low)
        case Extreme(kind, terms):
            extreme = np.max if kind == "maximum" else np.min
            lows, highs = zip(*(interval(term, known) for term in terms), strict=True)
            return extreme(np.broadcast_arrays(*lows), axis=0), extreme(np.broadcast_arrays(*highs), axis=0)
    return known[tree]


def possible_range(tree: Expression) -> tuple[float, float]:
    """Bounds that hold for any classifier, from those that the rates declare."""
    known: dict[Expression, tuple[Array, Array]] = {}
    for rate in rates_of(tree):
        least, most = np.clip(rate.definition.bounds, -_HUGE, _HUGE)
        known[rate] = least, most
    low, high = interval(tree, known)
    return float(low), float(high)


def _divide(dividend: Array, divisor: Array) -> Array:
    return np.where(divisor > 0, safe_divide(dividend, divisor), np.sign(dividend) * _HUGE)
