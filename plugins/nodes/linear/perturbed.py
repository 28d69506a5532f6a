"""A minimiser smoothed by noise: Berthet and others, "Learning with differentiable perturbed optimizers" (2020).

The mean decision under Gaussian noise on the costs is smooth, although each decision is constant between jumps. Moving
the costs changes only the density of the noisy costs, so the derivative needs no further call of the oracle: it is the
score-function estimator.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count, check_positive
from karush.core.node import Status
from karush.plugins.nodes.linear.oracle import Oracle, OracleNode
from karush.toolkit.nodes import ForwardResult, Shape

_MAX_DRAWN_ENTRIES = 2**28
"""The noise of one call, like its decisions, then takes 2 GB."""
_default_seeds = itertools.count()
"""A node that is made anew for each call must not repeat its draws, while a script that is run again should."""


class Perturbed(OracleNode):
    """The mean of oracle(costs + noise * Z) over `samples` standard normal draws of Z, with a useful derivative.

    Call it as `Perturbed(oracle)(costs)`, with the shape (n,) after any batch axes. Each call makes new draws. The
    value and its derivatives of every order are unbiased estimates of those of the expectation, whose Jacobian is
    E[oracle(costs + noise * Z) Zᵀ] / noise. Berthet and others (2020).

    Args:
        oracle: From a NumPy array of costs (rows, n) to a minimiser for each row, or to a `Solution` of them. It must
            take negative costs too.
        noise: The standard deviation of the noise, in the units of the costs.
        samples: The number of draws for each sample of the batch.
        seed: The seed of the node's sequence of draws. By default a process's nodes get 0, 1, 2 and so on.
        batched: False for an oracle that takes one vector (n,) at a time.
        on_failure: "raise" for a `SolveError` that names the failed samples, or "mask" to give them zeros.

    Example:
        >>> import numpy as np
        >>> from karush import nodes
        >>> def cheapest(costs):
        ...     return np.eye(costs.shape[1])[costs.argmin(axis=1)]
        >>> nodes.Perturbed(cheapest, noise=1.0, samples=10_000, seed=0)([0.0, 0.75]).round(1)
        array([0.7, 0.3])
    """

    def __init__(
        self,
        oracle: Oracle,
        noise: float = 1.0,
        samples: int = 10,
        *,
        seed: int | None = None,
        batched: bool = True,
        on_failure: str = "raise",
    ) -> None:
        super().__init__(oracle, batched, on_failure)
        check_positive("noise", noise)
        check_count("samples", samples)
        if seed is None:
            seed = next(_default_seeds)
        check_count("seed", seed, least=0)
        self.noise = noise
        self.samples = samples
        self.seed = seed
        self._random = np.random.default_rng(seed)

    def value_shape(self, costs: Shape) -> Shape:
        check_positive("noise", self.noise)
        if costs == (0,):
            raise InputError("Perturbed needs at least one cost on the last axis.")
        return costs

    def saved_shapes(self, costs: Shape) -> Sequence[Shape]:
        return [(self.samples, *costs)] * 2

    def forward(self, costs: Array) -> ForwardResult:
        rows, size = costs.shape
        if rows * self.samples * size > _MAX_DRAWN_ENTRIES:
            raise InputError(f"{self.samples:,} draws of {rows:,} by {size:,} costs are too many. Use fewer of either.")
        draws = self._random.standard_normal((rows, self.samples, size))
        decided = self.decide((costs[:, None] + self.noise * draws).reshape(-1, size))
        decisions = decided.value.reshape(draws.shape)
        codes = decided.code.reshape(rows, self.samples)
        first_failure = codes[np.arange(rows), (codes != Status.OPTIMAL).argmax(axis=1)]
        mean = decisions.mean(axis=1)
        if self.samples > 1:
            # Taking the mean of the other draws from each decision lowers the variance, and adds no bias.
            decisions = (decisions - mean[:, None]) * (self.samples / (self.samples - 1))
        return ForwardResult(mean, first_failure, saved=[draws, decisions])

    def vjp(self, costs: Tensor, mean: Tensor, draws: Tensor, decisions: Tensor, cotangent: Tensor) -> Tensor:
        noise = float(self.noise)
        # The shift is zero. Through it, a higher derivative sees how the density of the noisy costs moves.
        shift = ops.expand_dims(costs - ops.stop_gradient(costs), 1) / noise
        likelihood_ratios = ops.exp(ops.sum(shift * (draws - shift / 2), -1, keepdims=True))
        rewards = ops.matmul(decisions, ops.expand_dims(cotangent))
        return ops.mean(rewards * likelihood_ratios * (draws - shift), 1) / noise
