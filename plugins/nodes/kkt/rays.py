"""Finds the rays along which a quadratic program falls without limit.

Such a ray d has H d = 0, gᵀd < 0 and J d <= 0, with equality in the rows of equalities. It is found from the data by an
eigendecomposition and a linear program, since far along it the slope is lost in the rounding of the gradient.
Each `Expansion` here is of one sample.
"""

import numpy as np
from scipy import optimize

from karush.core.arrays import Array
from karush.core.node_solver import Expansion
from karush.plugins.nodes.kkt import tolerances as tol

TIGHT_OPTIONS = {
    "primal_feasibility_tolerance": tol.RAY_LP_TOLERANCE,
    "dual_feasibility_tolerance": tol.RAY_LP_TOLERANCE,
}


def is_same_qp(here: Expansion, there: Expansion) -> bool:
    """Whether one QP could have both expansions."""
    return np.array_equal(here.hessian, there.hessian) and np.array_equal(here.jacobian, there.jacobian)


def is_convex(local: Expansion) -> bool:
    curvatures = np.linalg.eigvalsh(local.hessian[0])
    return bool(curvatures[0] >= -tol.FLAT_CURVATURE * curvatures[-1])


def has_descent_ray(local: Expansion, equalities: int) -> bool:
    """Whether the QP has a direction of descent that has no curvature and that no constraint blocks."""
    curvatures, directions = np.linalg.eigh(local.hessian[0])
    curvatures = np.abs(curvatures) / (np.abs(curvatures).max() + tol.TINY)
    is_flat = curvatures <= tol.FLAT_CURVATURE
    if not is_flat.any() or not local.gradient.any():
        return False
    flat = directions[:, is_flat]

    def tilts(rows: Array) -> Array:
        """Rounding tilts a flat direction towards those that are nearly flat, which changes its slope on each row."""
        errors: Array = np.abs(rows @ directions[:, ~is_flat]) @ (tol.EIGENVECTOR_ROUNDING / curvatures[~is_flat])
        return errors

    gradient = _normalize(local.gradient[0])
    min_slope = min(tol.MIN_RAY_SLOPE + float(tilts(gradient)), tol.MAX_RAY_SLOPE)
    normals = _normalize(local.jacobian[0])
    normal_errors = tilts(normals)
    normals = normals @ flat
    normals[np.abs(normals).max(axis=1) <= normal_errors + tol.FLAT_CURVATURE] = 0

    # The equalities are eliminated, because the linear program's tolerance would let a weak one go.
    _, singular_values, axes = np.linalg.svd(normals[:equalities])
    rank = np.count_nonzero(singular_values > tol.FLAT_CURVATURE + np.linalg.norm(normal_errors[:equalities]))
    null_space = axes[rank:].T
    return _descends(gradient @ flat @ null_space, normals[equalities:] @ null_space, min_slope)


def has_common_descent_ray(here: Expansion, there: Expansion, equalities: int) -> bool:
    """Whether a direction that descends `here` is flat and unblocked in both expansions."""
    rows = [each.jacobian[:, :equalities] for each in (here, there)]
    rows += [each.jacobian[:, equalities:] for each in (here, there)]
    first, second = (each.hessian / (np.abs(each.hessian).max() + tol.TINY) for each in (here, there))
    both = Expansion(here.objective, here.gradient, here.constraints, np.concatenate(rows, axis=1), first + second)
    return has_descent_ray(both, 2 * equalities)


def _descends(slope: Array, normals: Array, min_slope: float) -> bool:
    """Whether some d in the unit box has normals · d <= 0 and slope · d < -min_slope."""
    steepest = np.abs(slope).sum()
    if steepest <= min_slope:
        return False
    # Nearly parallel rows can defeat HiGHS at its tightest tolerances.
    for options in (TIGHT_OPTIONS, None):
        best = optimize.linprog(slope / steepest, normals, np.zeros(len(normals)), bounds=(-1, 1), options=options)
        if best.success:
            return bool(best.fun * steepest < -min_slope)
    return False


def _normalize(rows: Array) -> Array:
    normalized: Array = rows / (np.abs(rows).max(axis=-1, keepdims=True) + tol.TINY)
    return normalized
