"""Finds what kind of values a column holds, and what a draw of the flow must become to be one of them.

The rules look at ranks, counts and ratios of gaps, so a column's unit and offset do not change how it is trained.
What they find is saved and shows in samples, so it never includes a value that only a few rows hold.
"""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice, unknown
from karush.plugins.flows.bijectors.standardise import smooth_quantile
from karush.plugins.flows.tabular.grid import DecimalGrid
from karush.toolkit.data import MAX_LEVELS, MIN_ROWS_TO_STORE, Names

DISCRETE = ("binary", "categorical", "constant")
INFLATED = ("zero_inflated", "inflated")
KINDS = ("continuous", "rounded", "integer", *INFLATED, *DISCRETE)

_MAX_LEVELS_OF_KIND = {"constant": 1, "binary": 2, "categorical": MAX_LEVELS, "rounded": MAX_LEVELS}
_MAX_INFERRED_LEVELS = 32
_MAX_INFERRED_LEVELS_IF_SOME_ARE_RARE = 8
_MIN_REPEATS = 10
_MAX_SHARE_OF_SINGLES = 0.01
_INNER_RANK = 1.5 * MIN_ROWS_TO_STORE
"""From the end, the middle of the first window of rows that leaves out the last few."""
_TAIL_RANK = 4 * _INNER_RANK
_MAX_TAIL_WIDTHS = 4
"""In widths between those two ranks. The greatest value of an exponential tail lies about two of them out."""
_MIN_SPIKE_SHARE = 0.01
_MIN_SPIKE_RATIO = 5
"""Rounding makes ties too, so a point mass must be this much commoner than the values beside it."""
_GRID_TOLERANCE = 0.01
"""How far a gap may be from a whole number of steps, in steps."""
_MIN_RELATIVE_STEP = 1e-4
"""A flow cannot see a grid that is finer than this share of the column's range."""


@attrs.frozen
class ColumnSpec:
    """What a flow knows of one column. The fields are the keys of its saved record."""

    kind: str = "continuous"
    levels: tuple[float, ...] = attrs.field(default=(), converter=tuple[float, ...])
    """The values of a discrete or rounded column."""
    whole: bool = False
    """Whether samples must be whole numbers."""
    low: float = -np.inf
    high: float = np.inf
    """Samples lie from `low` to `high`."""
    spike: float = 0.0
    """The point mass of an inflated column."""
    step: float = 0.0
    """The width of the cell that a value stands for, over which it is dequantised."""
    grid: tuple[int, int] | None = None
    """The fields of the `DecimalGrid` that samples are rounded to, which keeps the column's decimals."""

    @classmethod
    def describe(cls, values: Array, kind: str | None, label: str) -> Self:
        """The column that holds `values`, which has one entry for each independent row. `label` is for messages."""
        if not len(values):
            raise InputError(f"Every value of {label} is missing, so there is nothing to learn of it.")
        spec = cls._describe_kind(values, kind, label)
        grid = None if spec.levels else DecimalGrid.find(values)
        return attrs.evolve(spec, grid=attrs.astuple(grid)) if grid else spec

    @classmethod
    def _describe_kind(cls, values: Array, kind: str | None, label: str) -> Self:
        levels, counts = np.unique(values, return_counts=True)
        # Large floats are all whole, whatever they measure.
        whole = bool((levels == np.round(levels)).all() and np.spacing(np.abs(levels).max()) < 1)
        kind = kind or _infer_kind(levels, counts, whole)
        if len(levels) > _MAX_LEVELS_OF_KIND.get(kind, np.inf):
            most = _MAX_LEVELS_OF_KIND[kind]
            raise InputError(f"A {kind} column may hold {most} distinct values, but {label} holds {len(levels)}.")
        if kind in DISCRETE:
            storable = _storable_levels(levels, counts)
            if not storable:
                raise InputError(
                    f"No value of the {kind} {label} is in {MIN_ROWS_TO_STORE} training rows, so none can be stored. "
                    "Number its categories from 0, or leave it out."
                )
            return cls(kind, storable)
        if kind == "rounded":
            return cls._describe_rounded(levels, counts)
        if kind in INFLATED:
            return cls._describe_inflated(kind, levels, counts, whole)
        if kind == "integer":
            fractions = levels[levels != np.round(levels)]
            if len(fractions):
                raise InputError(f"An integer column holds whole numbers, but {label} holds {fractions[0]}.")
            low, high = private_limits(levels, counts, whole=True)
            return cls(kind, whole=True, low=low, high=high, step=max(_step(levels, counts), 1.0))
        low, high = natural_limits(levels[0], levels[-1])
        return cls(kind, low=low, high=high, step=_step(levels, counts))

    @classmethod
    def _describe_rounded(cls, levels: Array, counts: Array) -> Self:
        if len(levels) == 1:
            return cls("constant", levels.tolist())
        common = levels[counts >= MIN_ROWS_TO_STORE]
        step = _step(levels, counts) or _median_gap(levels)
        if len(common) > 1:
            return cls("rounded", common.tolist(), step=step)
        low, high = natural_limits(levels[0], levels[-1])
        return cls("continuous", low=low, high=high, step=step)

    @classmethod
    def _describe_inflated(cls, kind: str, levels: Array, counts: Array, whole: bool) -> Self:
        if kind == "zero_inflated":
            spike = 0.0
        elif counts.max() >= MIN_ROWS_TO_STORE:
            found = _find_spike(levels, counts)
            spike = float(levels[counts.argmax()]) if found is None else found
        else:
            return cls._describe_kind(np.repeat(levels, counts), "integer" if whole else "continuous", "")
        is_other = levels != spike
        if not is_other.any():
            return cls("constant", (spike,))
        low, high = private_limits(levels[is_other], counts[is_other], whole)
        step = _step(levels[is_other], counts[is_other])
        return cls(kind, whole=whole, low=low, high=high, spike=spike, step=max(step, 1.0) if whole else step)

    def covers(self, draws: Array) -> Array:
        """Which draws lie in the cell of some value that the column can have."""
        low, high = (self.levels[0], self.levels[-1]) if self.levels else (self.low, self.high)
        return np.asarray((draws >= low - self.step / 2) & (draws <= high + self.step / 2))

    def nearest_valid(self, draws: Array) -> Array:
        """The values that draws of the flow stand for. None is the point mass, which is drawn separately."""
        if self.kind == "rounded":
            levels = np.array(self.levels)
            return np.asarray(levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, draws)])
        if self.kind == "continuous":
            # Reflected, because clipping would pile rows up on a value that the column may never hold.
            draws = np.fmod(draws, 2 * (self.high - self.low))
            draws = np.maximum(draws, 2 * self.low - draws)
            draws = np.minimum(draws, 2 * self.high - draws)
        if not (self.grid or self.whole):
            # Adding zero turns -0.0 into 0.0.
            return np.asarray(np.clip(draws, self.low, self.high) + 0.0)
        grid = DecimalGrid(*self.grid) if self.grid else DecimalGrid(1, 1)
        rounded = grid.round(draws)
        if self.kind in INFLATED:
            rounded = np.where(rounded == self.spike, rounded + grid.step * np.sign(draws - rounded), rounded)
        return grid.round(np.clip(rounded, self.low, self.high))


def declared_kinds(
    columns: Mapping[Any, str] | None, features: int, names: Names, lenient: bool = False
) -> dict[int | str, str]:
    """`columns` by position. Its keys may be positions or names. `lenient` keeps names while none are known."""
    if not isinstance(columns, Mapping | None):
        raise InputError(f"columns must be a dict such as {{1: 'integer'}}, but got {columns!r}.")
    positions: dict[int | str, int] = {name: position for position, name in enumerate(names or ())}
    positions |= {position: position for position in range(features)}
    kinds: dict[int | str, str] = {}
    for column, kind in (columns or {}).items():
        check_choice("column kind", kind, KINDS)
        if column in positions:
            kinds[positions[column]] = kind
        elif lenient and names is None and isinstance(column, str):
            kinds[column] = kind
        else:
            raise unknown("column", column, names or positions)
    return kinds


def _infer_kind(levels: Array, counts: Array, whole: bool) -> str:
    if len(levels) == 1:
        return "constant"
    if len(levels) == 2 and _storable_levels(levels, counts):
        return "binary"
    if counts.min() >= _MIN_REPEATS and len(levels) <= _MAX_INFERRED_LEVELS:
        return "categorical"
    if _values_repeat(counts) and len(levels) <= _MAX_INFERRED_LEVELS_IF_SOME_ARE_RARE:
        return "categorical"
    spike = _find_spike(levels, counts)
    if spike is not None:
        return "zero_inflated" if spike == 0 else "inflated"
    if whole:
        return "integer"
    return "rounded" if _values_repeat(counts) else "continuous"


def _values_repeat(counts: Array) -> bool:
    """Whether a value is in 20 rows on average, and under 1% of the rows hold one of their own."""
    has_few_singles = (counts == 1).sum() < _MAX_SHARE_OF_SINGLES * counts.sum()
    return bool(len(counts) <= MAX_LEVELS and counts.mean() >= 2 * _MIN_REPEATS and has_few_singles)


def _find_spike(levels: Array, counts: Array) -> float | None:
    """The commonest value that stands out from its neighbours: a zero, a cap, or a code such as -999."""
    candidates = np.flatnonzero(counts >= max(_MIN_REPEATS, _MIN_SPIKE_SHARE * counts.sum()))
    padded = np.pad(counts, 2)
    for position in candidates[np.argsort(-counts[candidates], kind="stable")]:
        neighbours = [position + 1, position + 3]
        if position == 0:
            neighbours.append(position + 4)
        if position == len(counts) - 1:
            neighbours.append(position)
        if counts[position] >= _MIN_SPIKE_RATIO * padded[neighbours].max():
            return float(levels[position])
    return None


def _storable_levels(levels: Array, counts: Array) -> list[float]:
    """Those that enough rows hold, and codes: small whole numbers, which only count the categories."""
    if len(levels) == 1:
        return list(levels.tolist())
    is_code = (levels % 1 == 0) & (levels >= 0) & (levels < max(10, 2 * len(levels)))
    return list(levels[is_code | (counts >= MIN_ROWS_TO_STORE)].tolist())


def _step(levels: Array, counts: Array) -> float:
    """The usual gap between values that repeat, or else the step of a grid that they all lie on, or else 0."""
    if len(levels) < 3:
        return 0.0
    if _values_repeat(counts):
        return _median_gap(levels)
    gaps = np.diff(levels)
    step = float(gaps.min())
    if step < _MIN_RELATIVE_STEP * np.ptp(levels):
        return 0.0
    return step if np.abs(gaps / step - np.round(gaps / step)).max() < _GRID_TOLERANCE else 0.0


def _median_gap(levels: Array) -> float:
    return float(np.quantile(np.diff(levels), 0.5, method="lower"))


def private_limits(levels: Array, counts: Array, whole: bool) -> tuple[float, float]:
    """The range of the values, with each end moved inward unless enough rows hold it."""
    ordered = np.repeat(levels, counts)
    low = -_upper_limit(-ordered[::-1])
    high = _upper_limit(ordered)
    if whole:
        return float(np.round(low)), float(np.round(high))
    return low, high


def _upper_limit(ordered: Array) -> float:
    """From a mean of rows below the last few, towards the greatest, by a power of two of the scale.

    It goes no further than the rest of the tail suggests, so the size of one extreme value has no say in it.
    """
    last_few = ordered[-MIN_ROWS_TO_STORE:]
    if last_few[0] == last_few[-1]:
        return float(last_few[-1])
    inner = smooth_quantile(ordered, max(1 - _INNER_RANK / len(ordered), 0.5))
    deeper = smooth_quantile(ordered, max(1 - _TAIL_RANK / len(ordered), 0.25))
    tail_width = max(inner - deeper, last_few[0] - inner)
    distance = min(ordered[-1] - inner, _MAX_TAIL_WIDTHS * tail_width)
    if distance <= 0:
        return inner
    scale = abs(smooth_quantile(ordered, 0.75) - smooth_quantile(ordered, 0.25)) or 1.0
    return float(inner + scale * np.exp2(np.floor(np.log2(distance / scale))))


def natural_limits(least: float, greatest: float) -> tuple[float, float]:
    """A column of one sign keeps it, and one of shares stays below 1."""
    if least >= 0:
        return 0.0, 1.0 if greatest <= 1 else np.inf
    return -np.inf, 0.0 if greatest <= 0 else np.inf
