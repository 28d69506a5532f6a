"""What a report says of an audit. Its page, its text and its summary hold the same figures, and withhold the same."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.rates.audit.count_table import DECISION, LABEL, PERIOD, CountTable
from karush.plugins.rates.audit.result import (
    ALARM_NOTE,
    CERTIFIED,
    FINDING_HEADER,
    INCONCLUSIVE,
    VIOLATED,
    Audit,
    AuditedRule,
    AuditFinding,
    format_figure,
)
from karush.plugins.rates.evaluate.disclosure import WITHHELD_NOTE
from karush.report import charts
from karush.report.confusion import ConfusionMatrix
from karush.report.disclosure import MIN_ROWS, choose_shown, choose_shown_cells
from karush.report.document import (
    Cell,
    Chart,
    Charts,
    Document,
    FigureTable,
    Look,
    Note,
    Paragraph,
    ReportBlock,
    Section,
)
from karush.report.groups import POSITIVE_DECISIONS, GroupRates, GroupTable, Share, group_rates
from karush.report.page import Assessment, Report
from karush.toolkit.data import python_value

_MAX_WATCHED = 8
"""So many findings get a chart, and a column in the table by period."""
_MAX_ALARMS_IN_SUMMARY = 5
_LOOKS: dict[str, Look] = {CERTIFIED: "good", INCONCLUSIVE: "unsure", VIOLATED: "bad"}


def audit_report(audit: Audit, title: str = "the table") -> Report:
    """The page about an audit. It displays in a notebook, prints as text, and has `save(path)`.

    Args:
        audit: What `rates.audit` returned.
        title: What to call the rows, such as a file's name.

    Example:
        >>> from karush import rates
        >>> from karush.report import audit_report
        >>> print(str(audit_report(rates.audit("positive_rate() <= 0.2", [1, 0], counts=[15, 85]))).splitlines()[0])
        Inconclusive. Of 1 rule: 1 inconclusive, at 95% confidence.
    """
    return Report(f"The audit of {title}", [AuditAssessment(title, audit)], history={})


@attrs.frozen(eq=False, repr=False, slots=False)
class AuditAssessment(Assessment):
    """An audit, with its rates by period and by group, and its confusion matrix."""

    audit: Audit

    @cached_property
    def rules(self) -> dict[str, AuditedRule]:
        """The rules, with NaN for each figure that is withheld."""
        return {name: _redact_rule(rule) for name, rule in self.audit.rules.items()}

    @cached_property
    def watched(self) -> list[AuditFinding]:
        """The findings that are shown by period: if there are many, those with an alarm and then the least sure."""
        findings = [each for rule in self.rules.values() for each in rule.findings]
        findings = [each for each in findings if not np.isnan(each.by_period).all()]
        urgent = sorted(findings, key=lambda each: (each.alarm is None, -_reach_past_limit(each)))[:_MAX_WATCHED]
        return [each for each in findings if each in urgent]

    @cached_property
    def groups(self) -> GroupTable | None:
        """Positive decisions are counted on all rows, and the other rates on those with a label."""
        table = self.audit.table
        is_binary = len(self.audit.classes) == 2
        if not table.is_labelled.any() and not is_binary:
            return None
        of_all = self._group_rates(table, DECISION)
        lines = [attrs.evolve(line, rates=_join_rates(line, self._labelled_groups)) for line in of_all]
        denominators = [each.rows for each in self.audit.findings]
        return attrs.evolve(of_all, lines=lines, confusion=self.confusion).beside(denominators)

    @property
    def confusion(self) -> ConfusionMatrix:
        if self._labelled_groups is None:
            return ConfusionMatrix([], None, "It needs labels, and no row has one.")
        return self._labelled_groups.confusion

    def summary(self) -> dict[str, Any]:
        audit = self.audit
        alarmed = [each for rule in self.rules.values() for each in rule.findings if each.alarm]
        return {
            "status": audit.status,
            "confidence": audit.confidence,
            "rows": audit.rows,
            "labelled_rows": audit.labelled_rows,
            "periods": audit.periods,
            "alarms": [attrs.asdict(each.alarm) for each in alarmed if each.alarm],
            "rules": [_summarise_rule(name, rule) for name, rule in self.rules.items()],
            "groups": self.groups.summary() if self.groups else [],
            "confusion_matrix": attrs.asdict(self.confusion),
            "assumptions": audit.assumptions,
        }

    def document(self, earlier: Sequence[Self] = ()) -> Document:
        audit = self.audit
        alarmed = [each for each in audit.findings if each.alarm][:_MAX_ALARMS_IN_SUMMARY]
        summary = [Paragraph(f"This is the audit of {self.title}. {audit.scope}")]
        summary += [Paragraph(f"{each.remark}.", lead=f"{each.public_name}:") for each in alarmed]
        if alarmed:
            summary.append(Paragraph(ALARM_NOTE))
        sections = [self._rules_section()]
        if audit.periods:
            sections.append(self._periods_section())
        if self.groups is not None:
            sections.append(self.groups.section(self.title))
        if audit.labelled_rows:
            sections.append(self.confusion.section(self.title))
        return Document(_LOOKS[audit.status], audit.headline, summary, sections)

    def _rules_section(self) -> Section:
        audit = self.audit
        lines: list[list[str | Cell]] = [
            [*figures, Cell(status, _LOOKS[status], remark)]
            for rule in audit.rules.values()
            for *figures, status, remark in rule.format_findings()
        ]
        blocks: list[ReportBlock] = [FigureTable([name.capitalize() for name in FINDING_HEADER], lines)]
        if any(rule.is_withheld for rule in audit.rules.values()):
            blocks.append(Paragraph(WITHHELD_NOTE))
        by_alarm = " or if its alarm has gone off" if audit.periods else ""
        over_time = ", over all periods together and however often someone looks" if audit.periods else ""
        note = (
            'The value is counted on these rows. On the population that they came from, it lies between "at least" and '
            '"at most". A rule is certified if that whole range is within its limit, violated if none of it is'
            f"{by_alarm}, and otherwise inconclusive. If all rules hold, the chance that any is called violated is "
            f"at most {100 * (1 - audit.confidence):g}%{over_time}."
        )
        return Section("Rules", [*blocks, Note(note), *map(Paragraph, audit.assumptions)])

    def _periods_section(self) -> Section:
        if not self.watched:
            return Section("By period", [Paragraph("The periods have too few rows for their figures to be shown.")])
        periods = self.audit.periods
        numbered = {f"({number})": finding for number, finding in enumerate(self.watched, 1)}
        lines = []
        for position, period in enumerate(periods):
            cells = []
            for finding in self.watched:
                value = finding.by_period[position, 0]
                text = "" if math.isnan(value) else format_figure(value)
                is_alarm = finding.alarm is not None and finding.alarm.period == period
                cells.append(Cell(f"{text} alarm".strip(), "bad") if is_alarm else Cell(text))
            lines.append([Cell(period), *cells])
        blocks: list[ReportBlock] = [
            Note(
                "Each bar is a 95% interval for its period alone. Among many periods some miss by chance, so only the "
                "alarm makes a miss a violation."
            ),
            Charts([Chart(each.public_name, partial(charts.chart_by_period, each, periods)) for each in self.watched]),
            *(Paragraph(finding.public_name, lead=number) for number, finding in numbered.items()),
            FigureTable(["Period", *numbered], lines, "series"),
        ]
        if any(np.isnan(each.by_period).any() for each in self.watched):
            reason = f"a rate has no rows in it, or if it may give away a group of fewer than {MIN_ROWS} rows"
            blocks.append(Paragraph(f"A period is blank if {reason}."))
        return Section("By period", blocks)

    @cached_property
    def _labelled_groups(self) -> GroupTable | None:
        table = self.audit.table
        return self._group_rates(table.take(table.is_labelled), LABEL) if table.is_labelled.any() else None

    def _as_classes(self, table: CountTable, name: str) -> Array:
        classes = self.audit.classes
        return np.asarray(classes[table.columns[name].codes_in([python_value(label) for label in classes])])

    def _group_rates(self, table: CountTable, labels: str) -> GroupTable:
        names = [name for name in table.columns if name not in (DECISION, LABEL, PERIOD)]
        table = table.group_by([DECISION, labels, *names])
        return group_rates(
            self._as_classes(table, labels),
            self._as_classes(table, DECISION),
            self.audit.classes,
            {name: np.array(table.columns[name].values, object)[table.columns[name].codes] for name in names},
            weights=table.sums[:, 0] / table.rows,
            counts=table.rows,
            squared_weights=table.products[:, 0, 0] / table.rows,
        )


def _join_rates(line: GroupRates, labelled: GroupTable | None) -> dict[str, Share | None]:
    """A line's positive decisions, with the rates that the same group has among the labelled rows."""
    rates: dict[str, Share | None] = {}
    if labelled:
        same_group = (each.rates for each in labelled if (each.column, each.group) == (line.column, line.group))
        rates |= next(same_group, dict.fromkeys(labelled[0].rates))
    if POSITIVE_DECISIONS in line.rates:
        rates[POSITIVE_DECISIONS] = line.rates[POSITIVE_DECISIONS]
    return rates


def _reach_past_limit(finding: AuditFinding) -> float:
    return finding.high - finding.limit if finding.sense == "<=" else finding.limit - finding.low


def _redact_rule(rule: AuditedRule) -> AuditedRule:
    """Periods are withheld as groups are: the small ones, and enough others that no total reveals them."""
    findings = []
    for finding, is_shown in zip(rule.findings, _shown_periods(rule), strict=True):
        alarm = finding.alarm and attrs.evolve(finding.alarm, name=finding.public_name)
        by_period = np.where(is_shown[:, None] & ~np.isnan(finding.by_period[:, :1]), finding.by_period, np.nan)
        shown = attrs.evolve(finding, name=finding.public_name, alarm=alarm, by_period=by_period)
        if rule.is_withheld:
            shown = attrs.evolve(shown, value=math.nan, low=math.nan, high=math.nan, rows=math.nan)
        findings.append(shown)
    if rule.is_withheld:
        return attrs.evolve(rule, findings=tuple(findings), rates={}, rates_by_period={})
    is_whole = np.all([~np.isnan(each.by_period[:, 0]) for each in findings], axis=0)
    (has_rates,) = choose_shown([rule.subset_rows], {}, [is_whole])
    rates_by_period = {name: np.where(has_rates, values, np.nan) for name, values in rule.rates_by_period.items()}
    return attrs.evolve(rule, findings=tuple(findings), rates_by_period=rates_by_period)


def _shown_periods(rule: AuditedRule) -> Array:
    """(findings, periods). The groups of one part of a rule, such as the recall in equalized odds, hide one another."""
    rows = np.array([each.rows_by_period for each in rule.findings])
    is_shown = np.zeros(rows.shape, bool)
    if rule.is_withheld:
        return is_shown
    parts = np.array([each.name.rpartition(" [")[0] for each in rule.findings])
    for part in np.unique(parts):
        own_rows = rows[parts == part]
        if len(own_rows) > 1:
            is_shown[parts == part] = choose_shown_cells(own_rows)
        else:
            is_shown[parts == part] = choose_shown([own_rows.T], {}, [np.ones(own_rows.size, bool)])
    return is_shown


def _summarise_rule(name: str, rule: AuditedRule) -> dict[str, Any]:
    findings = []
    for finding in rule.findings:
        fields = attrs.asdict(finding)
        del fields["public_name"], fields["rows_by_period"]
        fields["by_period"] = dict(zip(("value", "low", "high"), finding.by_period.T.tolist(), strict=True))
        findings.append(fields)
    return {
        "name": name,
        "status": rule.status,
        "rows": rule.rows,
        "figures_withheld": rule.is_withheld,
        "findings": findings,
        "rates": dict(rule.rates),
        "rates_by_period": {text: values.tolist() for text, values in rule.rates_by_period.items()},
    }
