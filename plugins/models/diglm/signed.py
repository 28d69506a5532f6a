"""Keeps a label's loss from rewarding a fit without end on rows of negative weight, by ruling out their labels."""

from karush.core import ops
from karush.core.arrays import Tensor

_MAX_EXCESS = 5.0
"""A row of negative weight stops counting once its loss is this many nats above the batch's mean."""


def cap_losses(losses: Tensor, weights: Tensor, nat: Tensor = 1.0) -> Tensor:
    """Each row's loss, (n,), with an upper bound where its weight is negative. `nat` is in the losses' unit."""
    bound = ops.stop_gradient(ops.mean(losses)) + _MAX_EXCESS * nat
    return ops.where(weights < 0, ops.minimum(losses, bound), losses)
