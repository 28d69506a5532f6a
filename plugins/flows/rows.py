"""The rows of a fit, and their split into training and held-out ones."""

from collections.abc import Mapping
from numbers import Real
from typing import TypeAlias

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.plugins.models.inputs import host

Rows: TypeAlias = Mapping[str, Array]
"""Checked columns in float64: "x" and "weights", and any of "context", "y" and "offset"."""

_FEWEST_TO_SPLIT = 20
_MOST_CANONICAL = 50_000
_RARE = 0.05


def select(rows: Rows, which: Array | slice) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def counted(rows: Mapping[str, Tensor]) -> Rows:
    """The columns that were given, on the host, without the rows of weight zero."""
    if not rows["x"].shape[0]:
        raise InputError("x has no rows.")
    columns = {name: host(column) for name, column in rows.items() if column is not None}
    return columns if columns["weights"].all() else select(columns, columns["weights"] > 0)


def canonical(rows: Rows) -> Rows:
    """Whole weights written out as repeats, and the rows sorted, so that neither form nor order changes a fit."""
    weights = rows["weights"]
    if weights.sum() > _MOST_CANONICAL or (weights % 1).any():
        return rows
    order = np.lexsort(np.column_stack([column for name, column in rows.items() if name != "weights"]).T)
    return {**select(rows, np.repeat(order, weights[order].astype(int))), "weights": np.ones(int(weights.sum()))}


def hold_out(rows: Rows, share: object, eligible: Array | None = None) -> tuple[Rows, Rows | None]:
    """The training rows, and a `share` of the `eligible` rows to hold out.

    The choice does not depend on the seed, so a fit that goes on from an earlier one holds out the same rows.
    Copies of a row stay together, or the held-out ones would reward a model for memorising.
    """
    candidates = np.arange(len(rows["x"])) if eligible is None else np.flatnonzero(eligible)
    total = len(candidates)
    if share is None:
        count = min(max(total // 10, min(total // 5, 500)), 10_000) if total >= _FEWEST_TO_SPLIT else 0
    elif isinstance(share, Real) and 0 <= float(share) < 1:
        count = min(round(float(share) * total), total - 1)
    else:
        raise InputError(f"validation must be held-out rows, or a share from 0 to below 1, but got {share!r}.")
    held = np.zeros(len(rows["x"]), bool)
    originals = _originals(select(rows, candidates))
    order = np.random.default_rng(0).permutation(np.unique(originals))
    sizes = np.bincount(originals)[order]
    held[candidates] = np.isin(originals, order[np.cumsum(sizes) - sizes / 2 < min(count, total - sizes[-1])])
    return (select(rows, ~held), select(rows, held)) if held.any() else (rows, None)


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
