"""What a node solver is given and what it returns. Everything here is NumPy in float64, with a row per sample."""

from abc import ABC, abstractmethod
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array

NO_BOUNDS = np.full((1, 1), -np.inf), np.full((1, 1), np.inf)


def take_rows(array: Array, samples: Array) -> Array:
    """Some samples' rows. An array with a single row is shared by all samples, and stays as it is."""
    return array if len(array) == 1 else array[samples]


@attrs.frozen(eq=False)
class Expansion:
    """The problems near a point. The matrices may have one row that all samples share."""

    objective: Array
    """(samples,)"""
    gradient: Array
    """(samples, variables)"""
    constraints: Array
    """(samples, constraints)"""
    jacobian: Array
    """(samples, constraints, variables)"""
    hessian: Array
    """(samples, variables, variables), of objective + multipliers · constraints"""

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.objective, self.gradient, self.constraints, self.jacobian, self.hessian

    def take(self, samples: Array) -> "Expansion":
        return Expansion(*(take_rows(array, samples) for array in self.arrays))


@attrs.frozen(eq=False)
class NodeProblem(ABC):
    """For each sample, minimise f(u) with c(u) = 0 in the first `equalities` rows and c(u) <= 0 in the others."""

    start: Array
    """(samples, variables)"""
    lower: Array
    """Bounds that broadcast to `start`. They are among the constraints too, so a solver may ignore them."""
    upper: Array
    constraints: int
    equalities: int
    _last: list[Any] = attrs.field(factory=list, init=False, repr=False)

    @property
    def quadratic(self) -> bool:
        """Whether f is known to be quadratic and c linear, so that one `Expansion` holds everywhere."""
        return False

    def expand(self, u: Array, multipliers: Array) -> Expansion:
        """Values and derivatives at a point for each sample. Asking again for the last point costs nothing."""
        point = u.tobytes(), multipliers.tobytes()
        if not self._last or self._last[0] != point:
            self._last[:] = (
                point,
                self._expand(np.ascontiguousarray(u, float), np.ascontiguousarray(multipliers, float)),
            )
        expansion: Expansion = self._last[1]
        return expansion

    @abstractmethod
    def _expand(self, u: Array, multipliers: Array) -> Expansion: ...

    def take(self, samples: Array) -> Self:
        """The problems of some samples, which may repeat."""
        return self._narrowed(samples)

    def _narrowed(self, samples: Array, **changes: Any) -> Self:
        lower, upper = take_rows(self.lower, samples), take_rows(self.upper, samples)
        return attrs.evolve(self, start=self.start[samples], lower=lower, upper=upper, **changes)

    def no_multipliers(self) -> Array:
        return np.zeros((len(self.start), self.constraints))


@attrs.frozen(eq=False)
class Attempt:
    """Where a solver stopped. It claims nothing: the node polishes it and judges it."""

    value: Array
    multipliers: Array | None = None
    causes: Array | None = None
    """For each sample, a `Status` that explains its failure, should the node find that it failed."""


class NodeSolver(ABC):
    """Proposes a minimiser for each sample. For a sample that it cannot solve, it returns its last point or NaN."""

    def supports(self, problem: object) -> bool:
        return isinstance(problem, NodeProblem)

    @abstractmethod
    def solve(self, problem: Any) -> Attempt:
        """`problem` is a `NodeProblem`, or whatever else `supports` accepts."""
