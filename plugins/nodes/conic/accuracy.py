"""Whether each entry of a cone program's answer is accurate, however small it is beside the others.

The residual is relative to the largest entries, so it passes a multiplier of 1e-14 that should be 1e-16, and takes a
slack of 1e-12 for zero. Either makes a derivative wrong. Here Newton's step, and each slack and multiplier that is
near zero, is compared with its own error bound, as `kkt.smooth.refinement` does for smooth problems.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.conic.conditions import ConeConditions, evaluate_at
from karush.plugins.nodes.conic.cones.base import NO_SLACK
from karush.plugins.nodes.conic.factors import ConeJacobians
from karush.plugins.nodes.conic.products import matvec
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.error_bounds import BoundedStep, add_step


class EntryErrors(NamedTuple):
    """With a row for each sample."""

    relative_step: Array
    """The largest entry of Newton's step as a share of its bound. It is infinite if the equations have no solution."""
    wrong_case: Array
    """The mask of the inequalities whose slack or multiplier is negative."""
    on_kink: Array
    """The mask of the rows whose cone is on the edge between two cases."""


def assess_accuracy(here: ConeConditions, jacobians: ConeJacobians) -> EntryErrors:
    problem = here.problem
    if problem.cones.semidefinite:  # An eigenvalue is only ever accurate beside the largest one.
        return EntryErrors(np.zeros(len(here.point)), np.zeros_like(here.near_kink), here.near_kink)
    residuals = here.equations(here.point)
    for cone, rows in here.blocks:
        block = here.size + rows
        residuals[:, block] = cone.attainable_part(residuals[:, block], here.point[:, block])
    step, bound, solvable = _solve_with_bound(jacobians, here.point, residuals)
    # An entry that the step would cancel is a zero with some rounding left in it.
    errors = np.where(add_step(here.point, step) == 0, 0, np.abs(step) / (bound + tol.NEGLIGIBLE))
    relative_step = np.where(solvable, errors.max(axis=1), np.inf)
    doubtful = here.near_kink & here.is_inequality
    if not doubtful.any():
        return EntryErrors(relative_step, np.zeros_like(here.near_kink), here.near_kink)

    _, s, y = evaluate_at(problem, here.point + step)
    slack_bound = matvec(problem.matrix, bound[:, : here.size], absolute=True) + np.abs(problem.b)
    is_active = here.cases == NO_SLACK
    free_value = np.where(is_active, y, s)
    least = tol.RESOLUTION * np.where(is_active, bound[:, here.size :], slack_bound)
    wrong_case = doubtful & (free_value < -least)
    resolved = doubtful & (free_value > least)
    return EntryErrors(relative_step, wrong_case, here.near_kink & ~resolved)


def _solve_with_bound(jacobians: ConeJacobians, point: Array, residuals: Array) -> BoundedStep:
    """`kkt.error_bounds.solve_with_bound`, for matrices that are sparse and may have no explicit inverse."""
    matrices = jacobians.matrices
    systems = jacobians.systems
    terms = matvec(matrices, point, absolute=True) + np.abs(residuals)
    step = systems.solve(-residuals)
    bound = systems.propagate(terms) + np.abs(point)
    solvable = np.asarray(np.isfinite(step).all(axis=1))
    if systems.undetermined.any():
        unexplained = np.abs(residuals + matvec(matrices, step))
        solvable &= (unexplained <= tol.KKT_TOLERANCE * (terms + matvec(matrices, bound, absolute=True))).all(axis=1)
    return BoundedStep(step, bound, solvable)
