"""The implicit derivative: Gould, Hartley and Campbell, "Deep declarative networks" (2019).

Where F(z, x) = 0 and K = dF/dz, a cotangent g of z pulls back to -(dF/dx)ᵀ w with Kᵀ w = g. That w is again the root
of an equation, whose matrix is Kᵀ, so the same rule gives derivatives of every order from one inverse of K.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.backend import Backend
from karush.core.derivatives import Pullback

LinearSolve: TypeAlias = Callable[[Sequence[Tensor], Tensor, bool], Tensor]
"""From the factors of K, a right side and whether to transpose K, to the solution."""


@attrs.frozen
class Equation:
    """`residual(z, *inputs) = 0`, for a batch with z of the shape (samples, unknowns).

    Attributes:
        backend: The framework of the tensors.
        residual: F, written in `karush.ops`.
        solve: From the factors of K, a right side and whether to transpose K, to the solution. It is never
            differentiated, so it may call the host.
        sensitivities: From z, w, the inputs and the positions wanted to (dF/dx)ᵀ w, where that is faster than autodiff.
        on_host: The whole backward pass in compiled code, where there is one.

    Example:
        >>> import karush as ks
        >>> backend = ks.get_backend()
        >>> equation = Equation(backend, lambda z, x: z * z - x, solve_by_inverse)
        >>> def square_root(x):  # At x = 4, where z = 2 and K = 2 z = 4.
        ...     return equation.root(backend.tensor([[2.0]]), [backend.tensor([[[0.25]]])], [x])
        >>> (gradient,) = backend.vjp(square_root, [backend.tensor([[4.0]])], backend.tensor([[1.0]]))
        >>> ks.ops.to_numpy(gradient).tolist()
        [[0.25]]
    """

    backend: Backend
    residual: Callable[..., Tensor]
    solve: LinearSolve
    sensitivities: Callable[[Tensor, Tensor, Sequence[Tensor], Sequence[int]], Sequence[Tensor]] | None = None
    on_host: Pullback | None = None

    def root(self, z: Tensor, factors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """The known root `z` as a differentiable function of `inputs`."""
        count = len(inputs)

        def pullback(z: Tensor, cotangent: Tensor, saved: Sequence[Tensor], wanted: Sequence[int]) -> Sequence[Tensor]:
            inputs = saved[:count]
            factors = saved[count:]
            w = self.solve(factors, -cotangent, True)
            w = self._adjoint().root(w, factors, [z, cotangent, *inputs])
            return (self.sensitivities or self._input_vjp)(z, w, inputs, wanted)

        return self.backend.with_pullback(z, inputs, pullback, factors, self.on_host)

    def with_traced_vjp(self) -> "Equation":
        """The same equation with a faster backward pass. It must capture nothing, and be kept for reuse."""

        @cache
        def traced_vjp(wanted: tuple[int, ...]) -> Callable[..., Sequence[Tensor]]:
            return self.backend.trace(lambda z, w, *inputs: self._input_vjp(z, w, inputs, wanted), 1)

        def sensitivities(z: Tensor, w: Tensor, inputs: Sequence[Tensor], wanted: Sequence[int]) -> Sequence[Tensor]:
            try:
                return traced_vjp(tuple(wanted))(z, w, *inputs)
            except Exception as error:
                if not self.backend.cannot_factor(error):
                    raise
            # Masking had no good sample to put in place of the failed ones. It drops these gradients.
            return [ops.ones_like(inputs[index]) * np.nan for index in wanted]

        return attrs.evolve(self, sensitivities=sensitivities)

    def _input_vjp(self, z: Tensor, w: Tensor, inputs: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        def residual(*chosen: Tensor) -> Tensor:
            replaced = dict(zip(wanted, chosen, strict=True))
            return self.residual(z, *(replaced.get(index, x) for index, x in enumerate(inputs)))

        return self.backend.vjp(residual, [inputs[index] for index in wanted], w)

    def _adjoint(self) -> "Equation":
        """Kᵀ w + g = 0."""

        def residual(w: Tensor, z: Tensor, cotangent: Tensor, *inputs: Tensor) -> Tensor:
            return self.backend.vjp(lambda z: self.residual(z, *inputs), [z], w)[0] + cotangent

        def solve(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
            return self.solve(factors, right, not transpose)

        return Equation(self.backend, residual, solve)


def vecmat(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row times its matrix, or times the one that they share.

    Args:
        rows: (samples, n).
        matrices: (samples, n, m), or (1, n, m).

    Example:
        >>> import numpy as np
        >>> vecmat(np.array([[1.0, 2.0], [0.0, 1.0]]), np.array([[[1.0], [10.0]]])).tolist()
        [[21.0], [10.0]]
    """
    if matrices.shape[0] == 1:
        return ops.matmul(rows, matrices[0])
    if isinstance(rows, np.ndarray):
        return (rows[:, None] @ matrices)[:, 0]
    return ops.squeeze(ops.matmul(ops.expand_dims(rows, 1), matrices), 1)


def sum_if_shared(gradient: Tensor, x: Tensor) -> Tensor:
    """An input that all samples share gets the sum of their gradients."""
    return ops.sum(gradient, 0, keepdims=True) if x.shape[0] == 1 else gradient


def solve_by_inverse(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    """An `Equation.solve` whose one factor is the inverse of K.

    Args:
        factors: The inverses, (samples, n, n) or (1, n, n), as the only entry.
        right: (samples, n).
        transpose: Whether to solve with Kᵀ.
    """
    inverse = factors[0] if transpose else ops.matrix_transpose(factors[0])
    return vecmat(right, inverse)


def solve_tight_rows(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    """An `Equation.solve` for a symmetric inverse that leaves out the slack constraints, whose multipliers stay 0.

    The factors are the inverse, the place in z of each of its rows, and for each entry of z one more than its row in
    the inverse, or 0 if it is left out.
    """
    inverse, rows, places = factors
    solution = vecmat(ops.take_along_axis(right, rows), inverse)
    return ops.take_along_axis(ops.concat([ops.zeros_like(right[:, :1]), solution], -1), places)
