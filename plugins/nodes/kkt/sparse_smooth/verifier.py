"""Polishes an attempt at a sparse smooth problem by Newton's method, and judges it.

Each step solves the QP that has the problem's derivatives at the point, by the active-set steps of `kkt.sparse`. The
answer is a minimum if the KKT conditions hold, the last step left the KKT matrix as it was, and that matrix has
positive curvature along the active constraints, but for lines of minimisers. What this cannot decide, such as the
minimum of u⁴, counts as not converged.
"""

from typing import NamedTuple, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.fallback import Verifier
from karush.plugins.nodes.kkt.feasibility import allowed_errors
from karush.plugins.nodes.kkt.smooth.kinks import gradient_jumps, probing_direction
from karush.plugins.nodes.kkt.sparse.adjoint import ActiveSetUnits
from karush.plugins.nodes.kkt.sparse.curvature import find_flat_directions, has_minimum_on
from karush.plugins.nodes.kkt.sparse.matrix import balance_linear_program, equilibrate
from karush.plugins.nodes.kkt.sparse.polish import Polished, Polisher, guess_active
from karush.plugins.nodes.kkt.sparse_smooth.least_violation import minimize_violations
from karush.plugins.nodes.kkt.sparse_smooth.searching import (
    LocalModel,
    Search,
    measure_violations,
    run_searches,
    split_samples,
)
from karush.plugins.nodes.kkt.verified import AnyVerified, Verified

_MAX_NEWTON_STEPS = 12
_MAX_ACTIVE_SET_STEPS = 12
_MAX_SHRINKAGE = 1e3
_PROBE_LENGTHS = (0.01, -0.01, 1.0, -1.0, 2.0, -2.0)
"""As multiples of the size of u. The long ones find the end of a plateau."""


class _Verdict(NamedTuple):
    """One sample's row of `Verified`."""

    code: Status
    residual: float
    objective: float
    point: Array
    units: Array


@attrs.frozen(eq=False)
class SparseSmoothVerifier(Verifier[NodeProblem]):
    """`rounding` is as for `Polisher`."""

    rounding: float

    @property
    def shape(self) -> tuple[int, int, int]:
        samples, variables = self.problem.start.shape
        return samples, variables, self.problem.constraints

    def take(self, samples: Array) -> Self:
        return attrs.evolve(self, problem=self.problem.take(samples))

    def verify(self, attempt: Attempt) -> Verified[ActiveSetUnits]:
        problem = self.problem
        multipliers = problem.no_multipliers() if attempt.multipliers is None else attempt.multipliers
        points = np.concatenate([attempt.value, multipliers], axis=1)
        searches = [self._polish(sample, z) for sample, z in enumerate(points)]
        code, residual, objective, points, units = map(np.array, zip(*run_searches(problem, searches), strict=True))
        found = Verified(code, residual, objective, points, ActiveSetUnits(units))
        found.code[self._find_kinks(found)] = Status.NOT_CONVERGED
        return found

    def worth_retrying(self, found: AnyVerified) -> Array:
        failed: Array = np.isin(found.code, [Status.NOT_CONVERGED, Status.NOT_A_MINIMUM])
        return failed

    def diagnose(self, found: AnyVerified) -> None:
        (samples,) = (found.code == Status.NOT_CONVERGED.value).nonzero()
        if len(samples):
            found.code[samples] = _find_causes(self.problem.take(samples), found.point[samples, : self.shape[1]])

    def _polish(self, sample: int, attempted: Array) -> Search[_Verdict]:
        size = self.shape[1]
        z = attempted
        model = yield z
        failure = _Verdict(Status.NOT_CONVERGED, np.inf, model.objective, attempted, np.zeros(len(z)))
        is_inequality = np.arange(len(z)) >= size + self.problem.equalities
        kept = None
        exact_steps = 0
        for _ in range(_MAX_NEWTON_STEPS):
            if not model.is_finite():
                break
            units = _choose_units(model, z)
            before = model.in_units(units)
            right = _right_side(before, z / units)
            system = before.load()
            if kept is None:
                kept = ~is_inequality | guess_active(system, z / units, right)
            polisher = Polisher(system, right, is_inequality, self.rounding, deadline=np.inf)
            answer = polisher.run(z / units, kept, _MAX_ACTIVE_SET_STEPS)
            if answer is None:
                break
            kept = answer.kept
            previous = z
            z = answer.z * units
            self._snap_to_bounds(sample, z[:size], before, right, kept, units)
            distance = np.abs(z[:size] - attempted[:size]).max()
            if distance > tol.MAX_POLISH_DISTANCE * (np.abs(z[:size]).max() + tol.POLISH_MIN_SIZE):
                break

            model = yield z
            after = model.in_units(units)
            if not (model.is_finite() and _is_same_matrix(before, after, kept)):
                continue
            exact_steps += 1
            # An entry that shrank has the rounding of its former size, which one more step removes.
            if exact_steps == 1 and (np.abs(previous) > _MAX_SHRINKAGE * np.abs(z))[:size].any(where=z[:size] != 0):
                continue
            errors = _measure_errors(after, z / units, kept)
            residual = np.where(kept, np.abs(errors), errors).max()
            tolerance = self.rounding if answer.is_singular else tol.KKT_TOLERANCE
            if residual <= tolerance and self._is_feasible(model, z[:size]):
                code = yield from _judge(after, z, units, answer)
                return _Verdict(code, residual, model.objective, z, np.where(kept, units, 0))
        return failure

    def _snap_to_bounds(
        self, sample: int, u: Array, model: LocalModel, right: Array, kept: Array, units: Array
    ) -> None:
        """Solve each active constraint on a single variable for it. The model is in `units`, and u in the user's."""
        pattern = model.pattern
        entries = _active_bound_entries(model, kept)
        held = pattern.columns[entries]
        u[held] = right[pattern.rows[entries]] / model.entries[entries] * units[held] + 0.0  # This turns -0.0 into 0.0.
        # The limit of a constraint is known only up to rounding, but that of one of the `bounds` exactly.
        for bounds in (self.problem.lower, self.problem.upper):
            bound = np.broadcast_to(bounds[sample % len(bounds)], u.shape)[held]
            u[held] = np.where(np.abs(u[held] - bound) <= tol.FLOAT64_ROUNDING * np.abs(u[held]), bound, u[held])

    def _is_feasible(self, model: LocalModel, u: Array) -> bool:
        """As `is_feasible`: a large u must not hide a conflict."""
        rounding = tol.POLISH_GOAL if self.rounding == tol.KKT_TOLERANCE else self.rounding
        (errors,) = allowed_errors(u[None], rounding)
        allowed = model._replace(entries=np.abs(model.entries)).multiply(errors)[len(u) :] + tol.TINY
        return bool((np.abs(measure_violations(model.constraints, self.problem.equalities)) <= allowed).all())

    def _find_kinks(self, found: Verified[ActiveSetUnits]) -> Array:
        """As `find_kinks`. Only a variable that never left its start can have come to rest on one."""
        problem = self.problem
        u, multipliers = np.split(found.point, [self.shape[1]], axis=1)
        unmoved = (u == problem.start) & found.ok[:, None]
        if not unmoved.any():
            return np.zeros(len(u), bool)
        samples = np.arange(len(u))
        local = problem.expand_sparse(u, multipliers)
        models = list(split_samples(local, samples))
        free = np.ones(u.shape, bool)
        for sample, model in enumerate(models):
            kept = found.factorization.units[sample] != 0
            free[sample, model.pattern.columns[_active_bound_entries(model, kept)]] = False
        suspected: Array = (unmoved & free).any(axis=1)
        if not suspected.any():
            return suspected

        def lagrangian_gradient(at: Array) -> Array:
            nearby = split_samples(problem.expand_sparse(at, multipliers), samples)
            return np.stack([m.gradient + m.weigh_constraints(y) for m, y in zip(nearby, multipliers, strict=True)])

        direction = probing_direction(u, free)
        curvature = np.stack([model.multiply(d)[: len(d)] for model, d in zip(models, direction, strict=True)])
        return gradient_jumps(lagrangian_gradient, u, direction, curvature, local.gradient, suspected)


def _choose_units(model: LocalModel, z: Array) -> Array:
    """Those in which the sparse QP at z is solved."""
    pattern = model.pattern
    units: Array = equilibrate(pattern, model.entries[None])[0]
    if model.gradient.any() and not model.entries[pattern.hessian_entries].any():
        linear, limits = np.split(_right_side(model, z)[None] * units, [pattern.variables], axis=1)
        balance = balance_linear_program(linear, limits)
        units[: pattern.variables] *= balance
        units[pattern.variables :] /= balance
    return units


def _right_side(model: LocalModel, z: Array) -> Array:
    """-q and the limits of the QP that has the model's derivatives at z."""
    right: Array = model.multiply(z[: model.pattern.variables]) - np.concatenate([model.gradient, model.constraints])
    return right


def _is_same_matrix(before: LocalModel, after: LocalModel, kept: Array) -> bool:
    pattern = before.pattern
    if after.pattern is not pattern:
        return False
    is_active = kept[pattern.rows] & kept[pattern.columns]
    return bool(np.abs(after.entries - before.entries).max(where=is_active, initial=0) <= tol.CONSTANT_MATRIX)


def _measure_errors(model: LocalModel, z: Array, kept: Array) -> Array:
    """The Lagrangian's gradient and the constraints, each as a share of the size of its terms."""
    right = _right_side(model, z)
    return model.load().measure_errors(z, right, kept)


def _active_bound_entries(model: LocalModel, kept: Array) -> Array:
    """The indices of the entries of the active constraints that involve only one variable."""
    pattern = model.pattern
    entries = pattern.jacobian_entries[model.entries[pattern.jacobian_entries] != 0]
    rows = pattern.rows[entries]
    is_active_bound = kept & (np.bincount(rows, minlength=pattern.unknowns) == 1)
    of_bounds: Array = entries[is_active_bound[rows]]
    return of_bounds


def _judge(model: LocalModel, z: Array, units: Array, answer: Polished) -> Search[Status]:
    """The second-order test of the KKT point z. The model is in `units`, and z in the user's."""
    is_regular = not (answer.is_singular or answer.weak.any())
    # Positive curvature along the strongly active constraints suffices, whether or not they are independent.
    strong = answer.kept & ~answer.weak
    system = model.load()
    if not has_minimum_on(system, strong):
        return Status.NOT_A_MINIMUM if is_regular else Status.NOT_CONVERGED
    if is_regular:
        return Status.OPTIMAL
    # Where the curvature is zero, only a whole line of stationary points shows that nothing lower lies along it.
    size = model.pattern.variables
    for flat in find_flat_directions(system, strong, guesses=[system.noise, z / units]):
        step = np.zeros(len(z))
        step[:size] = flat * units[:size]
        step *= max(np.abs(z[:size]).max(), tol.MIN_SIZE) / np.abs(step).max()
        for length in _PROBE_LENGTHS:
            probe = z + length * step
            there = (yield probe).in_units(units)
            errors = _measure_errors(there, probe / units, strong)
            if not (np.abs(errors[strong]) <= tol.KKT_TOLERANCE).all():
                return Status.NOT_CONVERGED
    return Status.DEGENERATE


def _find_causes(problem: NodeProblem, reached: Array) -> Array:
    """The status of each search that ended at its row of `reached` without converging."""
    samples = np.arange(len(reached))
    at_start = problem.expand_sparse(problem.start, problem.no_multipliers())
    is_finite = np.array([model.is_finite() for model in split_samples(at_start, samples)])
    start_sizes = np.maximum(np.abs(problem.start).max(axis=1), 1)
    ran_off = np.abs(reached).max(axis=1) > tol.RAN_OFF * start_sizes
    _, is_infeasible = minimize_violations(problem, problem.start)
    if is_infeasible.any():
        # A violation may have several local minima, so the end of the search gets a say too.
        is_infeasible &= ran_off | minimize_violations(problem, reached)[1]
    causes = [Status.NOT_FINITE, Status.INFEASIBLE, Status.UNBOUNDED]
    return np.select([~is_finite, is_infeasible, ran_off], causes, Status.NOT_CONVERGED)
