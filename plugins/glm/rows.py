"""Checks the arguments of `glm.fit` that have an entry for each row, and makes the design matrix from them."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.glm.checks import as_design_matrix, check_mean_labels, check_variance_weights
from karush.plugins.glm.family import Family
from karush.plugins.glm.frames import FrameTerms, frame_to_encode
from karush.plugins.glm.newton.design import Design
from karush.toolkit.data import (
    Dataset,
    as_lazy,
    as_row_values,
    check_finite,
    check_labels,
    check_offset,
    column_names,
    is_sparse,
    to_float64,
)
from karush.toolkit.tables import Table, as_column

_CENTRE_SAMPLE_ROWS = 256
_MIN_DEVIATIONS_TO_CENTRE = 4


@attrs.frozen(eq=False)
class GLMRows:
    """The rows whose weight is not 0. `design.weights` is `weights` times `variance_weights`."""

    design: Design
    names: tuple[str, ...] | None
    terms: FrameTerms | None
    is_used: Array
    """Which of the caller's rows these are."""
    weights: Array
    """What multiplies each row's log-likelihood: the caller's weights times the counts."""
    frequencies: Array
    """How many independent rows each stands for. These are the `weights`, or the counts if weights are signed."""
    variance_weights: Array | None
    clusters: Array | None
    """Each row's cluster, numbered from 0."""

    @property
    def weight_of_one_row(self) -> float:
        """The total weight over Kish's effective sample size. It is 1 where weights are frequencies."""
        if not self.design.has_negative_weights:
            return 1.0
        return float((self.weights**2 / self.frequencies).sum() / self.weights.sum())


def read_rows(
    data: Dataset, family: GLM, intercept: bool, names: Sequence[str] | None, variance_weights: Any, clusters: Any
) -> GLMRows:
    """Check the rows, and prepare the family for their labels. The cells of x are checked only if the fit fails."""
    if data.y is None:
        raise InputError("The fit needs labels: y, or batches of (x, y).")
    frame = frame_to_encode(data.x)
    if frame is not None and names is not None:
        raise InputError("The terms of a frame with categories are named after its columns, so leave out names=.")
    x = data.x if frame is not None else as_design_matrix(data.x, None, finite=False)
    count = x.shape[0]
    if not count or not (x.shape[1] or intercept):
        raise InputError(f"There is nothing to fit: x has the shape {x.shape}.")
    y = to_float64(as_row_values("y", data.y, count, family.label_columns))
    weights, frequencies = _read_weights(data, count)
    total_weights = weights
    if variance_weights is not None:
        variance_weights = check_variance_weights(variance_weights, count)
        total_weights = weights * variance_weights
    if not total_weights.sum() > 0:
        raise InputError("At least one row needs a weight above 0, and the weights must add up to more than 0.")
    is_used = total_weights != 0
    kept = slice(None) if is_used.all() else is_used

    terms = None
    if frame is not None:
        first_labels = np.asarray(y).reshape(count, -1)[:, 0]
        # A line is at least one row towards the number that a level needs, however small its weight.
        table = attrs.evolve(frame.table, counts=np.maximum(frequencies, 1), labels=first_labels).take(kept)
        terms = FrameTerms.fit(table, frame.declared_orders, intercept)
        x = terms.matrix(table)
        names = terms.names
    else:
        names = (column_names(data.x) or None) if names is None else tuple(names)
        x = _take_used_rows(x, is_used, names)

    labels = np.asarray(y)[kept]
    family.prepare(labels)
    if variance_weights is not None and isinstance(family, Family):
        check_mean_labels(np.asarray(y), family, is_used)
    else:
        check_labels(y, count, family, counted=None if is_used.all() else is_used)
    offset = np.broadcast_to(0.0, (len(labels), 1) if family.outputs else len(labels))
    if data.offset is not None:
        given_offset = Dataset(is_used, offset=data.offset).check(features="as given").offset
        offset = np.asarray(check_offset(given_offset[kept], labels, family))
    centre = _centre(x) if intercept and terms is None and not is_sparse(x) else np.zeros(x.shape[1])
    return GLMRows(
        design=Design(x, labels, total_weights[kept], offset, centre, intercept, family.outputs),
        names=names,
        terms=terms,
        is_used=is_used,
        weights=weights[kept],
        frequencies=frequencies[kept],
        variance_weights=None if variance_weights is None else variance_weights[kept],
        clusters=None if clusters is None else _read_clusters(clusters, is_used),
    )


def read_column(name: str, values: Any, is_used: Array) -> tuple[list[str], Array]:
    """The distinct values of a column as text, with "" for a gap, and each used row's position among them."""
    column = as_column(values)
    if column.shape != is_used.shape:
        raise InputError(f"{name} must have one entry for each of the {len(is_used)} rows, but has {column.shape}.")
    return Table.of({name: column[is_used]}).spellings(name)


def _read_weights(data: Dataset, count: int) -> tuple[Array, Array]:
    """`GLMRows.weights` and `GLMRows.frequencies`, for all rows."""
    counts = np.broadcast_to(1.0, count)
    if data.counts is not None:
        counts = Dataset(counts, counts=data.counts).check(features="as given").counts
    if data.weights is None:
        return counts, counts
    given = np.asarray(to_float64(as_row_values("weights", data.weights, count)))
    check_finite("weights", given)
    weights = given * counts
    return weights, counts if weights.min() < 0 else weights


def _take_used_rows(x: Any, is_used: Array, names: Sequence[str] | None) -> Any:
    """The rows of a matrix on the host. Those of a large one stay lazy."""
    if names is not None and len(names) != x.shape[1]:
        raise InputError(f"names must have {x.shape[1]} entries, but has {len(names)}.")
    x = ops.to_numpy(x) if ops.is_tensor(x) else x
    if is_used.all():
        return x
    check_finite("x", as_lazy(x), names)
    return Dataset(x).check(features="as given").filter(is_used).x


def _read_clusters(clusters: Any, is_used: Array) -> Array:
    values, positions = read_column("clusters", clusters, is_used)
    if "" in values:
        raise InputError("clusters must name a cluster for every row, but it has gaps.")
    if len(values) < 2:
        raise InputError("Clustered errors need at least two clusters.")
    return positions


def _centre(x: Any) -> Array:
    """A typical value of each column that lies far from 0 for its spread. A constant one becomes exactly zero."""
    sample = np.sort(x[:: len(x) // _CENTRE_SAMPLE_ROWS + 1].astype(float), 0)
    median = sample[len(sample) // 2]
    with np.errstate(all="ignore"):
        return np.where(np.abs(median) > _MIN_DEVIATIONS_TO_CENTRE * sample.std(0), median, 0.0)
