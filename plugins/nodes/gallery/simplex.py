"""Euclidean projections onto a simplex, an L1 ball and an L1 sphere, which all move every entry by one threshold t.

Michelot's method (1986) finds t without sorting. On the face that the answer lies on, with the normal s = sign(u),
the derivative is du = |s| (dx - s (s · dx) / (s · s)).
"""

from typing import NamedTuple

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.node import Status
from karush.plugins.nodes.gallery.projections import KINK, Projection
from karush.plugins.nodes.kkt.dense import max_entry
from karush.toolkit.jit.kernels import allocate, as_kernel_array, inlined, inner, kernel, run_on_all_cores
from karush.toolkit.nodes import ForwardResult

_OPERATIONS_PER_ENTRY = 8


class Simplex(Projection):
    """The projection of the last axis onto u >= 0 with sum(u) = radius: u = max(x - t, 0).

    An entry of -inf gets zero. The multiplier is t.

    Args:
        radius: The total of the answer.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.Simplex(2.0)([2.0, 1.0, -1.0])
        array([1.5, 0.5, 0. ])
    """

    keeps_dtype = True

    def forward(self, x: Array) -> ForwardResult:
        return ForwardResult(*_project(x, float(self.radius), ball=False, low_precision=bool(self.low_precision)))

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        return _along_face(u, cotangent)

    def vjp_on_host(self, x: Array, u: Array, cotangent: Array) -> Array:
        return _along_face_on_host(u, cotangent)

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return _threshold(x, u)


class Sparsemax(Simplex):
    """A softmax that gives exact zeros: the projection of the last axis onto the probability simplex.

    u = max(x - t, 0) with sum(u) = 1. An entry of -inf gets zero. Martins and Astudillo (2016).

    Args:
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.Sparsemax()([1.0, 0.5, -1.0])
        array([0.75, 0.25, 0.  ])
    """

    def __init__(self, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)


class L1Ball(Projection):
    """The projection of the last axis onto sum(|u|) <= radius: u = sign(x) max(|x| - t, 0).

    The multiplier is t, which is zero inside the ball. Duchi and others (2008).

    Args:
        radius: That of the ball.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.L1Ball(1.0)([1.0, -0.5, 0.1])
        array([ 0.75, -0.25,  0.  ])
    """

    keeps_dtype = True

    def forward(self, x: Array) -> ForwardResult:
        return ForwardResult(*_project(x, float(self.radius), ball=True, low_precision=bool(self.low_precision)))

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        is_inside = ops.all(ops.equal(u, x), -1, keepdims=True)
        return ops.where(is_inside, cotangent, _along_face(u, cotangent))

    def vjp_on_host(self, x: Array, u: Array, cotangent: Array) -> Array:
        is_inside = (u == x).all(axis=-1, keepdims=True)
        return np.where(is_inside, cotangent, _along_face_on_host(u, cotangent))

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return _threshold(x, u)


class L1Sphere(Projection):
    """The projection of the last axis onto sum(|u|) = radius: u = sign(x) max(|x| - t, 0).

    The multiplier is t, which is negative inside the sphere. There an entry of zero may move either way, so its sample
    is degenerate.

    Args:
        radius: That of the sphere.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.L1Sphere(1.0)([0.5, -0.25])
        array([ 0.625, -0.375])
    """

    def forward(self, x: Array) -> ForwardResult:
        sizes, code, residual = _project(np.abs(x), float(self.radius), ball=False, low_precision=False)
        is_tied = ((x == 0) & (sizes > 0)).any(axis=1) & (code == Status.OPTIMAL)
        return ForwardResult(np.where(x < 0, -sizes, sizes), np.where(is_tied, Status.DEGENERATE, code), residual)

    def vjp(self, x: Tensor, u: Tensor, cotangent: Tensor) -> Tensor:
        return _along_face(u, cotangent)

    def multipliers(self, x: Tensor, u: Tensor) -> Tensor:
        return _threshold(x, u)


def _face(u: Tensor) -> tuple[Tensor, Tensor]:
    """The normal of the face, and its squared length, which counts the entries that are not zero."""
    normal = ops.sign(ops.stop_gradient(u))
    return normal, ops.clip(ops.sum(normal * normal, -1, keepdims=True), 1.0)


def _along_face(u: Tensor, cotangent: Tensor) -> Tensor:
    normal, count = _face(u)
    signed = normal * cotangent
    return normal * (signed - ops.sum(signed, -1, keepdims=True) / count)


def _threshold(x: Tensor, u: Tensor) -> Tensor:
    """Each entry that is not zero has shrunk by t."""
    normal, count = _face(u)
    shrinkage = normal * ops.where(ops.not_equal(normal, 0.0), x - u, 0.0)
    return ops.sum(shrinkage, -1, keepdims=True) / count


def _along_face_on_host(u: Array, cotangent: Array) -> Array:
    gradient = np.empty(u.shape, u.dtype)
    _along_face_kernel(as_kernel_array(u, u.dtype), as_kernel_array(cotangent, u.dtype), gradient)
    return gradient


@kernel
def _along_face_kernel(u: Array, cotangent: Array, gradient: Array) -> None:
    for s in range(len(u)):
        total = 0.0
        count = 0.0
        for i in range(u.shape[1]):
            total += _sign(u[s, i]) * cotangent[s, i]
            count += abs(_sign(u[s, i]))
        mean = total / max(count, 1.0)
        for i in range(u.shape[1]):
            gradient[s, i] = _sign(u[s, i]) * (_sign(u[s, i]) * cotangent[s, i] - mean)


@inlined
def _sign(x: float) -> float:
    if x > 0:
        return 1.0
    return -1.0 if x < 0 else 0.0


class _Projections(NamedTuple):
    value: Array
    code: Array
    residual: Array


def _project(x: Array, radius: float, ball: bool, low_precision: bool) -> _Projections:
    samples, size = x.shape
    # Writing the caller's precision at once saves a pass over the answer.
    value = allocate(x.shape, np.float32 if low_precision else np.float64)
    results = _Projections(value, np.empty(samples, int), np.empty(samples))
    sizes = np.abs(x) if ball else x
    run_on_all_cores(_shrink, samples, _OPERATIONS_PER_ENTRY * size, sizes, radius, ball, results, scratch=[size])
    if ball:
        np.copysign(results.value, x, out=results.value)
    return results


@kernel
def _shrink(first: int, last: int, x: Array, radius: float, ball: bool, results: _Projections, scratch: Array) -> None:
    """Solve sum(max(x - t, 0)) = radius for t. For a ball, t is at least zero."""
    size = x.shape[1]
    for s in range(first, last):
        # Measuring from the largest entry keeps every digit, however large the entries are.
        origin = max_entry(x[s], size)
        if not abs(origin) < np.inf:
            results.code[s] = Status.NOT_FINITE.value
            results.residual[s] = np.inf
            continue
        level = _michelot(x[s], origin, radius, scratch)
        inside = ball and level + origin < 0
        if inside:
            level = origin = 0.0
        total = 0.0
        kinks = 0
        for i in range(size):
            gap = (x[s, i] - origin) - level
            value = gap if gap > 0 else 0.0
            results.value[s, i] = value
            total += value
            kinks += 1 if abs(gap) <= KINK * radius else 0
        on_surface = ball and abs(level + origin) <= KINK * radius
        on_kink = (kinks > 0 or on_surface) and total >= radius * (1 - KINK)
        results.code[s] = Status.DEGENERATE.value if on_kink else Status.OPTIMAL.value
        results.residual[s] = 0.0 if inside else abs(total / radius - 1)


@inner
def _michelot(x: Array, origin: float, radius: float, candidates: Array) -> float:
    """t - origin. Each round takes the t at which the candidates sum to the radius, and drops those below it.

    Every entry is written, and the count moves on only past one that is kept, so that the loops have no branch.
    """
    count = 0
    for entry in x:
        candidates[count] = entry - origin
        count += 1 if entry - origin > -radius else 0
    while True:
        total = 0.0
        for i in range(count):
            total += candidates[i]
        level = (total - radius) / count
        kept = 0
        for i in range(count):
            candidates[kept] = candidates[i]
            kept += 1 if candidates[i] > level else 0
        if kept == count:
            return level
        count = kept
