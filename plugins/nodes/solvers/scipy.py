"""SciPy's optimisers, one sample at a time."""

import warnings
from typing import Any

import attrs
import numpy as np
from scipy import optimize

from karush.core.arrays import Array
from karush.core.errors import check_choice, check_count
from karush.core.node_solver import Attempt, Expansion, NodeProblem, NodeSolver

_RESTARTS = 3


@attrs.frozen
class SciPy(NodeSolver):
    """`scipy.optimize.minimize` with exact gradients, by the method "SLSQP" or "trust-constr"."""

    method: str = attrs.field(
        default="SLSQP", validator=lambda _, __, name: check_choice("method", name, ("SLSQP", "trust-constr"))
    )
    max_iterations: int = attrs.field(default=500, validator=lambda _, field, value: check_count(field.name, value))

    def solve(self, problem: NodeProblem) -> Attempt:
        samples = np.arange(len(problem.start))[:, None]
        return Attempt(np.stack([self._minimize(Sample(problem.take(sample))) for sample in samples]))

    def _minimize(self, sample: "Sample") -> Array:
        """SciPy's tolerances are absolute, so the functions are rescaled, and again wherever it stops."""
        u: Array = sample.problem.start[0]
        budget = self.max_iterations
        for _ in range(_RESTARTS):
            result = self._run(sample, u, budget)
            u, budget = result.x, budget - result.nit
            if budget <= 0 or result.nit <= 2:
                break
        return u

    def _run(self, sample: "Sample", start: Array, budget: int) -> Any:
        problem, first = sample.problem, sample.at(start)
        curvature = np.abs(first.hessian).max() * np.abs(start).max()
        scale = max(np.abs(first.gradient).max(), 1e-3 * curvature) or 1.0
        scales = sample.constraint_scales(start)

        def constraint(rows: slice, lower: float) -> Any:
            return optimize.NonlinearConstraint(
                lambda u: (sample.at(u).constraints[0] / scales)[rows],
                lower,
                0,
                lambda u: (sample.at(u).jacobian[0] / scales[:, None])[rows],
            )

        def objective(u: Array) -> tuple[float, Array]:
            value, gradient = sample.at(u).objective[0] / scale, sample.at(u).gradient[0] / scale
            return (value, gradient) if np.isfinite(value + gradient.sum()) else (np.inf, np.zeros_like(u))

        kinds = (slice(problem.equalities), 0.0), (slice(problem.equalities, None), -np.inf)
        constraints = [constraint(rows, lower) for rows, lower in kinds if len(scales[rows])]
        bounds = optimize.Bounds(*np.broadcast_arrays(problem.lower[0], problem.upper[0], start)[:2])
        settings = {"method": self.method, "jac": True, "tol": 1e-13, "options": {"maxiter": budget}}
        with warnings.catch_warnings(action="ignore"):
            try:
                return optimize.minimize(objective, start, bounds=bounds, constraints=constraints, **settings)
            except ValueError:  # Crossed bounds, or a start at which nothing is finite.
                return optimize.OptimizeResult(x=start, nit=0)


@attrs.frozen
class Sample:
    """A problem of one sample, as a function of a vector."""

    problem: NodeProblem

    def at(self, u: Array) -> Expansion:
        return self.problem.expand(u[None], self.problem.no_multipliers())

    def constraint_scales(self, u: Array) -> Array:
        lengths = np.linalg.norm(self.at(u).jacobian[0], axis=1)
        scales: Array = np.where(np.isfinite(lengths) & (lengths > 0), lengths, 1.0)
        return scales
