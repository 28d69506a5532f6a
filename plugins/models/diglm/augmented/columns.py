"""Turns a table's rows into what the linear start and the networks read.

Each numeric column has knots at its quantiles, and each category has its levels. All of them, one column after
another, are the entries of one lookup table. A value's place is its position in that table, and lies between two
entries for a number between two knots. So a table of learnt values gives a piecewise-linear function of each column.

No knot is a single row's value: it is the mean of several neighbours, or a value that several rows hold.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
import scipy

from karush.core.arrays import Array
from karush.plugins.flows.bijectors.standardise import smooth_quantile
from karush.plugins.flows.tabular.columns import INFLATED, declared_kinds
from karush.plugins.models.diglm.augmented.pooling import PooledFlow
from karush.toolkit.data import MIN_ROWS_TO_STORE, Dataset

_ROWS_PER_BIN = 30
_MIN_BINS = 4
_MAX_BINS = 256
_MAX_BINS_IN_ALL = 8192
"""Every step of a fit updates every entry, so a wide table gets fewer for each column."""
_MAX_VALUES_AS_KNOTS = 32
"""A column with so few values, such as the hour of the day, gets a knot at each."""
_OUTER_SHARE = 0.002
"""The share of the rows beyond each outer knot, so that a few wild values do not set the range."""
_KNOT_TOLERANCE = 1e-7
"""Knots closer than this share of the column's range differ by rounding alone."""
_WHITENING_RIDGE = 0.03
"""Added to each eigenvalue of the correlations, so that noise in a nearly constant direction is not blown up."""


class EncodedRows(NamedTuple):
    numbers: Array
    """The standardised numeric columns, (n, numeric)."""
    flags: Array
    """For each numeric column with a point mass, whether the row is at it: (n, inflated)."""
    places: Array
    """Each column's place in the lookup table, the numeric ones first: (n, columns)."""


@attrs.frozen(eq=False)
class NumericColumn:
    position: int
    knots: Array
    centre: float
    scale: float
    spike: float | None
    """A point mass, such as a code for a missing value. It sets a flag, and counts as the centre."""

    @classmethod
    def fit(cls, position: int, values: Array, spike: float | None, max_bins: int) -> Self:
        if spike is not None and (values != spike).any():
            values = values[values != spike]
        values = _with_coarse_tails(np.sort(values))
        knots = _knots(values, int(np.clip(len(values) // _ROWS_PER_BIN, _MIN_BINS, max_bins)))
        # Measured from the first knot and in units of the range, so that neither a sum nor a square can overflow.
        span = float(np.ptp(knots)) or 1.0
        relative = (np.clip(values, knots[0], knots[-1]) - knots[0]) / span
        return cls(position, knots, float(knots[0] + span * relative.mean()), span * float(relative.std() or 1), spike)

    def is_at_spike(self, values: Array) -> Array:
        """A point mass is still itself after a trip through float32."""
        with np.errstate(over="ignore"):
            return np.asarray((values == self.spike) | (values == float(np.float32(self.spike))))


@attrs.frozen(eq=False)
class CategoryColumn:
    position: int
    levels: Array

    def codes(self, values: Array) -> Array:
        """Each value's position among the levels. Any other value has the one after the last."""
        nearest = np.minimum(np.searchsorted(self.levels, values), len(self.levels) - 1)
        return np.where(self.levels[nearest] == values, nearest, len(self.levels))


@attrs.frozen(eq=False, slots=False)
class ColumnEncoding:
    """What a fit has learnt of the columns."""

    numeric: Sequence[NumericColumn]
    categories: Sequence[CategoryColumn]
    whitening: Array
    """Decorrelates the standardised numbers, so that a network sees the difference of two similar columns."""

    @classmethod
    def fit(cls, rows: Dataset, flow: PooledFlow) -> Self:
        """From distinct rows. Only what the fitted `flow` was told is categorical loses its order."""
        x = rows.x
        declared = declared_kinds(flow.columns, flow.features, flow.names)
        max_bins = int(np.clip(_MAX_BINS_IN_ALL // flow.features, _MIN_BINS, _MAX_BINS))
        numeric = []
        categories = []
        for position, column in enumerate(flow.ready().layout.columns):
            if declared.get(position) in ("categorical", "binary"):
                categories.append(CategoryColumn(position, flow.levels(position)))
            else:
                spike = column.spike if column.kind in INFLATED else None
                values = rows.without_repeats(x[:, position])
                numeric.append(NumericColumn.fit(position, values[~np.isnan(values)], spike, max_bins))
        unwhitened = cls(numeric, categories, np.eye(len(numeric)))
        numbers = unwhitened.clip(unwhitened.encode(x).numbers, reach=0)
        variances, directions = np.linalg.eigh(numbers.T @ numbers / len(x))
        return cls(numeric, categories, directions / np.sqrt(variances + _WHITENING_RIDGE) @ directions.T)

    @cached_property
    def sizes(self) -> Array:
        """Each column's entries in the lookup table. Its last is a spare, so that every place has a next entry."""
        knots = [len(column.knots) for column in self.numeric]
        levels_and_other = [len(column.levels) + 1 for column in self.categories]
        return np.asarray(np.array(knots + levels_and_other, int) + 1)

    @cached_property
    def starts(self) -> Array:
        """Each column's first entry."""
        return np.asarray(np.cumsum(self.sizes) - self.sizes)

    def encode(self, x: Array) -> EncodedRows:
        numbers = np.empty((len(self.numeric), len(x)))
        places = np.empty((len(self.sizes), len(x)))
        flags = []
        for index, column in enumerate(self.numeric):
            values = x[:, column.position]
            if column.spike is not None:
                flags.append(column.is_at_spike(values))
                values = np.where(flags[-1], column.centre, values)
            with np.errstate(over="ignore"):
                numbers[index] = (values - column.centre) / column.scale
            places[index] = np.interp(values, column.knots, np.arange(len(column.knots)))
        for index, category in enumerate(self.categories, len(self.numeric)):
            places[index] = category.codes(x[:, category.position])
        return EncodedRows(numbers.T, np.array(flags, float).reshape(len(flags), len(x)).T, places.T + self.starts)

    def clip(self, numbers: Array, reach: float) -> Array:
        """Standardised numbers, each brought to within `reach` times its column's range of the outer knots."""
        low, high = self._ranges
        return np.asarray(np.clip(numbers, low - reach * (high - low), high + reach * (high - low)))

    def ranks(self, places: Array) -> Array:
        """How far each number is along its column's knots, from -1 to 1: (n, numeric)."""
        count = len(self.numeric)
        bins = self.sizes[:count] - 2
        return np.asarray((2 * (places[:, :count] - self.starts[:count]) - bins) / np.maximum(bins, 1))

    def interpolation(self, places: Array) -> Any:
        """The sparse matrix, (n, entries), that sums a lookup table's values at each row's places."""
        lower = places.astype(np.int64)
        fractions = places - lower
        entries = np.stack([lower, lower + 1], 2).ravel()
        shares = np.stack([1 - fractions, fractions], 2).ravel()
        row_starts = np.arange(len(places) + 1) * 2 * len(self.sizes)
        return scipy.sparse.csr_array((shares, entries, row_starts), (len(places), int(self.sizes.sum())))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """The inverse of `attrs.asdict`."""
        numeric = [NumericColumn(**fields) for fields in record["numeric"]]
        return cls(numeric, [CategoryColumn(**fields) for fields in record["categories"]], record["whitening"])

    @cached_property
    def _ranges(self) -> Array:
        """The standardised outer knots, (2, numeric)."""
        ends = [(column.knots[[0, -1]] - column.centre) / column.scale for column in self.numeric]
        return np.reshape(ends, (-1, 2)).T


def _with_coarse_tails(ordered: Array) -> Array:
    """Round down each of the last few values' distance from the rest, to a power of two of their range.

    A mean of neighbours would otherwise give away one value that is far larger than the others.
    """
    few = MIN_ROWS_TO_STORE - 1
    inner = ordered[few:-few]
    if len(inner) < MIN_ROWS_TO_STORE:
        return ordered
    low = smooth_quantile(inner, 0)
    high = smooth_quantile(inner, 1)
    nearest = np.clip(ordered, low, high)
    if low == high:
        return np.asarray(nearest)
    with np.errstate(divide="ignore", over="ignore"):
        ranges_away = np.exp2(np.floor(np.log2(np.abs(ordered - nearest) / (high - low))))
    coarse = nearest + np.sign(ordered - nearest) * ranges_away * (high - low)
    is_in_tail = (ordered < inner[0]) | (ordered > inner[-1])
    return np.sort(np.where(is_in_tail, coarse, ordered))


def _knots(ordered: Array, bins: int) -> Array:
    values, counts = np.unique(ordered, return_counts=True)
    shares = np.linspace(_OUTER_SHARE, 1 - _OUTER_SHARE, bins + 1)
    common = values[counts >= MIN_ROWS_TO_STORE]
    if len(values) <= _MAX_VALUES_AS_KNOTS and len(common) > len(values) / 2:
        knots = np.r_[common, smooth_quantile(ordered, 0), smooth_quantile(ordered, 1)]
    else:
        knots = np.array([smooth_quantile(ordered, share) for share in shares])
    knots = np.unique(knots)
    return np.asarray(knots[np.diff(knots, prepend=-np.inf) > _KNOT_TOLERANCE * np.ptp(knots)])
