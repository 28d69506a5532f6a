"""Checks on the rows, labels and weights that flows and GLMs are given."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import backend_of
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.toolkit.data.lazy import Lazy, Values, filled, first_not_finite, first_true, is_lazy, lazily
from karush.toolkit.data.streams import is_stream
from karush.toolkit.jit.heap import keep_the_heap

BLOCK_ROWS = 4000
Names = Sequence[str] | None


def on_host(x: Tensor) -> bool:
    """Whether the values of `x` can be read at no cost."""
    backend = backend_of(x)
    return backend is None or backend.on_host(x)


def _can_read(x: Tensor) -> bool:
    backend = backend_of(x)
    return backend is None or backend.can_read(x)


def column_label(column: int, names: Names) -> str:
    return f"column {column}" if names is None else f"column {names[column]!r}"


def names_of(x: object) -> tuple[str, ...] | None:
    """The column names of a data frame."""
    columns = getattr(x, "columns", None)
    return tuple(columns) if columns is not None and all(isinstance(name, str) for name in columns) else None


def with_columns(frame: Any, names: Sequence[str]) -> Any:
    """These columns of a data frame, or of a `Lazy` that was made from one, in this order."""
    return frame[:, [*map(frame.columns.index, names)]] if is_lazy(frame) else frame[list(names)]


def numbers(name: str, values: Any) -> Tensor:
    """In float32 or float64: a tensor if `values` is one, and else a NumPy array."""
    if is_stream(values):
        raise InputError(f"Only a fit takes a stream, and as x. Here {name} must be an array, such as one batch.")
    if isinstance(values, Lazy):
        return lazily(partial(numbers, name), values)
    if ops.is_tensor(values):
        return ops.astype(values, "float32") if ops.dtype(values).endswith("float16") else ops.floating(values)
    try:
        array = np.asarray(values)
        return array if array.dtype == np.float32 else array.astype(float, casting=_casting(array), copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold real numbers, but: {error}. Encode text as numbers first.") from error


def _casting(array: Array) -> Any:
    return "unsafe" if array.dtype == object else "same_kind"


def table(x: Any, features: int | None, names: Names = None, *, name: str = "x", finite: bool = True) -> Tensor:
    """`x` with the shape (n, features). A vector is one column. A data frame's columns are matched by name."""
    if names is not None and (given := names_of(x)) and given != tuple(names):
        if missing := [column for column in names if column not in given]:
            raise InputError(f"{name} lacks the column {missing[0]!r}. It has: {', '.join(given[:20])}.")
        x = with_columns(x, names)
    x = numbers(name, x)
    if len(x.shape) == 1 and features in (1, None):
        x = x[:, None]
    if len(x.shape) != 2 or features not in (None, x.shape[1]):
        hint = " A stream must give batches, and not single rows." * (is_lazy(x) and x.ndim == 1)
        raise InputError(
            f"{name} must have the shape (rows, {features or 'features'}), but got {tuple(x.shape)}.{hint}"
        )
    if finite and _can_read(x):
        check_finite(name, x, names)
    return x


def check_finite(name: str, values: Tensor, names: Names = None) -> None:
    if not on_host(values) and ops.all(ops.isfinite(values)):
        return
    if found := first_not_finite(_on_numpy(values)):
        place, value = found
        column = f", {column_label(place[1], names)}" if len(place) == 2 else ""
        raise InputError(f"{name} must be finite, but row {place[0]}{column} is {value}.")


def per_row(name: str, values: Any, rows: int | None, columns: int = 1) -> Tensor:
    """`values` with the shape (rows,), from that or (rows, 1). More `columns` may be allowed as well."""
    values = numbers(name, values)
    if tuple(values.shape[1:]) == (1,):
        values = values[:, 0]
    shape = tuple(values.shape)
    if not shape or shape[1:] not in ((), (columns,)) or (None not in (rows, shape[0]) and shape[0] != rows):
        raise InputError(f"{name} must have one entry for each of the {rows} rows, but has the shape {shape}.")
    return values


def row_weights(weights: Any, rows: int) -> Values:
    """Frequency weights in float64."""
    if weights is None:
        return np.ones(rows)
    values = host(per_row("weights", weights, rows))
    check_finite("weights", values)
    if (row := first_true(values < 0)) is not None:
        raise InputError(f"weights must not be negative, but row {row} is {values[row]}.")
    if not values.any():
        raise InputError("At least one row needs a weight above 0.")
    return values


def row_offset(offset: Any, like: Tensor, family: GLM, expected: bool | None = None) -> Tensor:
    """The offset for the rows `like`, or None. `expected` says whether the fit had one."""
    if expected is not None and expected != (offset is not None):
        advice = "with an offset, so pass offset=" if expected else "without an offset, so it cannot take one"
        raise InputError(f"The model was fitted {advice}.")
    if offset is None:
        return None
    if np.isscalar(offset):
        shared: Any = offset
        offset = filled(like, shared) if is_lazy(like) else ops.full((ops.shape(like)[0],), shared, like)
    offset = per_row("offset", offset, like.shape[0], family.outputs or 1)
    if _can_read(offset):
        check_finite("offset", offset)
    return offset[:, None] if family.outputs and len(offset.shape) == 1 else offset


def labels(y: Any, rows: int | None, family: GLM, *, unlabelled: bool = False, counted: Array | None = None) -> Tensor:
    """`y`, checked against the family's support in the `counted` rows. NaN may mark an `unlabelled` row."""
    y = per_row("y", y, rows, family.label_columns)
    if _can_read(y):
        values, kind = _on_numpy(y), type(family).__name__
        with np.errstate(invalid="ignore"):
            bad = ~(lazily(family.valid, values) | (unlabelled & is_unlabelled(values)))
            row = first_true(bad if counted is None else bad & counted)
        if row is not None:
            raise InputError(f"The labels of the {kind} family are {family.support}, but row {row} is {values[row]}.")
    return y


def is_unlabelled(y: Tensor) -> Tensor:
    return lazily(lambda each: ops.isnan(each) if len(each.shape) == 1 else ops.any(ops.isnan(each), 1), y)


def host(x: Tensor) -> Values:
    return lazily(lambda each: np.asarray(ops.to_numpy(each), float), x)


def _on_numpy(x: Tensor) -> Values:
    return x if is_lazy(x) else ops.to_numpy(x)


def in_blocks(function: Callable[..., Sequence[Tensor]], *columns: Tensor, rows: int = BLOCK_ROWS) -> list[Tensor]:
    """Apply a row-wise function to blocks that fit in the cache. Traces and devices get all rows at once."""
    first = columns[0]
    if not on_host(first) or first.shape[0] <= rows:
        return list(function(*(np.asarray(each) if is_lazy(each) else each for each in columns)))
    keep_the_heap()
    pieces = [_pieces(column, range(0, first.shape[0], rows)) for column in columns]
    results = [function(*block) for block in zip(*pieces, strict=True)]
    return [ops.concat(parts) for parts in zip(*results, strict=True)]


def _pieces(column: Tensor, starts: range) -> Iterable[Tensor]:
    # The derivative of one split is cheaper than those of many slices.
    if ops.is_tensor(column):
        return list(ops.split(column, np.diff([*starts, starts.stop]).tolist()))
    return (None if column is None else column[start : start + starts.step] for start in starts)
