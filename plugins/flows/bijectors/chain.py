"""Flows in sequence."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import Self

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.flow import Flow
from karush.plugins.flows.bijectors import affine
from karush.plugins.flows.bijectors.layers import Bijector, SplineCoupling, map_columns
from karush.plugins.flows.bijectors.linear import LULinear, lu_matrices
from karush.plugins.flows.bijectors.spline import spline
from karush.plugins.flows.kernels.fused import Step, run_steps, with_weights
from karush.toolkit.data.inputs import in_blocks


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
        matrices, total = lu_matrices(linear, columns, inverse) if linear else ([], 0.0)
        couplings = [layer for layer in layers if isinstance(layer, SplineCoupling) and layer.is_step]
        if len(linear) + len(couplings) == len(layers) and len({layer.context for layer in couplings}) == 1:
            given = couplings[0].context_columns(context, columns)
            columns, log_det = _as_steps(layers, matrices, columns, given, inverse)
            return columns, log_det + total
        total = total + ops.zeros(ops.shape(columns)[1:], columns)
        for layer in layers:
            if type(layer) is LULinear:
                columns = matrices.pop(0) @ columns
            else:
                columns, log_det = map_columns(layer, columns, context, inverse)
                total = total + log_det
        return columns, total

    def prepare(self, x: Array, context: Array | None = None) -> Self:
        """Prepare each layer on what the layers before it make of `x`."""
        needy = [place for place, layer in enumerate(self.layers) if type(layer).prepare is not Flow.prepare]
        for layer in self.layers[: max(needy, default=-1) + 1]:
            x = in_blocks(layer.prepare(x, context).to_latent, x, context)[0]
        return self


def _as_steps(
    layers: Sequence[Flow], matrices: list[Tensor], columns: Tensor, context: Tensor, inverse: bool
) -> Sequence[Tensor]:
    """The usual chain, of LU layers with these `matrices` and of couplings, as one operation."""
    steps, weights = [], []
    for layer in layers:
        step, own = layer.as_step(columns) if isinstance(layer, SplineCoupling) else (Step(None, 1), [matrices.pop(0)])
        steps.append(step)
        weights += own
    return run_steps(steps, (columns, context, *weights), inverse, partial(_take_steps, steps, inverse))


def _take_steps(
    steps: Sequence[Step], inverse: bool, columns: Tensor, context: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    log_dets = []
    for (kept, _, is_affine), own in with_weights(steps, weights):
        if kept is None:
            columns = own[0] @ columns
            continue
        staying, moving = ops.split(columns, (kept, columns.shape[0] - kept))
        move = affine.formula if is_affine else spline
        moved, log_det = move(moving, ops.concat([staying, context]), *own, inverse=inverse)
        columns = ops.concat([staying, moved])
        log_dets.append(log_det)
    return columns, reduce(add, log_dets)
