"""The implicit derivative: Gould, Hartley and Campbell, "Deep declarative networks" (2019).

Where F(z, x) = 0 and K = dF/dz, a cotangent g of z pulls back to -(dF/dx)ᵀ w with Kᵀ w = g. That w is again the root
of an equation, whose matrix is Kᵀ, so the same rule gives derivatives of every order from one inverse of K.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.backend import Backend
from karush.core.derivatives import Pullback

Solve = Callable[[Sequence[Tensor], Tensor, bool], Tensor]
"""From the factors of K, a right side and whether to transpose K, to the solution."""


@attrs.frozen
class Equation:
    """`residual(z, *inputs) = 0`, for a batch with z of the shape (samples, unknowns)."""

    backend: Backend
    residual: Callable[..., Tensor]
    solve: Solve
    sensitivities: Callable[[Tensor, Tensor, Sequence[Tensor], Sequence[int]], Sequence[Tensor]] | None = None
    """From z, w, the inputs and the positions wanted to (dF/dx)ᵀ w, where that is faster than autodiff."""
    on_host: Pullback | None = None
    """The whole backward pass in compiled code, where there is one."""

    def root(self, z: Tensor, factors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """The known root `z` as a differentiable function of `inputs`."""
        count = len(inputs)

        def pullback(z: Tensor, cotangent: Tensor, saved: Sequence[Tensor], wanted: Sequence[int]) -> Sequence[Tensor]:
            inputs, factors = saved[:count], saved[count:]
            w = self._adjoint().root(self.solve(factors, -cotangent, True), factors, [z, cotangent, *inputs])
            return (self.sensitivities or self._pull)(z, w, inputs, wanted)

        return self.backend.with_pullback(z, inputs, pullback, factors, self.on_host)

    def traced(self) -> "Equation":
        """The same equation with a faster backward pass. It must capture nothing, and be kept for reuse."""

        @cache
        def pull(wanted: tuple[int, ...]) -> Callable[..., Any]:
            return self.backend.trace(lambda z, w, *inputs: self._pull(z, w, inputs, wanted), 1)

        return attrs.evolve(self, sensitivities=lambda z, w, inputs, wanted: pull(tuple(wanted))(z, w, *inputs))

    def _pull(self, z: Tensor, w: Tensor, inputs: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        def residual(*chosen: Tensor) -> Tensor:
            replaced = dict(zip(wanted, chosen, strict=True))
            return self.residual(z, *(replaced.get(index, x) for index, x in enumerate(inputs)))

        return self.backend.vjp(residual, [inputs[index] for index in wanted], w)

    def _adjoint(self) -> "Equation":
        def residual(w: Tensor, z: Tensor, cotangent: Tensor, *inputs: Tensor) -> Tensor:
            return self.backend.vjp(lambda z: self.residual(z, *inputs), [z], w)[0] + cotangent

        return Equation(self.backend, residual, lambda factors, right, flip: self.solve(factors, right, not flip))


def times(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row times its matrix, or times the one that they share."""
    if matrices.shape[0] == 1:
        return ops.matmul(rows, matrices[0])
    if isinstance(rows, np.ndarray):
        return (rows[:, None] @ matrices)[:, 0]
    return ops.squeeze(ops.matmul(ops.expand_dims(rows, 1), matrices), 1)


def summed_like(gradient: Tensor, x: Tensor) -> Tensor:
    """An input that all samples share gets the sum of their gradients."""
    return ops.sum(gradient, 0, keepdims=True) if x.shape[0] == 1 else gradient


def solve_by_inverse(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    inverse = factors[0] if transpose else ops.matrix_transpose(factors[0])
    return times(right, inverse)


def solve_tight_rows(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    """For a symmetric inverse that leaves out the slack constraints, whose multipliers stay at zero."""
    inverse, rows, places = factors
    solution = times(ops.take_along_axis(right, rows), inverse)
    return ops.take_along_axis(ops.concat([ops.zeros_like(right[:, :1]), solution], -1), places)
