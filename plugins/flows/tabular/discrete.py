"""The joint distribution of a table's discrete columns."""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.module import Module
from karush.plugins.flows.bijectors.conditioner import Conditioner
from karush.plugins.flows.bijectors.standardise import set_buffer

UNSEEN = float(np.log(1e-20))
"""The log-probability given to a value that no training row held: finite, and too small to show in any sum."""
_WIDEST_LOGIT = 20.0


class Discrete(Module):
    """p(d | context) = prod p(d_j | d_1 ... d_j-1, context), on one-hot groups of the given `sizes`."""

    def __init__(self, sizes: Sequence[int], context: int, hidden: Sequence[int]) -> None:
        self._group = np.repeat(np.arange(len(sizes)), sizes)
        self._members = self._group[:, None] == np.arange(len(sizes))
        ranks = np.r_[self._group, np.full(context, -1)], self._group
        self.network = Conditioner(sum(sizes) + context, sum(sizes), hidden, ranks)
        self.add_buffer("log_shares", np.zeros(sum(sizes)))

    def prepare(self, counts: Array) -> None:
        """Start from independent columns with these counts for their levels."""
        set_buffer(self, "log_shares", np.log((counts + 0.5) / (counts @ self._members + 0.5)[self._group]))

    def log_prob(self, given: Tensor) -> Tensor:
        """`given` has the one-hot levels and then the context."""
        one_hot, logits = given[:, : len(self._group)], self._logits(given)
        members = ops.asarray(self._members, given)
        seen, log_totals = one_hot @ members, ops.log(ops.exp(logits) @ members)
        return ops.sum(one_hot * logits, 1) + ops.sum((1 - seen) * UNSEEN - seen * log_totals, 1)

    def sample(self, context: Array, random: np.random.Generator) -> Array:
        given = np.hstack([np.zeros((len(context), len(self._group)), context.dtype), context])
        for levels in map(np.flatnonzero, self._members.T):
            logits = self._logits(given)[:, levels]
            given[np.arange(len(given)), levels[np.argmax(logits + random.gumbel(size=logits.shape), 1)]] = 1
        return given[:, : len(self._group)]

    def _logits(self, given: Tensor) -> Tensor:
        return self.read("log_shares", given) + _WIDEST_LOGIT * ops.tanh(self.network(given) / _WIDEST_LOGIT)
