"""The objective of a `DeclarativeNode` at its answer, which is the value function of its problem.

It is evaluated on the host, by a trace that is kept. Mapping the recording over the batch in the framework costs more
than a small solve, so only a backward pass that reaches the objective does that.
"""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.toolkit.nodes import Recording


def objective_at(terms: Recording, shared: tuple[bool, ...], u: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Each sample's objective, differentiable in u (samples, variables) and in the captured values and inputs."""
    backend = terms.backend

    def evaluate(u: Array, *inputs: Array) -> list[Array]:
        if not len(u):
            return [np.zeros(0)]
        return terms.on_host(_objective, shared, inputs, [()], varying=1)(u)

    def of_batch(*batch: Tensor) -> Tensor:
        return terms.map_samples(lambda *sample: _objective(terms, *sample)[0], (False, *shared), *batch)

    def pullback(_: Tensor, cotangent: Tensor, saved: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        gradients = backend.vjp(of_batch, saved, cotangent)
        return [gradients[index] for index in wanted]

    arguments = [u, *inputs]
    (value,) = backend.host_call(evaluate, list(map(ops.stop_gradient, arguments)), [((u.shape[0],), "float64")])
    return backend.with_pullback(value, arguments, pullback, [])


def _objective(terms: Recording, u: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [terms.run(*inputs, u)[0][0]]
