"""The promises of a `Node` and of a node solver."""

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
from karush.testing.promises import fresh, on_every_backend, require, require_close, require_tensors

_POINTS = np.array([[0.9, 0.5, 0.1], [0.3, 0.4, 0.5]])
_PROJECTIONS = np.array([[0.7, 0.3, 0.0], [0.7, 1.0, 1.3]]) / [[1], [3]]


def check_node(node: Any, /, *inputs: Any, **options: Any) -> None:
    """Check the status, batching, dtypes and derivatives at `inputs`: one sample, at which the node is smooth."""
    arrays = [np.asarray(x, float) for x in inputs]
    on_every_backend(lambda backend: _check_node(fresh("node", node, nodes.Node, **options), arrays, backend))


def _check_node(node: nodes.Node, inputs: list[Array], backend: Backend) -> None:
    def values(*arguments: Tensor) -> tuple[Tensor, ...]:
        value = node(*arguments)
        return value if isinstance(value, tuple) else (value,)

    solution = node.build(dtype="float64", seed=0).solve(*inputs)
    require(np.all(solution.ok), "the sample is solved", f"its status is {solution.status}")
    others = [x * 1.01 for x in inputs]
    together = values(*map(np.stack, zip(inputs, others, strict=True)))
    for batched, *apart in zip(together, values(*inputs), values(*others), strict=True):
        require_close(batched, np.stack(apart), 1e-7, "a batch gives what its samples give one by one")
    require_tensors(backend, values, inputs)


def check_node_solver(solver: Any, /, **options: Any) -> None:
    """Check its own answers, before any polishing, on each form of one projection that it supports."""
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
            require_close(watched.attempts[0].value, expected, 1e-3, f"its attempt at {name} is near the minimiser")
        require_close(solution.value, expected, 1e-7, f"{name} is solved")
    require(tried, "a node solver supports a smooth problem, a quadratic program or a cvxpy problem")


class _Watched(nodes.NodeSolver):
    def __init__(self, solver: nodes.NodeSolver) -> None:
        self.solver, self.attempts = solver, list[nodes.Attempt]()

    def supports(self, problem: object) -> bool:
        return self.solver.supports(problem)

    def solve(self, problem: Any) -> nodes.Attempt:
        self.attempts.append(attempt := self.solver.solve(problem))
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
    def declared(kind: type[nodes.DeclarativeNode], solver: nodes.NodeSolver) -> nodes.Solution:
        return kind(solver=solver, on_failure="mask").solve(_POINTS)

    def quadratic(solver: nodes.NodeSolver) -> nodes.Solution:
        simplex = {"G": -np.eye(3), "h": np.zeros(3), "A": np.ones((1, 3)), "b": np.ones(1)}
        return nodes.QP(solver=solver, on_failure="mask").solve(np.eye(3), -_POINTS, **simplex)

    def conic(solver: nodes.NodeSolver) -> nodes.Solution:
        import cvxpy

        x, u = cvxpy.Parameter(3), cvxpy.Variable(3, nonneg=True)
        problem = cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(u - x)), [cvxpy.sum(u) == 1])
        return nodes.Convex(problem, parameters=[x], variables=[u], solver=solver, on_failure="mask").solve(_POINTS)

    yield "a problem with no constraints", partial(declared, _Smooth), _POINTS
    yield "a problem with constraints", partial(declared, _OnSimplex), _PROJECTIONS
    yield "a quadratic program", quadratic, _PROJECTIONS
    if "cvxpy" in registry.available("node_solver"):
        yield "a cvxpy problem", conic, _PROJECTIONS
