"""Flows in sequence. The usual chain, of LU layers and couplings, runs as one fused operation."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import Self

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.flow import Flow
from karush.plugins.flows.bijectors.base import Bijector
from karush.plugins.flows.bijectors.layers import SplineCoupling, move_columns
from karush.plugins.flows.bijectors.linear import LULinear, lu_matrices
from karush.plugins.flows.kernels.fused import FusedLayer, LayerKind, run_fused, split_weights
from karush.toolkit.data import map_in_blocks


class Chain(Bijector):
    """The composition z = f_k(... f_1(x)), whose log-determinant is the sum of its layers'.

    Args:
        layers: Flows of one width, in their order on the way to the latent space. Each is given the context.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> chain = flows.Chain([flows.Permutation(2), flows.AffineCoupling(2)]).on_host()
        >>> chain.to_latent(np.array([[1.0, 2.0]]))[0]
        array([[2., 1.]])
    """

    def __init__(self, layers: Sequence[Flow]) -> None:
        self.layers = list(layers)
        if not self.layers or not all(isinstance(layer, Flow) for layer in self.layers):
            raise InputError(f"A chain needs a list of one or more flows, but got {layers!r}.")
        widths = [layer.features for layer in self.layers]
        if len(set(widths)) > 1:
            raise InputError(f"The layers of a chain need the same number of features, but got {widths}.")
        super().__init__(widths[0])
        self.context = max(layer.context for layer in self.layers)

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        layers = self.layers[::-1] if inverse else self.layers
        fused = [layer.fused_layer() if isinstance(layer, Bijector) else None for layer in layers]
        fusable = [layer for layer, form in zip(layers, fused, strict=True) if form is not None]
        linear = [layer for layer in fusable if isinstance(layer, LULinear)]
        couplings = [layer for layer in fusable if isinstance(layer, SplineCoupling)]
        matrices, total = lu_matrices(linear, columns, inverse)
        if len(linear) + len(couplings) == len(layers) and len({layer.context for layer in couplings}) == 1:
            forms = [form for form in fused if form is not None]
            weights: list[Tensor] = []
            for layer in layers:
                weights += layer.fused_weights(columns) if isinstance(layer, SplineCoupling) else [matrices.pop(0)]
            inputs = (columns, couplings[0].context_columns(context, columns), *weights)
            columns, log_det = run_fused(forms, inputs, inverse, partial(_fused_formula, forms, inverse))
            return columns, log_det + total
        total = total + ops.zeros(ops.shape(columns)[1:], columns)
        for layer, form in zip(layers, fused, strict=True):
            if form is not None and form.kind is LayerKind.LINEAR:
                columns = matrices.pop(0) @ columns
            else:
                columns, log_det = layer.map_columns(columns, context, inverse)
                total = total + log_det
        return columns, total

    @property
    def needs_preparation(self) -> bool:
        return any(layer.needs_preparation for layer in self.layers)

    def prepare(self, x: Array, context: Array | None = None) -> Self:
        """Prepare each layer on what the layers before it make of `x`."""
        for position, layer in enumerate(self.layers):
            if not any(later.needs_preparation for later in self.layers[position:]):
                break
            x = map_in_blocks(layer.prepare(x, context).to_latent, x, context)[0]
        return self


def _fused_formula(
    layers: Sequence[FusedLayer], inverse: bool, columns: Tensor, context: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    """What the fused kernel computes, in tensor operations."""
    log_dets = []
    for layer, own_weights in split_weights(layers, weights):
        if layer.kind is LayerKind.LINEAR:
            columns = own_weights[0] @ columns
            continue
        kept, moving = ops.split(columns, (layer.kept, columns.shape[0] - layer.kept))
        moved, log_det = move_columns(layer.kind, moving, ops.concat([kept, context]), own_weights, inverse)
        columns = ops.concat([kept, moved])
        log_dets.append(log_det)
    return columns, reduce(add, log_dets)
