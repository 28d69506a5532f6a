"""Checks of the arguments that `glm.fit` and its result share."""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.glm.family import Family
from karush.toolkit.data import Names, as_lazy, as_matrix, as_row_values, check_finite, is_sparse, to_float64


def as_design_matrix(x: Any, width: int | None, names: Names = None, *, finite: bool = True) -> Any:
    """As `as_matrix`, but a sparse matrix stays sparse, and a file or a table of integers is converted in blocks."""
    if is_sparse(x) and x.ndim == 2:
        row_of_zeros = np.broadcast_to(np.zeros((), x.dtype), x.shape)[:1]
        as_matrix(row_of_zeros, width)  # Checks the width and the dtype.
        x = x.tocsr()
        if finite and not np.isfinite(x.data).all():
            check_finite("x", as_lazy(x), names)
        return x
    is_plain_matrix = isinstance(x, np.ndarray) and x.ndim == 2 and len(x) > 0 and not np.ma.isMaskedArray(x)
    if is_plain_matrix and (isinstance(x, np.memmap) or x.dtype.kind in "biu"):
        x = as_lazy(x)
    return as_matrix(x, width, names, finite=finite)


def check_variance_weights(variance_weights: Any, rows: int) -> Array:
    """Finite numbers of at least 0, (rows,) in float64."""
    values = np.asarray(to_float64(as_row_values("variance_weights", variance_weights, rows)))
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        row = is_valid.argmin()
        raise InputError(f"variance_weights must be finite and not negative, but row {row} is {values[row]}.")
    return values


def check_mean_labels(y: Array, family: Family, is_used: Array) -> None:
    """Refuse labels that cannot be averages of the family's own, as labels with variance weights are."""
    is_invalid = ~family.valid_mean(y) & is_used
    if is_invalid.any():
        row = is_invalid.argmax()
        name = type(family).__name__
        raise InputError(
            f"The labels of the {name} family are averages of {family.support}, but row {row} is {y[row]}."
        )
