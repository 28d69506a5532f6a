"""The second-order cone and the semidefinite cone."""

import math
from abc import abstractmethod
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.nodes.conic.cones.base import NO_MULTIPLIER, NO_SLACK, ON_BOUNDARY, Cone, Location, by_case
from karush.plugins.nodes.kkt.tolerances import CONE_KINK, TINY


class _ProductMatrix(NamedTuple):
    """The matrix of the Jordan product with v has the entries weights * v[sources]."""

    rows: Array
    columns: Array
    sources: Array
    weights: Array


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

    @abstractmethod
    def product_matrix(self, length: int) -> _ProductMatrix: ...

    def pattern(self, length: int) -> tuple[Array, Array]:
        matrix = self.product_matrix(length)
        return matrix.rows, matrix.columns

    def locate(self, s: Array, y: Array) -> Location:
        # By Moreau's decomposition, s and y are complementary just when s is the projection of s - y.
        eigenvalues, projection = self.decompose(s - y)
        all_negative = eigenvalues[..., -1] <= CONE_KINK
        all_positive = eigenvalues[..., 0] >= -CONE_KINK
        case = np.where(all_negative, NO_SLACK, np.where(all_positive, NO_MULTIPLIER, ON_BOUNDARY))
        return Location(case, np.abs(s - projection).max(axis=-1), np.abs(eigenvalues).min(axis=-1))

    def equations(self, s: Tensor, y: Tensor, cases: Tensor) -> Tensor:
        return by_case(cases, s, y, self.jordan_product(s, y))

    def jacobians(self, s: Array, y: Array, cases: Array) -> tuple[Array, Array]:
        # The other two cases are products with the identity.
        identity = self.identity(s.shape[-1])
        matrix = self.product_matrix(s.shape[-1])
        in_s = matrix.weights * by_case(cases, identity, 0.0, y).take(matrix.sources, -1)
        in_y = matrix.weights * by_case(cases, 0.0, identity, s).take(matrix.sources, -1)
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

    def product_matrix(self, length: int) -> _ProductMatrix:
        """An arrow: v[0] on the diagonal, and v in the first row and column."""
        every = np.arange(length)
        tail = every[1:]
        head = np.zeros_like(tail)
        rows = np.concatenate([every, head, tail])
        columns = np.concatenate([every, tail, head])
        return _ProductMatrix(rows, columns, np.concatenate([[0], head, tail, tail]), np.ones(len(rows)))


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

    def product_matrix(self, length: int) -> _ProductMatrix:
        return _symmetrized_product(math.isqrt(2 * length))


@lru_cache(8)
def _symmetrized_product(side: int) -> _ProductMatrix:
    """The entry (i, j) of (X V + V X) / 2 sums X[i, k] V[k, j] / 2 and V[i, k] X[k, j] / 2 over k."""
    places, scales = _packing(side)
    i, j = np.tril_indices(side)
    rows = np.repeat(places[i, j], side)
    first = places[i].ravel()
    second = places[j].ravel()
    weights = (scales[i, j, None] / (2 * scales[i] * scales[j])).ravel()
    columns = np.concatenate([first, second])
    return _ProductMatrix(np.tile(rows, 2), columns, np.concatenate([second, first]), np.tile(weights, 2))


@lru_cache(8)
def _packing(side: int) -> tuple[Array, Array]:
    """For each entry of a matrix, its place in the packed vector, and what it is multiplied by there."""
    rows, columns = np.indices((side, side))
    low = np.minimum(rows, columns)
    high = np.maximum(rows, columns)
    return high * (high + 1) // 2 + low, np.where(low == high, 1, 2**0.5)


def _unpack(v: Tensor) -> Tensor:
    side = math.isqrt(2 * v.shape[-1])
    places, scales = _packing(side)
    entries = ops.divide(ops.take(v, places.ravel(), -1), scales.ravel())
    return ops.reshape(entries, (*ops.shape(v)[:-1], side, side))


def _pack(matrix: Tensor) -> Tensor:
    side = matrix.shape[-1]
    rows, columns = np.tril_indices(side)
    entries = ops.take(ops.reshape(matrix, (*ops.shape(matrix)[:-2], side**2)), rows * side + columns, -1)
    return ops.multiply(entries, np.where(rows == columns, 1, 2**0.5))
