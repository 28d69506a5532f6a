"""One iteration of sequential quadratic programming, for each sample: Nocedal and Wright (2006), chapter 18.

Samples advance independently, so one may be backtracking while another takes a new step. A full step that curved
constraints make worse gets one more step to redeem itself (the watchdog), which keeps convergence quadratic.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import Expansion
from karush.plugins.nodes.kkt.dense import (
    add_multiple,
    clear,
    dot,
    inverse_cholesky,
    max_abs,
    max_abs_diagonal,
    set_multiple,
)
from karush.plugins.nodes.kkt.residual import gradient_share, kkt_residual
from karush.plugins.nodes.solvers import active_set
from karush.plugins.nodes.solvers.line_search import (
    DONE,
    ESTIMATE,
    FULL_STEP,
    PROGRESS,
    START,
    WATCHDOG,
    LineSearch,
    LocalProblem,
    SearchProgress,
    accept,
    backtrack,
    begin,
    improves,
    violation,
)
from karush.toolkit.jit.kernels import inner, kernel, run_on_all_cores

_WATCHDOG_VIOLATION = 1e-6
"""A full step is blamed on curved constraints if it violates them by this share of the predicted decrease."""
_LEAST_CURVATURE = 1e-12
"""A pivot below this share of the Hessian's largest diagonal entry is no curvature."""
_PENALTY_WEIGHTS = (1.0, 0.0, 1e3, 1.0)
"""The penalties to try on the active rows, in units of the curvature. The last stays if a shift is needed too."""
_SMALLEST_SHIFT = 1e-8
"""In units of the curvature."""
_ESTIMATE_STEP = 1e-3
"""The length of the step that estimates the multipliers, relative to u."""


class Iterates(NamedTuple):
    """The fields of `LineSearch` and the progress, with a row for each sample. `trial` is where to expand next."""

    trial: Array
    accepted: Array
    step: Array
    weights: Array
    progress: Array


class Stopping(NamedTuple):
    """A sample is done when its residual meets the goal, after at least this many steps."""

    goal: float
    fewest_steps: int


class _ExpandedBatch(NamedTuple):
    """An `Expansion` as a kernel takes it, with the index in `Iterates` of each row."""

    samples: Array
    objective: Array
    gradient: Array
    constraints: Array
    jacobian: Array
    hessian: Array
    equalities: int


class _Scratch(NamedTuple):
    """One thread's memory."""

    gradient_terms: Array
    scales: Array
    penalties: Array
    step: Array
    whitening: Array
    zero_hessian: Array
    for_residual: Array


def first_iterates(u: Array, multipliers: Array, phase: int) -> Iterates:
    point = np.ascontiguousarray(np.concatenate([u, multipliers], axis=1))
    progress = np.zeros(len(u), PROGRESS)
    progress["phase"] = phase
    progress["residual"] = np.inf
    return Iterates(point, point.copy(), np.zeros(point.shape), np.zeros(multipliers.shape), progress)


def advance(iterates: Iterates, samples: Array, expansion: Expansion, equalities: int, stopping: Stopping) -> None:
    """Judge the trial point of each of `samples` by its row of the expansion, and move it on unless it is done."""
    batch = _ExpandedBatch(
        samples,
        expansion.objective,
        expansion.gradient,
        expansion.constraints,
        expansion.jacobian,
        expansion.hessian,
        equalities,
    )
    size = expansion.gradient.shape[1]
    rows = expansion.constraints.shape[1]

    def advance_range(first: int, last: int) -> None:
        scratch = _Scratch(
            gradient_terms=np.empty(size),
            scales=np.empty(rows),
            penalties=np.empty(rows),
            step=np.empty(size + rows),
            whitening=np.empty((size, size)),
            zero_hessian=np.zeros((size, size)),
            for_residual=np.empty((2, size)),
        )
        _advance(first, last, iterates, batch, stopping, scratch, active_set.workspace(size, rows))

    run_on_all_cores(advance_range, len(samples), size**2 * (size + rows))


@kernel
def _advance(
    first: int,
    last: int,
    iterates: Iterates,
    batch: _ExpandedBatch,
    stopping: Stopping,
    scratch: _Scratch,
    work: active_set.Workspace,
) -> None:
    size = batch.gradient.shape[1]
    rows = batch.constraints.shape[1]
    for row in range(first, last):
        s = batch.samples[row]
        state = iterates.progress[s]
        if state["phase"] == DONE:
            continue
        search = LineSearch(iterates.trial[s], iterates.accepted[s], iterates.step[s], iterates.weights[s])
        local = LocalProblem(
            batch.objective[row],
            batch.gradient[row],
            batch.constraints[row],
            batch.jacobian[row % len(batch.jacobian)],
            batch.hessian[row % len(batch.hessian)],
            scratch.scales,
            batch.equalities,
        )
        u = search.trial[:size]
        multipliers = search.trial[size:]
        residual = kkt_residual(
            u,
            multipliers,
            local.gradient,
            local.values,
            local.jacobian,
            local.hessian,
            local.equalities,
            scratch.gradient_terms,
            local.scales,
            scratch.for_residual,
        )

        finite = residual < np.inf and abs(local.objective) < np.inf
        violated = violation(local.values, search.weights, local.equalities)
        accepted = finite and improves(state, local.objective + violated, residual)
        gets_watchdog = finite and state["phase"] == FULL_STEP and violated > -_WATCHDOG_VIOLATION * state["slope"]
        if not accepted and not gets_watchdog:
            backtrack(state, search, size, left_domain=not finite)
            continue
        if accepted and state["phase"] != ESTIMATE:
            meets_goal = residual <= stopping.goal and state["steps"] >= stopping.fewest_steps
            accept(state, search, size, residual, meets_goal)
            if state["phase"] == DONE:
                continue

        if state["phase"] == START:
            _drop_slack_multipliers(multipliers, local, scratch.gradient_terms)
        _convexify(state, u, multipliers, local, scratch)
        _newton_step(multipliers, local, scratch, work)
        if state["phase"] == ESTIMATE:
            add_multiple(multipliers, 1.0, scratch.step[size:], rows)
            state["phase"] = START
        elif accepted:
            begin(state, search, scratch.step, local, scratch.penalties)
        else:
            add_multiple(search.trial, 1.0, scratch.step, size + rows)
            state["phase"] = WATCHDOG


@inner
def _drop_slack_multipliers(multipliers: Array, local: LocalProblem, gradient_terms: Array) -> None:
    """An interior-point solver leaves small multipliers on slack constraints."""
    for j in range(local.equalities, len(multipliers)):
        slack = -local.values[j] / local.scales[j]
        if not (
            multipliers[j] > 0 and slack <= gradient_share(multipliers[j], local.jacobian[j], gradient_terms, slack)
        ):
            multipliers[j] = 0.0


@inner
def _convexify(state: SearchProgress, u: Array, multipliers: Array, local: LocalProblem, scratch: _Scratch) -> None:
    """Factor a positive definite stand-in for the Hessian, into `scratch.whitening`.

    A penalty on the active rows keeps the step as it is, so it comes before a shift of the diagonal.
    """
    size = len(u)
    jacobian = local.jacobian
    hessian = local.hessian
    penalties = scratch.penalties
    whitening = scratch.whitening
    shift = max_abs(local.gradient, size) / state["radius"]
    clear(penalties, len(penalties))
    if state["phase"] == ESTIMATE:
        # A step too short to reach the inactive constraints leaves the least-squares multipliers of the others.
        hessian = scratch.zero_hessian
        shift = (max_abs(local.gradient, size) + 1e-100) / (_ESTIMATE_STEP * max(max_abs(u, size), 1e-2))
    elif inverse_cholesky(hessian, jacobian, penalties, 0.0, _LEAST_CURVATURE * max_abs_diagonal(hessian), whitening):
        return

    curvature = 0.0
    for i in range(size):
        curvature = max(curvature, max_abs(hessian[i], size))
    scale = curvature or shift or 1.0
    for weight in _PENALTY_WEIGHTS:
        for j in range(len(penalties)):
            active = state["phase"] != ESTIMATE and (j < local.equalities or multipliers[j] > 0)
            square = dot(jacobian[j], jacobian[j], size) if active else 0.0
            penalties[j] = weight * scale / square if square > 0 else 0.0
        if inverse_cholesky(hessian, jacobian, penalties, 0.0, 0.0, whitening):
            return

    if curvature:
        shift = min(shift, 0.1 * scale)
    shift = max(shift, _SMALLEST_SHIFT * scale)
    while not inverse_cholesky(hessian, jacobian, penalties, shift, 0.0, whitening) and shift < np.inf:
        shift *= 4
    # A shift that only just suffices would give a step of enormous length.
    inverse_cholesky(hessian, jacobian, penalties, 1.5 * shift, 0.0, whitening)


@inner
def _newton_step(multipliers: Array, local: LocalProblem, scratch: _Scratch, work: active_set.Workspace) -> None:
    """Solve the local QP for the change in u and in the multipliers, into `scratch.step`."""
    size = len(local.gradient)
    step = scratch.step
    set_multiple(step, 1.0, local.gradient, size)
    for j in range(len(multipliers)):
        if scratch.penalties[j] != 0:
            add_multiple(step, scratch.penalties[j] * local.values[j], local.jacobian[j], size)
    active_set.solve_qp(scratch.whitening, local.jacobian, local.values, local.scales, local.equalities, step, work)
    for j in range(len(multipliers)):
        target = step[size + j] if j < local.equalities else max(step[size + j], 0.0)
        step[size + j] = target - multipliers[j]
