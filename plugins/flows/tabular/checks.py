"""Checks of the arguments of a flow's methods."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count, unknown
from karush.toolkit.data import Dataset, Names, as_matrix, column_names, map_lazily, select_columns, to_float64

MAX_SAMPLE_CELLS = 10**9
"""8 GB of samples. More is taken for a mistake."""


def check_sample_size(rows: int, features: int) -> None:
    """Refuse a sample that could not be held in memory, before any of it is drawn."""
    check_count("rows", rows, least=0)
    if int(rows) * features > MAX_SAMPLE_CELLS:
        raise InputError(
            f"A sample of {rows:,} rows is above the limit of {MAX_SAMPLE_CELLS:,} cells. Draw it in parts, each with "
            "a seed of its own."
        )


def check_flow_rows(dataset: Dataset, features: int, names: Names, context: int, allow_missing: bool) -> Dataset:
    """`dataset.check()` for a flow with these columns and this width of context. Both come back in float64."""
    given_names = column_names(dataset.x)
    if names and given_names and len(given_names) != features:
        for name in names:
            if name not in given_names:
                raise unknown("column", name, given_names)
        dataset = dataset.replace(x=select_columns(dataset.x, names))
    if context > 1 and len(np.shape(dataset.context)) == 1:
        dataset = dataset.replace(context=to_float64(dataset.context)[None])
    if allow_missing and context:
        raise InputError("A flow with a context takes no missing values. Add the context to x, as columns.")
    dataset = dataset.check(features="gaps" if allow_missing else "finite", names=names or (), signed=True)
    x = to_float64(as_matrix(dataset.x, features, finite=False))
    if not len(dataset):
        raise InputError("x has no rows.")
    if not (dataset.total_weights > 0).any():
        raise InputError("At least one row needs a weight above 0.")
    return dataset.replace(x=x, context=check_context(dataset.context, context, x))


def check_context(context: Tensor, width: int, x: Tensor) -> Tensor:
    """The context of a flow that takes `width` columns of it, in the dtype of `x`, with a row for each of its rows."""
    if (context is None) != (width == 0):
        raise InputError(f"The flow has context={width}, but was given {'none' if width else 'one'}.")
    if context is None:
        return None
    if width > 1 and len(np.shape(context)) == 1:
        context = ops.expand_dims(context, 0)
    context = as_matrix(context, width, name="context")
    if context.shape[0] not in (1, None, x.shape[0]):
        raise InputError(f"context must have 1 row or {x.shape[0]}, but has {context.shape[0]}.")
    like = x[:0]
    context = map_lazily(lambda block: ops.asarray(block, like), context)
    if context.shape[0] not in (1, None):
        return context
    rows = ops.shape(x)[0] if ops.is_tensor(x) else len(x)
    return ops.broadcast_to(context, (rows, width))


def check_given(given: Mapping[Any, float], features: int, names: Names) -> Array:
    """The row, (features,), that has the `given` values, by position or by name, and NaN elsewhere."""
    if not isinstance(given, Mapping):
        raise InputError(f"given must be a dict such as {{0: 1.5}}, but got {given!r}.")
    positions: dict[int | str, int] = {name: position for position, name in enumerate(names or ())}
    positions |= {position: position for position in range(features)}
    row = np.full(features, np.nan)
    for column, value in given.items():
        if column not in positions:
            raise unknown("column", column, names or positions)
        if not isinstance(value, int | float | np.integer | np.floating | np.bool_) or not np.isfinite(value):
            raise InputError(f"given takes a finite number for each column, but {column!r} has {value!r}.")
        row[positions[column]] = value
    return row
