"""Withholds the figures and the names of groups that are too small to hide a row.

The rate of a group of one row is that row's label and decision. It could also be found by subtracting the other
groups from the total. So a constraint with a small group has all of its figures withheld, in print and in files, and
keeps only whether each line holds. The objects in memory keep everything, as their holder has the rows anyway.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from karush.core.storage import Record
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.grouping import KnownGroups
from karush.plugins.rates.language.expressions import rates_of
from karush.toolkit.tables import MIN_ROWS_TO_STORE

WITHHELD_NOTE = f"Figures are withheld for a constraint that has a group of fewer than {MIN_ROWS_TO_STORE} rows."

_Line = TypeVar("_Line", bound=attrs.AttrsInstance)


def is_small(rows: float) -> bool:
    return 0 < rows < MIN_ROWS_TO_STORE


def public_names(compiled: CompiledProblem) -> dict[str, str]:
    """For each line whose figures are withheld, the name under which it may be shown."""
    small_rates = {
        rate for rate in compiled.rates if (rate.where or rate.conditions) and is_small(compiled.cells.count_rows(rate))
    }
    if not small_rates:
        return {}
    comparisons = compiled.comparisons.items()
    small_lines = {name for name, each in comparisons if not small_rates.isdisjoint(rates_of(each.left, each.right))}
    return name_lines(compiled.names, small_lines, compiled.constraint_names)


def name_lines(lines: Sequence[str], small_lines: Collection[str], constraints: Collection[str]) -> dict[str, str]:
    """The public name of each line of a constraint that has a small line."""
    longest_first = sorted(constraints, key=len, reverse=True)
    constraint_of = {line: next((each for each in longest_first if line.startswith(each)), line) for line in lines}
    affected = {constraint_of[line] for line in small_lines}
    names = {line: line for line in lines if constraint_of[line] in affected}
    named_small_lines = [line for line in lines if line in small_lines and line != constraint_of[line]]
    for number, line in enumerate(named_small_lines, 1):
        names[line] = f"{constraint_of[line]} [small group {number}]"
    return names


def large_groups(compiled: CompiledProblem) -> KnownGroups:
    return {
        text: [group for group in groups if not is_small(compiled.group_sizes[text].get(group, 0))]
        for text, groups in compiled.groups.items()
    }


def withhold_line(line: _Line) -> _Line:
    """A requirement or a finding as it may be shown: if it has a `public_name`, under that and with no figures."""
    fields: dict[str, Any] = attrs.asdict(line, recurse=False)
    if fields["public_name"] is None:
        return line
    changes: dict[str, Any] = {name: math.nan for name, value in fields.items() if isinstance(value, float)}
    if "rows_needed" in fields:
        changes["rows_needed"] = None
    return type(line)(**{**fields, **changes, "name": fields["public_name"]})


def withhold_training_records(record: Record, names: Collection[str]) -> Record:
    """A classifier's record without what its candidates and its history say of the lines in `names`."""
    if not names:
        return record
    candidates = record["candidates"]
    shown = [index for index, name in enumerate(candidates["constraints"]) if name not in names]
    without_rates = {
        "objectives": candidates["objectives"],
        "violations": candidates["violations"][:, shown],
        "constraints": tuple(candidates["constraints"][index] for index in shown),
    }
    # The history has a column for each of the solver's constraints, and a key for each rate of the objective.
    history = {
        key: values if np.ndim(values) == 1 else np.full(np.shape(values), math.nan)
        for key, values in record["history"].items()
        if "where=" not in key
    }
    return {**record, "candidates": without_rates, "history": history}
