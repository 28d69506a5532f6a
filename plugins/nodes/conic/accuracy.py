"""Whether each entry of a cone program's answer is accurate, however small it is beside the others.

The residual is relative to the largest entries, so it passes a multiplier of 1e-14 that should be 1e-16, and takes a
slack of 1e-12 for zero. Either makes a derivative wrong. Here Newton's step, and each slack and multiplier that is
near zero, is compared with its own error bound, as `kkt.smooth.refinement` does for smooth problems.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.conic.conditions import ConeConditions
from karush.plugins.nodes.conic.cones import CONES, NO_SLACK
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.error_bounds import abs_matvec, add_step, solve_with_bound
from karush.plugins.nodes.kkt.inversion import Inverses


class Accuracy(NamedTuple):
    """With a row for each sample."""

    relative_step: Array
    """The largest entry of Newton's step as a share of its bound. It is infinite if the equations have no solution."""
    wrong_case: Array
    """The mask of the inequalities whose slack or multiplier is negative."""
    on_kink: Array
    """The mask of the rows whose cone is on the edge between two cases."""


def assess_accuracy(here: ConeConditions, jacobian: Array, inverses: Inverses) -> Accuracy:
    problem = here.problem
    if problem.cones.semidefinite:  # An eigenvalue is only ever accurate beside the largest one.
        return Accuracy(np.zeros(len(here.point)), np.zeros_like(here.near_kink), here.near_kink)
    residuals = here.equations(here.point)
    for kind, rows in problem.cones.blocks:
        block = here.size + rows
        residuals[:, block] = CONES[kind].attainable_part(residuals[:, block], here.point[:, block])
    step, bound, solvable = solve_with_bound(jacobian, inverses, here.point, residuals)
    # An entry that the step would cancel is a zero with some rounding left in it.
    errors = np.where(add_step(here.point, step) == 0, 0, np.abs(step) / (bound + tol.NEGLIGIBLE))
    relative_step = np.where(solvable, errors.max(axis=1), np.inf)
    doubtful = here.near_kink & here.is_inequality
    if not doubtful.any():
        return Accuracy(relative_step, np.zeros_like(here.near_kink), here.near_kink)

    _, s, y = here.evaluate(here.point + step)
    slack_bound = abs_matvec(problem.A, bound[:, : here.size]) + np.abs(problem.b)
    is_active = here.cases == NO_SLACK
    free_value = np.where(is_active, y, s)
    least = tol.RESOLUTION * np.where(is_active, bound[:, here.size :], slack_bound)
    wrong_case = doubtful & (free_value < -least)
    resolved = doubtful & (free_value > least)
    return Accuracy(relative_step, wrong_case, here.near_kink & ~resolved)
