"""SciPy's optimisers, one sample at a time.

Their tolerances are absolute, so the objective and each constraint are rescaled at the start, and again wherever the
optimiser stops.
"""

import warnings

import attrs
import numpy as np
from scipy import optimize

from karush.core.arrays import Array
from karush.core.errors import check_choice, check_count
from karush.core.node_solver import Attempt, Expansion, NodeProblem, NodeSolver

_MAX_RUNS = 3
_SETTLED_ITERATIONS = 2
"""A run this short began at the answer."""
_TOLERANCE = 1e-13
_LEAST_SLOPE = 1e-3
"""As a share of the curvature times u. At a stationary start, only the curvature shows the objective's size."""


@attrs.frozen
class SciPy(NodeSolver):
    """`scipy.optimize.minimize` with exact gradients, by the method "SLSQP" or "trust-constr"."""

    method: str = attrs.field(
        default="SLSQP", validator=lambda _, __, name: check_choice("method", name, ("SLSQP", "trust-constr"))
    )
    max_iterations: int = attrs.field(default=500, validator=lambda _, field, value: check_count(field.name, value))

    def solve(self, problem: NodeProblem) -> Attempt:
        samples = (Sample(problem.take(np.array([index]))) for index in range(len(problem.start)))
        return Attempt(np.stack([self._minimize(sample) for sample in samples]))

    def _minimize(self, sample: "Sample") -> Array:
        u: Array = sample.problem.start[0]
        budget = self.max_iterations
        for _ in range(_MAX_RUNS):
            result = self._run(sample, u, budget)
            u = result.x
            budget -= result.nit
            if budget <= 0 or result.nit <= _SETTLED_ITERATIONS:
                break
        return u

    def _run(self, sample: "Sample", start: Array, budget: int) -> optimize.OptimizeResult:
        problem = sample.problem
        at_start = sample.at(start)
        curvature = np.abs(at_start.hessian).max() * np.abs(start).max()
        scale = max(np.abs(at_start.gradient).max(), _LEAST_SLOPE * curvature) or 1.0
        scales = sample.constraint_scales(start)

        def objective(u: Array) -> tuple[float, Array]:
            value = sample.at(u).objective[0] / scale
            gradient = sample.at(u).gradient[0] / scale
            return (value, gradient) if np.isfinite(value + gradient.sum()) else (np.inf, np.zeros_like(u))

        def constraint(rows: slice, lower: float) -> optimize.NonlinearConstraint:
            return optimize.NonlinearConstraint(
                lambda u: (sample.at(u).constraints[0] / scales)[rows],
                lb=lower,
                ub=0,
                jac=lambda u: (sample.at(u).jacobian[0] / scales[:, None])[rows],
            )

        constraints = []
        if problem.equalities:
            constraints.append(constraint(slice(problem.equalities), lower=0.0))
        if problem.constraints > problem.equalities:
            constraints.append(constraint(slice(problem.equalities, None), lower=-np.inf))
        lower, upper, _ = np.broadcast_arrays(problem.lower[0], problem.upper[0], start)
        with warnings.catch_warnings(action="ignore"):
            try:
                return optimize.minimize(
                    objective,
                    start,
                    method=self.method,
                    jac=True,
                    bounds=optimize.Bounds(lower, upper),
                    constraints=constraints,
                    tol=_TOLERANCE,
                    options={"maxiter": budget},
                )
            except ValueError:  # Crossed bounds, or a start at which nothing is finite.
                return optimize.OptimizeResult(x=start, nit=0)


@attrs.frozen
class Sample:
    """A problem of one sample, as a function of a vector."""

    problem: NodeProblem

    def at(self, u: Array) -> Expansion:
        return self.problem.expand(u[None], self.problem.no_multipliers())

    def constraint_scales(self, u: Array) -> Array:
        """The length of each constraint's gradient, or 1 where that is of no use."""
        lengths = np.linalg.norm(self.at(u).jacobian[0], axis=1)
        scales: Array = np.where(np.isfinite(lengths) & (lengths > 0), lengths, 1.0)
        return scales
