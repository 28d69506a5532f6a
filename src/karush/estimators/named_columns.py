"""The columns that a rate problem names: its groups, whose spelling is kept from the fit, and its amounts."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from karush import rates
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.tables import NumberFormat, Table, distinct_values, fold, plain_values, spelling


def stated_values(problem: rates.RateProblem, classes: Array) -> dict[str, list[Any]]:
    """For each group column, the values that the problem or the labels spell."""
    if problem.attached or any(rate.on for rate in problem.rates):
        raise InputError("An estimator's constraints name columns of X. For arrays or other data sets, use rates.fit.")
    stated: dict[str, list[Any]] = {name: [] for name in problem.group_columns}
    for rate in problem.rates:
        for name, values in rate.where:
            stated[name] += values
        if rate.baseline:
            stated[rate.baseline] += classes.tolist()
    return stated


def positive_label(stated: Any, problem: rates.RateProblem, classes: Array) -> Any:
    """The positive label as y spells it. Where no rate depends on which it is, the user need not state it."""
    labels = classes.tolist()
    if stated is None:
        either = len(labels) == 2 and not any(rate.definition.has_positive_class for rate in problem.rates)
        return labels[1] if either and problem.rates else None
    if stated in labels:
        return stated
    by_spelling = {fold(spelling(label)): label for label in labels}
    return by_spelling.get(fold(spelling(stated)), stated)


def number_formats(problem: rates.RateProblem, sample: Table) -> dict[str, NumberFormat]:
    """How the fit's table spells the numbers that the problem reads."""
    names = [name for name in problem.numeric_columns if name not in problem.group_columns]
    return {name: NumberFormat.fit(sample, name)[1] for name in names}


@attrs.frozen
class NamedColumns:
    """Reads the named columns of any table as the fit read them.

    Attributes:
        groups: By column, the known values. The first spelling of each stands for all later ones.
        formats: For the columns of numbers.
    """

    groups: dict[str, list[Any]]
    formats: Mapping[str, NumberFormat]

    def note_groups(self, table: Table) -> None:
        for name, known in self.groups.items():
            self.groups[name] = list(dict.fromkeys([*known, *distinct_values(table, name, known)[0].tolist()]))

    def storable_groups(self, classifier: rates.Classifier, classes: Array) -> dict[str, list[Any]]:
        """The values that a file may name: those that the problem spells, and those with enough rows to hide each."""
        stated = stated_values(classifier.problem, classes)
        common = classifier.group_values
        return {
            name: [value for value in values if value in common or value in stated[name]]
            for name, values in self.groups.items()
        }

    def read(self, table: Table, names: Iterable[str]) -> dict[str, Array]:
        return {name: self._read_column(table, name) for name in names}

    def _read_column(self, table: Table, name: str) -> Array:
        if name in self.groups:
            return plain_values(table, name, self.groups[name])
        return self.formats[name].read(table, name)
