"""Looks for a point that meets the constraints, by the Levenberg-Marquardt method on their squared violations.

It gives a solver that is stuck a better start, and tells a problem that is infeasible from one that is only hard.
"""

from functools import partial

import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import NodeProblem
from karush.plugins.nodes.kkt import tolerances as tol
from karush.plugins.nodes.kkt.sparse_smooth.searching import (
    LocalModel,
    Search,
    measure_violations,
    run_searches,
    search_in_even_units,
)

_MAX_STEPS = 60
_MAX_SET_CHANGES = 5
_ACCURATE_STEP = 1e-6
_FIRST_DAMPING = 1e-4
_DAMPING_FACTOR = 4.0
_STATIONARY = 1e-6
"""Violations are least where their gradient is below this share of them. The rows have unit size."""
_STALLED = 1e-9
"""Or where a step lowers their square by less than this share, as happens where the constraints are curved."""


def minimize_violations(problem: NodeProblem, starts: Array) -> tuple[Array, Array]:
    """The points that were reached, and the mask of those that are a local minimum of a violation that remains."""
    search = partial(reduce_violations, problem.equalities)
    searches = [search_in_even_units(search, u, problem.constraints, problem.equalities) for u in starts]
    points, is_stuck = zip(*run_searches(problem, searches), strict=True)
    return np.stack(points)[:, : starts.shape[1]], np.array(is_stuck, bool)


def reduce_violations(equalities: int, u: Array, model: LocalModel) -> Search[tuple[Array, bool]]:
    """The search of one sample."""
    no_multipliers = np.zeros(len(model.constraints))
    violations = measure_violations(model.constraints, equalities)
    damping = _FIRST_DAMPING
    is_stuck = False
    for _ in range(_MAX_STEPS):
        largest = np.abs(violations).max(initial=0)
        if largest <= tol.KKT_TOLERANCE * max(np.abs(u).max(), 1):
            return np.concatenate([u, no_multipliers]), False
        is_stuck = is_stuck or np.abs(model.weigh_constraints(violations)).max() <= _STATIONARY * largest
        if is_stuck:
            break
        trial = u + _damped_step(model, equalities, damping)
        trial_model = yield np.concatenate([trial, no_multipliers])
        trial_violations = measure_violations(trial_model.constraints, equalities)
        decrease = 1 - (trial_violations @ trial_violations) / (violations @ violations)
        if trial_model.is_finite() and decrease >= 0:
            u = trial
            model = trial_model
            violations = trial_violations
            damping /= _DAMPING_FACTOR
            is_stuck = decrease < _STALLED
        else:
            damping *= _DAMPING_FACTOR
    return np.concatenate([u, no_multipliers]), bool(is_stuck)


def _damped_step(model: LocalModel, equalities: int, damping: float) -> Array:
    """The d of [[damping, Jᵀ], [J, -1]] (d, r) = (0, -c), over the equalities and the rows that c + J d breaks."""
    pattern = model.pattern
    size = pattern.variables
    entries = model.entries.copy()
    entries[pattern.hessian_entries] = 0
    system = model._replace(entries=entries).load(np.where(np.arange(pattern.unknowns) < size, damping, -1.0))
    right = np.concatenate([np.zeros(size), -model.constraints])
    always_kept = np.arange(pattern.unknowns) < size + equalities
    kept = always_kept | (right < 0)
    for _ in range(_MAX_SET_CHANGES):
        system.factor(kept)
        found = system.refine(np.zeros(pattern.unknowns), right, _ACCURATE_STEP)
        is_broken = np.where(kept, found.z, found.values) > 0
        if np.array_equal(kept, always_kept | is_broken):
            break
        kept = always_kept | is_broken
    return found.z[:size]
