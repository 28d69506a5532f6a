"""A node that the user states as a fixed point, u = g(x, u): Bai, Kolter and Koltun, "Deep equilibrium models" (2019).

It is the root of F = g - u, which Anderson acceleration finds from values of g alone. The implicit derivative needs
solves with K = dF/du. GMRES does those with vector-Jacobian products, so no Jacobian is built and no iteration is kept.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, SolveError, check_positive
from karush.core.node import Status
from karush.plugins.nodes.declarative.layout import Layout, Unknowns
from karush.plugins.nodes.declarative.root import RecordedSystem, Root, RootMethod, dense_method
from karush.plugins.nodes.solvers.anderson import accelerate
from karush.plugins.nodes.solvers.gmres import KrylovSolution, solve_by_gmres
from karush.toolkit.nodes import Recording, Roots, root_equation

_Product: TypeAlias = Callable[..., list[Tensor]]
"""`_vjp` or `_jvp`."""
_Size: TypeAlias = Callable[[Array], Array]

_MAX_DENSE_SIZE = 32
"""Up to here the Jacobian costs less than the products of a Krylov solve, and lets Newton's method finish the job."""
_SIZE_OF_ZERO = 1e-8
"""A fixed point at zero has no size to be measured against, so it gets this share of the first step's."""
_AMPLIFICATION = 1e4
"""The distance to the fixed point may exceed the tolerance of the residual by this much, as for a rate of 0.9999."""
_ROUGH_SOLVE = 1e-2
"""The tolerance of the solve that estimates that distance."""
_NEWTON_SOLVE = 1e-4
"""The tolerance of the solve for a step of Newton's method, which then gains up to four digits."""
_MAX_NEWTON_STEPS = 20


class FixedPoint(Root):
    """y(x) = the u with u = `step(x, u)` that the iteration reaches from `start(x)`: a deep equilibrium layer.

    The methods see one sample, as those of a `DeclarativeNode` do, and a trainable tensor that they capture gets its
    gradient. Above 32 unknowns no Jacobian is built, so memory grows in proportion to the size of u.

    Args:
        tolerance: The largest entry of step(x, u) - u that counts as converged, relative to the largest of u. It is
            also the tolerance of the backward pass.
        max_iterations: How many times `step` or its derivative may be evaluated by the iteration, by Newton's method if
            that has to finish it, and by the backward pass. The default is 1,000.
        on_failure: "raise" for a `SolveError` that names the failed samples, or "mask" to give them zeros.

    Example:
        >>> from karush import nodes, ops
        >>> class Kepler(nodes.FixedPoint):
        ...     def step(self, x, u):
        ...         return x + 0.5 * ops.sin(u)
        ...     def start(self, x):
        ...         return x
        >>> Kepler()([1.0]).round(6)
        array([1.498701])
    """

    max_iterations: int = 1000
    tolerance: float = 1e-10

    def __init__(
        self, *, tolerance: float | None = None, max_iterations: int | None = None, on_failure: str = "raise"
    ) -> None:
        super().__init__(max_iterations=max_iterations, on_failure=on_failure)
        if tolerance is not None:
            check_positive("tolerance", tolerance)
            self.tolerance = tolerance

    @abstractmethod
    def step(self, *arguments: Any, **_: Any) -> Unknowns:
        """`step(*inputs, u)` gives the next u, with the structure of u."""

    def residual(self, *arguments: Any, **_: Any) -> Tensor:
        """step(*inputs, u) - u"""
        layout = Layout.of(arguments[-1])
        stepped = self.step(*arguments)
        shapes = Layout.of(tuple(stepped) if layout.is_tuple and isinstance(stepped, list) else stepped).shapes
        if stepped is None or shapes != layout.shapes:
            raise InputError(f"step must give the shapes {layout.shapes} of u, but gave {shapes}.")
        like = layout.parts(arguments[-1])[0]
        return layout.flatten(stepped, like) - layout.flatten(arguments[-1], like)

    def choose_method(self, residual: Recording, shared: tuple[bool, ...], size: int) -> RootMethod:
        """Anderson acceleration, with Newton's method if u is small and with GMRES if it is not."""
        iteration = _Iteration(residual, shared, float(self.tolerance), self.max_iterations)
        if size <= _MAX_DENSE_SIZE:
            return dense_method(residual, shared, size, iteration.search_with_jacobian)
        return RootMethod(iteration.search, [((size,), "float64")], iteration.attach)


@attrs.frozen
class _Iteration:
    """Both passes of one recorded node. Equal ones share an `Equation`, and so its traces."""

    residual: Recording
    shared: tuple[bool, ...]
    tolerance: float
    max_iterations: int

    def search_with_jacobian(self, system: RecordedSystem, start: Array) -> Roots:
        u, _ = self._iterate(system, start)
        return system.find_roots(u, self.max_iterations)

    def search(self, system: RecordedSystem, start: Array) -> list[Array]:
        """The status codes, the residuals and u.

        A small residual is not enough: under u <- u + exp(-u) it tends to zero with no fixed point. So Newton's step,
        which estimates the distance to one, must be short too.
        """
        u, size_of = self._iterate(system, start)
        u, values = self._finish_by_newton(system, u, size_of)
        size = size_of(u)
        rounding = np.finfo(float).eps * np.abs(u).max(axis=1)
        largest = np.nan_to_num(np.abs(values).max(axis=1), nan=np.inf, posinf=np.inf)
        residual = np.fmax(largest, rounding)
        is_small = residual <= self.tolerance * size
        right = np.where(is_small[:, None], -values, 0)
        newton_step = self._solve_on_host(_jvp, _ROUGH_SOLVE, self.max_iterations, right, u, *system.inputs)
        longest = min(_AMPLIFICATION * self.tolerance, math.sqrt(self.tolerance)) * size
        is_near = newton_step.converged & (np.abs(newton_step.value).max(axis=1) <= longest)
        code = np.select(
            [np.isinf(residual), is_small & is_near], [Status.NOT_FINITE, Status.OPTIMAL], Status.NOT_CONVERGED
        )
        return [code, np.where(residual == 0, 0, residual / size), u + newton_step.value]

    def attach(self, inputs: Sequence[Tensor], u: Tensor) -> Tensor:
        factors = [u, *map(ops.stop_gradient, inputs)]
        return root_equation(self.residual, self.shared, self).root(u, factors, inputs)

    def __call__(self, factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
        """Solve with K or its transpose, for `Equation`. The factors are u and the inputs."""
        solve = partial(self._solve_or_raise, _vjp if transpose else _jvp)
        outputs = [(tuple(right.shape), "float64")]
        return self.residual.backend.host_call(solve, [right, *factors], outputs)[0]

    def _iterate(self, system: RecordedSystem, start: Array) -> tuple[Array, _Size]:
        """The best u, and the function that gives the size to measure a residual against."""
        values = self._values_on_host(system, start)
        first_size = np.maximum(np.abs(start), np.abs(start + values(start)[0])).max(axis=1)

        def size(u: Array) -> Array:
            # Far enough out, any step is lost in the rounding of u, so the size has a ceiling as well as a floor.
            sizes: Array = np.clip(np.abs(u).max(axis=1), _SIZE_OF_ZERO * first_size, first_size / _SIZE_OF_ZERO)
            return sizes

        best = accelerate(lambda u: u + values(u)[0], start, lambda u: self.tolerance * size(u), self.max_iterations)
        return best.value, size

    def _finish_by_newton(self, system: RecordedSystem, best: Array, size_of: _Size) -> tuple[Array, Array]:
        """u and its F, after Newton's steps for the samples that are left. One that they do not solve stays as it was.

        A slow contraction with many modes, such as value iteration on a long chain, outlasts Anderson's short memory.
        There these steps are policy iteration, whose residual need not fall at each one, so they are not damped.
        """
        evaluate = self._values_on_host(system, best)
        best_values = np.array(evaluate(best)[0])
        u = best
        values = best_values
        products_left = self.max_iterations
        for _ in range(_MAX_NEWTON_STEPS):
            running = np.isfinite(values).all(axis=1) & (np.abs(values).max(axis=1) > self.tolerance * size_of(u))
            if not running.any() or products_left <= 0:
                break
            right = np.where(running[:, None], -values, 0)
            step = self._solve_on_host(_jvp, _NEWTON_SOLVE, products_left, right, u, *system.inputs)
            products_left -= step.products
            u = u + step.value
            (values,) = evaluate(u)
            solved = running & (np.abs(values).max(axis=1) <= self.tolerance * size_of(u))
            best[solved] = u[solved]
            best_values[solved] = values[solved]
        return best, best_values

    def _values_on_host(self, system: RecordedSystem, like: Array) -> Callable[[Array], list[Array]]:
        return self.residual.on_host(_values, self.shared, system.inputs, [like.shape[1:]], varying=1)

    def _solve_or_raise(self, product: _Product, right: Array, *factors: Array) -> list[Array]:
        if not len(right):
            return [np.array(right)]
        is_finite = np.isfinite(right).all(axis=1, keepdims=True)
        right = np.where(is_finite, right, 0)
        with np.errstate(all="ignore"):
            solution = self._solve_on_host(product, self.tolerance, self.max_iterations, right, *factors)
        errors = solution.errors
        failed = np.flatnonzero(~solution.converged)
        if len(failed):
            raise SolveError(
                f"The derivative of a FixedPoint did not converge for {len(failed)} of {len(errors)} samples: for "
                f"sample {failed[0]} the residual is {errors[failed[0]]:.1e}. The fixed point may not be unique. "
                "If it is, raise max_iterations or tolerance."
            )
        return [np.where(is_finite, solution.value, np.nan)]

    def _solve_on_host(
        self, product: _Product, tolerance: float, max_products: int, right: Array, u: Array, *inputs: Array
    ) -> KrylovSolution:
        # Under `vmap`, a batch of one sample has many right sides.
        u = np.broadcast_to(u, right.shape).copy()
        multiply = self.residual.on_host(product, self.shared, inputs, [u.shape[1:]], varying=2)
        return solve_by_gmres(lambda vector: multiply(vector, u)[0], right, tolerance, max_products)


def _values(residual: Recording, u: Tensor, *inputs: Tensor) -> list[Tensor]:
    return residual.run(*inputs, u)


def _vjp(residual: Recording, vector: Tensor, u: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Kᵀ vector"""
    return residual.backend.vjp(lambda u: residual.run(*inputs, u)[0], [u], vector)


def _jvp(residual: Recording, vector: Tensor, u: Tensor, *inputs: Tensor) -> list[Tensor]:
    """K vector, as the transpose of `_vjp`. Reverse mode covers more of each framework than forward mode does."""
    return residual.backend.vjp(lambda w: _vjp(residual, w, u, *inputs)[0], [ops.zeros_like(u)], vector)
