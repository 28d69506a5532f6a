"""A node's whole Jacobian, from one solve and a backward pass for each entry of its value."""

import math
from collections.abc import Callable

from karush.core import ops
from karush.core.arrays import Tensor
from karush.toolkit.nodes.batching import NodeBatch, Shape


def jacobian(call: Callable[[NodeBatch], Tensor], batch: NodeBatch, name: str) -> Tensor | tuple[Tensor, ...]:
    """The Jacobian of `call(batch)` in one input. Each sample gets its own copy of a shared input."""
    position = batch.names.index(name)
    input_shape = batch.sample_shapes[position]
    samples = math.prod(batch.shape)
    x = ops.broadcast_to(ops.astype(batch.inputs[position], "float64"), (samples, *input_shape))
    value_shapes: list[Shape] = []
    is_tuple = False

    def sum_over_samples(x: Tensor) -> Tensor:
        # A sample's value depends on no other sample, so the sum over the batch loses nothing.
        nonlocal value_shapes, is_tuple
        value = call(batch.with_input(name, x))
        is_tuple = isinstance(value, tuple)
        parts = value if is_tuple else (value,)
        value_shapes = [tuple(part.shape[1:]) for part in parts]
        return ops.concat([ops.reshape(ops.sum(part, 0), (-1,)) for part in parts])

    _, by_entry = batch.backend.linearize(sum_over_samples, x)
    by_sample = ops.permute_dims(by_entry, (1, 0, *range(2, len(input_shape) + 2)))
    blocks = ops.split(by_sample, [math.prod(shape) for shape in value_shapes], 1)
    results = [
        batch.restore(ops.reshape(block, (samples, *shape, *input_shape)))
        for block, shape in zip(blocks, value_shapes, strict=True)
    ]
    return tuple(results) if is_tuple else results[0]
