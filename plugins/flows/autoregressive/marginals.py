"""Each column's own distribution, which turns its values into the network's inputs, and the network's draws back.

A number is mapped by its distribution function F to an interval of ranks: from F just below its cell of the column's
grid to F just above. A point mass is a wide interval and a rare value a narrow one. So the network only learns how
ranks depend on one another, which is the copula, and whatever it draws has the column's support, decimals and point
masses. The ranks are also cut into bins. A category has only bins, one for each level.

F is a sum of steps, at values that several rows hold, and a piecewise-linear part whose knots are means of several
rows. A row's mass is its weight times its count, and may be negative.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple, Self

import attrs
import numpy as np
from scipy.special import ndtr, ndtri

from karush.core.arrays import Array
from karush.core.storage import Record
from karush.plugins.flows.bijectors.standardise import MIN_ROWS_PER_VALUE, smooth_quantile
from karush.plugins.flows.tabular.columns import private_limits
from karush.plugins.flows.tabular.discrete import UNSEEN_LOG_PROB
from karush.plugins.flows.tabular.grid import DecimalGrid

UNKNOWN_BIN = -1
"""The bin of a cell that the network is neither shown nor asked for."""

_DISCOUNTS = (0, 1, 4, 16, 64)
"""How many rows of each repeated value may be counted to the smooth part of F."""
_ROWS_PER_BIN = 200
_MAX_BINS = 48
_MIN_MASS = 1e-10
"""The mass that the network sees for a cell outside the support."""
_END_SCORE = 40.0
"""Stands for the infinite normal scores of the ranks 0 and 1."""
_RELATIVE_WIDTH = 1e-6
"""The cell of a number that lies on no grid, as a share of the column's spread."""
_MIN_NET_SHARE = 0.01
"""Negative weights may cancel the mass of a value, down to this share of the weights' sizes."""
_PSEUDO_COUNT = 0.5


class EncodedCells(NamedTuple):
    """Values as the network takes them. All fields have one shape."""

    bin: Array
    score: Array
    """The normal score of the middle of the value's interval of ranks."""
    low: Array
    width: Array
    """That interval in normal scores. Only a number has a width above 0."""
    log_share: Array
    """The log of the share of its bin's mass that the value has."""


@attrs.frozen(eq=False)
class MarginalModel(ABC):
    """The fields of a subclass are the keys of its saved record."""

    @property
    @abstractmethod
    def bin_masses(self) -> Array:
        """The probability of each bin. The last is for a missing number, or for any category that is no level."""

    @abstractmethod
    def encode(self, values: Array) -> EncodedCells:
        """For values of the shape (n,), with NaN for a missing one."""

    @abstractmethod
    def from_bins(self, bins: Array, positions: Array) -> Array:
        """The values at these `positions`, from 0 to 1, of these bins."""

    @abstractmethod
    def log_prob(self, values: Array, network_log_probs: Array) -> tuple[Array, Array]:
        """From the log-probabilities of the values' cells: their log-densities, and those without the unit."""

    @property
    @abstractmethod
    def placeholder_bins(self) -> list[int]:
        """The bins that stand for no value, which an imputation never draws."""

    def has_value(self, values: Array) -> Array:
        """Which of these are neither unknown nor in a placeholder bin."""
        return ~np.isnan(values)

    def round(self, values: Array) -> Array:
        """To the column's decimals."""
        return values


@attrs.frozen(eq=False)
class CategoryMarginal(MarginalModel):
    """A column of the codes 0, 1, ... The last code stands for all rare and new values."""

    masses: Array
    missing_code: int | None
    """The code of the empty cell, if that is a level."""

    @classmethod
    def fit(cls, codes: Array, masses: Array, levels: int, missing_code: int | None) -> Self:
        is_known = ~np.isnan(codes)
        totals = _net_masses(codes[is_known].astype(int), masses[is_known], levels + 1)
        # A level may be in the held-out rows alone. The last code is drawn only if some row has it.
        totals[:-1] += _PSEUDO_COUNT * np.abs(masses).mean()
        return cls(totals / totals.sum(), missing_code)

    @property
    def bin_masses(self) -> Array:
        return self.masses

    @property
    def placeholder_bins(self) -> list[int]:
        other = len(self.masses) - 1
        return [other] if self.missing_code is None or other == 1 else [self.missing_code, other]

    def has_value(self, values: Array) -> Array:
        return ~np.isnan(values) & ~np.isin(values, self.placeholder_bins)

    def encode(self, values: Array) -> EncodedCells:
        zeros = np.zeros(len(values))
        return EncodedCells(np.where(np.isnan(values), UNKNOWN_BIN, values), zeros, zeros, zeros, zeros)

    def from_bins(self, bins: Array, positions: Array) -> Array:
        return bins.astype(float)

    def log_prob(self, values: Array, network_log_probs: Array) -> tuple[Array, Array]:
        log_probs = np.maximum(network_log_probs, UNSEEN_LOG_PROB)
        return log_probs, log_probs


def _as_grid(value: DecimalGrid | Record | None) -> DecimalGrid | None:
    return value if value is None or isinstance(value, DecimalGrid) else DecimalGrid(**value)


@attrs.frozen(eq=False)
class NumberMarginal(MarginalModel):
    """F rises linearly through the points (`knots`, `ranks`), where a knot that is given twice is a point mass."""

    knots: Array
    ranks: Array
    grid: DecimalGrid | None = attrs.field(converter=_as_grid)
    spread: float
    missing_share: float
    stray_share: float
    """The probability of a value from outside the support, which `log_prob` gives a Cauchy density. None is drawn."""
    bin_edges: Array
    """Ranks from 0 to 1."""

    @classmethod
    def fit(cls, values: Array, masses: Array, distinct: Array, grid: DecimalGrid | None = None) -> Self:
        """From the training `values` with their `masses`, and the values of the independent rows among them."""
        is_missing = np.isnan(values)
        _, missing_share = _shares(_net_masses(is_missing.astype(int), masses, 2))
        distinct = distinct[~np.isnan(distinct)]
        if not len(distinct):
            return cls(np.zeros(2), np.arange(2.0), None, 1.0, 1.0, 0.5, np.arange(2.0))
        grid = grid or DecimalGrid.find(distinct)
        values = values[~is_missing]
        if grid:
            values = grid.round(values)
            distinct = grid.round(distinct)
        ordered = np.sort(distinct)
        spread = _spread(ordered)
        width = _cell_width(grid, spread, smooth_quantile(ordered, 0.5))
        knots, ranks = _distribution_function(values, masses[~is_missing], ordered, grid, width)
        marginal = cls(knots, ranks, grid, spread, float(missing_share), 1 / (len(distinct) + 1), np.arange(2.0))
        bins = int(np.clip(len(distinct) // _ROWS_PER_BIN, 2, _MAX_BINS))
        return attrs.evolve(marginal, bin_edges=marginal.quantile_edges(bins))

    @cached_property
    def width(self) -> float:
        """Of the cell that a value stands for."""
        return _cell_width(self.grid, self.spread, self._median)

    @property
    def bin_masses(self) -> Array:
        return np.append((1 - self.missing_share) * np.diff(self.bin_edges), self.missing_share)

    @property
    def placeholder_bins(self) -> list[int]:
        return [len(self.bin_edges) - 1]

    def round(self, values: Array) -> Array:
        return self.grid.round(values) if self.grid else values

    def encode(self, values: Array) -> EncodedCells:
        is_missing = np.isnan(values)
        below, above = self._rank_interval(values)
        below = np.minimum(below, 1 - _MIN_MASS)
        above = np.maximum(above, below + _MIN_MASS)
        middle = (below + above) / 2
        bins = np.searchsorted(self.bin_edges[1:-1], middle)
        low = np.maximum(ndtri(below), -_END_SCORE)
        high = np.minimum(ndtri(np.minimum(above, 1)), _END_SCORE)
        log_share = np.log((above - below) / np.diff(self.bin_edges)[bins])
        numbers = (np.where(is_missing, 0, field) for field in (ndtri(middle), low, high - low, log_share))
        return EncodedCells(np.where(is_missing, len(self.bin_edges) - 1, bins), *numbers)

    def from_bins(self, bins: Array, positions: Array) -> Array:
        is_missing = bins == len(self.bin_edges) - 1
        ranks = np.interp(bins + positions, np.arange(len(self.bin_edges)), self.bin_edges)
        return np.where(is_missing, np.nan, self._quantiles(ranks))

    def from_scores(self, scores: Array) -> Array:
        """The values that have these normal scores."""
        return self._quantiles(ndtr(scores))

    def log_prob(self, values: Array, network_log_probs: Array) -> tuple[Array, Array]:
        """A whole number and a point mass that lies on no grid have a probability, and the others a density."""
        is_missing = np.isnan(values)
        below, above = self._rank_interval(values)
        masses = above - below
        with np.errstate(divide="ignore"):
            log_masses = np.log(masses)
        # How much likelier the other cells of the row make this one.
        log_ratios = network_log_probs - np.log(np.maximum(masses, _MIN_MASS))
        distances = np.hypot(self.spread, np.nan_to_num(values) - self._median)
        log_stray = np.log(self.stray_share * self.width / np.pi) + np.log(self.spread) - 2 * np.log(distances)
        log_cells = np.logaddexp(np.log1p(-self.stray_share) + log_masses + log_ratios, log_stray)

        if self.grid:
            has_probability = np.full(len(values), self.grid.denominator == 1)
        else:
            has_probability = np.isin(values, self.knots[1:][np.diff(self.knots) == 0])
        log_densities = np.where(has_probability, log_cells, log_cells - np.log(self.width))
        # A point mass counts as no denser than the bulk of the column, or every row off it would be an outlier.
        log_scale = np.minimum(np.log(self.spread / self.width), -log_masses)
        missing = np.maximum(network_log_probs, UNSEEN_LOG_PROB)
        return np.where(is_missing, missing, log_densities), np.where(is_missing, missing, log_cells + log_scale)

    def quantile_edges(self, bins: int) -> Array:
        """The ranks between about `bins` bins of equal mass, of which a large point mass fills just one, alone."""
        is_point = np.diff(self.knots) == 0
        masses = np.diff(self.ranks)
        capped = masses
        for _ in range(bins):
            capped = np.where(is_point, np.minimum(masses, capped.sum() / bins), masses)
        cuts = np.interp(np.arange(1, bins) / bins * capped.sum(), np.r_[0, np.cumsum(capped)], self.knots)
        large_points = self.knots[1:][capped < masses]
        _, after_cuts = self._rank_interval(self.round(cuts))
        edges = np.unique(np.concatenate([after_cuts, *self._rank_interval(large_points)]))
        is_apart = (np.diff(edges, prepend=0) > _MIN_MASS) & (edges < 1 - _MIN_MASS)
        return np.asarray(np.r_[0, edges[is_apart], 1])

    @cached_property
    def _median(self) -> float:
        return float(np.interp(0.5, self.ranks, self.knots))

    def _rank_interval(self, values: Array) -> tuple[Array, Array]:
        centres = self.round(np.nan_to_num(values))
        below = np.interp(centres - self.width / 2, self.knots, self.ranks)
        return below, np.interp(centres + self.width / 2, self.knots, self.ranks)

    def _quantiles(self, ranks: Array) -> Array:
        return self.round(np.interp(ranks, self.ranks, self.knots))


def _distribution_function(
    values: Array, masses: Array, ordered: Array, grid: DecimalGrid | None, width: float
) -> tuple[Array, Array]:
    """The knots and ranks of F, by absolute discounting (Ney, Essen and Kneser, 1994).

    Each repeated value gives some of its rows to the smooth part, so that values which repeat by chance take little
    from their neighbours. How many is chosen by the leave-one-out likelihood of `ordered`, the independent rows.
    """
    levels, counts = np.unique(ordered, return_counts=True)
    level_of_row = np.searchsorted(levels, values).clip(max=len(levels) - 1)
    is_repeated = counts >= MIN_ROWS_PER_VALUE
    if is_repeated.any() and counts[~is_repeated].sum() < MIN_ROWS_PER_VALUE:
        level_masses = _net_masses(level_of_row, masses, len(levels))
        return _merge(levels[is_repeated], level_masses[is_repeated], np.zeros(0), np.zeros(0))

    discounts = _DISCOUNTS if is_repeated.any() else _DISCOUNTS[:1]
    candidates = [np.where(is_repeated, np.minimum(counts, discount), counts) for discount in discounts]
    smooth_counts = max(candidates, key=lambda each: _leave_one_out(levels, counts, each, grid, width))
    knots = _smooth_knots(levels, smooth_counts, grid, width)
    smooth_masses = masses * (smooth_counts / counts)[level_of_row]
    point_masses = _net_masses(level_of_row, masses - smooth_masses, len(levels))
    is_point = smooth_counts < counts
    segment_masses = _net_masses(_segments(knots, values), smooth_masses, len(knots) - 1)
    return _merge(levels[is_point], point_masses[is_point], knots, segment_masses)


def _leave_one_out(levels: Array, counts: Array, smooth_counts: Array, grid: DecimalGrid | None, width: float) -> float:
    """The log-likelihood of each row under the others, if the smooth part has `smooth_counts` of each level's rows."""
    knots = _smooth_knots(levels, smooth_counts, grid, width)
    segments = _segments(knots, levels)
    rows_in_segment = np.bincount(segments, smooth_counts, len(knots) - 1)[segments]
    is_point = smooth_counts < counts
    at_point = np.where(is_point, counts - smooth_counts - 1, 0)
    in_segment = np.where(is_point, rows_in_segment, rows_in_segment - 1)
    others = at_point + in_segment * np.minimum(width / np.diff(knots)[segments], 1)
    return float(counts @ np.log(np.maximum(others, _MIN_MASS)))


def _smooth_knots(levels: Array, counts: Array, grid: DecimalGrid | None, width: float) -> Array:
    """Quantiles that are about 2 sqrt(n) rows apart, and closer in the tails."""
    ordered = np.repeat(levels, counts)
    rows = len(ordered)
    spacing = max(2 * np.sqrt(rows), 2 * MIN_ROWS_PER_VALUE)
    tail = 2.0 * MIN_ROWS_PER_VALUE * 2 ** np.arange(np.ceil(np.log2(spacing / (2 * MIN_ROWS_PER_VALUE))))
    middle = np.linspace(0, rows, int(rows / spacing) + 1)[1:-1]
    shares = np.r_[tail, middle, rows - tail] / rows
    low, high = private_limits(levels[counts > 0], counts[counts > 0], whole=False)
    knots = np.clip([low, *(smooth_quantile(ordered, share) for share in shares), high], min(low, high), max(low, high))
    if grid:
        # Knots lie between cells, so that each value's mass is spread over its own segment.
        points = np.unique(grid.round(knots))
        return np.asarray(np.r_[points[0] - width / 2, points + width / 2])
    knots = np.unique(knots)
    return knots if len(knots) > 1 else knots + width * np.array([-0.5, 0.5])


def _segments(knots: Array, values: Array) -> Array:
    """Which pair of knots each value lies between. One beyond the ends counts to the nearest pair."""
    return np.searchsorted(knots[1:-1], values)


def _merge(points: Array, point_masses: Array, knots: Array, segment_masses: Array) -> tuple[Array, Array]:
    """The knots and ranks of the sum of point masses and a piecewise-uniform density."""
    places = np.union1d(points, knots)
    smooth = np.interp(places, knots, np.r_[0, np.cumsum(segment_masses)]) if len(knots) else np.zeros(len(places))
    is_point = np.isin(places, points)
    jumps = np.zeros(len(places))
    jumps[is_point] = point_masses
    above = smooth + np.cumsum(jumps)
    is_kept = np.column_stack([is_point, np.ones_like(is_point)]).ravel()
    ranks = np.column_stack([above - jumps, above]).ravel()[is_kept]
    return np.repeat(places, 2)[is_kept], np.maximum.accumulate(ranks / ranks[-1])


def _net_masses(groups: Array, masses: Array, count: int) -> Array:
    """The total mass of each of `count` groups, which is above 0 wherever a row has any."""
    sizes = np.bincount(groups, np.abs(masses), count)
    return np.asarray(np.maximum(np.bincount(groups, masses, count), _MIN_NET_SHARE * sizes))


def _shares(masses: Array) -> Array:
    return np.asarray(masses / masses.sum())


def _spread(ordered: Array) -> float:
    """The width of the middle two thirds of the distinct values, which a point mass does not shrink."""
    levels = np.unique(ordered)
    spread = smooth_quantile(levels, 5 / 6) - smooth_quantile(levels, 1 / 6) or np.ptp(levels)
    # A power of two tells nothing of the rows that it comes from.
    return float(np.exp2(np.round(np.log2(spread)))) if spread > 0 else 1.0


def _cell_width(grid: DecimalGrid | None, spread: float, centre: float) -> float:
    if grid:
        return grid.step
    return max(_RELATIVE_WIDTH * spread, 16 * float(np.spacing(abs(centre))))
