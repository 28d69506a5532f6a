"""Polishes a solver's attempt and judges it by the KKT conditions and the curvature, never by the solver's word."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.plugins.node_solvers.base import Attempt, Expansion, NodeProblem
from karush.plugins.node_solvers.compiled import on_all_cores
from karush.plugins.node_solvers.newton import iterate
from karush.plugins.node_solvers.residual import TOLERANCE
from karush.plugins.nodes.implicit import times
from karush.plugins.nodes.irregular import Point
from karush.plugins.nodes.regular import LOOSE, classify_batch, invert_batch

_GOAL = 1e-13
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
        return self.code <= Status.DEGENERATE.value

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
    u, multipliers = attempt.value, _multipliers(attempt)
    first, residual, forces, roles = _classify(problem, u, multipliers)
    local, near = first, np.ones(len(u), bool)
    if not (problem.quadratic and residual.max() <= _GOAL):
        # Unless the curvature is constant, one step is taken even at the answer, to see whether it holds still.
        polished = iterate(problem, attempt, _POLISHING_STEPS, _GOAL, fewest_steps=int(not problem.quadratic))
        u, multipliers, near = polished.value, _multipliers(polished), _near(u, polished.value)
        local, residual, forces, roles = _classify(problem, u, multipliers)
    converged = (residual <= TOLERANCE) & np.isfinite(local.objective) & near

    tight, regular = roles != LOOSE, converged.copy()
    width = u.shape[1] + int(tight.sum(axis=1).max())
    inverse = np.zeros((len(u), width, width))
    on_all_cores(invert_batch, len(u), width**3, local.jacobian, local.hessian, roles, regular, inverse)
    settled = converged if problem.quadratic else _settled(first, local, inverse, forces, u)
    code = np.where(converged, Status.OPTIMAL.value, Status.NOT_CONVERGED.value)
    irregular = converged & ~(regular & settled)
    if not problem.quadratic:
        code[converged & _on_kink(problem, u, multipliers, local, tight, irregular)] = Status.NOT_CONVERGED
    doubtful = np.flatnonzero(irregular & (code == Status.OPTIMAL.value))
    for sample, noise in zip(doubtful, _curvature_noise(problem, u, forces, doubtful), strict=True):
        one = np.array([sample])
        point = Point(problem.take(one), u[sample], multipliers[sample], local.take(one), roles[sample], noise)
        code[sample], exact = point.status(bool(settled[sample])), point.inverse()
        inverse[sample] = np.pad(exact, (0, width - len(exact)))
    return Verified(code, residual, local.objective.copy(), np.concatenate([u, multipliers * tight], 1), tight, inverse)


def _classify(problem: NodeProblem, u: Array, multipliers: Array) -> tuple[Expansion, Array, Array, Array]:
    local = problem.expand(u, multipliers)
    results = np.empty(len(u)), np.empty_like(u), np.zeros(multipliers.shape, np.int8)
    arguments = u, multipliers, *local.arrays[1:], problem.equalities, *results
    on_all_cores(classify_batch, len(u), u.shape[1] * (u.shape[1] + problem.constraints), *arguments)
    return local, *results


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


def _multipliers(attempt: Attempt) -> Array:
    assert attempt.multipliers is not None
    return attempt.multipliers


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
