"""The labels, weights and counts in a file's columns, and what a file holds that the fit never saw."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.estimators import ConstrainedClassifier
from karush.estimators.base import TableClassifier, TableEstimator
from karush.estimators.rows import LabelledRows
from karush.report import Assessment
from karush.toolkit.tables import NumberFormat, Table, kind_of, plain_values
from karush.toolkit.tables.cells import is_missing_number
from karush.toolkit.terminal import tell


@attrs.frozen
class RoleColumns:
    """Which columns of a file are the "target", "weights" and "counts", and how the fit's file spelt their numbers."""

    names: Mapping[str, str]
    formats: Mapping[str, NumberFormat]

    @classmethod
    def fit(cls, estimator: TableEstimator, names: Mapping[str, str], table: Table) -> "RoleColumns":
        numeric = [
            name for role, name in names.items() if role != "target" or not isinstance(estimator, TableClassifier)
        ]
        return cls(names, {name: NumberFormat.fit(table, name)[1] for name in numeric})

    def split(self, estimator: TableEstimator, table: Table) -> LabelledRows:
        """The features with their weights and counts, and the labels."""
        y = self._labels(estimator, table) if "target" in self.names else None
        features = attrs.evolve(table.without(self.names.values()), counts=self._counts(table))
        if "weights" not in self.names:
            return LabelledRows(features, y)
        weights = self._weights(table, may_be_negative=not isinstance(estimator, ConstrainedClassifier))
        signs = np.sign(weights) if (weights < 0).any() else None
        return LabelledRows(attrs.evolve(features, weights=np.abs(weights)), y, signs=signs)

    def _numbers(self, table: Table, name: str) -> Array:
        return self.formats.get(name, NumberFormat()).read(table, name)

    def _labels(self, estimator: TableEstimator, table: Table) -> Array:
        target = self.names["target"]
        y = class_labels(table, target) if isinstance(estimator, TableClassifier) else self._numbers(table, target)
        if isinstance(estimator, ConstrainedClassifier):
            is_missing = np.equal(y, np.array(None))
            if is_missing.any():
                raise table.error(target, is_missing, "is no label. Remove the row if it holds units or totals.")
        return y

    def _weights(self, table: Table, *, may_be_negative: bool) -> Array:
        weights = self._numbers(table, self.names["weights"])
        is_invalid = np.isnan(weights) if may_be_negative else ~(weights >= 0)
        if is_invalid.any():
            kind = "a number" if may_be_negative else "a number of at least 0"
            raise table.error(self.names["weights"], is_invalid, f"is no weight, which is {kind}.")
        return weights

    def _counts(self, table: Table) -> Array | None:
        if "counts" not in self.names:
            return None
        counts = self._numbers(table, self.names["counts"])
        is_invalid = ~((counts >= 0) & (counts == counts.round()))
        if is_invalid.any():
            raise table.error(self.names["counts"], is_invalid, "is no count, which is a whole number of at least 0.")
        return counts


def class_labels(table: Table, target: str) -> Array:
    """The labels as plain values. Among numbers, a cell such as "?" or "NA" is a missing label and not a class."""
    if table.column(target).dtype.kind != "O" or kind_of(table, target) != "number":
        return plain_values(table, target)
    cells, positions = table.distinct(target)
    is_missing = np.fromiter(map(is_missing_number, cells), bool, len(cells))
    if not is_missing.all():
        with suppress(InputError):
            NumberFormat().read(table, target)
            cells = np.where(is_missing, np.array(None), cells)
    return plain_values(attrs.evolve(table, columns={target: cells[positions]}), target)


@attrs.frozen
class UnseenValues:
    """Counts categories and gaps that the fit never saw, which are often a sign of a changed export."""

    counts: Counter[str] = attrs.Factory(Counter)
    examples: dict[str, str] = attrs.Factory(dict)
    expects_gaps: bool = False
    """If so, only categories are counted."""

    def add(self, estimator: TableEstimator, table: Table) -> None:
        if estimator.encoder_ is None:
            return
        unseen = estimator.encoder_.unseen(table)
        if self.expects_gaps:
            gaps = estimator.encoder_.gaps(table, estimator.encoder_.values(table))
            unseen = {name: rows & ~is_gap for (name, rows), is_gap in zip(unseen.items(), gaps.T, strict=True)}
        for name, is_unseen in unseen.items():
            if is_unseen.any():
                self.counts[name] += int(is_unseen.sum())
                example = table.error(name, is_unseen, "was not in the training data, or only in a few rows")
                self.examples.setdefault(name, str(example))

    def tell(self) -> None:
        for name, count in self.counts.items():
            tell(f"note: {self.examples[name]} ({count:,} such in that column).")


def parse(estimator: TableEstimator, table: Table) -> Table:
    """The table with the estimator's numbers and dates read once, for all that is done with it."""
    return table if estimator.encoder_ is None else estimator.encoder_.parse(table)


def assess_file(estimator: TableEstimator, parts: Iterable[Table], title: str, *, is_new: bool = True) -> Assessment:
    """What a report says of a file's rows. Of one that `is_new`, values that the fit never saw are pointed out."""
    roles = RoleColumns(estimator.roles_, estimator.formats_)

    def checked_parts() -> Iterator[LabelledRows]:
        unseen = UnseenValues()
        has_weight = False
        for part in parts:
            table = parse(estimator, part)
            if is_new:
                unseen.add(estimator, table)
            rows = roles.split(estimator, table)
            is_counted = rows.table.row_masses() > 0
            if isinstance(estimator, TableClassifier):
                target = roles.names["target"]
                estimator.label_codes(attrs.evolve(table, columns={target: rows.y}).take(is_counted), target)
            has_weight |= bool(is_counted.any())
            yield rows
        unseen.tell()
        if not has_weight:
            raise InputError("Every weight is zero, so no row is left.")

    return estimator.assess_parts(checked_parts(), title)
