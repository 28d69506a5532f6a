"""The factors of a batch whose samples were verified in different rounds, and by different methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.conic.conditions import ConeConditions
from karush.plugins.nodes.conic.jacobian import JacobianPattern
from karush.plugins.nodes.conic.linear_systems import factor
from karush.plugins.nodes.kkt.verified import Factorization


class BatchFactors(ABC):
    """Factors of the Jacobians J of the optimality conditions, for some samples that were factored together."""

    samples: int

    @abstractmethod
    def solve(self, right: Array, transpose: bool) -> Array:
        """J⁻¹ right for each sample, or with `transpose` J⁻ᵀ right."""

    @abstractmethod
    def adjoint(self, cotangent: Array) -> Array:
        """From a cotangent of z to that of a change in (P x + c + Aᵀy, b - A x)."""


class ConeJacobians(BatchFactors):
    """The Jacobians of some conditions at their point, factored."""

    def __init__(self, here: ConeConditions, pattern: JacobianPattern) -> None:
        self.samples = len(here.point)
        self._size = here.size
        self._pattern = pattern
        self._in_slacks, in_multipliers = here.cone_jacobians()
        self.matrices = pattern.assemble(here.problem, self._in_slacks, in_multipliers)
        # The zero eigenvalues of a semidefinite s or y leave rounding in its rows. No other cone's equations do.
        trust_small_entries = not here.problem.cones.semidefinite
        self.systems = factor(self.matrices, here.units, trust_small_entries, pattern.column_order)

    def solve(self, right: Array, transpose: bool) -> Array:
        return self.systems.solve(right, transpose)

    def adjoint(self, cotangent: Array) -> Array:
        weights = self.systems.solve(-cotangent, transpose=True)
        weights[:, self._size :] = self._pattern.pull_back_to_slacks(self._in_slacks, weights[:, self._size :])
        return weights


@attrs.define(eq=False)
class ConeFactors(Factorization):
    """Where each sample's factors are.

    Attributes:
        cases: (samples, rows): the case of each row's cone, for which the factors hold.
        batches: Factors by their `id`.
        owners: For each sample, its key in `batches`, or 0 if it has none.
        places: For each sample, its place in that batch.
    """

    cases: Array
    batches: dict[int, BatchFactors]
    owners: Array
    places: Array

    @classmethod
    def of(cls, factors: BatchFactors | None, cases: Array) -> Self:
        samples = len(cases)
        if factors is None:
            return cls(cases, {}, np.zeros(samples, int), np.zeros(samples, int))
        return cls(cases, {id(factors): factors}, np.full(samples, id(factors)), np.arange(samples))

    def replace(self, samples: Array, other: Self, chosen: Array) -> None:
        rows = samples[chosen]
        self.cases[rows] = other.cases[chosen]
        self.owners[rows] = other.owners[chosen]
        self.places[rows] = other.places[chosen]
        self.batches = {key: each for key, each in (self.batches | other.batches).items() if key in self.owners}

    def to_arrays(self) -> list[Array]:
        return [self.cases]

    def apply(
        self, action: Callable[[BatchFactors, Array], Array], right: Array, ok: Array, samples: Array | None = None
    ) -> Array:
        """Apply each sample's factors to its row of `right`. One that is not `ok` gives zeros.

        `samples` says whose each row is, if they are not one for each in order.
        """
        if samples is None:
            samples = np.arange(len(right))
        result = np.zeros(right.shape)
        for key, factors in self.batches.items():
            is_owned = ((self.owners == key) & ok)[samples]
            places = self.places[samples]
            if len(places) == factors.samples and (is_owned & (places == np.arange(len(places)))).all():
                return action(factors, right)
            (waiting,) = (is_owned & right.any(axis=1)).nonzero()
            while len(waiting):
                distinct, firsts = np.unique(places[waiting], return_index=True)
                gathered = np.zeros((factors.samples, right.shape[1]))
                gathered[distinct] = right[waiting[firsts]]
                result[waiting[firsts]] = action(factors, gathered)[distinct]
                waiting = np.delete(waiting, firsts)
        return result
