"""The labelled rows that an estimator is given, whole or in parts, on their way to a `Dataset`."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, Self

import attrs
import numpy as np
from sklearn.utils import column_or_1d

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.toolkit.data import Dataset, check_aligned, read_stream
from karush.toolkit.tables import Survey, Table, as_column, fold, spelling
from karush.toolkit.tables.labels import warn_of_merged_spellings
from karush.toolkit.training.workers import current_workers, require_same

_MAX_CLASSES = 10_000
_MAX_FRACTIONAL_CLASSES = 20
_MIN_ROWS_PER_FRACTIONAL_CLASS = 5
"""Labels such as 1.5 and 2.5 are classes if they are few and repeat. Otherwise they are amounts, given by mistake."""


@attrs.frozen(eq=False)
class LabelledRows:
    """A table, which holds any weights and counts, and a label for each of its rows."""

    table: Table
    y: Any
    """The labels, of the shape (rows,), or None for an estimator that has no target."""
    given: Any = None
    """The table in the user's own form, for an outside estimator that encodes it by itself."""
    signs: Array | None = None
    """The sign of each weight, if some are negative. The table holds their sizes, which is what an encoder needs."""

    @classmethod
    def of(cls, table: Table, X: Any, y: Any, sample_weight: Any, counts: Any, *, signed: bool = False) -> Self:
        """Check a call's arguments against each other. `table` holds the columns of `X`.

        With `signed`, weights may be negative.
        """
        check_aligned(X=X, y=y, sample_weight=sample_weight, counts=counts)
        labels = None if y is None else column_or_1d(as_column(y), warn=True)
        if labels is not None and len(labels) != table.rows:
            raise InputError(f"X has {table.rows} rows, but y has {len(labels)}.")
        if sample_weight is None and counts is None:
            return cls(table, labels, X)
        weights = None if sample_weight is None else as_column(sample_weight)
        if weights is not None and not weights.any():
            raise InputError("Every sample_weight is zero, so no row is left.")
        checked = Dataset(table.places, weights=weights, counts=counts).check(features="as given", signed=signed)
        if checked.weights is None or (checked.weights >= 0).all():
            return cls(attrs.evolve(table, weights=checked.weights, counts=checked.counts), labels, X)
        table = attrs.evolve(table, weights=np.abs(checked.weights), counts=checked.counts)
        return cls(table, labels, X, np.sign(checked.weights))

    @property
    def signed_weights(self) -> Array | None:
        """The weights as they were given."""
        if self.table.weights is None or self.signs is None:
            return self.table.weights
        return np.asarray(self.signs * self.table.weights)

    @property
    def labels(self) -> Table:
        """The labels as the one column "y" of a table, which knows the place of each."""
        return attrs.evolve(self.table, columns={"y": self.y}, categorical=frozenset(), parsed={})

    @property
    def table_with_labels(self) -> Table:
        return attrs.evolve(self.table, labels=self.y)

    def take(self, rows: Array | slice) -> "LabelledRows":
        labels = None if self.y is None else self.y[rows]
        signs = None if self.signs is None else self.signs[rows]
        return LabelledRows(self.table.take(rows), labels, signs=signs)

    def parts(self) -> Iterator["LabelledRows"]:
        return map(self.take, self.table.part_slices())


@attrs.frozen(eq=False)
class TrainingRows:
    """All rows of a fit: what one pass through them found, and a way to go through them again."""

    survey: Survey
    """What an encoder is fitted on."""
    label_counts: Counter[Any]
    """For a classifier, how many rows of some weight hold each label as it was given."""
    parts: Callable[[], Iterable[LabelledRows]]

    @classmethod
    def read(cls, parts: Callable[[], Iterable[LabelledRows]], *, count_labels: bool) -> Self:
        label_counts: Counter[Any] = Counter()
        digest = hashlib.sha256()
        has_several_workers = current_workers().size > 1

        def first_pass() -> Iterator[Table]:
            for part in parts():
                if count_labels and len(label_counts) <= _MAX_CLASSES:
                    label_counts.update(_count_labels(part))
                if has_several_workers:
                    for column in (*part.table.columns.values(), part.y):
                        digest.update(repr(np.asarray(column).tolist()).encode())
                yield part.table_with_labels

        survey = attrs.evolve(Survey.of(first_pass), read_parts=lambda: (part.table_with_labels for part in parts()))
        if has_several_workers:
            # Encoders that learnt from different shards would give one feature different meanings.
            require_same(digest.digest(), "their tables, of which an estimator needs all rows on each")
        if not survey.rows:
            raise InputError("Every weight is zero, so no row is left.")
        return cls(survey, label_counts, parts)

    def classes(self) -> Array:
        """The sorted distinct labels, without gaps. Of "Yes" and "yes ", the commoner stands for both."""
        commonest_first = sorted(self.label_counts, key=lambda label: (-self.label_counts[label], str(label)))
        labels_by_key: dict[str, Any] = {}
        for label in commonest_first:
            labels_by_key.setdefault(fold(spelling(label)), label)
        labels = [label for key, label in labels_by_key.items() if key]
        if len(labels) < 2:
            raise InputError(f"A classifier needs two classes or more, but y has {len(labels)} class.")
        if len(labels) > _MAX_CLASSES or self._are_amounts(labels):
            raise InputError(f"Unknown label type: continuous. y has {len(labels):,} values, so it needs a regressor.")
        warn_of_merged_spellings("y", map(spelling, commonest_first))
        if any(isinstance(label, str) for label in labels):
            texts = [str(label) if isinstance(label, str) else spelling(label) for label in labels]
            return np.array(sorted(texts), object)
        return np.sort(np.array(labels))

    def _are_amounts(self, labels: list[Any]) -> bool:
        if not any(isinstance(label, float | np.floating) and not label.is_integer() for label in labels):
            return False
        rows_per_label = self.label_counts.total() / len(labels)
        return len(labels) > _MAX_FRACTIONAL_CLASSES or rows_per_label < _MIN_ROWS_PER_FRACTIONAL_CLASS


def gather_parts(batches: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The arguments of a `Dataset`, from those of each part.

    One part stays as it is. More go to temporary files, from which a fit reads only what it needs at the time.
    """
    batches = iter(batches)
    first_two = list(islice(batches, 2))
    if len(first_two) == 1:
        return first_two[0]
    return read_stream(**dict.fromkeys(first_two[0]) | {"x": chain(first_two, batches)})


def _count_labels(part: LabelledRows) -> dict[Any, int]:
    labels, positions = part.labels.distinct("y")
    rows = np.bincount(positions, np.where(part.table.row_masses() > 0, part.table.row_counts(), 0))
    return {label: int(count) for label, count in zip(labels, rows, strict=True) if count and label == label}
