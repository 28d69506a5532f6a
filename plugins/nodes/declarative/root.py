"""A node that the user states as a system of equations, F(x, u) = 0.

Damped Newton steps find each sample's root, and the implicit function theorem gives du/dx = -(dF/du)⁻¹ dF/dx.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np
from scipy import optimize

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.node import Status, is_ok
from karush.core.node_solver import take_rows
from karush.plugins.nodes.declarative.layout import Layout, Unknowns
from karush.toolkit.nodes import (
    ADVICE,
    MAX_DENSE_UNKNOWNS,
    Attached,
    HostNode,
    NodeBatch,
    NodeInputs,
    Plan,
    Recording,
    Roots,
    example_inputs,
    find_nan,
    find_roots,
    flatten_residual,
    linearization,
    record,
    replace_samples,
    replay,
    root_equation,
    solve_by_inverse,
)


@attrs.frozen(eq=False)
class RecordedSystem:
    """A batch of equations on the host."""

    residual: Recording
    """From the captured values, the inputs and u as a vector, to F as a vector."""
    shared: tuple[bool, ...]
    inputs: Sequence[Array]
    """The captured values, and then the node's inputs."""

    def take(self, samples: Array) -> "RecordedSystem":
        return attrs.evolve(self, inputs=[take_rows(x, samples) for x in self.inputs])

    def find_roots(self, start: Array, max_evaluations: int) -> Roots:
        return find_roots(
            linearization(self.residual, self.shared, self.inputs, start.shape[1]), start, max_evaluations
        )


class Root(HostNode):
    """y(x) = the u with `residual(x, u)` = 0 that Newton's method reaches from `start(x)`.

    The methods see one sample, as those of a `DeclarativeNode` do, and a trainable tensor that they capture gets its
    gradient. The Jacobian dF/du is dense, so u may have at most 4,096 entries. For more, see `FixedPoint`.

    Args:
        max_iterations: How many times Newton's method may evaluate the residual. The default is 200.
        on_failure: "raise" for a `SolveError` that names the failed samples, or "mask" to give them zeros.

    Example:
        >>> from karush import nodes, ops
        >>> class SquareRoot(nodes.Root):
        ...     def residual(self, x, u):
        ...         return u**2 - x
        ...     def start(self, x):
        ...         return ops.ones_like(x)
        >>> SquareRoot()([4.0, 9.0]).round(6)
        array([2., 3.])
    """

    max_iterations: int = 200
    advice = ADVICE | {
        Status.NOT_CONVERGED: (
            "it did not converge. There may be no solution, or only one at which the Jacobian in u is singular. "
            "If there is one, try a better start or a higher max_iterations"
        ),
    }

    def __init__(self, *, max_iterations: int | None = None, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        if max_iterations is not None:
            check_count("max_iterations", max_iterations)
            self.max_iterations = max_iterations

    @abstractmethod
    def residual(self, *arguments: Any, **_: Any) -> Tensor:
        """`residual(*inputs, u)` gives an array or a list of arrays, with a number for each entry of u."""

    @abstractmethod
    def start(self, *inputs: Any, **_: Any) -> Unknowns:
        """`start(*inputs)` gives the first guess. u has its structure: an array, or a tuple of arrays."""

    def arguments(self, *inputs: Any, start: Unknowns | None = None) -> tuple[NodeInputs, dict[str, Any]]:
        """A call may give a warm `start` with the structure of the value, such as the answer for similar inputs."""
        named, _ = super().arguments(*inputs)
        return named, {"warm_start": start}

    def plan(self, batch: NodeBatch, warm_start: Unknowns | None = None) -> Plan:
        sample = example_inputs(batch)
        reader = _EquationReader(self)
        start, captured_by_start = record(batch, reader.start, sample)
        layout = reader.layout
        residual, captured = record(batch, reader.residual, [*sample, ops.ones((layout.size,), sample[0])])
        shared = (True, *batch.shared)
        method = self.choose_method(residual, shared, layout.size)

        def search(*arrays: Array) -> list[Array]:
            captured, *given = arrays[: len(shared)]
            samples = max(map(len, arrays))
            has_nan = find_nan(given, samples)
            inputs = replace_samples(given, has_nan)
            guess = arrays[-1]
            if warm_start is None:
                (guess,) = start.on_host(replay, shared, [guess, *inputs], [(layout.size,)])()
            system = RecordedSystem(residual, shared, [captured, *inputs])
            code, error, *found = method.search(system, np.broadcast_to(guess, (samples, layout.size)).copy())
            return [np.where(has_nan, Status.NOT_FINITE, code), np.where(has_nan, np.inf, error), *found]

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            differentiable = [ops.astype(x, "float64") for x in inputs[: len(shared)]]
            return layout.unflatten(method.attach(differentiable, *found)), None

        for_the_start = captured_by_start if warm_start is None else layout.warm_start(warm_start, batch)
        return Plan([captured, *batch.inputs, for_the_start], search, method.outputs, attach)

    def choose_method(self, residual: Recording, shared: tuple[bool, ...], size: int) -> "RootMethod":
        """How to solve the recorded equations, which have `size` unknowns."""
        if size > MAX_DENSE_UNKNOWNS:
            raise InputError(
                f"A Root may have at most {MAX_DENSE_UNKNOWNS:,} unknowns, but start gave {size:,}. "
                "A FixedPoint has no such limit."
            )
        return dense_method(residual, shared, size, partial(_search, self.max_iterations))


@attrs.frozen(eq=False)
class RootMethod:
    """A way to solve the equations and to differentiate the root."""

    search: Callable[[RecordedSystem, Array], Sequence[Array]]
    """From the equations and the start to the status codes, the residuals, and the `outputs`."""
    outputs: Sequence[tuple[Sequence[int], str]]
    """The shape and dtype of u, and of whatever else `attach` needs."""
    attach: Callable[..., Tensor]
    """From the inputs and those outputs to a differentiable u."""


def dense_method(
    residual: Recording, shared: tuple[bool, ...], size: int, search: Callable[[RecordedSystem, Array], Roots]
) -> RootMethod:
    """The method that keeps the inverse of the Jacobian for the backward pass."""

    def attach(inputs: Sequence[Tensor], u: Tensor, inverse: Tensor) -> Tensor:
        return root_equation(residual, shared, solve_by_inverse).root(u, [inverse], inputs)

    return RootMethod(search, [((size,), "float64"), ((size, size), "float64")], attach)


class _EquationReader:
    """Calls the node's methods on vectors, and notes the layout of u."""

    layout: Layout

    def __init__(self, node: Root) -> None:
        self._node = node

    def start(self, *inputs: Tensor) -> list[Tensor]:
        start = self._node.start(*inputs)
        if start is None or isinstance(start, dict) or not Layout.of(start).size:
            raise InputError(f"start must give an array or a tuple of arrays, with an entry, but gave {start!r}.")
        self.layout = Layout.of(start)
        return [self.layout.flatten(start, inputs[0])]

    def residual(self, *arguments: Tensor) -> list[Tensor]:
        *inputs, vector = arguments
        return [flatten_residual(self._node.residual(*inputs, self.layout.unflatten(vector)), vector)]


def _search(max_evaluations: int, system: RecordedSystem, start: Array) -> Roots:
    """Newton's method, and then Powell's hybrid method for each sample that it failed.

    Newton's steps stall where the Jacobian is nearly singular, and a trust region does not.
    """
    roots = system.find_roots(start, max_evaluations)
    for sample in np.flatnonzero(roots.code == Status.NOT_CONVERGED):
        one = system.take(np.array([sample]))
        retried = one.find_roots(_powell_hybrid(one, start[sample], max_evaluations)[None], max_evaluations)
        if is_ok(retried.code).all():
            for field, replacement in zip(roots, retried, strict=True):
                field[sample] = replacement[0]
    return roots


def _powell_hybrid(system: RecordedSystem, start: Array, max_evaluations: int) -> Array:
    linearize = linearization(system.residual, system.shared, system.inputs, len(start))

    def residual_and_jacobian(u: Array) -> tuple[Array, Array]:
        values, jacobian = linearize(u[None].copy())
        return values[0], jacobian[0]

    point: Array = optimize.root(residual_and_jacobian, start, jac=True, options={"maxfev": max_evaluations}).x
    return point
