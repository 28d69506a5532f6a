"""Solves a batch of sparse QPs: from a warm start if there is one, and then by each solver that could help."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeSolver, SparseProblem, take_rows
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.fallback import Retry, TrySolver, Verifier, fall_back
from karush.plugins.nodes.kkt.sparse.adjoint import ActiveSetUnits
from karush.plugins.nodes.kkt.sparse.verifier import SparseVerifier
from karush.plugins.nodes.kkt.verified import AnyVerified, Verified

_TIGHT = 1e-12
"""An interior point this exact tells active constraints from slack ones where the default tolerance did not."""


def solve_sparse(
    problem: SparseProblem,
    solver: NodeSolver | None = None,
    low_precision: frozenset[str] = frozenset(),
    start: Array | None = None,
) -> Verified[ActiveSetUnits]:
    """The verified answers, in the user's units.

    Args:
        problem: Its patterns may be in any order, and only the symmetric part of Q counts.
        solver: The only solver to use, or None for the default with its fallbacks.
        low_precision: The names of the inputs of `QP` that came as float32.
        start: For each sample or for all: u, or u and the multipliers.
    """
    is_finite = _is_finite(problem)
    if not is_finite.all():
        return _solve_finite_samples(problem, is_finite, solver, low_precision, start)
    rounding = tol.FLOAT32_ROUNDING if low_precision - {"Q", "q"} else tol.KKT_TOLERANCE
    curvature_noise = tol.FLOAT32_ROUNDING if "Q" in low_precision else tol.FLAT_CURVATURE
    verifier = SparseVerifier.of(problem, rounding, curvature_noise, _solve_unexplained)
    return _run(verifier, solver, start)


def _solve_unexplained(problem: SparseProblem) -> AnyVerified:
    return _run(SparseVerifier.of(problem, tol.KKT_TOLERANCE, tol.FLAT_CURVATURE, None), None, None)


def _run(verifier: SparseVerifier, solver: NodeSolver | None, start: Array | None) -> Verified[ActiveSetUnits]:
    retries: list[Retry[SparseProblem]]
    if solver is None:
        retries = [_TryAndExplain("piqp"), _TryAndExplain("piqp", {"tolerance": _TIGHT}), _TryInUsersUnits("piqp")]
    else:
        retries = [_TryGiven(solver)]
    found = verifier.make_unsolved(np.zeros(verifier.units.shape)) if start is None else verifier.solve_from(start)
    fall_back(verifier, found, retries, verifier.problem.deadline)
    found.point *= verifier.units
    return found


def _is_finite(problem: SparseProblem) -> Array:
    is_off = (problem.limits == np.inf) & (np.arange(problem.limits.shape[1]) >= problem.equalities)
    is_finite: Array = (np.isfinite(problem.limits) | is_off).all(axis=1)
    for array in (problem.hessian, problem.linear, problem.jacobian):
        is_finite &= np.isfinite(array).all(axis=1)
    return is_finite


def _solve_finite_samples(
    problem: SparseProblem,
    is_finite: Array,
    solver: NodeSolver | None,
    low_precision: frozenset[str],
    start: Array | None,
) -> Verified[ActiveSetUnits]:
    count = len(is_finite)
    point = np.zeros((count, sum(problem.jacobian_pattern.shape)))
    code = np.full(count, Status.NOT_FINITE.value)
    found = Verified(code, np.full(count, np.inf), np.full(count, np.nan), point, ActiveSetUnits(point.copy()))
    (samples,) = is_finite.nonzero()
    if len(samples):
        start = None if start is None else take_rows(start, samples)
        other = solve_sparse(problem.take(samples), solver, low_precision, start)
        found.replace(samples, other, np.ones(len(samples), bool))
    return found


def _is_settled(found: AnyVerified) -> Array:
    """An answer, or a proven cause of failure."""
    is_settled: Array = found.code != Status.NOT_CONVERGED.value
    return is_settled


@attrs.frozen
class _TryAndExplain(TrySolver[SparseProblem]):
    def prefer(self, other: AnyVerified, found: AnyVerified, samples: Array) -> Array:
        return _is_settled(other)


@attrs.frozen(eq=False)
class _TryGiven(Retry[SparseProblem]):
    solver: NodeSolver

    def run(self, verifier: Verifier[SparseProblem], reached: Array) -> AnyVerified:
        return verifier.solve_with(self.solver)

    def prefer(self, other: AnyVerified, found: AnyVerified, samples: Array) -> Array:
        return _is_settled(other)


@attrs.frozen
class _TryInUsersUnits(_TryAndExplain):
    """Equilibration sees only the matrices. Whoever wrote the problem may have known better units."""

    def make_solver(self) -> NodeSolver:
        return TrySolver(self.name, {"normalize": False}).make_solver()

    def run(self, verifier: Verifier[SparseProblem], reached: Array) -> AnyVerified:
        assert isinstance(verifier, SparseVerifier)
        pattern = verifier.pattern
        of_variables, of_rows = np.split(verifier.units, [pattern.variables], axis=1)
        entries = pattern.scale(verifier.entries, 1 / verifier.units)
        original = attrs.evolve(
            verifier.problem,
            hessian=entries[:, pattern.hessian_entries],
            linear=verifier.problem.linear / of_variables,
            jacobian=entries[:, pattern.jacobian_entries],
            limits=verifier.problem.limits / of_rows,
        )
        attempt = self.make_solver().solve(original)
        assert attempt.multipliers is not None
        return verifier.verify(Attempt(attempt.value / of_variables, attempt.multipliers / of_rows))
