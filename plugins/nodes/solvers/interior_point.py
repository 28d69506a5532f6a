"""A primal-dual interior-point method for sparse nonlinear problems: Wächter and Biegler (2006), as in Ipopt.

Each inequality c <= 0 becomes c + s = 0, with a slack s that the barrier -μ log s keeps positive. A step is Newton's on
the KKT conditions of that problem, and costs one sparse factorisation. Their number hardly grows with the size of the
problem. A filter accepts a step that lowers either the violation or the barrier function.
Most constants are the paper's.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import check_count, check_positive
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver
from karush.plugins.nodes.kkt.sparse.system import ActiveSetSystem, Refined
from karush.plugins.nodes.kkt.sparse_smooth.least_violation import reduce_violations
from karush.plugins.nodes.kkt.sparse_smooth.searching import LocalModel, Search, run_searches, search_in_even_units
from karush.plugins.nodes.kkt.tolerances import FLOAT64_ROUNDING

_FIRST_BARRIER = 0.1
_BARRIER_SOLVED = 10.0
"""μ is lowered once the error of its problem is below this many times μ."""
_BOUND_PUSH = 1e-2
"""The start keeps this far from each bound, and a broken inequality starts with this slack."""
_LEAST_FIRST_SLACK = 1e-5
_TO_THE_BOUNDARY = 0.99
"""A step takes a slack or a multiplier at most this share of the way to zero, or 1 - μ if that is more."""
_MULTIPLIER_SPREAD = 1e10
"""A multiplier stays within this factor of μ / s."""
_LARGE_MULTIPLIERS = 100.0
"""Beyond this mean size of the multipliers, the errors that grow with them are measured against them."""
_FIRST_SHIFT = 1e-4
_MAX_SHIFT = 1e20
_ACCURATE_STEP = 1e-6
"""The backward error that a step may have."""
_LONGEST_STEP = 100.0
"""As a multiple of the size of u. A longer one shows that the matrix needs a larger shift."""
_DIVERGED = 1e13
_ARMIJO = 1e-8
_FILTER_MARGIN = 1e-5
_SMALL_VIOLATION = 1e-4
_MAX_VIOLATION = 1e4
_MAX_HALVINGS = 16
_SHORT_STEP = 0.02
_STEPS_OF_A_JAM = 4
"""So many short steps in a row show that the linearised equalities cannot be met inside the inequalities."""
_MAX_RESTORATIONS = 3


@attrs.frozen
class InteriorPoint(NodeSolver):
    """For problems of any size whose derivatives are sparse. Each of the `max_iterations` takes one Newton step."""

    tolerance: float = attrs.field(default=1e-8, validator=lambda _, field, value: check_positive(field.name, value))
    max_iterations: int = attrs.field(default=300, validator=lambda _, field, value: check_count(field.name, value))

    expands_sparsely = True

    def solve(self, problem: NodeProblem) -> Attempt:
        search = partial(_minimize, self, problem.equalities)
        starts = _push_inside(problem.start, problem.lower, problem.upper)
        searches = [search_in_even_units(search, u, problem.constraints, problem.equalities) for u in starts]
        points = np.stack([z for z, _ in run_searches(problem, searches)])
        return Attempt(*np.split(points, [starts.shape[1]], axis=1))


class _Iterate(NamedTuple):
    """A point or a step. Only the inequalities, which are the last constraints, have slacks."""

    u: Array
    multipliers: Array
    slacks: Array

    @property
    def z(self) -> Array:
        return np.concatenate([self.u, self.multipliers])

    @property
    def equalities(self) -> int:
        return len(self.multipliers) - len(self.slacks)

    @property
    def inequality_multipliers(self) -> Array:
        return self.multipliers[self.equalities :]


@attrs.define(eq=False)
class _BarrierProblem:
    """The problem for one value of μ, with what its line searches have learnt.

    Attributes:
        barrier: μ.
        relaxation: Each inequality is loosened by this, so that there is an interior even if two oppose each other.
        typical_violation: That of the start, or one if that is more.
        filter: Pairs of a violation and a value of the barrier function. A point must be lower in one of the two.
    """

    barrier: float
    relaxation: float
    typical_violation: float = 1.0
    filter: list[tuple[float, float]] = attrs.field(factory=list)

    def residuals(self, point: _Iterate, model: LocalModel) -> Array:
        """c, with the slacks added."""
        residuals = model.constraints.copy()
        residuals[point.equalities :] += point.slacks - self.relaxation
        return residuals

    def violation(self, point: _Iterate, model: LocalModel) -> float:
        return float(np.abs(self.residuals(point, model)).sum())

    def is_nearly_feasible(self, point: _Iterate, model: LocalModel) -> bool:
        return self.violation(point, model) <= _SMALL_VIOLATION * self.typical_violation

    def value(self, point: _Iterate, model: LocalModel) -> float:
        return float(model.objective - self.barrier * np.log(point.slacks).sum())

    def error(self, point: _Iterate, model: LocalModel, stationarity: Array) -> float:
        """Of the KKT conditions. `stationarity` is the gradient of the Lagrangian."""
        mean_multiplier = np.abs(point.multipliers).sum() / max(len(point.multipliers), 1)
        complementarity = np.abs(point.slacks * point.inequality_multipliers - self.barrier).max(initial=0)
        dual_error = max(np.abs(stationarity).max(), complementarity) / max(mean_multiplier / _LARGE_MULTIPLIERS, 1)
        return float(max(dual_error, np.abs(self.residuals(point, model)).max(initial=0)))


def _minimize(settings: InteriorPoint, equalities: int, u: Array, model: LocalModel) -> Search[tuple[Array, None]]:
    """Follow the central path, and begin again from a feasible point whenever the steps jam."""
    iterations = iter(range(settings.max_iterations))
    for _ in range(_MAX_RESTORATIONS):
        point, model, has_jammed = yield from _follow_path(settings.tolerance, iterations, equalities, u, model)
        z = point.z
        if not has_jammed:
            break
        z, is_stuck = yield from reduce_violations(equalities, point.u, model)
        if is_stuck:
            break
        u = z[: len(u)]
        model = yield z
    return z, None


def _follow_path(
    tolerance: float, iterations: Iterator[int], equalities: int, u: Array, model: LocalModel
) -> Search[tuple[_Iterate, LocalModel, bool]]:
    """The last point with its model, and whether the steps became too short to reach the constraints."""
    least_barrier = tolerance / _BARRIER_SOLVED
    problem = _BarrierProblem(_FIRST_BARRIER, relaxation=tolerance)
    room = problem.relaxation - model.constraints[equalities:]
    slacks = np.where(room > _LEAST_FIRST_SLACK, room, _BOUND_PUSH)
    point = _Iterate(u, np.concatenate([np.zeros(equalities), np.minimum(_FIRST_BARRIER / slacks, 1)]), slacks)
    problem.typical_violation = max(problem.violation(point, model), 1)
    shift = 0.0
    short_steps = 0
    for _ in iterations:
        stationarity = model.gradient + model.weigh_constraints(point.multipliers)
        while problem.error(point, model, stationarity) <= _BARRIER_SOLVED * problem.barrier:
            if problem.barrier <= least_barrier:
                return point, model, False
            barrier = max(min(0.2 * problem.barrier, problem.barrier**1.5), least_barrier)
            problem = attrs.evolve(problem, barrier=barrier, filter=[])
        step, shift = _newton_step(problem, point, model, stationarity, shift)
        accepted = None if step is None else (yield from _search_line(problem, point, model, step))
        if accepted is None:
            return point, model, not problem.is_nearly_feasible(point, model)
        point, model, length = accepted
        short_steps = short_steps + 1 if length < _SHORT_STEP else 0
        if short_steps >= _STEPS_OF_A_JAM and not problem.is_nearly_feasible(point, model):
            return point, model, True
        if np.abs(point.u).max() > _DIVERGED:
            break
    return point, model, False


def _newton_step(
    problem: _BarrierProblem, point: _Iterate, model: LocalModel, stationarity: Array, last_shift: float
) -> tuple[_Iterate | None, float]:
    """The step, with the slacks eliminated, and the last shift of the Hessian that was needed to make it descend."""
    size = len(point.u)
    first_inequality = size + point.equalities
    ratios = point.slacks / point.inequality_multipliers
    centring = problem.barrier / point.inequality_multipliers - point.slacks
    right = -np.concatenate([stationarity, problem.residuals(point, model)])
    right[first_inequality:] -= centring
    diagonal = np.zeros(len(right))
    diagonal[first_inequality:] = -ratios
    longest = _LONGEST_STEP * max(np.abs(point.u).max(), 1)
    shift = 0.0
    while shift < _MAX_SHIFT:
        diagonal[:size] = shift
        system = model.load(diagonal)
        system.factor(np.ones(len(right), bool))
        if system.count_positive_pivots() == size:
            found = _solve(system, right)
            is_singular = not shift and not found.error <= _ACCURATE_STEP
            # No shift shortens a step that the constraints call for.
            is_too_long = shift < 1 and np.abs(found.z[:size]).max() > longest
            if not (is_singular or is_too_long):
                in_slacks = centring - ratios * found.z[first_inequality:]
                return _Iterate(found.z[:size], found.z[size:], in_slacks), shift or last_shift
        shift = 8 * shift if shift else (last_shift / 3 or _FIRST_SHIFT)
    return None, last_shift


def _solve(system: ActiveSetSystem, right: Array) -> Refined:
    """By the factor that the system has or, if only that is accurate, by a pivoted one."""
    zeros = np.zeros(len(right))
    found = system.refine(zeros, right, _ACCURATE_STEP)
    if found.error <= _ACCURATE_STEP:
        return found
    system.factor_pivoted(system.kept)
    pivoted = system.refine(zeros, right, _ACCURATE_STEP)
    return pivoted if pivoted.error <= _ACCURATE_STEP else found


def _search_line(
    problem: _BarrierProblem, point: _Iterate, model: LocalModel, step: _Iterate
) -> Search[tuple[_Iterate, LocalModel, float] | None]:
    """The first point that the filter accepts, as the step is halved, with its model and the length."""
    share = max(_TO_THE_BOUNDARY, 1 - problem.barrier)
    length = _longest_length(point.slacks, step.slacks, share)
    dual_length = _longest_length(point.inequality_multipliers, step.inequality_multipliers, share)
    violation = problem.violation(point, model)
    value = problem.value(point, model)
    value_with_rounding = value + FLOAT64_ROUNDING * abs(value)
    slope = model.gradient @ step.u - problem.barrier * (step.slacks / point.slacks).sum()
    is_nearly_feasible = problem.is_nearly_feasible(point, model)
    for _ in range(_MAX_HALVINGS):
        trial = _advance(point, step, length, dual_length, problem.barrier)
        trial_model = yield trial.z
        trial_violation = problem.violation(trial, trial_model)
        trial_value = problem.value(trial, trial_model)
        is_allowed = trial_model.is_finite() and trial_violation <= _MAX_VIOLATION * problem.typical_violation
        if is_allowed and all(trial_violation < before or trial_value <= least for before, least in problem.filter):
            # The switching condition: close to the constraints, a step that promises descent must deliver it.
            if is_nearly_feasible and slope < 0 and length * (-slope) ** 2.3 > violation**1.1:
                if trial_value <= value_with_rounding + _ARMIJO * length * slope:
                    return trial, trial_model, length
            else:
                corner = (1 - _FILTER_MARGIN) * violation, value_with_rounding - _ARMIJO * violation
                if trial_violation < corner[0] or trial_value <= corner[1]:
                    problem.filter.append(corner)
                    return trial, trial_model, length
        length /= 2
    return None


def _advance(point: _Iterate, step: _Iterate, length: float, dual_length: float, barrier: float) -> _Iterate:
    """The inequalities' multipliers have a length of their own."""
    slacks = point.slacks + length * step.slacks
    multipliers = point.multipliers + length * step.multipliers
    of_inequalities = point.inequality_multipliers + dual_length * step.inequality_multipliers
    central = barrier / slacks
    multipliers[point.equalities :] = of_inequalities.clip(central / _MULTIPLIER_SPREAD, central * _MULTIPLIER_SPREAD)
    return _Iterate(point.u + length * step.u, multipliers, slacks)


def _longest_length(values: Array, steps: Array, share: float) -> float:
    """Up to one, the length that takes no value more than that `share` of the way to zero."""
    return float(share / (-steps / values).max(initial=share))


def _push_inside(start: Array, lower: Array, upper: Array) -> Array:
    sizes = np.abs(start).max(axis=1, keepdims=True)
    push = _BOUND_PUSH * np.minimum(np.where(sizes > 0, sizes, 1), upper - lower)
    inside: Array = np.clip(start, lower + push, upper - push)
    return inside
