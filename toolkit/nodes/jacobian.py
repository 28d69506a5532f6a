"""A node's whole Jacobian, from one solve and a backward pass for each entry of its value."""

import math
from collections.abc import Callable
from typing import Any

from karush.core import ops
from karush.core.arrays import Tensor
from karush.toolkit.nodes.batching import Batch


def jacobian(call: Callable[[Batch], Any], batch: Batch, name: str) -> Any:
    """Of `call(batch)` in one input. Each sample gets its own copy of a shared input."""
    position = batch.names.index(name)
    backend, sample = batch.backend, batch.sample_shapes[position]
    count = math.prod(batch.shape)
    shapes: list[Any] = []
    x = ops.broadcast_to(ops.astype(batch.inputs[position], "float64"), (count, *sample))

    def summed(x: Tensor) -> Tensor:
        # A sample's value depends on no other sample, so the sum over the batch loses nothing.
        value = call(batch.replaced(name, x))
        parts = value if isinstance(value, tuple) else (value,)
        shapes[:] = isinstance(value, tuple), *(tuple(part.shape[1:]) for part in parts)
        return ops.concat([ops.reshape(ops.sum(part, 0), (-1,)) for part in parts])

    rows = ops.permute_dims(backend.linearize(summed, x)[1], (1, 0, *range(2, len(sample) + 2)))
    is_tuple, *parts = shapes
    blocks = ops.split(rows, [math.prod(shape) for shape in parts], 1)
    results = [batch.restore(ops.reshape(x, (count, *shape, *sample))) for x, shape in zip(blocks, parts, strict=True)]
    return tuple(results) if is_tuple else results[0]
