"""DAQP, a dual active-set solver for dense QPs: Arnström, Bemporad and Axehill (2022)."""

import attrs
import daqp
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import check_count
from karush.core.node_solver import Attempt, Expansion, NodeProblem, NodeSolver
from karush.toolkit.jit.kernels import on_all_cores

_EQUALITY = 5


@attrs.frozen
class DAQP(NodeSolver):
    """For quadratic problems. It treats LPs and singular Hessians by proximal steps."""

    max_iterations: int = attrs.field(default=10_000, validator=lambda _, field, value: check_count(field.name, value))

    def supports(self, problem: object) -> bool:
        return isinstance(problem, NodeProblem) and problem.quadratic

    def solve(self, problem: NodeProblem) -> Attempt:
        value, multipliers = np.zeros_like(problem.start), problem.no_multipliers()
        expansion = problem.expand(value.copy(), multipliers.copy())
        kinds = np.where(np.arange(problem.constraints) < problem.equalities, _EQUALITY, 0).astype(np.intc)

        def solve_range(first: int, last: int) -> None:
            for sample in range(first, last):
                value[sample], multipliers[sample] = self._solve_one(expansion.take(np.array([sample])), kinds)

        on_all_cores(solve_range, len(value), value.shape[1] ** 2 * (value.shape[1] + problem.constraints))
        return Attempt(value, multipliers)

    def _solve_one(self, expansion: Expansion, kinds: Array) -> tuple[Array | float, Array | float]:
        _, gradient, values, jacobian, hessian = (array[0] for array in expansion.arrays)
        if not all(np.isfinite(array).all() for array in (gradient, values, jacobian, hessian)):
            return np.nan, 0.0
        # DAQP's tolerances are absolute, so it gets an objective and constraints of unit size.
        scale = max(np.abs(hessian).max(), np.abs(gradient).max()) or 1.0
        lengths = np.linalg.norm(jacobian, axis=1)
        lengths[lengths == 0] = 1
        upper = -values / lengths
        rows = jacobian / lengths[:, None], upper, np.where(kinds == _EQUALITY, upper, -1e30), kinds.copy()
        settings = {"iter_limit": self.max_iterations, "primal_tol": 1e-10, "eps_prox": -1e-6}
        u, _, flag, details = daqp.solve(hessian / scale, gradient / scale, *rows, **settings)
        return (u, details["lam"] * scale / lengths) if flag > 0 else (np.nan, 0.0)
