"""A start for pooling with a penalty that is not convex, whose objective has a valley for each cluster of points.

Several of the points take a few mean-shift steps, so that each is judged near the bottom of its valley.
"""

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.gallery.robust.penalties import Penalty

_SHIFTED_BY = 129
"""How many of the points, evenly spaced, the steps look at. The judging looks at all."""
_STARTS = 33
_STEPS = 3
_DISTANCES_AT_ONCE = 2**17


def find_best_start(x: Array, penalty: Penalty, scale: float) -> Array:
    """The best of up to 33 of the points and their median. x has the shape (samples, points, n)."""
    median = find_rough_median(x)
    thinned = (_thin_out(x, _SHIFTED_BY) - median[:, None]) / scale
    lengths = np.vecdot(thinned, thinned)
    starts = np.concatenate([_thin_out(x, _STARTS) - median[:, None], np.zeros_like(x[:, :1])], axis=1) / scale
    for _ in range(_STEPS):
        weights = penalty.weight(squared_distances(thinned, lengths, starts))
        totals = weights.sum(axis=2, keepdims=True)
        starts = np.where(totals > 0, weights @ thinned / totals, starts)

    objectives = np.zeros(starts.shape[:2])
    at_once = max(_DISTANCES_AT_ONCE // objectives.size, _SHIFTED_BY)
    for first in range(0, x.shape[1], at_once):
        points = x[:, first : first + at_once] - median[:, None]
        points /= scale
        objectives += penalty.value(squared_distances(points, np.vecdot(points, points), starts)).sum(axis=2)
    best: Array = median + scale * starts[np.arange(len(x)), np.nan_to_num(objectives, nan=np.inf).argmin(axis=1)]
    return best


def find_rough_median(x: Array) -> Array:
    """That of each coordinate, over some of the points."""
    ordered = np.sort(_thin_out(x, _STARTS).mT, axis=2)
    count = ordered.shape[2]
    median: Array = (ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2
    return median


def squared_distances(points: Array, lengths: Array, centres: Array) -> Array:
    """From each centre to each point, whose squared `lengths` are known. Vectors must be near the origin."""
    if points.shape[2] == 1:
        exact: Array = np.square(centres - points.mT)
        return exact
    # |p - v|² = |p|² - 2 p · v + |v|² is one matrix product.
    squares: Array = lengths[:, None] - 2 * centres @ points.mT + np.vecdot(centres, centres)[..., None]
    return np.maximum(squares, 0, out=squares)


def _thin_out(x: Array, count: int) -> Array:
    if x.shape[1] <= count:
        return x
    return x[:, np.linspace(0, x.shape[1] - 1, count).astype(int)]
