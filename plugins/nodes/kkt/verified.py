"""The result of verifying a batch of solves, which is the same for smooth problems, QPs and cones."""

from abc import ABC, abstractmethod
from typing import Any, Generic, Self, TypeVar

import attrs

from karush.core.arrays import Array
from karush.core.node import is_ok


class Factorization(ABC):
    """What the derivative needs of each sample's answer: its active set, and a way to solve with its KKT matrix."""

    @abstractmethod
    def replace(self, samples: Array, other: Self, chosen: Array) -> None:
        """Where the mask `chosen` is true, take the rows of `other`, which stand for `samples`."""

    @abstractmethod
    def to_arrays(self) -> list[Array]:
        """Arrays with a row for each sample. They cross into the framework, as the factors of an `Equation`."""


Factored = TypeVar("Factored", bound=Factorization)


@attrs.define(eq=False)
class Verified(Generic[Factored]):
    """Judged answers, with a row for each sample.

    Attributes:
        code: A `Status`.
        residual: The scaled KKT residual.
        objective: Its value at the answer, by which several starts are compared. NaN for a problem that has no start.
        point: The variables and then the multipliers. A failed sample has the point at which its search ended.
        factorization: Meaningful only for the samples that are ok.
    """

    code: Array
    residual: Array
    objective: Array
    point: Array
    factorization: Factored

    @property
    def ok(self) -> Array:
        ok: Array = is_ok(self.code)
        return ok

    def replace(self, samples: Array, other: Self, chosen: Array) -> None:
        """Where the mask `chosen` is true, take the rows of `other`, which stand for `samples`."""
        rows = samples[chosen]
        self.code[rows] = other.code[chosen]
        self.residual[rows] = other.residual[chosen]
        self.objective[rows] = other.objective[chosen]
        self.point[rows] = other.point[chosen]
        self.factorization.replace(samples, other.factorization, chosen)

    def to_arrays(self) -> list[Array]:
        """What the `search` of a node's `Plan` returns."""
        return [self.code, self.residual, self.point, *self.factorization.to_arrays()]


AnyVerified = Verified[Any]
"""For code that does not look inside the factorization."""
