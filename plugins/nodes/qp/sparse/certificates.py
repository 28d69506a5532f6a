"""Proves that a sparse QP has no answer, by solving another QP that always has one.

A solver's own claim is never believed. Each function takes a problem of one sample in equilibrated units, and a way to
solve and verify another.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from karush.core.node import Status
from karush.core.node_solver import Pattern, SparseProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.verified import AnyVerified

Solve: TypeAlias = Callable[[SparseProblem], AnyVerified]


def find_cause(problem: SparseProblem, rounding: float, solve: Solve) -> Status:
    """INFEASIBLE or UNBOUNDED if that is proven, and else NOT_CONVERGED. `rounding` is as for `Polisher`."""
    size = problem.linear.shape[1]
    closest = solve(_least_violation_problem(problem))
    if not closest.ok[0]:
        return Status.NOT_CONVERGED
    u = closest.point[0, :size]
    violations = np.abs(closest.point[0, size : size + problem.limits.shape[1]])
    pattern = problem.jacobian_pattern
    terms = np.bincount(pattern.rows, np.abs(problem.jacobian[0] * u[pattern.columns]), len(violations))
    finite_limits = np.abs(np.where(np.isfinite(problem.limits[0]), problem.limits[0], 0))
    # The violations are Farkas's weights: with them the rows cancel, and the limits sum to minus their square.
    allowed = rounding * finite_limits + (rounding - tol.KKT_TOLERANCE + tol.STRICT_TOLERANCE) * terms
    allowed += tol.FLOAT64_ROUNDING * (np.abs(u).max() or finite_limits.max(initial=0)) + tol.NEGLIGIBLE
    if violations @ violations > violations @ allowed:
        return Status.INFEASIBLE
    return Status.UNBOUNDED if has_descent_ray(problem, solve) else Status.NOT_CONVERGED


def _least_violation_problem(problem: SparseProblem) -> SparseProblem:
    """Minimise |s|² / 2 over (u, s), with the limits moved by s."""
    constraints, size = problem.jacobian_pattern.shape
    rows = np.arange(constraints)
    total = size + constraints
    jacobian_pattern = Pattern(
        np.concatenate([problem.jacobian_pattern.rows, rows]),
        np.concatenate([problem.jacobian_pattern.columns, size + rows]),
        (constraints, total),
    )
    ones = np.ones((1, constraints))
    return SparseProblem(
        hessian_pattern=Pattern(size + rows, size + rows, (total, total)),
        hessian=ones,
        linear=np.zeros((1, total)),
        jacobian_pattern=jacobian_pattern,
        jacobian=np.concatenate([problem.jacobian, -ones], axis=1),
        limits=problem.limits,
        equalities=problem.equalities,
        deadline=problem.deadline,
    )


def has_descent_ray(problem: SparseProblem, solve: Solve) -> bool:
    """Whether -q has a projection on the cone of directions that have no curvature and that no constraint blocks."""
    if not problem.linear.any():
        return False
    constraints, size = problem.jacobian_pattern.shape
    hessian = problem.hessian_pattern
    jacobian = problem.jacobian_pattern
    rows = np.concatenate([hessian.rows, size + jacobian.rows])
    columns = np.concatenate([hessian.columns, jacobian.columns])
    projection = SparseProblem(
        hessian_pattern=Pattern(np.arange(size), np.arange(size), (size, size)),
        hessian=np.ones((1, size)),
        linear=problem.linear / np.abs(problem.linear).max(),
        jacobian_pattern=Pattern(rows, columns, (size + constraints, size)),
        jacobian=np.concatenate([problem.hessian, problem.jacobian], axis=1),
        limits=np.concatenate([np.zeros((1, size)), np.where(problem.limits == np.inf, np.inf, 0)], axis=1),
        equalities=size + problem.equalities,
        deadline=problem.deadline,
    )
    found = solve(projection)
    is_exact = found.ok[0] and found.residual[0] <= tol.FLAT_CURVATURE
    return bool(is_exact and np.abs(found.point[0, :size]).max() > tol.MIN_RAY_SLOPE)
