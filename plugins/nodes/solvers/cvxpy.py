"""The conic solvers that come with cvxpy, called directly so that no sample pays for compiling the problem."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import clarabel
import numpy as np
import scs
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import check_choice, check_count, check_positive
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeProblem, NodeSolver
from karush.plugins.nodes.conic.problem import ConeProblem, ConeSizes
from karush.toolkit.jit.kernels import on_all_cores

_Matrices = tuple[Any, Array, Any, Array]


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
        weight, lengths = conic.units
        scaled = np.triu(conic.P) / weight[..., None], conic.c / weight, conic.A / lengths[..., None], conic.b / lengths
        finite = np.isfinite(sum(x.reshape(len(x), -1).sum(axis=1) for x in scaled))
        x, y, causes = np.full_like(conic.c, np.nan), np.zeros_like(conic.b), np.full(len(finite), Status.NOT_FINITE)

        def solve_range(first: int, last: int) -> None:
            hessians, matrices = _SharedPattern(scaled[0]), _SharedPattern(scaled[2])
            method = self._clarabel(conic.cones) if self.method == "clarabel" else partial(self._scs, conic.cones)
            for s in filter(finite.__getitem__, range(first, last)):
                x[s], y[s], verdict = method((hessians[s], scaled[1][s], matrices[s], scaled[3][s]))
                causes[s] = verdict

        on_all_cores(solve_range, len(x), 200_000 + 100 * conic.A[0].size)
        return Attempt(x, y * weight / lengths, causes)

    def _clarabel(self, sizes: ConeSizes) -> Callable[[_Matrices], tuple[Any, Any, Status]]:
        cones = [clarabel.ZeroConeT(sizes.zero), clarabel.NonnegativeConeT(sizes.nonnegative)]
        cones += [
            *map(clarabel.SecondOrderConeT, sizes.second_order),
            *map(clarabel.PSDTriangleConeT, sizes.semidefinite),
        ]
        cones += [clarabel.ExponentialConeT()] * sizes.exponential
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.max_iter, settings.max_threads = False, min(self.max_iterations, 200), 1
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = self.tolerance
        settings.iterative_refinement_enable = settings.equilibrate_enable = self.tolerance < 1e-7
        settings.presolve_enable = settings.chordal_decomposition_enable = False
        solver = None

        def solve(data: _Matrices) -> tuple[Any, Any, Status]:
            nonlocal solver
            # Setting up costs as much as solving, but its equilibration suits only the data that it saw.
            if solver is None or settings.equilibrate_enable:
                solver = clarabel.DefaultSolver(*data, cones, settings)
            else:
                solver.update(P=data[0].data.tolist(), q=data[1].tolist(), A=data[2].data.tolist(), b=data[3].tolist())
            result = solver.solve()
            status = str(result.status)
            return result.x, result.z, _cause("PrimalInfeasible" in status, "DualInfeasible" in status)

        return solve

    def _scs(self, sizes: ConeSizes, data: _Matrices) -> tuple[Any, Any, Status]:
        hessian, c, matrix, b = data
        if not len(b):
            return np.nan, 0.0, Status.NOT_CONVERGED
        order = sizes.lower_triangle_order()
        cones = {"z": sizes.zero, "l": sizes.nonnegative, "q": list(sizes.second_order), "s": list(sizes.semidefinite)}
        settings = {
            "verbose": False,
            "eps_abs": self.tolerance,
            "eps_rel": self.tolerance,
            "max_iters": self.max_iterations,
        }
        problem = {"P": hessian, "c": c, "A": matrix[order], "b": b[order]}
        result = scs.solve(problem, cones | {"ep": sizes.exponential}, **settings)
        status = result["info"]["status"]
        return result["x"], result["y"][np.argsort(order)], _cause("infeasible" in status, "unbounded" in status)


def _cause(infeasible: bool, unbounded: bool) -> Status:
    return Status.INFEASIBLE if infeasible else Status.UNBOUNDED if unbounded else Status.NOT_CONVERGED


class _SharedPattern:
    """Each of a batch of dense matrices in turn, in one sparse matrix whose values are overwritten."""

    def __init__(self, matrices: Array) -> None:
        used = (matrices != 0).any(axis=0)
        self._matrices, self._places = matrices, np.nonzero(used.T)[::-1]
        self._sparse = sparse.csc_matrix(used, dtype=float)

    def __getitem__(self, sample: int) -> Any:
        self._sparse.data = self._matrices[sample][self._places]
        return self._sparse
