"""Polishes a solver's attempt and judges it by the KKT conditions and the curvature, never by the solver's word."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, Expansion, NodeProblem
from karush.plugins.nodes.kkt.feasibility import allowances
from karush.plugins.nodes.kkt.irregular import Point
from karush.plugins.nodes.kkt.regular import LOOSE, classify_batch, invert_batch
from karush.plugins.nodes.kkt.residual import GOAL, TOLERANCE
from karush.plugins.nodes.solvers.newton import iterate
from karush.toolkit.jit.kernels import allocate, on_all_cores
from karush.toolkit.nodes.implicit import times

_OPTIMAL, _DEGENERATE, _NOT_CONVERGED = map(int, (Status.OPTIMAL, Status.DEGENERATE, Status.NOT_CONVERGED))
_POLISHING_STEPS = 60
_POLISHING_REACH = 0.02


@attrs.define(eq=False)
class Verified:
    """Judged answers, with a row for each sample."""

    code: Array
    residual: Array
    objective: Array
    point: Array
    """u, and then the multipliers."""
    tight: Array
    """Which constraints hold with equality."""
    inverse: Array
    """Of the KKT matrix of u and the tight constraints, padded with zeros to the widest in the batch."""

    @property
    def ok(self) -> Array:
        return self.code <= _DEGENERATE

    def replace(self, samples: Array, other: "Verified", chosen: Array) -> None:
        """Where `chosen`, take the rows of `other`, which stand for `samples`."""
        width = max(self.inverse.shape[1], other.inverse.shape[1])
        for each in (self, other):
            if extra := width - each.inverse.shape[1]:
                each.inverse = np.pad(each.inverse, ((0, 0), (0, extra), (0, extra)))
        for name in attrs.fields_dict(Verified):
            getattr(self, name)[samples[chosen]] = getattr(other, name)[chosen]


def verify(problem: NodeProblem, attempt: Attempt) -> Verified:
    attempt = iterate(problem, attempt, 2, goal=np.inf) if attempt.multipliers is None else attempt
    first = at = _Classified(problem, attempt)
    if problem.quadratic and at.residual.max() <= GOAL:
        converged = np.isfinite(at.local.objective)
    else:
        # Unless the curvature is constant, one step is taken even at the answer, to see whether it holds still.
        at = _Classified(problem, iterate(problem, attempt, _POLISHING_STEPS, GOAL, int(not problem.quadratic)))
        converged = (at.residual <= TOLERANCE) & np.isfinite(at.local.objective) & _near(first.u, at.u)
        converged &= at.is_feasible(problem.equalities)

    tight, (regular, inverse) = at.roles != LOOSE, at.invert(converged)
    settled = regular if problem.quadratic else _settled(first.local, at.local, inverse, at.forces, at.u)
    code = np.where(converged, _OPTIMAL, _NOT_CONVERGED)
    irregular = converged > (regular & settled)
    if not problem.quadratic:
        code[converged & _on_kink(problem, at.u, at.multipliers, at.local, tight, irregular)] = _NOT_CONVERGED
    (doubtful,) = (irregular & (code == _OPTIMAL)).nonzero()
    for sample, noise in zip(doubtful, _curvature_noise(problem, at.u, at.forces, doubtful), strict=True):
        one = np.array([sample])
        point = Point(
            problem.take(one), at.u[sample], at.multipliers[sample], at.local.take(one), at.roles[sample], noise
        )
        code[sample], exact = point.status(problem.quadratic or bool(settled[sample])), point.inverse()
        inverse[sample] = np.pad(exact, (0, inverse.shape[1] - len(exact)))
    points = np.concatenate([at.u, at.multipliers * tight], 1)
    return Verified(code, at.residual, at.local.objective.copy(), points, tight, inverse)


class _Classified:
    """The problems at an attempt, with its residuals and the role of each constraint there."""

    def __init__(self, problem: NodeProblem, attempt: Attempt) -> None:
        assert attempt.multipliers is not None
        self.u, self.multipliers = attempt.value, attempt.multipliers
        self.local = problem.expand(self.u, self.multipliers)
        (samples, size), rows = self.u.shape, problem.constraints
        self.residual, self.forces = np.empty(samples), np.empty((samples, size))
        self.roles, self._counts = np.zeros((samples, rows), np.int8), np.zeros(samples, int)
        arguments = self.u, self.multipliers, *self.local.arrays[1:], problem.equalities
        results = self.residual, self.forces, self.roles, self._counts
        on_all_cores(classify_batch, samples, size * (size + rows), *arguments, *results, scratch=[rows, (2, size)])

    def is_feasible(self, equalities: int) -> Array | bool:
        """The residual says as much, unless u is large and polishing fell short of its goal."""
        passed = (self.residual <= GOAL) | (np.abs(self.u).max(axis=1) <= 1)
        if passed.all():
            return True
        values, allowed = self.local.constraints, allowances(self.local.jacobian, self.u, GOAL)
        values = np.where(np.arange(values.shape[1]) < equalities, np.abs(values), values)
        feasible: Array = passed | (values <= allowed).all(axis=1)
        return feasible

    def invert(self, converged: Array) -> tuple[Array, Array]:
        """Which of the converged samples are regular minima, and the inverses of their KKT matrices."""
        samples, size = self.u.shape
        width = size + int(self._counts.max())
        regular, inverse = converged.copy(), allocate((samples, width, width), make=np.zeros)
        arguments = self.local.jacobian, self.local.hessian, self.roles, regular, inverse, np.arange(size)
        on_all_cores(invert_batch, samples, width**3, *arguments, scratch=[(4, size, size), (size, width), (4, width)])
        return regular, inverse


def _on_kink(
    problem: NodeProblem, u: Array, multipliers: Array, local: Expansion, tight: Array, doubtful: Array
) -> Array:
    """Whether the gradient jumps at u, as that of |u| does at zero, where autodiff reports a smooth point.

    A search ends on a kink only if a variable never left its start, or if the curvature blew up on the way.
    """
    unmoved = u == problem.start
    if not (unmoved.any() or doubtful.any()):
        return doubtful
    involved = local.jacobian != 0
    free = ~(involved & (tight & (involved.sum(axis=2) == 1))[..., None]).any(axis=1)
    suspect: Array = doubtful | (unmoved & free).any(axis=1)
    if not suspect.any():
        return suspect
    sizes = np.where(u == 0, np.maximum(np.abs(u).max(axis=1, keepdims=True), 1e-2), np.abs(u))
    direction = free * sizes * np.random.default_rng(0).uniform(0.5, 1, u.shape[1])

    def change(step: float) -> Array:
        sides = (problem.expand(u + sign * step * direction, multipliers) for sign in (1, -1))
        ahead, behind = (side.gradient + times(multipliers, side.jacobian) for side in sides)
        return np.asarray(ahead - behind)

    near = change(1e-8)
    jump = np.abs(near).max(axis=1)
    suspect &= np.abs(near - times(2e-8 * direction, local.hessian)).max(axis=1) > jump / 2
    suspect &= jump > TOLERANCE * np.abs(local.gradient).max(axis=1)
    return suspect & (jump > 1e-3 * np.abs(change(1e-2)).max(axis=1)) if suspect.any() else suspect


def _curvature_noise(problem: NodeProblem, u: Array, forces: Array, samples: Array) -> Array:
    """The curvatures of the objective and of the constraints may cancel, and what is left of them is rounding."""
    if problem.quadratic or not len(samples):
        return np.zeros(len(samples))
    own = np.abs(problem.expand(u, problem.no_multipliers()).hessian[samples])
    forces = np.sqrt(forces[samples] / np.maximum(np.abs(u[samples]).max(axis=1, keepdims=True), 1e-2))
    noise: Array = 10 * TOLERANCE * own + 1e-13 * forces[:, None] * forces[..., None]
    return noise


def _near(attempted: Array, polished: Array) -> Array:
    """Polishing adds digits. It must not turn a wrong answer into another one."""
    near: Array = np.abs(polished - attempted).max(axis=1) <= _POLISHING_REACH * (np.abs(polished).max(axis=1) + 0.05)
    return near


def _settled(before: Expansion, after: Expansion, inverse: Array, forces: Array, u: Array) -> Array:
    """Whether the curvature is more than rounding, and changed little over the last steps, as Kantorovich asks."""
    compliance = inverse[:, : u.shape[1], : u.shape[1]]
    change = np.abs(np.einsum("bij,bij->b", compliance, after.hessian - before.hessian))
    slack = np.einsum("bii,bi->b", compliance, forces) * TOLERANCE
    settled: Array = (change < 0.1) & (slack < 100 * (np.abs(u).max(axis=1) + 1e-2))
    return settled
