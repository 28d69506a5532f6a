"""A user's recorded problem, with the batched derivatives that solving and differentiating it need.

The recording `terms` gives one vector: the objective, and then the constraints. The Lagrangian is its product with the
weights (1, multipliers). So one gradient in (u, weights) holds every first-order quantity, and that gradient's
Jacobian in u holds the Hessian of the Lagrangian, the gradient of the objective and the constraints' Jacobian.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.node_solver import Expansion, NodeProblem, take_rows
from karush.toolkit.nodes import Equation, Recording, solve_tight_rows

_BISECTION_GROUPS = 4
"""A batch that the framework refuses is split into this many, to find the samples at fault."""


def _lagrangian(terms: Recording, inputs: Sequence[Tensor], u: Tensor, weights: Tensor) -> Tensor:
    return ops.sum(weights * terms.run(*inputs, u)[0])


def _derivatives(terms: Recording, u: Tensor, weights: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The gradient of the Lagrangian, the objective and the constraints in one vector, and its Jacobian."""

    def gradient(u: Tensor) -> Tensor:
        return ops.concat(terms.backend.vjp(partial(_lagrangian, terms, inputs), [u, weights], ops.ones((), u)))

    return list(terms.backend.linearize(gradient, u))


@lru_cache(128)
def kkt_equation(terms: Recording, size: int, shared: tuple[bool, ...]) -> Equation:
    """The gradient of the Lagrangian in z, which is u and the multipliers, is zero. It is kept to be traced once."""

    def lagrangian(z: Tensor, *inputs: Tensor) -> Tensor:
        weights = ops.concat([ops.ones((1,), z), z[size:]])
        return _lagrangian(terms, inputs, z[:size], weights)

    def residual(z: Tensor, *inputs: Tensor) -> Tensor:
        def total(z: Tensor) -> Tensor:
            return ops.sum(terms.map_samples(lagrangian, (False, *shared), z, *inputs))

        return terms.backend.vjp(total, [z], ops.ones((), z))[0]

    return Equation(terms.backend, residual, solve_tight_rows).with_traced_vjp()


@attrs.frozen(eq=False)
class RecordedProblem(NodeProblem):
    """The batch of problems that a `DeclarativeNode` hands to its solver."""

    terms: Recording
    inputs: Sequence[Array]
    """The captured values, and then the node's inputs."""
    shared: Sequence[bool]
    padded: bool = False
    """Subsets come in every size, and each size would need a trace of its own, so they are padded to a power of 4."""

    def take(self, samples: Array) -> Self:
        return self.narrow(samples, inputs=[take_rows(x, samples) for x in self.inputs], padded=True)

    def evaluate(self, u: Array, multipliers: Array) -> Expansion:
        try:
            return self._evaluate_together(u, multipliers)
        except Exception as error:
            if not self.terms.backend.cannot_factor(error):
                raise
        # A step may leave the domain of a factorisation. That is a NaN for one sample, as with a logarithm.
        if len(u) == 1:
            size = u.shape[1]
            shapes = (), (size,), (self.constraints,), (self.constraints, size), (size, size)
            return Expansion(*(np.full((1, *shape), np.nan) for shape in shapes))
        groups = np.array_split(np.arange(len(u)), min(len(u), _BISECTION_GROUPS))
        parts = [self.take(group).expand(u[group], multipliers[group]).arrays for group in groups]
        return Expansion(*map(np.concatenate, zip(*parts, strict=True)))

    def _evaluate_together(self, u: Array, multipliers: Array) -> Expansion:
        samples, size = u.shape
        weights = np.ones((samples, 1 + self.constraints))
        weights[:, 1:] = multipliers
        if self.padded:
            u = u[self._padded_rows]
            weights = weights[self._padded_rows]
        values, slopes = self._derivatives_at(u, weights)
        return Expansion(
            objective=values[:samples, size].copy(),
            gradient=slopes[:samples, size].copy(),
            constraints=values[:samples, size + 1 :].copy(),
            jacobian=slopes[:samples, size + 1 :].copy(),
            hessian=slopes[:samples, :size].copy(),
        )

    @cached_property
    def _padded_rows(self) -> Array:
        samples = len(self.start)
        length = 4 ** math.ceil(math.log2(samples) / 2) if self.padded else samples
        return np.arange(length) % samples

    @cached_property
    def _derivatives_at(self) -> Callable[..., list[Array]]:
        inputs = [
            x if shared and len(x) == 1 else x[self._padded_rows % len(x)]
            for x, shared in zip(self.inputs, self.shared, strict=True)
        ]
        return self.terms.on_host(_derivatives, self.shared, inputs, varying=2)
