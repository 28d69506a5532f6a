"""Runs solvers in turn, each on the samples that the earlier ones failed, and says why a sample has no answer."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from scipy import optimize

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver
from karush.plugins.nodes.kkt.feasibility import linear_rows_conflict
from karush.plugins.nodes.kkt.irregular import lacks_multipliers
from karush.plugins.nodes.kkt.rays import curves_alike, falls_forever, is_convex
from karush.plugins.nodes.kkt.rounding import ROUNDING, Reconciled
from karush.plugins.nodes.kkt.verification import Verified, verify
from karush.plugins.nodes.solvers.newton import Newton
from karush.plugins.nodes.solvers.scipy import Sample

_FAR = 1e9


def choose_solvers(
    solver: str | NodeSolver | None, problem: object, defaults: Sequence[str | NodeSolver]
) -> list[NodeSolver]:
    """The solver asked for, or else those of the defaults that support the problem."""
    solvers = [registry.resolve("node_solver", each, NodeSolver) for each in (defaults if solver is None else [solver])]
    if able := [each for each in solvers if each.supports(problem)]:
        return able
    raise InputError(f"The node solver {solver!r} does not support this kind of problem. Leave `solver` out.")


def search(
    problem: NodeProblem, solver: str | NodeSolver | None, starts: int = 1, seed: int = 0, rounded: bool = False
) -> Verified:
    """The lowest verified minimum that any of the starts leads to. `rounded` says that the data were float32."""
    first = Newton() if solver is None else choose_solvers(solver, problem, [])[0]
    best = _descend(problem, first)
    samples = np.arange(len(problem.start))
    for start in _scatter(problem, starts - 1, seed):
        other = _descend(attrs.evolve(problem, start=start), first)
        # A tie, as between mirror images, goes to the earlier start.
        lower = other.objective < best.objective - 1e-10 * np.abs(best.objective) - 1e-300
        best.replace(samples, other, other.ok & (lower | ~best.ok))
    if rounded and problem.constraints and not best.ok.all():
        _reconcile(problem, best)
    if best.ok.all():
        return best
    if solver is None:
        _fall_back(problem, best, seed)
    return diagnose(problem, best)


def _descend(problem: NodeProblem, solver: NodeSolver) -> Verified:
    return verify(problem, checked(solver.solve(problem), problem, repr(solver)))


def checked(attempt: Attempt, problem: NodeProblem, source: str) -> Attempt:
    """An attempt from outside, in the form that the compiled kernels rely on."""
    value = np.ascontiguousarray(attempt.value, float)
    multipliers = None if attempt.multipliers is None else np.ascontiguousarray(attempt.multipliers, float)
    for array, shape in ((value, problem.start.shape), (multipliers, (len(problem.start), problem.constraints))):
        if array is not None and array.shape != shape:
            raise InputError(f"{source} must return an array of the shape {shape}, but gave {array.shape}.")
    return Attempt(value, multipliers)


def _scatter(problem: NodeProblem, count: int, seed: int) -> list[Array]:
    """Further starts, in mirrored pairs, the same for a sample wherever it stands in the batch."""
    if not count:
        return []
    draws = np.random.default_rng(seed).normal(size=((count + 1) // 2, problem.start.shape[1]))
    draws = np.stack([draws, -draws], axis=1).reshape(-1, draws.shape[1])[:count]
    spread = np.minimum(
        2 * np.maximum(np.abs(problem.start).max(axis=1, keepdims=True), 1), problem.upper - problem.lower
    )
    return [_within_domain(problem, spread * draw) for draw in draws]


def _within_domain(problem: NodeProblem, offset: Array) -> Array:
    """The start moved by as much of `offset` as keeps the functions finite."""
    for _ in range(30):
        start: Array = np.clip(problem.start + offset, problem.lower, problem.upper)
        local = problem.expand(start, problem.no_multipliers())
        finite = np.isfinite(local.objective + local.gradient.sum(axis=1) + local.constraints.sum(axis=1))
        if finite.all():
            break
        offset = np.where(finite[:, None], offset, offset / 2)
    return start


def _reconcile(problem: NodeProblem, best: Verified) -> None:
    """Solve again where the constraints conflict by no more than their rounding."""
    samples = np.flatnonzero(~best.ok)
    reached = best.point[samples, : problem.start.shape[1]]
    reconciled, close = Reconciled.near(attrs.evolve(problem.take(samples), start=reached), reached)
    for index in np.flatnonzero(close):
        # Far enough out, any conflict is within the rounding of u.
        one = Sample(problem.take(samples[index, None]))
        close[index] = not linear_rows_conflict(one.problem, one.at(reached[index]).jacobian[0], rounding=4 * ROUNDING)
    if close.any():
        other = _descend(reconciled.take(np.flatnonzero(close)), Newton())
        best.replace(samples[close], other, other.ok)


def _fall_back(problem: NodeProblem, best: Verified, seed: int) -> None:
    newton, *others = choose_solvers(None, problem, ["newton", "daqp", "scipy"])
    size = problem.start.shape[1]
    began_finite = _finite_at_start(problem)
    # Symmetry can lead Newton's method to a saddle. A start that is a saddle itself is the user's to mend.
    led_astray = (best.code == Status.NOT_A_MINIMUM) & (best.point[:, :size] != problem.start).any(axis=1)
    if len(samples := np.flatnonzero(led_astray)):
        stuck = attrs.evolve(problem.take(samples), start=best.point[samples, :size])
        for start in _scatter(stuck, 2, seed):
            other = _descend(attrs.evolve(stuck, start=0.99 * stuck.start + 0.01 * start), newton)
            best.replace(samples, other, other.ok & ~best.ok[samples])
    for solver in others:
        if len(samples := np.flatnonzero(~best.ok & began_finite)):
            other = _descend(problem.take(samples), solver)
            best.replace(samples, other, other.ok)


def _finite_at_start(problem: NodeProblem) -> Array:
    local = problem.expand(problem.start, problem.no_multipliers())
    finite: Array = np.isfinite(sum(array.reshape(len(array), -1).sum(axis=1) for array in local.arrays))
    return finite


def diagnose(problem: NodeProblem, found: Verified) -> Verified:
    """Name the cause for each sample that did not converge."""
    if (found.code == Status.NOT_CONVERGED).any():
        finite = _finite_at_start(problem)
        for sample in np.flatnonzero(found.code == Status.NOT_CONVERGED):
            one, u = Sample(problem.take(np.array([sample]))), found.point[sample, : problem.start.shape[1]]
            found.code[sample] = _cause(one, u) if finite[sample] else Status.NOT_FINITE
    return found


def _cause(sample: Sample, u: Array) -> Status:
    start = sample.problem.start[0]
    if sample.problem.constraints and _is_infeasible(sample, u):
        return Status.INFEASIBLE
    ran_off = np.abs(u).max() > _FAR * max(np.abs(start).max(), 1)
    plunged = sample.at(u).objective[0] < -(_FAR**2) * max(abs(sample.at(start).objective[0]), 1)
    # The minimum of an ill-conditioned convex QP is far away too. Only a ray shows that there is none.
    convex = sample.problem.quadratic and is_convex(sample.at(start))
    if ((ran_off or plunged) and not convex) or _slides(sample, u):
        return Status.UNBOUNDED
    return Status.NO_MULTIPLIERS if _at_cusp(sample, u) else Status.NOT_CONVERGED


def _is_infeasible(sample: Sample, u: Array) -> bool:
    problem, start = sample.problem, sample.problem.start[0]
    if problem.quadratic:
        return linear_rows_conflict(problem, sample.at(start).jacobian[0])
    if (u != start).all() and linear_rows_conflict(problem, sample.at(u).jacobian[0]):
        return True
    return all(_stays_infeasible(sample, point) for point in (u, start))


def _slides(sample: Sample, u: Array) -> bool:
    """Whether the problem is a QP, as far as the search saw, with a ray of descent."""
    start = sample.problem.start[0]
    here, far = sample.at(start), np.abs(u - start).max() > 1e3 * max(np.abs(start).max(), 1)
    known = sample.problem.quadratic or (far and curves_alike(here, sample.at(u)))
    return known and falls_forever(here, sample.problem.equalities)


def _at_cusp(sample: Sample, u: Array) -> bool:
    local, scales = sample.at(u), sample.constraint_scales(u)
    rows = (local.jacobian[0] / scales[:, None])[
        np.abs(local.constraints[0]) < 1e-6 * scales * (np.abs(u).max() + 1e-3)
    ]
    return not sample.problem.quadratic and bool(np.isfinite(rows).all()) and lacks_multipliers(local.gradient[0], rows)


def _stays_infeasible(sample: Sample, start: Array) -> bool:
    """Whether a constraint is still broken after minimising the violations alone."""
    is_equality = np.arange(sample.problem.constraints) < sample.problem.equalities
    scales = sample.constraint_scales(start)

    def violations(u: Array) -> Any:
        values = sample.at(u).constraints[0] / scales
        return np.where(is_equality, values, np.maximum(values, 0))

    def jacobian(u: Array) -> Any:
        rows = sample.at(u).jacobian[0] * ((is_equality | (violations(u) > 0)) / scales)[:, None]
        return np.nan_to_num(rows)

    if not np.isfinite(violations(start)).all() or np.abs(start).max() > _FAR:
        return True
    closest = optimize.least_squares(violations, start, jacobian, ftol=1e-12, xtol=1e-14, gtol=1e-14, max_nfev=100)
    return bool(closest.status > 0 and np.abs(closest.fun).max() > 1e-9 * (np.abs(closest.x).max() + 1e-3))
