"""What an audit finds. The objects keep every figure, and their text withholds those of small groups."""

import math
from collections.abc import Iterable, Mapping

import attrs

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.plugins.rates.audit.count_table import CountTable
from karush.plugins.rates.evaluate.disclosure import WITHHELD_NOTE
from karush.plugins.rates.evaluate.text_table import format_table

CERTIFIED = "certified"
VIOLATED = "violated"
INCONCLUSIVE = "inconclusive"
WITHIN_NOISE = "past the limit, but within the noise"
ALARM_NOTE = "An alarm is a test of its own, period by period. The value and its bounds are of all periods pooled."

FINDING_HEADER = ("rule", "value", "limit", "at least", "at most", "rows", "result")

_LARGEST_SHOWN = 1e11
"""Interval arithmetic has a larger number in place of infinity."""


@attrs.frozen
class Alarm:
    """A sign that a rule is violated, which stays valid however often someone looks.

    Attributes:
        name: The rule, followed by its group in brackets.
        period: The period in which it went off.
        since: The period in which the violation most likely began. That is an estimate, with no promise.

    Example:
        >>> from karush import rates
        >>> table = {"month": ["Jan", "Jan", "Feb", "Feb"]}
        >>> counts = [100, 900, 300, 700]
        >>> rates.audit("positive_rate() <= 0.2", [1, 0, 1, 0], groups=table, counts=counts, period="month").alarms
        (Alarm(name='positive_rate() <= 0.2', period='Feb', since='Feb'),)
    """

    name: str
    period: str
    since: str


@attrs.frozen(eq=False)
class AuditFinding:
    """What the rows show of one rule for one group.

    Attributes:
        name: The rule, followed by its group in brackets.
        public_name: The name under which it is printed. It leaves out a group that is too small to hide a row.
        value: The rule's left side, less any rates on its right. It is NaN if one of its rates has no rows.
        sense: "<=" or ">=".
        limit: The number on the rule's right side.
        low: With `high`, the confidence bounds on the population's value from which the status follows.
        rows: The fewest rows in the denominator of any of its rates.
        status: "certified", "violated" or "inconclusive".
        alarm: Its alarm, if that has gone off. The status is then "violated", whatever the pooled rows show.
        has_selective_labels: Whether it is biased because having a label depends on the decision. It is then
            "inconclusive".
        by_period: Each period's value, and the ends of a 95% interval for that period alone, (periods, 3).
        rows_by_period: `rows` for each period, (periods,).

    Example:
        >>> from karush import rates
        >>> (finding,) = rates.audit("positive_rate() <= 0.2", [1, 0], counts=[22, 78]).findings
        >>> finding.value, finding.status, finding.remark
        (0.22, 'inconclusive', 'past the limit, but within the noise')
    """

    name: str
    public_name: str
    value: float
    sense: str
    limit: float
    low: float
    high: float
    rows: float
    status: str
    alarm: Alarm | None
    has_selective_labels: bool
    by_period: Array
    rows_by_period: Array

    def is_past_limit(self, value: float) -> bool:
        """Whether this value would break the rule."""
        excess = value - self.limit if self.sense == "<=" else self.limit - value
        return bool(excess > TOLERANCE)

    @property
    def remark(self) -> str:
        """Why it has its status, where the bounds alone do not say."""
        if self.alarm is not None:
            return f"alarm in {self.alarm.period}, most likely since {self.alarm.since}"
        if self.status != INCONCLUSIVE:
            return ""
        if self.has_selective_labels:
            return "whether a row has a label depends on its decision"
        if math.isnan(self.value):
            return "one of its rates has no rows"
        if self.is_past_limit(self.value):
            return WITHIN_NOISE
        return "within the limit, but not proven"


@attrs.frozen(eq=False)
class AuditedRule:
    """One rule, with a finding for each of its groups.

    Attributes:
        findings: One for each group, and for each part of a rule such as `equalized_odds`.
        rates: The value of each rate in it, by its text. It is NaN if the rate has no rows.
        rates_by_period: The same for each period, (periods,).
        rows: How many rows it counts: those with a label if it uses labels, and otherwise all.
        subset_rows: The rows in each of its groups and denominators, by period, (periods, subsets).
        is_withheld: Whether one of those is too small to hide a row, so that no figure of the rule is printed.

    Example:
        >>> from karush import rates
        >>> rule = {"parity": "demographic_parity('sex', ratio=0.8)"}
        >>> rates.audit(rule, [1, 0, 1, 1], groups={"sex": list("FFMM")}).rules["parity"].rates
        {"positive_rate(where={'sex': 'F'})": 0.5, "positive_rate(where={'sex': 'M'})": 1.0}
    """

    findings: tuple[AuditFinding, ...]
    rates: Mapping[str, float]
    rates_by_period: Mapping[str, Array]
    rows: float
    subset_rows: Array
    is_withheld: bool

    @property
    def status(self) -> str:
        """The worst of its findings: "violated", then "inconclusive", then "certified"."""
        return _worst(each.status for each in self.findings)

    def format_findings(self) -> list[tuple[str, ...]]:
        """The findings as they may be published: the cells under `FINDING_HEADER`, and then the remark."""
        lines: list[tuple[str, ...]] = []
        for each in self.findings:
            figures = *map(format_figure, (each.value, each.low, each.high)), f"{each.rows:,.0f}"
            value, low, high, rows = ("", "", "", "") if self.is_withheld else figures
            remark = "" if self.is_withheld and each.alarm is None else each.remark
            lines.append(
                (each.public_name, value, f"{each.sense} {each.limit:g}", low, high, rows, each.status, remark)
            )
        return lines


@attrs.frozen(eq=False, repr=False)
class Audit:
    """Whether some decisions meet some rules on the population that the rows came from.

    If all rules hold, the chance that any is called "violated" is at most 1 - `confidence`. With periods, that covers
    all looks at a growing table together. A rule that does not hold is called "certified" with at most that chance.

    Attributes:
        confidence: The level of the tests.
        rules: Each rule, by its name.
        periods: Their names, in the order of time.
        classes: The possible decisions. Of two, the positive one is the second.
        table: The counts that all figures come from.
        assumptions: What the result rests on that Karush could not check.

    Example:
        >>> from karush import rates
        >>> result = rates.audit("positive_rate() <= 0.2", [1, 0], counts=[150, 850])
        >>> result.status, result.rows
        ('certified', 1000.0)
    """

    confidence: float
    rules: Mapping[str, AuditedRule]
    periods: tuple[str, ...]
    classes: Array
    table: CountTable
    assumptions: tuple[str, ...]

    @property
    def status(self) -> str:
        """The worst of the rules: "violated", then "inconclusive", then "certified"."""
        return _worst(rule.status for rule in self.rules.values())

    @property
    def findings(self) -> tuple[AuditFinding, ...]:
        """Those of all rules."""
        return tuple(finding for rule in self.rules.values() for finding in rule.findings)

    @property
    def alarms(self) -> tuple[Alarm, ...]:
        """Those that have gone off, with the earliest first."""
        alarms = [finding.alarm for finding in self.findings if finding.alarm is not None]
        return tuple(sorted(alarms, key=lambda alarm: self.periods.index(alarm.period)))

    @property
    def rows(self) -> float:
        """The number of rows."""
        return float(self.table.rows.sum())

    @property
    def labelled_rows(self) -> float:
        """How many of them have a label."""
        return float(self.table.rows[self.table.is_labelled].sum())

    @property
    def headline(self) -> str:
        """The result in one sentence."""
        statuses = [rule.status for rule in self.rules.values()]
        counts = [f"{statuses.count(each)} {each}" for each in (VIOLATED, INCONCLUSIVE, CERTIFIED) if each in statuses]
        rules = "1 rule" if len(statuses) == 1 else f"{len(statuses)} rules"
        return f"{self.status.capitalize()}. Of {rules}: {', '.join(counts)}, at {100 * self.confidence:g}% confidence."

    @property
    def scope(self) -> str:
        """Which rows it is about, in one sentence."""
        text = f"It counts {self.rows:,.0f} rows"
        if len(self.periods) > 1:
            text += f" in {len(self.periods):,} periods, from {self.periods[0]} to {self.periods[-1]}"
        if 0 < self.labelled_rows < self.rows:
            return f"{text}. Rules that use labels count the {self.labelled_rows:,.0f} that have one."
        return f"{text}."

    def __repr__(self) -> str:
        cells = [
            (*figures, f"{status}: {remark}" if remark else status)
            for rule in self.rules.values()
            for *figures, status, remark in rule.format_findings()
        ]
        lines = [self.headline, self.scope, *format_table(FINDING_HEADER, cells)]
        if self.alarms:
            lines.append(ALARM_NOTE)
        if any(rule.is_withheld for rule in self.rules.values()):
            lines.append(WITHHELD_NOTE)
        return "\n".join([*lines, *self.assumptions])


def format_figure(value: float) -> str:
    if math.isnan(value):
        return "no rows"
    return "no bound" if abs(value) > _LARGEST_SHOWN else f"{value:,.4f}"


def _worst(statuses: Iterable[str]) -> str:
    found = set(statuses)
    return next((status for status in (VIOLATED, INCONCLUSIVE) if status in found), CERTIFIED)
