"""Flows in sequence."""

from collections.abc import Sequence
from typing import Self

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.flow import Flow
from karush.plugins.flows.layers import Bijector, map_columns
from karush.plugins.flows.linear import LULinear, lu_matrices
from karush.plugins.models.inputs import in_blocks


class Chain(Bijector):
    """Applies `layers` in order on the way to the latent space. Each is given the context."""

    def __init__(self, layers: Sequence[Flow]) -> None:
        self.layers = list(layers)
        if not self.layers or not all(isinstance(layer, Flow) for layer in self.layers):
            raise InputError(f"A chain needs a list of one or more flows, but got {layers!r}.")
        if len(set(widths := [layer.features for layer in self.layers])) > 1:
            raise InputError(f"The layers of a chain need the same number of features, but got {widths}.")
        super().__init__(widths[0])

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        layers = self.layers[::-1] if inverse else self.layers
        linear = [layer for layer in layers if type(layer) is LULinear]
        matrices, total = lu_matrices(linear, columns, inverse) if linear else ([], None)
        for layer in layers:
            if type(layer) is LULinear:
                columns = matrices.pop(0) @ columns
                continue
            columns, log_det = map_columns(layer, columns, context, inverse)
            total = log_det if total is None else total + log_det
        return columns, ops.broadcast_to(total, ops.shape(columns)[1:]) if len(linear) == len(layers) else total

    def prepare(self, x: Array, context: Array | None = None) -> Self:
        """Prepare each layer on what the layers before it make of `x`."""
        needy = [place for place, layer in enumerate(self.layers) if type(layer).prepare is not Flow.prepare]
        for layer in self.layers[: max(needy, default=-1) + 1]:
            x = in_blocks(layer.prepare(x, context).to_latent, x, context)[0]
        return self
