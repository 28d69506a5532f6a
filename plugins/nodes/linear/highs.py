"""One HiGHS model that is kept from solve to solve, so that the simplex method starts from the last basis.

Huangfu and Hall, "Parallelizing the dual revised simplex method" (2018). Its tolerances are absolute, so the rows, the
variables and the costs are scaled to a size of about 1.
"""

import highspy
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.node import Status
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE
from karush.plugins.nodes.linear.program import SOLVER_MARGIN, Constraints, Limits, Vertex, variable_units

_Option = bool | int | float | str

_EXACT: dict[str, _Option] = {
    "output_flag": False,
    "dual_feasibility_tolerance": SOLVER_MARGIN * KKT_TOLERANCE,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": KKT_TOLERANCE,
    # By default HiGHS reads 1e20 as infinity, refuses entries above 1e15 and drops those below 1e-9.
    "infinite_cost": np.inf,
    "infinite_bound": np.inf,
    "large_matrix_value": np.inf,
    "small_matrix_value": 1e-12,
}
_WARM: dict[str, _Option] = {
    # After a change of costs the last basis is still feasible, which suits the primal method. Presolve would drop the
    # basis, and setting up steepest-edge weights or a perturbation costs more than the few pivots that remain.
    "presolve": "off",
    "simplex_strategy": 4,
    "simplex_primal_edge_weight_strategy": 0,
    "primal_simplex_bound_perturbation_multiplier": 0.0,
}
_PIVOTS_PER_UNKNOWN = 20
"""A warm solve that takes more is stalling, and is left to a cold one."""
_STATUSES = {
    highspy.HighsModelStatus.kOptimal: Status.OPTIMAL,
    highspy.HighsModelStatus.kInfeasible: Status.INFEASIBLE,
    highspy.HighsModelStatus.kUnbounded: Status.UNBOUNDED,
}


class HighsModel:
    """The constraints in HiGHS, with continuous variables unless `max_nodes` is given to search for integer ones."""

    def __init__(self, constraints: Constraints, *, warm: bool, max_nodes: int | None = None) -> None:
        rows, size = constraints.matrix.shape
        self._constraints = constraints
        self._columns = np.arange(size, dtype=np.int32)
        self._limits = Limits(np.full(rows, np.nan), np.zeros(size), np.zeros(size))
        self._unit = 1.0
        options = _EXACT | {"primal_feasibility_tolerance": SOLVER_MARGIN * constraints.tolerance}
        if max_nodes is not None:
            options |= {"mip_max_nodes": max_nodes, "mip_feasibility_tolerance": constraints.tolerance}
        elif warm:
            options |= _WARM | {"simplex_iteration_limit": _PIVOTS_PER_UNKNOWN * (rows + size)}
        self._highs = highspy.Highs()
        for name, value in options.items():
            self._highs.setOptionValue(name, value)

        matrix = sparse.csr_array(sparse.diags_array(1 / constraints.row_sizes) @ constraints.matrix)
        self._has_entries = matrix.nnz > 0
        self._highs.addVars(size, self._limits.lower, self._limits.upper)
        self._highs.addRows(
            rows, np.zeros(rows), np.zeros(rows), matrix.nnz, matrix.indptr, matrix.indices, matrix.data
        )
        if max_nodes is not None:
            self._highs.changeColsIntegrality(size, self._columns, constraints.integer.astype(np.uint8))

    def set_limits(self, limits: Limits) -> None:
        """Change the right sides and the bounds to those of one sample."""
        if all(map(np.array_equal, limits, self._limits)):
            return
        unit = float(variable_units(self._constraints, limits))
        right = limits.right / (self._constraints.row_sizes * unit)
        for row in np.flatnonzero((limits.right != self._limits.right) | (unit != self._unit)):
            lower = right[row] if row < self._constraints.equalities else -np.inf
            self._highs.changeRowBounds(row, lower, right[row])
        self._highs.changeColsBounds(len(self._columns), self._columns, limits.lower / unit, limits.upper / unit)
        self._limits = Limits(*map(np.copy, limits))
        self._unit = unit

    def solve(self, cost: Array) -> Status:
        """For a cost of about unit size."""
        self._highs.changeColsCost(len(cost), self._columns, cost)
        self._highs.run()
        status = self._highs.getModelStatus()
        if status == highspy.HighsModelStatus.kUnboundedOrInfeasible and cost.any():
            # With no cost, only one of the two remains possible.
            feasibility = self.solve(np.zeros_like(cost))
            return Status.UNBOUNDED if feasibility == Status.OPTIMAL else feasibility
        return _STATUSES.get(status, Status.NOT_CONVERGED)

    def value(self) -> Array:
        """The answer of an integer model."""
        u: Array = np.array(self._highs.getSolution().col_value) * self._unit
        return u

    def vertex(self) -> Vertex:
        """The answer of a continuous model."""
        solution = self._highs.getSolution()
        rows, size = self._constraints.matrix.shape
        in_basis = np.zeros(size + rows, bool)
        if self._has_entries:
            # HiGHS numbers the slack of row i as -1 - i.
            _, basic = self._highs.getBasicVariables()
            in_basis[np.where(basic >= 0, basic, size - 1 - basic)] = True
        else:
            in_basis[size:] = True
        multipliers = np.array(solution.row_dual) / -self._constraints.row_sizes
        return Vertex(np.array(solution.col_value) * self._unit, multipliers, in_basis)
