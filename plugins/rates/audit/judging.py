"""Judges each rule from a table of counts, by the bounds that certificates use and by the alarm.

A rule is certified only if each of its lines passes its own test, so each is tested at the full level. One line is
enough for "violated", so all lines of all rules share the level for that. With periods, so do all looks.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, unknown
from karush.core.selector import TOLERANCE
from karush.plugins.rates.audit.alarm import find_crossings, period_weights
from karush.plugins.rates.audit.count_table import DECISION, LABEL, PERIOD, CountTable
from karush.plugins.rates.audit.counted_rule import CountedRule
from karush.plugins.rates.audit.periods import order_periods
from karush.plugins.rates.audit.result import (
    CERTIFIED,
    INCONCLUSIVE,
    VIOLATED,
    Alarm,
    Audit,
    AuditedRule,
    AuditFinding,
)
from karush.plugins.rates.audit.selective_labels import has_selective_labels
from karush.plugins.rates.compile.arithmetic import Intervals, interval, safe_divide
from karush.plugins.rates.compile.rows import MAX_CLASSES, label_array
from karush.plugins.rates.evaluate.certificate import assumptions_on_weights
from karush.plugins.rates.evaluate.disclosure import is_small, public_names
from karush.plugins.rates.evaluate.intervals import rate_intervals
from karush.plugins.rates.evaluate.melding import bound_expression
from karush.plugins.rates.evaluate.verdict import CONFIDENCE
from karush.plugins.rates.language.expressions import (
    Comparison,
    Constraint,
    Expression,
    Extreme,
    Quotient,
    Sum,
    rates_of,
)
from karush.toolkit.data import Scalar, python_value, sort_values

_ALARM_SHARE = 0.8
"""The alarm's share of the chance of a false "violated". The rest is for the pooled rows, at all looks together."""
_VALUES_QUOTED = 6
_UNBOUNDED = (-1e300, 1e300)
"""Finite, so that JSON can hold it."""
_INDEPENDENCE = "It assumes that each row is an independent case, and that the model was not trained on these rows."


def judge_counts(
    rules: Mapping[str, Constraint],
    table: CountTable,
    positive: object,
    positive_label: object,
    confidence: float,
    date_order: str | None = None,
) -> Audit:
    """The audit of some counted rows. `date_order` says whether "day" or "month" is first in a period's name."""
    assumptions = [_INDEPENDENCE, *assumptions_on_weights(table.largest, is_weighted=table.is_weighted)]
    if positive_label is None:
        classes = _find_classes(table, python_value(positive))
    else:
        classes = _find_classes(table.group_by([DECISION]), python_value(positive))
        table = _labels_as_decisions(table, classes, python_value(positive_label))
        no, yes = map(python_value, classes)
        assumptions.append(f"The label {python_value(positive_label)!r} is shown as {yes!r}, and the other as {no!r}.")
    assumptions += _remarks_on_lone_groups(rules, table)
    periods: tuple[str, ...] = ()
    tail = 1 - confidence
    pooled_tail = tail
    if PERIOD in table.columns:
        column, on_order = order_periods(table.columns[PERIOD], date_order)
        table = table.with_column(PERIOD, column)
        periods = tuple(map(str, column.values))
        assumptions += on_order
        pooled_tail = tail * (1 - _ALARM_SHARE) * period_weights(len(periods))[-1]

    is_selective = has_selective_labels(table)
    audited = {}
    for name, constraint in rules.items():
        rule = CountedRule(name, constraint, table, classes)
        alarms = {}
        if periods:
            crossings = find_crossings(rule, tail * _ALARM_SHARE / len(rules))
            alarms = {line: Alarm(line, periods[each.period], periods[each.since]) for line, each in crossings.items()}
        audited[name] = _judge_rule(rule, len(periods), alarms, pooled_tail / len(rules), tail, is_selective)
    return Audit(float(confidence), audited, periods, classes, table, tuple(assumptions))


def _remarks_on_lone_groups(rules: Mapping[str, Constraint], table: CountTable) -> list[str]:
    """A gap among one group is 0, which must not pass for parity. A column with no value at all is refused."""
    sides = (side for rule in rules.values() for _, each in rule.parts for side in (each.left, each.right))
    remarks = []
    for name in dict.fromkeys(name for rate in rates_of(*sides) for name in rate.by):
        values = table.values_present(name)
        if list(values) == [None]:
            raise InputError(f"The column {name!r} is empty, so there are no groups to compare.")
        if len(values) == 1:
            remarks.append(f"All rows have the same {name!r}, so this says nothing of how its groups compare.")
    return remarks


def _judge_rule(
    rule: CountedRule,
    periods: int,
    alarms: Mapping[str, Alarm],
    violated_tail: float,
    certified_tail: float,
    labels_are_selective: bool,
) -> AuditedRule:
    compiled = rule.compiled
    evidence = rule.evidence()
    # The first table is that of all rows, and those of the periods follow.
    numerators, denominators = compiled.counts(np.vstack([evidence.table, rule.tables[:periods]]))
    values = safe_divide(numerators, denominators)
    is_defined = denominators > 0
    exact = compiled.as_intervals(values)
    by_period = _period_intervals(rule, periods)
    rows_of_rate = rule.denominator_rows.sum(0)
    anonymous = public_names(compiled)

    findings = []
    for (name, comparison), unit in zip(compiled.comparisons.items(), compiled.violation_units, strict=True):
        tree = comparison.violation
        own_rates = [compiled.terms[rate] for rate in rates_of(tree)]
        is_biased = labels_are_selective and bool(rule.needs_labels_across_decisions[own_rates].any())
        if is_biased:
            alarm = None
            least, most = _UNBOUNDED
        else:
            alarm = alarms.get(name)
            least, most = bound_expression(evidence, tree, violated_tail / len(compiled.names), certified_tail)
        status = INCONCLUSIVE
        if least / unit > TOLERANCE or alarm is not None:
            status = VIOLATED
        elif most / unit <= TOLERANCE:
            status = CERTIFIED
        measured, limit = _against_a_number(comparison)
        bounds = (limit + least, limit + most) if comparison.sense == "<=" else (limit - most, limit - least)
        possible = _possible_values(measured)
        low, high = np.clip(bounds, *possible).tolist()
        own_values = np.where(is_defined[:, own_rates].all(1), interval(measured, exact)[0], np.nan)
        findings.append(
            AuditFinding(
                name=name,
                public_name=anonymous.get(name, name),
                value=float(own_values[0]),
                sense=comparison.sense,
                limit=limit,
                low=low,
                high=high,
                rows=float(rows_of_rate[own_rates].min()),
                status=status,
                alarm=alarm,
                has_selective_labels=is_biased,
                by_period=np.column_stack([own_values[1:], *np.clip(interval(measured, by_period), *possible)]),
                rows_by_period=rule.denominator_rows[:periods, own_rates].min(1),
            )
        )

    rates = dict(zip(map(str, compiled.rates), np.where(is_defined, values, np.nan).T, strict=True))
    return AuditedRule(
        findings=tuple(findings),
        rates={text: float(each[0]) for text, each in rates.items()},
        rates_by_period={text: each[1:] for text, each in rates.items()},
        rows=evidence.units,
        subset_rows=rule.subset_rows[:periods],
        is_withheld=bool(anonymous) or any(map(is_small, rule.subset_rows.sum(0))),
    )


def _against_a_number(comparison: Comparison) -> tuple[Expression, float]:
    """The comparison with all of its rates on the left: that side, and the number on the right."""
    limit = comparison.right.constant if isinstance(comparison.right, Sum) else 0.0
    return comparison.left - (comparison.right - limit), limit


def _possible_values(tree: Expression) -> tuple[float, float]:
    """Interval arithmetic does not know that a gap is never below 0, or a ratio of lowest to highest above 1."""
    match tree:
        case Sum(((1.0, Extreme("maximum", highest)), (-1.0, Extreme("minimum", lowest))), 0.0) if highest == lowest:
            return 0.0, math.inf
        case Quotient(Extreme("minimum", lowest), Extreme("maximum", highest)) if highest == lowest:
            return -math.inf, 1.0
    return -math.inf, math.inf


def _period_intervals(rule: CountedRule, periods: int) -> Intervals:
    """Bounds on each rate in each period, such that those of one line hold together at 95%."""
    rates = rule.compiled.rates
    rates_in_a_line = max(len(rates_of(each.violation)) for each in rule.compiled.comparisons.values())
    tail = (1 - CONFIDENCE) / 2 * len(rates) / rates_in_a_line
    bounds = np.zeros((len(rates), 2, periods))
    for period in range(periods):
        found = rate_intervals(rule.evidence(slice(period, period + 1)), rates, tail, worst_case=False)
        bounds[..., period] = list(found.values())
    return {rate: (low, high) for rate, (low, high) in zip(rates, bounds, strict=True)}


def _find_classes(table: CountTable, positive: Scalar) -> Array:
    """The values of the decisions and the labels. Of two, the positive one comes second."""
    decisions = table.values_present(DECISION)
    labels = [each for each in table.values_present(LABEL) if each is not None] if LABEL in table.columns else []
    if None in decisions:
        raise InputError("Some rows have no decision. Only a label may be missing.")
    if any(isinstance(each, float) for each in decisions):
        raise InputError(f"The decisions look like scores: {_quote(decisions)}. Apply the threshold first.")
    classes = list(sort_values([*decisions, *labels]))
    found = f"The decisions are {_quote(decisions)}" + (f" and the labels are {_quote(labels)}" if labels else "")
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{found}. The limit is {MAX_CLASSES} different values.")
    if len(classes) > 2:
        are_spelt_apart = bool(labels) and (set(decisions).isdisjoint(labels) or max(len(decisions), len(labels)) <= 2)
        if are_spelt_apart:
            raise InputError(
                f"{found}. Spell both in the same way, or name the label that calls for the positive decision, with "
                "positive_label=, or on the command line, --positive-label."
            )
        if positive is not None:
            raise InputError(
                f"{found}, but positive is for two values. Correct them, leave a label that has not arrived empty, "
                "or give each rate a label= instead."
            )
        return label_array(classes)

    for usual in ([0, 1], [-1, 1]):
        if set(classes) <= set(usual):
            classes = classes if len(classes) == 2 else list(usual)
            positive = 1 if positive is None else positive
            break
    if positive is None:
        raise InputError(f"{found}. Say which is positive, with positive=, or on the command line, --positive.")
    if positive not in classes:
        raise unknown("positive label", positive, classes)
    negative = next((each for each in classes if each != positive), f"not {positive}")
    return label_array([negative, classes[classes.index(positive)]])


def _labels_as_decisions(table: CountTable, classes: Array, positive_label: Scalar) -> CountTable:
    """With each label replaced by the decision that it calls for."""
    if LABEL not in table.columns:
        raise InputError("A positive label needs labels. Pass y, or on the command line, --target.")
    labels = [each for each in table.values_present(LABEL) if each is not None]
    if len(labels) > 2 or len(classes) > 2:
        raise InputError(
            f"A positive label is for two decisions and two labels, but the decisions are {_quote(classes.tolist())} "
            f"and the labels are {_quote(labels)}. Leave a label that has not arrived empty."
        )
    if labels and positive_label not in labels:
        raise unknown("positive label", positive_label, labels)
    negative, positive = map(python_value, classes)
    decision_of = {None: None, positive_label: positive}
    return table.with_values(LABEL, [decision_of.get(label, negative) for label in table.columns[LABEL].values])


def _quote(values: Sequence[Scalar]) -> str:
    quoted = ", ".join(f"{value!r:.60}" for value in values[:_VALUES_QUOTED])
    return quoted if len(values) <= _VALUES_QUOTED else f"{quoted} and {len(values) - _VALUES_QUOTED:,} more"
