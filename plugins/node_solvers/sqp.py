"""One iteration of sequential quadratic programming, for each sample: Nocedal and Wright (2006), chapter 18.

Samples advance independently, so one may be backtracking while another takes a new step. A full step that raises
the L1 merit function gets one more step to redeem itself (the watchdog), which keeps convergence quadratic.
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.node_solvers.active_set import solve_qp
from karush.plugins.node_solvers.compiled import (
    add_multiple,
    dot,
    factor,
    kernel,
    largest,
    on_all_cores,
    set_multiple,
)
from karush.plugins.node_solvers.residual import TOLERANCE, measure

DONE, ESTIMATE, START, FULL_STEP, WATCHDOG, SHORT_STEP = range(6)
_PROGRESS = np.dtype(
    [("phase", "i8"), ("steps", "i8"), *((name, "f8") for name in ("residual", "merit", "slope", "length", "radius"))]
)
_DIVERGED = 1e20


class Iterates:
    """The state of a batch. `point` holds u and then the multipliers, and is where to expand next."""

    def __init__(self, u: Array, multipliers: Array, phase: int) -> None:
        self.size = u.shape[1]
        self.point = np.concatenate([u, multipliers], axis=1)
        self.progress = np.zeros(len(u), _PROGRESS)
        self.progress["phase"], self.progress["residual"] = phase, np.inf
        # The last accepted point, the step from it, and the weights of the merit function.
        self.search = np.zeros((len(u), 3, self.point.shape[1]))
        self.search[:, 0] = self.point

    def advance(self, samples: Array, expansion: Any, equalities: int, goal: float, fewest_steps: int) -> None:
        """Judge each sample's point by its row of the expansion, and move it on unless it meets the goal."""
        arguments = samples, self.point, self.search, self.progress, *expansion.arrays, equalities, goal, fewest_steps
        on_all_cores(_advance_batch, len(samples), self.size**2 * self.point.shape[1], *arguments)


@kernel
def _advance_batch(first: int, last: int, *batch: Any) -> None:
    samples, points, searches, progress, f, g, c, jacobians, hessians, equalities, goal, fewest_steps = batch
    size, rows = g.shape[1], c.shape[1]
    forces, scales, step, lower = np.empty(size), np.empty(rows), np.empty(size + rows), np.empty((size, size))
    for b in range(first, last):
        state, point, search = progress[samples[b]], points[samples[b]], searches[samples[b]]
        if state["phase"] == DONE:
            continue
        jacobian, hessian = jacobians[b % len(jacobians)], hessians[b % len(hessians)]
        u, multipliers, weights = point[:size], point[size:], search[2, size:]
        residual = measure(u, multipliers, g[b], c[b], jacobian, hessian, equalities, forces, scales)
        finite = residual < np.inf and abs(f[b]) < np.inf
        accepted = finite and _improves(state, f[b] + _penalty(c[b], weights, equalities), residual)
        if not accepted and not (finite and rows and state["phase"] == FULL_STEP):
            _backtrack(state, point, search)
            continue
        if accepted and state["phase"] != ESTIMATE and _accept(state, point, search, residual, goal, fewest_steps, u):
            continue
        _newton_step(state, u, multipliers, g[b], c[b], jacobian, hessian, scales, equalities, lower, step)
        if state["phase"] == ESTIMATE:
            add_multiple(multipliers, 1.0, step[size:], rows)
            state["phase"] = START
        elif accepted:
            _aim(state, point, search, step, f[b], g[b], c[b], jacobian, scales, equalities)
        else:
            add_multiple(point, 1.0, step, size + rows)
            state["phase"] = WATCHDOG


@kernel
def _penalty(values: Array, weights: Array, equalities: int) -> float:
    total = 0.0
    for j in range(len(values)):
        total += weights[j] * (abs(values[j]) if j < equalities else max(values[j], 0.0))
    return total


@kernel
def _improves(state: Any, merit: float, residual: float) -> bool:
    # Near the answer the merit function is lost in rounding, but the residual is not.
    converging = state["residual"] < 1e-4 and residual < 0.5 * state["residual"]
    descends = merit <= state["merit"] + 1e-4 * state["length"] * state["slope"]
    return bool(state["phase"] <= START or descends or converging)


@kernel
def _backtrack(state: Any, point: Array, search: Array) -> None:
    state["length"] *= 0.5 if state["length"] > 0.1 else 0.2
    stuck = state["phase"] <= START or state["residual"] <= TOLERANCE or state["length"] < 1e-14
    state["phase"] = DONE if stuck else SHORT_STEP
    set_multiple(point, 1.0, search[0], len(point))
    if not stuck:
        add_multiple(point, state["length"], search[1], len(point))


@kernel
def _accept(state: Any, point: Array, search: Array, residual: float, goal: float, fewest_steps: int, u: Array) -> bool:
    """Make this the point to search from, and say whether the sample is done."""
    moved = 0.0
    for i in range(len(u)):
        moved = max(moved, abs(u[i] - search[0, i]))
    stalled = state["steps"] > 0 and residual > 0.9 * state["residual"]
    stalled = stalled and (residual <= TOLERANCE or moved <= 1e-15 * largest(u))
    if (residual <= goal and state["steps"] >= fewest_steps) or stalled or largest(u) > _DIVERGED:
        state["phase"] = DONE
    elif state["phase"] == START:
        state["radius"] = max(largest(u), 1.0)
    else:
        state["radius"] = max(state["radius"], moved) * 4 if state["length"] == 1 else max(2 * moved, 1e-12)
    state["residual"] = residual
    set_multiple(search[0], 1.0, point, len(point))
    return bool(state["phase"] == DONE)


@kernel
def _newton_step(state: Any, u: Array, multipliers: Array, *local: Any) -> None:
    """Solve the local QP, made convex, for the change in u and in the multipliers."""
    gradient, values, jacobian, hessian, scales, equalities, lower, step = local
    size, rows = len(u), len(values)
    penalties = np.zeros(rows)
    if state["phase"] == ESTIMATE:
        # A step too short to reach the inactive constraints leaves the least-squares multipliers of the others.
        stiffness = (largest(gradient) + 1e-100) / (1e-3 * max(largest(u), 1e-2))
        factor(np.zeros((size, size)), jacobian, penalties, stiffness, 0.0, lower)
    else:
        _convexify(hessian, jacobian, multipliers, equalities, largest(gradient) / state["radius"], penalties, lower)
    set_multiple(step, 1.0, gradient, size)
    for j in range(rows):
        if penalties[j] != 0:
            add_multiple(step, penalties[j] * values[j], jacobian[j], size)
    solve_qp(lower, step[:size], jacobian, values, scales, equalities, step[size:])
    for j in range(rows):
        step[size + j] = (step[size + j] if j < equalities else max(step[size + j], 0.0)) - multipliers[j]


@kernel
def _convexify(
    hessian: Array, jacobian: Array, multipliers: Array, equalities: int, shift: float, penalties: Array, lower: Array
) -> None:
    """Factor a positive definite stand-in for H. A penalty on the active rows keeps the step, so it comes first."""
    scale = largest(hessian.reshape(-1)) or shift or 1.0
    for weight, floor in ((0.0, 1e-12), (1.0, 0.0), (0.0, 0.0), (1e3, 0.0), (1.0, 0.0)):
        for j in range(len(penalties)):
            active = weight > 0 and (j < equalities or multipliers[j] > 0)
            square = dot(jacobian[j], jacobian[j], len(hessian)) if active else 0.0
            penalties[j] = weight * scale / square if square > 0 else 0.0
        if factor(hessian, jacobian, penalties, 0.0, floor * scale, lower):
            return
    shift = max(min(shift, 0.1 * scale) if largest(hessian.reshape(-1)) else shift, 1e-8 * scale)
    while not factor(hessian, jacobian, penalties, shift, 0.0, lower) and shift < np.inf:
        shift *= 4
    factor(hessian, jacobian, penalties, 1.5 * shift, 0.0, lower)


@kernel
def _aim(state: Any, point: Array, search: Array, step: Array, *local: Any) -> None:
    """Begin a line search along `step`, with Powell's weights in the merit function."""
    objective, gradient, values, jacobian, scales, equalities = local
    size, rows = len(gradient), len(values)
    weights, predicted, noise = search[2, size:], np.empty(rows), abs(objective)
    for j in range(rows):
        needed = 1.5 * abs(point[size + j] + step[size + j])
        weights[j] = max(needed, (weights[j] + needed) / 2)
        predicted[j] = values[j] + dot(jacobian[j], step, size) if weights[j] else 0.0
        noise += weights[j] * scales[j]
    penalty = _penalty(values, weights, equalities)
    state["merit"] = objective + penalty + 1e-14 * noise
    state["slope"] = min(dot(gradient, step, size) + _penalty(predicted, weights, equalities) - penalty, 0.0)
    state["length"] = min(1.0, 1e6 * state["radius"] / largest(step[:size]))
    state["phase"], state["steps"] = FULL_STEP, state["steps"] + 1
    set_multiple(search[1], 1.0, step, size + rows)
    add_multiple(point, state["length"], step, size + rows)
