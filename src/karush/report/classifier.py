"""What a report says of a constrained classifier."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.rates.compile.columns import read_column
from karush.plugins.rates.evaluate.certificate import Certificate
from karush.plugins.rates.evaluate.intervals import clopper_pearson, effective_rows, weight_moments
from karush.plugins.rates.evaluate.verdict import CONFIDENCE, Verdict
from karush.report.page import Assessment
from karush.toolkit.data.lazy import Values, filled, total

MAX_GROUPS_SHOWN = 50


@attrs.frozen
class Share:
    """A rate with its exact 95% interval. It is NaN if no row counts towards it."""

    value: float
    low: float
    high: float


@attrs.frozen
class GroupRates:
    """`column` is None for all rows together."""

    column: str | None
    group: Any
    rows: float
    rates: dict[str, Share]


@attrs.frozen(eq=False, repr=False)
class ClassifierAssessment(Assessment):
    template: ClassVar[str] = "classifier.html"
    verdict: Verdict
    certificate: Certificate | None
    remark: str
    """Why there is no certificate."""
    groups: list[GroupRates]
    unconstrained: float | None
    """The objective that a model fitted without the constraints has on these rows."""
    unchecked: list[str]
    """The fit's requirements on groups that have no row here."""

    @property
    def passed(self) -> bool:
        return self.verdict.feasible and not self.unchecked

    def summary(self) -> dict[str, Any]:
        verdict, certificate = self.verdict, self.certificate
        return {
            **attrs.asdict(verdict),
            "feasible": self.passed,
            "unchecked": self.unchecked,
            "certificate": certificate and {"status": certificate.status, **attrs.asdict(certificate)},
            "unconstrained_objective": self.unconstrained,
            "groups": [attrs.asdict(group) for group in self.groups],
        }

    def __repr__(self) -> str:
        certificate = [str(self.certificate)] if self.certificate and self.certificate.findings else []
        unchecked = [f"NOT CHECKED, because its group has no row here: {name}" for name in self.unchecked]
        return "\n".join([f"On {self.title}:", *unchecked, str(self.verdict), *certificate])


def group_rates(
    y: Values, decisions: Values, classes: Array, groups: Mapping[str, Values], weights: Values | None
) -> list[GroupRates]:
    """Rates for all rows, then for the largest groups of each column. `classes` ends with the positive one."""
    weights = filled(y, 1.0) if weights is None else weights

    def describe(name: str | None, codes: Values, values: tuple[Any, ...]) -> list[GroupRates]:
        moments = total(partial(_moments, classes, len(values)), codes, y, decisions, weights)
        sizes = moments[0].sum((1, 2))
        largest = np.sort(np.argsort(-sizes)[:MAX_GROUPS_SHOWN])
        return [GroupRates(name, values[at], float(sizes[at]), _rates(moments[:, at], len(classes))) for at in largest]

    found = describe(None, filled(y, 0), (None,))
    for name, values in groups.items():
        column = read_column(name, values, len(y))
        found += describe(name, column.codes, column.values)
    return found


def _moments(classes: Array, groups: int, codes: Array, y: Array, decisions: Array, weights: Array) -> Array:
    """The `weight_moments` by group, by whether the label is positive, and by whether the decision is wrong."""
    places = codes * 4 + (y == classes[-1]) * 2 + (y != decisions)
    return np.array([np.bincount(places, each, 4 * groups) for each in weight_moments(weights)]).reshape(
        -1, groups, 2, 2
    )


def _rates(moments: Array, classes: int) -> dict[str, Share]:
    (_, false_alarms), (found, missed) = moments[0]
    negatives, positives = moments.sum(2).T
    rates = {"Error": _share(false_alarms + missed, negatives + positives)}
    if classes == 2:
        rates["Positive decisions"] = _share(false_alarms + found, negatives + positives)
        rates |= {"Recall": _share(found, positives), "False positive rate": _share(false_alarms, negatives)}
    return rates


def _share(weight: float, among: Array) -> Share:
    if not among[0]:
        return Share(np.nan, np.nan, np.nan)
    value, trials = float(weight / among[0]), effective_rows(among)
    low, high = clopper_pearson(np.array(value * trials), np.array(trials), (1 - CONFIDENCE) / 2)
    return Share(value, float(low), float(high))
