"""Finds the rays along which a quadratic program falls without limit."""

import attrs
import numpy as np
from scipy import optimize

from karush.core.node_solver import Expansion

_FLAT = 1e-13
_ROUNDING = 1e-15
_PRECISE = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def curves_alike(here: Expansion, there: Expansion) -> bool:
    """Whether one QP could have both expansions."""
    return np.array_equal(here.hessian, there.hessian) and np.array_equal(here.jacobian, there.jacobian)


def merged(here: Expansion, there: Expansion, equalities: int) -> Expansion:
    """The slope of the first, with the curvatures and the constraints of both."""
    rows = [each.jacobian[:, part] for part in (slice(equalities), slice(equalities, None)) for each in (here, there)]
    first, second = (each.hessian / (np.abs(each.hessian).max() + 1e-300) for each in (here, there))
    return attrs.evolve(here, jacobian=np.concatenate(rows, axis=1), hessian=first + second)


def is_convex(local: Expansion) -> bool:
    curvatures = np.linalg.eigvalsh(local.hessian[0])
    return bool(curvatures[0] >= -_FLAT * curvatures[-1])


def falls_forever(local: Expansion, equalities: int) -> bool:
    """Whether one sample's QP has a direction of descent that has no curvature and that no constraint blocks."""
    curvatures, directions = np.linalg.eigh(local.hessian[0])
    sizes = np.abs(curvatures) / (np.abs(curvatures).max() + 1e-300)
    flat, curved = directions[:, sizes <= _FLAT], directions[:, sizes > _FLAT]
    if not flat.size or not local.gradient.any():
        return False
    rows = np.concatenate([local.gradient, local.jacobian[0]])
    rows = rows / (np.abs(rows).max(axis=1, keepdims=True) + 1e-300)
    # Rounding tilts a flat direction towards those that are nearly flat, and so may tilt it into a constraint.
    tilts = np.abs(rows @ curved) @ (_ROUNDING / sizes[sizes > _FLAT])
    least_slope, tilts = min(1e-8 + tilts[0], 1e-6), tilts[1:]
    slope, rows = rows[0] @ flat, rows[1:] @ flat
    held, limits = np.split(rows * (np.abs(rows).max(axis=1) > tilts + _FLAT)[:, None], [equalities])
    # The linear program's tolerance would let a weak equality go.
    _, singular, axes = np.linalg.svd(held)
    free = axes[np.count_nonzero(singular > _FLAT + np.linalg.norm(tilts[:equalities])) :].T
    slope, limits = slope @ free, limits @ free
    if (steepest := np.abs(slope).sum()) <= least_slope:
        return False
    # Nearly parallel rows can defeat HiGHS at its tightest tolerances.
    for options in (_PRECISE, None):
        best = optimize.linprog(slope / steepest, limits, np.zeros(len(limits)), bounds=(-1, 1), options=options)
        if best.status == 0:
            return bool(best.fun * steepest < -least_slope)
    return False
