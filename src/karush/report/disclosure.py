"""Decides which groups a report may show, so that none of its figures is about a few rows.

This is cell suppression, as statistical offices practise it (Hundepool and others, "Statistical Disclosure Control",
2012, chapter 4). A small group is withheld. So are as many others as it takes to stop a reader from finding the small
one by subtraction, either from the total or from the groups of another column.

Rows are counted by stratum, such as by label, if the figures are given by stratum. Every count that a reader could
isolate must be 0 or at least `MIN_ROWS`.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse.csgraph import connected_components

from karush.core.arrays import Array
from karush.toolkit.tables import MIN_ROWS_TO_STORE

MIN_ROWS = MIN_ROWS_TO_STORE
"""The fewest rows that hide one among them, in a report as in a model file."""


def is_small(rows: Array | float) -> Array:
    """Whether each count is of some rows, but too few to hide one."""
    small: Array = np.greater(rows, 0) & np.less(rows, MIN_ROWS)
    return small


def choose_shown(
    sizes: Sequence[Array], overlaps: Mapping[tuple[int, int], Array], wanted: Sequence[Array]
) -> list[Array]:
    """Which groups of each column can be shown. Earlier columns go first.

    Args:
        sizes: For each column, the rows by group and stratum, of shape (groups, strata).
        overlaps: For each pair of columns (i, j) with i < j, the rows of shape (groups of i, groups of j, strata).
        wanted: For each column, a mask of the groups to show if that is safe.

    Returns:
        For each column, a mask of the groups to show.
    """
    masks: list[Array] = []
    for column, own_sizes in enumerate(sizes):
        shown = wanted[column] & ~is_small(own_sizes).any(axis=1)
        earlier = [_pool_withheld(overlaps[other, column], masks[other]) for other in range(column)]
        while shown.any():
            suspects = _find_suspects(own_sizes, shown, earlier)
            if suspects is None:
                break
            choices = np.flatnonzero(suspects if suspects.any() else shown)
            shown[choices[own_sizes[choices].sum(axis=1).argmin()]] = False
        masks.append(shown)
    return masks


def choose_shown_cells(rows: Array) -> Array:
    """Which cells of a table of counts can be shown, if the sum of each of its lines and columns is known."""
    is_shown = ~is_small(rows)
    shown_before = is_shown.size
    while np.count_nonzero(is_shown) < shown_before:
        shown_before = int(np.count_nonzero(is_shown))
        for counts, masks in ((rows, is_shown), (rows.T, is_shown.T)):
            for line in np.flatnonzero(is_small((counts * ~masks).sum(axis=1))):
                (masks[line],) = choose_shown([counts[line][:, None]], {}, [masks[line]])
    return is_shown


def _find_suspects(sizes: Array, shown: Array, earlier_overlaps: Sequence[Array]) -> Array | None:
    """None if the `shown` groups give nothing away, and otherwise a mask of those whose withholding could help."""
    small_strata = is_small(sizes[~shown].sum(axis=0))
    if small_strata.any():
        helpful: Array = shown & sizes[:, small_strata].any(axis=1)
        return helpful
    for overlap in earlier_overlaps:
        pooled = _pool_withheld(overlap.swapaxes(0, 1), shown)
        for stratum in range(pooled.shape[2]):
            at_cut = _groups_at_a_small_cut(pooled[:, :, stratum])
            if at_cut.any():
                suspects = np.zeros_like(shown)
                suspects[shown] = at_cut[:-1]
                return suspects
    return None


def _pool_withheld(rows: Array, shown: Array) -> Array:
    """The shown groups along the first axis, and last the sum of the others, which the total reveals."""
    return np.concatenate([rows[shown], rows[~shown].sum(axis=0, keepdims=True)])


def _groups_at_a_small_cut(overlap: Array) -> Array:
    """Which groups on the first axis hold rows by which a union of them differs slightly from a union of the others.

    That happens where two columns say nearly the same thing, as a town and a region do but for one mistyped row.
    Groups that share many rows are linked. Each linked set is a union on both sides, up to the rows that leave it.
    """
    own_groups, other_groups = overlap.shape
    links = np.zeros((own_groups + other_groups,) * 2, bool)
    links[:own_groups, own_groups:] = overlap >= MIN_ROWS
    count, component = connected_components(links, directed=False)
    at_cut = np.zeros(own_groups, bool)
    for index in range(count):
        is_inside = component == index
        leaving = overlap * (is_inside[:own_groups, None] != is_inside[own_groups:])
        if is_small(leaving.sum()):
            at_cut |= leaving.any(axis=1)
    return at_cut
