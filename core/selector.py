"""The `CandidateSelector` interface, in NumPy alone."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError

TOLERANCE = 1e-9
"""A violation up to this counts as holding."""


@attrs.frozen(eq=False)
class Linearization:
    """A mixture's values, as a linear program sees them. The two matrices may be sparse.

    For weights w, the pieces are `slopes @ (w @ statistics) + offsets`. A block is the largest of its pieces, and an
    output is the sum of its blocks. Output 0 is the objective, and each other one must be at most 0.
    """

    statistics: Any
    slopes: Any
    offsets: Array
    block_of_piece: Array
    output_of_block: Array


def _floats(values: Any) -> Array:
    return np.asarray(values, float)


@attrs.frozen(eq=False)
class Candidates:
    """`objectives` has shape (k,) and `violations` (k, m), for k candidates and the m `constraints`.

    Where these come from r rates, `numerators` and `denominators` are (k, r) and `rows` is (r,).
    """

    objectives: Array = attrs.field(converter=_floats)
    violations: Array = attrs.field(converter=_floats)
    constraints: tuple[str, ...] = ()
    numerators: Array | None = None
    denominators: Array | None = None
    rows: Array | None = None

    def __attrs_post_init__(self) -> None:
        shapes = self.objectives.shape, self.violations.shape
        if tuple(map(len, shapes)) != (1, 2) or not 0 < len(self) == len(self.violations):
            raise InputError(f"Expected objectives of shape (k,) and violations of shape (k, m), but got {shapes}.")
        for candidate, column in np.argwhere(np.isnan(np.column_stack([self.objectives, self.violations])))[:1]:
            names = self.constraints or range(self.violations.shape[1])
            place = f"violation of constraint {names[column - 1]!r}" if column else "objective"
            raise InputError(f"The {place} is NaN for candidate {candidate}.")

    def __len__(self) -> int:
        return len(self.objectives)

    def mix(self, weights: Array) -> tuple[float, Array]:
        """The objective and violations of a mixture."""
        used = weights > 0
        return float(weights[used] @ self.objectives[used]), weights[used] @ self.violations[used]

    def linearize(self, weights: Array) -> Linearization:
        """A model of `mix` near `weights`. It is exact unless some ratio's denominator varies."""
        values = np.column_stack([self.objectives, self.violations])
        each = np.arange(values.shape[1])
        return Linearization(values, np.eye(len(each)), np.zeros(len(each)), each, each)


class CandidateSelector(ABC):
    takes_variants: ClassVar[bool] = False
    """Whether to offer it cheap variants of the snapshots as well, such as copies with another threshold."""

    @abstractmethod
    def select(self, candidates: Candidates) -> Array:
        """A weight for each candidate. The weights are not negative, and sum to 1."""
