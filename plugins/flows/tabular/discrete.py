"""The joint distribution of a table's discrete columns, as a masked autoregressive network (MADE)."""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.module import Module
from karush.plugins.flows.bijectors.base import set_buffer
from karush.plugins.flows.bijectors.conditioner import Conditioner

UNSEEN_LOG_PROB = float(np.log(1e-20))
"""For a value that is none of its column's levels: finite, and too small to show in any sum."""
_MAX_LOGIT = 20.0
"""Bounds the network's output, so that its exponential cannot overflow in float32."""
_PSEUDO_COUNT = 0.5


class DiscreteModel(Module):
    """p(d | context) = prod_j p(d_j | d_1 ... d_j-1, context), where column j is one-hot with `sizes[j]` levels."""

    def __init__(self, sizes: Sequence[int], context: int, hidden: Sequence[int]) -> None:
        self._levels = sum(sizes)
        self._column_of_level = np.repeat(np.arange(len(sizes)), sizes)
        # A product with this matrix, (levels, columns), sums over each column's levels.
        self._membership = self._column_of_level[:, None] == np.arange(len(sizes))
        input_degrees = np.r_[self._column_of_level, np.full(context, -1)]
        self.network = Conditioner(self._levels + context, self._levels, hidden, (input_degrees, self._column_of_level))
        self.add_buffer("log_shares", np.zeros(self._levels))

    def prepare(self, counts: Array) -> None:
        """Start from independent columns with these counts for their levels."""
        totals = (counts @ self._membership)[self._column_of_level]
        set_buffer(self, "log_shares", np.log((counts + _PSEUDO_COUNT) / (totals + _PSEUDO_COUNT)))

    def log_prob(self, given: Tensor) -> Tensor:
        """log p(d | context), (n,). Each row of `given` has the one-hot levels and then the context."""
        one_hot = given[:, : self._levels]
        logits = self._logits(given)
        membership = ops.asarray(self._membership, given)
        has_level = one_hot @ membership
        log_normalisers = ops.log(ops.exp(logits) @ membership)
        return ops.sum(one_hot * logits, 1) + ops.sum(
            (1 - has_level) * UNSEEN_LOG_PROB - has_level * log_normalisers, 1
        )

    def sample(self, context: Array, random: np.random.Generator) -> Array:
        """One-hot levels for each row of `context`, drawn one column after another by the Gumbel-max trick."""
        given = np.hstack([np.zeros((len(context), self._levels), context.dtype), context])
        for levels in map(np.flatnonzero, self._membership.T):
            logits = self._logits(given)[:, levels]
            chosen = np.argmax(logits + random.gumbel(size=logits.shape), 1)
            given[np.arange(len(given)), levels[chosen]] = 1
        return given[:, : self._levels]

    def _logits(self, given: Tensor) -> Tensor:
        return self.read("log_shares", given) + _MAX_LOGIT * ops.tanh(self.network(given) / _MAX_LOGIT)
