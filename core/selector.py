"""The `CandidateSelector` interface, in NumPy alone."""

from abc import ABC, abstractmethod

import attrs

from karush.core.arrays import Array

TOLERANCE = 1e-9
"""A violation up to this counts as holding."""


@attrs.frozen(eq=False)
class Candidates:
    """`objectives` has shape (k,) and `violations` (k, m), for k snapshots and the m `constraints`."""

    objectives: Array
    violations: Array
    constraints: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.objectives)


class CandidateSelector(ABC):
    @abstractmethod
    def select(self, candidates: Candidates) -> Array:
        """A weight for each candidate. The weights are not negative, and sum to 1."""
