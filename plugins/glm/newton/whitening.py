"""Inverse square roots of information matrices, which may be singular or, away from the optimum, indefinite."""

import attrs
import numpy as np

from karush.core.arrays import Array

RANK_TOLERANCE = 1e-13
"""An eigenvalue below this share of the largest is within the rounding error of a Gram matrix."""

_MAX_CHOLESKY_CONDITION = 0.01 / RANK_TOLERANCE
_MIN_RELATIVE_EIGENVALUE = 1e-15
_MIN_EIGENVALUE = 1e-280
"""Floors on the eigenvalues, which keep a step finite where the information has vanished."""
_MAX_INVERTED_WHOLE = 48
"""Up to this many rows, NumPy's inverse of a triangle is faster than inverting it by halves."""


@attrs.frozen(eq=False)
class Whitening:
    """A basis in which an information matrix is the identity."""

    basis: Array
    """(coefficients, rank)"""
    null_loadings: Array
    """For each coefficient, its part in the directions that the basis leaves out."""
    column_norms: Array
    """The square roots of the diagonal, which put the coefficients on a common scale."""

    @property
    def condition(self) -> float:
        """About the condition number of the scaled matrix. It is infinite if the matrix is singular."""
        if self.null_loadings.any():
            return np.inf
        return float(np.square(self.basis * self.column_norms[:, None]).sum())


def column_norms(information: Array) -> Array:
    """The square roots of the diagonal, with 1 in place of 0."""
    norms = np.sqrt(np.abs(np.diag(information)))
    norms[norms == 0] = 1
    return np.asarray(norms)


def whiten(information: Array) -> Whitening:
    """By Cholesky's method if the matrix is far from singular, and else by its eigenvectors."""
    norms = column_norms(information)
    scaled = information / np.outer(norms, norms)
    root = _cholesky_inverse_root(scaled)
    if root is not None:
        return Whitening(root / norms[:, None], np.zeros_like(norms), norms)
    values, vectors = np.linalg.eigh(scaled)
    is_kept = np.abs(values) > RANK_TOLERANCE * np.abs(values).max()
    basis = vectors[:, is_kept] / np.sqrt(np.abs(values[is_kept])) / norms[:, None]
    return Whitening(basis, np.linalg.norm(vectors[:, ~is_kept], axis=1), norms)


def positive_inverse_root(information: Array) -> Array:
    """R with R R' = inverse(information), after every eigenvalue is made positive so that a step goes uphill."""
    root = _cholesky_inverse_root(information)
    if root is not None:
        return root
    values, vectors = np.linalg.eigh(information)
    floor = _MIN_RELATIVE_EIGENVALUE * np.abs(values).max(initial=_MIN_EIGENVALUE)
    return np.asarray(vectors / np.sqrt(np.maximum(np.abs(values), floor)))


def _cholesky_inverse_root(matrix: Array) -> Array | None:
    """R with R R' = inverse(matrix), or None unless the matrix is positive definite and far from singular."""
    try:
        root = _invert_lower_triangle(np.linalg.cholesky(matrix)).T
    except np.linalg.LinAlgError:
        return None
    condition_bound = np.square(root).sum() * np.trace(matrix)
    return root if condition_bound < _MAX_CHOLESKY_CONDITION else None


def _invert_lower_triangle(lower: Array) -> Array:
    """By halves, as NumPy's inverse cannot use the zeros, and SciPy's would wake a second pool of BLAS threads."""
    if len(lower) <= _MAX_INVERTED_WHOLE:
        return np.asarray(np.linalg.inv(lower))
    half = len(lower) // 2
    top = _invert_lower_triangle(lower[:half, :half])
    bottom = _invert_lower_triangle(lower[half:, half:])
    inverse = np.zeros_like(lower)
    inverse[:half, :half] = top
    inverse[half:, half:] = bottom
    inverse[half:, :half] = -bottom @ (lower[half:, :half] @ top)
    return inverse
