"""For each kind of cone, smooth equations that say that a slack s and a multiplier y are complementary.

Which equations hold depends on where s and y lie, so `cases` is decided on the host and then held fixed. The
equations themselves run on any backend. Every array has the shape (samples, cones, length).
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor

_NO_SLACK, _NO_MULTIPLIER, _ON_BOUNDARY = range(3)
_KINK = 1e-11


class Cone(ABC):
    @abstractmethod
    def locate(self, s: Array, y: Array) -> tuple[Array, Array, Array]:
        """For each cone: its case, how far s and y are from optimal, and how far they are from a change of case."""

    @abstractmethod
    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        """`cases` has the shape (samples, cones, 1)."""

    def slopes(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        """The Jacobians of the equations in s and in y, by complex steps, which are exact to rounding."""
        step, s, y, cases = 1e-100j * np.eye(s.shape[-1]), s[..., None, :], y[..., None, :], cases[..., None, :]
        in_s, in_y = self.equations(s + step, y + 0 * step, cases), self.equations(s + 0 * step, y + step, cases)
        return in_s.imag.mT * 1e100, in_y.imag.mT * 1e100


class Zero(Cone):
    def locate(self, s: Array, y: Array) -> tuple[Array, Array, Array]:
        return np.full(s.shape[:-1], _NO_SLACK), np.abs(s[..., 0]), np.ones(s.shape[:-1])

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return s


class Nonnegative(Cone):
    def locate(self, s: Array, y: Array) -> tuple[Array, Array, Array]:
        gap = (s - y)[..., 0]
        return np.where(gap > _KINK, _NO_MULTIPLIER, _NO_SLACK), np.abs(np.minimum(s, y))[..., 0], np.abs(gap)

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return ops.where(cases == _NO_SLACK, s, y)


class Symmetric(Cone):
    """A self-dual cone, on whose boundary the Jordan product of s and y is zero: Alizadeh and Goldfarb (2003)."""

    @abstractmethod
    def product(self, s: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def spectrum(self, v: Array) -> tuple[Array, Array]:
        """The eigenvalues of v in rising order, and its projection onto the cone."""

    def locate(self, s: Array, y: Array) -> tuple[Array, Array, Array]:
        values, projection = self.spectrum(s - y)
        cases = np.where(
            values[..., -1] <= _KINK, _NO_SLACK, np.where(values[..., 0] >= -_KINK, _NO_MULTIPLIER, _ON_BOUNDARY)
        )
        return cases, np.abs(s - projection).max(axis=-1), np.abs(values).min(axis=-1)

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return _by_case(cases, s, y, self.product(s, y))

    def slopes(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        # The other two cases are products with the cone's identity.
        identity = self.identity(s.shape[-1])
        return self.multiplication(_by_case(cases, identity, 0.0, y)), self.multiplication(
            _by_case(cases, 0.0, identity, s)
        )

    @abstractmethod
    def identity(self, length: int) -> Array: ...

    def multiplication(self, v: Array) -> Array:
        """The matrix of the product with v."""
        matrix: Array = self.product(np.eye(v.shape[-1]), v[..., None, :])
        return matrix


class SecondOrder(Symmetric):
    """s[0] >= |s[1:]|."""

    def identity(self, length: int) -> Array:
        return np.eye(1, length)

    def multiplication(self, v: Array) -> Array:
        matrix = v[..., :1, None] * np.eye(v.shape[-1])
        matrix[..., 0, :] = matrix[..., 0] = v
        return matrix

    def product(self, s: Tensor, y: Tensor) -> Tensor:
        rest = s[..., :1] * y[..., 1:] + y[..., :1] * s[..., 1:]
        return ops.concat([ops.sum(s * y, -1, keepdims=True), rest], -1)

    def spectrum(self, v: Array) -> tuple[Array, Array]:
        radius = np.linalg.norm(v[..., 1:], axis=-1, keepdims=True)
        low, high = np.maximum(v[..., :1] - radius, 0), np.maximum(v[..., :1] + radius, 0)
        projection = np.concatenate([high + low, (high - low) * v[..., 1:] / (radius + 1e-300)], axis=-1) / 2
        return v[..., :1] + radius * [-1, 1], projection


class Semidefinite(Symmetric):
    def identity(self, length: int) -> Array:
        identity: Array = _pack(np.eye(math.isqrt(2 * length)))
        return identity

    def product(self, s: Tensor, y: Tensor) -> Tensor:
        product = ops.matmul(_unpack(s), _unpack(y))
        return _pack(product + ops.matrix_transpose(product)) / 2

    def spectrum(self, v: Array) -> tuple[Array, Array]:
        values, vectors = np.linalg.eigh(_unpack(np.nan_to_num(v, posinf=0, neginf=0)))
        return values, _pack(vectors * np.maximum(values, 0)[..., None, :] @ vectors.mT)


def _unpack(v: Tensor) -> Tensor:
    side = math.isqrt(2 * v.shape[-1])
    low, high = np.minimum(*np.indices((side, side))).ravel(), np.maximum(*np.indices((side, side))).ravel()
    entries = ops.multiply(ops.take(v, high * (high + 1) // 2 + low, -1), np.where(low == high, 1, 0.5**0.5))
    return ops.reshape(entries, (*ops.shape(v)[:-1], side, side))


def _pack(matrix: Tensor) -> Tensor:
    side = matrix.shape[-1]
    rows, columns = np.tril_indices(side)
    entries = ops.take(ops.reshape(matrix, (*ops.shape(matrix)[:-2], side**2)), rows * side + columns, -1)
    return ops.multiply(entries, np.where(rows == columns, 1, 2**0.5))


class Exponential(Cone):
    """s = (a, b, c) with b exp(a / b) <= c. On the boundary, s is along (r, 1, eʳ) and y along (-1, r - 1, e⁻ʳ).

    r is read from whichever of them gives it more digits. Where b and y[0] are both zero, the cone has a flat face.
    """

    _RATIO_FROM_SLACK, _RATIO_FROM_MULTIPLIER, _FACE_WITH_SLACK, _FACE_WITH_MULTIPLIER = range(2, 6)

    def locate(self, s: Array, y: Array) -> tuple[Array, Array, Array]:
        slack, multiplier, depths = np.abs(s).max(axis=-1), np.abs(y).max(axis=-1), (_depth(s), _depth(_as_primal(y)))
        from_slack, from_multiplier = s[..., 1], -y[..., 0]
        flat = np.maximum(from_slack / slack, from_multiplier / multiplier) < 1e-7
        choices = {
            _NO_SLACK: slack <= np.maximum(depths[1], _KINK),
            _NO_MULTIPLIER: multiplier <= np.maximum(depths[0], _KINK),
            self._FACE_WITH_SLACK: flat & (s[..., 2] > y[..., 2]),
            self._FACE_WITH_MULTIPLIER: flat,
            self._RATIO_FROM_SLACK: from_slack > from_multiplier,
        }
        cases = np.select(list(choices.values()), list(choices), self._RATIO_FROM_MULTIPLIER)
        errors = np.maximum(np.abs(self.equations(s, y, cases[..., None])).max(axis=-1), -np.minimum(*depths))
        return cases, errors, np.maximum(np.minimum(slack, multiplier), np.maximum(*depths))

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        (a, b, c), (p, q, w), case = ops.unstack(s, -1), ops.unstack(y, -1), cases[..., 0]
        by_slack, by_multiplier = case == self._RATIO_FROM_SLACK, case == self._RATIO_FROM_MULTIPLIER
        top = ops.where(by_slack, a, ops.where(by_multiplier, p - q, 0.0))
        r = top / ops.where(by_slack, b, ops.where(by_multiplier, p, 1.0))
        # Both sides are scaled by the smaller of eʳ and e⁻ʳ, so nothing overflows.
        up, down = ops.exp(ops.where(r > 0, 0.0, r)), ops.exp(ops.where(r > 0, -r, 0.0))
        curved = [c * down - b * up, p * down + w * up, ops.where(by_slack, q - p * (1 - r), a - b * r)]
        flat = [b, p, ops.where(case == self._FACE_WITH_SLACK, w, c)]
        return _by_case(
            cases, s, y, ops.where(cases < self._FACE_WITH_SLACK, ops.stack(curved, -1), ops.stack(flat, -1))
        )


def _as_primal(y: Array) -> Array:
    """A linear map from the dual of the exponential cone onto the cone."""
    return np.stack([y[..., 0] - y[..., 1], -y[..., 0], y[..., 2]], axis=-1)


def _depth(s: Array) -> Array:
    """About the distance to the boundary of the exponential cone, negative outside it."""
    a, b, c = np.moveaxis(s, -1, 0)
    positive_b, positive_c = np.maximum(b, 1e-300), np.maximum(c, 1e-300)
    gaps = np.stack([c - positive_b * np.exp(a / positive_b), positive_b * np.log(positive_c / positive_b) - a])
    inside = np.minimum(gaps.min(axis=0), np.minimum(b, c))
    to_face = np.minimum(np.minimum(-np.abs(b), c), -a)
    outside = np.maximum(np.minimum(gaps.max(axis=0), np.minimum(b, c)), to_face)
    depth: Array = np.where(inside > 0, inside, np.minimum(outside, 0))
    return depth


def _by_case(cases: Tensor, no_slack: Tensor, no_multiplier: Tensor, otherwise: Tensor) -> Tensor:
    return ops.where(cases == _NO_SLACK, no_slack, ops.where(cases == _NO_MULTIPLIER, no_multiplier, otherwise))


CONES = {
    "zero": Zero(),
    "nonnegative": Nonnegative(),
    "second_order": SecondOrder(),
    "semidefinite": Semidefinite(),
    "exponential": Exponential(),
}
