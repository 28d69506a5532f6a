"""A `Dataset` as a classification problem sees it: with labels as positions among the classes, and with its source.

The `Dataset` does all checking, hashing and splitting. This file adds only what is particular to classification.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, unknown
from karush.plugins.rates.language.conditions import Condition, parse_conditions
from karush.toolkit.data import (
    ABSENT,
    CodedColumn,
    Dataset,
    Scalar,
    Values,
    as_vector,
    first_true,
    full_column,
    group_column,
    map_once,
    named_columns,
    python_value,
)

MAX_CLASSES = 250
"""A decision is stored in one byte."""

_SOURCE = "<data set>"
"""The group column that holds the name of each row's data set."""


@attrs.frozen(eq=False)
class CodedRows:
    """The rows of the main data set, followed by those of any others that a rate is `on`."""

    data: Dataset
    """Checked and hashed, with `labels` as its y."""

    def __len__(self) -> int:
        return len(self.data.x)

    @property
    def x(self) -> Values:
        return self.data.x

    @property
    def labels(self) -> Values:
        """Each row's position among the classes, or ABSENT if it has no label."""
        return self.data.y

    @property
    def weights(self) -> Values:
        """Each line's importance weight times its count."""
        return self.data.total_weights

    @property
    def hashes(self) -> Values:
        return self.data.hashes

    @property
    def columns(self) -> Mapping[str, CodedColumn]:
        """The group columns, with one of booleans for each comparison, such as "age >= 62"."""
        return {name: column for name, column in self.data.groups.items() if name != _SOURCE}

    @property
    def sources(self) -> CodedColumn:
        """The name of each row's data set, which is None for the main one."""
        column: CodedColumn | None = self.data.groups.get(_SOURCE)
        return CodedColumn(full_column(self.x, 0), (None,)) if column is None else column

    @property
    def own(self) -> Values:
        """Which rows belong to the main data set."""
        return self.sources.codes_in([None]) == 0

    def from_source(self, name: str) -> "CodedRows":
        """The same rows, as those of the data set `name`."""
        source = CodedColumn(full_column(self.x, 0), (name,))
        return CodedRows(self.data.replace(groups={**self.data.groups, _SOURCE: source}))

    def blocks(self) -> Iterator[tuple[slice, "CodedRows"]]:
        """The rows in blocks that fit in memory, each with its slice."""
        return ((place, CodedRows(block)) for place, block in self.data.blocks())

    def take(self, rows: Values) -> "CodedRows":
        return CodedRows(self.data.take(rows))

    def split(self, share: float, random: np.random.Generator) -> tuple["CodedRows", "CodedRows"]:
        """The rest, and a random `share`."""
        rest, held_out = self.data.split(share, random)
        return CodedRows(rest), CodedRows(held_out)

    @classmethod
    def concatenate(cls, parts: Sequence["CodedRows"]) -> "CodedRows":
        if len(parts) == 1:
            return parts[0]
        with_sources = [part.data.replace(groups={**part.data.groups, _SOURCE: part.sources}) for part in parts]
        return cls(Dataset.concatenate(with_sources))


Reader: TypeAlias = Callable[[Dataset, Collection[str]], CodedRows]
"""Checks a data set, and reads the named group columns."""


def read_rows(
    classes: Array, data: Dataset, columns: Collection[str], hashed: Values = None, *, gaps: bool = False
) -> CodedRows:
    """Check `data`, with the group `columns` and whatever is in its `amounts`. Hash x, or else `hashed`.

    With `gaps`, x may hold NaN.
    """
    checked = with_comparisons(data, columns).check(
        features="gaps" if gaps else "finite", categories=columns, amounts=list(data.amounts)
    )
    labels = full_column(checked.x, ABSENT) if checked.y is None else _label_positions(checked.y, classes)
    return CodedRows(checked.replace(y=labels).with_hashes(hashed))


def by_name(reader: Reader, features: Sequence[str]) -> Reader:
    """`reader`, with a data frame's columns put in the order of `features`."""

    def read(data: Dataset, columns: Collection[str]) -> CodedRows:
        ordered = Dataset(data.x).check(features="as given", names=features)
        return reader(data.replace(x=ordered.x), columns)

    return read if features else reader


def find_classes(y: Any, positive: Any = None) -> Array:
    """The distinct labels. Of two, the positive one comes second."""
    vector = np.array([0, 1]) if y is None else as_vector("y", y, None)
    labels = _code_labels(vector).values
    if not 2 <= len(labels) <= MAX_CLASSES:
        found = f"{len(labels)}: {', '.join(map(repr, labels[:5]))}"
        raise InputError(f"y must have from 2 to {MAX_CLASSES} distinct labels, but has {found}.")
    classes = np.array(labels, vector.dtype) if vector.dtype.kind in "biuf" else label_array(labels)
    if positive is None:
        if len(labels) == 2 and labels not in ((0, 1), (-1, 1)):
            raise InputError(f"The labels are {labels}. Say which one is positive, with positive=.")
        return classes
    if len(labels) > 2:
        raise InputError(f"positive= is for two labels, but y has {len(labels)}. Give each rate a label= instead.")
    if python_value(positive) not in labels:
        raise unknown("positive label", positive, labels)
    return classes if labels[1] == python_value(positive) else classes[::-1].copy()


def label_array(labels: Sequence[Scalar]) -> Array:
    """The labels as an array. NumPy by itself would turn a mix of numbers and text into text."""
    is_mixed = len({isinstance(label, str) for label in labels}) > 1
    return np.array(labels, object if is_mixed else None)


def _code_labels(y: Values) -> CodedColumn:
    column = CodedColumn.of("y", y)
    if None in column.values:
        raise InputError(f"y has a missing value at row {first_true(column.codes_in([None]) == 0)}.")
    return column


def _label_positions(y: Values, classes: Array) -> Values:
    column = _code_labels(y)
    known = [python_value(label) for label in classes]
    positions = column.codes_in(known)
    row = first_true(positions == ABSENT)
    if row is not None:
        raise InputError(f"y has {column.values[column.codes[row]]!r} at row {row}, but the labels are {known}.")
    return positions


def with_comparisons(data: Dataset, columns: Collection[str]) -> Dataset:
    """Add a boolean group column for each of `columns` that is a comparison, such as "age >= 62"."""
    groups = named_columns(data.groups)
    conditions = [condition for name in columns if name not in groups for condition in parse_conditions(name)]
    if not conditions:
        return data
    return data.replace(groups={**groups, **{str(each): _evaluate(each, groups) for each in conditions}})


def _evaluate(condition: Condition, groups: Mapping[str, Any]) -> Values:
    name = condition.column

    def evaluate_block(block: Array) -> Array:
        try:
            if block.dtype.kind in "mM":
                raise TypeError("it holds dates or durations")
            numbers = block if block.dtype.kind in "iuf" else block.astype(float)
        except (TypeError, ValueError) as error:
            raise InputError(f"where={str(condition)!r} needs numbers in the column {name!r} ({error}).") from error
        return condition.holds_for(numbers)

    return map_once(evaluate_block, as_vector(f"The column {name!r}", group_column(groups, name), None))
