"""Removes the variables that cvxpy adds for a sum of squares.

cvxpy states |F u - g|² by a further variable t and the rows F u - t = g. That doubles the problem, leaves u with no
curvature, and hides a small u beside a large t. Each such variable is in one row, F u + a t = g, and has its own
curvature d. With y for that row's multiplier, a system with the KKT matrix has the equations

    P u + Fᵀy + ... = r_u,    d t + a y = r_t,    F u + a t = r_y.

The last two give t and y from u, which leaves the KKT matrix of a program whose Hessian is P + Fᵀ (d / a²) F. The
right side (-c, b) gives that program's data, and other right sides give the derivatives.
"""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem, SparseMatrices
from karush.plugins.nodes.conic.factors import BatchFactors, ConeFactors
from karush.plugins.nodes.conic.products import BilinearMap, matvec
from karush.plugins.nodes.kkt.verified import Verified

_FEW_VARIABLES = 32
"""With no more than this, a dense Hessian costs little, however sparse F is."""
_DENSE_SHARE = 0.25
"""With this share of non-zeros, and of rows to columns, F is as good as dense."""


class Substitution:
    """Serves the problems with the patterns of `original`. No entry of z in `outputs` is substituted.

    Attributes:
        is_dense: Whether a row of F couples several variables, so that the smaller program has a dense Hessian.
        pivots: a.
        substituted: The places of t in z.
        definitions: The places of y in z.
        kept: The places in z of the smaller program's unknowns.
        outputs: The places of `outputs` among those.
        pattern: A smaller program, for its patterns.
    """

    def __init__(self, original: ConeProblem, outputs: Array, may_be_dense: bool) -> None:
        P = original.hessian
        A = original.matrix
        height, size = A.shape
        pivots, self.is_dense = _choose_pivots(original, outputs, may_be_dense)
        self.pivots = A.values[0, pivots]
        self.substituted = A.columns[pivots]
        self.definitions = size + A.rows[pivots]
        variables = np.setdiff1d(np.arange(size), self.substituted)
        rows = np.setdiff1d(np.arange(height), A.rows[pivots])
        self.variables = len(variables)
        self.kept = np.concatenate([variables, size + rows])
        self.outputs = np.searchsorted(self.kept, outputs)
        self.kept_rows = rows
        self._cones = attrs.evolve(original.cones, zero=original.cones.zero - len(pivots))
        self._hessian = Submatrix.of(P, variables, variables)
        self._curvatures = Submatrix.of(P, self.substituted, self.substituted)
        self._definitions = Submatrix.of(A, A.rows[pivots], variables)
        self._matrix = Submatrix.of(A, rows, variables)

        width = self.variables
        own = self._hessian.columns * width + self._hessian.rows
        diagonal = self._definitions.columns * (width + 1)
        entries = np.arange(width**2) if self.is_dense else np.union1d(own, diagonal)
        self._hessian_columns, self._hessian_rows = np.divmod(entries, width)
        self._own_places = np.searchsorted(entries, own)
        count = len(diagonal)
        places = np.searchsorted(entries, diagonal)
        self._to_diagonal = BilinearMap(places, self._definitions.rows, np.arange(count), np.ones(count))
        self.pattern = self.apply(original).problem

    def apply(self, problem: ConeProblem) -> "Reduction":
        curvatures = np.zeros((len(problem.hessian.values), len(self.pivots)))
        curvatures[:, self._curvatures.rows] = self._curvatures.select(problem.hessian).values
        F = self._definitions.select(problem.matrix)
        weights = curvatures / self.pivots**2
        if self.is_dense:
            dense = F.to_dense()
            product = dense.mT @ (weights[..., None] * dense)
            values = ((product + product.mT) / 2).reshape(len(product), -1)
        else:
            values = np.zeros((max(len(weights), len(F.values)), len(self._hessian_rows)))
            self._to_diagonal.add_to(values, weights, F.values**2)
        values[:, self._own_places] += self._hessian.select(problem.hessian).values
        P = SparseMatrices(self._hessian_rows, self._hessian_columns, self._hessian.shape, values)
        elimination = _Elimination(self, F, curvatures)
        right = np.concatenate([-problem.c, problem.b], axis=1)
        c = -elimination.reduce(right)[:, : self.variables]
        smaller = ConeProblem(P, c, self._matrix.select(problem.matrix), problem.b.take(self.kept_rows, 1), self._cones)
        return Reduction(smaller, elimination, right)


@attrs.frozen(eq=False)
class Reduction:
    """The smaller program of a batch, and the way back from its answers."""

    problem: ConeProblem
    _elimination: "_Elimination"
    _right: Array

    def lift(self, found: Verified[ConeFactors]) -> Verified[ConeFactors]:
        substitution = self._elimination.substitution
        if not len(substitution.pivots):
            return found
        cases = np.zeros((len(found.code), len(substitution.kept_rows) + len(substitution.pivots)))
        cases[:, substitution.kept_rows] = found.factorization.cases
        factors = _SubstitutedFactors(self._elimination, found.factorization, found.ok, len(cases))
        point = self._elimination.lift(found.point, self._right)
        return Verified(found.code, found.residual, found.objective, point, ConeFactors.of(factors, cases))


@attrs.frozen(eq=False)
class _Elimination:
    substitution: Substitution
    F: SparseMatrices
    curvatures: Array

    def reduce(self, right: Array) -> Array:
        """The right side of the smaller system."""
        places = self.substitution
        reduced = right.take(places.kept, 1)
        t = right.take(places.definitions, 1) / places.pivots
        y = (right.take(places.substituted, 1) - self.curvatures * t) / places.pivots
        reduced[:, : places.variables] -= matvec(self.F, y, transpose=True)
        return reduced

    def lift(self, solution: Array, right: Array) -> Array:
        """The whole system's solution, from that of the smaller."""
        places = self.substitution
        whole = np.empty(right.shape)
        whole[:, places.kept] = solution
        t = (right.take(places.definitions, 1) - matvec(self.F, solution[:, : places.variables])) / places.pivots
        whole[:, places.substituted] = t
        whole[:, places.definitions] = (right.take(places.substituted, 1) - self.curvatures * t) / places.pivots
        return whole


@attrs.define(eq=False)
class _SubstitutedFactors(BatchFactors):
    """The conditions have g - F u - a t where the symmetric system has F u + a t, hence the changes of sign."""

    elimination: _Elimination
    smaller: ConeFactors
    ok: Array
    samples: int

    def solve(self, right: Array, transpose: bool) -> Array:
        signs = np.ones(right.shape[1])
        signs[self.elimination.substitution.definitions] = -1
        if not transpose:
            right = right * signs
        reduced = self.elimination.reduce(right)
        solution = self.smaller.apply(lambda each, rows: each.solve(rows, transpose), reduced, self.ok)
        whole = self.elimination.lift(solution, right)
        return whole * signs if transpose else whole

    def adjoint(self, cotangent: Array) -> Array:
        weights = self.smaller.apply(lambda each, rows: each.adjoint(rows), self.elimination.reduce(cotangent), self.ok)
        whole = self.elimination.lift(weights, -cotangent)
        whole[:, self.elimination.substitution.definitions] *= -1
        return whole


@attrs.frozen(eq=False)
class Submatrix:
    """The pattern of some rows and columns of a matrix, and where its `entries` stand among those of the whole."""

    entries: Array
    rows: Array
    columns: Array
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: SparseMatrices, rows: Array, columns: Array) -> "Submatrix":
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


def _choose_pivots(pattern: ConeProblem, outputs: Array, may_be_dense: bool) -> tuple[Array, bool]:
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
    is_usable = (A.rows < pattern.cones.zero) & (np.abs(A.values[0]) > 0)  # An entry that varies is NaN.
    is_usable &= np.isin(size + A.rows, outputs, invert=True)
    (entries,) = (is_candidate[A.columns] & is_usable).nonzero()
    rows, firsts = np.unique(A.rows[entries], return_index=True)
    pivots = entries[firsts]
    others = np.bincount(A.rows, minlength=height)[rows] - 1
    remaining = size - len(pivots)
    is_full = others.sum() >= _DENSE_SHARE * len(pivots) * remaining and len(pivots) >= _DENSE_SHARE * remaining
    if may_be_dense and (others > 1).any() and (remaining <= _FEW_VARIABLES or is_full):
        return pivots, True
    return pivots[others <= 1], False
