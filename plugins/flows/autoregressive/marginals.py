"""Each column's own distribution, which turns its values into the network's inputs, and the network's draws back.

A number is mapped by its distribution function F to an interval of ranks: from F just below its cell of the column's
grid to F just above. A point mass is a wide interval and a rare value a narrow one. So the network only learns how
ranks depend on one another, which is the copula, and whatever it draws has the column's support, decimals and point
masses. The ranks are also cut into bins. A category has only bins, one for each level.

A row's mass is its weight times its count, and may be negative.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple, Self

import attrs
import numpy as np
from scipy.special import ndtr, ndtri

from karush.core.arrays import Array
from karush.core.storage import Record
from karush.plugins.flows.autoregressive.quantiles import fit_distribution_function, net_masses
from karush.plugins.flows.bijectors.standardise import smooth_quantile
from karush.plugins.flows.tabular.discrete import UNSEEN_LOG_PROB
from karush.plugins.flows.tabular.grid import DecimalGrid

UNKNOWN_BIN = -1
"""The bin of a cell that the network is neither shown nor asked for."""

_ROWS_PER_BIN = 200
_MAX_BINS = 48
_MIN_MASS = 1e-10
"""The mass that the network sees for a cell outside the support."""
_END_SCORE = 40.0
"""Stands for the infinite normal scores of the ranks 0 and 1."""
_RELATIVE_WIDTH = 1e-6
"""The cell of a number that lies on no grid, as a share of the column's spread."""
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
        totals = net_masses(codes[is_known].astype(int), masses[is_known], levels + 1)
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
        known_mass, missing_mass = net_masses(is_missing.astype(int), masses, 2)
        distinct = distinct[~np.isnan(distinct)]
        if not len(distinct):
            return cls(np.zeros(2), np.arange(2.0), None, 1.0, 1.0, 0.5, np.arange(2.0))
        missing_share = float(missing_mass / (known_mass + missing_mass))
        grid = grid or DecimalGrid.find(distinct)
        values = values[~is_missing]
        if grid:
            values = grid.round(values)
            distinct = grid.round(distinct)
        ordered = np.sort(distinct)
        spread = _spread(ordered)
        width = _cell_width(grid, spread, smooth_quantile(ordered, 0.5))
        knots, ranks = fit_distribution_function(values, masses[~is_missing], ordered, grid, width)
        marginal = cls(knots, ranks, grid, spread, missing_share, 1 / (len(distinct) + 1), np.arange(2.0))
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
