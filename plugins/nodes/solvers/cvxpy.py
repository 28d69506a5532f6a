"""The conic solvers that come with cvxpy, called directly so that no sample pays for compiling the problem."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import attrs
import clarabel
import numpy as np
import scs
from scipy import sparse

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem, ConeSizes, SparseMatrices
from karush.core.errors import check_choice, check_count, check_positive
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver
from karush.toolkit.jit.kernels import run_on_all_cores

_MAX_INTERIOR_POINT_STEPS = 200
_NEEDS_REFINEMENT = 1e-7
"""For a tighter tolerance than this, Clarabel needs its equilibration and iterative refinement."""
_OPERATIONS_PER_CALL = 200_000
_OPERATIONS_PER_ENTRY = 1000


class _ConeSample(NamedTuple):
    """One sample of a `ConeProblem`. `P` is its upper triangle."""

    P: sparse.csc_matrix
    c: Array
    A: sparse.csc_matrix
    b: Array


class _ConeAnswer(NamedTuple):
    x: Array | float
    y: Array | float
    cause: Status


@attrs.frozen
class CVXPY(NodeSolver):
    """For `Convex` and `QP` nodes. The method is "clarabel", an interior-point solver, or "scs", a first-order one."""

    method: str = attrs.field(
        default="clarabel", validator=lambda _, __, name: check_choice("method", name, ("clarabel", "scs"))
    )
    tolerance: float = attrs.field(default=1e-9, validator=lambda _, field, value: check_positive(field.name, value))
    max_iterations: int = attrs.field(default=20_000, validator=lambda _, field, value: check_count(field.name, value))

    def supports(self, problem: object) -> bool:
        return isinstance(problem, ConeProblem) or (isinstance(problem, NodeProblem) and problem.quadratic)

    def solve(self, problem: ConeProblem | NodeProblem) -> Attempt:
        conic = ConeProblem.of_quadratic(problem) if isinstance(problem, NodeProblem) else problem
        # These solvers' tolerances are absolute, so the objective and each row are divided by their sizes.
        objective_size, row_sizes = conic.units
        P = _upper_triangle(conic.hessian)
        P = P.with_values(P.values / objective_size)
        c = conic.c / objective_size
        A = conic.matrix
        A = A.with_values(A.values / row_sizes[: len(A.values), A.rows])
        b = conic.b / row_sizes
        finite = np.ones(len(c), bool)
        for data in (P.values, c, A.values, b):
            finite &= np.isfinite(data).all(axis=1)
        x = np.full_like(c, np.nan)
        y = np.zeros_like(b)
        causes = np.full(len(c), Status.NOT_FINITE)

        def solve_range(first: int, last: int) -> None:
            hessians = _SharedPattern(P)
            matrices = _SharedPattern(A)
            if self.method == "clarabel":
                method = self._clarabel(conic.cones, shares_matrix=len(A.values) == 1)
            else:
                method = partial(self._scs, conic.cones)
            for s in range(first, last):
                if finite[s]:
                    x[s], y[s], causes[s] = method(_ConeSample(hessians[s], c[s], matrices[s], b[s]))

        run_on_all_cores(
            solve_range, len(x), _OPERATIONS_PER_CALL + _OPERATIONS_PER_ENTRY * (len(P.rows) + len(A.rows))
        )
        return Attempt(x, y * objective_size / row_sizes, causes)

    def _clarabel(self, sizes: ConeSizes, shares_matrix: bool) -> Callable[[_ConeSample], _ConeAnswer]:
        cones = [
            clarabel.ZeroConeT(sizes.zero),
            clarabel.NonnegativeConeT(sizes.nonnegative),
            *map(clarabel.SecondOrderConeT, sizes.second_order),
            *map(clarabel.PSDTriangleConeT, sizes.semidefinite),
            *[clarabel.ExponentialConeT()] * sizes.exponential,
            *map(clarabel.PowerConeT, sizes.power),
        ]
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        settings.max_iter = min(self.max_iterations, _MAX_INTERIOR_POINT_STEPS)
        settings.max_threads = 1
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = self.tolerance
        settings.iterative_refinement_enable = settings.equilibrate_enable = self.tolerance < _NEEDS_REFINEMENT
        settings.presolve_enable = settings.chordal_decomposition_enable = False
        solver = None

        def solve(data: _ConeSample) -> _ConeAnswer:
            nonlocal solver
            # Setting up costs as much as solving, but its equilibration suits only the data that it saw.
            if solver is None or settings.equilibrate_enable:
                solver = clarabel.DefaultSolver(*data, cones, settings)
            else:
                changes = {"P": data.P.data, "q": data.c, "b": data.b}
                if not shares_matrix:
                    changes["A"] = data.A.data
                solver.update(**{name: values.tolist() for name, values in changes.items()})
            result = solver.solve()
            status = str(result.status)
            cause = _cause(infeasible="PrimalInfeasible" in status, unbounded="DualInfeasible" in status)
            return _ConeAnswer(result.x, result.z, cause)

        return solve

    def _scs(self, sizes: ConeSizes, data: _ConeSample) -> _ConeAnswer:
        if not len(data.b):  # SCS refuses a problem with no constraint.
            return _ConeAnswer(np.nan, 0.0, Status.NOT_CONVERGED)
        order = sizes.lower_triangle_order()
        cones = {
            "z": sizes.zero,
            "l": sizes.nonnegative,
            "q": list(sizes.second_order),
            "s": list(sizes.semidefinite),
            "ep": sizes.exponential,
            "p": list(sizes.power),
        }
        result = scs.solve(
            {"P": data.P, "c": data.c, "A": data.A[order], "b": data.b[order]},
            cones,
            verbose=False,
            eps_abs=self.tolerance,
            eps_rel=self.tolerance,
            max_iters=self.max_iterations,
        )
        status = result["info"]["status"]
        cause = _cause(infeasible="infeasible" in status, unbounded="unbounded" in status)
        return _ConeAnswer(result["x"], result["y"][np.argsort(order)], cause)


def _cause(infeasible: bool, unbounded: bool) -> Status:
    """What a solver blames. Even its success is only `NOT_CONVERGED`, until the node has verified the answer."""
    if infeasible:
        return Status.INFEASIBLE
    return Status.UNBOUNDED if unbounded else Status.NOT_CONVERGED


def _upper_triangle(matrices: SparseMatrices) -> SparseMatrices:
    upper = matrices.rows <= matrices.columns
    return SparseMatrices(matrices.rows[upper], matrices.columns[upper], matrices.shape, matrices.values[:, upper])


class _SharedPattern:
    """Each of a batch of matrices in turn, in one SciPy matrix whose values are overwritten."""

    def __init__(self, matrices: SparseMatrices) -> None:
        self._values = matrices.values
        self._sparse = sparse.csc_matrix((self._values[0], matrices.rows, matrices.column_starts()), matrices.shape)

    def __getitem__(self, sample: int) -> sparse.csc_matrix:
        self._sparse.data = self._values[sample % len(self._values)]
        return self._sparse
