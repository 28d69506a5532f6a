"""PIQP, a proximal interior-point solver for sparse QPs: Schwan, Jiang, Kuhn and Jones (2023).

Setting it up analyses the pattern, so one instance is kept for each pattern, and later samples only update its numbers.
"""

import threading
import time
from functools import lru_cache

import attrs
import numpy as np
import piqp
from scipy import sparse

from karush.core.arrays import Array
from karush.core.errors import check_count, check_positive
from karush.core.node import Status
from karush.core.node_solver import Attempt, NodeSolver, Pattern, SparseProblem

_NO_LIMIT = 1e18
"""A limit this large stands for none, as 1e20 often does. It would ruin the first interior point."""
_CAUSES = {piqp.PIQP_PRIMAL_INFEASIBLE: Status.INFEASIBLE, piqp.PIQP_DUAL_INFEASIBLE: Status.UNBOUNDED}
_PATTERNS_KEPT = 8
_SIZE_OF_U = 64.0
"""What `normalize` aims at, and its square for the gradient. At 1, PIQP stalls more often on degenerate LPs."""


@attrs.frozen
class PIQP(NodeSolver):
    """For convex QPs and LPs of any size. `normalize` first brings the limits and the objective to a standard size."""

    tolerance: float = attrs.field(default=1e-8, validator=lambda _, field, value: check_positive(field.name, value))
    max_iterations: int = attrs.field(default=250, validator=lambda _, field, value: check_count(field.name, value))
    normalize: bool = True

    takes_sparse = True

    def supports(self, problem: object) -> bool:
        return isinstance(problem, SparseProblem)

    def solve(self, problem: SparseProblem) -> Attempt:
        value = np.full(problem.linear.shape, np.nan)
        multipliers = np.zeros(problem.limits.shape)
        causes = np.full(len(value), Status.NOT_CONVERGED)
        limits = np.where(problem.limits < _NO_LIMIT, problem.limits, np.inf)
        limits[:, : problem.equalities] = problem.limits[:, : problem.equalities]
        if self.normalize:
            size, slope = _typical_sizes(problem, limits)
        else:
            size = slope = np.ones(len(value))

        patterns = problem.hessian_pattern, problem.jacobian_pattern
        instance = _instance(*patterns, problem.equalities, threading.get_ident())
        instance.set_tolerance(self.tolerance)
        for sample in range(len(value)):
            if time.monotonic() >= problem.deadline:
                break
            instance.load(
                problem.hessian[sample % len(problem.hessian)] * (size[sample] / slope[sample]),
                problem.linear[sample] / slope[sample],
                problem.jacobian[sample % len(problem.jacobian)],
                limits[sample] / size[sample],
            )
            causes[sample] = instance.solve(self.max_iterations, problem.deadline, value[sample], multipliers[sample])
        return Attempt(value * size[:, None], multipliers * slope[:, None], causes)


def _typical_sizes(problem: SparseProblem, limits: Array) -> tuple[Array, Array]:
    """Units for each sample's u and for its gradient, from guesses at their sizes."""
    curvature = np.abs(problem.hessian).max(axis=1, initial=0)
    steepest = np.abs(problem.linear).max(axis=1)
    counts = np.isfinite(limits) & (limits != 0)
    log_sum = np.log(np.abs(limits), where=counts, out=np.zeros(limits.shape)).sum(axis=1)
    by_limits = np.exp(log_sum / np.maximum(counts.sum(axis=1), 1))
    has_free_minimum = (curvature > 0) & (steepest > 0)
    by_objective = np.divide(steepest, curvature, where=has_free_minimum, out=np.ones(len(limits)))
    size = np.where(counts.any(axis=1), by_limits, by_objective)
    slope = np.maximum(curvature * size, steepest)
    slope = np.where(slope > 0, slope, 1)
    return _nearest_power_of_16(size) / _SIZE_OF_U, _nearest_power_of_16(slope) / _SIZE_OF_U**2


def _nearest_power_of_16(sizes: Array) -> Array:
    """Similar samples get the same unit, and so still share their Hessian."""
    powers: Array = np.exp2(4 * np.round(np.log2(sizes) / 4))
    return powers


class _Block:
    """Some of a pattern's entries, as the compressed matrix that PIQP takes."""

    def __init__(self, pattern: Pattern, entries: Array, rows: Array, height: int) -> None:
        """`entries` are the indices of those to keep, and `rows` their rows in the block."""
        columns = pattern.columns[entries]
        order = np.lexsort((rows, columns))
        width = pattern.shape[1]
        starts = np.searchsorted(columns[order], np.arange(width + 1))
        self.entries = entries[order]
        self.matrix = sparse.csc_matrix((np.full(len(order), np.nan), rows[order], starts), (height, width))

    def assign(self, values: Array) -> bool:
        """Set the block's own entries, and say whether any changed."""
        has_changed = not np.array_equal(values, self.matrix.data)
        self.matrix.data = values
        return has_changed


class _Instance:
    """PIQP for one pattern. Inequalities on a single variable become its bounds, which cost it far less."""

    def __init__(self, hessian: Pattern, jacobian: Pattern, equalities: int) -> None:
        constraints, self._variables = jacobian.shape
        self._equalities = equalities
        is_inequality = np.arange(constraints) >= equalities
        is_bound = is_inequality & (np.bincount(jacobian.rows, minlength=constraints) == 1)
        (self._general_rows,) = (is_inequality & ~is_bound).nonzero()
        (self._bound_entries,) = is_bound[jacobian.rows].nonzero()
        self._bound_rows = jacobian.rows[self._bound_entries]
        self._bounded = jacobian.columns[self._bound_entries]

        (upper,) = (hessian.rows <= hessian.columns).nonzero()
        (in_a,) = (jacobian.rows < equalities).nonzero()
        (in_g,) = (is_inequality & ~is_bound)[jacobian.rows].nonzero()
        rows_in_g = np.searchsorted(self._general_rows, jacobian.rows[in_g])
        self._P = _Block(hessian, upper, hessian.rows[upper], self._variables)
        self._A = _Block(jacobian, in_a, jacobian.rows[in_a], equalities)
        self._G = _Block(jacobian, in_g, rows_in_g, len(self._general_rows))
        self._solver = piqp.SparseSolver()
        self._is_set_up = False
        self._seconds_per_iteration = 0.0

    def set_tolerance(self, tolerance: float) -> None:
        settings = self._solver.settings
        settings.eps_abs = settings.eps_duality_gap_abs = tolerance
        settings.eps_rel = settings.eps_duality_gap_rel = tolerance / 10
        # At their default of 1e-4, it gives up on some feasible problems.
        settings.eps_primal_inf = settings.eps_dual_inf = tolerance

    def load(self, hessian: Array, linear: Array, jacobian: Array, limits: Array) -> None:
        """Make one sample the problem to solve."""
        h = limits[self._general_rows]
        is_off = h == np.inf
        g_values = jacobian[self._G.entries]
        if is_off.any():  # Such a row becomes 0 <= 1.
            g_values[is_off[self._G.matrix.indices]] = 0
            h[is_off] = 1
        blocks = {
            "P": (self._P, hessian[self._P.entries]),
            "A": (self._A, jacobian[self._A.entries]),
            "G": (self._G, g_values),
        }
        matrices = {}
        for name, (block, values) in blocks.items():
            if block.assign(values) or not self._is_set_up:
                matrices[name] = block.matrix
        lower, upper = self._tightest_bounds(jacobian[self._bound_entries], limits[self._bound_rows])
        load = self._solver.update if self._is_set_up else self._solver.setup
        no_lower_limits = np.full(len(h), -np.inf)
        load(c=linear, b=limits[: self._equalities], h_l=no_lower_limits, h_u=h, x_l=lower, x_u=upper, **matrices)
        self._is_set_up = True

    def _tightest_bounds(self, slopes: Array, limits: Array) -> Array:
        """The lower and the upper bounds. It notes the row that gives each, which will get the multiplier."""
        self._slope_sizes = np.abs(slopes)
        self._sides = self._bounded + np.where(slopes > 0, self._variables, 0)
        distances = np.where(slopes != 0, limits / self._slope_sizes, np.inf)
        bounds = np.full(2 * self._variables, np.inf)
        np.minimum.at(bounds, self._sides, distances)
        self._is_tightest = (distances == bounds[self._sides]) & (distances < np.inf)
        bounds[: self._variables] *= -1
        return bounds.reshape(2, -1)

    def solve(self, max_iterations: int, deadline: float, u: Array, multipliers: Array) -> Status:
        """Fill in `u` and `multipliers`, and return the cause that PIQP blames, as `Attempt.causes` has it."""
        if deadline < np.inf:  # PIQP has no clock, so the time is turned into iterations.
            if not self._seconds_per_iteration:
                self._run(1)
            affordable = (deadline - time.monotonic()) / self._seconds_per_iteration
            max_iterations = int(np.clip(affordable, 1, max_iterations))
        cause = self._run(max_iterations)
        result = self._solver.result
        u[:] = result.x
        multipliers[: self._equalities] = result.y
        multipliers[self._general_rows] = result.z_u
        ties = np.bincount(self._sides, self._is_tightest)[self._sides]
        of_bounds = np.concatenate([result.z_bl, result.z_bu])[self._sides]
        multipliers[self._bound_rows] = np.where(self._is_tightest, of_bounds / (ties * self._slope_sizes), 0)
        return cause

    def _run(self, max_iterations: int) -> Status:
        self._solver.settings.max_iter = max_iterations
        began = time.perf_counter()
        status = self._solver.solve()
        # Finding the first point costs as much as an iteration.
        self._seconds_per_iteration = (time.perf_counter() - began) / (self._solver.result.info.iter + 1)
        return _CAUSES.get(status, Status.NOT_CONVERGED)


@lru_cache(_PATTERNS_KEPT)
def _instance(hessian: Pattern, jacobian: Pattern, equalities: int, thread: int) -> _Instance:
    """An instance holds the state of a solve, so each `thread` has its own."""
    return _Instance(hessian, jacobian, equalities)
