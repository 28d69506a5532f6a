"""One Newton step under linear constraints and a lasso penalty, as a quadratic program for the `qp` node."""

from collections.abc import Sequence

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.dispatch import backend_in_block
from karush.core.numpy_backend import NUMPY

_ROUNDING = 1e-12
"""A step that leaves no more than this share of a coefficient has set it to 0."""


@attrs.frozen(eq=False)
class LinearConstraints:
    """values + jacobian @ step is at most 0 in each row, or exactly 0 where `is_equality`."""

    values: Array
    jacobian: Array
    is_equality: Array

    @property
    def violations(self) -> Array:
        """How far each row is from holding, with no step."""
        return np.where(self.is_equality, np.abs(self.values), np.maximum(self.values, 0))

    def take(self, rows: Array) -> "LinearConstraints":
        return LinearConstraints(self.values[rows], self.jacobian[rows], self.is_equality[rows])


def constrained_step(
    hessian: Array, score: Array, coefficients: Array, penalties: Array, constraints: LinearConstraints
) -> tuple[Array, Array] | None:
    """The d that minimises d'·hessian·d / 2 - score'·d + penalties'·|coefficients + d| under the constraints.

    Returns:
        The step and each constraint's Lagrange multiplier, or None if the node found no answer.
    """
    # A penalised coefficient is a positive part minus a negative part, on which the penalty is linear.
    size = len(score)
    penalised = np.flatnonzero(penalties)
    norms = np.sqrt(np.diag(hessian))
    identity = np.eye(size)
    to_step = np.hstack([identity, -identity[:, penalised]]) / norms[:, None]
    parts = np.append(penalised, size + np.arange(len(penalised)))
    scaled = (coefficients * norms)[penalised]
    part_values = np.maximum(np.append(scaled, -scaled), 0)
    costs = -score @ to_step
    costs[parts] += np.tile((penalties / norms)[penalised], 2)

    rows = constraints.jacobian @ to_step
    row_norms = np.linalg.norm(rows, axis=1)
    row_norms[row_norms == 0] = 1
    rows /= row_norms[:, None]
    limits = -constraints.values / row_norms
    equal = constraints.is_equality
    # No derivative of the answer is wanted, so the node needs no framework.
    with backend_in_block(NUMPY):
        solution = registry.create("node", "qp", on_failure="mask").solve(
            to_step.T @ hessian @ to_step,
            costs,
            G=np.vstack([rows[~equal], -np.eye(len(costs))[parts]]),
            h=np.append(limits[~equal], part_values),
            A=rows[equal],
            b=limits[equal],
        )
    if not solution.ok:
        return None
    step = to_step @ solution.value
    step = np.where(np.abs(coefficients + step) <= _ROUNDING * np.abs(coefficients), -coefficients, step)
    multipliers = np.empty(len(limits))
    multipliers[np.argsort(~equal, kind="stable")] = solution.multipliers[: len(limits)]
    return step, multipliers / row_norms


def find_conflict(hessian: Array, constraints: LinearConstraints, owners: Sequence[str]) -> list[str]:
    """Requirements that cannot hold together, but can without any one of them. It is empty if all can hold.

    This is the deletion filter of Chinneck and Dravnieks (1991). `owners` names the requirement of each row.
    """
    metric = np.diag(np.diag(hessian))
    zeros = np.zeros(len(hessian))

    def can_hold(requirements: Sequence[str]) -> bool:
        rows = np.array([owner in requirements for owner in owners], bool)
        return constrained_step(metric, zeros, zeros, zeros, constraints.take(rows)) is not None

    conflict = list(dict.fromkeys(owners))
    if can_hold(conflict):
        return []
    for requirement in tuple(conflict):
        others = [other for other in conflict if other != requirement]
        if not can_hold(others):
            conflict = others
    return conflict
