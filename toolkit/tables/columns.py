"""What the encoder learns of one column, and how that column becomes numbers and returns from them."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.toolkit.tables import cells, coded
from karush.toolkit.tables.table import Table

MAX_CATEGORIES = 100
OTHER = "(other)"
_PERIODS = 12, 7, 24
"""A date's month, weekday and hour."""


@attrs.frozen(eq=False)
class Quantity:
    """Numbers, or dates as days since 1970. A missing value counts as `median`."""

    name: str
    kind: str
    """One of "date", "number" and a flow's kinds of numeric column."""
    median: float
    mean: float
    scale: float
    edges: Array
    has_missing: bool
    has_zero: bool

    @classmethod
    def fit(cls, table: Table, name: str, kind: str, weights: Array, bins: int) -> "Quantity":
        values = table.days(name) if kind == "date" else table.numbers(name)
        known = ~np.isnan(values)
        values, weights = (values[known], weights[known]) if known.any() else (np.zeros(1), np.ones(1))
        distinct, mass = _masses(values, weights)
        below = np.cumsum(mass)
        median, edges = float(distinct[np.searchsorted(below, below[-1] / 2)]), _bin_edges(distinct, mass, bins)
        return cls(name, kind, median, *_mean_and_scale(distinct, mass), edges, not known.all(), 0 in distinct)

    def read(self, table: Table) -> tuple[Array, Array]:
        """The values with gaps filled, and where the gaps were."""
        values = table.days(self.name) if self.kind == "date" else table.numbers(self.name)
        missing = np.isnan(values)
        return np.where(missing, self.median, values), missing

    @property
    def widths(self) -> list[int]:
        """For each of `features`, the number of one-hot columns that it is a position in, or 0 if it is a number."""
        bins = [len(self.edges) + 1] if len(self.edges) else []
        return [0] * (1 + self.has_missing) + bins + [*_PERIODS] * (self.kind == "date")

    def features(self, table: Table) -> Iterator[Array]:
        values, missing = self.read(table)
        yield (values - self.mean) / self.scale
        if self.has_missing:
            yield missing
        if len(self.edges):
            yield self.edges.searchsorted(values)
        if self.kind == "date":
            day = np.floor(values).astype(np.int64)
            month = day.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
            hour = np.round((values - day) * 86400).astype(np.int64) // 3600
            for count, period in zip((month, day, hour), _PERIODS, strict=True):
                yield np.where(missing, period, count % period)

    def unseen(self, table: Table) -> Array:
        return np.zeros(table.rows, bool) if self.has_missing else self.read(table)[1]

    def layout(self) -> dict[str, str | None]:
        """A flow's columns, with any declared kind. Gaps are zeros there, so that they make no spike in a density."""
        if self.has_missing:
            return {self.name: "zero_inflated", f"{self.name} is missing": "binary"}
        return {self.name: None if self.kind in ("number", "date") else self.kind}

    def encode(self, table: Table) -> list[Array]:
        values, missing = self.read(table)
        return [np.where(missing, 0, values), missing] if self.has_missing else [values]

    def decode(self, values: Array, flags: Array | None = None) -> Array:
        missing = (
            np.zeros(len(values), bool) if flags is None else (flags > 0) | ((values == 0) & ~np.bool(self.has_zero))
        )
        if self.kind == "date":
            unit, per_day = ("D", 1) if (values == values.round()).all() else ("s", 86400)
            moments = (values * per_day).round().astype(np.int64).astype(f"datetime64[{unit}]")
            return np.where(missing, np.datetime64("NaT", "D"), moments)
        whole = not missing.any() and ((values == values.round()) & (abs(values) < 2**53)).all()
        return values.astype(np.int64) if whole else np.where(missing, np.nan, values)


def _masses(values: Array, weights: Array) -> tuple[Array, Array]:
    """The distinct values in order, and the weight of each."""
    if (weights == 1).all():
        return np.unique(values, return_counts=True)
    distinct, positions = coded.distinct(values)
    return distinct, np.bincount(positions, weights)


def _mean_and_scale(values: Array, mass: Array) -> tuple[float, float]:
    """A column that is constant up to rounding gets the scale 1."""
    mean = np.average(values, weights=mass)
    scale = np.sqrt(np.average((values - mean) ** 2, weights=mass))
    return float(mean), float(scale if scale > 16 * np.finfo(float).eps * abs(mean) else 1)


def _bin_edges(distinct: Array, mass: Array, bins: int) -> Array:
    """Quantiles in which a tied value fills at most one bin, so that a column of mostly zeros keeps its detail."""
    if bins < 2 or len(distinct) < 3:
        return np.zeros(0)
    # Narrow bins would only memorise a small table.
    bins = min(bins, int(mass.sum() // 30))
    for _ in range(bins):
        mass = np.minimum(mass, mass.sum() / bins)
    last = np.unique(np.searchsorted(np.cumsum(mass), mass.sum() * (np.arange(1, bins) / max(bins, 1) - 1e-12)))
    last = last[last < len(distinct) - 1]
    return np.asarray(distinct[last] / 2 + distinct[last + 1] / 2)


@attrs.frozen(eq=False)
class Category:
    """Text or codes, matched without regard to letter case or spacing. A missing value is the category ""."""

    name: str
    levels: list[str]
    has_other: bool = False
    """Whether some training values were too rare to be levels."""

    @classmethod
    def fit(cls, table: Table, name: str, weights: Array) -> "Category":
        spellings, positions = table.categories(name)
        usual: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for count, text in sorted(zip(-np.bincount(positions, weights), spellings, strict=True)):
            counts[usual.setdefault(cells.fold(text), text)] -= count
        _tell_merged(name, spellings)
        identifies_rows = len(counts) > max(table.rows / 2, 10)
        levels = [text for text, count in counts.most_common(MAX_CATEGORIES) if count > 1 or not identifies_rows]
        if identifies_rows and sum(counts[level] for level in levels) < counts.total() / 4:
            warnings.warn(f"The column {name!r} is left out, because its text differs in most rows.", stacklevel=2)
            levels = []
        return cls(name, sorted(levels, key=cells.fold), len(levels) < len(counts))

    @cached_property
    def _codes(self) -> dict[str, int]:
        codes = {cells.fold(level): code for code, level in enumerate(self.levels)}
        return {alias: code for key, code in codes.items() for alias in cells.aliases(key)} | codes

    def codes(self, table: Table) -> Array:
        """Each row's position among the levels. Any other value gets `len(levels)`."""
        spellings, positions = table.categories(self.name)
        return np.array([self._codes.get(cells.fold(text), len(self.levels)) for text in spellings], int)[positions]

    @property
    def widths(self) -> list[int]:
        return [len(self.levels)]

    def features(self, table: Table) -> Iterator[Array]:
        yield self.codes(table)

    def unseen(self, table: Table) -> Array:
        return np.zeros(table.rows, bool) if self.has_other else np.equal(self.codes(table), len(self.levels))

    def layout(self) -> dict[str, str | None]:
        return {self.name: "categorical"}

    def encode(self, table: Table) -> list[Array]:
        return [self.codes(table)]

    def decode(self, codes: Array) -> Array:
        return np.take(_alike([*self.levels, *[OTHER] * self.has_other]), codes.astype(int))


def plain_values(table: Table, name: str, known: Iterable[Any] = ()) -> Array:
    """Labels or groups as Python values. A cell that spells one of `known` becomes that value."""
    return np.take(*distinct_values(table, name, known))


def distinct_values(table: Table, name: str, known: Iterable[Any] = ()) -> tuple[Array, Array]:
    """`plain_values` for each spelling, and each row's position among them."""
    spellings, positions = table.categories(name)
    _tell_merged(name, spellings)
    usual = {cells.fold(cells.spelling(value)): value for value in reversed(list(known))}
    present = set(map(cells.fold, spellings))
    usual |= {
        alias: value
        for key, value in usual.items()
        if key not in present
        for alias in cells.aliases(key)
        if alias not in usual
    }
    is_text = any(isinstance(value, str) for value in usual.values())
    ordered = [spellings[position] for position in np.argsort(-np.bincount(positions), kind="stable")]
    for text, value in zip(ordered, _alike(ordered).tolist(), strict=True):
        usual.setdefault(cells.fold(text), text if is_text and text else value)
    return _array([usual[cells.fold(text)] for text in spellings]), positions


def _alike(texts: list[str]) -> Array:
    """Plain values of one type: labels such as 1, 2 and 3+ are all text, so that they can be sorted together."""
    values = list(map(cells.plain_value, texts))
    return _array([text or None for text in texts] if str in map(type, values) else values)


def _array(values: list[Any]) -> Array:
    return np.array(values, None if set(map(type, values)) in ({int}, {bool}, {float}) else object)


def _tell_merged(name: str, spellings: list[str]) -> None:
    first: dict[str, str] = {}
    for text in spellings:
        if (other := first.setdefault(cells.fold(text), text)) != text:
            warnings.warn(f"In the column {name!r}, {other!r} and {text!r} count as the same value.", stacklevel=3)
            return
