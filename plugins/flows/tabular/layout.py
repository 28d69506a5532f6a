"""Splits a table into the numeric part that goes through the flow and the discrete part that conditions it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.module import check_layer
from karush.plugins.flows.tabular.columns import DISCRETE, INFLATED, ColumnSpec
from karush.plugins.flows.tabular.relations import LinearRelation, find_relations
from karush.toolkit.data import MAX_LEVELS, Dataset, Names, column_label

_FLOAT32_TOLERANCE = 1e-6
_MAX_RELATIVE_RESIDUAL = 0.15
"""A residual counts as small below this share of the column's spread, which is an R² of about 0.98."""


class TableLayout:
    """Its methods take a table as `columns`, of the shape (features, n).

    The discrete part has a group of one-hot levels for each discrete column, and then a pair (elsewhere, at the point
    mass) for each inflated one.

    Attributes:
        discrete: The positions of the discrete columns.
        numeric: The positions of the others.
        sizes: How many levels each group has.
        inflated: Which numeric columns are inflated, (numeric, 1).
        related: Which numeric columns reach the flow as residuals, (numeric, 1).
        steps: The width of each numeric column's dequantisation noise, (numeric, 1).
        column_of_group: The position of the column that each group of levels describes.
    """

    def __init__(self, columns: Sequence[ColumnSpec], relations: Sequence[LinearRelation] = ()) -> None:
        self.columns = list(columns)
        self.relations = list(relations)
        self.discrete = np.flatnonzero([column.kind in DISCRETE for column in columns])
        self.numeric = np.flatnonzero([column.kind not in DISCRETE for column in columns])
        numeric = [column for column in columns if column.kind not in DISCRETE]
        self.inflated = np.array([column.kind in INFLATED for column in numeric], bool)[:, None]
        self.steps = np.array([column.step for column in numeric], float)[:, None]
        self._inflated_columns = self.numeric[self.inflated[:, 0]]
        self._spikes = np.array([column.spike for column in numeric], float)[:, None]
        self._float32_spikes = np.array([_float32_spike(column) for column in numeric], float)[:, None]
        self._set_groups()
        self._set_relations()

    @classmethod
    def describe(cls, rows: Dataset, kinds: Mapping[int | str, str], names: Names) -> Self:
        """The layout of distinct `rows`, with the `kinds` declared for some positions."""
        columns = [
            ColumnSpec.describe(values[~np.isnan(values)], kinds.get(position), column_label(position, names))
            for position, values in enumerate(rows.without_repeats(rows.x).T)
        ]
        return cls(columns, _find_relations(rows.x, columns))

    @cached_property
    def membership(self) -> Array:
        """Which group each level is in, (levels, groups)."""
        return np.asarray(self._group_of_level[:, None] == np.arange(len(self.sizes)), float)

    @property
    def needs_noise(self) -> bool:
        return bool(self.steps.any() or self.inflated.any())

    @property
    def is_bound(self) -> bool:
        """Whether a row's probability is that of a cell, which can only be estimated."""
        return any(column.whole or column.kind in INFLATED for column in self.columns)

    def numeric_part(self, columns: Tensor) -> Tensor:
        """Shape (numeric, n)."""
        return ops.take(columns, self.numeric) if len(self.discrete) else columns

    def to_residuals(self, numeric: Tensor) -> Tensor:
        """The numeric part, with each related column replaced by its residual."""
        if not self.relations:
            return numeric
        return numeric - (ops.asarray(self._slopes, numeric) @ numeric + ops.asarray(self._intercepts, numeric))

    def from_residuals(self, residuals: Tensor) -> Tensor:
        """The inverse of `to_residuals`."""
        if not self.relations:
            return residuals
        inverse = np.linalg.inv(np.eye(len(self.numeric)) - self._slopes)
        return ops.asarray(inverse, residuals) @ (residuals + ops.asarray(self._intercepts, residuals))

    def at_spike(self, columns: Tensor) -> Tensor:
        """Which cells of the numeric part hold their column's point mass, (numeric, n)."""
        is_equal = _equals_either(self.numeric_part(columns), self._spikes, self._float32_spikes)
        return ops.logical_and(is_equal, self.inflated)

    def one_hot(self, columns: Tensor, flag_spikes: bool = True) -> Tensor:
        """The discrete part, (n, levels). A value that is none of its column's levels sets none."""
        is_inflated = self.inflated[:, 0]
        inflated = ops.take(columns, self._inflated_columns)
        if flag_spikes:
            at_spike = _equals_either(inflated, self._spikes[is_inflated], self._float32_spikes[is_inflated])
            flags = ops.asarray(at_spike, columns)
        else:
            flags = ops.zeros_like(inflated)
        values = ops.take(ops.concat([ops.take(columns, self.discrete), flags]), self._group_of_level)
        is_level = abs(values - ops.asarray(self._levels, values)) <= ops.asarray(self._tolerances, values)
        return ops.matrix_transpose(ops.asarray(is_level, columns))

    def join(self, numeric: Tensor, columns: Tensor) -> Tensor:
        """`columns` with a new numeric part."""
        if not len(self.discrete):
            return numeric
        parts = ops.concat([numeric, ops.take(columns, self.discrete)])
        return ops.take(parts, np.argsort(np.r_[self.numeric, self.discrete]))

    def valid_rows(self, residuals: Array, one_hot: Array) -> Array:
        """The table that draws of both parts stand for. `residuals`, (n, numeric), may be overwritten."""
        chosen = np.broadcast_to(self._levels.T, one_hot.shape)[one_hot > 0].reshape(len(one_hot), len(self.sizes))
        levels, spike_flags = np.split(chosen, [len(self.discrete)], 1)
        rows = residuals
        if len(self.discrete):
            rows = np.empty((len(one_hot), len(self.columns)))
            rows[:, self.numeric] = residuals
            rows[:, self.discrete] = levels
        for position in self.numeric[~self.related[:, 0]]:
            if self.columns[position] != ColumnSpec():
                rows[:, position] = self.columns[position].nearest_valid(rows[:, position])
        for relation in self.relations:
            rows[:, relation.column] = relation.restore(rows[:, relation.column], rows, self.columns[relation.column])
        inflated = self._inflated_columns
        rows[:, inflated] = np.where(spike_flags, self._spikes[self.inflated], rows[:, inflated])
        return rows

    def _set_groups(self) -> None:
        groups = [np.array(self.columns[position].levels) for position in self.discrete]
        groups += [np.arange(2.0)] * len(self._inflated_columns)
        self.sizes = tuple(map(len, groups))
        self.column_of_group = np.r_[self.discrete, self._inflated_columns]
        if sum(self.sizes) > MAX_LEVELS:
            raise InputError(f"The discrete columns have {sum(self.sizes)} levels in all. The limit is {MAX_LEVELS}.")
        self._group_of_level = np.repeat(np.arange(len(groups)), self.sizes)
        self._levels = np.concatenate([np.zeros(0), *groups])[:, None]
        self._tolerances = np.concatenate([np.zeros(0), *map(_level_tolerances, groups)])[:, None]

    def _set_relations(self) -> None:
        self.related = np.isin(self.numeric, [relation.column for relation in self.relations])[:, None]
        if not self.relations:
            return
        count = len(self.numeric)
        check_layer(count, count)
        self._slopes = np.zeros((count, count))
        self._intercepts = np.zeros((count, 1))
        index_of = {position: index for index, position in enumerate(self.numeric.tolist())}
        for relation in self.relations:
            index = index_of[relation.column]
            self._slopes[index, [index_of[parent] for parent in relation.parents]] = relation.slopes
            self._intercepts[index] = relation.intercept
            self.steps[index] = np.maximum(self.steps[index], relation.step)


def _find_relations(x: Array, columns: Sequence[ColumnSpec]) -> list[LinearRelation]:
    """An inflated column is never a parent, and is fitted on the rows that do not hold its point mass."""
    plain = [position for position, column in enumerate(columns) if column.kind not in (*DISCRETE, *INFLATED)]
    relations = find_relations(x, plain, _MAX_RELATIVE_RESIDUAL)
    for position, column in enumerate(columns):
        if column.kind in INFLATED:
            rows = x[x[:, position] != column.spike]
            relations += find_relations(rows, [*plain, position], _MAX_RELATIVE_RESIDUAL, first_child=len(plain))
    return relations


def _equals_either(values: Tensor, first: Array, second: Array) -> Tensor:
    is_first = ops.equal(values, ops.asarray(first, values))
    if (first == second).all():
        return is_first
    return ops.logical_or(is_first, ops.equal(values, ops.asarray(second, values)))


def _float32_spike(column: ColumnSpec) -> float:
    """A point mass is still itself after a trip through float32, unless that could make it its neighbour."""
    with np.errstate(over="ignore"):
        narrow = float(np.float32(column.spike))
    return column.spike if 0 < column.step / 4 < abs(narrow - column.spike) else narrow


def _level_tolerances(levels: Array) -> Array:
    """A level is still itself after a trip through float32, unless that could make it its neighbour."""
    return np.asarray(np.minimum(_FLOAT32_TOLERANCE * np.abs(levels), np.diff(levels).min(initial=np.inf) / 4))
