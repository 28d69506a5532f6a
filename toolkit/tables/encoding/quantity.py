"""A column of numbers or dates: its scale, its quantile bins, and how it becomes a model's inputs.

- `features`, for networks: (value - mean) / scale with a gap filled by the median, a flag for the gap, the value's
  quantile bin, and a date's month, weekday and hour.
- `ordinal`, for trees: the value with NaN for a gap, and the same parts of a date.
- `encode`, for flows: the value in its own unit, and a flag for the gap.

No statistic here is one row's value. The median and the bin edges are means of neighbouring rows. A row's mass is its
weight times its count.
"""

import math
from collections.abc import Iterator
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import MAX_EXACT_INTEGER, Array
from karush.toolkit.data.copies import MIN_COMMON_ROWS
from karush.toolkit.tables import coded
from karush.toolkit.tables.encoding.survey import Survey
from karush.toolkit.tables.parsing.dates import SECONDS_PER_DAY, DateFormat
from karush.toolkit.tables.parsing.numbers import NumberFormat
from karush.toolkit.tables.table import Table

CALENDAR_PERIODS = {"month": 12, "weekday": 7, "hour": 24}

_MIN_ROWS_PER_BIN = 30
"""Narrower bins would only memorise a small table."""
_EDGE_POSITION = math.sqrt(2) - 1
"""Where an edge lies between its neighbours. Half way is often a value that later rows hold, up to rounding."""
_MAX_OFFSET_IN_FLOAT32 = 1e4
"""Up to a mean of this many standard deviations, float32 resolves a thousandth of one."""
_FLOAT32_SCALES = (1e-25, 1e25)
"""The standard deviations for which float32 neither underflows nor overflows."""
_KEPT_DIGITS = 6
"""The last digits of a sum depend on the size of the parts, and the model must not, so moments keep only these."""
_SHARE_SLACK = 1e-12
"""A quantile that ends exactly at a value must take that value, however the sum is rounded."""
_ROUNDING_ERROR = 16 * np.finfo(float).eps
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@attrs.frozen(eq=False)
class Quantity:
    """What the encoder keeps of a column of numbers, or of dates as days since 1970.

    Example:
        >>> table = Table.of({"age": np.array([20.0, 40.0, np.nan])})
        >>> age = Quantity.fit("age", "number", table["age"], Survey.of(table.parts), bins=0)
        >>> age.mean, age.scale, age.has_missing
        (30.0, 10.0, True)
    """

    name: str
    kind: str
    """One of "date", "number" and a flow's kinds of numeric column."""
    median: float
    """What a gap is filled with."""
    mean: float
    scale: float
    edges: Array
    has_missing: bool
    has_zero: bool
    format: NumberFormat | DateFormat = attrs.Factory(NumberFormat)
    single_precision: bool = False
    """Whether values are rounded to float32, so that a frame in either precision gives the very same features."""

    @classmethod
    def fit(cls, name: str, kind: str, values: Array, survey: Survey, bins: int) -> Self:
        """From the `values` of the rows of the survey's sample, of which some must be known."""
        is_known = ~np.isnan(values)
        histogram = _Histogram.of(values, is_known, survey)
        mean, scale = histogram.mean_and_scale()
        is_near_zero = abs(mean) < _MAX_OFFSET_IN_FLOAT32 * scale
        single_precision = kind != "date" and is_near_zero and _FLOAT32_SCALES[0] < scale < _FLOAT32_SCALES[1]
        if single_precision:
            histogram = histogram.in_float32()
            mean, scale = histogram.mean_and_scale()
        return cls(
            name,
            kind,
            median=histogram.median(survey.min_rows),
            mean=mean,
            scale=scale,
            edges=histogram.bin_edges(bins, survey.min_rows),
            has_missing=not is_known.all(),
            has_zero=0 in histogram.values,
            single_precision=single_precision,
        )

    def read(self, table: Table) -> Array:
        """The column's values, with NaN for a gap."""
        if self.name in table.parsed:
            return table.parsed[self.name]
        return self.format.read(table, self.name)

    def unseen(self, values: Array) -> Array:
        """Which rows have a gap, if the fit saw none."""
        return np.zeros(len(values), bool) if self.has_missing else np.isnan(values)

    def to_precision(self, values: Array) -> Array:
        return _round_to_float32(values) if self.single_precision else values

    @property
    def widths(self) -> list[int]:
        """For each of `features`, the number of one-hot columns that it is a position in, or 0 if it is a number."""
        widths = [0]
        if self.has_missing:
            widths.append(0)
        if len(self.edges):
            widths.append(len(self.edges) + 1)
        if self.kind == "date":
            widths.extend(CALENDAR_PERIODS.values())
        return widths

    def features(self, values: Array) -> Iterator[Array]:
        is_missing = np.isnan(values)
        values = np.where(is_missing, self.median, self.to_precision(values))
        yield (values - self.mean) / self.scale
        if self.has_missing:
            yield is_missing
        if len(self.edges):
            yield self.edges.searchsorted(values)
        if self.kind == "date":
            for position, period in zip(_calendar(values), CALENDAR_PERIODS.values(), strict=True):
                yield np.where(is_missing, period, position)

    @property
    def ordinal_names(self) -> list[str]:
        if self.kind == "date":
            return [self.name, *(f"{self.name} {period}" for period in CALENDAR_PERIODS)]
        return [self.name]

    def ordinal(self, values: Array) -> Iterator[Array]:
        yield self.to_precision(values)
        if self.kind == "date":
            is_missing = np.isnan(values)
            for position in _calendar(np.nan_to_num(values)):
                yield np.where(is_missing, np.nan, position)

    def layout(self) -> dict[str, str | None]:
        """A flow's columns, with any declared kind. Gaps are zeros there, so that they make no spike in a density."""
        if self.has_missing:
            return {self.name: "zero_inflated", f"{self.name} is missing": "binary"}
        return {self.name: None if self.kind in ("number", "date") else self.kind}

    def encode(self, values: Array) -> list[Array]:
        is_missing = np.isnan(values)
        if self.has_missing:
            return [np.where(is_missing, 0, values), is_missing]
        return [np.where(is_missing, self.median, values)]

    def decode(self, values: Array, missing_flags: Array | None = None) -> Array:
        """The inverse of `encode`."""
        if missing_flags is None:
            return values
        is_missing = missing_flags > 0
        if not self.has_zero:
            is_missing |= values == 0
        return np.where(is_missing, np.nan, values)

    def to_cells(self, values: Array) -> Array:
        """Values in the type that a frame would have for them."""
        is_missing = np.isnan(values)
        known = np.nan_to_num(values)
        is_whole = bool((known == known.round()).all())
        if self.kind == "date":
            ticks = known if is_whole else known * SECONDS_PER_DAY
            moments = ticks.round().astype(np.int64).astype("datetime64[D]" if is_whole else "datetime64[s]")
            return np.where(is_missing, np.datetime64("NaT", "D"), moments)
        if is_whole and not is_missing.any() and (np.abs(values) < MAX_EXACT_INTEGER).all():
            return values.astype(np.int64)
        return values

    def with_coarse_median(self) -> Self:
        """With the median rounded to about a hundredth of the scale, for one that may be a row's own value."""
        decimals = 2 - math.floor(math.log10(self.scale))
        return attrs.evolve(self, median=round(self.median, decimals))

    def to_record(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False) | {"format": attrs.asdict(self.format)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        format_type = DateFormat if record["kind"] == "date" else NumberFormat
        fields: dict[str, Any] = record | {"format": format_type(**record["format"])}
        return cls(**fields)


@attrs.define
class MomentTally:
    """Corrects the mean, the scale and the gaps of a `Quantity` from a sample, by going through all rows."""

    quantity: Quantity
    mass: float = 0.0
    first_moment: float = 0.0
    second_moment: float = 0.0
    has_missing: bool = False

    def add(self, values: Array, masses: Array) -> None:
        is_known = ~np.isnan(values)
        standardised = (self.quantity.to_precision(values[is_known]) - self.quantity.mean) / self.quantity.scale
        masses = masses[is_known]
        self.mass += masses.sum()
        self.first_moment += float(masses @ standardised)
        self.second_moment += float(masses @ standardised**2)
        self.has_missing |= not is_known.all()

    def result(self) -> Quantity:
        shift = self.first_moment / self.mass
        variance = max(self.second_moment / self.mass - shift**2, 0.0)
        shift = round(shift, _KEPT_DIGITS)
        stretch = float(f"{math.sqrt(variance):.{_KEPT_DIGITS}g}") if variance > np.finfo(float).eps else 1.0
        mean = float(self.quantity.mean + shift * self.quantity.scale)
        return attrs.evolve(self.quantity, mean=mean, scale=stretch * self.quantity.scale, has_missing=self.has_missing)


@attrs.frozen(eq=False)
class _Histogram:
    """The distinct values in order, with the number of rows and the weight of each."""

    values: Array
    rows: Array
    """In a panel, the individuals."""
    masses: Array
    independent_rows: Array
    """`rows`, where a row and its copies count once."""

    @classmethod
    def of(cls, values: Array, is_known: Array, survey: Survey) -> Self:
        sample = survey.sample
        if sample.weights is None and sample.counts is None and survey.evidence.total() == sample.rows:
            distinct, rows = np.unique(values[is_known], return_counts=True)
            rows = rows.astype(float)
            return cls(distinct, rows, masses=rows, independent_rows=rows)
        distinct, positions = coded.distinct(values[is_known])
        masses = np.bincount(positions, sample.row_masses()[is_known])
        if survey.panel:
            individuals = np.bincount(positions, survey.evidence.counts_for(values)[is_known])
            return cls(distinct, individuals, masses, independent_rows=individuals)
        rows = np.bincount(positions, sample.row_counts()[is_known])
        # A small count is taken as the copies that it could be written out as, so that both give one median.
        counts = sample.row_counts()
        evidence = survey.evidence.counts / np.where(counts <= MIN_COMMON_ROWS, counts, 1)
        independent_rows = np.bincount(positions, evidence[is_known]).round()
        return cls(distinct, rows, masses, independent_rows)

    def in_float32(self) -> "_Histogram":
        rounded = _round_to_float32(self.values)
        starts = np.flatnonzero(np.diff(rounded, prepend=-np.inf))
        totals = (np.add.reduceat(each, starts) for each in (self.rows, self.masses, self.independent_rows))
        return _Histogram(rounded[starts], *totals)

    def mean_and_scale(self) -> tuple[float, float]:
        """A column that is constant up to rounding gets the scale 1."""
        # Squares of the values themselves could overflow.
        size = max(abs(self.values[0]), abs(self.values[-1])) or 1.0
        relative = self.values / size
        mean = np.average(relative, weights=self.masses)
        scale = np.sqrt(np.average((relative - mean) ** 2, weights=self.masses))
        is_constant = scale <= _ROUNDING_ERROR * abs(mean) or scale * size == 0
        return float(mean * size), 1.0 if is_constant else float(scale * size)

    def median(self, min_rows: int) -> float:
        """The weighted median if `min_rows` rows hold it, and else the mean of a window of rows around it."""
        mass_up_to = np.cumsum(self.masses)
        middle = int(np.searchsorted(mass_up_to, mass_up_to[-1] / 2))
        if self.independent_rows[middle] >= min_rows:
            return float(self.values[middle])
        if self.rows[middle] >= min_rows:
            # Copies of the middle row would fill the window below, whose mean would then be that row's value.
            return attrs.evolve(self, rows=self.independent_rows).median(min_rows)
        # The mean of an odd number of evenly spaced values would be the middle one again.
        count = min(2 * math.ceil(min_rows / 2), self.rows.sum())
        first_rank = np.clip(self.rows[:middle].sum() - count // 2, 0, self.rows.sum() - count)
        return float(self._mean_from(np.array([first_rank]), int(count))[0])

    def bin_edges(self, bins: int, min_rows: int) -> Array:
        """Quantiles in which a tied value fills at most one bin, so that a column of mostly zeros keeps its detail."""
        total_rows = self.rows.sum()
        bins = min(bins, int(total_rows // _MIN_ROWS_PER_BIN))
        if bins < 2 or len(self.values) < 3:
            return np.zeros(0)
        masses = self.masses
        for _ in range(bins):
            masses = np.minimum(masses, masses.sum() / bins)
        shares = np.arange(1, bins) / bins - _SHARE_SLACK
        last_in_bin = np.unique(np.searchsorted(np.cumsum(masses), masses.sum() * shares))
        ranks = np.cumsum(self.rows)[last_in_bin]
        ranks = ranks[(ranks >= min_rows) & (ranks <= total_rows - min_rows)]
        below = self._mean_from(ranks - min_rows, min_rows)
        above = self._mean_from(ranks, min_rows)
        return np.asarray((1 - _EDGE_POSITION) * below + _EDGE_POSITION * above)

    def _mean_from(self, first_ranks: Array, count: int) -> Array:
        """The mean of the `count` rows from each of `first_ranks` on, in order of value."""
        ranks = first_ranks[:, None] + np.arange(count)
        values = self.values[np.searchsorted(np.cumsum(self.rows), ranks, side="right")]
        return np.asarray((values / count).sum(axis=1))


def _round_to_float32(values: Array) -> Array:
    return np.minimum(np.maximum(values, -_LARGEST_FLOAT32), _LARGEST_FLOAT32).astype(np.float32).astype(float)


def _calendar(days: Array) -> tuple[Array, Array, Array]:
    """Each moment's position in each of `CALENDAR_PERIODS`."""
    day = np.floor(days).astype(np.int64)
    month = day.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    hour = np.round((days - day) * SECONDS_PER_DAY).astype(np.int64) // 3600
    return month % 12, day % 7, hour % 24
