"""The checks that `Dataset.check` makes of each column. Every error names the argument and the place.

Each returns its column as `Values`: a NumPy array or, for a large table, a `Lazy`, which is read in blocks. A row's
weight says how much it matters, and its count how many observations it stands for.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from karush.core.arrays import MAX_EXACT_INTEGER
from karush.core.errors import InputError, unknown
from karush.toolkit.data.categorical import CodedColumn
from karush.toolkit.data.foreign import column_names, group_column, is_frame, is_sparse, named_columns, select_columns
from karush.toolkit.data.hashing import key_hashes, scramble
from karush.toolkit.data.host import as_values, as_vector, to_array
from karush.toolkit.data.lazy import Values, first_true, is_large, is_lazy, row_blocks
from karush.toolkit.data.spool import as_lazy, map_once

Names = Sequence[str] | None
"""The names of a table's columns, if it has any."""

_NUMBER_KINDS = "biuf"


def column_label(column: int, names: Names) -> str:
    """How an error message refers to a column."""
    return f"column {names[column]!r}" if names else f"column {column}"


def order_columns(x: Any, names: Sequence[str]) -> Any:
    """A data frame with as many columns as `names`, in their order. Anything else is left as it is."""
    given = column_names(x) or ()
    if len(given) != len(names) or given == tuple(names):
        return x
    for name in names:
        if name not in given:
            raise InputError(f"x needs the columns of the fit. {unknown('column', name, given)}")
    return select_columns(x, names)


def check_features(data: Any, names: Names = None, *, allow_gaps: bool = False) -> Values:
    """x as numbers of the shape (n, ...), with at least two axes. It is lazy exactly if it is large."""
    x = _as_real_numbers("x", data, "so encode its other columns first")
    if x.ndim == 0:
        raise InputError(f"x needs a row for each example, but got {data!r}.")
    if x.ndim == 1:
        x = x[:, None]
    check_finite_values("x", x, names, allow_gaps=allow_gaps)
    return x


def check_finite_values(name: str, values: Values, names: Names = None, *, allow_gaps: bool = False) -> None:
    """Refuse infinities, and NaN unless gaps are allowed."""
    if values.dtype.kind != "f":
        return
    for block in row_blocks(values):
        cells = values[block]
        is_valid = ~np.isinf(cells) if allow_gaps else np.isfinite(cells)
        if is_valid.all():
            continue
        row, *other_axes = map(int, np.unravel_index(is_valid.argmin(), cells.shape))
        place = f"row {block.start + row}"
        if len(other_axes) == 1:
            place += f", {column_label(other_axes[0], names)}"
        elif other_axes:
            place += f", entry {tuple(other_axes)}"
        raise InputError(f"{name} must be finite, but {place} is {cells[row, *other_axes]}.")


def check_row_columns(x: Any, given: Mapping[str, Any], signed: bool = False) -> dict[str, Any]:
    """The checked x, and each other column that is given, with a row for each of its rows and stored as it is."""
    rows = np.shape(x)[0]
    readers: dict[str, Callable[[Any, int], Values]] = {
        "y": _check_labels,
        "weights": _check_signed_weights if signed else check_weights,
        "counts": _check_counts,
        "key": _check_key,
        "offset": _check_offset,
        "context": _check_context,
        "individuals": _check_individuals,
    }
    columns = {name: read(given[name], rows) for name, read in readers.items() if given[name] is not None}
    return {"x": x} | {name: each if np.isscalar(each) else match_storage(each, x) for name, each in columns.items()}


def check_weights(weights: Any, rows: int, name: str = "weights") -> Values:
    """Finite weights of at least 0, (rows,) in float64."""
    values = as_vector(name, _as_real_numbers(name, weights), rows)
    row = first_true(~((values >= 0) & np.isfinite(values)))
    if row is not None:
        raise InputError(f"{name} must be finite and not negative, but row {row} is {values[row]}.")
    return values.astype(float)


def check_categories(name: str, groups: Mapping[str, Any], x: Any) -> CodedColumn:
    """The group column `name` as codes, with one for each row of x."""
    column = group_column(groups, name)
    if not isinstance(column, CodedColumn):
        column = CodedColumn.of(f"The column {name!r}", column, np.shape(x)[0])
    return CodedColumn(match_storage(column.codes, x), column.values)


def check_amounts(name: str, groups: Mapping[str, Any], x: Any) -> Values:
    """The group column `name` as finite floats."""
    label = f"The column {name!r}"
    values = as_vector(label, _as_real_numbers(label, group_column(groups, name)), np.shape(x)[0]).astype(float)
    check_finite_values(label, values)
    return match_storage(values, x)


def match_storage(column: Values, x: Any) -> Values:
    """The column as a `Lazy` if x is one, and else in memory, so that one index serves both."""
    return as_lazy(column) if is_lazy(x) else np.asarray(column)


def comparable_numbers(table: Any) -> Values:
    """Numbers that are equal exactly where the cells of an array, a sparse matrix or a data frame are."""
    if is_sparse(table):
        return as_values(table)
    if is_frame(table):
        return np.column_stack([comparable_numbers(to_array(column)) for column in named_columns(table).values()])
    values = table if is_lazy(table) else to_array(table)
    if values.dtype.kind in _NUMBER_KINDS:
        return values
    if values.ndim == 1:
        return match_storage(CodedColumn.of("A column", values).codes, values)
    return np.column_stack([comparable_numbers(column) for column in np.asarray(values).reshape(len(values), -1).T])


def _check_signed_weights(weights: Any, rows: int) -> Values:
    values = as_vector("weights", _as_real_numbers("weights", weights), rows).astype(float)
    check_finite_values("weights", values)
    return values


def _as_real_numbers(name: str, data: Any, advice: str = "") -> Values:
    try:
        values = as_values(data)
        if values.dtype.kind in "cMm":
            raise TypeError(f"it has the dtype {values.dtype}")
        if values.dtype.kind not in _NUMBER_KINDS or values.dtype.itemsize > np.dtype(float).itemsize:
            values = values.astype(float)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        problem = f"{name} must hold numbers, {advice}" if advice else f"{name} must hold numbers"
        raise InputError(f"{problem} ({error}).") from error
    return np.asarray(values) if is_lazy(values) and not is_large(values) else values


def _check_labels(y: Any, rows: int) -> Values:
    return _vector_or_matrix("y", as_values(y), rows)


def _check_counts(counts: Any, rows: int) -> Values:
    values = check_weights(counts, rows, "counts")
    row = first_true((values % 1 != 0) | (values > MAX_EXACT_INTEGER))
    if row is not None:
        raise InputError(
            f"counts must be whole numbers of rows, but row {row} is {values[row]}. For importance, use weights."
        )
    return values


def _check_key(key: Any, rows: int) -> Values:
    return key if np.isscalar(key) else as_vector("key", key, rows)


def _check_individuals(individuals: Any, rows: int) -> Values:
    """A hash of each, which puts them in a random order."""
    values = as_vector("individuals", individuals, rows)
    return map_once(
        lambda block: scramble(block) if block.dtype == np.uint64 else key_hashes(block, len(block)), values
    )


def _check_offset(offset: Any, rows: int) -> Values:
    values = _as_real_numbers("offset", offset).astype(float)
    if values.ndim == 0:
        values = np.broadcast_to(values, rows)
    values = _vector_or_matrix("offset", values, rows)
    check_finite_values("offset", values)
    return values


def _check_context(context: Any, rows: int) -> Values:
    values = _as_real_numbers("context", context)
    if values.ndim == 1:
        values = values[:, None]
    if values.ndim != 2 or len(values) not in (1, rows):
        raise InputError(f"context must have 1 row or {rows}, but has the shape {values.shape}.")
    check_finite_values("context", values)
    return values if len(values) == rows else np.broadcast_to(values, (rows, values.shape[1]))


def _vector_or_matrix(name: str, values: Values, rows: int) -> Values:
    if values.ndim == 2 and values.shape[1] > 1 and len(values) == rows:
        return values
    return as_vector(name, values, rows)
