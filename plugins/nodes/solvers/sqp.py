"""One iteration of sequential quadratic programming, for each sample: Nocedal and Wright (2006), chapter 18.

Samples advance independently, so one may be backtracking while another takes a new step. A full step that curved
constraints make worse gets one more step to redeem itself (the watchdog), which keeps convergence quadratic.
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import add_multiple, clear, dot, largest, largest_diagonal, set_multiple, whiten
from karush.plugins.nodes.kkt.residual import TOLERANCE, measure, pull
from karush.plugins.nodes.solvers.active_set import solve_qp, workspace
from karush.toolkit.jit.kernels import inner, kernel, on_all_cores

DONE, ESTIMATE, START, FULL_STEP, WATCHDOG, SHORT_STEP = range(6)
_PROGRESS = np.dtype(
    [(name, "i8") for name in ("phase", "steps", "wary")]
    + [(name, "f8") for name in ("residual", "merit", "slope", "length", "radius")]
)
_SHORT_OF_ZERO = 0.75
_DIVERGED = 1e20


class Iterates:
    """The state of a batch. `point` holds u and then the multipliers, and is where to expand next."""

    def __init__(self, u: Array, multipliers: Array, phase: int) -> None:
        self.size = u.shape[1]
        self.point = np.ascontiguousarray(np.concatenate([u, multipliers], axis=1))
        self.progress = np.zeros(len(u), _PROGRESS)
        self.progress["phase"], self.progress["residual"] = phase, np.inf
        # The last accepted point, the step from it, and the weights of the merit function.
        self.search = np.zeros((len(u), 3, self.point.shape[1]))
        self.search[:, 0] = self.point

    def advance(self, samples: Array, expansion: Any, equalities: int, goal: float, fewest_steps: int) -> None:
        """Judge each sample's point by its row of the expansion, and move it on unless it meets the goal."""
        state = samples, self.point, self.search, self.progress
        operations = self.size**2 * self.point.shape[1]
        on_all_cores(
            _advance_range, len(samples), operations, *state, *expansion.arrays, equalities, goal, fewest_steps
        )


def _advance_range(first: int, last: int, *batch: Any) -> None:
    size, rows = batch[5].shape[1], batch[6].shape[1]
    shapes = size, rows, rows, size + rows, (2, size, size), (2, size)
    _advance(first, last, *batch, *map(np.empty, shapes), *workspace(size, rows))


@kernel
def _advance(first: int, last: int, *batch: Any) -> None:
    samples, points, searches, progress, f, g, c, jacobians, hessians, equalities = batch[:10]
    goal, fewest_steps, forces, scales, spare, step, matrices, scratch = batch[10:18]
    work, size, rows = batch[18:], g.shape[1], c.shape[1]
    for b in range(first, last):
        state, point, search = progress[samples[b]], points[samples[b]], searches[samples[b]]
        if state["phase"] == DONE:
            continue
        jacobian, hessian = jacobians[b % len(jacobians)], hessians[b % len(hessians)]
        u, multipliers, weights = point[:size], point[size:], search[2, size:]
        residual = measure(u, multipliers, g[b], c[b], jacobian, hessian, equalities, forces, scales, scratch)
        finite = residual < np.inf and abs(f[b]) < np.inf
        penalty = _penalty(c[b], weights, equalities)
        accepted = finite and _improves(state, f[b] + penalty, residual)
        if not accepted and not (finite and state["phase"] == FULL_STEP and penalty > -1e-6 * state["slope"]):
            _backtrack(state, point, search, size * (not finite))
            continue
        if accepted and state["phase"] != ESTIMATE and _accept(state, point, search, residual, goal, fewest_steps, u):
            continue
        for j in range(equalities, rows if state["phase"] == START else 0):
            # An interior-point solver leaves small multipliers on slack constraints.
            slack = -c[b, j] / scales[j]
            multipliers[j] *= multipliers[j] > 0 and slack <= pull(multipliers[j], jacobian[j], forces, slack)
        _convexify(state, u, multipliers, g[b], jacobian, hessian, equalities, spare, matrices)
        _newton_step(multipliers, g[b], c[b], jacobian, scales, equalities, spare, matrices[0], step, work)
        if state["phase"] == ESTIMATE:
            add_multiple(multipliers, 1.0, step[size:], rows)
            state["phase"] = START
        elif accepted:
            _aim(state, point, search, step, f[b], g[b], c[b], jacobian, scales, equalities, spare)
        else:
            add_multiple(point, 1.0, step, size + rows)
            state["phase"] = WATCHDOG


@inner
def _penalty(values: Array, weights: Array, equalities: int) -> float:
    total = 0.0
    for j in range(len(values)):
        total += weights[j] * (abs(values[j]) if j < equalities else max(values[j], 0.0))
    return total


@inner
def _improves(state: Any, merit: float, residual: float) -> bool:
    # Near the answer the merit function is lost in rounding, but the residual is not.
    converging = state["residual"] < 1e-4 and residual < 0.5 * state["residual"]
    descends = merit <= state["merit"] + 1e-4 * state["length"] * state["slope"]
    return bool(state["phase"] <= START or descends or converging)


@inner
def _backtrack(state: Any, point: Array, search: Array, undefined: int) -> None:
    """`undefined` is the number of variables if the functions were not finite at the point, and otherwise 0."""
    crossing = _to_zero(search[0], search[1], undefined)
    shorter = state["length"] * (0.5 if state["length"] > 0.1 else 0.2)
    # The edge of a domain is most often at zero, as for a logarithm or a root. The next few steps stop short of it too.
    state["wary"] = 3 if crossing <= state["length"] else 0
    state["length"] = max(_SHORT_OF_ZERO * crossing, 1e-3 * shorter) if state["wary"] else shorter
    stuck = state["phase"] <= START or state["residual"] <= TOLERANCE or state["length"] < 1e-14
    state["phase"] = DONE if stuck else SHORT_STEP
    set_multiple(point, 1.0, search[0], len(point))
    if not stuck:
        add_multiple(point, state["length"], search[1], len(point))


@inner
def _to_zero(u: Array, step: Array, size: int) -> float:
    """How much of the step takes the first variable to zero."""
    crossing = np.inf
    for i in range(size):
        if u[i] * step[i] < 0:
            crossing = min(crossing, -u[i] / step[i])
    return crossing


@inner
def _accept(state: Any, point: Array, search: Array, residual: float, goal: float, fewest_steps: int, u: Array) -> bool:
    """Make this the point to search from, and say whether the sample is done."""
    moved = 0.0
    for i in range(len(u)):
        moved = max(moved, abs(u[i] - search[0, i]))
    stalled = state["steps"] > 0 and residual > 0.9 * state["residual"]
    stalled = stalled and (residual <= TOLERANCE or moved <= 1e-15 * largest(u, len(u)))
    if (residual <= goal and state["steps"] >= fewest_steps) or stalled or largest(u, len(u)) > _DIVERGED:
        state["phase"] = DONE
    elif state["phase"] == START:
        state["radius"] = max(largest(u, len(u)), 1.0)
    else:
        state["radius"] = max(state["radius"], moved) * 4 if state["length"] == 1 else max(2 * moved, 1e-12)
    state["residual"] = residual
    set_multiple(search[0], 1.0, point, len(point))
    return bool(state["phase"] == DONE)


@inner
def _newton_step(multipliers: Array, gradient: Array, values: Array, jacobian: Array, *rest: Any) -> None:
    """Solve the local QP for the change in u and in the multipliers."""
    scales, equalities, penalties, whitening, step, work = rest
    size = len(gradient)
    set_multiple(step, 1.0, gradient, size)
    for j in range(len(values)):
        if penalties[j] != 0:
            add_multiple(step, penalties[j] * values[j], jacobian[j], size)
    solve_qp(whitening, jacobian, values, scales, equalities, step, work)
    for j in range(len(values)):
        step[size + j] = (step[size + j] if j < equalities else max(step[size + j], 0.0)) - multipliers[j]


@inner
def _convexify(state: Any, u: Array, multipliers: Array, gradient: Array, jacobian: Array, *rest: Any) -> None:
    """Factor a positive definite stand-in for H. A penalty on the active rows keeps the step, so it comes first."""
    hessian, equalities, penalties, matrices = rest
    whitening, shift = matrices[0], largest(gradient, len(u)) / state["radius"]
    clear(penalties, len(penalties))
    if state["phase"] == ESTIMATE:
        # A step too short to reach the inactive constraints leaves the least-squares multipliers of the others.
        hessian, shift = matrices[1], (largest(gradient, len(u)) + 1e-100) / (1e-3 * max(largest(u, len(u)), 1e-2))
        for i in range(len(u)):
            clear(hessian[i], len(u))
    elif whiten(hessian, jacobian, penalties, 0.0, 1e-12 * largest_diagonal(hessian), whitening):
        return
    curvature = 0.0
    for i in range(len(u)):
        curvature = max(curvature, largest(hessian[i], len(u)))
    scale = curvature or shift or 1.0
    for weight in (1.0, 0.0, 1e3, 1.0):
        for j in range(len(penalties)):
            active = state["phase"] != ESTIMATE and (j < equalities or multipliers[j] > 0)
            square = dot(jacobian[j], jacobian[j], len(u)) if active else 0.0
            penalties[j] = weight * scale / square if square > 0 else 0.0
        if whiten(hessian, jacobian, penalties, 0.0, 0.0, whitening):
            return
    shift = max(min(shift, 0.1 * scale) if curvature else shift, 1e-8 * scale)
    while not whiten(hessian, jacobian, penalties, shift, 0.0, whitening) and shift < np.inf:
        shift *= 4
    whiten(hessian, jacobian, penalties, 1.5 * shift, 0.0, whitening)


@inner
def _aim(state: Any, point: Array, search: Array, step: Array, *local: Any) -> None:
    """Begin a line search along `step`, with Powell's weights in the merit function."""
    objective, gradient, values, jacobian, scales, equalities, predicted = local
    size, rows = len(gradient), len(values)
    weights, noise = search[2, size:], abs(objective)
    for j in range(rows):
        needed = 1.5 * abs(point[size + j] + step[size + j])
        weights[j] = max(needed, (weights[j] + needed) / 2)
        predicted[j] = values[j] + dot(jacobian[j], step, size) if weights[j] else 0.0
        noise += weights[j] * scales[j]
    penalty = _penalty(values, weights, equalities)
    state["merit"] = objective + penalty + 1e-14 * noise
    state["slope"] = min(dot(gradient, step, size) + _penalty(predicted, weights, equalities) - penalty, 0.0)
    state["length"] = min(1.0, 1e6 * state["radius"] / largest(step, size))
    if state["wary"]:
        state["wary"] -= 1
        state["length"] = min(state["length"], max(_SHORT_OF_ZERO * _to_zero(point, step, size), 1e-3))
    state["phase"], state["steps"] = FULL_STEP, state["steps"] + 1
    set_multiple(search[1], 1.0, step, size + rows)
    add_multiple(point, state["length"], step, size + rows)
