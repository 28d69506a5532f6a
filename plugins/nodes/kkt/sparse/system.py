"""Solves with the KKT matrix of an active set, for one equilibrated sample at a time.

The matrix may be singular, so what is factored is M = K + diag(d, -d). That is quasi-definite, and has an LDLᵀ
factorisation in any order (Vanderbei, 1995), which qdldl repeats on one analysis of the pattern. Iterative refinement
against K removes d again, and ends at the solution nearest to where it began. Eigenvalues near d make it slow. Then a
pivoted LU factorisation, which allows a far smaller d, takes over.
"""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import qdldl
from scipy import sparse
from scipy.sparse import linalg

from karush.core.arrays import Array
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.sparse.matrix import PATTERNS_KEPT, KKTPattern
from karush.plugins.nodes.kkt.sparse.residuals import CompressedRows, Residuals, measure_residuals
from karush.toolkit.jit.kernels import as_kernel_array

_MAX_REFINEMENT_STEPS = 20
_SLOWEST_REFINEMENT = 0.5
_PROBE_STEPS = 8
_MAX_PROBE_STEPS = 24
"""A probe goes on to this many only while it shrinks fast enough. That costs less than a pivoted factorisation."""


class Refined(NamedTuple):
    z: Array
    values: Array
    """K z minus the right side, in every row."""
    scales: Array
    """The size of the terms of each of `values`, with a floor."""
    error: float
    """The largest ratio of the two in the rows that are kept."""
    last_step: Array


class ActiveSetSystem:
    """`load` a sample's matrix, `factor` an active set, and then solve.

    Attributes:
        matrix: K, with all constraints.
        magnitudes: |K|.
        kept: For each unknown, whether it is a variable or the multiplier of an active constraint.
        shift: The diagonal of M - K.
        solve_regularized: Applies M⁻¹. It gives NaN if the factorisation broke down.
        is_pivoted: Whether the factorisation is LU.
        noise: Fixed random numbers, one for each unknown.
    """

    solve_regularized: Callable[[Array], Array]

    def __init__(self, pattern: KKTPattern) -> None:
        self.pattern = pattern
        self.matrix = pattern.make_matrix()
        self.magnitudes = pattern.make_matrix()
        self.noise = np.random.default_rng(0).normal(size=pattern.unknowns)
        self._signs = np.where(np.arange(pattern.unknowns) < pattern.variables, 1.0, -1.0)
        # The lower triangle by rows is the upper one by columns, and each column ends on the diagonal.
        (self._triangle_entries,) = (pattern.columns <= pattern.rows).nonzero()
        self._triangle_rows = pattern.columns[self._triangle_entries]
        self._triangle_columns = pattern.rows[self._triangle_entries]
        starts = np.searchsorted(self._triangle_columns, np.arange(pattern.unknowns + 1))
        self._triangle_diagonal = starts[1:] - 1
        zeros = np.zeros(starts[-1])
        self._triangle = sparse.csc_matrix((zeros, self._triangle_rows, starts), self.matrix.shape)
        self._ldl: qdldl.Solver | None = None

    def load(self, entries: Array) -> None:
        self.matrix.data = as_kernel_array(entries)
        pattern = self.pattern
        self._rows = CompressedRows(pattern.starts, pattern.columns, self.matrix.data, pattern.variables)
        self.magnitudes.data = np.abs(entries)
        self._triangle_values = entries[self._triangle_entries]

    def factor(self, kept: Array) -> None:
        """LDLᵀ for an active set."""
        self.kept = kept
        self.is_pivoted = False
        self.shift = tol.REGULARIZATION * self._signs
        # In this triangle, the column of an entry of J is its constraint.
        self._triangle.data = np.where(kept[self._triangle_columns], self._triangle_values, 0)
        self._triangle.data[self._triangle_diagonal] += self.shift
        try:
            if self._ldl is None:
                self._ldl = qdldl.Solver(self._triangle, upper=True)
            else:
                self._ldl.update(self._triangle, upper=True)
            self.solve_regularized = self._ldl.solve
        except RuntimeError:  # A pivot is zero.
            self.solve_regularized = _no_solution

    def factor_pivoted(self, kept: Array, regularization: Array | float = tol.PIVOTED_REGULARIZATION) -> None:
        """LU for an active set. It analyses the pattern anew, and may have several times the fill."""
        pattern = self.pattern
        self.kept = kept
        self.is_pivoted = True
        self.shift = np.where(kept, regularization, 1.0) * self._signs
        entries = np.where(kept[pattern.rows] & kept[pattern.columns], self.matrix.data, 0)
        entries[pattern.diagonal] += self.shift
        matrix = sparse.csc_array((entries, pattern.columns, pattern.starts), self.matrix.shape, copy=True)
        matrix.eliminate_zeros()
        try:
            self.solve_regularized = linalg.splu(matrix).solve
        except RuntimeError:  # A pivot is zero.
            self.solve_regularized = _no_solution

    def count_positive_pivots(self) -> int:
        """After `factor`: the number of positive eigenvalues of M, by Sylvester's law of inertia."""
        if self._ldl is None:
            return 0
        _, pivots, _ = self._ldl.factors()
        return int(np.count_nonzero(pivots > 0))

    def refine(self, start: Array, right: Array, goal: float = tol.REFINEMENT_GOAL) -> Refined:
        """Solve K z = `right` in the kept rows, until the error meets the goal or stops falling. The rest of z is 0."""
        z = np.where(self.kept, start, 0)
        measured = Residuals(*np.empty((3, len(z))))
        measure_residuals(self._rows, z, right, self.kept, measured)
        previous_error = np.inf
        for _ in range(_MAX_REFINEMENT_STEPS):
            step = self.solve_regularized(measured.kept_values)
            z -= step
            error = measure_residuals(self._rows, z, right, self.kept, measured)
            if not goal < error < _SLOWEST_REFINEMENT * previous_error:
                break
            previous_error = error
        return Refined(z, measured.values, measured.scales, error, step)

    def measure_errors(self, z: Array, right: Array, kept: Array) -> Array:
        """Each row of K z - `right`, as a share of the size of its terms. It needs no factorisation."""
        measured = Residuals(*np.empty((3, len(z))))
        measure_residuals(self._rows, z, right, kept, measured)
        errors: Array = measured.values / measured.scales
        return errors

    def is_singular(self) -> bool | None:
        """Whether the active set's matrix has a null space, or None if this factorisation cannot tell.

        Refining a random vector towards a solution of K v = 0 leaves its part in that space.
        """
        v = np.where(self.kept, self.noise, 0)
        square = np.inf
        for count in range(1, _MAX_PROBE_STEPS + 1):
            step = self.solve_regularized(np.where(self.kept, self.matrix @ v, 0))
            v -= step
            previous_square = square
            square = float(v @ v)
            if square < tol.NO_NULL_COMPONENT**2:
                return False
            # A step takes away the share e / d of an eigenvector with the small eigenvalue e.
            if step @ step < square * (tol.PIVOTED_REGULARIZATION / self.shift[0]) ** 2:
                return True
            if count >= _PROBE_STEPS and not square < _SLOWEST_REFINEMENT**2 * previous_square:
                break
        return None

    def bound_errors(self, found: Refined, right: Array) -> Array:
        """An estimate of Skeel's bound |K⁻¹| (|K| |z| + |right|), from two solves with random signs.

        See `kkt.error_bounds`. No floor enters, so an unknown is judged by the terms that can reach it.
        """
        terms = np.where(self.kept, self.magnitudes @ np.abs(found.z) + np.abs(right), 0)
        responses = [np.abs(self.solve_regularized(terms * noise)) for noise in (self.noise, self.noise[::-1])]
        bound: Array = sum(responses) + np.abs(found.z)
        return bound


def _no_solution(right: Array) -> Array:
    return np.full(right.shape, np.nan)


def get_system(pattern: KKTPattern) -> ActiveSetSystem:
    """The system that this thread keeps for a pattern. Its next user will overwrite it."""
    return _system(pattern, threading.get_ident())


@lru_cache(PATTERNS_KEPT)
def _system(pattern: KKTPattern, thread: int) -> ActiveSetSystem:
    return ActiveSetSystem(pattern)
