"""Refits on orthonormal columns where the design is ill conditioned, as raw powers of one variable are.

The information matrix squares the design's condition number, so it loses twice the digits that a QR factorisation does
and takes columns for collinear that are not. QR costs more, and makes a sparse design dense, so it is used only then.
"""

from functools import partial
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.glm.newton.design import Design
from karush.plugins.glm.newton.irls import IRLSResult
from karush.plugins.glm.newton.whitening import RANK_TOLERANCE, column_norms
from karush.toolkit.data import as_lazy, is_sparse, map_lazily, map_widening, to_array

MAX_CONDITION = 1e8
"""An information matrix within this leaves the coefficients and their errors about eight digits."""

_ROUNDING_MARGIN = 16
"""Columns are collinear if a combination of them is within this many rounding errors of zero."""
_MAX_NULL_RESIDUAL = 1e-11
"""What is left of an exact dependence along a null vector of a Gram matrix whose other eigenvalues are in range."""


def is_ill_conditioned(design: Design) -> bool:
    """Whether the design is close to singular in some direction, without being exactly so."""
    gram = design.gram()
    if not np.isfinite(gram).all():
        return False
    norms = column_norms(gram)
    values, vectors = np.linalg.eigh(gram / np.outer(norms, norms))
    is_null = values <= RANK_TOLERANCE * values.max()
    if (values[~is_null] < values.max() / MAX_CONDITION).any():
        return True
    null_vectors = vectors[:, is_null] / norms[:, None]

    def squared_residuals(rows: slice) -> Array:
        residuals = design.read(rows).dot(null_vectors[design.first_feature :])
        if design.intercept:
            residuals += null_vectors[0]
        return np.asarray(np.abs(design.weights[rows]) @ np.square(residuals))

    return bool((design.sum_blocks(squared_residuals) > _MAX_NULL_RESIDUAL**2).any())


@attrs.frozen(eq=False)
class OrthonormalBasis:
    """New features (x - centre - means) @ transform, which are orthonormal under the rows' weights."""

    means: Array
    """(features,), and zero without an intercept."""
    transform: Array
    """(features, rank). Its own columns are orthogonal too if there is a ridge penalty, which so stays diagonal."""
    null_loadings: Array
    """(features,): each one's part in the exact dependencies."""

    @classmethod
    def of(cls, design: Design, ridge: float) -> Self:
        triangle = _triangular_factor(design)
        means = triangle[0, 1:] / triangle[0, 0] if design.intercept else np.zeros(design.width)
        centred = triangle[design.first_feature :, design.first_feature :]
        # A cell's rounding error follows its size before centring, and so does that of a dependence.
        total_weight = np.abs(design.weights).sum()
        sizes = np.sqrt(np.square(centred).sum(0) + total_weight * (design.centre + means) ** 2)
        sizes[sizes == 0] = 1
        _, singular_values, directions = np.linalg.svd(centred / sizes)
        precision = np.finfo(np.float32 if design.x.dtype == np.float32 else np.float64).eps
        rank = int((singular_values > _ROUNDING_MARGIN * precision * np.sqrt(len(sizes))).sum())
        transform = directions[:rank].T / singular_values[:rank] / sizes[:, None]
        if not ridge:
            return cls(means, transform, np.linalg.norm(directions[rank:], axis=0))
        # The penalty is least where the coefficients are orthogonal to the dependencies.
        null_basis = np.linalg.qr(directions[rank:].T / sizes[:, None]).Q
        transform -= null_basis @ (null_basis.T @ transform)
        rotation = np.linalg.svd(transform, full_matrices=False).Vh.T
        return cls(means, transform @ rotation, np.zeros(len(sizes)))

    def design(self, design: Design) -> Design:
        """The same rows with the new features."""
        features = partial(self._features, design.centre + self.means)
        x = map_lazily(features, as_lazy(design.x)) if is_sparse(design.x) else map_widening(features, design.x)
        return attrs.evolve(design, x=x, centre=np.zeros(self.transform.shape[1]))

    def penalties(self, ridge: float) -> Array:
        """The penalty on each new coefficient that equals `ridge` on each of the original ones."""
        return np.asarray(ridge * np.square(self.transform).sum(0))

    def to_original(self, design: Design) -> Array:
        """The matrix that maps coefficients of the new features to those of the original `design`."""
        one_output = self.transform
        if design.intercept:
            intercept_row = np.append(1.0, -self.means @ self.transform)
            one_output = np.vstack([intercept_row, np.pad(self.transform, ((0, 0), (1, 0)))])
        return np.kron(np.eye(design.outputs or 1), one_output)

    def restore(self, result: IRLSResult, design: Design) -> IRLSResult:
        """A result for the new features, as one for the original `design`."""
        null_loadings = np.append(np.zeros(design.first_feature), self.null_loadings)
        outputs = design.outputs or 1
        to_original = self.to_original(design)
        norms = np.tile(np.sqrt(np.diag(design.gram())), outputs)
        separation = np.abs(to_original) @ result.separation_loadings * norms
        return attrs.evolve(
            result,
            coefficients=to_original @ result.coefficients,
            covariance=to_original @ result.covariance @ to_original.T,
            free_directions=to_original @ result.free_directions,
            null_loadings=np.tile(null_loadings, outputs),
            separation_loadings=separation / separation.max() if separation.any() else separation,
        )

    def _features(self, centre: Array, x: Any) -> Array:
        return np.asarray((x - centre) @ self.transform)


def _triangular_factor(design: Design) -> Array:
    """R in the QR factorisation of the weighted design, from one block at a time (TSQR)."""
    triangle = np.zeros((design.width, design.width))
    for rows in design.blocks():
        block = to_array(design.read(rows))
        if design.intercept:
            block = np.column_stack([np.ones(len(block)), block])
        stacked = np.vstack([triangle, block * np.sqrt(np.abs(design.weights[rows, None]))])
        triangle = np.asarray(np.linalg.qr(stacked, mode="r"))
    return triangle
