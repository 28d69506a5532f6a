"""Restores the rank that a QP's matrices had before they were rounded to float32.

Rounding makes dependent rows independent, and a singular Q indefinite. The exact answer to such data is made of
rounding errors, so the data are moved, by no more than those errors, to where the dependence is exact.
"""

from collections.abc import Mapping

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.scaling import one_if_zero
from karush.plugins.nodes.kkt.tolerances import FLOAT32_ROUNDING, FLOAT64_ROUNDING, NEGLIGIBLE
from karush.toolkit.nodes import vecmat


def restore_dependent_rows(matrices: Array) -> Array:
    """The matrices without the singular values that are rounding, whatever the units of the rows and columns."""
    _, rows, columns = matrices.shape
    if rows < 2 or not matrices.size:
        return matrices
    scaled = np.where(np.isfinite(matrices), matrices, 0)
    units = np.ones_like(scaled)
    for axis in (2, 1, 2):
        lengths = np.linalg.norm(scaled, axis=axis, keepdims=True) + NEGLIGIBLE
        scaled = scaled / lengths
        units = units * lengths
    noise = FLOAT32_ROUNDING * np.sqrt(min(rows, columns))
    if are_positive_definite(scaled @ scaled.mT - noise**2 * np.eye(rows)):
        return matrices
    left, singular_values, right = np.linalg.svd(scaled, full_matrices=False)
    is_rounding = (singular_values < noise) & (singular_values > FLOAT64_ROUNDING)
    restored: Array = matrices - left * np.where(is_rounding, singular_values, 0)[:, None] @ right * units
    return restored


def depends_on_rounded_curvature(hessian: Array, inverse: Array) -> Array:
    """The mask of the samples whose KKT inverse is so large that rounding in Q could account for it."""
    size = hessian.shape[1]
    amplification: Array = np.einsum("...ii,...ii->...", hessian, inverse[:, :size, :size]) * np.sqrt(size)
    return amplification * FLOAT32_ROUNDING > 1


def restore_singular_hessian(data: Mapping[str, Array]) -> tuple[dict[str, Array], Array]:
    """A QP without the curvatures that are rounding, nor such slopes along them, and the samples that had any."""
    hessian = np.nan_to_num((data["Q"] + data["Q"].mT) / 2, posinf=0, neginf=0)
    root_diagonal = one_if_zero(np.sqrt(np.abs(np.einsum("bii->bi", hessian))))
    curvatures, directions = np.linalg.eigh(hessian / root_diagonal[:, None] / root_diagonal[..., None])
    noise = FLOAT32_ROUNDING * np.sqrt(hessian.shape[1])
    is_flat = np.abs(curvatures) < noise
    slopes = vecmat(data["q"] / root_diagonal, directions)
    flat_slopes = np.where(is_flat, slopes, 0)
    is_level = np.linalg.norm(flat_slopes, axis=1) < noise * np.linalg.norm(slopes, axis=1)
    directions = directions * root_diagonal[..., None]
    changes = {
        "Q": data["Q"] - directions * np.where(is_flat, curvatures, 0)[:, None] @ directions.mT,
        "q": data["q"] - vecmat(np.where(is_level[:, None], flat_slopes, 0), directions.mT),
    }
    return {**data, **changes}, is_flat.any(axis=1)


def are_positive_definite(matrices: Array) -> bool:
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True
