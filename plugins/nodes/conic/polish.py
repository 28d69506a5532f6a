"""Polishes and judges a conic solver's answer by Newton's method on the optimality conditions."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeSolver
from karush.plugins.nodes.conic.cones import CONES
from karush.plugins.nodes.conic.problem import ConeProblem
from karush.plugins.nodes.kkt.feasibility import allowances
from karush.plugins.nodes.kkt.inversion import invert
from karush.plugins.nodes.kkt.residual import GOAL, TOLERANCE
from karush.toolkit.nodes.implicit import times

_MAX_ROUNDS = 25
_CHORD_STEPS = 8
_GAP_WEIGHT = 1e-3


@attrs.define(eq=False)
class Polished:
    code: Array
    residual: Array
    point: Array
    """x, and then y."""
    inverse: Array
    cases: Array
    """Each cone's case, repeated on its rows."""

    def replace(self, samples: Array, other: "Polished") -> None:
        for name in attrs.fields_dict(Polished):
            getattr(self, name)[samples] = getattr(other, name)


class _Conditions:
    """P x + c + Aᵀy = 0, and the equations of each cone in s = b - A x and y, in the cases that hold at `point`."""

    def __init__(self, problem: ConeProblem, point: Array) -> None:
        self._problem, self._size, self._point = problem, problem.c.shape[1], point
        (gradient, s, y), x, (weight, lengths) = self._parts(point), point[:, : self._size], problem.units
        # Slacks are measured against the size of x, and multipliers against the terms of the gradient.
        reach = np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-5)
        force = np.abs(np.concatenate([times(x, problem.P), problem.c, 1e-5 * weight], 1)).max(axis=1, keepdims=True)
        self.units = np.concatenate([np.broadcast_to(reach, x.shape), force / lengths], axis=1)
        gap = _duality_gap(problem, x, gradient, s, y)
        s, y, self.cases = s / (reach * lengths), y * lengths / force, np.zeros(s.shape)
        errors, margins = [np.abs(gradient) / force, _GAP_WEIGHT * gap], [np.ones_like(force)]
        for kind, rows in problem.cones.blocks:
            cases, error, margin = CONES[kind].locate(s[:, rows], y[:, rows])
            self.cases[:, rows], errors, margins = cases[..., None], [*errors, error], [*margins, margin]
        self.residual = np.fmin(np.concatenate(errors, axis=1).max(axis=1), np.inf)
        self.on_kink = np.concatenate(margins, axis=1).min(axis=1) <= TOLERANCE

    def values(self, point: Array) -> Array:
        gradient, s, y = self._parts(point)
        for kind, rows in self._problem.cones.blocks:
            s[:, rows] = CONES[kind].equations(s[:, rows], y[:, rows], self.cases[:, rows[:, :1]])
        return np.concatenate([gradient, s], axis=1)

    def matrix(self) -> Array:
        problem, size, (samples, width), (_, s, y) = (
            self._problem,
            self._size,
            self.units.shape,
            self._parts(self._point),
        )
        matrix = np.zeros((samples, width, width))
        matrix[:, :size, :size], matrix[:, :size, size:] = problem.P, problem.A.mT
        for kind, rows in problem.cones.blocks:
            in_s, in_y = CONES[kind].slopes(s[:, rows], y[:, rows], self.cases[:, rows[:, :1]])
            matrix[:, size + rows, :size] = -(in_s @ problem.A[:, rows])
            matrix[:, size + rows[..., None], size + rows[:, None]] = in_y
        return matrix

    def _parts(self, point: Array) -> tuple[Array, Array, Array]:
        problem, x, y = self._problem, point[:, : self._size], point[:, self._size :]
        return times(x, problem.P) + problem.c + times(y, problem.A), problem.b - times(x, problem.A.mT), y


def _duality_gap(problem: ConeProblem, x: Array, gradient: Array, s: Array, y: Array) -> Array:
    """As a share of its terms. Far along -log(x) the slope vanishes, but the slope times the distance does not."""
    gap = np.vecdot(np.abs(x), np.abs(gradient)) + np.abs(np.vecdot(s, y))
    x, y, b = np.abs(x), np.abs(y), np.abs(problem.b)
    forces = np.abs(problem.c) + times(x, np.abs(problem.P)) + times(y, np.abs(problem.A))
    floor = 1e-3 * problem.units[0][:, 0] + 1e-8 * b.max(axis=1, initial=0) * y.max(axis=1, initial=0)
    share: Array = gap / (np.vecdot(x, forces) + np.vecdot(b, y) + floor)
    return share[:, None]


def solve_and_polish(problem: ConeProblem, solver: NodeSolver, outputs: Array) -> Polished:
    """Beside a large x, the residual misses a thin slack. An answer that breaks one is solved again around itself."""
    found, size = polish(problem, solver.solve(problem), outputs), problem.c.shape[1]
    if len(samples := _breaking(problem, found)):
        centre = found.point[samples, :size]
        rest = problem.take(samples)
        around = attrs.evolve(rest, c=rest.c + times(centre, rest.P), b=rest.b - times(centre, rest.A.mT))
        mended = polish(around, solver.solve(around), outputs)
        mended.point[:, :size] += centre
        # The units of the small correction would take a soft direction for a flat one.
        there = _Conditions(rest, mended.point)
        there.cases = mended.cases
        mended.inverse = invert(there.matrix(), there.units)[0]
        found.replace(samples, mended)
        found.code[_breaking(problem, found)] = Status.NOT_CONVERGED
    return found


def _breaking(problem: ConeProblem, found: Polished) -> Array:
    """The samples that passed, though they break a constraint by more than its allowance."""
    x = found.point[:, : problem.c.shape[1]]
    suspect = (found.code <= Status.DEGENERATE) & (np.abs(x).max(axis=1) > 1)
    broken = np.zeros_like(suspect)
    if suspect.any():
        s, allowed = problem.b - times(x, problem.A.mT), allowances(problem.A, x)
        for kind, rows in problem.cones.blocks:
            slacks = s[:, rows] * (TOLERANCE / allowed[:, rows].max(axis=2, keepdims=True))
            broken |= (CONES[kind].locate(slacks, np.zeros_like(slacks))[1] > TOLERANCE).any(axis=1)
    return np.flatnonzero(suspect & broken)


def polish(problem: ConeProblem, attempt: Attempt, outputs: Array) -> Polished:
    """`outputs` lists the entries of x that the user sees. Only their being loose makes a point degenerate."""
    multipliers = np.zeros_like(problem.b) if attempt.multipliers is None else attempt.multipliers
    point = np.concatenate([attempt.value, multipliers], axis=1)
    count, width = point.shape
    causes = np.full(count, Status.NOT_CONVERGED) if attempt.causes is None else np.array(attempt.causes)
    found = Polished(causes, np.full(count, np.inf), point, np.zeros((count, width, width)), np.zeros_like(problem.b))
    samples = np.flatnonzero(np.isfinite(point).all(axis=1) & (causes == Status.NOT_CONVERGED))
    for _ in range(_MAX_ROUNDS):
        if not len(samples):
            break
        samples = _newton_round(problem if len(samples) == count else problem.take(samples), found, samples, outputs)
    return found


def _newton_round(problem: ConeProblem, found: Polished, samples: Array, outputs: Array) -> Array:
    """Judge the samples where they stand, move those that can improve, and return them."""
    point = found.point[samples]
    here = _Conditions(problem, point)
    residual, (inverse, loose) = here.residual, invert(here.matrix(), here.units)
    found.code[samples] = np.where(
        residual <= TOLERANCE, here.on_kink | loose[:, outputs].any(axis=1), Status.NOT_CONVERGED
    )
    moving = (residual > GOAL) & np.where(residual > TOLERANCE, residual < 0.1, residual < found.residual[samples] / 2)
    found.residual[samples], found.cases[samples] = residual, here.cases
    if len(samples) == len(found.code):
        found.inverse = inverse
    else:
        found.inverse[samples] = inverse
    if moving.any():
        found.point[samples[moving]] = _chord_steps(here, point, inverse)[moving]
        found.code[samples[moving]] = Status.NOT_CONVERGED
    return np.compress(moving, samples)


def _chord_steps(conditions: _Conditions, point: Array, inverse: Array) -> Array:
    """Newton steps with one matrix, for as long as they shrink."""
    last = np.full((len(point), 1), np.inf)
    for _ in range(_CHORD_STEPS):
        step = times(conditions.values(point), inverse.mT)
        length = np.abs(step / conditions.units).max(axis=1, keepdims=True)
        point, last = np.where(length < last, point - step, point), np.where(length < last, length, 0)
        if last.max() < 1e-11:
            break
    return point
