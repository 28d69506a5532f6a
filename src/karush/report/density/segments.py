"""Means by segment: for each fifth of a number, or each level of a category. A model can be right only on average."""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.report.density.columns import ReportColumn, rounded_quantiles
from karush.report.disclosure import choose_shown

MIN_SEGMENT_ROWS = 30
"""The coverage of fewer rows is mostly noise."""
_FIFTHS = (0.2, 0.4, 0.6, 0.8)
_MAX_LEVELS_SHOWN = 8


@attrs.frozen
class Segment:
    """Some rows, with the weighted mean of each figure on them."""

    column: str
    name: str
    rows: int
    means: dict[str, float]


def segment_means(
    columns: Sequence[ReportColumn], values: Sequence[Array], masses: Array, figures: Mapping[str, Array]
) -> list[Segment]:
    """The segments of each column, without those from which a reader could find a few rows' figures.

    Args:
        columns: Those to cut the rows by.
        values: For each, its values, (n,).
        masses: The rows' weights, (n,).
        figures: By name, a number for each row, (n,).
    """
    cuts = list(map(_cut, columns, values))
    sizes = [np.bincount(codes, minlength=len(names) + 1) for codes, names in cuts]
    overlaps = {}
    for first, second in combinations(range(len(cuts)), 2):
        overlaps[first, second] = np.zeros((len(sizes[first]), len(sizes[second]), 1))
        np.add.at(overlaps[first, second], (cuts[first][0], cuts[second][0]), 1)
    wanted = [np.append(rows[:-1] >= MIN_SEGMENT_ROWS, False) for rows in sizes]
    shown = choose_shown([rows[:, None] for rows in sizes], overlaps, wanted)

    segments = []
    for column, (codes, names), is_shown in zip(columns, cuts, shown, strict=True):
        for code in np.flatnonzero(is_shown):
            is_inside = codes == code
            weights = masses[is_inside]
            if weights.sum() > 0 and not is_inside.all():
                means = {name: float(np.average(each[is_inside], weights=weights)) for name, each in figures.items()}
                segments.append(Segment(column.name, names[code], int(is_inside.sum()), means))
    return segments


def _cut(column: ReportColumn, values: Array) -> tuple[Array, list[str]]:
    """Each row's position among the segments' names. The position after the last is for rows that are in none."""
    if column.levels is not None:
        rows = np.bincount(values.astype(int), minlength=len(column.levels) + 1)
        commonest = np.sort(np.argsort(-rows, kind="stable")[:_MAX_LEVELS_SHOWN])
        new_codes = np.full(len(rows), len(commonest))
        new_codes[commonest] = np.arange(len(commonest))
        return new_codes[values.astype(int)], list(map(column.spell, commonest))
    edges = rounded_quantiles(values, _FIFTHS)
    if not len(edges):
        return np.zeros(len(values), int), ["(missing)"]
    spelt = list(map(column.spell, edges))
    between = [f"over {low}, up to {high}" for low, high in pairwise(spelt)]
    names = [f"up to {spelt[0]}", *between, f"over {spelt[-1]}", "(missing)"]
    return np.where(np.isnan(values), len(names) - 1, np.searchsorted(edges, values)), names
