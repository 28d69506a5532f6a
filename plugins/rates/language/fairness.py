"""The usual group fairness requirements, by name."""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

import attrs

from karush.core.errors import InputError, check_choice, check_positive
from karush.plugins.rates.language.combinators import maximum, minimum
from karush.plugins.rates.language.expressions import (
    Comparison,
    Constraint,
    Expression,
    RateTerm,
    as_expression,
    as_number,
    compare,
)
from karush.plugins.rates.language.vocabulary import fpr, positive_rate, recall


class Closeness(TypedDict, total=False):
    """How close the groups must be. Give exactly one."""

    gap_to_overall: float
    """Each group's rate is within this of the overall rate, so two groups may differ by twice as much."""
    gap_between_groups: float
    """The highest and the lowest group are within this of each other."""
    ratio: float
    """The lowest group's rate is at least this share of the highest. 0.8 is the 80% rule."""


def gap_to_overall(rate: RateTerm) -> Expression:
    """For each group of `rate`, its distance from the same rate over all groups.

    Args:
        rate: A rate with `by=`.

    Example:
        >>> from karush import rates
        >>> rates.gap_to_overall(rates.fnr(by="sex"))
        abs(fnr(by='sex') - fnr())
    """
    _require_groups(rate)
    return abs(rate - attrs.evolve(rate, by=()))


def gap_between_groups(rate: RateTerm) -> Expression:
    """The highest group's rate minus the lowest group's.

    Args:
        rate: A rate with `by=`.

    Example:
        >>> from karush import rates
        >>> rates.gap_between_groups(rates.precision(by="sex"))
        maximum(precision(by='sex')) - minimum(precision(by='sex'))
    """
    _require_groups(rate)
    return maximum(rate) - minimum(rate)


def demographic_parity(by: str | Sequence[str], **closeness: Unpack[Closeness]) -> Constraint:
    """The groups have about the same share of positive decisions.

    Args:
        by: The group column, or several whose combinations are the groups.
        closeness: One of `gap_to_overall`, `gap_between_groups` and `ratio`.

    Example:
        >>> from karush import rates
        >>> rates.demographic_parity("sex", ratio=0.8)
        demographic_parity(by='sex', ratio=0.8)
    """
    return _parity("demographic_parity", [positive_rate(by=by)], closeness)


def equal_opportunity(by: str | Sequence[str], **closeness: Unpack[Closeness]) -> Constraint:
    """The groups have about the same recall (Hardt, Price and Srebro, 2016).

    Args:
        by: The group column, or several whose combinations are the groups.
        closeness: One of `gap_to_overall`, `gap_between_groups` and `ratio`.

    Example:
        >>> from karush import rates
        >>> rates.equal_opportunity("sex", gap_between_groups=0.05)
        equal_opportunity(by='sex', gap_between_groups=0.05)
    """
    return _parity("equal_opportunity", [recall(by=by)], closeness)


def equalized_odds(by: str | Sequence[str], **closeness: Unpack[Closeness]) -> Constraint:
    """The groups have about the same recall, and about the same false positive rate.

    Args:
        by: The group column, or several whose combinations are the groups.
        closeness: One of `gap_to_overall`, `gap_between_groups` and `ratio`.

    Example:
        >>> from karush import rates
        >>> rates.equalized_odds(("sex", "race"), gap_to_overall=0.05)
        equalized_odds(by=('sex', 'race'), gap_to_overall=0.05)
    """
    return _parity("equalized_odds", [recall(by=by), fpr(by=by)], closeness)


def _require_groups(rate: RateTerm) -> None:
    if not isinstance(rate, RateTerm) or not rate.by:
        raise InputError(f"A gap needs a rate with groups, such as recall(by='sex'), but got {rate!r}.")


def _parity(name: str, rates: Sequence[RateTerm], closeness: Mapping[str, object]) -> Constraint:
    for option in closeness:
        check_choice(f"option of {name}", option, Closeness.__annotations__)
    if len(closeness) != 1:
        raise InputError(f"{name} takes exactly one of {', '.join(Closeness.__annotations__)}.")
    ((measure, given),) = closeness.items()
    check_positive(measure, given, or_zero=True)
    bound = as_expression(given)
    parts = []
    for rate in rates:
        _require_groups(rate)
        tag = rate.kind if len(rates) > 1 else ""
        parts.append((tag, _closeness(rate, measure, bound)))
    columns = rates[0].by
    by = columns[0] if len(columns) == 1 else columns
    return Constraint(f"{name}(by={by!r}, {measure}={as_number(bound)!r})", tuple(parts))


def _closeness(rate: RateTerm, measure: str, bound: Expression) -> Comparison:
    if measure == "ratio":
        return compare(minimum(rate) / maximum(rate), ">=", bound)
    if measure == "gap_to_overall":
        return compare(gap_to_overall(rate), "<=", bound)
    return compare(gap_between_groups(rate), "<=", bound)
