"""Newton's step with a bound on the error of each unknown, which depends on no unit.

If every term of every equation changes by a share e of its size, the root moves by at most e |K⁻¹| (|K| |z| + |F|):
Skeel, "Scaling for numerical stability in Gaussian elimination" (1979). So an unknown is resolved from zero if it is
well above rounding times that bound, whatever the sizes of the other unknowns.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import abs_dot
from karush.plugins.nodes.kkt.inversion import Inverses
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE, RESOLUTION
from karush.toolkit.jit.kernels import as_kernel_array, kernel
from karush.toolkit.nodes import vecmat


class BoundedStep(NamedTuple):
    step: Array
    bound: Array
    """For each unknown, the change that a relative error of one in every term could make."""
    solvable: Array
    """For each sample: false if K is singular and F lies outside its range."""


def solve_with_bound(matrices: Array, inverses: Inverses, unknowns: Array, residuals: Array) -> BoundedStep:
    """The step -K⁻¹ F for each sample, from the point z = `unknowns`."""
    terms = abs_matvec(matrices, unknowns) + np.abs(residuals)
    step = -vecmat(residuals, inverses.matrices.mT)
    bound = abs_matvec(inverses.matrices, terms) + np.abs(unknowns)
    solvable = np.isfinite(step).all(axis=1)
    if inverses.undetermined.any():
        unexplained = np.abs(residuals + vecmat(step, matrices.mT))
        solvable &= (unexplained <= KKT_TOLERANCE * (terms + abs_matvec(matrices, bound))).all(axis=1)
    return BoundedStep(step, bound, solvable)


def add_step(unknowns: Array, step: Array) -> Array:
    """Their sum, or zero where they cancel. Otherwise a true zero would only shrink by sixteen digits at each step."""
    total = unknowns + step
    return np.where(np.abs(total) <= RESOLUTION * np.abs(unknowns), 0, total)


def abs_matvec(matrices: Array, vectors: Array) -> Array:
    """|M| |x| for each sample, without a copy of the matrices."""
    products = np.empty(matrices.shape[:2])
    _abs_matvec(as_kernel_array(matrices), as_kernel_array(vectors), products)
    return products


@kernel
def _abs_matvec(matrices: Array, vectors: Array, products: Array) -> None:
    samples, rows, columns = matrices.shape
    for b in range(samples):
        for i in range(rows):
            products[b, i], _ = abs_dot(matrices[b, i], vectors[b], columns)
