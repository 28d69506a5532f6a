"""The one loop by which every problem is solved: try, verify, and retry only the samples that failed.

The loop knows nothing of matrices. A kind of problem supplies a `Verifier`, which judges attempts, and a list of
`Retry` steps, which name their solvers in the registry.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Generic, Self, TypeVar

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.node_solver import Attempt, NodeSolver
from karush.plugins.nodes.kkt.verified import AnyVerified

Posed = TypeVar("Posed")

_SOLVERS_OF_METHODS = {"clarabel": ("cvxpy", "clarabel"), "scs": ("cvxpy", "scs"), "slsqp": ("scipy", "SLSQP")}
_SOLVERS_OF_METHODS |= {"trust-constr": ("scipy", "trust-constr")}
"""Names that other libraries give a solver, each with our solver and its `method`."""


@attrs.frozen(eq=False)
class Verifier(ABC, Generic[Posed]):
    """A batch of problems of one kind, and the way to judge attempts at them. `problem` is what solvers are given."""

    problem: Posed

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """The numbers of samples, variables and multipliers."""

    @abstractmethod
    def take(self, samples: Array) -> Self:
        """The problems of the samples with these indices."""

    @abstractmethod
    def verify(self, attempt: Attempt) -> AnyVerified:
        """Polish the attempt, judge it by the optimality conditions alone, and factor its KKT matrix."""

    @abstractmethod
    def worth_retrying(self, found: AnyVerified) -> Array:
        """The mask of the samples that failed, and that another solver might solve."""

    def diagnose(self, found: AnyVerified) -> None:
        """After the last retry, change the code of each failed sample to its cause, if `verify` has not."""

    def solve_with(self, solver: NodeSolver) -> AnyVerified:
        """Run one solver on all samples, and verify its attempt."""
        return self.verify(self.run_solver(solver))

    def run_solver(self, solver: NodeSolver) -> Attempt:
        if not solver.supports(self.problem):
            raise InputError(f"The node solver {solver!r} does not support this kind of problem. Leave `solver` out.")
        return _check_attempt(solver.solve(self.problem), self.shape, solver)


class Retry(ABC, Generic[Posed]):
    """One step of a fallback. By default it tries the samples that are worth it, and keeps what it solves."""

    def select(self, verifier: Verifier[Posed], found: AnyVerified) -> Array:
        """The mask of the samples to try."""
        return verifier.worth_retrying(found)

    @abstractmethod
    def run(self, verifier: Verifier[Posed], reached: Array) -> AnyVerified:
        """Solve the selected samples again. `reached` has the variables at which each stands so far."""

    def prefer(self, other: AnyVerified, found: AnyVerified, samples: Array) -> Array:
        """The mask of the new answers in `other` that replace those of `samples` in `found`."""
        return other.ok


@attrs.frozen
class TrySolver(Retry[Posed]):
    """Start afresh with the solver of this name, if it supports the problem."""

    name: str
    options: Mapping[str, object] = attrs.field(factory=dict)

    def select(self, verifier: Verifier[Posed], found: AnyVerified) -> Array:
        selected = verifier.worth_retrying(found)
        if selected.any() and not self.make_solver().supports(verifier.problem):
            return np.zeros_like(selected)
        return selected

    def run(self, verifier: Verifier[Posed], reached: Array) -> AnyVerified:
        return verifier.solve_with(self.make_solver())

    def make_solver(self) -> NodeSolver:
        solver: NodeSolver = registry.create("node_solver", self.name, **self.options)
        return solver


def fall_back(
    verifier: Verifier[Posed], found: AnyVerified, retries: Iterable[Retry[Posed]], deadline: float = np.inf
) -> AnyVerified:
    """Improve the first answers in `found` by each retry in turn, and name the cause of each failure that remains.

    Once `time.monotonic()` has passed the `deadline`, nothing more is begun.
    """
    _, variables, _ = verifier.shape
    for retry in retries:
        if time.monotonic() >= deadline:
            return found
        (samples,) = retry.select(verifier, found).nonzero()
        if len(samples):
            selected = verifier if len(samples) == len(found.code) else verifier.take(samples)
            other = retry.run(selected, found.point[samples, :variables])
            found.replace(samples, other, retry.prefer(other, found, samples))
    verifier.diagnose(found)
    return found


def resolve_solver(solver: str | NodeSolver) -> NodeSolver:
    """The solver that is given by name or as an instance."""
    try:
        resolved: NodeSolver = registry.resolve("node_solver", solver, NodeSolver)
    except InputError:
        if str(solver).lower() not in _SOLVERS_OF_METHODS:
            raise
        name, method = _SOLVERS_OF_METHODS[str(solver).lower()]
        raise InputError(
            f"{solver!r} is a method of the node solver {name!r}. "
            f"Pass solver=karush.create('node_solver', {name!r}, method={method!r})."
        ) from None
    return resolved


def _check_attempt(attempt: Attempt, shape: tuple[int, int, int], solver: NodeSolver) -> Attempt:
    """An attempt from outside, in the form that the compiled kernels rely on: they check no index."""
    samples, variables, multipliers = shape

    def check(given: Array, expected: tuple[int, ...], dtype: type = float) -> Array:
        array: Array = np.array(given, dtype, order="C")
        if array.shape != expected:
            raise InputError(f"{solver!r} must return an array of the shape {expected}, but gave {array.shape}.")
        return array

    return Attempt(
        check(attempt.value, (samples, variables)),
        None if attempt.multipliers is None else check(attempt.multipliers, (samples, multipliers)),
        None if attempt.causes is None else check(attempt.causes, (samples,), int),
    )
