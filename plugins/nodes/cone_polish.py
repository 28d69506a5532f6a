"""Polishes and judges a conic solver's answer by Newton's method on the optimality conditions."""

from collections.abc import Iterator
from contextlib import suppress

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.plugins.node_solvers.base import Attempt
from karush.plugins.node_solvers.conic import ConeProblem
from karush.plugins.node_solvers.residual import TOLERANCE
from karush.plugins.nodes.cones import CONES, Cone
from karush.plugins.nodes.implicit import times

_GOAL = 1e-14
_MOST_ROUNDS = 25
_CHORD_STEPS = 3
_LARGEST_INVERSE = 1e11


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
    """P x + c + Aᵀy = 0, and the equations of each cone in s = b - A x and y, at one point for each sample."""

    def __init__(self, problem: ConeProblem, units: tuple[Array, Array], point: Array) -> None:
        self._problem, self._size, self._blocks = problem, problem.c.shape[1], problem.cones.blocks()
        x, self._y = np.split(point, [self._size], axis=1)
        curved, pulled = times(x, problem.P), times(self._y, problem.A)
        self._s, self._gradient = problem.b - times(x, problem.A.mT), curved + problem.c + pulled
        # Slacks are measured against the size of x, and multipliers against the terms of the gradient.
        weight, lengths = units
        reach = np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-5)
        force = np.abs(np.concatenate([curved, problem.c, 1e-5 * weight], axis=1)).max(axis=1, keepdims=True)
        self._force, self._slack_units = force, reach * lengths
        self.units = np.concatenate([np.broadcast_to(reach, x.shape), force / lengths], axis=1)
        self.cases = np.zeros(self._s.shape)
        for cone, rows, s, y in self._scaled():
            self.cases[:, rows] = cone.cases(s, y)

    def residual(self) -> Array:
        errors = [np.abs(self._gradient) / self._force, *(cone.errors(s, y) for cone, _, s, y in self._scaled())]
        return np.nan_to_num(np.concatenate(errors, axis=1).max(axis=1), nan=np.inf, posinf=np.inf)

    def on_kink(self) -> Array:
        margins = [np.ones_like(self._force), *(cone.margins(s, y) for cone, _, s, y in self._scaled())]
        return np.concatenate(margins, axis=1).min(axis=1) <= TOLERANCE  # type: ignore[no-any-return]

    def values(self, point_of_cases: "_Conditions") -> Array:
        values = np.empty_like(self._s)
        for kind, rows in self._blocks:
            values[:, rows] = CONES[kind].equations(
                self._s[:, rows], self._y[:, rows], point_of_cases.cases[:, rows[:, :1]]
            )
        return np.concatenate([self._gradient, values], axis=1)

    def matrix(self) -> Array:
        size, (samples, width) = self._size, self.units.shape
        matrix = np.zeros((samples, width, width))
        matrix[:, :size, :size], matrix[:, :size, size:] = self._problem.P, self._problem.A.mT
        for kind, rows in self._blocks:
            in_s, in_y = CONES[kind].slopes(self._s[:, rows], self._y[:, rows], self.cases[:, rows[:, :1]])
            matrix[:, size + rows, :size] = -in_s @ self._problem.A[:, rows]
            matrix[:, size + rows[..., None], size + rows[:, None]] = in_y
        return matrix

    def _scaled(self) -> Iterator[tuple[Cone, Array, Array, Array]]:
        s, y = self._s / self._slack_units, self._y / self.units[:, self._size :]
        return ((CONES[kind], rows, s[:, rows], y[:, rows]) for kind, rows in self._blocks)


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
    units, point = problem.units(), found.point[samples]
    here = _Conditions(problem, units, point)
    residual, (inverse, loose) = here.residual(), _invert(here.matrix(), here.units)
    degenerate = here.on_kink() | loose[:, outputs].any(axis=1)
    found.code[samples] = np.where(residual <= TOLERANCE, degenerate, Status.NOT_CONVERGED)
    found.residual[samples], found.inverse[samples], found.cases[samples] = residual, inverse, here.cases
    if (residual <= _GOAL).all():
        return samples[:0]
    best, least, there = point, np.full_like(residual, np.inf), here
    for _ in range(_CHORD_STEPS):
        point = point - times(there.values(here), inverse.mT)
        there = _Conditions(problem, units, point)
        reached = there.residual()
        best, least = np.where((reached < least)[:, None], point, best), np.minimum(reached, least)
    # An answer that is not good enough yet may get worse before it gets better, as its cases change.
    moving = (residual > _GOAL) & np.where(residual > TOLERANCE, least < 1e-2, least < residual / 2)
    found.point[samples[moving]] = best[moving]
    found.code[samples[moving]] = Status.NOT_CONVERGED
    return samples[moving]


def _invert(matrices: Array, units: Array) -> tuple[Array, Array]:
    """Each matrix's inverse, or pseudo-inverse in the given units, and the unknowns that it leaves undetermined."""
    matrices = np.nan_to_num(matrices * units[:, None], copy=False, posinf=0, neginf=0)
    rows = np.abs(matrices).max(axis=2, keepdims=True)
    rows[rows == 0] = 1
    matrices /= rows
    inverses, loose = np.full_like(matrices, np.inf), np.zeros(units.shape, bool)
    with suppress(np.linalg.LinAlgError):
        inverses = np.linalg.inv(matrices)
    for sample in np.flatnonzero(~(np.abs(inverses).max(axis=(1, 2)) < _LARGEST_INVERSE)):
        left, singular, right = np.linalg.svd(matrices[sample])
        kept = singular * _LARGEST_INVERSE > singular[0]
        inverses[sample] = right[kept].T / singular[kept] @ left[:, kept].T
        loose[sample] = np.linalg.norm(right[~kept], axis=0) > 1e-6
    inverses *= units[..., None]
    inverses /= rows.mT
    return inverses, loose
