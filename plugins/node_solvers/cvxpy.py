"""The conic solvers that come with cvxpy, called directly so that no sample pays for compiling the problem."""

from typing import Any

import attrs
import clarabel
import numpy as np
import scs
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import check_choice, check_count
from karush.core.node import Status
from karush.plugins.node_solvers.base import Attempt, NodeProblem, NodeSolver
from karush.plugins.node_solvers.compiled import on_all_cores
from karush.plugins.node_solvers.conic import ConeProblem, ConeSizes

_Matrices = tuple[Any, Array, Any, Array]


@attrs.frozen
class CVXPY(NodeSolver):
    """For `Convex` and `QP` nodes. The method is "clarabel", an interior-point solver, or "scs", a first-order one."""

    method: str = attrs.field(
        default="clarabel", validator=lambda _, __, name: check_choice("method", name, ("clarabel", "scs"))
    )
    max_iterations: int = attrs.field(default=20_000, validator=lambda _, field, value: check_count(field.name, value))

    def supports(self, problem: object) -> bool:
        return isinstance(problem, ConeProblem) or (isinstance(problem, NodeProblem) and problem.quadratic)

    def solve(self, problem: ConeProblem | NodeProblem) -> Attempt:
        conic = ConeProblem.of_quadratic(problem) if isinstance(problem, NodeProblem) else problem
        weight, lengths = conic.units()
        scaled = np.triu(conic.P) / weight[..., None], conic.c / weight, conic.A / lengths[..., None], conic.b / lengths
        finite = np.isfinite(sum(x.reshape(len(x), -1).sum(axis=1) for x in scaled))
        x, y, causes = np.full_like(conic.c, np.nan), np.zeros_like(conic.b), np.full(len(finite), Status.NOT_FINITE)
        method = self._clarabel if self.method == "clarabel" else self._scs

        def solve_range(first: int, last: int) -> None:
            hessians, matrices = _SharedPattern(scaled[0]), _SharedPattern(scaled[2])
            for s in np.flatnonzero(finite[first:last]) + first:
                x[s], y[s], verdict = method((hessians[s], scaled[1][s], matrices[s], scaled[3][s]), conic.cones)
                causes[s] = verdict

        on_all_cores(solve_range, len(x), 200_000 + 100 * conic.A[0].size)
        return Attempt(x, y * weight / lengths, causes)

    def _clarabel(self, data: _Matrices, sizes: ConeSizes) -> tuple[Any, Any, Status]:
        cones = [clarabel.ZeroConeT(sizes.zero), clarabel.NonnegativeConeT(sizes.nonnegative)]
        cones += [
            *map(clarabel.SecondOrderConeT, sizes.second_order),
            *map(clarabel.PSDTriangleConeT, sizes.semidefinite),
        ]
        cones += [clarabel.ExponentialConeT()] * sizes.exponential
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.max_iter, settings.max_threads = False, min(self.max_iterations, 200), 1
        result = clarabel.DefaultSolver(*data, cones, settings).solve()
        status = str(result.status)
        return result.x, result.z, _cause("PrimalInfeasible" in status, "DualInfeasible" in status)

    def _scs(self, data: _Matrices, sizes: ConeSizes) -> tuple[Any, Any, Status]:
        hessian, c, matrix, b = data
        if not len(b):
            return np.nan, 0.0, Status.NOT_CONVERGED
        order = sizes.lower_triangle_order()
        cones = {"z": sizes.zero, "l": sizes.nonnegative, "q": list(sizes.second_order), "s": list(sizes.semidefinite)}
        settings = {"verbose": False, "eps_abs": 1e-9, "eps_rel": 1e-9, "max_iters": self.max_iterations}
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
