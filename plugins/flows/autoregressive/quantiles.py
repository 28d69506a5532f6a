"""Estimates a numeric column's distribution function, in a form that holds no single row's value.

It is a sum of steps, at values that several rows hold, and a smooth part whose knots are means of several
rows. Each repeated value gives some of its rows to the smooth part, so that values which repeat by chance take little
from their neighbours. That is absolute discounting (Ney, Essen and Kneser, 1994). The discount and the spacing of the
knots are chosen by the leave-one-out likelihood.
"""

import attrs
import numpy as np
from scipy.interpolate import PchipInterpolator

from karush.core.arrays import Array
from karush.plugins.flows.bijectors.standardise import smooth_quantiles
from karush.plugins.flows.tabular.columns import private_limits
from karush.plugins.flows.tabular.grid import DecimalGrid
from karush.toolkit.data import MIN_ROWS_TO_STORE

_DISCOUNTS = (0, 1, 4, 16, 64)
"""How many rows of each repeated value may be counted to the smooth part."""
_SPACINGS = (2, 1, 4, 8, 16)
"""The rows between two knots, in square roots of all the rows. The discount is chosen with the first."""
_MIN_ROWS_BETWEEN_KNOTS = 2 * MIN_ROWS_TO_STORE
_PIECES = 4
"""The smooth part is a monotone cubic, which is kept as this many straight pieces between two knots."""
_MIN_NET_SHARE = 0.01
"""Negative weights may cancel a mass down to this share of the weights' sizes."""
_MIN_ROWS_IN_CELL = 1e-10


def fit_distribution_function(
    values: Array, masses: Array, distinct: Array, grid: DecimalGrid | None, width: float
) -> tuple[Array, Array]:
    """Knots, and the function's value at each. A knot that is given twice is a point mass.

    Args:
        values: The training rows, (n,), which are on the `grid` if there is one.
        masses: Their weights times their counts, (n,).
        distinct: The values of the independent rows among them.
        width: The width of the cell that a value stands for.
    """
    levels, counts = np.unique(distinct, return_counts=True)
    level_of_row = np.searchsorted(levels, values).clip(max=len(levels) - 1)
    is_repeated = counts >= MIN_ROWS_TO_STORE
    if is_repeated.any() and counts[~is_repeated].sum() < MIN_ROWS_TO_STORE:
        level_masses = net_masses(level_of_row, masses, len(levels))
        return _merge(levels[is_repeated], level_masses[is_repeated], np.zeros(0), np.zeros(0))

    def smooth_part(discount: int) -> _SmoothPart:
        smooth_counts = np.where(is_repeated, np.minimum(counts, discount), counts)
        return _SmoothPart(levels, counts, smooth_counts, _SPACINGS[0], grid, width)

    discounts = _DISCOUNTS if is_repeated.any() else _DISCOUNTS[:1]
    smooth = max(map(smooth_part, discounts), key=_SmoothPart.leave_one_out)
    smooth = max((attrs.evolve(smooth, spacing=spacing) for spacing in _SPACINGS), key=_SmoothPart.leave_one_out)
    knots = smooth.knots()
    smooth_masses = masses * (smooth.smooth_counts / counts)[level_of_row]
    point_masses = net_masses(level_of_row, masses - smooth_masses, len(levels))
    is_point = smooth.smooth_counts < counts
    segment_masses = net_masses(_segments(knots, values), smooth_masses, len(knots) - 1)
    return _merge(levels[is_point], point_masses[is_point], *_subdivide(knots, segment_masses))


def net_masses(groups: Array, masses: Array, count: int) -> Array:
    """The total mass of each of `count` groups, which is above 0 wherever a row has any."""
    sizes = np.bincount(groups, np.abs(masses), count)
    return np.asarray(np.maximum(np.bincount(groups, masses, count), _MIN_NET_SHARE * sizes))


@attrs.frozen(eq=False)
class _SmoothPart:
    """A choice of the smooth part, which has `smooth_counts` of the `counts` rows at each of `levels`."""

    levels: Array
    counts: Array
    smooth_counts: Array
    spacing: int
    grid: DecimalGrid | None
    width: float

    def knots(self) -> Array:
        """Evenly spaced quantiles. Towards each end, the rows between them halve."""
        ordered = np.repeat(self.levels, self.smooth_counts)
        rows = len(ordered)
        between = max(self.spacing * np.sqrt(rows), _MIN_ROWS_BETWEEN_KNOTS)
        halvings = np.ceil(np.log2(min(between, rows / 2) / _MIN_ROWS_BETWEEN_KNOTS))
        tail = _MIN_ROWS_BETWEEN_KNOTS * 2 ** np.arange(halvings)
        middle = np.linspace(0, rows, int(rows / between) + 1)[1:-1]
        inner = smooth_quantiles(ordered, np.r_[tail, middle, rows - tail] / rows)
        low, high = sorted(private_limits(self.levels, self.smooth_counts, whole=False))
        knots = np.unique(np.r_[low, np.clip(inner, low, high), high])
        if self.grid:
            # Knots lie between cells, so that each value's mass is spread over its own segment.
            points = np.unique(self.grid.round(knots))
            return np.asarray(np.r_[points[0] - self.width / 2, points + self.width / 2])
        return knots if len(knots) > 1 else knots + self.width * np.array([-0.5, 0.5])

    def leave_one_out(self) -> float:
        """The log-likelihood of each row under the others, but for a constant."""
        knots = self.knots()
        segments = _segments(knots, self.levels)
        segment_rows = np.bincount(segments, self.smooth_counts, len(knots) - 1)
        rows_in_segment = segment_rows[segments]
        places, piece_rows = _subdivide(knots, segment_rows)
        centres = np.clip(self.levels, knots[0] + self.width / 2, knots[-1] - self.width / 2)
        cell_ends = [centres - self.width / 2, centres + self.width / 2]
        below, above = np.interp(cell_ends, places, np.r_[0, np.cumsum(piece_rows)])
        share_of_segment = (above - below) / np.maximum(rows_in_segment, 1)
        is_point = self.smooth_counts < self.counts
        at_point = np.where(is_point, self.counts - self.smooth_counts - 1, 0)
        in_segment = np.where(is_point, rows_in_segment, rows_in_segment - 1)
        in_cell = at_point + in_segment * share_of_segment
        return float(self.counts @ np.log(np.maximum(in_cell, _MIN_ROWS_IN_CELL)))


def _segments(knots: Array, values: Array) -> Array:
    """Which pair of knots each value lies between. One beyond the ends counts to the nearest pair."""
    return np.searchsorted(knots[1:-1], values)


def _subdivide(knots: Array, masses: Array) -> tuple[Array, Array]:
    """Finer knots, and the masses between them, which follow the slope from one segment to the next."""
    places = np.unique(np.interp(np.arange(len(masses) * _PIECES + 1) / _PIECES, np.arange(len(knots)), knots))
    # A cubic in the column's own unit could overflow.
    span = knots[-1] - knots[0]
    cubic = PchipInterpolator((knots - knots[0]) / span, np.r_[0, np.cumsum(masses)])
    return places, np.maximum(np.diff(cubic((places - knots[0]) / span)), 0)


def _merge(points: Array, point_masses: Array, knots: Array, segment_masses: Array) -> tuple[Array, Array]:
    """The distribution function of the sum of point masses and a piecewise-uniform density."""
    places = np.union1d(points, knots)
    smooth = np.interp(places, knots, np.r_[0, np.cumsum(segment_masses)]) if len(knots) else np.zeros(len(places))
    is_point = np.isin(places, points)
    jumps = np.zeros(len(places))
    jumps[is_point] = point_masses
    above = smooth + np.cumsum(jumps)
    is_kept = np.column_stack([is_point, np.ones_like(is_point)]).ravel()
    ranks = np.column_stack([above - jumps, above]).ravel()[is_kept]
    return np.repeat(places, 2)[is_kept], np.maximum.accumulate(ranks / ranks[-1])
