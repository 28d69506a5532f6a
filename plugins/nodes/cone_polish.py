"""Polishes and judges a conic solver's answer by Newton's method on the optimality conditions."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.plugins.node_solvers.base import Attempt
from karush.plugins.node_solvers.conic import ConeProblem
from karush.plugins.node_solvers.residual import GOAL, TOLERANCE
from karush.plugins.nodes.cones import CONES
from karush.plugins.nodes.implicit import times
from karush.plugins.nodes.inversion import invert

_MOST_ROUNDS = 25
_CHORD_STEPS = 8


@attrs.define(eq=False)
class Polished:
    code: Array
    residual: Array
    point: Array
    """x, and then y."""
    inverse: Array
    cases: Array
    """Each cone's case, repeated on its rows."""


class _Conditions:
    """P x + c + Aᵀy = 0, and the equations of each cone in s = b - A x and y, in the cases that hold at `point`."""

    def __init__(self, problem: ConeProblem, point: Array) -> None:
        self._problem, self._size, self._point = problem, problem.c.shape[1], point
        (gradient, s, y), x, (weight, lengths) = self._parts(point), point[:, : self._size], problem.units
        # Slacks are measured against the size of x, and multipliers against the terms of the gradient.
        reach = np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-5)
        force = np.abs(np.concatenate([times(x, problem.P), problem.c, 1e-5 * weight], 1)).max(axis=1, keepdims=True)
        self.units = np.concatenate([np.broadcast_to(reach, x.shape), force / lengths], axis=1)
        s, y, self.cases = s / (reach * lengths), y * lengths / force, np.zeros(s.shape)
        errors, margins = [np.abs(gradient) / force], [np.ones_like(force)]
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


def polish(problem: ConeProblem, attempt: Attempt, outputs: Array) -> Polished:
    """`outputs` lists the entries of x that the user sees. Only their being loose makes a point degenerate."""
    multipliers = np.zeros_like(problem.b) if attempt.multipliers is None else attempt.multipliers
    point = np.concatenate([attempt.value, multipliers], axis=1)
    count, width = point.shape
    causes = np.full(count, Status.NOT_CONVERGED) if attempt.causes is None else np.array(attempt.causes)
    found = Polished(causes, np.full(count, np.inf), point, np.zeros((count, width, width)), np.zeros_like(problem.b))
    samples = np.flatnonzero(np.isfinite(point).all(axis=1) & (causes == Status.NOT_CONVERGED))
    for _ in range(_MOST_ROUNDS):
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
