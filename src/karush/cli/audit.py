"""`karush audit`: counts a file's decisions in one pass, and has the counts judged.

Decisions, labels, groups and periods are counted as they are spelt. Their meaning is settled once, on the few distinct
spellings of the whole file, so that it cannot depend on where a chunk ends.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from karush.cli.outputs import check_outputs, check_page
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.audit.auditing import amount_columns, read_rules
from karush.plugins.rates.audit.count_table import DECISION, LABEL, PERIOD, CountTable
from karush.plugins.rates.audit.judging import judge_counts
from karush.plugins.rates.audit.result import CERTIFIED, VIOLATED
from karush.plugins.rates.evaluate.certificate import check_confidence
from karush.plugins.rates.problem import RateProblem
from karush.report import audit_report
from karush.toolkit.data import CodedColumn, Dataset, Scalar, python_value
from karush.toolkit.tables import Notation, NumberFormat, Table, distinct_values, fold, read_chunks, spelling
from karush.toolkit.tables.cells import is_missing_number
from karush.toolkit.terminal import Exit, row_counter, show, show_json


@attrs.frozen
class AuditColumns:
    """The names of the columns that have a role of their own."""

    decision: str
    target: str | None
    period: str | None
    weights: str | None
    counts: str | None

    def __attrs_post_init__(self) -> None:
        if len(set(map(fold, self.names))) < len(self.names):
            raise InputError("--decision, --target, --period, --weights and --counts must name different columns.")

    @property
    def names(self) -> list[str]:
        return [name for name in attrs.astuple(self) if name is not None]

    @property
    def coded(self) -> dict[str, str]:
        """Those that become columns of the table of counts, by their names there."""
        roles = {DECISION: self.decision, LABEL: self.target, PERIOD: self.period}
        return {role: name for role, name in roles.items() if name is not None}


def audit_file(
    data: Path,
    rules: list[str],
    columns: AuditColumns,
    notation: Notation,
    *,
    positive: str | None,
    positive_label: str | None,
    confidence: float,
    needs_proof: bool,
    page: Path | None,
    as_json: bool,
) -> int:
    """The exit code."""
    check_outputs([page], [data])
    check_page(page)
    check_confidence(confidence)
    problem = read_rules(rules)
    tables = (chunk.table for chunk in read_chunks(data, [*columns.names, *problem.columns], notation))
    counted = CountTable.from_blocks(_BlockReader(problem, columns).read_all(tables), problem.rates)
    counted, classes = _read_values(counted, problem, columns)
    labels = counted.columns[LABEL].values if LABEL in counted.columns else ()
    positives = _value_spelt(positive, classes), _value_spelt(positive_label, labels)
    result = judge_counts(problem.subject_to, counted, *positives, confidence, notation.date_order)

    report = audit_report(result, data.name)
    if page:
        report.save(page)
    if as_json:
        show_json(report.assessments[0].summary())
    else:
        show(report)
    has_failed = result.status != CERTIFIED if needs_proof else result.status == VIOLATED
    return Exit.REQUIREMENT_BROKEN if has_failed else 0


@attrs.frozen
class _BlockReader:
    """Turns the chunks of one file into checked rows."""

    problem: RateProblem
    columns: AuditColumns
    formats: dict[str, NumberFormat] = attrs.Factory(dict)
    """How the first chunk spelt the numbers of each column."""

    def read_all(self, tables: Iterable[Table]) -> Iterator[Dataset]:
        rows = 0
        with row_counter(enabled=True) as show_count:
            for table in tables:
                if not table.rows:
                    raise InputError(f"{table.source.name} has no rows below its header.")
                yield self._read(table)
                rows += table.rows
                show_count(rows)

    def _read(self, table: Table) -> Dataset:
        names = {**self.columns.coded, **{name: name for name in self.problem.group_columns}}
        groups = {key: _spellings(table, name) for key, name in names.items()}
        for role, noun in ((DECISION, "decision"), (PERIOD, "period")):
            if role in groups and "" in groups[role].values:
                is_empty = groups[role].codes_in([""]) == 0
                raise table.error(names[role], is_empty, f"is no {noun}. Fill it in, or remove the row.")
        for condition in (each for rate in self.problem.rates for each in rate.conditions):
            holds = condition.holds_for(self._numbers(table, condition.column))
            groups[str(condition)] = CodedColumn(holds.astype(int), (False, True))
        amounts = {name: self._amounts(table, name, "cost or weight") for name in amount_columns(self.problem)}
        weights = None if self.columns.weights is None else self._amounts(table, self.columns.weights, "weight")
        counts = None if self.columns.counts is None else self._counts(table, self.columns.counts)
        return Dataset(table.places, groups=groups, weights=weights, counts=counts, amounts=amounts)

    def _numbers(self, table: Table, name: str) -> Array:
        if name in self.formats:
            return self.formats[name].read(table, name)
        values, self.formats[name] = NumberFormat.fit(table, name)
        return values

    def _amounts(self, table: Table, name: str, noun: str) -> Array:
        values = self._numbers(table, name)
        is_invalid = ~((values >= 0) & np.isfinite(values))
        if is_invalid.any():
            raise table.error(name, is_invalid, f"is no {noun}, which is a number of at least 0.")
        return values

    def _counts(self, table: Table, name: str) -> Array:
        counts = self._amounts(table, name, "count")
        is_fraction = counts != counts.round()
        if is_fraction.any():
            raise table.error(name, is_fraction, "is no count, which is a whole number. For importance, use --weights.")
        return counts


def _spellings(table: Table, name: str) -> CodedColumn:
    spellings, positions = table.spellings(name)
    distinct = CodedColumn.of(name, np.array(spellings, object))
    return distinct.take(positions)


def _read_values(table: CountTable, problem: RateProblem, columns: AuditColumns) -> tuple[CountTable, list[Scalar]]:
    """The table with values in place of spellings, and the values of its decisions and labels."""
    stated_labels = [rate.label for rate in problem.rates if rate.label is not None]
    table = _with_plain_values(table, DECISION, columns.decision, stated_labels)
    classes = [*table.columns[DECISION].values, *stated_labels]
    if columns.target is not None:
        # "NA" or "?" is a label that has not arrived, unless it is also a decision.
        decided = {fold(spelling(value)) for value in classes}
        spelt = map(str, table.columns[LABEL].values)
        labels = ["" if is_missing_number(text) and fold(text) not in decided else text for text in spelt]
        table = _with_plain_values(table.with_values(LABEL, labels), LABEL, columns.target, classes)
        classes += [label for label in table.columns[LABEL].values if label is not None]
    for name, known in _stated_values(problem, classes).items():
        table = _with_plain_values(table, name, name, known)
    return table, classes


def _value_spelt(text: str | None, known: Sequence[Scalar]) -> Scalar:
    """The value that an option stands for."""
    if text is None:
        return None
    values, _ = distinct_values(Table.of({"option": np.array([text], object)}), "option", known)
    return python_value(values[0])


def _stated_values(problem: RateProblem, classes: Sequence[Scalar]) -> Mapping[str, list[Scalar]]:
    """For each group column, the values that the rules expect in it."""
    stated: dict[str, list[Scalar]] = {name: [] for name in problem.group_columns}
    for rate in problem.rates:
        for name, values in rate.where:
            stated[name] += values
        if rate.baseline is not None:
            stated[rate.baseline] += classes
    return stated


def _with_plain_values(table: CountTable, key: str, name: str, known: Sequence[Scalar]) -> CountTable:
    """Spellings that differ only in letter case or spacing become a `known` value, or else the commonest of them."""
    column = table.columns[key]
    rows = np.bincount(column.codes, table.rows, len(column.values))
    commonest_first = np.argsort(-rows, kind="stable")
    cells = np.array(column.values, object)[commonest_first]
    values, positions = distinct_values(Table.of({name: cells}), name, known)
    in_column_order = values[positions][np.argsort(commonest_first)]
    return table.with_values(key, [python_value(value) for value in in_column_order])
