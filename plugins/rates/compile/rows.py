"""Data as users give it, and the checked form that the rest of the package reads."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, unknown
from karush.plugins.rates.compile.columns import ABSENT, Column, join, read_column, vector
from karush.plugins.rates.language.expressions import Value
from karush.plugins.rates.select.row_draws import key_hashes
from karush.toolkit.data.hashing import row_hashes
from karush.toolkit.data.host import opened, plain
from karush.toolkit.data.inputs import names_of, with_columns
from karush.toolkit.data.lazy import Values, blocks, filled, first_not_finite, first_true, is_lazy, joined
from karush.toolkit.data.spool import computed, positions, viewed
from karush.toolkit.training.pooling import pooled

MAX_CLASSES = 250


@attrs.frozen(eq=False)
class Dataset:
    """Rows of data, which may be unlabelled. `groups` is a dict of columns or a data frame."""

    x: Any = attrs.field(repr=False)
    y: Any = attrs.field(default=None, repr=False)
    groups: Any = attrs.field(default=None, repr=False)
    weights: Any = attrs.field(default=None, repr=False)
    key: Any = attrs.field(default=None, repr=False)

    def pooled(self) -> "Dataset":
        """With a stream read into columns, and with the rows of all workers."""
        return Dataset(**pooled(**attrs.asdict(self, recurse=False)))


@attrs.frozen(eq=False)
class Rows:
    """`labels` are positions among the classes, or ABSENT. `sources` names each row's data set, or is None."""

    x: Values
    labels: Values
    weights: Values
    hashes: Values
    sources: Column
    columns: Mapping[str, Column]

    def __len__(self) -> int:
        return len(self.x)

    @property
    def own(self) -> Values:
        """Which rows belong to the main data set."""
        return self.sources.recoded([None]) == 0

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for part in blocks(self.hashes):
            digest.update(self.hashes[part].tobytes())
        return digest.hexdigest()

    @property
    def has_counts(self) -> bool:
        """Whether every weight is a whole number of rows."""
        return bool((self.weights == np.rint(self.weights)).all())

    def blocks(self) -> Iterator[tuple[slice, "Rows"]]:
        """The rows in pieces that fit in memory, each with its place."""
        return ((part, self.take(part)) for part in blocks(self.x, self.hashes))

    def take(self, rows: Values) -> "Rows":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        sources = self.sources.take(rows)
        return Rows(self.x[rows], self.labels[rows], self.weights[rows], self.hashes[rows], sources, columns)

    def reweighted(self, weights: Values) -> "Rows":
        """The same rows with new weights, without those of weight 0."""
        rows = attrs.evolve(self, weights=weights.astype(float))
        return rows if weights.all() else rows.take(positions(weights))

    def split(self, share: float, random: np.random.Generator) -> tuple["Rows", "Rows"]:
        """The rest, and a random `share`. A whole weight is split as that many rows would be."""
        copies = self.weights if self.has_counts else filled(self.weights, 1.0)
        held = computed(lambda count: random.binomial(count.astype(np.int64), share), copies) * (self.weights / copies)
        if not held.any() or (held == self.weights).all():
            raise InputError(f"Cannot set aside {share:.0%} of {len(self)} rows.")
        return self.reweighted(self.weights - held), self.reweighted(held)


Reader: TypeAlias = Callable[[Dataset, Collection[str]], Rows]
"""Checks a data set, and reads the named group columns."""


def find_classes(y: Any, positive: Any = None) -> Array:
    """The distinct labels. Of two, the positive one comes second."""
    array = np.array([0, 1]) if y is None else vector("y", y, None)
    column = read_column("y", array, len(array))
    _refuse_missing(column)
    if not 2 <= len(column.values) <= MAX_CLASSES:
        found = f"{len(column.values)}: {', '.join(map(repr, column.values[:5]))}"
        raise InputError(f"y must have from 2 to {MAX_CLASSES} distinct labels, but has {found}.")
    classes = np.array(column.values, array.dtype) if array.dtype.kind in "biuf" else label_array(column.values)
    if positive is None:
        if len(classes) == 2 and column.values not in ((0, 1), (-1, 1)):
            raise InputError(f"The labels are {column.values}. Say which one is positive, with positive=.")
        return classes
    if len(classes) > 2:
        raise InputError(f"positive= is for two labels, but y has {len(classes)}. Give each rate a label= instead.")
    if plain(positive) not in column.values:
        raise unknown("positive label", positive, column.values)
    return classes if column.values[1] == plain(positive) else classes[::-1].copy()


def read_rows(classes: Array, data: Dataset, columns: Collection[str]) -> Rows:
    x = read_features(data.x)
    count, groups = len(x), named_columns(data.groups)

    def beside(name: str, values: Any) -> Values:
        column = vector(name, values, count)
        return viewed(column) if is_lazy(x) else column

    return Rows(
        x,
        filled(x, ABSENT) if data.y is None else _labels(read_column("y", beside("y", data.y), count), classes),
        filled(x, 1.0) if data.weights is None else _weights(beside("weights", data.weights)),
        hashes_of(x, data.key),
        Column(filled(x, 0), (None,)),
        {name: read_column(f"The column {name!r}", groups[name], count) for name in columns},
    )


def hashes_of(x: Values, key: Any) -> Values:
    if key is None or np.isscalar(key):
        return computed(lambda block: row_hashes(block, key_hashes(key, len(block))), x)
    return computed(lambda block, keys: row_hashes(block, key_hashes(keys, len(block))), x, vector("key", key, len(x)))


def require_columns(needed: Collection[str], data: Dataset) -> None:
    given = named_columns(data.groups)
    for name in needed:
        if name not in given:
            raise InputError(f"{unknown('group column', name, given)} Pass it as groups={{{name!r}: values}}.")


def label_array(labels: Sequence[Value]) -> Array:
    """NumPy would turn a mix of numbers and text into text."""
    return np.array(labels, None if len({isinstance(label, str) for label in labels}) == 1 else object)


def stack(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    if len(shapes := {part.x.shape[1:] for part in parts}) > 1:
        raise InputError(f"Every data set needs rows of one shape, but got {sorted(shapes)}.")
    columns = {
        name: join([part.columns.get(name, Column(filled(part.x, ABSENT), ())) for part in parts])
        for name in {name for part in parts for name in part.columns}
    }
    x, labels, weights, hashes = (
        joined([getattr(part, field) for part in parts]) for field in ("x", "labels", "weights", "hashes")
    )
    return Rows(x, labels, weights, hashes, join([part.sources for part in parts]), columns)


def read_features(data: Any) -> Values:
    if isinstance(data, Mapping):
        raise InputError("x must be one array, but got a dict. Join the inputs, and split them inside the model.")
    try:
        x = opened(data)
        x = x if x.dtype.kind in "biuf" else x.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"x must hold numbers, so encode its other columns first ({error}).") from error
    if x.ndim == 0:
        raise InputError(f"x needs a row for each example, but got {data!r}.")
    x = x[:, None] if x.ndim == 1 else x
    if x.dtype.kind == "f" and (found := first_not_finite(x)):
        (row, *column), value = found
        raise InputError(f"x must be finite, but has {value} at row {row}, column {', '.join(map(str, column))}.")
    return x


def feature_names(x: Any) -> tuple[str, ...]:
    """A data frame's column names, if they are distinct text."""
    names = names_of(x) or ()
    return names if len(set(names)) == len(names) else ()


def by_name(reader: Reader, features: Sequence[str]) -> Reader:
    """`reader`, with a data frame's columns put in the order of `features`."""

    def read(data: Dataset, columns: Collection[str]) -> Rows:
        found = feature_names(data.x)
        if len(found) != len(features) or found == tuple(features):
            return reader(data, columns)
        if missing := [name for name in features if name not in found]:
            raise InputError(f"x needs the columns of the fit. {unknown('column', missing[0], found)}")
        return reader(attrs.evolve(data, x=with_columns(data.x, features)), columns)

    return read


def named_columns(groups: Any) -> Mapping[str, Any]:
    if groups is None or isinstance(groups, Mapping):
        return groups or {}
    if not hasattr(groups, "columns"):
        raise InputError(f"groups must be a dict of named columns or a data frame, but got {type(groups).__name__}.")
    return {name: groups[name] for name in groups.columns}


def _refuse_missing(labels: Column) -> None:
    if None in labels.values:
        raise InputError(f"y has a missing value at row {first_true(labels.recoded([None]) == 0)}.")


def _labels(column: Column, classes: Array) -> Values:
    _refuse_missing(column)
    labels = column.recoded(known := [plain(label) for label in classes])
    if (row := first_true(labels == ABSENT)) is not None:
        raise InputError(f"y has {column.values[column.codes[row]]!r} at row {row}, but the labels are {known}.")
    return labels


def _weights(array: Values) -> Values:
    if array.dtype.kind not in "biuf":
        raise InputError(f"weights must be numbers, but got the dtype {array.dtype}.")
    if (row := first_true(~((array >= 0) & np.isfinite(array)))) is not None:
        raise InputError(f"weights must be finite and at least 0, but row {row} has {array[row]}.")
    return array.astype(float)
