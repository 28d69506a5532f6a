"""The rows of a fit, and their split into training and held-out ones."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.toolkit.data.hashing import row_hashes
from karush.toolkit.data.host import opened
from karush.toolkit.data.inputs import host, names_of
from karush.toolkit.data.lazy import Values, filled, is_large, is_lazy, lazily, sample_of
from karush.toolkit.data.spool import computed, positions, viewed
from karush.toolkit.training.pooling import pooled

Rows: TypeAlias = Mapping[str, Values]
"""Checked columns in float64: "x" and "weights", and any of "context", "y" and "offset". All or none are lazy."""

_MIN_TO_SPLIT = 20
_MAX_CANONICAL = 50_000
_RARE = 0.05


def given(**arguments: Any) -> dict[str, Any]:
    """A fit's arguments for the rows of all workers. If those are many, each argument that has them is a `Lazy`."""
    arguments = pooled(**arguments)
    x = arguments["x"]
    if not getattr(x, "shape", None) or not is_lazy(whole := opened(x)):
        return arguments
    whole.columns = names_of(x) or ()
    by_row = {name: viewed(opened(each)) for name, each in arguments.items() if np.shape(each)[:1] == x.shape[:1]}
    weights = {"weights": filled(whole, 1.0)} if arguments["weights"] is None else {}
    return {**arguments, **by_row, **weights, "x": whole}


def sampled(rows: Rows) -> Rows:
    return select(rows, sample_of(rows["x"]))


def select(rows: Rows, which: Values | slice) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def counted(rows: Mapping[str, Tensor]) -> Rows:
    """The columns that were given, on the host, without the rows of weight zero."""
    if not rows["x"].shape[0]:
        raise InputError("x has no rows.")
    columns = {name: host(column) for name, column in rows.items() if column is not None}
    stays_lazy = is_lazy(rows["x"]) and is_large(rows["x"])
    columns = {name: viewed(column) if stays_lazy else np.asarray(column) for name, column in columns.items()}
    return columns if columns["weights"].all() else select(columns, positions(columns["weights"]))


def canonical(rows: Rows) -> Rows:
    """Whole weights written out as repeats, and the rows sorted, so that neither form nor order changes a fit."""
    weights = rows["weights"]
    if is_lazy(weights) or weights.sum() > _MAX_CANONICAL or (weights % 1).any():
        return rows
    order = np.lexsort(np.column_stack([column for name, column in rows.items() if name != "weights"]).T)
    return {**select(rows, np.repeat(order, weights[order].astype(int))), "weights": np.ones(int(weights.sum()))}


def hold_out(rows: Rows, share: object, eligible: Values = None) -> tuple[Rows, Rows | None]:
    """The training rows, and a `share` of the `eligible` rows to hold out, but of lazy ones at most 32,768.

    The choice does not depend on the seed, so a fit that goes on from an earlier one holds out the same rows.
    Copies of a row stay together, or the held-out ones would reward a model for memorising.
    """
    candidates = positions(filled(rows["x"], True) if eligible is None else eligible)
    count = _held_count(len(candidates), share)
    candidates = candidates[sample_of(rows["x"][candidates]) if is_lazy(candidates) else slice(None)]
    most = min(count, len(candidates) // 8) if is_lazy(rows["x"]) else count
    originals = _originals(select(rows, candidates))
    order, counts = np.random.default_rng(0).permutation(np.unique(originals)), np.bincount(originals)
    sizes = counts[order]
    is_held = np.isin(originals, order[np.cumsum(sizes) - sizes / 2 < min(most, len(candidates) - sizes[-1])])
    if not is_held.any():
        return rows, None
    held = candidates[is_held]
    kept = ~lazily(partial(np.isin, test_elements=held), positions(filled(rows["x"], True)))
    if is_lazy(kept) and counts.max() > 1:
        kept = kept & ~_copies(rows["x"], candidates, held)
    return select(rows, positions(kept)), select(rows, held)


def _held_count(total: int, share: object) -> int:
    if share is None:
        return min(max(total // 10, min(total // 5, 500)), 10_000) if total >= _MIN_TO_SPLIT else 0
    if isinstance(share, Real) and 0 <= float(share) < 1:
        return min(round(float(share) * total), total - 1)
    raise InputError(f"validation must be held-out rows, or a share from 0 to below 1, but got {share!r}.")


def _copies(x: Values, sample: Array, held: Array) -> Values:
    """Which rows, outside the sample too, equal a held row that is not a common one."""
    hashes = computed(lambda block: row_hashes(block, np.zeros(len(block), np.uint64)), x)
    found, counts = np.unique(hashes[sample], return_counts=True)
    rare = np.setdiff1d(hashes[held], found[counts > _RARE * len(sample)])
    return lazily(partial(np.isin, test_elements=rare), hashes)


def without_copies(x: Array) -> Array:
    distinct: Array = x[np.unique(_originals({"x": x}))]
    return distinct


def _originals(rows: Rows) -> Array:
    """The position of the first row that each is a copy of.

    Equal rows are no copies where a fresh row could well equal them too: in a coarse table, or if they are common.
    """
    table = np.ascontiguousarray(np.column_stack([column for name, column in rows.items() if name != "weights"]))
    keys, own = table.view(f"V{table[0].nbytes}")[:, 0], np.arange(len(table))
    _, first, group, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    if len(first) == len(table):
        return own
    ties = np.array(
        [np.square(np.unique(column, return_counts=True)[1] / len(first)).sum() for column in table[first].T]
    )
    if ties.min() > _RARE or ties.prod() * len(first) > _RARE:
        return own
    return np.where(sizes[group] > _RARE * len(table), own, first[group])
