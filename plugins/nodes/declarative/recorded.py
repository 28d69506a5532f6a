"""A user's problem as recorded programs, with the batched derivatives that solving and differentiating it need."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.node_solver import Expansion, NodeProblem, take_rows
from karush.toolkit.nodes.implicit import Equation, solve_tight_rows

_EVALUATIONS_BEFORE_TRACING = 16


@attrs.frozen(cache_hash=True)
class Recording:
    """The `run` of a `Program`, which stands for every other with the same key. It holds no captured value."""

    backend: Backend
    key: Hashable
    run: Callable[..., list[Tensor]] = attrs.field(eq=False)

    def each(self, function: Callable[..., Any], shared: Sequence[bool], *batch: Tensor) -> Any:
        """Map a function of one sample over a batch, in which the `shared` tensors have one row."""
        fixed = {index: x[0] for index, x in enumerate(batch) if shared[index]}

        def sample(*rows: Tensor) -> Any:
            remaining = iter(rows)
            return function(*(fixed[index] if index in fixed else next(remaining) for index in range(len(batch))))

        mapped = [x for index, x in enumerate(batch) if index not in fixed]
        return self.backend.vmap(sample)(*mapped) if mapped else [ops.expand_dims(x, 0) for x in sample()]

    def on_host(
        self, function: Callable[..., Any], shared: Sequence[bool], inputs: Sequence[Array], varying: int = 0
    ) -> Callable[..., list[Array]]:
        """`function(self, *sample)` for a batch in NumPy. Each call gives `varying` arrays, which precede `inputs`."""
        # A transform may have given rows to an input that the call saw as shared.
        flags = (flag and len(array) == 1 for flag, array in zip(shared, inputs, strict=True))
        batched = _batched(self, function, (*[False] * varying, *flags))
        return lambda *arrays: batched(*arrays, *inputs)

    def equation(self, size: int, shared: Sequence[bool]) -> Equation:
        return _kkt_equation(self, size, tuple(shared))


@lru_cache(128)
def _batched(recording: Recording, function: Callable[..., Any], shared: tuple[bool, ...]) -> Callable[..., Any]:
    batched = partial(recording.each, partial(function, recording), shared)
    return recording.backend.trace(lambda *batch: batched(*batch), _EVALUATIONS_BEFORE_TRACING)


def results(recording: Recording, *sample: Tensor) -> list[Tensor]:
    return recording.run(*sample)


def _lagrangian(terms: Recording, inputs: Sequence[Tensor], u: Tensor, weights: Tensor) -> Tensor:
    return ops.sum(weights * terms.run(*inputs, u)[0])


def _derivatives(terms: Recording, u: Tensor, weights: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The gradient of the Lagrangian, the objective and the constraints in one vector, and its Jacobian."""

    def gradient(u: Tensor) -> Tensor:
        return ops.concat(terms.backend.vjp(partial(_lagrangian, terms, inputs), [u, weights], ops.ones((), u)))

    return list(terms.backend.linearize(gradient, u))


@lru_cache(128)
def _kkt_equation(terms: Recording, size: int, shared: tuple[bool, ...]) -> Equation:
    """The gradient of the Lagrangian in u and the multipliers is zero."""

    def lagrangian(z: Tensor, *inputs: Tensor) -> Tensor:
        return _lagrangian(terms, inputs, z[:size], ops.concat([ops.ones((1,), z), z[size:]]))

    def residual(z: Tensor, *inputs: Tensor) -> Tensor:
        values = partial(terms.each, lagrangian, (False, *shared))
        return terms.backend.vjp(lambda z: ops.sum(values(z, *inputs)), [z], ops.ones((), z))[0]

    return Equation(terms.backend, residual, solve_tight_rows).traced()


@attrs.frozen(eq=False)
class RecordedProblem(NodeProblem):
    terms: Recording
    inputs: Sequence[Array]
    """The captured values, and then the node's inputs."""
    shared: Sequence[bool]
    padded: bool = False

    def take(self, samples: Array) -> Self:
        return self._narrowed(samples, inputs=[take_rows(x, samples) for x in self.inputs], padded=True)

    @cached_property
    def _rows(self) -> Array:
        """Subsets come in every size, and each size would need a trace of its own, so they are padded."""
        count = len(self.start)
        return np.arange(4 ** math.ceil(math.log2(count) / 2) if self.padded else count) % count

    @cached_property
    def _evaluate(self) -> Callable[..., list[Array]]:
        pairs = zip(self.inputs, self.shared, strict=True)
        inputs = [x if shared and len(x) == 1 else x[self._rows % len(x)] for x, shared in pairs]
        return self.terms.on_host(_derivatives, self.shared, inputs, varying=2)

    def _expand(self, u: Array, multipliers: Array) -> Expansion:
        try:
            return self._expand_all(u, multipliers)
        except Exception as error:
            if not self.terms.backend.cannot_factor(error):
                raise
            # A step may leave the domain of a factorisation. That is a NaN for one sample, as with a logarithm.
            if len(u) == 1:
                size, rows = u.shape[1], self.constraints
                shapes = (), (size,), (rows,), (rows, size), (size, size)
                return Expansion(*(np.full((1, *shape), np.nan) for shape in shapes))
        groups = np.array_split(np.arange(len(u)), min(len(u), 4))
        parts = [self.take(group).expand(u[group], multipliers[group]).arrays for group in groups]
        return Expansion(*map(np.concatenate, zip(*parts, strict=True)))

    def _expand_all(self, u: Array, multipliers: Array) -> Expansion:
        count, size = u.shape
        weights = np.ones((count, 1 + self.constraints))
        weights[:, 1:] = multipliers
        point = (u[self._rows], weights[self._rows]) if self.padded else (u, weights)
        values, slopes = self._evaluate(*point)
        first, second = values[:count, size:], slopes[:count]
        parts = first[:, 0], second[:, size], first[:, 1:], second[:, size + 1 :], second[:, :size]
        return Expansion(*[part.copy() for part in parts])
