"""`rates.audit`: checks the columns, counts them a block at a time, and has the counts judged."""

from collections.abc import Iterator, Mapping, Set, Sized
from typing import Any

import numpy as np

from karush.core.errors import InputError
from karush.plugins.rates.audit.count_table import DECISION, LABEL, PERIOD, CountTable
from karush.plugins.rates.audit.judging import judge_counts
from karush.plugins.rates.audit.result import Audit
from karush.plugins.rates.compile.cells import require_not_negative
from karush.plugins.rates.compile.rows import with_comparisons
from karush.plugins.rates.evaluate.certificate import check_confidence
from karush.plugins.rates.problem import RateProblem
from karush.toolkit.data import (
    STREAM_FIELDS,
    CodedColumn,
    Dataset,
    as_vector,
    check_aligned,
    group_column,
    named_columns,
    take_rows,
)


def audit(
    constraints: Any,
    decisions: Any,
    y: Any = None,
    *,
    groups: Any = None,
    period: str | None = None,
    weights: Any = None,
    counts: Any = None,
    positive: Any = None,
    positive_label: Any = None,
    confidence: float = 0.95,
) -> Audit:
    """Test whether decisions from any source meet some rules, on the population that the rows came from.

    Each row counts as one independent case, also where rows are equal. Memory does not grow with their number.

    Args:
        constraints: Rules in the rate language or their text: one, a list, or a dict by name.
        decisions: What was decided for each row, (n,). Or a stream of batches (decisions, y, groups).
        y: The labels, (n,), with None or NaN where one has not arrived. Only rules that use labels need them.
        groups: The columns that the rules and `period` name, as a dict or a data frame.
        period: A column of dates, months, quarters, weeks or numbers. It adds each period's rates, and an alarm.
        weights: How much each row matters, (n,). They are never evidence.
        counts: How many rows each line stands for, (n,) in whole numbers.
        positive: Which of two values is the positive one, unless that is 1 or True.
        positive_label: The label that calls for the positive decision, if the two are spelt differently.
        confidence: The level of the tests.

    Returns:
        An `Audit`, in which each rule is "certified", "violated" or "inconclusive".

    Example:
        >>> from karush import rates
        >>> rule = "demographic_parity('sex', ratio=0.8)"
        >>> sex = ["F", "F", "M", "M"]
        >>> result = rates.audit(rule, [1, 0, 1, 0], groups={"sex": sex}, counts=[200, 800, 400, 600])
        >>> result.status, result.findings[0].value
        ('violated', 0.5)
    """
    check_confidence(confidence)
    problem = read_rules(constraints)
    given = Dataset(decisions, y, groups, weights, counts=counts).read(STREAM_FIELDS)
    table = CountTable.from_blocks(_read_blocks(problem, given, period), problem.rates)
    return judge_counts(problem.subject_to, table, positive, positive_label, confidence)


def read_rules(constraints: Any) -> RateProblem:
    """The rules as a problem, which knows their rates and columns. Its objective plays no part."""
    problem = RateProblem("error()", constraints)
    if not problem.subject_to:
        raise InputError("An audit needs at least one rule, such as \"demographic_parity('sex', ratio=0.8)\".")
    for rate in problem.rates:
        if rate.on is not None:
            raise InputError(f"An audit has one table, but {rate} is on another. Audit that one by itself.")
    return problem


def amount_columns(problem: RateProblem) -> list[str]:
    """The columns that weigh or price the rows."""
    return list(dict.fromkeys(name for rate in problem.rates for name in rate.amount_columns))


def _read_blocks(problem: RateProblem, given: Dataset, period: str | None) -> Iterator[Dataset]:
    """Checked rows, whose `groups` hold the decisions, the labels and the periods too."""
    groups = {**problem.attached, **named_columns(given.groups)}
    check_aligned(decisions=given.x, y=given.y, groups=groups, weights=given.weights, counts=given.counts)
    rows = _length("decisions", given.x)
    if not rows:
        raise InputError("There is no row to audit.")
    if period is not None and not isinstance(period, str):
        raise InputError(f"period takes the name of a column in groups=, but got {type(period).__name__}.")

    names = {name: name for name in problem.group_columns}
    names |= {str(each): str(each) for rate in problem.rates for each in rate.conditions}
    no_features = as_vector("x", np.broadcast_to(0.0, rows))
    data = with_comparisons(Dataset(no_features, groups=groups, weights=given.weights, counts=given.counts), names)
    if period is not None:
        names[PERIOD] = period
    # Each is a column's name in messages, and its values.
    columns = {DECISION: ("decisions", given.x)}
    if given.y is not None:
        columns[LABEL] = "y", given.y
    for key, name in names.items():
        columns[key] = f"The column {name!r}", group_column(data.groups, name)
    for name, values in columns.values():
        if _length(name, values) != rows:
            raise InputError(f"{name} needs one value for each of the {rows} rows, but has {len(values)}.")

    for place, block in _check_amounts(data, amount_columns(problem)).blocks():
        # A frame's text becomes Python objects when it is coded, so that is done a block at a time.
        coded = {key: CodedColumn.of(name, take_rows(values, place)) for key, (name, values) in columns.items()}
        yield block.replace(groups=coded)


def _length(name: str, column: object) -> int:
    if not isinstance(column, Sized) or isinstance(column, str | Mapping | Set):
        raise InputError(f"{name} needs one value for each row, but got {column!r:.80}.")
    return len(column)


def _check_amounts(data: Dataset, names: list[str]) -> Dataset:
    checked = data.check(features="as given", amounts=names)
    for name, amounts in checked.amounts.items():
        require_not_negative(name, amounts)
    return checked
