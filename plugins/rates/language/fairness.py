"""The usual group fairness requirements, by name."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import attrs

from karush.core.errors import InputError, check_choice, check_positive
from karush.plugins.rates.language.expressions import Constraint, Expression, Rate
from karush.plugins.rates.language.vocabulary import fpr, maximum, minimum, positive_rate, recall


class Closeness(TypedDict, total=False):
    """How close the groups must be. Give exactly one."""

    gap_to_overall: float
    """Each group's rate is within this of the overall rate, so two groups may differ by twice as much."""
    gap_between_groups: float
    """The highest and the lowest group are within this of each other."""
    ratio: float
    """The lowest group's rate is at least this share of the highest. 0.8 is the 80% rule."""


def gap_to_overall(rate: Rate) -> Expression:
    """For each group of `rate`, its distance from the same rate over all groups."""
    return abs(_grouped(rate) - attrs.evolve(rate, by=()))


def gap_between_groups(rate: Rate) -> Expression:
    """The highest group's rate minus the lowest group's."""
    return maximum(_grouped(rate)) - minimum(rate)


def demographic_parity(by: str | Sequence[str], **closeness: Unpack[Closeness]) -> Constraint:
    """The groups have about the same share of positive decisions."""
    return _parity("demographic_parity", [positive_rate], by, closeness)


def equal_opportunity(by: str | Sequence[str], **closeness: Unpack[Closeness]) -> Constraint:
    """The groups have about the same recall (Hardt, Price and Srebro, 2016)."""
    return _parity("equal_opportunity", [recall], by, closeness)


def equalized_odds(by: str | Sequence[str], **closeness: Unpack[Closeness]) -> Constraint:
    """The groups have about the same recall, and about the same false positive rate."""
    return _parity("equalized_odds", [recall, fpr], by, closeness)


def _grouped(rate: Rate) -> Rate:
    if not isinstance(rate, Rate) or not rate.by:
        raise InputError(f"A gap needs a rate with groups, such as recall(by='sex'), but got {rate!r}.")
    return rate


def _parity(name: str, kinds: Sequence[Callable[..., Rate]], by: Any, closeness: Any) -> Constraint:
    for option in closeness:
        check_choice(f"option of {name}", option, Closeness.__annotations__)
    if len(closeness) != 1:
        raise InputError(f"{name} takes exactly one of {', '.join(Closeness.__annotations__)}.")
    ((measure, bound),) = closeness.items()
    check_positive(measure, bound, or_zero=True)
    rates = [_grouped(kind(by=by)) for kind in kinds]
    parts = tuple((rate.kind if len(rates) > 1 else "", _close(rate, measure, bound).parts[0][1]) for rate in rates)
    columns = rates[0].by
    return Constraint(f"{name}(by={columns if columns[1:] else columns[0]!r}, {measure}={float(bound)!r})", parts)


def _close(rate: Rate, measure: str, bound: float) -> Constraint:
    if measure == "ratio":
        return minimum(rate) / maximum(rate) >= bound
    return (gap_to_overall if measure == "gap_to_overall" else gap_between_groups)(rate) <= bound
