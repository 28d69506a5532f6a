"""The optimality conditions of a batch of cone programs at a point, and how far the point is from meeting them.

With s = b - A x, they are P x + c + Aᵀy = 0 and, for each cone, that s and y are complementary. Each cone writes that
as smooth equations, which depend on its case: whether s or y is zero, or both are on the boundary.
"""

import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem
from karush.plugins.nodes.conic.cones import cone_blocks
from karush.plugins.nodes.conic.cones.base import NO_MULTIPLIER
from karush.plugins.nodes.conic.products import matvec
from karush.plugins.nodes.kkt import tolerances as tol


class ConeConditions:
    """`point` has x and then y for each sample. The inequalities in the mask `released` stay inactive near a kink.

    Attributes:
        units: The size of each unknown: x's largest entry, or the multiplier that would balance the gradient.
        cases: Each cone's case, repeated on its rows.
        residual: The worst error in those units.
        near_kink: For each row, whether its cone is within tolerance of another case, where the derivative jumps.
        is_inequality: Which rows are in the nonnegative cone.
    """

    def __init__(self, problem: ConeProblem, point: Array, released: Array | None = None) -> None:
        self.problem = problem
        self.point = point
        self.size = problem.c.shape[1]
        x = point[:, : self.size]
        self.blocks = cone_blocks(problem.cones)
        gradient, s, y = evaluate_at(problem, point)
        self.slacks = s
        objective_size, row_sizes = problem.units
        x_size = np.maximum(np.abs(x).max(axis=1, keepdims=True), tol.CONE_MIN_SIZE)
        gradient_terms = [matvec(problem.hessian, x), problem.c, tol.CONE_MIN_SIZE * objective_size]
        gradient_size = np.abs(np.concatenate(gradient_terms, axis=1)).max(axis=1, keepdims=True)
        self.units = np.concatenate([np.broadcast_to(x_size, x.shape), gradient_size / row_sizes], axis=1)

        row_terms = np.abs(problem.b) + matvec(problem.matrix, x, absolute=True)
        gap = _duality_gap(problem, x, gradient, s, y, row_terms)
        errors = [np.abs(gradient) / gradient_size, tol.GAP_WEIGHT * gap]
        scaled_s = s / _slack_sizes(problem, row_terms, x_size)
        scaled_y = y * row_sizes / gradient_size
        self.cases = np.zeros(s.shape)
        self.near_kink = np.zeros(s.shape, bool)
        for cone, rows in self.blocks:
            location = cone.locate(scaled_s[:, rows], scaled_y[:, rows])
            self.cases[:, rows] = location.case[..., None]
            errors.append(location.error)
            self.near_kink[:, rows] = location.margin[..., None] <= tol.KKT_TOLERANCE
        self.residual = np.fmin(np.concatenate(errors, axis=1).max(axis=1), np.inf)  # NaN becomes infinity.
        self.is_inequality = np.zeros(s.shape[1], bool)
        self.is_inequality[problem.cones.zero : problem.cones.linear] = True
        if released is not None:
            self.cases[self.near_kink & released] = NO_MULTIPLIER

    def equations(self, point: Array) -> Array:
        """The values of the equations at any point, with the cases held fixed."""
        gradient, s, y = evaluate_at(self.problem, point)
        for cone, rows in self.blocks:
            s[:, rows] = cone.equations(s[:, rows], y[:, rows], self.cases[:, rows[:, :1]])
        return np.concatenate([gradient, s], axis=1)

    def cone_jacobians(self) -> tuple[Array, Array]:
        """The entries of the Jacobians of the cones' equations at `point`, in s and in y."""
        samples = len(self.point)
        y = self.point[:, self.size :]
        in_s = [np.zeros((samples, 0))]
        in_y = [np.zeros((samples, 0))]
        for cone, rows in self.blocks:
            of_slack, of_multiplier = cone.jacobians(self.slacks[:, rows], y[:, rows], self.cases[:, rows[:, :1]])
            in_s.append(of_slack.reshape(samples, -1))
            in_y.append(of_multiplier.reshape(samples, -1))
        return np.concatenate(in_s, axis=1), np.concatenate(in_y, axis=1)


def evaluate_at(problem: ConeProblem, point: Array) -> tuple[Array, Array, Array]:
    """The Lagrangian's gradient, s and y at a point (x, y)."""
    size = problem.c.shape[1]
    x = point[:, :size]
    y = point[:, size:]
    gradient = matvec(problem.hessian, x) + problem.c + matvec(problem.matrix, y, transpose=True)
    return gradient, problem.b - matvec(problem.matrix, x), y


def _slack_sizes(problem: ConeProblem, row_terms: Array, x_size: Array) -> Array:
    """What each slack is measured against: x, unless a constant such as a radius shows that its cone is smaller."""
    _, row_sizes = problem.units
    sizes: Array = x_size * row_sizes
    for _, rows in problem.cones.blocks:
        if rows.shape[1] > 1 and problem.b[:, rows].any():
            has_constant = problem.b[:, rows].any(axis=2, keepdims=True)
            own_size = np.where(has_constant, row_terms[:, rows].max(axis=2, keepdims=True), np.inf)
            sizes[:, rows] = np.minimum(sizes[:, rows], own_size)
    return sizes


def _duality_gap(problem: ConeProblem, x: Array, gradient: Array, s: Array, y: Array, row_terms: Array) -> Array:
    """The gap as a share of its terms. Far along -log(x) the slope vanishes, but not the slope times the distance."""
    gap = np.vecdot(np.abs(x), np.abs(gradient)) + np.abs(np.vecdot(s, y))
    x = np.abs(x)
    y = np.abs(y)
    b = np.abs(problem.b)
    objective_size, _ = problem.units
    objective_terms = np.vecdot(x, np.abs(problem.c) + matvec(problem.hessian, x, absolute=True))
    constraint_terms = np.vecdot(y, row_terms)
    floor = tol.GAP_OBJECTIVE_FLOOR * objective_size[:, 0]
    floor += tol.GAP_PRODUCT_FLOOR * b.max(axis=1, initial=0) * y.max(axis=1, initial=0)
    share: Array = gap / (objective_terms + constraint_terms + floor)
    return share[:, None]
