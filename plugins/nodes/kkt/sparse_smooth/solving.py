"""Solves a sparse smooth problem: by an interior-point method, and then the retries that may help where that failed."""

from collections.abc import Callable, Iterator
from functools import partial

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.fallback import Retry, TrySolver, Verifier, fall_back, resolve_solver
from karush.plugins.nodes.kkt.smooth import solve_smooth, verify_answers
from karush.plugins.nodes.kkt.smooth.retries import LeaveSaddle, TryStart, draw_directions
from karush.plugins.nodes.kkt.solver_node import MAX_UNKNOWNS
from karush.plugins.nodes.kkt.sparse.adjoint import ActiveSetUnits
from karush.plugins.nodes.kkt.sparse.matrix import analyze, equilibrate
from karush.plugins.nodes.kkt.sparse_smooth.least_violation import minimize_violations
from karush.plugins.nodes.kkt.sparse_smooth.searching import measure_violations
from karush.plugins.nodes.kkt.sparse_smooth.verifier import SparseSmoothVerifier
from karush.plugins.nodes.kkt.verified import AnyVerified, Verified

DEFAULT_SOLVER = "interior_point"
_TIGHT = 1e-12
"""An interior point this exact tells active constraints from slack ones where the default tolerance did not."""
_MAX_DENSE_SECOND_OPINION = 400
"""With more variables, the dense solvers take minutes to fail, so they get only searches that ended feasible."""
_NEARLY_FEASIBLE = 1e-6


def solve(
    problem: NodeProblem, solver: str | NodeSolver | None, starts: int, seed: int, low_precision: bool, is_warm: bool
) -> AnyVerified:
    """As `solve_smooth`. If the start `is_warm`, Newton's method from there is tried before any solver."""
    verifier = _make_verifier(problem, low_precision)
    first = resolve_solver(DEFAULT_SOLVER if solver is None else solver)

    def retries() -> Iterator[Retry[NodeProblem]]:
        if is_warm:
            yield _SolveTheRest(first)
        for direction in draw_directions(problem, starts - 1, seed):
            yield TryStart(first, direction, NodeProblem.expand_sparse)
        if solver is None and not found.ok.all():
            for direction in draw_directions(problem, 2, seed):
                yield LeaveSaddle(DEFAULT_SOLVER, direction, NodeProblem.expand_sparse)
            yield _TryFromFeasiblePoint(DEFAULT_SOLVER, {"tolerance": _TIGHT})

    found = verifier.verify(Attempt(problem.start)) if is_warm else verifier.solve_with(first)
    fall_back(verifier, found, retries())
    if solver is None:
        _retry_densely(
            problem, found, partial(solve_smooth, solver=None, starts=starts, seed=seed, low_precision=low_precision)
        )
    return found


def verify(problem: NodeProblem, low_precision: bool) -> AnyVerified:
    """As `verify_answers`."""
    verifier = _make_verifier(problem, low_precision)
    found = fall_back(verifier, verifier.verify(Attempt(problem.start)), [])
    _retry_densely(problem, found, verify_answers)
    return found


def _make_verifier(problem: NodeProblem, low_precision: bool) -> SparseSmoothVerifier:
    return SparseSmoothVerifier(problem, tol.FLOAT32_ROUNDING if low_precision else tol.KKT_TOLERANCE)


@attrs.frozen(eq=False)
class _SolveTheRest(Retry[NodeProblem]):
    """A warm start that fails says nothing about the problem, so even a failure here replaces its result."""

    solver: NodeSolver

    def run(self, verifier: Verifier[NodeProblem], reached: Array) -> AnyVerified:
        return verifier.solve_with(self.solver)

    def prefer(self, other: AnyVerified, found: AnyVerified, samples: Array) -> Array:
        return np.ones(len(samples), bool)


@attrs.frozen
class _TryFromFeasiblePoint(TrySolver[NodeProblem]):
    """A start that meets the constraints leads along another path, as a simulated trajectory does in control."""

    def run(self, verifier: Verifier[NodeProblem], reached: Array) -> AnyVerified:
        problem = verifier.problem
        closest, _ = minimize_violations(problem, problem.start)
        restarted = attrs.evolve(problem, start=np.clip(closest, problem.lower, problem.upper))
        return verifier.verify(self.make_solver().solve(restarted))


def _retry_densely(problem: NodeProblem, found: AnyVerified, solve_dense: Callable[[NodeProblem], AnyVerified]) -> None:
    """The dense path can also judge flat directions and refine tiny entries. Its point and active set are kept."""
    size = problem.start.shape[1]
    if size > MAX_UNKNOWNS or found.ok.all():
        return
    selected = np.isin(found.code, [Status.NOT_CONVERGED, Status.NOT_A_MINIMUM])
    if size <= _MAX_DENSE_SECOND_OPINION:
        selected |= np.isin(found.code, [Status.INFEASIBLE, Status.UNBOUNDED])
    else:
        selected &= _is_nearly_feasible(problem, found.point[:, :size])
    for sample in np.flatnonzero(selected)[:, None]:
        one = problem.take(sample)
        dense = solve_dense(one)
        local = one.expand_sparse(dense.point[:, :size], dense.point[:, size:])
        pattern = analyze(local.hessian_pattern, local.jacobian_pattern)
        units = equilibrate(pattern, pattern.assemble(local.hessian, local.jacobian))
        units[:, size:] *= dense.factorization.active
        other = Verified(dense.code, dense.residual, dense.objective, dense.point, ActiveSetUnits(units))
        found.replace(sample, other, np.ones(1, bool))


def _is_nearly_feasible(problem: NodeProblem, u: Array) -> Array:
    local = problem.expand_sparse(u, problem.no_multipliers())
    allowed = _NEARLY_FEASIBLE * np.abs(u).max(axis=1) * np.abs(local.jacobian).max(axis=1, initial=0)
    violations = [np.abs(measure_violations(values, problem.equalities)).max(initial=0) for values in local.constraints]
    is_nearly_feasible: Array = np.array(violations) <= allowed
    return is_nearly_feasible
