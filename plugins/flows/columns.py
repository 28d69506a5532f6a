"""What kind of values each column holds, and how a table splits into a numeric and a discrete part."""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, unknown
from karush.plugins.models.inputs import Names, column_label

DISCRETE = ("binary", "categorical", "constant")
KINDS = ("continuous", "rounded", "integer", "zero_inflated", *DISCRETE)
MOST_LEVELS = 4096
_MOST_INFERRED_LEVELS = 32
_FEWEST_REPEATS = 10
_FEW_LEVELS = 8


@attrs.frozen
class Column:
    """A discrete or rounded column has `levels`. A value stands for a cell of the width `step` around it.

    Samples lie from `low` to `high`, and may have to be `whole`.
    """

    kind: str = "continuous"
    levels: tuple[float, ...] = attrs.field(default=(), converter=tuple[float, ...])
    whole: bool = False
    low: float = -np.inf
    high: float = np.inf

    @property
    def step(self) -> float:
        return float(np.median(np.diff(self.levels))) if self.kind == "rounded" else float(self.whole)

    @classmethod
    def describe(cls, values: Array, kind: str | None, label: str) -> Self:
        """The column that holds `values`. Without a `kind`, it is continuous unless they show otherwise."""
        levels, counts = np.unique(values, return_counts=True)
        # Large floats are all whole, whatever they measure.
        whole = bool((levels == np.round(levels)).all() and np.spacing(np.abs(levels).max()) < 1)
        kind = kind or _infer(levels, counts, whole)
        if len(levels) > (
            most := {"constant": 1, "binary": 2, "categorical": MOST_LEVELS, "rounded": MOST_LEVELS}.get(kind, np.inf)
        ):
            raise InputError(f"A {kind} column may hold {most} distinct values, but {label} holds {len(levels)}.")
        if kind in DISCRETE or kind == "rounded":
            return cls(kind if len(levels) > 1 or kind in DISCRETE else "constant", levels.tolist())
        if kind == "integer":
            if len(fractions := levels[levels != np.round(levels)]):
                raise InputError(f"An integer column holds whole numbers, but {label} holds {fractions[0]}.")
            return cls(kind, (), True, float(levels[0]), float(levels[-1]))
        if kind == "zero_inflated" and len(others := levels[levels != 0]):
            return cls(kind, (), whole, float(others[0]), float(others[-1]))
        return cls("constant", (0.0,)) if kind == "zero_inflated" else cls()


def _infer(levels: Array, counts: Array, whole: bool) -> str:
    if len(levels) <= 2:
        return "constant" if len(levels) == 1 else "binary"
    repeated = counts.mean() >= 2 * _FEWEST_REPEATS and (counts == 1).sum() < 0.01 * counts.sum()
    if len(levels) <= (_MOST_INFERRED_LEVELS if counts.min() >= _FEWEST_REPEATS else _FEW_LEVELS * repeated):
        return "categorical"
    # Rounding makes ties too, so zero must stand out from the values beside it.
    zeros, beside = counts[levels == 0].sum(), counts[np.argsort(np.abs(levels))[1:3]].max()
    if zeros >= max(_FEWEST_REPEATS, 0.01 * counts.sum(), 5 * beside):
        return "zero_inflated"
    return "integer" if whole else "rounded" if repeated and len(levels) <= MOST_LEVELS else "continuous"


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


class Layout:
    """Splits a table, given as columns of shape (features, n).

    The numeric part goes through the flow. The discrete part has a group of one-hot levels for each discrete
    column, then a group (not zero, zero) for each zero-inflated one.
    """

    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns
        self.discrete = np.flatnonzero([column.kind in DISCRETE for column in columns])
        self.numeric = np.flatnonzero([column.kind not in DISCRETE for column in columns])
        numeric = [columns[place] for place in self.numeric]
        self.whole = np.array([column.whole for column in numeric], bool)[:, None]
        self.steps = np.array([column.step for column in numeric])[:, None]
        self.inflated = np.array([column.kind == "zero_inflated" for column in numeric], bool)[:, None]
        self._limits = np.array([(column.low, column.high) for column in numeric]).reshape(-1, 2).T[:, :, None]
        self._flagged = self.numeric[self.inflated[:, 0]]
        groups = [np.array(columns[place].levels) for place in self.discrete] + [np.arange(2.0)] * len(self._flagged)
        self.sizes = tuple(map(len, groups))
        if sum(self.sizes) > MOST_LEVELS:
            raise InputError(f"The discrete columns have {sum(self.sizes)} levels in all. The limit is {MOST_LEVELS}.")
        self._group = np.repeat(np.arange(len(groups)), self.sizes)
        self._levels = np.concatenate([np.zeros(0), *groups])[:, None]
        self._tolerance = np.concatenate([np.zeros(0), *map(_tolerance, groups)])[:, None]

    @classmethod
    def describe(cls, x: Array, kinds: Mapping[int, str], names: Names) -> Self:
        return cls([Column.describe(each, kinds.get(at), column_label(at, names)) for at, each in enumerate(x.T)])

    @property
    def needs_noise(self) -> bool:
        return bool(self.steps.any() or self.inflated.any())

    @property
    def is_bound(self) -> bool:
        return bool(self.whole.any() or self.inflated.any())

    def numeric_part(self, columns: Tensor) -> Tensor:
        return ops.take(columns, self.numeric) if len(self.discrete) else columns

    def one_hot(self, columns: Tensor, flag_zeros: bool = True) -> Tensor:
        """The shape is (n, levels). A value that the training rows did not hold has no level set."""
        flags = ops.asarray(ops.equal(ops.take(columns, self._flagged), 0.0), columns) * float(flag_zeros)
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
        """The table that a draw of both parts stands for."""
        values = np.broadcast_to(self._levels.T, one_hot.shape)[one_hot > 0].reshape(len(one_hot), len(self.sizes))
        if self.is_bound:
            rounded = np.where(self.whole, np.round(numeric), numeric)
            numeric = np.clip(np.where(self.inflated & (rounded == 0), np.sign(numeric), rounded), *self._limits) + 0.0
        rows = np.empty((len(one_hot), len(self.columns)))
        rows[:, self.numeric], rows[:, self.discrete] = numeric.T, values[:, : len(self.discrete)]
        rows[:, self._flagged] = np.where(values[:, len(self.discrete) :], 0, rows[:, self._flagged])
        for place, column in enumerate(self.columns):
            if column.kind == "rounded":
                levels = np.array(column.levels)
                rows[:, place] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, rows[:, place])]
        return rows


def _tolerance(levels: Array) -> Array:
    """A level is still itself after a trip through float32, unless that could make it its neighbour."""
    tolerance: Array = np.minimum(1e-6 * np.abs(levels), np.diff(levels).min(initial=np.inf) / 4)
    return tolerance
