"""A flow for categories with thousands of levels, which models the rarer ones of each column as one.

Every level of a flow costs time in each step, and a rare one has too few rows to show how it goes with other columns.
So p(x) = p(x with each rare level replaced by its pool) · the level's share of its pool. The GLM still sees each level.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.storage import Record
from karush.plugins.flows.tabular import SplineFlow
from karush.plugins.flows.tabular.checks import check_given
from karush.plugins.flows.tabular.columns import declared_kinds
from karush.plugins.flows.tabular.missing import Exclusions
from karush.toolkit.data import Dataset, Values, as_matrix, map_lazily, map_once, sum_blocks, to_float64

MAX_FLOW_LEVELS = 500
"""Of all categories together."""
_ASSURED_LEVELS = 100
"""Each column may keep this many, however many the others have."""


@attrs.frozen(eq=False)
class LevelPool:
    """The rarer levels of one column. The flow sees the first in place of each."""

    position: int
    levels: Array
    shares: Array

    def log_shares(self, values: Array) -> Array:
        """0 for a value that is not in the pool."""
        nearest = np.minimum(np.searchsorted(self.levels, values), len(self.levels) - 1)
        return np.where(self.levels[nearest] == values, np.log(self.shares[nearest]), 0)

    def draw(self, values: Array, uniform: Array, excluded: Sequence[float] = ()) -> Array:
        """The flow's `values`, with a level of the pool wherever they stand for one."""
        cumulative = np.cumsum(np.where(np.isin(self.levels, excluded), 0, self.shares))
        drawn = self.levels[np.searchsorted(cumulative[:-1], uniform * cumulative[-1], side="right")]
        return np.where(values == self.levels[0], drawn, values)


class PooledFlow(SplineFlow):
    """A `SplineFlow` for NumPy rows. `pool_levels` comes before a fit, which takes the rows that `pool` gives."""

    pools: Sequence[LevelPool] = ()

    def pool_levels(self, rows: Dataset) -> None:
        """Choose the levels to pool. Categories must be coded from 0. The narrowest are first to get their share."""
        kinds = declared_kinds(self.columns, self.features, self.names)
        positions = [position for position in range(self.features) if kinds.get(position) == "categorical"]
        masses = {position: _masses_of_codes(rows, position) for position in positions}
        remaining = MAX_FLOW_LEVELS
        pools = []
        for done, position in enumerate(sorted(positions, key=lambda position: len(masses[position]))):
            own = masses[position]
            kept = max(remaining // (len(positions) - done), _ASSURED_LEVELS)
            rarer = np.sort(np.argsort(-own, kind="stable")[kept:])
            rarer = rarer[own[rarer] > 0]
            if len(rarer) > 1:
                pools.append(LevelPool(position, rarer.astype(float), own[rarer] / own[rarer].sum()))
            remaining -= min(kept, len(own))
        self.pools = pools

    def pool(self, x: Values) -> Values:
        """The rows as the flow sees them."""
        return map_lazily(self._pool_block, x) if self.pools else x

    def levels(self, position: int) -> Array:
        """All levels of a discrete column, in order."""
        pooled = [pool.levels for pool in self.pools if pool.position == position]
        return np.unique(np.concatenate([self.ready().layout.columns[position].levels, *pooled]))

    def log_prob(self, x: Tensor, context: Tensor = None) -> Tensor:
        if not self.pools:
            return super().log_prob(x, context)
        rows = to_float64(self.checked(x)[0])
        return super().log_prob(self.pool(rows), context) + map_once(self._log_shares, rows)

    def is_outlier(self, x: Tensor, false_alarm_rate: float = 0.05, *, context: Tensor = None) -> Array:
        """The thresholds come from pooled rows, so all levels of a pool count as its first."""
        rows = to_float64(as_matrix(x, self.features, self.names, finite=False))
        return super().is_outlier(self.pool(rows), false_alarm_rate, context=context)

    def sample(
        self,
        rows: int,
        *,
        given: Mapping[Any, float] | None = None,
        context: Array | None = None,
        seed: int | None = None,
    ) -> Array:
        if not self.pools:
            return super().sample(rows, given=given, context=context, seed=seed)
        known = check_given(given or {}, self.features, self.names)
        pooled = {position: value for position, value in enumerate(self.pool(known[None])[0]) if not np.isnan(value)}
        random = np.random.default_rng(seed)
        x = super().sample(rows, given=pooled, context=context, seed=int(random.integers(2**63)))
        for pool in self.pools:
            x[:, pool.position] = pool.draw(x[:, pool.position], random.random(rows))
        return np.where(np.isnan(known), x, known)

    def sample_missing(
        self, x: Tensor, draws: int, seed: int | np.random.Generator = 0, *, excluded: Exclusions | None = None
    ) -> Array:
        if not self.pools:
            return super().sample_missing(x, draws, seed, excluded=excluded)
        rows = np.asarray(to_float64(as_matrix(x, self.features, self.names, finite=False)))
        excluded = excluded or {}
        outside_pools = dict(excluded)
        for pool in self.pools:
            outside_pools[pool.position] = np.setdiff1d(excluded.get(pool.position, ()), pool.levels).tolist()
        completed = np.array(super().sample_missing(self.pool(rows), draws, seed, excluded=outside_pools))
        # With a number as the seed, all rows share their random numbers.
        shape = (draws, len(rows) if isinstance(seed, np.random.Generator) else 1)
        random = np.random.default_rng(seed)
        for pool in self.pools:
            values = completed[:, :, pool.position]
            completed[:, :, pool.position] = pool.draw(values, random.random(shape), excluded.get(pool.position, ()))
        return np.where(np.isnan(rows), completed, rows)

    def to_record(self) -> Record:
        return {**super().to_record(), "pools": [attrs.asdict(pool) for pool in self.pools]}

    @classmethod
    def from_record(cls, record: Record, architecture: object = None) -> Self:
        flow = super().from_record(record, architecture)
        flow.pools = [LevelPool(**fields) for fields in record["pools"]]
        return flow

    def _log_shares(self, x: Array) -> Array:
        return np.asarray(np.sum([pool.log_shares(x[:, pool.position]) for pool in self.pools], 0))

    def _pool_block(self, x: Array) -> Array:
        pooled = x.copy()
        for pool in self.pools:
            pooled[np.isin(x[:, pool.position], pool.levels), pool.position] = pool.levels[0]
        return pooled


def _masses_of_codes(rows: Dataset, position: int) -> Array:
    """The size of the weight that each code has in a column."""
    codes = map_lazily(lambda block: block[:, position].astype(np.int64), rows.x)
    count = int(codes.max()) + 1
    return np.asarray(
        sum_blocks(lambda own, weights: np.bincount(own, np.abs(weights), count), codes, rows.total_weights)
    )
