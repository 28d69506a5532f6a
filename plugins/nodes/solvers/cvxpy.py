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
from karush.core.errors import check_choice, check_count, check_positive
from karush.core.node import Status
from karush.core.node_solver import Attempt, ConeProblem, ConeSizes, NodeProblem, NodeSolver
from karush.toolkit.jit.kernels import run_on_all_cores

_MAX_INTERIOR_POINT_STEPS = 200
_NEEDS_REFINEMENT = 1e-7
"""For a tighter tolerance than this, Clarabel needs its equilibration and iterative refinement."""
_OPERATIONS_PER_CALL = 200_000
_OPERATIONS_PER_ENTRY = 100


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
        objective_size, row_sizes = conic.units
        P = np.triu(conic.P) / objective_size[..., None]
        c = conic.c / objective_size
        A = conic.A / row_sizes[..., None]
        b = conic.b / row_sizes
        finite = np.isfinite(sum(array.reshape(len(array), -1).sum(axis=1) for array in (P, c, A, b)))
        x = np.full_like(c, np.nan)
        y = np.zeros_like(b)
        causes = np.full(len(c), Status.NOT_FINITE)

        def solve_range(first: int, last: int) -> None:
            hessians = _SharedPattern(P)
            matrices = _SharedPattern(A)
            method = self._clarabel(conic.cones) if self.method == "clarabel" else partial(self._scs, conic.cones)
            for s in range(first, last):
                if finite[s]:
                    x[s], y[s], causes[s] = method(_ConeSample(hessians[s], c[s], matrices[s], b[s]))

        run_on_all_cores(solve_range, len(x), _OPERATIONS_PER_CALL + _OPERATIONS_PER_ENTRY * A[0].size)
        return Attempt(x, y * objective_size / row_sizes, causes)

    def _clarabel(self, sizes: ConeSizes) -> Callable[[_ConeSample], _ConeAnswer]:
        cones = [
            clarabel.ZeroConeT(sizes.zero),
            clarabel.NonnegativeConeT(sizes.nonnegative),
            *map(clarabel.SecondOrderConeT, sizes.second_order),
            *map(clarabel.PSDTriangleConeT, sizes.semidefinite),
            *[clarabel.ExponentialConeT()] * sizes.exponential,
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
                solver.update(P=data.P.data.tolist(), q=data.c.tolist(), A=data.A.data.tolist(), b=data.b.tolist())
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
    if infeasible:
        return Status.INFEASIBLE
    return Status.UNBOUNDED if unbounded else Status.NOT_CONVERGED


class _SharedPattern:
    """Each of a batch of dense matrices in turn, in one sparse matrix whose values are overwritten."""

    def __init__(self, matrices: Array) -> None:
        used = (matrices != 0).any(axis=0)
        self._matrices = matrices
        self._columns, self._rows = np.nonzero(used.T)
        self._sparse = sparse.csc_matrix(used, dtype=float)

    def __getitem__(self, sample: int) -> sparse.csc_matrix:
        self._sparse.data = self._matrices[sample][self._rows, self._columns]
        return self._sparse
