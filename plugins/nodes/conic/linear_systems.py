"""Solves with the Jacobians of a batch of cone programs, some of which may be singular.

Small ones are inverted. A large one gets SuperLU's sparse factors: a curved cone's equations are not symmetric, so the
LDLᵀ of the sparse QPs does not serve. Either way, a singular one gets its pseudo-inverse in the units of the unknowns.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.sparse.linalg import splu

from karush.core.arrays import Array
from karush.core.cone_problem import SparseMatrices
from karush.plugins.nodes.conic.products import matvec
from karush.plugins.nodes.kkt.inversion import invert
from karush.plugins.nodes.kkt.tolerances import MAX_INVERSE, NULL_COMPONENT, RANK_TOLERANCE, TINY
from karush.toolkit.nodes import vecmat

MAX_DENSE_WIDTH = 128
"""Up to this many unknowns, an inverse costs less than a call of SuperLU for each sample."""
_FULL_SHARE = 0.1
"""With this share of non-zero entries, SuperLU's factors are all but full, and the limit is twice that width."""
_MAX_TRIAL_WIDTH = 5000
"""Minimum degree is often the better order, but only COLAMD bounds the fill that pivoting can cause."""
_POWER_STEPS = 3
_TIKHONOV_STEPS = 3
_PROBES = 2


class LinearSystems(ABC):
    undetermined: Array
    """(samples, width): the unknowns that the equations leave free."""

    @abstractmethod
    def solve(self, right: Array, transpose: bool = False) -> Array:
        """J⁻¹ right for each sample, or with `transpose` J⁻ᵀ right."""

    @abstractmethod
    def propagate(self, errors: Array) -> Array:
        """How far these errors in the equations can move each unknown: |J⁻¹| errors, or an estimate of it."""


class ColumnOrder:
    """The order in which to eliminate the unknowns of one pattern. Finding it costs more than factoring does."""

    def __init__(self) -> None:
        self._order: Array | None = None

    def find(self, matrices: SparseMatrices) -> Array | None:
        """The order with the least fill on the first matrix that is regular. None until there has been one."""
        if self._order is None:
            matrix = sparse.csc_array((matrices.values[0], matrices.rows, matrices.column_starts()), matrices.shape)
            orderings = ["COLAMD", "MMD_AT_PLUS_A"] if matrices.shape[0] <= _MAX_TRIAL_WIDTH else ["COLAMD"]
            with suppress(RuntimeError):  # It is exactly singular.
                trials = [_SparseLU(matrix, ordering).factors for ordering in orderings]
                self._order = np.argsort(min(trials, key=lambda factors: factors.nnz).perm_c)
        return self._order


def factor(matrices: SparseMatrices, units: Array, trust_small_entries: bool, order: ColumnOrder) -> LinearSystems:
    """The first arguments are as for `kkt.inversion.invert`. The pattern must have the whole diagonal."""
    width = units.shape[1]
    is_full = len(matrices.rows) >= _FULL_SHARE * width**2
    if width <= (2 * MAX_DENSE_WIDTH if is_full else MAX_DENSE_WIDTH):
        return _Inverted(matrices, units, trust_small_entries)
    return _Factored(matrices, units, trust_small_entries, order)


class _Inverted(LinearSystems):
    def __init__(self, matrices: SparseMatrices, units: Array, trust_small_entries: bool) -> None:
        self._inverses, self.undetermined, _ = invert(matrices.to_dense(), units, trust_small_entries)

    def solve(self, right: Array, transpose: bool = False) -> Array:
        solution: Array = vecmat(right, self._inverses if transpose else self._inverses.mT)
        return solution

    def propagate(self, errors: Array) -> Array:
        moves: Array = vecmat(errors, np.abs(self._inverses).mT)
        return moves


class _Factored(LinearSystems):
    def __init__(self, matrices: SparseMatrices, units: Array, trust_small_entries: bool, order: ColumnOrder) -> None:
        self._units = units
        # Sums, and not maxima, make a long row's entries small. It becomes a pivot last, when it can cause no fill.
        row_sizes = matvec(matrices, units, absolute=True)
        self._row_scales = 1 / np.where(row_sizes > TINY, row_sizes, 1)
        values = matrices.values * units[:, matrices.columns] * self._row_scales[:, matrices.rows]
        # An unknown that is in no equation, as is cvxpy's bound on a slack norm, is pinned by a one on the diagonal.
        self.undetermined = matvec(matrices, np.ones(units.shape), transpose=True, absolute=True) == 0
        values[:, matrices.rows == matrices.columns] += self.undetermined
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)

        known_order = order.find(matrices.with_values(values))
        ordering = "COLAMD" if known_order is None else "NATURAL"
        self._order = np.arange(units.shape[1]) if known_order is None else known_order
        numbers = np.arange(len(matrices.rows))
        reordered = sparse.csc_array((numbers, matrices.rows, matrices.column_starts()), matrices.shape)[:, self._order]
        self._solvers: list[_SparseLU | _PseudoInverse] = []
        for sample, entries in enumerate(values):
            parts = entries[reordered.data], reordered.indices.astype(np.intc), reordered.indptr.astype(np.intc)
            matrix = sparse.csc_array(parts, matrices.shape)
            matrix.eliminate_zeros()
            solver: _SparseLU | _PseudoInverse | None
            solver = _factor_if_regular(matrix, ordering, _POWER_STEPS if trust_small_entries else 1)
            if solver is None:
                solver = _PseudoInverse(matrix)
                self.undetermined[sample, self._order] |= solver.find_undetermined()
            self._solvers.append(solver)

    def solve(self, right: Array, transpose: bool = False) -> Array:
        scaled = (right * self._units)[:, self._order] if transpose else right * self._row_scales
        solutions = np.array([each.solve(row, transpose) for each, row in zip(self._solvers, scaled, strict=True)])
        return solutions * self._row_scales if transpose else self._restore_unknowns(solutions)

    def propagate(self, errors: Array) -> Array:
        scaled = errors * self._row_scales
        return self._restore_unknowns(np.array([_propagate(*pair) for pair in zip(self._solvers, scaled, strict=True)]))

    def _restore_unknowns(self, solutions: Array) -> Array:
        restored = np.empty_like(solutions)
        restored[:, self._order] = solutions
        restored *= self._units
        return restored


class _SparseLU:
    def __init__(self, matrix: sparse.csc_array, ordering: str) -> None:
        # SuperLU can crash the process on a matrix that is singular by its pattern alone.
        if maximum_bipartite_matching(matrix.T).min() < 0:
            raise RuntimeError("The matrix is structurally singular.")
        # Smaller panels and supernodes than the default would be faster, but crash on a pivot of exactly zero.
        self.factors = splu(matrix, ordering, options={"Equil": False})

    def solve(self, right: Array, transpose: bool = False) -> Array:
        solution: Array = self.factors.solve(right, "T" if transpose else "N")
        return solution


class _PseudoInverse:
    """Least squares of least norm, by iterated Tikhonov regularisation. Singular values below δ count as zero.

    It factors [[δI, J], [Jᵀ, -δI]], whose condition number is not squared as that of JᵀJ + δ²I is: Saunders,
    "Cholesky-based methods for sparse least squares: the benefits of regularization" (1996).
    """

    def __init__(self, matrix: sparse.csc_array) -> None:
        self._matrix = matrix
        shift = RANK_TOLERANCE * sparse.eye_array(matrix.shape[0])
        augmented = sparse.block_array([[shift, matrix], [matrix.T, -shift]], format="csc")
        self._augmented = _SparseLU(augmented, "COLAMD")

    def solve(self, right: Array, transpose: bool = False) -> Array:
        matrix = self._matrix.T if transpose else self._matrix
        solution = np.zeros(right.shape)
        for _ in range(_TIKHONOV_STEPS):
            residual = right - matrix @ solution
            # What lies outside the range goes first, because its rounding would be magnified by 1 / δ².
            for _ in range(2):
                residual = residual - self._solve_regularized(residual, transpose)[1]
            solution += self._solve_regularized(residual, transpose)[0]
        for _ in range(2):
            solution -= self._null_part(solution, transpose)
        return solution

    def find_undetermined(self) -> Array:
        probes = _probes(self._matrix.shape[0])
        for _ in range(2):
            probes = self._null_part(probes, transpose=False)
        return np.asarray(np.abs(probes).max(axis=1) > NULL_COMPONENT)

    def _null_part(self, vector: Array, transpose: bool) -> Array:
        return self._solve_regularized(vector, not transpose)[1]

    def _solve_regularized(self, right: Array, transpose: bool) -> tuple[Array, Array]:
        """The solution, and the part of `right` that it leaves unexplained."""
        zeros = np.zeros(right.shape)
        stacked = np.concatenate([zeros, right] if transpose else [right, zeros])
        first, second = np.split(self._augmented.solve(stacked), 2)
        return (first, -RANK_TOLERANCE * second) if transpose else (second, RANK_TOLERANCE * first)


def _factor_if_regular(matrix: sparse.csc_array, ordering: str, power_steps: int) -> _SparseLU | None:
    """Each step after the first tries better units, as in `kkt.inversion`: Bauer (1963)."""
    try:
        solver = _SparseLU(matrix, ordering)
    except RuntimeError:  # It is exactly singular.
        return None
    units = np.ones(matrix.shape[0])
    terms = units
    for _ in range(power_steps):
        moves = _propagate(solver, terms) + units
        if (moves / units).max() < MAX_INVERSE:
            return solver
        units = moves
        terms = abs(matrix) @ units
    return None


def _propagate(solver: _SparseLU | _PseudoInverse, errors: Array) -> Array:
    """Estimates |J⁻¹| errors from errors of random sign: Kenney and Laub, "Small-sample statistical condition
    estimates for general matrix functions" (1994)."""
    first, second = np.abs(solver.solve(errors[:, None] * _probes(len(errors)))).T
    moves: Array = first + second
    return moves


@lru_cache(8)
def _probes(size: int) -> Array:
    """The same on every call, so that a verdict depends on its sample alone. No two cancel exactly."""
    random = np.random.default_rng(0)
    probes: Array = random.uniform(0.5, 1, (size, _PROBES)) * random.choice([-1, 1], (size, _PROBES))
    return probes
