"""Polishes a solver's attempt at a smooth problem, and judges it by the KKT conditions and the curvature.

Most answers are regular minima that pass in any units, and compiled kernels settle those. The rest are looked at
closely: they are refined until each entry is accurate, and judged in equilibrated units.
"""

from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, Expansion, NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.bounds import snap_batch_to_bounds
from karush.plugins.nodes.kkt.fallback import Verifier
from karush.plugins.nodes.kkt.feasibility import is_feasible
from karush.plugins.nodes.kkt.scaling import Scaling, equilibrate
from karush.plugins.nodes.kkt.smooth.diagnosis import find_cause
from karush.plugins.nodes.kkt.smooth.inverse import ActiveSetInverse, gather_active, pad_to, refine_inverses
from karush.plugins.nodes.kkt.smooth.irregular import IrregularPoint
from karush.plugins.nodes.kkt.smooth.kinks import find_kinks
from karush.plugins.nodes.kkt.smooth.point import KKTPoint
from karush.plugins.nodes.kkt.smooth.refinement import (
    constraint_curvature,
    curvature_change,
    is_finite,
    refine,
    significant_hessian,
)
from karush.plugins.nodes.kkt.smooth.regular import invert_regular
from karush.plugins.nodes.kkt.verified import Verified
from karush.plugins.nodes.solvers.newton import iterate

_MAX_POLISH_STEPS = 60


@attrs.frozen(eq=False)
class SmoothVerifier(Verifier[NodeProblem]):
    @property
    def shape(self) -> tuple[int, int, int]:
        samples, variables = self.problem.start.shape
        return samples, variables, self.problem.constraints

    def take(self, samples: Array) -> Self:
        return type(self)(self.problem.take(samples))

    def verify(self, attempt: Attempt) -> Verified[ActiveSetInverse]:
        problem = self.problem
        attempted, point, converged = _polish(problem, attempt)
        regular, inverse = invert_regular(point.local.hessian, point.local.jacobian, point.roles, converged)
        if not problem.quadratic:
            regular &= point.strict_residual <= tol.STRICT_TOLERANCE
            regular &= _curvature_held_still(attempted, point, inverse)
            converged &= ~find_kinks(problem, point, converged & ~regular)
        found = _collect(problem, point, converged, inverse)
        refine_inverses(found, point.local.hessian, point.local.jacobian)
        (doubtful,) = (converged & ~regular).nonzero()
        if len(doubtful):
            closely = _verify_closely(problem.take(doubtful), point.take(doubtful))
            found.replace(doubtful, closely, np.ones(len(doubtful), bool))
        return found

    def worth_retrying(self, found: Verified[ActiveSetInverse]) -> Array:
        failed = ~found.ok
        return failed & self._is_finite_at_start() if failed.any() else failed

    def diagnose(self, found: Verified[ActiveSetInverse]) -> None:
        (samples,) = (found.code == Status.NOT_CONVERGED.value).nonzero()
        if not len(samples):
            return
        finite = self._is_finite_at_start()
        _, variables, _ = self.shape
        for sample in samples:
            if finite[sample]:
                one = self.problem.take(np.array([sample]))
                found.code[sample] = find_cause(one, found.point[sample, :variables])
            else:
                found.code[sample] = Status.NOT_FINITE

    def _is_finite_at_start(self) -> Array:
        return is_finite(self.problem.expand(self.problem.start, self.problem.no_multipliers()))


def _polish(problem: NodeProblem, attempt: Attempt) -> tuple[Expansion, KKTPoint, Array]:
    """The expansion at the attempt, the point that Newton's method takes it to, and the mask of convergence."""
    if attempt.multipliers is None:
        # The first iteration only estimates the multipliers, and the second accepts them.
        attempt = iterate(problem, attempt, 2, goal=np.inf)
    assert attempt.multipliers is not None
    attempted = problem.expand(attempt.value, attempt.multipliers)
    if problem.quadratic:
        point = _measure(problem, attempt)
        if point.residual.max() <= tol.POLISH_GOAL:
            return attempted, point, np.isfinite(point.local.objective)
    # Unless the curvature is constant, one step is taken even at the answer, to see whether it holds still.
    fewest_steps = 0 if problem.quadratic else 1
    point = _measure(problem, iterate(problem, attempt, _MAX_POLISH_STEPS, tol.POLISH_GOAL, fewest_steps))
    distance = np.abs(point.u - attempt.value).max(axis=1)
    stayed_near = distance <= tol.MAX_POLISH_DISTANCE * (np.abs(point.u).max(axis=1) + tol.POLISH_MIN_SIZE)
    return attempted, point, stayed_near & _has_converged(problem, point)


def _measure(problem: NodeProblem, attempt: Attempt) -> KKTPoint:
    """The attempt as a `KKTPoint`. Where the objective is level, the multipliers are zero, whatever a solver left."""
    assert attempt.multipliers is not None
    multipliers = attempt.multipliers
    gradient = problem.expand(attempt.value, multipliers).gradient
    if np.count_nonzero(gradient) < gradient.size:
        multipliers = np.where(gradient.any(axis=1, keepdims=True), multipliers, 0)
    return KKTPoint.measure(problem, attempt.value, multipliers)


def _has_converged(problem: NodeProblem, point: KKTPoint) -> Array:
    converged: Array = (point.residual <= tol.KKT_TOLERANCE) & np.isfinite(point.local.objective)
    # A small residual shows feasibility too, unless u is large and polishing fell short of its goal.
    if not point.residual.max() <= tol.POLISH_GOAL:
        surely_feasible = (point.residual <= tol.POLISH_GOAL) | (np.abs(point.u).max(axis=1) <= 1)
        converged &= surely_feasible | is_feasible(point.local, point.u, problem.equalities)
    return converged


def _curvature_held_still(before: Expansion, after: KKTPoint, inverse: Array) -> Array:
    """Whether the curvature changed little during polishing, as Kantorovich asks, and is more than rounding."""
    size = after.u.shape[1]
    reduced_inverse = inverse[:, :size, :size]
    change = np.abs(np.einsum("bij,bij->b", reduced_inverse, after.local.hessian - before.hessian))
    uncertainty = tol.KKT_TOLERANCE * np.einsum("bii,bi->b", reduced_inverse, after.gradient_scales)
    max_uncertainty = tol.MAX_UNCERTAINTY * (np.abs(after.u).max(axis=1) + tol.MIN_SIZE)
    held_still: Array = (change < tol.MAX_CURVATURE_CHANGE) & (uncertainty < max_uncertainty)
    return held_still


def _collect(problem: NodeProblem, point: KKTPoint, converged: Array, inverse: Array) -> Verified[ActiveSetInverse]:
    """The result in which each converged sample is optimal, and lies exactly on its active bounds."""
    size = point.u.shape[1]
    active = point.active
    unknowns = np.concatenate([point.u, np.where(active, point.multipliers, 0)], axis=1)
    if problem.quadratic:  # Its constraints at zero are its limits, with no rounding.
        origin = np.zeros_like(point.u)
        local = problem.expand(origin, problem.no_multipliers())
    else:
        origin = point.u
        local = point.local
    snap_batch_to_bounds(unknowns, origin, local.constraints, local.jacobian, active)
    if problem.constraints > problem.equalities:
        u = unknowns[:, :size]
        np.clip(u, problem.lower, problem.upper, out=u)
    code = np.where(converged, Status.OPTIMAL.value, Status.NOT_CONVERGED.value)
    factorization = ActiveSetInverse(size, active, inverse)
    return Verified(code, point.residual, point.local.objective.copy(), unknowns, factorization)


def _verify_closely(problem: NodeProblem, rough: KKTPoint) -> Verified[ActiveSetInverse]:
    """Judge points that meet the KKT conditions beside their largest entries, but may be inexact or degenerate."""
    refined = refine(problem, rough)
    point = attrs.evolve(KKTPoint.measure(problem, refined.u, refined.multipliers), roles=refined.roles)
    converged = _has_converged(problem, point)
    if not problem.quadratic:
        converged &= refined.converged | refined.levels_off | (rough.strict_residual <= tol.KKT_TOLERANCE)

    hessian = significant_hessian(point.local, point.u, point.multipliers, constraint_curvature(problem, point))
    jacobian = np.where(point.active[..., None], point.local.jacobian, 0)
    scaling = equilibrate(hessian, jacobian)
    settled = np.ones_like(converged)
    if not problem.quadratic:
        offsets = refined.error_bound * np.random.default_rng(0).uniform(0.5, 1, point.u.shape[1])
        nearby = problem.expand(point.u + tol.SETTLING_PROBE * offsets, point.multipliers)
        change = curvature_change(point.local, nearby, scaling.variables, point.active)
        settled = refined.converged & (change < tol.MAX_CURVATURE_CHANGE)

    regular, inverse = _invert_equilibrated(hessian, jacobian, scaling, point, converged & settled)
    found = _collect(problem, point, converged, inverse)
    for sample in np.flatnonzero(converged & ~regular):
        one = np.array([sample])
        irregular = IrregularPoint(problem.take(one), point.take(one), hessian[sample % len(hessian)])
        found.code[sample] = irregular.status(bool(settled[sample]))
        inverse[one] = pad_to(irregular.inverse()[None], inverse.shape[1])
    refine_inverses(found, hessian, jacobian)
    return found


def _invert_equilibrated(
    hessian: Array, jacobian: Array, scaling: Scaling, point: KKTPoint, wanted: Array
) -> tuple[Array, Array]:
    """`invert_regular` in the units of `scaling`, with the inverses in the user's."""
    hessian = np.ascontiguousarray(scaling.scale_hessian(hessian))
    jacobian = np.ascontiguousarray(scaling.scale_jacobian(jacobian))
    regular, inverse = invert_regular(hessian, jacobian, point.roles, wanted)
    row_units = gather_active(scaling.constraints, point.active, inverse.shape[1] - point.u.shape[1])
    units = np.concatenate([scaling.variables, row_units], axis=1)
    inverse *= units[:, None]
    inverse *= units[..., None]
    return regular, inverse
