"""Proves that a sparse QP has no answer, by solving another problem that always has one.

A solver's own claim is never believed. Each function takes a problem of one sample in equilibrated units.
"""

import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import optimize, sparse

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Pattern, SparseProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.rays import TIGHT_OPTIONS
from karush.plugins.nodes.kkt.scaling import one_if_zero
from karush.plugins.nodes.kkt.verified import AnyVerified

Solve: TypeAlias = Callable[[SparseProblem], AnyVerified]


def find_cause(problem: SparseProblem, rounding: float, curvature_noise: float, solve: Solve) -> Status:
    """INFEASIBLE or UNBOUNDED if that is proven, and else NOT_CONVERGED. The thresholds are the verifier's."""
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
    return look_for_ray(problem, curvature_noise) or Status.NOT_CONVERGED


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


def look_for_ray(problem: SparseProblem, curvature_noise: float) -> Status | None:
    """UNBOUNDED if a direction of descent has no curvature and no constraint blocks it, and None if there is none.

    A linear program finds the steepest such direction in the unit box. If that fails a closer look, the question is
    open, and the result is NOT_CONVERGED.
    """
    if not problem.linear.any():
        return None
    cause = _find_steepest_ray(problem, bend=0.0)
    if cause is None and curvature_noise > tol.RAY_LP_TOLERANCE:
        return _find_steepest_ray(problem, bend=curvature_noise)
    return cause


def _find_steepest_ray(problem: SparseProblem, bend: float) -> Status | None:
    """Each row of Q d may be as large as the share `bend` of that row's entries."""
    slope = problem.linear[0] / np.abs(problem.linear).max()
    hessian = _unit_rows(problem.hessian_pattern, problem.hessian[0])
    jacobian = _unit_rows(problem.jacobian_pattern, problem.jacobian[0])
    equalities = jacobian[: problem.equalities]
    inequalities = jacobian[problem.equalities :][problem.limits[0, problem.equalities :] < np.inf]
    best = optimize.linprog(
        slope,
        A_ub=sparse.vstack([inequalities, hessian, -hessian]),
        b_ub=np.repeat([0, bend], [inequalities.shape[0], 2 * len(slope)]),
        A_eq=equalities,
        b_eq=np.zeros(problem.equalities),
        bounds=(-1, 1),
        options={**TIGHT_OPTIONS, "time_limit": max(problem.deadline - time.monotonic(), 0)},
    )
    if not best.success:
        return Status.NOT_CONVERGED
    # The leave to bend gains the linear program a slope of that order in every variable.
    if best.fun > -tol.MIN_RAY_SLOPE - np.sqrt(bend) * np.abs(slope).sum():
        return None
    blocked = np.concatenate([np.abs(equalities @ best.x), inequalities @ best.x]).max(initial=0)
    is_flat = np.abs(hessian @ best.x).max() <= bend + tol.FLAT_CURVATURE
    return Status.UNBOUNDED if is_flat and blocked <= tol.FLAT_CURVATURE else Status.NOT_CONVERGED


def _unit_rows(pattern: Pattern, entries: Array) -> sparse.csr_array:
    """The matrix, with each row divided by the sum of its sizes."""
    sums = one_if_zero(np.bincount(pattern.rows, np.abs(entries), pattern.shape[0]))
    return sparse.csr_array((entries / sums[pattern.rows], (pattern.rows, pattern.columns)), pattern.shape)
