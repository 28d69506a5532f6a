"""Makes every entry of an answer accurate, however small it is beside the others.

Solvers stop when the error is small beside the largest entry. That is not enough for a derivative: in a softmax, the
curvature along an entry of 1e-14 is 1e14, and a slack of 1e-14 is not an active bound. So a doubtful answer is refined
by Newton's method on the KKT equations of a working set, which does not depend on any unit.

Nothing here is compared with the size of another variable. Each quantity is compared with its own error bound, from
`kkt.error_bounds`. A slack or a multiplier within `RESOLUTION` of that bound is zero, and any other is not.
"""

from typing import NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import Expansion, NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.bounds import snap_batch_to_bounds
from karush.plugins.nodes.kkt.error_bounds import add_step, solve_with_bound
from karush.plugins.nodes.kkt.inversion import invert
from karush.plugins.nodes.kkt.scaling import equilibrate
from karush.plugins.nodes.kkt.smooth.inverse import gather_active, kkt_matrix
from karush.plugins.nodes.kkt.smooth.point import INACTIVE, STRONGLY_ACTIVE, WEAKLY_ACTIVE, KKTPoint
from karush.toolkit.nodes import vecmat

_MAX_STEPS = 130
"""Enough to cross twenty powers of ten at the rate of 2/3 a step, which is Newton's on a cubic."""
_MAX_SET_CHANGES = 20
_MAX_SHRINKAGE = 1e3
"""A damped step divides a variable by no more, since Newton's method climbs back only by doubling."""
_MAX_HALVINGS = 8
_EXACT_STEPS_NEEDED = 2
"""The first removes the error, and the second the rounding of the first."""


class Refinement(NamedTuple):
    """With a row for each sample. One that neither converged nor levels off keeps the point that it came with."""

    u: Array
    multipliers: Array
    roles: Array
    error_bound: Array
    """For each entry of u, the change that a relative error of one in every term could make."""
    converged: Array
    levels_off: Array
    """Whether the steps became negligible without ending, as at the minimum of u⁴. Those on eᵘ never shrink."""


class _NewtonStep(NamedTuple):
    """The step and the error bounds, with an entry for each variable or for each constraint."""

    in_u: Array
    in_multipliers: Array
    u_bound: Array
    multiplier_bound: Array
    solvable: Array
    """False if K is singular, and the residual lies outside its range."""
    variable_units: Array


def refine(problem: NodeProblem, point: KKTPoint) -> Refinement:
    """Refine a batch of points. There is no line search, so they should be near an answer."""
    state = _Refiner(problem, point)
    for _ in range(_MAX_STEPS):
        if not state.running.any():
            break
        state.advance()
    size = np.maximum(np.abs(state.u).max(axis=1), tol.MIN_SIZE)
    levels_off = state.running & (state.last_step <= tol.POLISH_GOAL * size)
    improved = (state.converged | levels_off)[:, None]
    return Refinement(
        np.where(improved, state.u, point.u),
        np.where(improved, state.multipliers, point.multipliers),
        np.where(improved, state.roles, point.roles),
        np.where(improved, state.error_bound, 0),
        state.converged,
        levels_off,
    )


def constraint_curvature(problem: NodeProblem, point: KKTPoint) -> Array | None:
    """The sizes of the constraints' part of the Hessian. None for a QP, whose Hessian is data with no cancellation."""
    if problem.quadratic:
        return None
    sizes: Array = np.abs(point.local.hessian - problem.expand(point.u, problem.no_multipliers()).hessian)
    return sizes


def significant_hessian(local: Expansion, u: Array, multipliers: Array, of_constraints: Array | None) -> Array:
    """The Hessian, with zeros for the entries that are only what a cancellation left."""
    if of_constraints is None:
        return local.hessian
    # Terms may cancel inside the objective too. Their curvature is about their slope divided by the size of u.
    slopes = np.abs(local.gradient) + vecmat(np.abs(multipliers), np.abs(local.jacobian))
    roots = np.sqrt(slopes / np.maximum(np.abs(u).max(axis=1, keepdims=True), tol.MIN_SIZE))
    noise = tol.CANCELLED_CURVATURE * of_constraints + tol.POLISH_GOAL * roots[:, None] * roots[..., None]
    return np.where(np.abs(local.hessian) > noise + tol.NEGLIGIBLE, local.hessian, 0)


def curvature_change(before: Expansion, after: Expansion, units: Array, working: Array) -> Array:
    """The largest change in each sample's KKT matrix, with the variables in equilibrating `units`."""
    in_hessian = np.abs(after.hessian - before.hessian) * units[:, None] * units[..., None]
    in_rows = (np.abs(after.jacobian - before.jacobian) * units[:, None]).max(axis=2)
    row_sizes = (np.abs(before.jacobian) * units[:, None]).max(axis=2) + tol.TINY
    in_jacobian = np.where(working, in_rows / row_sizes, 0)
    change: Array = np.maximum(in_hessian.max(axis=(1, 2)), in_jacobian.max(axis=1, initial=0))
    return change


class _Refiner:
    """The iterates of a batch. All samples are evaluated together, and those that are not `running` stand still."""

    def __init__(self, problem: NodeProblem, point: KKTPoint) -> None:
        samples = len(point.u)
        self.problem = problem
        self.of_constraints = constraint_curvature(problem, point)
        self.is_equality = np.arange(problem.constraints) < problem.equalities
        self.working = self.is_equality | (point.active & (point.multipliers > 0))
        self.u = point.u.copy()
        self.multipliers = np.where(self.working, point.multipliers, 0)
        self.local = problem.expand(self.u, self.multipliers)
        self.roles = point.roles.copy()
        self.error_bound = np.zeros_like(self.u)
        self.running = np.ones(samples, bool)
        self.converged = np.zeros(samples, bool)
        self.exact_steps = np.zeros(samples, int)
        self.set_changes = np.zeros(samples, int)
        self.last_step = np.full(samples, np.inf)

    def advance(self) -> None:
        """For each running sample: correct its working set, or finish, or take one step."""
        samples = np.flatnonzero(self.running)
        local = self.local.take(samples)
        point = self.u[samples], self.multipliers[samples]
        of_constraints = None if self.of_constraints is None else self.of_constraints[samples]
        hessian = significant_hessian(local, *point, of_constraints)
        step = _newton_step(attrs.evolve(local, hessian=hessian), *point, self.working[samples])
        self.last_step[samples] = np.abs(step.in_u).max(axis=1)
        self.error_bound[samples] = step.u_bound

        set_changed = self._update_working_set(samples, local, step)
        self.exact_steps[samples[set_changed]] = 0
        is_rounding = np.abs(step.in_u) <= tol.FLOAT64_ROUNDING * step.u_bound
        has_underflowed = (np.abs(self.u[samples]) < tol.NEGLIGIBLE) & (step.in_u * np.sign(self.u[samples]) < 0)
        stands_still = (is_rounding | has_underflowed).all(axis=1)
        stands_still &= (np.abs(step.in_multipliers) <= tol.RESOLUTION * step.multiplier_bound).all(axis=1)
        done = ~set_changed & step.solvable & (stands_still | (self.exact_steps[samples] >= _EXACT_STEPS_NEEDED))
        self.converged[samples[done]] = True
        self.running[samples] = ~done & (step.solvable | set_changed) & (self.set_changes[samples] < _MAX_SET_CHANGES)
        self.set_changes[samples[set_changed]] += 1

        moving = self.running[samples] & ~set_changed
        in_u = np.zeros_like(self.u)
        in_multipliers = np.zeros_like(self.multipliers)
        units = np.ones_like(self.u)
        in_u[samples[moving]] = np.where(has_underflowed, 0, step.in_u)[moving]
        in_multipliers[samples[moving]] = step.in_multipliers[moving]
        units[samples] = step.variable_units
        if self.running.any():
            self._move(samples[moving], in_u, in_multipliers, units)

    def _update_working_set(self, samples: Array, local: Expansion, step: _NewtonStep) -> Array:
        """Add the broken constraints, drop those with a negative multiplier, and say which samples had either."""
        working = self.working[samples]
        least_slack = tol.RESOLUTION * (vecmat(step.u_bound, np.abs(local.jacobian).mT) + np.abs(local.constraints))
        least_multiplier = tol.RESOLUTION * step.multiplier_bound
        next_values = local.constraints + vecmat(step.in_u, local.jacobian.mT)
        next_multipliers = self.multipliers[samples] + step.in_multipliers
        added = ~working & (np.minimum(local.constraints, next_values) > least_slack)
        dropped = working & ~self.is_equality & (next_multipliers < -least_multiplier)
        self.working[samples] = (working | added) & ~dropped
        self.multipliers = np.where(self.working, self.multipliers, 0)

        is_strong = self.is_equality | (working & (next_multipliers > least_multiplier))
        is_active = working | (next_values >= -least_slack)
        self.roles[samples] = np.select([is_strong, is_active], [STRONGLY_ACTIVE, WEAKLY_ACTIVE], INACTIVE)
        changed: Array = (added | dropped).any(axis=1)
        return changed

    def _move(self, samples: Array, in_u: Array, in_multipliers: Array, units: Array) -> None:
        """Take the steps of `samples`. One that leaves the domain of the functions is damped until it does not."""
        multipliers = add_step(self.multipliers, in_multipliers)
        full_step = add_step(self.u, in_u)
        is_moving = np.isin(np.arange(len(in_u)), samples)
        snap_batch_to_bounds(
            full_step, self.u, self.local.constraints, self.local.jacobian, self.working & is_moving[:, None]
        )
        u = full_step
        local = self.problem.expand(u, multipliers)
        left_domain = outside = is_moving & ~is_finite(local)
        for halvings in range(_MAX_HALVINGS):
            if not outside.any():
                break
            u = np.where(outside[:, None], _damp(self.u, in_u / 2**halvings), u)
            local = self.problem.expand(u, multipliers)
            outside = outside & ~is_finite(local)
        self.running &= ~outside

        change = curvature_change(self.local, local, units, self.working)
        was_exact = ~left_domain & (change <= tol.CONSTANT_MATRIX)
        self.exact_steps[samples] = np.where(was_exact, self.exact_steps + 1, 0)[samples]
        self.u = u
        self.multipliers = multipliers
        self.local = local


def is_finite(local: Expansion) -> Array:
    """The mask of the samples whose values and derivatives are all finite."""
    finite: Array = np.isfinite(sum(array.reshape(len(array), -1).sum(axis=1) for array in local.arrays))
    return finite


def _damp(u: Array, step: Array) -> Array:
    """A step that keeps each variable's sign, since the edge of a domain is most often at zero.

    For a variable that shrinks, it is Newton's step in 1 / u, which is exact for a logarithmic barrier.
    """
    shrinks = step * np.sign(u) < 0
    divisor = np.minimum(1 - step / np.where(shrinks, u, 1), _MAX_SHRINKAGE)
    return np.where(shrinks, u / divisor, u + step)


def _newton_step(local: Expansion, u: Array, multipliers: Array, working: Array) -> _NewtonStep:
    """Solve the KKT equations of each sample's working set, linearised at its point."""
    size = u.shape[1]
    counts = np.count_nonzero(working, axis=1)
    jacobian, values, weights = (
        gather_active(rows, working, counts.max()) for rows in (local.jacobian, local.constraints, multipliers)
    )
    matrix = kkt_matrix(local.hessian, jacobian)
    unknowns = np.concatenate([u, weights], axis=1)
    residual = np.concatenate([local.gradient + vecmat(weights, jacobian), values], axis=1)
    scaling = equilibrate(local.hessian, jacobian)
    inverses = invert(matrix, scaling.unknowns)
    inverses.matrices[~matrix.any(axis=1)] = 0  # An unknown that is in no equation stays where it is.
    step, bound, solvable = solve_with_bound(matrix, inverses, unknowns, residual)

    def for_each_constraint(of_working_rows: Array) -> Array:
        spread = np.zeros(working.shape)
        spread[working] = of_working_rows[np.arange(counts.max()) < counts[:, None]]
        return spread

    return _NewtonStep(
        in_u=step[:, :size],
        in_multipliers=for_each_constraint(step[:, size:]),
        u_bound=bound[:, :size],
        multiplier_bound=for_each_constraint(bound[:, size:]),
        solvable=solvable,
        variable_units=scaling.variables,
    )
