"""Runs a sequence of linear and coupling layers as one operation, so that a framework dispatches and records only one.

This file describes such a sequence, and hands it to the backend as a `Kernel`. On the CPU the backend calls the
compiled code in `fused_host`, and anywhere else the formula in tensor operations.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from karush.core.arrays import Array, Tensor
from karush.core.dispatch import backend_of
from karush.core.kernels import Kernel

_MIN_COMPILED_CELLS = 2048
"""Fewer NumPy entries than this do not repay the loading of Numba."""


class LayerKind(enum.Enum):
    LINEAR = enum.auto()
    SPLINE = enum.auto()
    AFFINE = enum.auto()


class FusedLayer(NamedTuple):
    """A matrix, or a coupling that moves all but the `kept` first columns, given those and the context."""

    kind: LayerKind
    kept: int
    weight_count: int
    """How many arrays it takes: its matrix, or a matrix and a bias for each layer of its conditioner."""


def split_weights(
    layers: Sequence[FusedLayer], weights: Sequence[Tensor]
) -> Iterator[tuple[FusedLayer, Sequence[Tensor]]]:
    """Each layer, and its share of the `weights`."""
    start = 0
    for layer in layers:
        yield layer, weights[start : start + layer.weight_count]
        start += layer.weight_count


def run_fused(
    layers: Sequence[FusedLayer],
    inputs: Sequence[Tensor],
    inverse: bool,
    formula: Callable[..., Sequence[Tensor]],
    pullback: Callable[..., Sequence[Tensor]] | None = None,
) -> Sequence[Tensor]:
    """The new columns, (features, n), and the couplings' log-determinant, (n,).

    Args:
        layers: In the order in which they act. At least one is a coupling.
        inputs: The columns, (features, n), the context, (width, n), and then all the layers' weights.
        inverse: Whether the couplings run backwards. Matrices are applied as they are.
        formula: The same map in tensor operations, called as `formula(*inputs)`.
        pullback: The gradients of the forward formula, if they are faster than autodiff's.
    """
    forward = partial(_compiled_forward, layers, inverse)
    backend = backend_of(inputs[0])
    if backend is None:
        return formula(*inputs) if inputs[0].size < _MIN_COMPILED_CELLS else forward(inputs, False)[0]
    key = (*layers, inverse)
    if inverse:
        return backend.run_kernel(Kernel(formula, forward, key=key), *inputs)
    return backend.run_kernel(Kernel(formula, forward, partial(_compiled_backward, layers), pullback, key), *inputs)


# These two import late, because Numba is slow to load and a few rows never need it.


def _compiled_forward(
    layers: Sequence[FusedLayer], inverse: bool, inputs: Sequence[Array], keep: bool
) -> tuple[list[Array], list[Array]]:
    from karush.plugins.flows.kernels.fused_host import forward

    return forward(layers, inverse, inputs, keep)


def _compiled_backward(
    layers: Sequence[FusedLayer], inputs: Sequence[Array], saved: Sequence[Array], gradients: Sequence[Array]
) -> list[Array]:
    from karush.plugins.flows.kernels.fused_host import backward

    return backward(layers, inputs, saved, gradients)
