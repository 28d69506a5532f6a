"""Euclidean projections that are a formula: onto the L2 and L-infinity balls, and onto their surfaces."""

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
        radius: The radius of the ball.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.L2Ball(1.0)([3.0, 4.0]).round(6)
        array([0.6, 0.8])
    """

    def forward(self, x: Array) -> ForwardResult:
        length = _lengths(x)
        on_kink = np.abs(length / self.radius - 1) <= KINK
        value = x * (self.radius / np.maximum(length, self.radius))
        return _exact_result(value, finite=np.isfinite(length), degenerate=on_kink)

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        is_inside = ops.all(ops.equal(u, x), -1, keepdims=True)
        radius = float(self.radius)
        # Outside, x · direction is |x|. Inside, the radius keeps the unused branch finite.
        direction = u / radius
        length = ops.where(is_inside, radius, ops.sum(x * direction, -1, keepdims=True))
        return ops.where(is_inside, cotangent, radius / length * _tangential_part(cotangent, direction))

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.sum((x - u) * u / float(self.radius), -1, keepdims=True)


class LInfBall(Projection):
    """The projection of the last axis onto max(|u|) <= radius: u = clip(x, -radius, radius).

    The multipliers are |x - u|.

    Args:
        radius: The radius of the ball.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.LInfBall(1.0)([3.0, -0.5])
        array([ 1. , -0.5])
    """

    keeps_dtype = True

    def forward(self, x: Array) -> ForwardResult:
        on_kink = np.abs(np.abs(x) / self.radius - 1) <= KINK
        return _exact_result(np.clip(x, -self.radius, self.radius), finite=np.isfinite(x), degenerate=on_kink)

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        return ops.where(ops.equal(u, x), cotangent, 0.0)

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.abs(x - u)


class L2Sphere(Projection):
    """The projection of the last axis onto |u| = radius: u = radius x / |x|.

    The multiplier is |x| - radius. Every point is nearest to x = 0, which is degenerate and gives the first axis.

    Args:
        radius: The radius of the sphere.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.L2Sphere(1.0)([0.3, 0.4]).round(6)
        array([0.6, 0.8])
    """

    def forward(self, x: Array) -> ForwardResult:
        length = _lengths(x)
        direction = np.where(length == 0, np.eye(1, x.shape[1]), x / length)
        return _exact_result(self.radius * direction, finite=np.isfinite(length), degenerate=length == 0)

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        direction = u / float(self.radius)
        length = ops.sum(x * direction, -1, keepdims=True)
        gradient = float(self.radius) / ops.where(length > 0, length, 1.0) * _tangential_part(cotangent, direction)
        return ops.where(length > 0, gradient, 0.0)

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.sum((x - u) * u / float(self.radius), -1, keepdims=True)


class LInfSphere(Projection):
    """The projection of the last axis onto max(|u|) = radius.

    From outside it is clip(x, -radius, radius). From inside, the entry of largest size moves out to the surface, and a
    tie is degenerate. The multipliers are |x| - |u|.

    Args:
        radius: The radius of the sphere.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.LInfSphere(1.0)([0.25, -0.5])
        array([ 0.25, -1.  ])
    """

    def forward(self, x: Array) -> ForwardResult:
        sizes = np.abs(x) / self.radius
        is_largest = np.arange(x.shape[1]) == sizes.argmax(axis=1, keepdims=True)
        value = np.where(is_largest | (sizes > 1), np.where(x < 0, -self.radius, self.radius), x)
        # Another entry reaches the surface, or from inside is as near to it. At the centre the two signs tie.
        largest = sizes.max(axis=1, keepdims=True)
        on_kink = ~is_largest & (np.abs(sizes - np.minimum(largest, 1)) <= KINK * np.minimum(largest, 1))
        return _exact_result(value, finite=np.isfinite(x), degenerate=on_kink | (largest == 0))

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        return ops.where(ops.abs(u) < float(self.radius), cotangent, 0.0)

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return ops.sign(ops.stop_gradient(u)) * (x - u)


def _lengths(x: Array) -> Array:
    """The length of each row, as a column. Dividing by the largest entry keeps the squares in range."""
    largest = np.maximum(np.abs(x).max(axis=1, keepdims=True), np.finfo(float).tiny)
    lengths: Array = np.linalg.norm(x / largest, axis=1, keepdims=True) * largest
    return lengths


def _tangential_part(vector: Tensor, direction: Tensor) -> Tensor:
    """`vector` without its part along a direction of unit length."""
    return vector - direction * ops.sum(direction * vector, -1, keepdims=True)


def _exact_result(value: Array, finite: Array, degenerate: Array) -> ForwardResult:
    """A formula's answer. A sample fails unless all of its `finite` hold, and is degenerate if any such flag does."""
    is_finite = finite.all(axis=1)
    code = np.select([~is_finite, degenerate.any(axis=1)], [Status.NOT_FINITE, Status.DEGENERATE], Status.OPTIMAL)
    return ForwardResult(value, code, residual=np.where(is_finite, 0.0, np.inf))
