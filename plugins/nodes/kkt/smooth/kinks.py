"""Detects an answer on a kink, as that of |u| at zero, where autodiff reports a smooth point that is not there.

The gradient is evaluated just to each side. At a kink it jumps by more than the Hessian explains.
"""

from collections.abc import Callable

import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.smooth.point import KKTPoint
from karush.toolkit.nodes import vecmat


def find_kinks(problem: NodeProblem, point: KKTPoint, irregular: Array) -> Array:
    """The mask of the samples that are on a kink.

    A search ends on one only if a variable never left its start, or if the curvature blew up on the way, which makes
    the sample `irregular`. So most batches need no further evaluation.
    """
    u = point.u
    unmoved = u == problem.start
    if not (unmoved.any() or irregular.any()):
        return irregular
    involved = point.local.jacobian != 0
    is_active_bound = point.active & (involved.sum(axis=2) == 1)
    free = ~(involved & is_active_bound[..., None]).any(axis=1)
    on_kink: Array = irregular | (unmoved & free).any(axis=1)
    if not on_kink.any():
        return on_kink

    def lagrangian_gradient(at: Array) -> Array:
        local = problem.expand(at, point.multipliers)
        gradient: Array = local.gradient + vecmat(point.multipliers, local.jacobian)
        return gradient

    direction = probing_direction(u, free)
    curvature = vecmat(direction, point.local.hessian)
    return gradient_jumps(lagrangian_gradient, u, direction, curvature, point.local.gradient, on_kink)


def probing_direction(u: Array, free: Array) -> Array:
    """A random direction that moves each `free` variable by about its own size."""
    sizes = np.where(u == 0, np.maximum(np.abs(u).max(axis=1, keepdims=True), tol.MIN_SIZE), np.abs(u))
    direction: Array = np.where(free, sizes, 0) * np.random.default_rng(0).uniform(0.5, 1, u.shape[1])
    return direction


def gradient_jumps(
    lagrangian_gradient: Callable[[Array], Array],
    u: Array,
    direction: Array,
    curvature: Array,
    objective_gradient: Array,
    suspected: Array,
) -> Array:
    """Which of the `suspected` samples have a jump at u. `curvature` is the Hessian times `direction`."""

    def change_over(step: float) -> Array:
        change: Array = lagrangian_gradient(u + step * direction) - lagrangian_gradient(u - step * direction)
        return change

    change = change_over(tol.KINK_STEP)
    jump = np.abs(change).max(axis=1)
    on_kink: Array = suspected & (np.abs(change - 2 * tol.KINK_STEP * curvature).max(axis=1) > jump / 2)
    on_kink &= jump > tol.KKT_TOLERANCE * np.abs(objective_gradient).max(axis=1)
    if on_kink.any():
        on_kink &= jump > tol.KINK_MIN_JUMP * np.abs(change_over(tol.KINK_WIDE_STEP)).max(axis=1)
    return on_kink
