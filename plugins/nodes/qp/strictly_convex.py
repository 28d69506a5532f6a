"""The usual QP, whose Q is positive definite, in one compiled pass over each sample.

It is the first step of `newton` and the checks of `verify`, while the sample is in the cache. The factors that the
active-set method ends with give the inverse, which is tested against the problem like any other.
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.plugins.nodes.kkt.dense import largest_diagonal, set_multiple, whiten
from karush.plugins.nodes.kkt.regular import FIRM, assign_roles, gather, invert
from karush.plugins.nodes.kkt.residual import GOAL, measure
from karush.plugins.nodes.kkt.verification import Verified
from karush.plugins.nodes.qp.problem import QuadraticProblem, evaluate
from karush.plugins.nodes.solvers.active_set import solve_qp, workspace
from karush.toolkit.jit.kernels import allocate, inner, kernel, on_all_cores

_OPTIMAL, _NOT_CONVERGED = Status.OPTIMAL.value, Status.NOT_CONVERGED.value
_ENTRIES_WORTH_CROPPING = 100_000


def solve_strictly_convex(problem: QuadraticProblem) -> Verified:
    """A sample is optimal if it has a regular minimum that needs no polishing. Any other is left unconverged."""
    (samples, size), rows = problem.start.shape, problem.constraints
    width = size + min(size, rows)
    inverse = allocate((samples, width, width), make=np.zeros)
    rest = np.empty(samples), np.empty((samples, size + rows)), np.zeros((samples, rows), bool)
    found = Verified(np.empty(samples, int), np.empty(samples), *rest, inverse)
    results = found.code, found.residual, found.objective, found.point, found.tight, found.inverse
    on_all_cores(_solve_range, samples, width**3, *problem.at_zero.arrays[1:], problem.equalities, *results)
    if found.inverse.size > _ENTRIES_WORTH_CROPPING and (used := size + found.tight.sum(axis=1).max()) < 0.7 * width:
        found.inverse = found.inverse[:, :used, :used].copy()
    return found


def _solve_range(first: int, last: int, *batch: Any) -> None:
    rows, size = batch[2].shape[1:]
    shapes = (2, size, size), (size, 2 * size), (3, 2 * size), (2, size), (2, rows)
    marks = np.empty(rows, np.int8), np.empty(size, int), np.zeros(size)
    _solve(first, last, *batch, *map(np.empty, shapes), *marks, *workspace(size, rows))


@kernel
def _solve(first: int, last: int, *batch: Any) -> None:
    linears, constants, jacobians, hessians, equalities, codes, residuals, objectives, points, tight = batch[:10]
    inverses, squares, held, scratch, of_variables, of_rows, roles, order, no_penalties = batch[10:19]
    work, (rows, size) = batch[19:], jacobians.shape[1:]
    whitening, gradient, forces, values, scales = squares[0], of_variables[0], of_variables[1], of_rows[0], of_rows[1]
    for b in range(first, last):
        jacobian, hessian, point = jacobians[b % len(jacobians)], hessians[b % len(hessians)], points[b]
        u, multipliers, codes[b] = point[:size], point[size:], _NOT_CONVERGED
        if not whiten(hessian, jacobian, no_penalties[:0], 0.0, 1e-12 * largest_diagonal(hessian), whitening):
            continue
        set_multiple(u, 1.0, linears[b], size)
        for j in range(rows):
            scales[j] = abs(constants[b, j])
        count = solve_qp(whitening, jacobian, constants[b], scales, equalities, point, work)
        objectives[b] = evaluate(u, linears[b], constants[b], jacobian, hessian, gradient, values)
        residuals[b] = measure(u, multipliers, gradient, values, jacobian, hessian, equalities, forces, scales, scratch)
        if not (residuals[b] <= GOAL and abs(objectives[b]) < np.inf):
            continue
        assign_roles(multipliers, values, jacobian, equalities, forces, scales, roles)
        if gather(jacobian, roles, squares[1]) == count and _rank(work[3][0, :count], roles, order):
            factors = whitening, work[0], work[1], order[:count], no_penalties[:count]
            if invert(hessian, squares[1, :count], factors, inverses[b], held, scratch):
                codes[b] = _OPTIMAL
                for j in range(rows):
                    tight[b, j] = roles[j] == FIRM


@inner
def _rank(working: Array, roles: Array, order: Array) -> bool:
    """Where each working row stands among them all, and whether each one was found to be firm."""
    for k in range(len(working)):
        order[k] = 0
        for other in working:
            order[k] += other < working[k]
        if roles[working[k]] != FIRM:
            return False
    return True
