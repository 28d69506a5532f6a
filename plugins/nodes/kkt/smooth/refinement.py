"""Makes every entry of an answer accurate, however small it is beside the others.

Solvers stop when the error is small beside the largest entry. That is not enough for a derivative: in a softmax, the
curvature along an entry of 1e-14 is 1e14, and a slack of 1e-14 is not an active bound. So a doubtful answer is refined
by Newton's method on the KKT equations of a working set, which does not depend on any unit.

Nothing here is compared with the size of another variable. Each quantity is compared with its own error bound,
|K⁻¹| times the sizes of the terms in each equation: Skeel, "Scaling for numerical stability in Gaussian elimination"
(1979). A slack or a multiplier within `RESOLUTION` of that bound is zero, and any other is not.
"""

from typing import NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import Expansion, NodeProblem, take_rows
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.bounds import snap_batch_to_bounds
from karush.plugins.nodes.kkt.inversion import invert
from karush.plugins.nodes.kkt.scaling import equilibrate
from karush.plugins.nodes.kkt.smooth.point import INACTIVE, STRONGLY_ACTIVE, WEAKLY_ACTIVE, KKTPoint
from karush.toolkit.nodes import vecmat

_MAX_FULL_STEPS = 60
_MAX_STEPS = 200
"""Damped steps count only here. They take an entry of a softmax down to `NEGLIGIBLE` in about sixty."""
_MAX_SHRINKAGE = 1e3
"""A damped step divides a variable by no more, since Newton's method climbs back only by doubling."""
_MAX_HALVINGS = 8
_EXACT_STEPS_NEEDED = 2
"""The first removes the error, and the second the rounding of the first."""


class Refinement(NamedTuple):
    """With a row for each sample. One that did not converge keeps the point and the roles that it came with."""

    u: Array
    multipliers: Array
    roles: Array
    error_bound: Array
    """For each entry of u, the change that a relative error of one in every term could make."""
    converged: Array
    levels_off: Array
    """Whether the slope was vanishing, though the steps did not end, as at the minimum of u⁴."""


class _NewtonStep(NamedTuple):
    """Each of the four arrays before `decrement` has u's entries, or one for each constraint."""

    in_u: Array
    in_multipliers: Array
    u_bound: Array
    multiplier_bound: Array
    decrement: Array
    """The sum of |step * residual|, which has the unit of the objective."""
    solvable: Array
    """False if K is singular, and the residual lies outside its range."""
    variable_units: Array


def refine(problem: NodeProblem, point: KKTPoint) -> Refinement:
    """Refine a batch of points whose `kkt_residual` is within tolerance."""
    state = _Refiner(problem, point)
    for _ in range(_MAX_STEPS):
        if not state.running.any():
            break
        state.advance()
    converged = state.converged
    return Refinement(
        np.where(converged[:, None], state.u, point.u),
        np.where(converged[:, None], state.multipliers, point.multipliers),
        np.where(converged[:, None], state.roles, point.roles),
        np.where(converged[:, None], state.error_bound, 0),
        converged,
        state.decrement < tol.VANISHED_DECREMENT * state.first_decrement,
    )


def curvature_noise(problem: NodeProblem, point: KKTPoint) -> Array:
    """For each entry of the Hessian, the size below which it is only what a cancellation left."""
    if problem.quadratic:
        return np.zeros((1, 1, 1))
    local = point.local
    of_constraints = local.hessian - problem.expand(point.u, problem.no_multipliers()).hessian
    # Terms may cancel inside the objective too. Their curvature is about their slope divided by the size of u.
    slopes = np.abs(local.gradient) + vecmat(np.abs(point.multipliers), np.abs(local.jacobian))
    roots = np.sqrt(slopes / np.maximum(np.abs(point.u).max(axis=1, keepdims=True), tol.MIN_SIZE))
    noise: Array = (
        tol.CANCELLED_CURVATURE * np.abs(of_constraints) + tol.POLISH_GOAL * roots[:, None] * roots[..., None]
    )
    return noise


def without_noise(hessian: Array, noise: Array) -> Array:
    return np.where(np.abs(hessian) > noise, hessian, 0)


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
        self.noise = curvature_noise(problem, point)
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
        self.full_steps = np.zeros(samples, int)
        self.first_decrement = np.full(samples, np.nan)
        self.decrement = np.full(samples, np.nan)

    def advance(self) -> None:
        """For each running sample: correct its working set, or finish, or take one step."""
        samples = np.flatnonzero(self.running)
        local = self.local.take(samples)
        hessian = without_noise(local.hessian, take_rows(self.noise, samples))
        point = self.u[samples], self.multipliers[samples], self.working[samples]
        step = _newton_step(attrs.evolve(local, hessian=hessian), *point)
        self.decrement[samples] = step.decrement
        self.first_decrement = np.where(np.isnan(self.first_decrement), self.decrement, self.first_decrement)
        self.error_bound[samples] = step.u_bound

        set_changed = self._update_working_set(samples, local, step)
        self.exact_steps[samples[set_changed]] = 0
        is_rounding = np.abs(step.in_u) <= tol.FLOAT64_ROUNDING * step.u_bound
        has_underflowed = (np.abs(self.u[samples]) < tol.NEGLIGIBLE) & (step.in_u * np.sign(self.u[samples]) < 0)
        stands_still = (is_rounding | has_underflowed).all(axis=1)
        stands_still &= (np.abs(step.in_multipliers) <= tol.RESOLUTION * step.multiplier_bound).all(axis=1)
        done = ~set_changed & step.solvable & (stands_still | (self.exact_steps[samples] >= _EXACT_STEPS_NEEDED))
        self.converged[samples[done]] = True
        self.running[samples] = ~done & (step.solvable | set_changed) & (self.full_steps[samples] < _MAX_FULL_STEPS)
        self.full_steps[samples[set_changed]] += 1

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
        multipliers = _add_cancelling(self.multipliers, in_multipliers)
        full_step = _add_cancelling(self.u, in_u)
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
        self.full_steps[is_moving & ~left_domain] += 1
        self.u = u
        self.multipliers = multipliers
        self.local = local


def is_finite(local: Expansion) -> Array:
    """The mask of the samples whose values and derivatives are all finite."""
    finite: Array = np.isfinite(sum(array.reshape(len(array), -1).sum(axis=1) for array in local.arrays))
    return finite


def _add_cancelling(x: Array, step: Array) -> Array:
    """x + step, or zero where they cancel. Otherwise a true zero would only shrink by sixteen digits at each step."""
    total = x + step
    return np.where(np.abs(total) <= tol.RESOLUTION * np.abs(x), 0, total)


def _damp(u: Array, step: Array) -> Array:
    """A step that keeps each variable's sign, since the edge of a domain is most often at zero.

    For a variable that shrinks, it is Newton's step in 1 / u, which is exact for a logarithmic barrier.
    """
    shrinks = step * np.sign(u) < 0
    divisor = np.minimum(1 - step / np.where(shrinks, u, 1), _MAX_SHRINKAGE)
    return np.where(shrinks, u / divisor, u + step)


def _newton_step(local: Expansion, u: Array, multipliers: Array, working: Array) -> _NewtonStep:
    """Solve the KKT equations of each sample's working set, linearised at its point."""
    samples, size = u.shape
    # The working rows come first, and a sample that has fewer than another is padded with rows of zeros.
    order = np.argsort(~working, axis=1, kind="stable")[:, : np.count_nonzero(working, axis=1).max()]
    present = np.take_along_axis(working, order, 1)
    jacobian = np.where(present[..., None], np.take_along_axis(local.jacobian, order[..., None], 1), 0)
    values = np.where(present, np.take_along_axis(local.constraints, order, 1), 0)
    weights = np.where(present, np.take_along_axis(multipliers, order, 1), 0)

    width = size + order.shape[1]
    matrix = np.zeros((samples, width, width))
    matrix[:, :size, :size] = local.hessian
    matrix[:, size:, :size] = jacobian
    matrix[:, :size, size:] = jacobian.mT
    unknowns = np.concatenate([u, weights], axis=1)
    residual = np.concatenate([local.gradient + vecmat(weights, jacobian), values], axis=1)
    terms = np.abs(np.concatenate([local.gradient, values], axis=1)) + np.matvec(np.abs(matrix), np.abs(unknowns))

    scaling = equilibrate(local.hessian, jacobian)
    inverses = invert(matrix, scaling.unknowns)
    is_used = np.any(matrix, axis=1, keepdims=True)
    inverse = np.where(np.swapaxes(is_used, 1, 2), inverses.matrices, 0)
    step = -np.matvec(inverse, residual)
    bound = np.matvec(np.abs(inverse), terms) + np.abs(unknowns)
    unexplained = np.abs(residual + np.matvec(matrix, step))
    solvable = (unexplained <= tol.KKT_TOLERANCE * (terms + np.matvec(np.abs(matrix), bound))).all(axis=1)

    def for_each_constraint(of_working_rows: Array) -> Array:
        spread = np.zeros(working.shape)
        np.put_along_axis(spread, order, np.where(present, of_working_rows, 0), 1)
        return spread

    return _NewtonStep(
        in_u=step[:, :size],
        in_multipliers=for_each_constraint(step[:, size:]),
        u_bound=bound[:, :size],
        multiplier_bound=for_each_constraint(bound[:, size:]),
        decrement=np.vecdot(np.abs(step), np.abs(residual)),
        solvable=solvable,
        variable_units=scaling.variables,
    )
