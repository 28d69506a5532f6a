"""Finds the rays along which a quadratic program falls without limit."""

import numpy as np
from scipy import optimize

from karush.plugins.node_solvers.base import Expansion

_FLAT = 1e-13


def curves_alike(here: Expansion, there: Expansion) -> bool:
    """Whether one QP could have both expansions."""
    return np.array_equal(here.hessian, there.hessian) and np.array_equal(here.jacobian, there.jacobian)


def is_convex(local: Expansion) -> bool:
    curvatures = np.linalg.eigvalsh(local.hessian[0])
    return bool(curvatures[0] >= -_FLAT * curvatures[-1])


def falls_forever(local: Expansion, equalities: int) -> bool:
    """Whether one sample's QP has a direction of descent that has no curvature and that no constraint blocks."""
    curvatures, directions = np.linalg.eigh(local.hessian[0])
    flat = directions[:, np.abs(curvatures) <= _FLAT * np.abs(curvatures).max()]
    if not flat.size or not local.gradient.any():
        return False
    rows = np.concatenate([local.gradient, local.jacobian[0]])
    rows = rows / (np.abs(rows).max(axis=1, keepdims=True) + 1e-300) @ flat
    slope, held, limits = np.split(rows, [1, 1 + equalities])
    best = optimize.linprog(slope[0], limits, np.zeros(len(limits)), held, np.zeros(len(held)), bounds=(-1, 1))
    return bool(best.status == 0 and best.fun < -1e-6)
