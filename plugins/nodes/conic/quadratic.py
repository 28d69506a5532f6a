"""Solves a cone program that has only linear cones as the QP that it is.

cvxpy states |F u - g|² by a further variable t and the rows F u - t = g. That leaves u with no curvature, and doubles
the problem. So such variables are substituted first. Each is in one row, F u + a t = g, and has its own curvature d.
With y for that row's multiplier, a system with the KKT matrix has the equations

    P u + Fᵀy + ... = r_u,    d t + a y = r_t,    F u + a t = r_y.

The last two give t and y from u, which leaves the KKT matrix of a QP whose Hessian is P + Fᵀ (d / a²) F. The program
itself is such a system, with the right side (-c, b), and so is each of its derivatives.
"""

from collections.abc import Callable

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem, SparseMatrices
from karush.core.node import Status
from karush.core.node_solver import Attempt, Pattern
from karush.plugins.nodes.conic.factors import BatchFactors, ConeFactors
from karush.plugins.nodes.conic.products import matvec
from karush.plugins.nodes.conic.solve import ConeVerifier, solve_conic
from karush.plugins.nodes.kkt.tolerances import CONE_ACCURACY
from karush.plugins.nodes.kkt.verified import Verified
from karush.plugins.nodes.qp.layout import QPLayout
from karush.plugins.nodes.qp.program import QuadraticProgram

_FEW_VARIABLES = 32
"""With no more than this, a dense Hessian costs little, however sparse F is."""
_DENSE_SHARE = 0.25
"""With this share of non-zeros, and of rows to columns, F is as good as dense."""
_MAX_REJUDGED_UNKNOWNS = 1000
"""A larger degenerate answer keeps that status, though only a hidden variable may be at fault."""


class QuadraticPath:
    """Serves the problems with the patterns of `pattern`. `outputs` lists the entries of z that the user sees."""

    def __init__(self, pattern: ConeProblem, outputs: Array) -> None:
        P = pattern.hessian
        A = pattern.matrix
        height, size = A.shape
        pivots, self._is_dense = _choose_pivots(pattern, outputs)
        self.size = size
        self.pivots = A.values[0, pivots]
        self.substituted = A.columns[pivots]
        self.definitions = size + A.rows[pivots]
        variables = np.setdiff1d(np.arange(size), self.substituted)
        rows = np.setdiff1d(np.arange(height), A.rows[pivots])
        self.variables = len(variables)
        self.kept = np.concatenate([variables, size + rows])
        self._has_hidden = not np.isin(variables, outputs).all()

        self._hessian = _Block.of(P, variables, variables)
        self._curvatures = _Block.of(P, self.substituted, self.substituted)
        self._definitions = _Block.of(A, A.rows[pivots], variables)
        self._equalities = _Block.of(A, rows[rows < pattern.cones.zero], variables)
        self._inequalities = _Block.of(A, rows[rows >= pattern.cones.zero], variables)
        self.program = QuadraticProgram(self._make_layout())

    def solve(
        self, problem: ConeProblem, start: Array | None, make_verifier: Callable[[ConeProblem], ConeVerifier]
    ) -> Verified[ConeFactors]:
        """`start` has x or z. A sample that the QP leaves in doubt is taken up as a cone program."""
        curvatures = np.zeros((len(problem.hessian.values), len(self.pivots)))
        curvatures[:, self._curvatures.rows] = self._curvatures.select(problem.hessian).values
        F = self._definitions.select(problem.matrix)
        factors = _QuadraticFactors(self, F, curvatures, len(problem.c))
        right = np.concatenate([-problem.c, problem.b], axis=1)
        factors.data = self._make_data(problem, F, curvatures, factors.reduce(right))
        if start is not None:
            start = start[:, self.kept[self.kept < start.shape[1]]]
        code, residual, *factors.found = self.program.search(factors.data, start)
        point = factors.lift(factors.found[0], right)
        # The factors give zero in an inactive row, so all rows can have the case of an active one.
        cases = np.zeros(problem.b.shape)
        found = Verified(code, residual, np.full(len(code), np.nan), point, ConeFactors.of(factors, cases))
        if self._is_dense:
            code[found.ok & _has_lost_digits(problem, point, factors)] = Status.NOT_CONVERGED
        if code.any():
            self._settle_doubts(problem, found, make_verifier)
        return found

    def _settle_doubts(
        self, problem: ConeProblem, found: Verified[ConeFactors], make_verifier: Callable[[ConeProblem], ConeVerifier]
    ) -> None:
        (samples,) = (found.code == Status.DEGENERATE).nonzero()
        # The bound that cvxpy puts on a slack norm is not unique, which is nothing to the user.
        if len(samples) and self._has_hidden and found.point.shape[1] <= _MAX_REJUDGED_UNKNOWNS:
            x, y = np.split(found.point[samples], [self.size], axis=1)
            other = make_verifier(problem.take(samples)).verify(Attempt(x, y))
            found.replace(samples, other, other.code == Status.OPTIMAL)

        settled = [Status.OPTIMAL, Status.DEGENERATE, Status.INFEASIBLE, Status.NOT_FINITE]
        if not self._is_dense:  # A product FᵀF may round away the curvature that bounds a ray.
            settled.append(Status.UNBOUNDED)
        (samples,) = np.isin(found.code, settled, invert=True).nonzero()
        if len(samples):
            other = solve_conic(make_verifier(problem.take(samples)), None)
            stays_unbounded = (found.code[samples] == Status.UNBOUNDED) & (other.code == Status.NOT_CONVERGED)
            found.replace(samples, other, ~stays_unbounded)

    def _make_layout(self) -> QPLayout:
        names = ["Q", "q"]
        patterns = {}
        if not self._is_dense:  # Each row of F has one entry, which adds to the diagonal.
            rows = np.concatenate([self._hessian.rows, self._definitions.columns])
            columns = np.concatenate([self._hessian.columns, self._definitions.columns])
            patterns["Q"] = Pattern(rows, columns, self._hessian.shape)
        for matrix, limits, block in (("A", "b", self._equalities), ("G", "h", self._inequalities)):
            if block.shape[0]:
                names += [matrix, limits]
                patterns[matrix] = Pattern(block.rows, block.columns, block.shape)
        return QPLayout(names, self.variables, self._equalities.shape[0], self._inequalities.shape[0], patterns)

    def _make_data(self, problem: ConeProblem, F: SparseMatrices, curvatures: Array, right: Array) -> list[Array]:
        """The inputs of `program`."""
        weights = curvatures / self.pivots**2
        P = self._hessian.select(problem.hessian)
        if self._is_dense:
            dense = F.to_dense()
            product = dense.mT @ (weights[..., None] * dense)
            hessian = P.to_dense() + (product + product.mT) / 2
        else:
            diagonal = weights[:, F.rows] * F.values**2
            hessian = np.empty((max(len(P.values), len(diagonal)), len(P.rows) + len(F.rows)))
            hessian[:, : len(P.rows)] = P.values
            hessian[:, len(P.rows) :] = diagonal
        data = [hessian, -right[:, : self.variables]]
        first = self.variables
        for block in (self._equalities, self._inequalities):
            if block.shape[0]:
                data += [block.select(problem.matrix).values, right[:, first : first + block.shape[0]].copy()]
                first += block.shape[0]
        return data


@attrs.define(eq=False)
class _QuadraticFactors(BatchFactors):
    """`data` and `found` are the inputs and the results of the search of `path.program`."""

    path: QuadraticPath
    F: SparseMatrices
    curvatures: Array
    samples: int
    data: list[Array] = attrs.field(factory=list)
    found: list[Array] = attrs.field(factory=list)

    def solve(self, right: Array, transpose: bool) -> Array:
        # The conditions have b - A x where the symmetric KKT matrix has A x.
        signs = np.ones(right.shape[1])
        signs[self.path.size :] = -1
        return self.solve_symmetric(right) * signs if transpose else self.solve_symmetric(right * signs)

    def adjoint(self, cotangent: Array) -> Array:
        weights = self.solve_symmetric(cotangent)
        weights[:, : self.path.size] *= -1
        return weights

    def solve_symmetric(self, right: Array) -> Array:
        return self.lift(self.path.program.solve_kkt(self.data, self.found, self.reduce(right)), right)

    def reduce(self, right: Array) -> Array:
        """The right side of the smaller system."""
        path = self.path
        reduced = right.take(path.kept, 1)
        if len(path.pivots):
            t = right.take(path.definitions, 1) / path.pivots
            y = (right.take(path.substituted, 1) - self.curvatures * t) / path.pivots
            reduced[:, : path.variables] -= matvec(self.F, y, transpose=True)
        return reduced

    def lift(self, solution: Array, right: Array) -> Array:
        """The whole system's solution, from that of the smaller."""
        path = self.path
        whole = np.empty(right.shape)
        whole[:, path.kept] = solution
        if len(path.pivots):
            t = (right.take(path.definitions, 1) - matvec(self.F, solution[:, : path.variables])) / path.pivots
            whole[:, path.substituted] = t
            whole[:, path.definitions] = (right.take(path.substituted, 1) - self.curvatures * t) / path.pivots
        return whole


@attrs.frozen(eq=False)
class _Block:
    """The pattern of some rows and columns of a matrix, and where its `entries` stand among those of the whole."""

    entries: Array
    rows: Array
    columns: Array
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: SparseMatrices, rows: Array, columns: Array) -> "_Block":
        own_rows = _places_in(rows, matrix.shape[0])[matrix.rows]
        own_columns = _places_in(columns, matrix.shape[1])[matrix.columns]
        (entries,) = ((own_rows >= 0) & (own_columns >= 0)).nonzero()
        return cls(entries, own_rows[entries], own_columns[entries], (len(rows), len(columns)))

    def select(self, matrices: SparseMatrices) -> SparseMatrices:
        return SparseMatrices(self.rows, self.columns, self.shape, matrices.values.take(self.entries, 1))


def _places_in(chosen: Array, count: int) -> Array:
    """For each of `count` indices, its place in `chosen`, or -1."""
    places = np.full(count, -1)
    places[chosen] = np.arange(len(chosen))
    return places


def _choose_pivots(pattern: ConeProblem, outputs: Array) -> tuple[Array, bool]:
    """The entries of A by which variables are substituted, and whether that makes the Hessian dense.

    A row with several other variables couples them all, so it is used only if the problem is small or dense anyway.
    """
    P = pattern.hessian
    A = pattern.matrix
    height, size = A.shape
    is_candidate = np.bincount(A.columns, minlength=size) == 1
    is_candidate[P.columns[P.rows != P.columns]] = False
    is_candidate[outputs[outputs < size]] = False
    if is_candidate.all():  # Some variable must remain.
        is_candidate[0] = False
    is_constant = np.abs(A.values[0]) > 0
    (entries,) = (is_candidate[A.columns] & (A.rows < pattern.cones.zero) & is_constant).nonzero()
    rows, firsts = np.unique(A.rows[entries], return_index=True)
    pivots = entries[firsts]
    others = np.bincount(A.rows, minlength=height)[rows] - 1
    remaining = size - len(pivots)
    is_full = others.sum() >= _DENSE_SHARE * len(pivots) * remaining and len(pivots) >= _DENSE_SHARE * remaining
    if (others > 1).any() and (remaining <= _FEW_VARIABLES or is_full):
        return pivots, True
    return pivots[others <= 1], False


def _has_lost_digits(problem: ConeProblem, point: Array, factors: _QuadraticFactors) -> Array:
    """FᵀF has the square of F's condition number. Newton's step on the whole problem shows what that has cost."""
    size = problem.c.shape[1]
    x = point[:, :size]
    gradient = matvec(problem.hessian, x) + problem.c + matvec(problem.matrix, point[:, size:], transpose=True)
    step = factors.solve_symmetric(np.concatenate([gradient, matvec(problem.matrix, x) - problem.b], axis=1))
    is_accurate: Array = np.abs(step[:, :size]).max(axis=1) <= CONE_ACCURACY * np.abs(x).max(axis=1)
    return ~is_accurate
