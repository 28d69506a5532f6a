"""Conformance checks for a `Node` and for a node solver, for their authors to call from pytest.

A node is a layer whose output is the minimiser of a problem, differentiated implicitly. Its derivatives are compared
with finite differences, and a failed sample must not spoil the others. A node solver finds such minimisers. It is given
the projection onto the simplex, in each form of problem that it supports.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from karush import nodes
from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.testing.promises import (
    DIFFERENCE_STEP,
    DIFFERENCE_TOLERANCE,
    SOLVE_TOLERANCE,
    fresh,
    on_every_backend,
    require,
    require_close,
    require_tensors,
)

_POINTS = np.array([[0.9, 0.5, 0.1], [0.3, 0.4, 0.5]])
_PROJECTIONS = np.array([[0.7, 0.3, 0.0], [0.7, 1.0, 1.3]]) / [[1], [3]]
"""The nearest points of the simplex. They minimise the sum of cosh(u - x) there too."""
_ATTEMPT_TOLERANCE = 1e-3
"""How near a solver must come by itself, so that polishing can finish."""


def check_node(node: Any, /, *inputs: Any, **options: Any) -> None:
    """Check a node's status, batching, dtypes, masking, tracing and first two derivatives, on every backend.

    Args:
        node: An instance, a class or a registered name.
        *inputs: One sample of each input, at which the node is smooth.
        **options: For the class or the name.

    Raises:
        AssertionError: It says which promise was broken.

    Example:
        >>> check_node("simplex", [0.9, 0.5, 0.1])
    """
    arrays = [np.asarray(x, float) for x in inputs]
    on_every_backend(lambda backend: _check_node(fresh("node", node, nodes.Node, **options), arrays, backend))


def _check_node(node: nodes.Node, inputs: list[Array], backend: Backend) -> None:
    def values(*arguments: Tensor) -> tuple[Tensor, ...]:
        return _parts(node(*arguments))

    solution = node.build(dtype="float64", seed=0).solve(*inputs)
    require(np.all(solution.ok), "the sample is solved", f"its status is {solution.status}")
    others = [x * 1.01 for x in inputs]
    batch = [np.stack(pair) for pair in zip(inputs, others, strict=True)]
    together = values(*batch)
    for batched, *apart in zip(together, values(*inputs), values(*others), strict=True):
        require_close(batched, np.stack(apart), SOLVE_TOLERANCE, "a batch gives what its samples give one by one")
    require_tensors(backend, values, inputs)
    for traced, expected in zip(backend.compile(values)(*map(backend.tensor, batch)), together, strict=True):
        require_close(traced, expected, SOLVE_TOLERANCE, "a compiled call gives what an eager one does")
    _check_second_derivative(node, inputs, backend)
    _check_masking(node, batch, backend)


def _check_second_derivative(node: nodes.Node, inputs: list[Array], backend: Backend) -> None:
    """Along one line through the inputs, the slope of the first derivative."""
    random = np.random.default_rng(0)
    weights = [random.normal(size=np.shape(part)) for part in _parts(node(*inputs))]
    directions = [random.normal(size=x.shape) for x in inputs]
    one = backend.tensor(1.0, "float64")

    def total(length: Tensor) -> Tensor:
        moved = (ops.add(x, ops.multiply(length, step)) for x, step in zip(inputs, directions, strict=True))
        return sum(ops.sum(ops.multiply(*pair)) for pair in zip(_parts(node(*moved)), weights, strict=True))

    def slope(length: Tensor) -> Tensor:
        return backend.vjp(total, [length], one)[0]

    (curvature,) = backend.vjp(slope, [0 * one], one)
    difference = (slope(DIFFERENCE_STEP * one) - slope(-DIFFERENCE_STEP * one)) / (2 * DIFFERENCE_STEP)
    require_close(curvature, difference, DIFFERENCE_TOLERANCE, "the second derivative matches finite differences")


def _check_masking(node: nodes.Node, batch: list[Array], backend: Backend) -> None:
    with_nan = np.stack([batch[0][0], np.full_like(batch[0][1], np.nan)])
    masking = copy.copy(node)
    masking.on_failure = "mask"
    solution = masking.solve(with_nan, *batch[1:])
    require(solution.ok.tolist() == [True, False], "a NaN fails its own sample alone", f"it gave {solution.status}")
    require(not any(part[1].any() for part in _parts(solution.value)), "a masked sample gives zeros")

    def total(x: Tensor) -> Tensor:
        return sum(ops.sum(part) for part in _parts(masking(x, *batch[1:])))

    (gradient,) = map(ops.to_numpy, backend.vjp(total, [backend.tensor(with_nan)], backend.tensor(1.0, "float64")))
    require(np.isfinite(gradient).all() and not gradient[1].any(), "a masked sample adds no gradient")


def _parts(value: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return value if isinstance(value, tuple) else (value,)


def check_node_solver(solver: Any, /, **options: Any) -> None:
    """Check a solver's own answers, before any polishing, on each form of one projection that it supports.

    Args:
        solver: An instance, a class or a registered name.
        **options: For the class or the name.

    Raises:
        AssertionError: It says which promise was broken.

    Example:
        >>> check_node_solver("newton")
    """
    on_every_backend(lambda _: _check_node_solver(fresh("node_solver", solver, nodes.NodeSolver, **options)))


def _check_node_solver(solver: nodes.NodeSolver) -> None:
    tried = 0
    for name, solve, expected in _cases():
        watched = _Watched(solver)
        try:
            solution = solve(watched)
        except InputError:
            require(not watched.attempts, f"{name} is solved without an error")
            continue
        tried += 1
        # A conic solver's attempt is about the cone program, so only the node's answer can be compared.
        if name != "a cvxpy problem":
            require_close(
                watched.attempts[0].value, expected, _ATTEMPT_TOLERANCE, f"its attempt at {name} is near the minimiser"
            )
        require_close(solution.value, expected, SOLVE_TOLERANCE, f"{name} is solved")
    require(tried, "a node solver supports a smooth problem, a quadratic program or a cvxpy problem")


class _Watched(nodes.NodeSolver):
    """A solver that keeps the attempts of another."""

    def __init__(self, solver: nodes.NodeSolver) -> None:
        self.solver = solver
        self.takes_sparse = solver.takes_sparse
        self.attempts: list[nodes.Attempt] = []

    def supports(self, problem: object) -> bool:
        return self.solver.supports(problem)

    def solve(self, problem: Any) -> nodes.Attempt:
        attempt = self.solver.solve(problem)
        self.attempts.append(attempt)
        require(isinstance(attempt, nodes.Attempt), "solve returns an Attempt", f"it gave {type(attempt)}")
        return copy.deepcopy(attempt)


class _Smooth(nodes.DeclarativeNode):
    def objective(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.sum(ops.cosh(u - x))

    def start(self, x: Tensor) -> Tensor:
        return ops.ones_like(x) / 3


class _OnSimplex(_Smooth):
    def equalities(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.sum(u) - 1

    def inequalities(self, x: Tensor, u: Tensor) -> Tensor:
        return -u


def _cases() -> Iterator[tuple[str, Callable[[nodes.NodeSolver], nodes.Solution], Array]]:
    def declarative(kind: type[nodes.DeclarativeNode], solver: nodes.NodeSolver) -> nodes.Solution:
        return kind(solver=solver, on_failure="mask").solve(_POINTS)

    def quadratic(solver: nodes.NodeSolver) -> nodes.Solution:
        simplex = {"G": -np.eye(3), "h": np.zeros(3), "A": np.ones((1, 3)), "b": np.ones(1)}
        return nodes.QP(solver=solver, on_failure="mask").solve(np.eye(3), -_POINTS, **simplex)

    def conic(solver: nodes.NodeSolver) -> nodes.Solution:
        import cvxpy

        x = cvxpy.Parameter(3)
        u = cvxpy.Variable(3, nonneg=True)
        problem = cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(u - x)), [cvxpy.sum(u) == 1])
        return nodes.Convex(problem, parameters=[x], variables=[u], solver=solver, on_failure="mask").solve(_POINTS)

    yield "a problem with no constraints", partial(declarative, _Smooth), _POINTS
    yield "a problem with constraints", partial(declarative, _OnSimplex), _PROJECTIONS
    yield "a quadratic program", quadratic, _PROJECTIONS
    if "cvxpy" in registry.available("node_solver"):
        yield "a cvxpy problem", conic, _PROJECTIONS
