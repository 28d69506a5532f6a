"""What kind of values each column holds, and how a table splits into a numeric and a discrete part."""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, unknown
from karush.toolkit.data import MAX_LEVELS, Names, column_label

DISCRETE = ("binary", "categorical", "constant")
INFLATED = ("zero_inflated", "inflated")
KINDS = ("continuous", "rounded", "integer", *INFLATED, *DISCRETE)
_MAX_INFERRED_LEVELS = 32
_MIN_REPEATS = 10
_FEW_LEVELS = 8


@attrs.frozen
class ColumnSpec:
    """A discrete or rounded column has `levels`. A value stands for a cell of the width `step` around it.

    Samples lie from `low` to `high`, and may have to be `whole`. An inflated column often holds its `spike`.
    """

    kind: str = "continuous"
    levels: tuple[float, ...] = attrs.field(default=(), converter=tuple[float, ...])
    whole: bool = False
    low: float = -np.inf
    high: float = np.inf
    spike: float = 0.0

    @property
    def step(self) -> float:
        return float(np.median(np.diff(self.levels))) if self.kind == "rounded" else float(self.whole)

    def valid(self, draws: Array) -> Array:
        """The values that draws of the flow stand for."""
        if self.kind == "rounded":
            levels = np.array(self.levels)
            draws = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, draws)]
        elif self.kind == "continuous":
            # Reflected, because clipping would pile rows up on a value that the column may never hold.
            draws = np.fmod(draws, 2 * (self.high - self.low))
            draws = np.maximum(draws, 2 * self.low - draws)
            draws = np.minimum(draws, 2 * self.high - draws)
        values: Array = np.clip(draws, self.low, self.high) + 0.0
        return values

    @classmethod
    def describe(cls, values: Array, kind: str | None, label: str) -> Self:
        """The column that holds `values`. Without a `kind`, it is continuous unless they show otherwise."""
        levels, counts = np.unique(values, return_counts=True)
        # Large floats are all whole, whatever they measure.
        whole = bool((levels == np.round(levels)).all() and np.spacing(np.abs(levels).max()) < 1)
        kind = kind or _infer(levels, counts, whole)
        if len(levels) > (
            most := {"constant": 1, "binary": 2, "categorical": MAX_LEVELS, "rounded": MAX_LEVELS}.get(kind, np.inf)
        ):
            raise InputError(f"A {kind} column may hold {most} distinct values, but {label} holds {len(levels)}.")
        if kind in DISCRETE or kind == "rounded":
            return cls(kind if len(levels) > 1 or kind in DISCRETE else "constant", levels.tolist())
        if kind == "integer":
            if len(fractions := levels[levels != np.round(levels)]):
                raise InputError(f"An integer column holds whole numbers, but {label} holds {fractions[0]}.")
            return cls(kind, (), True, float(levels[0]), float(levels[-1]))
        if kind in INFLATED:
            spike = float(levels[counts.argmax()]) if kind == "inflated" else 0.0
            others = levels[levels != spike].tolist()
            return cls(kind, (), whole, others[0], others[-1], spike) if others else cls("constant", (spike,))
        return cls(kind, (), False, *_natural_limits(levels))


def _natural_limits(levels: Array) -> tuple[float, float]:
    """A column of one sign keeps it, and one of shares stays below 1."""
    if levels[0] >= 0:
        return 0.0, 1.0 if levels[-1] <= 1 else np.inf
    return -np.inf, 0.0 if levels[-1] <= 0 else np.inf


def _infer(levels: Array, counts: Array, whole: bool) -> str:
    if len(levels) <= 2:
        return "constant" if len(levels) == 1 else "binary"
    repeated = counts.mean() >= 2 * _MIN_REPEATS and (counts == 1).sum() < 0.01 * counts.sum()
    if len(levels) <= (_MAX_INFERRED_LEVELS if counts.min() >= _MIN_REPEATS else _FEW_LEVELS * repeated):
        return "categorical"
    if _stands_out(0.0, levels, counts):
        return "zero_inflated"
    if repeated and not whole and len(levels) <= MAX_LEVELS:
        return "rounded"
    # A cap, or a code such as -999 for a missing value, piles rows up at one end.
    if (commonest := levels[counts.argmax()]) in levels[[0, -1]] and _stands_out(commonest, levels, counts):
        return "inflated"
    return "integer" if whole else "continuous"


def _stands_out(value: float, levels: Array, counts: Array) -> bool:
    """Rounding makes ties too, so a spike must be far commoner than the values beside it."""
    beside = counts[np.argsort(np.abs(levels - value))[1:3]].max()
    return bool(counts[levels == value].sum() >= max(_MIN_REPEATS, 0.01 * counts.sum(), 5 * beside))


def declared_kinds(
    columns: Mapping[Any, str] | None, features: int, names: Names, lenient: bool = False
) -> dict[Any, str]:
    """`columns` by position. Its keys may be positions or names. `lenient` keeps names while none are known."""
    if not isinstance(columns, Mapping | None):
        raise InputError(f"columns must be a dict such as {{1: 'integer'}}, but got {columns!r}.")
    positions: dict[Any, int] = {name: place for place, name in (*enumerate(names or ()), *enumerate(range(features)))}
    for column, kind in (columns or {}).items():
        check_choice("column kind", kind, KINDS)
        if column not in positions and not (lenient and names is None and isinstance(column, str)):
            raise unknown("column", column, names or positions)
    return {positions.get(column, column): kind for column, kind in (columns or {}).items()}


class TableLayout:
    """Splits a table, given as columns of shape (features, n).

    The numeric part goes through the flow. The discrete part has a group of one-hot levels for each discrete
    column, then a group (elsewhere, at the spike) for each inflated one.
    """

    def __init__(self, columns: list[ColumnSpec]) -> None:
        self.columns = columns
        self.discrete = np.flatnonzero([column.kind in DISCRETE for column in columns])
        self.numeric = np.flatnonzero([column.kind not in DISCRETE for column in columns])
        numeric = [columns[place] for place in self.numeric]
        self.whole = np.array([column.whole for column in numeric], bool)[:, None]
        self.steps = np.array([column.step for column in numeric])[:, None]
        self.inflated = np.array([column.kind in INFLATED for column in numeric], bool)[:, None]
        self._flagged = self.numeric[self.inflated[:, 0]]
        self._spikes = np.array([column.spike for column in numeric])[:, None]
        groups = [np.array(columns[place].levels) for place in self.discrete] + [np.arange(2.0)] * len(self._flagged)
        self.sizes = tuple(map(len, groups))
        if sum(self.sizes) > MAX_LEVELS:
            raise InputError(f"The discrete columns have {sum(self.sizes)} levels in all. The limit is {MAX_LEVELS}.")
        self._group = np.repeat(np.arange(len(groups)), self.sizes)
        self._levels = np.concatenate([np.zeros(0), *groups])[:, None]
        self._tolerance = np.concatenate([np.zeros(0), *map(_tolerance, groups)])[:, None]

    @classmethod
    def describe(cls, x: Array, kinds: Mapping[int, str], names: Names) -> Self:
        return cls([ColumnSpec.describe(each, kinds.get(at), column_label(at, names)) for at, each in enumerate(x.T)])

    @property
    def needs_noise(self) -> bool:
        return bool(self.steps.any() or self.inflated.any())

    @property
    def is_bound(self) -> bool:
        return bool(self.whole.any() or self.inflated.any())

    def numeric_part(self, columns: Tensor) -> Tensor:
        return ops.take(columns, self.numeric) if len(self.discrete) else columns

    def at_spike(self, columns: Tensor) -> Tensor:
        return self._at(self.numeric_part(columns))

    def _at(self, numeric: Tensor) -> Tensor:
        """Which cells of the numeric part hold their column's spike."""
        return ops.logical_and(_equal(numeric, self._spikes), self.inflated)

    def one_hot(self, columns: Tensor, flag_spikes: bool = True) -> Tensor:
        """The shape is (n, levels). A value that the training rows did not hold has no level set."""
        spiked = _equal(ops.take(columns, self._flagged), self._spikes[self.inflated[:, 0]])
        flags = ops.asarray(spiked, columns) * float(flag_spikes)
        values = ops.take(ops.concat([ops.take(columns, self.discrete), flags]), self._group)
        found = abs(values - ops.asarray(self._levels, values)) <= ops.asarray(self._tolerance, values)
        return ops.matrix_transpose(ops.asarray(found, columns))

    def join(self, numeric: Tensor, columns: Tensor) -> Tensor:
        """`columns` with a new numeric part."""
        if not len(self.discrete):
            return numeric
        parts = ops.concat([numeric, ops.take(columns, self.discrete)])
        return ops.take(parts, np.argsort(np.r_[self.numeric, self.discrete]))

    def valid_rows(self, numeric: Array, one_hot: Array) -> Array:
        """The table that a draw of both parts stands for. `numeric` has a row for each draw, and may be overwritten."""
        values = np.broadcast_to(self._levels.T, one_hot.shape)[one_hot > 0].reshape(len(one_hot), len(self.sizes))
        if self.is_bound:
            rounded = np.where(self.whole, np.round(numeric.T), numeric.T)
            numeric = np.where(self._at(rounded), rounded + np.sign(numeric.T - rounded), rounded).T
        rows = numeric
        if len(self.discrete):
            rows = np.empty((len(one_hot), len(self.columns)))
            rows[:, self.numeric], rows[:, self.discrete] = numeric, values[:, : len(self.discrete)]
        for place in (place for place in self.numeric if self.columns[place] != ColumnSpec()):
            rows[:, place] = self.columns[place].valid(rows[:, place])
        spikes = self._spikes[self.inflated]
        rows[:, self._flagged] = np.where(values[:, len(self.discrete) :], spikes, rows[:, self._flagged])
        return rows


def _equal(values: Tensor, spikes: Array) -> Tensor:
    """A spike is still itself after a trip through float32."""
    found = ops.equal(values, ops.asarray(spikes, values))
    with np.errstate(over="ignore"):
        narrow = spikes.astype("float32").astype(float)
    return found if (narrow == spikes).all() else ops.logical_or(found, ops.equal(values, ops.asarray(narrow, values)))


def _tolerance(levels: Array) -> Array:
    """A level is still itself after a trip through float32, unless that could make it its neighbour."""
    tolerance: Array = np.minimum(1e-6 * np.abs(levels), np.diff(levels).min(initial=np.inf) / 4)
    return tolerance
