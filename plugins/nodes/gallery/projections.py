"""Euclidean projections that are a formula: onto the L2 and L-infinity balls."""

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.node import Status
from karush.toolkit.nodes import ClosedFormNode, ForwardResult, Shape

KINK = 1e-12
"""A point this close to where the derivative jumps, relative to the radius, is degenerate."""


class Projection(ClosedFormNode):
    """argmin of |u - x|² / 2 over a set with a radius, along the last axis."""

    def __init__(self, radius: float = 1.0, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_positive("radius", radius)
        self.radius = radius

    def value_shape(self, x: Shape) -> Shape:
        check_positive("radius", self.radius)
        if x == (0,):
            raise InputError(f"{type(self).__name__} needs at least one entry on the last axis.")
        return x


class L2Ball(Projection):
    """The projection of the last axis onto |u| <= radius: u = x min(1, radius / |x|).

    The multiplier is max(|x| - radius, 0).

    Args:
        radius: That of the ball.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.L2Ball(1.0)([3.0, 4.0]).round(6)
        array([0.6, 0.8])
    """

    def forward(self, x: Array) -> ForwardResult:
        length = vector_lengths(x)
        on_kink = np.abs(length / self.radius - 1) <= KINK
        value = x * (self.radius / np.maximum(length, self.radius))
        return exact_result(value, finite=np.isfinite(length), degenerate=on_kink)

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        is_inside = ops.all(ops.equal(u, x), -1, keepdims=True)
        radius = float(self.radius)
        # Outside, x · direction is |x|. Inside, the radius keeps the unused branch finite.
        direction = u / radius
        length = ops.where(is_inside, radius, ops.sum(x * direction, -1, keepdims=True))
        return ops.where(is_inside, cotangent, radius / length * tangential_part(cotangent, direction))

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.sum((x - u) * u / float(self.radius), -1, keepdims=True)


class LInfBall(Projection):
    """The projection of the last axis onto max(|u|) <= radius: u = clip(x, -radius, radius).

    The multipliers are |x - u|.

    Args:
        radius: That of the ball.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.LInfBall(1.0)([3.0, -0.5])
        array([ 1. , -0.5])
    """

    keeps_dtype = True

    def forward(self, x: Array) -> ForwardResult:
        on_kink = np.abs(np.abs(x) / self.radius - 1) <= KINK
        return exact_result(np.clip(x, -self.radius, self.radius), finite=np.isfinite(x), degenerate=on_kink)

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        return ops.where(ops.equal(u, x), cotangent, 0.0)

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.abs(x - u)


def vector_lengths(x: Array) -> Array:
    """The length of each row, as a column. Dividing by the largest entry keeps the squares in range."""
    largest = np.maximum(np.abs(x).max(axis=1, keepdims=True), np.finfo(float).tiny)
    lengths: Array = np.linalg.norm(x / largest, axis=1, keepdims=True) * largest
    return lengths


def tangential_part(vector: Tensor, direction: Tensor) -> Tensor:
    """`vector` without its part along a direction of unit length."""
    return vector - direction * ops.sum(direction * vector, -1, keepdims=True)


def exact_result(value: Array, finite: Array, degenerate: Array) -> ForwardResult:
    """A formula's answer. A sample fails unless all of its `finite` hold, and is degenerate if any such flag does."""
    is_finite = finite.all(axis=1)
    code = np.select([~is_finite, degenerate.any(axis=1)], [Status.NOT_FINITE, Status.DEGENERATE], Status.OPTIMAL)
    return ForwardResult(value, code, residual=np.where(is_finite, 0.0, np.inf))
