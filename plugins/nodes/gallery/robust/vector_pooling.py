"""Robust pooling of vectors: Gould and others, "Exploiting problem structure in deep declarative networks" (2022).

With the errors e = (x - u) / scale and the penalty's weights w(|e|²), the answer makes sum(w e) zero. So it is a fixed
point of the weighted mean, which is iteratively reweighted least squares, and Anderson's method accelerates that.
The Hessian is the sum over the points of w I + 2 w' e eᵀ.
"""

import math
from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, check_positive
from karush.core.node import Status
from karush.plugins.nodes.gallery.projections import KINK
from karush.plugins.nodes.gallery.robust.penalties import Penalty, penalty_named
from karush.plugins.nodes.gallery.robust.pooling import (
    MEAN_SHIFT_STEPS,
    SEARCH_SAMPLE_SIZE,
    START_STRIDE,
    RobustPoolBase,
)
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE, POLISH_GOAL, TINY
from karush.plugins.nodes.solvers.anderson import accelerate
from karush.toolkit.nodes import Equation, ForwardResult, Shape, solve_by_inverse, vecmat

_MAX_ITERATIONS = 2000
_FLAT = 1e-9
"""A curvature below this share of the total weight is no curvature."""


class RobustVectorPool(RobustPoolBase):
    """A mean of vectors that resists outliers: argmin over u of the sum of penalty(|u - x[i]| / scale).

    x has the shape (points, n) after any batch axes, and the answer has the shape (n,). A point counts as an outlier as
    a whole, whereas `RobustPool` treats each coordinate by itself.

    Args:
        penalty: As for `RobustPool`. Where it is not convex, the search begins at the best of up to 33 of the points
            and their median, and ends at a verified local minimum.
        scale: The distance beyond which a point counts as an outlier.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.RobustVectorPool("truncated_quadratic")([[1.0, 2.0], [1.5, 2.5], [9.0, 2.0]]).round(6)
        array([1.25, 2.25])
    """

    input_ranks = (2,)

    def value_shape(self, x: Shape) -> Shape:
        check_positive("scale", self.scale)
        if 0 in x:
            raise InputError(f"RobustVectorPool needs a point with an entry, but a sample has the shape {x}.")
        return x[1:]

    def saved_shapes(self, x: Shape) -> Sequence[Shape]:
        return [(x[1], x[1])]

    def forward(self, x: Array) -> ForwardResult:
        penalty = penalty_named(self.penalty)
        scale = float(self.scale)
        origin = _start(x, penalty, scale)
        # Measured from near the answer, |p - v|² = |p|² - 2 p · v + |v|² loses no digits, and is one matrix product.
        points = x - origin[:, None]
        points /= scale
        lengths = np.vecdot(points, points)
        finite = np.isfinite(lengths).all(axis=1)
        points[~finite] = 0
        lengths[~finite] = 0

        def weighted_mean(v: Array) -> Array:
            weights = penalty.weight(_squared_distances(points, lengths, v[:, None])[:, 0])
            mean: Array = vecmat(weights, points) / weights.sum(axis=1, keepdims=True)
            return mean

        first_weights = penalty.weight(lengths)
        spread = np.vecdot(first_weights, np.sqrt(lengths)) / first_weights.sum(axis=1)
        v, step = accelerate(weighted_mean, np.zeros(origin.shape), lambda _: POLISH_GOAL * spread, _MAX_ITERATIONS)
        residual = step / (spread + TINY)

        errors = np.subtract(points, v[:, None], out=points)
        squares = np.vecdot(errors, errors)
        inverse, least_curvature = _invert_hessian(penalty, errors, squares)
        on_kink = penalty.has_kink & (np.abs(squares - 1) < 2 * KINK).any(axis=1)
        code = np.select(
            [~finite, ~(residual <= KKT_TOLERANCE), least_curvature < -_FLAT, on_kink | (least_curvature <= _FLAT)],
            [Status.NOT_FINITE, Status.NOT_CONVERGED, Status.NOT_A_MINIMUM, Status.DEGENERATE],
            Status.OPTIMAL,
        )
        return ForwardResult(origin + scale * v, code, residual, saved=[inverse])

    def vjp(self, x: Tensor, u: Tensor, inverse: Tensor, cotangent: Tensor) -> Tensor:
        """With z = H⁻¹ cotangent, each point's gradient is its own term of the Hessian H, times z."""
        penalty = penalty_named(self.penalty)
        offsets = x - ops.expand_dims(u, 1)
        squares = ops.einsum("bpn,bpn->bp", offsets, offsets) / float(self.scale) ** 2
        weights = penalty.weight(squares)
        radial_weights = 2 * penalty.weight_slope(squares) / float(self.scale) ** 2
        equation = Equation(get_backend(u), _hessian_residual, solve_by_inverse)
        z = equation.root(vecmat(cotangent, inverse), [inverse], [offsets, weights, radial_weights, cotangent])
        along_offsets = radial_weights * vecmat(z, ops.matrix_transpose(offsets))
        return ops.expand_dims(weights) * ops.expand_dims(z, 1) + ops.expand_dims(along_offsets) * offsets


def _hessian_residual(z: Tensor, offsets: Tensor, weights: Tensor, radial_weights: Tensor, right: Tensor) -> Tensor:
    """H z - right"""
    along_offsets = radial_weights * vecmat(z, ops.matrix_transpose(offsets))
    return ops.sum(weights, -1, keepdims=True) * z + vecmat(along_offsets, offsets) - right


def _invert_hessian(penalty: Penalty, errors: Array, squares: Array) -> tuple[Array, Array]:
    """The pseudo-inverse, and a bound under the least eigenvalue over the total weight. It overwrites `errors`."""
    total_weight = penalty.weight(squares).sum(axis=1)[:, None, None] + TINY
    # No penalty's weight rises with the distance, so H = total_weight (I - BᵀB).
    errors *= np.sqrt(-2 * penalty.weight_slope(squares)[..., None] / total_weight)
    identity = np.eye(errors.shape[2])
    relative = identity - errors.mT @ errors
    # The largest eigenvalue of BᵀB is at most its Frobenius norm, which saves most samples the decomposition.
    least = 1 - np.linalg.norm(identity - relative, axis=(1, 2))
    in_doubt = ~(least > _FLAT)
    inverse = np.linalg.inv(np.where(in_doubt[:, None, None], identity, relative))
    values, vectors = np.linalg.eigh(np.nan_to_num(relative[in_doubt]))
    least[in_doubt] = values[:, 0]
    inverse[in_doubt] = vectors * np.where(np.abs(values) > _FLAT, 1 / values, 0)[:, None] @ vectors.mT
    return inverse / total_weight, least


def _start(x: Array, penalty: Penalty, scale: float) -> Array:
    """The median of some points, or with a penalty that is not convex, the best of several starts.

    Each start takes a few mean-shift steps, so that it is judged near the bottom of its valley.
    """
    thinned = x[:, np.unique(np.linspace(0, x.shape[1] - 1, SEARCH_SAMPLE_SIZE).astype(int))]
    median: Array = np.median(thinned, axis=1)
    if penalty.is_convex:
        return median
    points = (thinned - median[:, None]) / scale
    lengths = np.vecdot(points, points)
    stride = math.ceil(START_STRIDE * points.shape[1] / SEARCH_SAMPLE_SIZE)
    starts = np.concatenate([points[:, ::stride], np.zeros_like(points[:, :1])], axis=1)
    for _ in range(MEAN_SHIFT_STEPS):
        weights = penalty.weight(_squared_distances(points, lengths, starts))
        totals = weights.sum(axis=2, keepdims=True)
        starts = np.where(totals > 0, weights @ points / totals, starts)
    if points.shape[1] < x.shape[1]:
        points = (x - median[:, None]) / scale
        lengths = np.vecdot(points, points)
    objectives = penalty.value(_squared_distances(points, lengths, starts)).sum(axis=2)
    best: Array = median + scale * starts[np.arange(len(x)), np.nan_to_num(objectives, nan=np.inf).argmin(axis=1)]
    return best


def _squared_distances(points: Array, lengths: Array, centres: Array) -> Array:
    """From each centre to each point, whose squared lengths are known."""
    squares: Array = lengths[:, None] - 2 * centres @ points.mT + np.vecdot(centres, centres)[..., None]
    return np.maximum(squares, 0, out=squares)
