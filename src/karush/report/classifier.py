"""What a report says of a constrained classifier."""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.rates.certificate import Certificate
from karush.plugins.rates.columns import read_column
from karush.plugins.rates.intervals import clopper_pearson, effective_rows
from karush.plugins.rates.verdict import CONFIDENCE, Verdict
from karush.report.page import Assessment

MOST_GROUPS_SHOWN = 50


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
    y: Array, decisions: Array, classes: Array, groups: Mapping[str, Array], weights: Array | None
) -> list[GroupRates]:
    """Rates for all rows, then for the largest groups of each column. `classes` ends with the positive one."""
    weights = np.ones(len(y)) if weights is None else weights
    everyone, positive, accepted = np.ones(len(y), bool), y == classes[-1], decisions == classes[-1]
    events = {"Error": (y != decisions, everyone)}
    if len(classes) == 2:
        events["Positive decisions"] = accepted, everyone
        events |= {"Recall": (accepted, positive), "False positive rate": (accepted, ~positive)}

    def describe(column: str | None, group: Any, rows: Array) -> GroupRates:
        rates = {name: _share(event[rows & among], weights[rows & among]) for name, (event, among) in events.items()}
        return GroupRates(column, group, float(weights[rows].sum()), rates)

    found = [describe(None, None, everyone)]
    for name, values in groups.items():
        column = read_column(name, values, len(y))
        largest = np.sort(np.argsort(-np.bincount(column.codes, weights))[:MOST_GROUPS_SHOWN])
        found += [describe(name, column.values[code], column.codes == code) for code in largest]
    return found


def _share(event: Array, weights: Array) -> Share:
    if not weights.any():
        return Share(np.nan, np.nan, np.nan)
    value, trials = float(np.average(event, weights=weights)), effective_rows(weights)
    low, high = clopper_pearson(np.array(value * trials), np.array(trials), (1 - CONFIDENCE) / 2)
    return Share(value, float(low), float(high))
