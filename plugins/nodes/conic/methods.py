"""Chooses how to solve a form's programs: as QPs if they are, and as cone programs where that leaves a doubt."""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeSolver
from karush.plugins.nodes.conic.canonical_form import ConeForm
from karush.plugins.nodes.conic.conditions import evaluate_at
from karush.plugins.nodes.conic.factors import ConeFactors
from karush.plugins.nodes.conic.jacobian import JacobianPattern
from karush.plugins.nodes.conic.quadratic import QuadraticPath
from karush.plugins.nodes.conic.solve import ConeVerifier, solve_conic
from karush.plugins.nodes.conic.substitution import Substitution
from karush.plugins.nodes.kkt.tolerances import CONE_ACCURACY
from karush.plugins.nodes.kkt.verified import Verified

_MAX_REJUDGED_UNKNOWNS = 1000
"""A larger degenerate QP keeps that status, though only a hidden variable may be at fault."""


def solve_form(
    form: ConeForm, problem: ConeProblem, solver: str | NodeSolver | None, start: Array | None
) -> Verified[ConeFactors]:
    """`problem` is a batch that `form` made, and `start` has x or z."""
    if form not in _METHODS:
        _METHODS[form] = _Methods(form.pattern, form.output_entries)
    if solver is None and form.is_polyhedral:
        return _METHODS[form].solve_quadratic(problem, start)
    return _METHODS[form].solve_conic(problem, solver)


class _Methods:
    """What each way to solve works out from the patterns, on first use."""

    def __init__(self, pattern: ConeProblem, outputs: Array) -> None:
        self._pattern = pattern
        self._outputs = outputs

    def solve_conic(self, problem: ConeProblem, solver: str | NodeSolver | None) -> Verified[ConeFactors]:
        substitution, jacobian = self._conic
        reduction = substitution.apply(problem)
        return reduction.lift(solve_conic(ConeVerifier(reduction.problem, jacobian, substitution.outputs), solver))

    def solve_quadratic(self, problem: ConeProblem, start: Array | None) -> Verified[ConeFactors]:
        substitution, path = self._quadratic
        reduction = substitution.apply(problem)
        if start is not None:
            start = start[:, substitution.kept[substitution.kept < start.shape[1]]]
        found = reduction.lift(path.solve(reduction.problem, start))
        if substitution.is_dense:
            found.code[found.ok & _has_lost_digits(problem, found)] = Status.NOT_CONVERGED
        if found.code.any():
            self._rejudge_degenerate(problem, found)
            self._retry_failed(problem, found, trusts_rays=not substitution.is_dense)
        return found

    def _rejudge_degenerate(self, problem: ConeProblem, found: Verified[ConeFactors]) -> None:
        """The bound that cvxpy puts on a slack norm is not unique, which is nothing to the user."""
        (samples,) = (found.code == Status.DEGENERATE).nonzero()
        if not len(samples) or found.point.shape[1] > _MAX_REJUDGED_UNKNOWNS:
            return
        substitution, jacobian = self._conic
        if np.isin(np.arange(substitution.variables), substitution.outputs).all():
            return
        reduction = substitution.apply(problem.take(samples))
        x, y = np.split(found.point[np.ix_(samples, substitution.kept)], [substitution.variables], axis=1)
        other = ConeVerifier(reduction.problem, jacobian, substitution.outputs).verify(Attempt(x, y))
        # Polishing may have moved a variable off its bound by rounding, so only the status is taken.
        found.code[samples[other.code == Status.OPTIMAL]] = Status.OPTIMAL

    def _retry_failed(self, problem: ConeProblem, found: Verified[ConeFactors], trusts_rays: bool) -> None:
        """A product FᵀF may round away the curvature that bounds a ray."""
        settled = [Status.OPTIMAL, Status.DEGENERATE, Status.INFEASIBLE, Status.NOT_FINITE]
        if trusts_rays:
            settled.append(Status.UNBOUNDED)
        (samples,) = np.isin(found.code, settled, invert=True).nonzero()
        if len(samples):
            other = self.solve_conic(problem.take(samples), None)
            stays_unbounded = (found.code[samples] == Status.UNBOUNDED) & (other.code == Status.NOT_CONVERGED)
            found.replace(samples, other, ~stays_unbounded)

    @cached_property
    def _quadratic(self) -> tuple[Substitution, QuadraticPath]:
        substitution = Substitution(self._pattern, self._outputs, may_be_dense=True)
        return substitution, QuadraticPath(substitution.pattern)

    @cached_property
    def _conic(self) -> tuple[Substitution, JacobianPattern]:
        substitution = Substitution(self._pattern, self._outputs, may_be_dense=False)
        return substitution, JacobianPattern(substitution.pattern)


_METHODS: WeakKeyDictionary[ConeForm, _Methods] = WeakKeyDictionary()
"""They are not kept on the node, which must stay plain data to be copied or pickled."""


def _has_lost_digits(problem: ConeProblem, found: Verified[ConeFactors]) -> Array:
    """FᵀF has the square of F's condition number. Newton's step on the whole problem shows what that has cost."""
    size = problem.c.shape[1]
    x = found.point[:, :size]
    gradient, slacks, _ = evaluate_at(problem, found.point)
    conditions = np.concatenate([gradient, slacks], axis=1)
    step = found.factorization.apply(lambda each, rows: each.solve(rows, transpose=False), conditions, found.ok)
    is_accurate: Array = np.abs(step[:, :size]).max(axis=1) <= CONE_ACCURACY * np.abs(x).max(axis=1)
    return ~is_accurate
