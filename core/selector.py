"""The `CandidateSelector` interface, in NumPy alone.

A constrained problem that is not convex may have no good single solution, but a good mixture of several (Cotter, Jiang
and Sridharan, "Two-player games for efficient non-convex constrained optimization", 2019). So a selector returns a
weight for each of a solver's candidates.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import attrs
import numpy as np
from numpy.typing import ArrayLike

from karush.core.arrays import Array
from karush.core.errors import InputError

TOLERANCE = 1e-9
"""A violation up to this counts as holding. It covers the rounding of a sum of counts in float64."""


@attrs.frozen(eq=False)
class Linearization:
    """A mixture's objective and violations as a piecewise linear function of its weights, for a linear program.

    For weights w, the pieces are `slopes @ (w @ statistics) + offsets`. A block is the largest of its pieces, and an
    output is the sum of its blocks. Output 0 is the objective, in any unit, and each other one must be at most 0.

    Attributes:
        statistics: Shape (candidates, s), dense or sparse: the quantities that mix linearly.
        slopes: Shape (pieces, s), dense or sparse.
        offsets: Shape (pieces,).
        block_of_piece: Shape (pieces,).
        output_of_block: Shape (blocks,).
    """

    statistics: Array
    slopes: Array
    offsets: Array
    block_of_piece: Array
    output_of_block: Array


def _as_floats(values: ArrayLike) -> Array:
    return np.asarray(values, float)


@attrs.frozen(eq=False)
class Candidates:
    """What a selector knows of k candidates under m constraints.

    Attributes:
        objectives: Shape (k,). Lower is better.
        violations: Shape (k, m). A constraint holds where its violation is at most 0.
        constraints: The m names.
        numerators: Shape (k, r), where the values come from r rates.
        denominators: Shape (k, r), likewise.
        rows: Shape (r,): how many rows each rate is counted on.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> candidates = ks.Candidates(objectives=[1.0, 3.0], violations=[[0.5], [-0.5]])
        >>> candidates.mix(np.array([0.5, 0.5]))
        (2.0, array([0.]))
    """

    objectives: Array = attrs.field(converter=_as_floats)
    violations: Array = attrs.field(converter=_as_floats)
    constraints: tuple[str, ...] = ()
    numerators: Array | None = None
    denominators: Array | None = None
    rows: Array | None = None

    def __attrs_post_init__(self) -> None:
        has_right_axes = self.objectives.ndim == 1 and self.violations.ndim == 2
        if not has_right_axes or not 0 < len(self) == len(self.violations):
            shapes = (self.objectives.shape, self.violations.shape)
            raise InputError(f"Expected objectives of shape (k,) and violations of shape (k, m), but got {shapes}.")
        undefined = np.argwhere(np.isnan(np.column_stack([self.objectives, self.violations])))
        if len(undefined):
            candidate, column = undefined[0]
            names = self.constraints or range(self.violations.shape[1])
            place = f"violation of constraint {names[column - 1]!r}" if column else "objective"
            raise InputError(f"The {place} is NaN for candidate {candidate}.")

    def __len__(self) -> int:
        return len(self.objectives)

    def only(self, index: int) -> Array:
        """The weights, of shape (k,), that put everything on one candidate."""
        weights = np.zeros(len(self))
        weights[index] = 1.0
        return weights

    def mix(self, weights: Array) -> tuple[float, Array]:
        """The objective, and the violations of shape (m,), of the mixture with `weights` of shape (k,)."""
        # A candidate with no weight may have an infinite value.
        used = weights > 0
        return float(weights[used] @ self.objectives[used]), weights[used] @ self.violations[used]

    def linearize(self, weights: Array) -> Linearization:
        """A model of `mix` near `weights`. It is exact unless some ratio's denominator varies."""
        values = np.column_stack([self.objectives, self.violations])
        outputs = values.shape[1]
        # A linear program's tolerances are absolute. A power of two brings the objective near 1 with no rounding.
        _, exponent = np.frexp(np.abs(self.objectives).max())
        values[:, 0] = np.ldexp(self.objectives, -exponent)
        return Linearization(values, np.eye(outputs), np.zeros(outputs), np.arange(outputs), np.arange(outputs))


class CandidateSelector(ABC):
    """Weighs a solver's candidates. Only `select` is required.

    Example:
        >>> import karush as ks
        >>> class LeastViolation(ks.CandidateSelector):
        ...     def select(self, candidates):
        ...         return candidates.only(candidates.violations.max(axis=1).argmin())
        >>> LeastViolation().select(ks.Candidates([1.0, 3.0], [[0.5], [-0.5]]))
        array([0., 1.])
    """

    takes_variants: ClassVar[bool] = False
    """Whether it optimises over whatever it is offered.

    A fit then adds cheap variants of the snapshots, such as copies with another threshold, and asks again under
    tighter constraints if the first choice fails on the drawn decisions.
    """

    picks_one: ClassVar[bool] = False
    """Whether all weight goes to one candidate, which is then a model by itself.

    It is offered only variants that fit into the model's own parameters.
    """

    @abstractmethod
    def select(self, candidates: Candidates) -> Array:
        """A weight for each candidate, of shape (k,). The weights are not negative, and sum to 1."""
