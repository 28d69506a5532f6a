"""The usual QP, whose Q is positive definite, solved and verified in one compiled pass over each sample.

It is the one step that `newton` would take and the checks of `SmoothVerifier`, made while the sample is in the cache.
That saves a third of a whole call. The factors that the active-set method ends with give the KKT inverse, which is
tested against the problem like any other.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.plugins.nodes.kkt.bounds import snap_to_bounds
from karush.plugins.nodes.kkt.dense import inverse_cholesky, max_abs_diagonal, set_multiple
from karush.plugins.nodes.kkt.residual import kkt_residual
from karush.plugins.nodes.kkt.smooth.inverse import ActiveSetInverse
from karush.plugins.nodes.kkt.smooth.point import STRONGLY_ACTIVE, Derivatives, assign_roles
from karush.plugins.nodes.kkt.smooth.regular import (
    Factors,
    InverseWorkspace,
    gather_active_rows,
    invert_from_factors,
    make_inverse_workspace,
)
from karush.plugins.nodes.kkt.tolerances import MIN_RELATIVE_PIVOT, POLISH_GOAL
from karush.plugins.nodes.kkt.verified import Verified
from karush.plugins.nodes.qp.problem import QuadraticProblem, evaluate_sample
from karush.plugins.nodes.solvers import active_set
from karush.plugins.nodes.solvers.active_set import solve_qp
from karush.toolkit.jit.kernels import allocate, inner, kernel, run_on_all_cores

_OPTIMAL = Status.OPTIMAL.value
_NOT_CONVERGED = Status.NOT_CONVERGED.value


class _Results(NamedTuple):
    code: Array
    residual: Array
    objective: Array
    point: Array
    active: Array
    inverse: Array


class _Scratch(NamedTuple):
    inverse_cholesky: Array
    zeros: Array
    gradient: Array
    gradient_scales: Array
    values: Array
    constraint_scales: Array
    roles: Array
    order: Array
    for_residual: Array


def solve_strictly_convex(problem: QuadraticProblem) -> Verified[ActiveSetInverse]:
    """A sample is optimal if it has a regular minimum that needs no polishing. Any other is left unconverged."""
    samples, size = problem.start.shape
    rows = problem.constraints
    width = size + min(size, rows)
    data = Derivatives.of(problem.at_zero)
    out = _Results(
        code=np.empty(samples, int),
        residual=np.empty(samples),
        objective=np.empty(samples),
        point=np.empty((samples, size + rows)),
        active=np.zeros((samples, rows), bool),
        inverse=allocate((samples, width, width), make=np.zeros),
    )

    def solve_range(first: int, last: int) -> None:
        scratch = _Scratch(
            inverse_cholesky=np.empty((size, size)),
            zeros=np.zeros(size),
            gradient=np.empty(size),
            gradient_scales=np.empty(size),
            values=np.empty(rows),
            constraint_scales=np.empty(rows),
            roles=np.empty(rows, np.int8),
            order=np.empty(size, int),
            for_residual=np.empty((2, size)),
        )
        workspaces = active_set.workspace(size, rows), make_inverse_workspace(size)
        _solve_range(first, last, data, problem.equalities, out, scratch, *workspaces)

    run_on_all_cores(solve_range, samples, width**3)
    return Verified(out.code, out.residual, out.objective, out.point, ActiveSetInverse(size, out.active, out.inverse))


@kernel
def _solve_range(
    first: int,
    last: int,
    data: Derivatives,
    equalities: int,
    out: _Results,
    scratch: _Scratch,
    solving: active_set.Workspace,
    inverting: InverseWorkspace,
) -> None:
    rows, size = data.jacobian.shape[1:]
    for b in range(first, last):
        out.code[b] = _NOT_CONVERGED
        jacobian = data.jacobian[b % len(data.jacobian)]
        hessian = data.hessian[b % len(data.hessian)]
        constants = data.constraints[b]
        point = out.point[b]
        u = point[:size]
        multipliers = point[size:]

        min_pivot = MIN_RELATIVE_PIVOT * max_abs_diagonal(hessian)
        if not inverse_cholesky(hessian, jacobian, scratch.zeros[:0], 0.0, min_pivot, scratch.inverse_cholesky):
            continue
        set_multiple(u, 1.0, data.gradient[b], size)
        for j in range(rows):
            scratch.constraint_scales[j] = abs(constants[j])
        count = solve_qp(
            scratch.inverse_cholesky, jacobian, constants, scratch.constraint_scales, equalities, point, solving
        )

        out.objective[b] = evaluate_sample(u, data, b, scratch.gradient, scratch.values)
        local = scratch.gradient, scratch.values, jacobian, hessian
        scales = scratch.gradient_scales, scratch.constraint_scales
        out.residual[b] = kkt_residual(u, multipliers, *local, equalities, *scales, scratch.for_residual)
        if not (out.residual[b] <= POLISH_GOAL and abs(out.objective[b]) < np.inf):
            continue
        assign_roles(multipliers, scratch.values, jacobian, equalities, *scales, scratch.roles)
        if gather_active_rows(jacobian, scratch.roles, inverting.active_rows) != count:
            continue
        if not _rank_working_rows(solving.indices[0, :count], scratch.roles, scratch.order):
            continue

        factors = Factors(scratch.inverse_cholesky, solving.basis, solving.triangle, scratch.order, scratch.zeros)
        if invert_from_factors(hessian, inverting.active_rows[:count], factors, out.inverse[b], inverting):
            out.code[b] = _OPTIMAL
            for j in range(rows):
                out.active[b, j] = scratch.roles[j] == STRONGLY_ACTIVE
            snap_to_bounds(u, scratch.zeros, constants, jacobian, out.active[b])


@inner
def _rank_working_rows(working: Array, roles: Array, order: Array) -> bool:
    """Fill `order` with each working row's place when they are sorted. False if one is not strongly active."""
    for k in range(len(working)):
        if roles[working[k]] != STRONGLY_ACTIVE:
            return False
        order[k] = 0
        for other in working:
            if other < working[k]:
                order[k] += 1
    return True
