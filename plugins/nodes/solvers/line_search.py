"""The line search of sequential quadratic programming, for one sample: Nocedal and Wright (2006), chapter 18.

It backtracks on the L1 merit function, with Powell's weights. The caller evaluates the problem, so the search is a
state machine: each function here looks at one trial point and leaves the next one in its place.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import add_multiple, dot, max_abs, set_multiple
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE
from karush.toolkit.jit.kernels import inner

# The phases say what the trial point is. Those after START are steps, which must lower the merit function.
DONE = 0
ESTIMATE = 1
"""The start, at which the multipliers are yet to be estimated."""
START = 2
FULL_STEP = 3
WATCHDOG = 4
"""A second full step, after one that raised the merit function."""
SHORT_STEP = 5

PROGRESS = np.dtype(
    [
        ("phase", "i8"),
        ("steps", "i8"),
        ("cautious_steps", "i8"),  # How many more steps must stop short of taking a variable through zero.
        ("residual", "f8"),  # At the accepted point, like the next two.
        ("merit", "f8"),
        ("slope", "f8"),
        ("length", "f8"),  # The share of the step that the trial point takes.
        ("radius", "f8"),  # How far recent steps have moved, as in a trust region.
    ]
)
SearchProgress: TypeAlias = Any
"""One record of the dtype `PROGRESS`. NumPy gives records no static type."""

_ARMIJO = 1e-4
"""The share of the predicted decrease that a step must achieve."""
_MERIT_ROUNDING = 1e-14
_NEAR_THE_ANSWER = 1e-4
"""Below this residual the merit function may be lost in rounding, and the residual judges a step too."""
_SHORTEST_LENGTH = 1e-14
_SHORT_OF_ZERO = 0.75
"""A cautious step goes this share of the way to where a variable changes sign..."""
_LEAST_CAUTIOUS_SHARE = 1e-3
"""...but at least this share of its length, in case that variable is meant to."""
_CAUTIOUS_STEPS = 3
_MAX_RADII = 1e6
"""The longest first trial, in units of the radius."""
_SMALLEST_RADIUS = 1e-12
_DIVERGED = 1e20


class LineSearch(NamedTuple):
    """One sample's search. `trial`, `accepted` and `step` hold u and then the multipliers."""

    trial: Array
    accepted: Array
    step: Array
    weights: Array
    """The weight of each constraint's violation in the merit function."""


class LocalProblem(NamedTuple):
    """One sample's problem at the trial point."""

    objective: float
    gradient: Array
    values: Array
    jacobian: Array
    hessian: Array
    scales: Array
    """The size of each constraint's terms."""
    equalities: int


@inner
def violation(values: Array, weights: Array, equalities: int) -> float:
    """The constraints' part of the merit function."""
    total = 0.0
    for j in range(len(values)):
        total += weights[j] * (abs(values[j]) if j < equalities else max(values[j], 0.0))
    return total


@inner
def improves(state: SearchProgress, merit: float, residual: float) -> bool:
    converging = state["residual"] < _NEAR_THE_ANSWER and residual < 0.5 * state["residual"]
    descends = merit <= state["merit"] + _ARMIJO * state["length"] * state["slope"]
    return bool(state["phase"] <= START or descends or converging)


@inner
def begin(state: SearchProgress, search: LineSearch, step: Array, local: LocalProblem, predicted: Array) -> None:
    """Begin a search along `step`. `predicted` is room for the constraints' values after it."""
    size = len(local.gradient)
    rows = len(local.values)
    weights = search.weights
    merit_terms = abs(local.objective)
    for j in range(rows):
        needed = 1.5 * abs(search.trial[size + j] + step[size + j])
        weights[j] = max(needed, (weights[j] + needed) / 2)
        predicted[j] = local.values[j] + dot(local.jacobian[j], step, size) if weights[j] else 0.0
        merit_terms += weights[j] * local.scales[j]
    present = violation(local.values, weights, local.equalities)
    slope = dot(local.gradient, step, size) + violation(predicted, weights, local.equalities) - present
    state["merit"] = local.objective + present + _MERIT_ROUNDING * merit_terms
    state["slope"] = min(slope, 0.0)
    state["length"] = min(1.0, _MAX_RADII * state["radius"] / max_abs(step, size))
    if state["cautious_steps"]:
        state["cautious_steps"] -= 1
        cautious = max(_SHORT_OF_ZERO * _first_sign_change(search.trial, step, size), _LEAST_CAUTIOUS_SHARE)
        state["length"] = min(state["length"], cautious)
    state["phase"] = FULL_STEP
    state["steps"] += 1
    set_multiple(search.step, 1.0, step, size + rows)
    add_multiple(search.trial, state["length"], step, size + rows)


@inner
def backtrack(state: SearchProgress, search: LineSearch, size: int, left_domain: bool) -> None:
    """Try a shorter step. `left_domain` says that the functions were not finite at the trial point."""
    shorter = state["length"] * (0.5 if state["length"] > 0.1 else 0.2)
    # The edge of a domain is most often at zero, as for a logarithm or a root. The next few steps stop short of it too.
    crossing = _first_sign_change(search.accepted, search.step, size) if left_domain else np.inf
    if crossing <= state["length"]:
        state["cautious_steps"] = _CAUTIOUS_STEPS
        state["length"] = max(_SHORT_OF_ZERO * crossing, _LEAST_CAUTIOUS_SHARE * shorter)
    else:
        state["cautious_steps"] = 0
        state["length"] = shorter
    set_multiple(search.trial, 1.0, search.accepted, len(search.trial))
    if state["phase"] <= START or state["residual"] <= KKT_TOLERANCE or state["length"] < _SHORTEST_LENGTH:
        state["phase"] = DONE
    else:
        state["phase"] = SHORT_STEP
        add_multiple(search.trial, state["length"], search.step, len(search.trial))


@inner
def accept(state: SearchProgress, search: LineSearch, size: int, residual: float, meets_goal: bool) -> None:
    """Make the trial point the one to search from. The phase becomes DONE if there is no point in going on."""
    moved = 0.0
    for i in range(size):
        moved = max(moved, abs(search.trial[i] - search.accepted[i]))
    largest = max_abs(search.trial, size)
    no_better = state["steps"] > 0 and residual > 0.9 * state["residual"]
    at_rounding = residual <= KKT_TOLERANCE or moved <= 1e-15 * largest
    if meets_goal or (no_better and at_rounding) or largest > _DIVERGED:
        state["phase"] = DONE
    elif state["phase"] == START:
        state["radius"] = max(largest, 1.0)
    elif state["length"] == 1:
        state["radius"] = 4 * max(state["radius"], moved)
    else:
        state["radius"] = max(2 * moved, _SMALLEST_RADIUS)
    state["residual"] = residual
    set_multiple(search.accepted, 1.0, search.trial, len(search.trial))


@inner
def _first_sign_change(u: Array, step: Array, size: int) -> float:
    """The share of the step that takes the first variable to zero."""
    crossing = np.inf
    for i in range(size):
        if u[i] * step[i] < 0:
            crossing = min(crossing, -u[i] / step[i])
    return crossing
