"""DAQP, a dual active-set solver for dense QPs: Arnström, Bemporad and Axehill (2022)."""

import attrs
import daqp
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import check_count
from karush.core.node_solver import Attempt, Expansion, NodeProblem, NodeSolver
from karush.toolkit.jit.kernels import run_on_all_cores

# DAQP's codes for the kind of a row, and for no limit.
_INEQUALITY = 0
_EQUALITY = 5
_NO_LOWER_LIMIT = -1e30

_FEASIBILITY_TOLERANCE = 1e-10
_PROXIMAL_IF_SINGULAR = -1e-6
"""A negative weight asks for proximal steps only where the Hessian needs them."""


@attrs.frozen
class DAQP(NodeSolver):
    """For quadratic problems. It treats LPs and singular Hessians by proximal steps."""

    max_iterations: int = attrs.field(default=10_000, validator=lambda _, field, value: check_count(field.name, value))

    def supports(self, problem: object) -> bool:
        return isinstance(problem, NodeProblem) and problem.quadratic

    def solve(self, problem: NodeProblem) -> Attempt:
        value = np.zeros_like(problem.start)
        multipliers = problem.no_multipliers()
        at_zero = problem.expand(value.copy(), multipliers.copy())
        kinds = np.full(problem.constraints, _INEQUALITY, np.intc)
        kinds[: problem.equalities] = _EQUALITY

        def solve_range(first: int, last: int) -> None:
            for sample in range(first, last):
                value[sample], multipliers[sample] = self._solve_one(at_zero.take(np.array([sample])), kinds)

        samples, size = value.shape
        run_on_all_cores(solve_range, samples, size**2 * (size + problem.constraints))
        return Attempt(value, multipliers)

    def _solve_one(self, at_zero: Expansion, kinds: Array) -> tuple[Array | float, Array | float]:
        """u and the multipliers, or NaN and zero if there is no answer."""
        _, gradient, values, jacobian, hessian = (array[0] for array in at_zero.arrays)
        if not all(np.isfinite(array).all() for array in (gradient, values, jacobian, hessian)):
            return np.nan, 0.0
        # DAQP's tolerances are absolute, so it gets an objective and constraints of unit size.
        scale = max(np.abs(hessian).max(), np.abs(gradient).max()) or 1.0
        lengths = np.linalg.norm(jacobian, axis=1)
        lengths[lengths == 0] = 1
        upper = -values / lengths
        lower = np.where(kinds == _EQUALITY, upper, _NO_LOWER_LIMIT)
        u, _, exit_flag, details = daqp.solve(
            hessian / scale,
            gradient / scale,
            jacobian / lengths[:, None],
            upper,
            lower,
            kinds.copy(),
            iter_limit=self.max_iterations,
            primal_tol=_FEASIBILITY_TOLERANCE,
            eps_prox=_PROXIMAL_IF_SINGULAR,
        )
        if exit_flag <= 0:
            return np.nan, 0.0
        return u, details["lam"] * scale / lengths
