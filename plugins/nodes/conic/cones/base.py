"""What a kind of cone supplies: smooth equations that say that a slack s and a multiplier y are complementary.

Which equations hold depends on where s and y lie, so each cone's case is decided on the host and then held fixed. The
equations themselves run on any backend. s and y have the shape (samples, cones, length).
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.nodes.kkt.tolerances import CONE_KINK

NO_SLACK = 0
NO_MULTIPLIER = 1
ON_BOUNDARY = 2
"""This case, and any above it, has both s and y on the boundaries of their cones."""

_COMPLEX_STEP = 1e-100


class Location(NamedTuple):
    """Each array has the shape (samples, cones)."""

    case: Array
    error: Array
    """How far s and y are from being feasible and complementary."""
    margin: Array
    """How far they are from a change of case."""


class Cone(ABC):
    @abstractmethod
    def locate(self, s: Array, y: Array) -> Location:
        """s and y are scaled to about unit size."""

    @abstractmethod
    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        """As many as the cone has rows. `cases` has the shape (samples, cones, 1)."""

    def pattern(self, length: int) -> tuple[Array, Array]:
        """The rows and the columns of the entries of one cone's Jacobians. Entries in one place add up."""
        return np.divmod(np.arange(length**2), length)

    def jacobians(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        """Those entries, for the equations in s and in y. They come from complex steps, which are exact to rounding."""
        length = s.shape[-1]
        steps = 1j * _COMPLEX_STEP * np.eye(2 * length)[:, None, None]
        slopes = self.equations(s + steps[..., :length], y + steps[..., length:], cases).imag / _COMPLEX_STEP
        slopes = np.moveaxis(slopes, 0, -1)
        return slopes[..., :length].reshape(*s.shape[:-1], -1), slopes[..., length:].reshape(*s.shape[:-1], -1)

    def attainable_part(self, residuals: Array, y: Array) -> Array:
        """The values of the equations, with zeros for those that hold only in a limit, which Newton never reaches."""
        return residuals


class Zero(Cone):
    """s = 0."""

    def locate(self, s: Array, y: Array) -> Location:
        return Location(np.full(s.shape[:-1], NO_SLACK), np.abs(s[..., 0]), np.ones(s.shape[:-1]))

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return s

    def jacobians(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        return np.ones(s.shape), np.zeros(s.shape)


class Nonnegative(Cone):
    """s >= 0."""

    def locate(self, s: Array, y: Array) -> Location:
        difference = (s - y)[..., 0]
        case = np.where(difference > CONE_KINK, NO_MULTIPLIER, NO_SLACK)
        return Location(case, np.abs(np.minimum(s, y))[..., 0], np.abs(difference))

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return ops.where(cases == NO_SLACK, s, y)

    def jacobians(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        is_active = cases == NO_SLACK
        return is_active.astype(float), (~is_active).astype(float)


def by_case(cases: Tensor, no_slack: Tensor, no_multiplier: Tensor, on_boundary: Tensor) -> Tensor:
    return ops.where(cases == NO_SLACK, no_slack, ops.where(cases == NO_MULTIPLIER, no_multiplier, on_boundary))
