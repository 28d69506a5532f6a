"""Runs of splines and matrices, which the host does in one kernel and a framework records as one operation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from karush.core.arrays import Tensor
from karush.core.dispatch import backend_of
from karush.core.kernels import Kernel
from karush.toolkit.jit.heap import keep_the_heap

_SMALLEST_COMPILED = 2048
"""Fewer entries than this do not repay the loading of Numba."""


class Step(NamedTuple):
    """Splines that move all but the `kept` first columns, given those and the context. With None, it is a matrix.

    `weights` counts the step's arrays: a matrix and a bias for each layer of its conditioner, or else one.
    One that `is_affine` scales and shifts those columns instead.
    """

    kept: int | None
    weights: int
    is_affine: bool = False


def with_weights(steps: Sequence[Step], weights: Sequence[Tensor]) -> Iterator[tuple[Step, Sequence[Tensor]]]:
    """Each step, and its share of the `weights`."""
    start = 0
    for step in steps:
        yield step, weights[start : start + step.weights]
        start += step.weights


def run_steps(
    steps: Sequence[Step],
    inputs: Sequence[Tensor],
    inverse: bool,
    formula: Callable[..., Sequence[Tensor]],
    pullback: Callable[..., Sequence[Tensor]] | None = None,
) -> Sequence[Tensor]:
    """`formula(*inputs)`, which takes the `steps` on columns of shape (features, n), a context and all the weights."""
    keep_the_heap()
    forward = partial(_compiled, "forward", steps, inverse)
    if backend := backend_of(inputs[0]):
        backward, pullback = (None, None) if inverse else (partial(_compiled, "backward", steps), pullback)
        return backend.run_kernel(Kernel(formula, forward, backward, pullback, (*steps, inverse)), *inputs)
    return formula(*inputs) if inputs[0].size < _SMALLEST_COMPILED else forward(inputs, False)[0]


def _compiled(name: str, *arguments: Any) -> Any:
    # Imported late, because Numba is slow to load and a few rows never need it.
    import karush.plugins.flows.kernels.fused_host as kernel

    return getattr(kernel, name)(*arguments)
