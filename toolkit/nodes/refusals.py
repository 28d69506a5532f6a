"""Keeps one sample's singular matrix from failing its whole batch.

A logarithm outside its domain gives NaN for one sample, but a factorisation raises an error for all. So a batch that is
refused is split until the samples at fault stand alone. A batch that is accepted costs nothing more.
"""

from collections.abc import Callable, Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.node_solver import take_rows

_GROUPS = 4
"""A refused batch is split into this many."""


def isolate_refusals(
    function: Callable[..., list[Array]],
    arrays: Sequence[Array],
    is_refusal: Callable[[Exception], bool],
    failed_sample: Callable[[], list[Array]],
) -> list[Array]:
    """`function(*arrays)`, with the rows of `failed_sample()` for each sample that it refuses.

    Each array has a row for each sample, or one that they share.
    """
    try:
        return function(*arrays)
    except Exception as error:
        if not is_refusal(error):
            raise
    samples = max(map(len, arrays))
    if samples == 1:
        return failed_sample()
    parts = [
        isolate_refusals(function, [take_rows(x, group) for x in arrays], is_refusal, failed_sample)
        for group in np.array_split(np.arange(samples), min(samples, _GROUPS))
    ]
    return list(map(np.concatenate, zip(*parts, strict=True)))


def regular_stand_in(x: Tensor) -> Tensor:
    """Values that can be factored, in place of a batch whose results are all dropped. `x` gets no gradient."""
    shape = tuple(x.shape[1:])
    values = np.random.default_rng(0).uniform(size=shape)
    if len(shape) >= 2:
        # A dominant diagonal makes a matrix regular and positive definite.
        values += max(shape[-2:]) * np.eye(*shape[-2:])
    nowhere = ops.astype(ops.zeros_like(x), "bool")
    return ops.where(nowhere, x, ops.asarray(values, x))
