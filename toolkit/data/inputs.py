"""Checks the arguments of a model's methods, such as `log_prob` and `predict`.

Unlike a fit's `Dataset`, these arguments may be tensors, which keep their derivatives and their device. A tensor's
values are checked wherever they can be read, and so not inside a trace.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from karush.core import ops
from karush.core.arrays import HALF_PRECISION, Array, Tensor
from karush.core.dispatch import backend_of
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.toolkit.data.checks import Names, check_finite_values
from karush.toolkit.data.foreign import column_names, is_stream, select_columns
from karush.toolkit.data.host import to_array
from karush.toolkit.data.lazy import Values, first_true, full_column, is_lazy, map_lazily

CACHE_BLOCK_ROWS = 4000
"""A small network's activations on this many rows stay in the processor's cache."""

_MAX_NAMES_SHOWN = 20


def is_on_host(x: Tensor) -> bool:
    """Whether the values of `x` can be read at no cost."""
    backend = backend_of(x)
    return backend is None or backend.on_host(x)


def as_numbers(name: str, values: Any) -> Tensor:
    """In float32 or float64: a tensor if `values` is one, and else a NumPy array. `name` is for error messages."""
    if is_stream(values):
        raise InputError(f"Only a fit takes a stream, and as x. Here {name} must be an array, such as one batch.")
    if is_lazy(values):
        return map_lazily(partial(as_numbers, name), values)
    if ops.is_tensor(values):
        return ops.astype(values, "float32") if ops.dtype(values) in HALF_PRECISION else ops.floating(values)
    try:
        array = to_array(values) if isinstance(values, np.ndarray) else np.asarray(values)
        if array.dtype == np.float32:
            return array
        # Text, complex numbers and times are refused, but objects may well be numbers.
        casting: Literal["unsafe", "same_kind"] = "unsafe" if array.dtype == object else "same_kind"
        return array.astype(float, casting=casting, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold real numbers, but: {error}. Encode text as numbers first.") from error


def as_matrix(x: Any, features: int | None, names: Names = None, *, name: str = "x", finite: bool = True) -> Tensor:
    """`x` as numbers of the shape (n, features).

    Args:
        x: An array, a tensor or a data frame. A vector is one column.
        features: The number of columns, or None for any.
        names: The columns to take from a data frame, in this order.
        name: What error messages call the argument.
        finite: Whether to refuse NaN and infinities.

    Example:
        >>> as_matrix([1, 2], features=1).tolist()
        [[1.0], [2.0]]
    """
    if names is not None:
        x = _columns_by_name(name, x, names)
    x = as_numbers(name, x)
    if len(x.shape) == 1 and features in (1, None):
        x = x[:, None]
    if len(x.shape) != 2 or features not in (None, x.shape[1]):
        expected = f"(rows, {features or 'features'})"
        raise InputError(f"{name} must have the shape {expected}, but got {tuple(x.shape)}.")
    if finite and _can_read(x):
        check_finite(name, x, names)
    return x


def as_row_values(name: str, values: Any, rows: int | None, columns: int = 1) -> Tensor:
    """Numbers of the shape (rows,), from that or (rows, 1). The shape (rows, `columns`) is allowed as well."""
    values = as_numbers(name, values)
    if tuple(values.shape[1:]) == (1,):
        values = values[:, 0]
    shape = tuple(values.shape)
    has_columns = len(shape) > 0 and shape[1:] in ((), (columns,))
    # A trace may not know the number of rows.
    if not has_columns or (None not in (rows, shape[0]) and shape[0] != rows):
        raise InputError(f"{name} must have one entry for each of the {rows} rows, but has the shape {shape}.")
    return values


def check_finite(name: str, values: Tensor, names: Names = None) -> None:
    """Refuse NaN and infinities, with the row and column. A tensor leaves its device only if it has one."""
    if not is_on_host(values) and ops.all(ops.isfinite(values)):
        return
    check_finite_values(name, _host_values(values), names)


def check_offset(offset: Any, like: Tensor, family: GLM, expected: bool | None = None) -> Tensor:
    """The offset of a linear predictor for the rows `like`, or None. `expected` says whether the fit had one."""
    if expected is not None and expected != (offset is not None):
        advice = "with an offset, so pass offset=" if expected else "without an offset, so it cannot take one"
        raise InputError(f"The model was fitted {advice}.")
    if offset is None:
        return None
    if np.isscalar(offset):
        shared: Any = offset
        offset = full_column(like, shared) if is_lazy(like) else ops.full((ops.shape(like)[0],), shared, like)
    mean_outputs = None if family.is_distributional else family.outputs
    offset = as_row_values("offset", offset, like.shape[0], mean_outputs or 1)
    if _can_read(offset):
        check_finite("offset", offset)
    return offset[:, None] if mean_outputs and len(offset.shape) == 1 else offset


def check_labels(
    y: Any, rows: int | None, family: GLM, *, unlabelled: bool = False, counted: Array | None = None
) -> Tensor:
    """`y` as numbers, checked against a family's support.

    Args:
        y: The labels.
        rows: How many there must be.
        family: The family whose support they must lie in.
        unlabelled: Whether NaN may mark a row that has no label.
        counted: A mask of the rows to check, by default all.
    """
    y = as_row_values("y", y, rows, family.label_columns)
    if not _can_read(y):
        return y
    values = _host_values(y)
    with np.errstate(invalid="ignore"):
        is_invalid = ~map_lazily(family.valid, values)
        if unlabelled:
            is_invalid = is_invalid & ~is_unlabelled(values)
        row = first_true(is_invalid if counted is None else is_invalid & counted)
    if row is not None:
        name = type(family).__name__
        raise InputError(f"The labels of the {name} family are {family.support}, but row {row} is {values[row]}.")
    return y


def is_unlabelled(y: Tensor) -> Tensor:
    """Which rows of the labels hold NaN, (n,)."""

    def has_nan(block: Tensor) -> Tensor:
        return ops.isnan(block) if len(block.shape) == 1 else ops.any(ops.isnan(block), 1)

    return map_lazily(has_nan, y)


def to_float64(x: Tensor) -> Values:
    """A tensor's values as a NumPy array in float64. A lazy column stays lazy."""
    return map_lazily(lambda block: np.asarray(ops.to_numpy(block), float), x)


def map_in_blocks(
    function: Callable[..., Sequence[Tensor]], *columns: Tensor, rows: int = CACHE_BLOCK_ROWS
) -> list[Tensor]:
    """Apply a row-wise function to blocks that fit in the cache, and join its results.

    A trace or a device gets all rows at once. Any column but the first may be None.
    """
    first = columns[0]
    if not is_on_host(first) or first.shape[0] <= rows:
        return list(function(*(np.asarray(column) if is_lazy(column) else column for column in columns)))
    starts = range(0, first.shape[0], rows)
    blocks = zip(*(_split_rows(column, starts) for column in columns), strict=True)
    results = [function(*block) for block in blocks]
    return [ops.concat(parts) for parts in zip(*results, strict=True)]


def _can_read(x: Tensor) -> bool:
    backend = backend_of(x)
    return backend is None or backend.can_read(x)


def _host_values(x: Tensor) -> Values:
    return x if is_lazy(x) else ops.to_numpy(x)


def _columns_by_name(name: str, x: Any, names: Sequence[str]) -> Any:
    given = column_names(x)
    if not given or given == tuple(names):
        return x
    for column in names:
        if column not in given:
            raise InputError(f"{name} lacks the column {column!r}. It has: {', '.join(given[:_MAX_NAMES_SHOWN])}.")
    return select_columns(x, names)


def _split_rows(column: Tensor, starts: range) -> Iterable[Tensor]:
    # The derivative of one split is cheaper than those of many slices.
    if ops.is_tensor(column):
        return list(ops.split(column, np.diff([*starts, starts.stop]).tolist()))
    return (None if column is None else column[start : start + starts.step] for start in starts)
