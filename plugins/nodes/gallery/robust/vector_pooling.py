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
from karush.plugins.nodes.gallery.robust.mean_shift import find_best_start, find_rough_median, squared_distances
from karush.plugins.nodes.gallery.robust.penalties import Penalty, penalty_named
from karush.plugins.nodes.gallery.robust.pooling import RobustPoolBase
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE, POLISH_GOAL, TINY
from karush.plugins.nodes.solvers.anderson import accelerate
from karush.toolkit.nodes import Equation, ForwardResult, Shape, solve_by_inverse, vecmat

_MAX_ITERATIONS = 2000
_ENTRIES_AT_ONCE = 2**19
"""A block of samples this large stays in the cache for all its passes."""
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
        parts = [self._solve(x[block]) for block in _blocks(x)]
        value, code, residual, inverse = map(np.concatenate, zip(*parts, strict=True))
        return ForwardResult(value, code, residual, saved=[inverse])

    def _solve(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """The answers, their status codes and residuals, and the inverses of their Hessians."""
        penalty = penalty_named(self.penalty)
        scale = float(self.scale)
        origin = find_rough_median(x) if penalty.is_convex else find_best_start(x, penalty, scale)
        # Measured from near the answer, the distances lose no digits.
        points = x - origin[:, None]
        points /= scale
        lengths = np.vecdot(points, points)
        finite = np.isfinite(lengths).all(axis=1)
        points[~finite] = 0
        lengths[~finite] = 0

        def weighted_mean(v: Array) -> Array:
            weights = penalty.weight(squared_distances(points, lengths, v[:, None])[:, 0])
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
        return origin + scale * v, code, residual, inverse

    def vjp(self, x: Tensor, u: Tensor, inverse: Tensor, cotangent: Tensor) -> Tensor:
        """With z = H⁻¹ cotangent, each point's gradient is its own term of the Hessian H, times z."""
        offsets, weights, radial_weights = self._weigh(x, u)
        equation = Equation(get_backend(u), _hessian_residual, solve_by_inverse)
        z = equation.root(vecmat(cotangent, inverse), [inverse], [offsets, weights, radial_weights, cotangent])
        along_offsets = radial_weights * vecmat(z, ops.matrix_transpose(offsets))
        return ops.expand_dims(weights) * ops.expand_dims(z, 1) + ops.expand_dims(along_offsets) * offsets

    def vjp_on_host(self, x: Array, u: Array, inverse: Array, cotangent: Array) -> Array:
        """The same, a block at a time and in place."""
        z = vecmat(cotangent, inverse)
        gradient = np.empty(x.shape)
        for block in _blocks(x):
            offsets, weights, radial_weights = self._weigh(x[block], u[block])
            offsets *= (radial_weights * vecmat(z[block], offsets.mT))[..., None]
            np.einsum("bp,bn->bpn", weights, z[block], out=gradient[block])
            gradient[block] += offsets
        return gradient

    def _weigh(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each point's offset, and the factors of I and of the offset's outer product in its term of the Hessian."""
        penalty = penalty_named(self.penalty)
        offsets = x - ops.expand_dims(u, 1)
        squares = ops.einsum("bpn,bpn->bp", offsets, offsets) / float(self.scale) ** 2
        return offsets, penalty.weight(squares), 2 * penalty.weight_slope(squares) / float(self.scale) ** 2


def _blocks(x: Array) -> list[slice]:
    samples = max(_ENTRIES_AT_ONCE // math.prod(x.shape[1:]), 1)
    return [slice(first, first + samples) for first in range(0, len(x), samples)]


def _hessian_residual(z: Tensor, offsets: Tensor, weights: Tensor, radial_weights: Tensor, right: Tensor) -> Tensor:
    """H z - right"""
    along_offsets = radial_weights * vecmat(z, ops.matrix_transpose(offsets))
    return ops.sum(weights, -1, keepdims=True) * z + vecmat(along_offsets, offsets) - right


def _invert_hessian(penalty: Penalty, errors: Array, squares: Array) -> tuple[Array, Array]:
    """The pseudo-inverse, and a bound under the least eigenvalue over the total weight. It overwrites `errors`."""
    total_weight = penalty.weight(squares).sum(axis=1)[:, None, None] + TINY
    # No penalty's weight rises with the distance, so H = total_weight (I - BᵀB).
    errors *= np.sqrt(-2 * penalty.weight_slope(squares)[..., None] / total_weight)
    _, points, size = errors.shape
    # B Bᵀ has the same eigenvalues as BᵀB, but for zeros.
    gram = errors @ errors.mT if points < size else errors.mT @ errors
    identity = np.eye(gram.shape[1])
    relative = identity - gram
    # The largest eigenvalue is at most the Frobenius norm, which saves most samples the decomposition.
    least = 1 - np.sqrt(np.einsum("bij,bij->b", gram, gram))
    in_doubt = ~(least > _FLAT)
    inverse = np.linalg.inv(np.where(in_doubt[:, None, None], identity, relative))
    if in_doubt.any():
        values, vectors = np.linalg.eigh(np.nan_to_num(relative[in_doubt]))
        least[in_doubt] = values[:, 0]
        # In Woodbury's identity below, -1 cancels the identity along a flat direction.
        of_flat = -1 if points < size else 0
        inverse[in_doubt] = vectors * np.where(np.abs(values) > _FLAT, 1 / values, of_flat)[:, None] @ vectors.mT
    if points < size:
        inverse = errors.mT @ (inverse @ errors)
        inverse[:, np.arange(size), np.arange(size)] += 1
    inverse /= total_weight
    return inverse, least
