"""For each kind of cone, smooth equations that say that a slack s and a multiplier y are complementary.

Which equations hold depends on where s and y lie, so each cone's case is decided on the host and then held fixed. The
equations themselves run on any backend. s and y have the shape (samples, cones, length).
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.nodes.kkt.tolerances import CONE_KINK, FLAT_FACE, TINY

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

    def jacobians(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        """Those of the equations in s and in y, by complex steps, which are exact to rounding."""
        steps = 1j * _COMPLEX_STEP * np.eye(s.shape[-1])
        s, y = (x[..., None, :] + np.zeros_like(steps) for x in (s, y))
        in_s = self.equations(s + steps, y, cases[..., None, :])
        in_y = self.equations(s, y + steps, cases[..., None, :])
        return in_s.imag.mT / _COMPLEX_STEP, in_y.imag.mT / _COMPLEX_STEP

    def attainable_part(self, residuals: Array, y: Array) -> Array:
        """The values of the equations, with zeros for those that hold only in a limit, which Newton never reaches."""
        return residuals


class Zero(Cone):
    """s = 0."""

    def locate(self, s: Array, y: Array) -> Location:
        return Location(np.full(s.shape[:-1], NO_SLACK), np.abs(s[..., 0]), np.ones(s.shape[:-1]))

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return s


class Nonnegative(Cone):
    """s >= 0."""

    def locate(self, s: Array, y: Array) -> Location:
        difference = (s - y)[..., 0]
        case = np.where(difference > CONE_KINK, NO_MULTIPLIER, NO_SLACK)
        return Location(case, np.abs(np.minimum(s, y))[..., 0], np.abs(difference))

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return ops.where(cases == NO_SLACK, s, y)


class Symmetric(Cone):
    """A self-dual cone, on whose boundary the Jordan product of s and y is zero: Alizadeh and Goldfarb (2003)."""

    @abstractmethod
    def jordan_product(self, s: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def identity(self, length: int) -> Array:
        """The identity of the Jordan product."""

    @abstractmethod
    def decompose(self, v: Array) -> tuple[Array, Array]:
        """The eigenvalues of v in rising order, and its projection onto the cone."""

    def product_matrix(self, v: Array) -> Array:
        """The matrix of the Jordan product with v."""
        matrix: Array = self.jordan_product(np.eye(v.shape[-1]), v[..., None, :])
        return matrix

    def locate(self, s: Array, y: Array) -> Location:
        # By Moreau's decomposition, s and y are complementary just when s is the projection of s - y.
        eigenvalues, projection = self.decompose(s - y)
        all_negative = eigenvalues[..., -1] <= CONE_KINK
        all_positive = eigenvalues[..., 0] >= -CONE_KINK
        case = np.where(all_negative, NO_SLACK, np.where(all_positive, NO_MULTIPLIER, ON_BOUNDARY))
        return Location(case, np.abs(s - projection).max(axis=-1), np.abs(eigenvalues).min(axis=-1))

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return _by_case(cases, s, y, self.jordan_product(s, y))

    def jacobians(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        # The other two cases are products with the identity.
        identity = self.identity(s.shape[-1])
        in_s = self.product_matrix(_by_case(cases, identity, 0.0, y))
        in_y = self.product_matrix(_by_case(cases, 0.0, identity, s))
        return in_s, in_y


class SecondOrder(Symmetric):
    """s[0] >= |s[1:]|."""

    def jordan_product(self, s: Tensor, y: Tensor) -> Tensor:
        tail = s[..., :1] * y[..., 1:] + y[..., :1] * s[..., 1:]
        return ops.concat([ops.sum(s * y, -1, keepdims=True), tail], -1)

    def identity(self, length: int) -> Array:
        return np.eye(1, length)

    def decompose(self, v: Array) -> tuple[Array, Array]:
        head = v[..., :1]
        tail = v[..., 1:]
        radius = np.linalg.norm(tail, axis=-1, keepdims=True)
        low = np.maximum(head - radius, 0)
        high = np.maximum(head + radius, 0)
        projection = np.concatenate([high + low, (high - low) * tail / (radius + TINY)], axis=-1) / 2
        return head + radius * [-1, 1], projection

    def product_matrix(self, v: Array) -> Array:
        arrow = v[..., :1, None] * np.eye(v.shape[-1])
        arrow[..., 0, :] = v
        arrow[..., 0] = v
        return arrow


class Semidefinite(Symmetric):
    """s is a positive semidefinite matrix, packed as `ConeSizes` describes."""

    def jordan_product(self, s: Tensor, y: Tensor) -> Tensor:
        product = ops.matmul(_unpack(s), _unpack(y))
        return _pack(product + ops.matrix_transpose(product)) / 2

    def identity(self, length: int) -> Array:
        identity: Array = _pack(np.eye(math.isqrt(2 * length)))
        return identity

    def decompose(self, v: Array) -> tuple[Array, Array]:
        eigenvalues, vectors = np.linalg.eigh(_unpack(np.nan_to_num(v, posinf=0, neginf=0)))
        return eigenvalues, _pack(vectors * np.maximum(eigenvalues, 0)[..., None, :] @ vectors.mT)


def _unpack(v: Tensor) -> Tensor:
    side = math.isqrt(2 * v.shape[-1])
    rows, columns = np.indices((side, side)).reshape(2, -1)
    low = np.minimum(rows, columns)
    high = np.maximum(rows, columns)
    entries = ops.multiply(ops.take(v, high * (high + 1) // 2 + low, -1), np.where(low == high, 1, 0.5**0.5))
    return ops.reshape(entries, (*ops.shape(v)[:-1], side, side))


def _pack(matrix: Tensor) -> Tensor:
    side = matrix.shape[-1]
    rows, columns = np.tril_indices(side)
    entries = ops.take(ops.reshape(matrix, (*ops.shape(matrix)[:-2], side**2)), rows * side + columns, -1)
    return ops.multiply(entries, np.where(rows == columns, 1, 2**0.5))


class Exponential(Cone):
    """s = (a, b, c) with b exp(a / b) <= c, and y = (p, q, w) in the dual cone.

    On the boundary, s is along (r, 1, eʳ) and y along (-1, r - 1, e⁻ʳ). The ratio r is read from whichever of them
    gives it more digits. Where b and p are both zero, the cone has a flat face.
    """

    RATIO_FROM_SLACK = ON_BOUNDARY
    RATIO_FROM_MULTIPLIER = ON_BOUNDARY + 1
    FACE_WITH_SLACK = ON_BOUNDARY + 2
    FACE_WITH_MULTIPLIER = ON_BOUNDARY + 3

    def locate(self, s: Array, y: Array) -> Location:
        slack_size = np.abs(s).max(axis=-1)
        multiplier_size = np.abs(y).max(axis=-1)
        slack_depth = _exponential_depth(s)
        multiplier_depth = _exponential_depth(_dual_to_primal(y))
        slack_divisor = s[..., 1]
        multiplier_divisor = -y[..., 0]
        on_face = np.maximum(slack_divisor / slack_size, multiplier_divisor / multiplier_size) < FLAT_FACE
        conditions = {
            NO_SLACK: slack_size <= np.maximum(multiplier_depth, CONE_KINK),
            NO_MULTIPLIER: multiplier_size <= np.maximum(slack_depth, CONE_KINK),
            self.FACE_WITH_SLACK: on_face & (s[..., 2] > y[..., 2]),
            self.FACE_WITH_MULTIPLIER: on_face,
            self.RATIO_FROM_SLACK: slack_divisor > multiplier_divisor,
        }
        case = np.select(list(conditions.values()), list(conditions), self.RATIO_FROM_MULTIPLIER)
        violation = -np.minimum(slack_depth, multiplier_depth)
        error = np.maximum(np.abs(self.equations(s, y, case[..., None])).max(axis=-1), violation)
        margin = np.maximum(np.minimum(slack_size, multiplier_size), np.maximum(slack_depth, multiplier_depth))
        return Location(case, error, margin)

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        a, b, c = ops.unstack(s, -1)
        p, q, w = ops.unstack(y, -1)
        case = cases[..., 0]
        from_slack = case == self.RATIO_FROM_SLACK
        from_multiplier = case == self.RATIO_FROM_MULTIPLIER
        numerator = ops.where(from_slack, a, ops.where(from_multiplier, p - q, 0.0))
        r = numerator / ops.where(from_slack, b, ops.where(from_multiplier, p, 1.0))
        # eʳ is written as up / down, where neither exceeds one, so nothing overflows.
        up = ops.exp(ops.where(r > 0, 0.0, r))
        down = ops.exp(ops.where(r > 0, -r, 0.0))
        same_ratio = ops.where(from_slack, q - p * (1 - r), a - b * r)
        on_curve = ops.stack([c * down - b * up, p * down + w * up, same_ratio], -1)
        on_face = ops.stack([b, p, ops.where(case == self.FACE_WITH_SLACK, w, c)], -1)
        return _by_case(cases, s, y, ops.where(cases < self.FACE_WITH_SLACK, on_curve, on_face))

    def attainable_part(self, residuals: Array, y: Array) -> Array:
        # A term such as 0 * log(u) has p = 0, so p + w eʳ = 0 sends r to minus infinity, and c = b eʳ to zero.
        is_limit = (y[..., :1] == 0) & (np.arange(3) < 2)
        return np.where(is_limit, 0, residuals)


def _dual_to_primal(y: Array) -> Array:
    """A linear map from the dual of the exponential cone onto the cone."""
    return np.stack([y[..., 0] - y[..., 1], -y[..., 0], y[..., 2]], axis=-1)


def _exponential_depth(s: Array) -> Array:
    """About the distance to the boundary of the exponential cone, negative outside it."""
    a, b, c = np.moveaxis(s, -1, 0)
    positive_b = np.maximum(b, TINY)
    positive_c = np.maximum(c, TINY)
    room_in_c = c - positive_b * np.exp(a / positive_b)
    room_in_a = positive_b * np.log(positive_c / positive_b) - a
    room_in_signs = np.minimum(b, c)
    inside = np.minimum(np.minimum(room_in_c, room_in_a), room_in_signs)
    to_curve = np.minimum(np.maximum(room_in_c, room_in_a), room_in_signs)
    to_face = np.minimum(np.minimum(-np.abs(b), c), -a)
    depth: Array = np.where(inside > 0, inside, np.minimum(np.maximum(to_curve, to_face), 0))
    return depth


def _by_case(cases: Tensor, no_slack: Tensor, no_multiplier: Tensor, on_boundary: Tensor) -> Tensor:
    return ops.where(cases == NO_SLACK, no_slack, ops.where(cases == NO_MULTIPLIER, no_multiplier, on_boundary))


CONES: dict[str, Cone] = {
    "zero": Zero(),
    "nonnegative": Nonnegative(),
    "second_order": SecondOrder(),
    "semidefinite": Semidefinite(),
    "exponential": Exponential(),
}
"""By the names in `ConeSizes`."""
