"""Checks of the arguments of a flow's methods."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count, unknown
from karush.toolkit.data import Names, as_matrix, map_lazily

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
