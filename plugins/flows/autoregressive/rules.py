"""Rules between two columns that no training row breaks, and so no sample may.

A network makes a breach unlikely, but not impossible. A `Lookup` is a functional dependency, as of a region on a town.
An `Ordering` holds where one number is never below another, as an amount billed is never below the amount paid.
"""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.flows.autoregressive.marginals import MarginalModel
from karush.toolkit.data import MIN_ROWS_TO_STORE, Dataset

_MIN_EVIDENCE = 15
"""A rule must hold in this many rows where independent columns would be likely to break it."""
_ROWS_TRIED_FIRST = 128
_MAX_RULES = 1000
"""Of each kind. Among hundreds of sorted or repeated columns, every pair has a rule."""


@attrs.frozen(eq=False)
class Lookup:
    """The category `key` determines the `column`. The fields are the keys of its saved record."""

    key: int
    column: int
    values: Array
    """The column's value for each code of the key. It is NaN where too few rows show it."""

    def implied(self, keys: Array) -> Array:
        """The column's value for each of the `keys`, or NaN where the key is unknown or implies none."""
        return np.where(np.isnan(keys), np.nan, self.values[np.nan_to_num(keys).astype(int)])

    def conflicts(self, values: Array) -> Array:
        """Which codes of the key each of the column's `values` rules out, (codes, n). A NaN rules out none."""
        return np.asarray(np.abs(self.values[:, None] - values) > 0)


def find_lookups(rows: Dataset, categories: Mapping[int, MarginalModel]) -> list[Lookup]:
    """In distinct `rows`, whose columns are numbers but for the `categories`."""
    x = rows.x.copy()
    for column, marginal in categories.items():
        x[~marginal.has_value(x[:, column]), column] = np.nan
    first_rows = x[np.random.default_rng(0).permutation(len(x))[:_ROWS_TRIED_FIRST]]
    lookups: list[Lookup] = []
    for key, marginal in categories.items():
        codes = len(marginal.bin_masses)
        for column in np.flatnonzero(_is_determined(first_rows[:, key], first_rows)).tolist():
            lookup = _fit_lookup(rows.replace(x=x), key, column, codes) if column != key else None
            if lookup is not None:
                lookups.append(lookup)
            if len(lookups) == _MAX_RULES:
                return lookups
    return lookups


def find_orderings(x: Array, numbers: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs (low, high) among the columns `numbers` of the independent rows `x`, where low is never above high."""
    shuffled = x[np.random.default_rng(0).permutation(len(x))]
    first_rows = shuffled[:_ROWS_TRIED_FIRST, numbers]
    breaches = (first_rows[:, :, None] > first_rows[:, None]).sum(0)
    breaches_by_chance = (first_rows[:, :, None] > np.roll(first_rows, 1, 0)[:, None]).sum(0)
    lows, highs = np.nonzero((breaches == 0) & (breaches_by_chance > 0) & ~np.eye(len(numbers), dtype=bool))
    orderings = []
    for pair in np.argsort(-breaches_by_chance[lows, highs], kind="stable")[:_MAX_RULES]:
        low = numbers[lows[pair]]
        high = numbers[highs[pair]]
        rows = shuffled[:, [low, high]]
        below, above = rows[~np.isnan(rows).any(1)].T
        if (below <= above).all() and (below > np.roll(above, 1)).sum() >= _MIN_EVIDENCE:
            orderings.append((low, high))
    return orderings


def _is_determined(keys: Array, x: Array) -> Array:
    """For each column of `x`, whether the rows of one key agree on it, where neither is NaN."""
    order = np.argsort(keys)
    has_same_key = np.diff(keys[order]) == 0
    return np.asarray(~(np.abs(np.diff(x[order], axis=0)[has_same_key]) > 0).any(0))


def _fit_lookup(rows: Dataset, key: int, column: int, codes: int) -> Lookup | None:
    values = rows.x[:, column]
    keys = np.where(np.isnan(values), np.nan, rows.x[:, key])
    if np.isnan(keys).all() or not _is_determined(keys, values[:, None])[0]:
        return None
    is_counted = ~np.isnan(rows.without_repeats(keys))
    keys = keys[is_counted].astype(int)
    values = values[is_counted]
    table = np.full(codes, np.nan)
    table[keys] = values
    counts = np.bincount(keys, minlength=codes)
    table[counts < MIN_ROWS_TO_STORE] = np.nan
    # Rows that hold the column's commonest value would agree in any case.
    distinct, occurrences = np.unique(values, return_counts=True)
    is_telling = ~np.isnan(table) & (table != distinct[occurrences.argmax()])
    return Lookup(key, column, table) if (counts[is_telling] - 1).sum() >= _MIN_EVIDENCE else None
