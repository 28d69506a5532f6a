"""Two readings of an expression without groups: as a convex piecewise linear form, and as an interval."""

import math
from collections.abc import Mapping
from itertools import product
from typing import TypeAlias

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.language.expressions import Comparison, Expression, Extreme, Quotient, Sum, as_number

MAX_PIECES = 100_000

Piece: TypeAlias = dict[Expression | None, float]
"""The factor of each rate in a linear function, with the constant under None."""

Form: TypeAlias = list[list[Piece]]
"""A sum of blocks, each of which is the largest of its pieces."""

_HUGE = 1e12
_ABOVE_ZERO = 1e-6


def convex_form(tree: Expression) -> Form:
    """`tree` with its linear parts merged into one block."""
    blocks = _blocks(tree, 1.0)
    linear = _total([block[0] for block in blocks if len(block) == 1])
    first, *others = [block for block in blocks if len(block) > 1] or [[{}]]
    return [[_total([piece, linear]) for piece in first], *others]


def cleared(comparison: Comparison) -> Expression:
    """An expression that is at most 0 where `comparison` holds, with a quotient's denominator multiplied out."""
    quotient, bound = comparison.left, as_number(comparison.right)
    if not isinstance(quotient, Quotient) or bound is None:
        return comparison.violation
    leaves = [leaf for leaf in quotient.bottom.walk() if not leaf.children]
    if interval(quotient.bottom, dict.fromkeys(leaves, (np.zeros(()), np.ones(()))))[0] < 0:
        raise InputError(f"The denominator of {quotient} could be negative.")
    excess = quotient.top - bound * quotient.bottom
    # 0 / 0 counts as 0, so it must not pass a lower bound.
    return excess if comparison.sense == "<=" else _ABOVE_ZERO * (bound > 0) - excess


def interval(tree: Expression, known: Mapping[Expression, tuple[Array, Array]]) -> tuple[Array, Array]:
    """Bounds on `tree`, from bounds on its rates. Equal bounds give its value."""
    match tree:
        case Sum(terms, constant):
            low = high = np.asarray(constant)
            for factor, term in terms:
                ends = interval(term, known)
                low, high = low + factor * ends[factor < 0], high + factor * ends[factor >= 0]
            return low, high
        case Quotient(top, bottom):
            corners = [_divide(a, b) for a in interval(top, known) for b in interval(bottom, known)]
            return np.min(corners, axis=0), np.max(corners, axis=0)
        case Extreme(kind, terms):
            pick = np.max if kind == "maximum" else np.min
            lows, highs = zip(*(interval(term, known) for term in terms), strict=True)
            return pick(np.broadcast_arrays(*lows), axis=0), pick(np.broadcast_arrays(*highs), axis=0)
    return known[tree]


def _divide(top: Array, bottom: Array) -> Array:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), np.sign(top) * _HUGE)


def _blocks(tree: Expression, factor: float) -> Form:
    match tree:
        case Sum(terms, constant):
            inner = [block for own, term in terms for block in _blocks(term, factor * own)]
            return [*inner, [{None: factor * constant}]]
        case Quotient():
            raise InputError(f"A ratio such as {tree!r:.200} can only be compared with a number, as in a / b >= 0.8.")
        case Extreme(kind, terms):
            if len(terms) > 1 and factor and (factor > 0) != (kind == "maximum"):
                raise InputError(
                    f"{tree!r:.200} is used as a choice among its terms, which cannot be trained. "
                    "Bound a maximum or an abs from above, and a minimum from below."
                )
            return [[piece for term in terms for piece in _pieces(convex_form(factor * term))]]
    return [[{tree: factor}]]


def _pieces(form: Form) -> list[Piece]:
    """The single block that equals `form`."""
    if math.prod(map(len, form)) > MAX_PIECES:
        raise InputError(f"The nested maxima come to more than {MAX_PIECES:,} terms.")
    return [_total(list(choice)) for choice in product(*form)]


def _total(pieces: list[Piece]) -> Piece:
    total: Piece = {}
    for piece in pieces:
        for term, factor in piece.items():
            total[term] = total.get(term, 0.0) + factor
    return total
