"""A user's function of one sample, recorded so that it can be batched, differentiated and traced.

The function is recorded afresh at each call of a node. Whatever it captured becomes an input, which has a gradient,
and traces are cached by the recorded operations. So a changed attribute can never meet a stale trace.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.toolkit.nodes.batching import NodeBatch, Shape
from karush.toolkit.nodes.refusals import isolate_refusals

_EVALUATIONS_BEFORE_TRACING = 16
"""A trace costs about as much as this many plain evaluations."""


@attrs.frozen(cache_hash=True)
class Recording:
    """A function `run(captured, *inputs)` of one sample, which stands for every other with the same key."""

    backend: Backend
    key: Hashable
    run: Callable[..., list[Tensor]] = attrs.field(eq=False)

    def map_samples(self, function: Callable[..., Tensor], shared: Sequence[bool], *batch: Tensor) -> Tensor:
        """Map a function of one sample over a batch, in which the `shared` tensors have one row."""
        fixed = {index: x[0] for index, x in enumerate(batch) if shared[index]}
        mapped = [x for index, x in enumerate(batch) if index not in fixed]

        def of_sample(*rows: Tensor) -> Tensor:
            remaining = iter(rows)
            return function(*(fixed[index] if index in fixed else next(remaining) for index in range(len(batch))))

        if not mapped:
            return [ops.expand_dims(x, 0) for x in of_sample()]
        return self.backend.vmap(of_sample)(*mapped)

    def on_host(
        self,
        function: Callable[..., list[Tensor]],
        shared: Sequence[bool],
        inputs: Sequence[Array],
        shapes: Sequence[Shape],
        varying: int = 0,
    ) -> Callable[..., list[Array]]:
        """`function(self, *sample)` for a batch in NumPy. Each call gives `varying` arrays, which precede `inputs`.

        `function` must capture nothing, because its traces are kept. `shapes` are those of its results, which are NaN
        for a sample with a matrix that cannot be factored.
        """
        # A transform may have given rows to an input that the call saw as shared.
        still_shared = [flag and len(array) == 1 for flag, array in zip(shared, inputs, strict=True)]
        batched = _batched(self, function, (*[False] * varying, *still_shared))

        def failed_sample() -> list[Array]:
            return [np.full((1, *shape), np.nan) for shape in shapes]

        return lambda *arrays: isolate_refusals(batched, (*arrays, *inputs), self.backend.cannot_factor, failed_sample)


def record(
    batch: NodeBatch, function: Callable[..., list[Tensor]], sample: Sequence[Tensor]
) -> tuple[Recording, Tensor]:
    """The recording of `function(*sample)`, and what it captured as one shared row."""
    try:
        program = batch.backend.record(function, sample)
    except (TypeError, IndexError, RuntimeError) as error:
        if batch.integral:
            error.add_note(
                f"A node's methods get {batch.integral[0]!r} as floats. "
                "For an index write ops.astype(x, 'int64'), and for a mask x > 0."
            )
        raise
    return Recording(batch.backend, program.key, program.run), ops.expand_dims(program.captured, 0)


def example_inputs(batch: NodeBatch) -> list[Tensor]:
    """One sample to record a function on. Any values serve: these are the first sample's, or zeros if there is none."""
    return [ops.sum(ops.astype(ops.stop_gradient(x[:1]), "float64"), 0) for x in batch.inputs]


def replay(recording: Recording, *sample: Tensor) -> list[Tensor]:
    """The recorded function itself, in the form that `on_host` takes."""
    return recording.run(*sample)


@lru_cache(128)
def _batched(
    recording: Recording, function: Callable[..., list[Tensor]], shared: tuple[bool, ...]
) -> Callable[..., list[Array]]:
    def of_batch(*batch: Tensor) -> Tensor:
        return recording.map_samples(partial(function, recording), shared, *batch)

    return recording.backend.trace(of_batch, _EVALUATIONS_BEFORE_TRACING)
