"""The dual potentials of entropic transport, by Sinkhorn's scaling and, where that crawls, by Newton's method.

The plan is a bᵀ * exp(f + g - sharpness * cost), where the sharpness is 1 / regularization. A sharp problem is reached
through blunter ones (epsilon scaling), and the scaling factors are absorbed into g before they overflow:
Schmitzer, "Stabilized sparse scaling algorithms for entropy regularized transport problems" (2019).
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.node import Status
from karush.plugins.nodes.gallery.transport.forbidden_pairs import is_blocked, open_padding
from karush.plugins.nodes.kkt.dense import add_rows, clear, max_entry, multiply
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE, POLISH_GOAL, TINY
from karush.toolkit.jit.kernels import allocate, inner, kernel, run_on_all_cores
from karush.toolkit.nodes import ForwardResult, vecmat

RIDGE = 1e-14
"""Keeps the Newton matrix invertible when the plan falls apart into blocks."""
_TOTALS_TOLERANCE = 1e-5
"""The totals of a and b may differ by this share, which allows for masses that were normalised in float32."""
_WIDEST_EXPONENT = 100.0
"""The first stage is blunt enough for a row's exponents to span no more."""
_SHARPENING = 4
"""The ratio of one stage's sharpness to the last's."""
_STAGE_GOAL = 1e-2
"""The error of the marginals at which a stage before the last is good enough."""
_LOWEST_EXPONENT = -300.0
"""A lower one would lead to subnormal numbers, which are slow."""
_MOST_UNEVEN = 1e80
"""Factors further apart can put mass on an entry that is only there because its exponent was raised to the lowest."""
_NEAR_ROUNDING = 1e-11
"""Below this error, a sample goes on only while each round halves it."""
_MAX_ROUNDS = 100
_MAX_SWEEPS = 399
_SWEEPS_TO_HALVE = 10
"""If this many sweeps do not halve the error, Newton's method is the faster."""
_NEARLY_LINEAR = 0.02
"""Below this error, Sinkhorn's method converges at a steady rate, which can be measured."""
_SLOWEST_RATE = 0.95
_LONGEST_NEWTON_STEP = 30
_MAX_HALVINGS = 20
_OPERATIONS_PER_ENTRY = 100


class _Scaling(NamedTuple):
    """A batch of matrices to scale in place. The kernel also leaves each one's column factors and error."""

    matrices: Array
    a: Array
    b: Array
    goal: float
    column_factors: Array
    errors: Array


def find_density(sharpness: float, cost: Array, a: Array, b: Array) -> ForwardResult:
    """exp(f + g - sharpness * cost). Each of a and b has a row for each sample, or one that they share."""
    cost = np.ascontiguousarray(cost)
    a = np.broadcast_to(a, (len(cost), a.shape[1]))
    b = np.broadcast_to(b, (len(cost), b.shape[1]))
    if not (a.all() and b.all()):
        cost = open_padding(cost, a, b)
    code, cheapest, spreads = _screen(cost, a, b)
    failed = code != Status.OPTIMAL
    if failed.any():
        # A trivial problem takes the place of each failed one.
        cost = np.where(failed[:, None, None], 0, cost)
        cheapest = np.where(failed[:, None], 0, cheapest)
        spreads = np.where(failed, 0, spreads)
        a = np.where(failed[:, None], 1, a)
        b = np.where(failed[:, None], 1, b)
    a = a / a.sum(axis=1, keepdims=True)
    b = b / b.sum(axis=1, keepdims=True)

    too_sharp_by = sharpness * spreads.max() / _WIDEST_EXPONENT
    blunter_stages = max(int(np.ceil(np.log(too_sharp_by + TINY) / np.log(_SHARPENING))), 0)
    g = np.zeros(b.shape)
    for stage in range(blunter_stages, -1, -1):
        g *= _SHARPENING
        goal = _STAGE_GOAL if stage else POLISH_GOAL
        density, error = _balance(sharpness / _SHARPENING**stage, cost, cheapest, g, a, b, goal)

    for sample in np.flatnonzero(~failed & ~(error <= KKT_TOLERANCE)):
        code[sample] = Status.INFEASIBLE if is_blocked(cost[sample], a[sample], b[sample]) else Status.NOT_CONVERGED
    return ForwardResult(density, code, error)


def _screen(cost: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The status codes so far, each row's least cost, and how far a finite cost lies above that in each sample."""
    negative = (a < 0).any(axis=1) | (b < 0).any(axis=1)
    if negative.any():
        raise InputError(f"a and b must not be negative, but sample {negative.argmax()} has an entry that is.")
    cheapest = cost.min(axis=2)
    total = a.sum(axis=1)
    finite = (cheapest > -np.inf).all(axis=1) & np.isfinite(total + b.sum(axis=1))
    balanced = np.abs(b.sum(axis=1) - total) < _TOTALS_TOLERANCE * total
    all_have_partners = np.isfinite(cheapest.sum(axis=1) + cost.min(axis=1).sum(axis=1))
    code = np.select([~finite, ~(balanced & all_have_partners)], [Status.NOT_FINITE, Status.INFEASIBLE], Status.OPTIMAL)
    dearest = cost.max(axis=2)
    if dearest.max() == np.inf:
        dearest = cost.max(axis=2, where=cost < np.inf, initial=-np.inf)
    return code, cheapest, (dearest - cheapest).max(axis=1)


def _balance(
    sharpness: float, cost: Array, cheapest: Array, g: Array, a: Array, b: Array, goal: float
) -> tuple[Array, Array]:
    """Improve g in place until the marginals are within `goal`. It returns the density and the error."""
    samples, height, width = cost.shape
    error = np.full(samples, np.inf)
    running = np.arange(samples)
    for _ in range(_MAX_ROUNDS):
        matrices = allocate((len(running), height, width))
        _exponents(sharpness, cost, cheapest, g, running, matrices)
        np.exp(matrices, out=matrices)
        factors = np.ones((len(running), width))
        errors = np.empty(len(running))
        scaling = _Scaling(matrices, a[running], b[running], goal, factors, errors)
        operations = _OPERATIONS_PER_ENTRY * height * width
        run_on_all_cores(_scale, len(running), operations, scaling, scratch=[(2, height), (3, width)])
        g[running] += np.log(factors)
        errors[factors.max(axis=1) > _MOST_UNEVEN * factors.min(axis=1)] = 1.0
        if len(running) == samples:
            density = matrices
        else:
            density[running] = matrices
        unfinished = (errors > goal) & ((errors > _NEAR_ROUNDING) | (errors < error[running] / 2))
        error[running] = errors
        running = running[unfinished]
        if not len(running):
            break
        g[running] += _newton_step(matrices[unfinished], a[running], b[running], errors[unfinished])
    return density, error


@kernel
def _exponents(sharpness: float, cost: Array, cheapest: Array, g: Array, samples: Array, result: Array) -> None:
    """g - sharpness * cost for some samples, with the largest of each row at zero."""
    for s in range(len(samples)):
        potentials = g[samples[s]]
        for i in range(cost.shape[1]):
            row = result[s, i]
            prices = cost[samples[s], i]
            least = cheapest[samples[s], i]
            for j in range(len(row)):
                row[j] = potentials[j] - sharpness * (prices[j] - least)
            peak = max_entry(row, len(row))
            for j in range(len(row)):
                row[j] = row[j] - peak if row[j] - peak > _LOWEST_EXPONENT else _LOWEST_EXPONENT


@kernel
def _scale(first: int, last: int, scaling: _Scaling, row_scratch: Array, column_scratch: Array) -> None:
    """Scale each matrix in place until its rows are exact and its columns are within the goal, or progress is slow."""
    _, height, width = scaling.matrices.shape
    row_factors = row_scratch[0]
    column_sums = column_scratch[0]
    steps = column_scratch[2]
    for s in range(first, last):
        matrix = scaling.matrices[s]
        column_factors = scaling.column_factors[s]
        error = np.inf
        error_at_last_check = np.inf
        rate = 0.0
        clear(steps, width)
        for sweep in range(1, _MAX_SWEEPS + 1):
            previous_error = error
            error = _sweep(matrix, scaling.a[s], scaling.b[s], column_factors, row_scratch, column_scratch)
            if error <= scaling.goal or sweep == _MAX_SWEEPS:
                break
            if sweep % _SWEEPS_TO_HALVE == 0:
                if not error < error_at_last_check / 2:
                    break
                error_at_last_check = error
            if rate == 0 and error < _NEARLY_LINEAR and sweep > 3:
                rate = min(error / previous_error, _SLOWEST_RATE)
            _update_columns(column_factors, column_sums, steps, rate)
        scaling.errors[s] = error
        for i in range(height):
            for j in range(width):
                matrix[i, j] *= row_factors[i] * column_factors[j]


@inner
def _sweep(
    matrix: Array, a: Array, b: Array, column_factors: Array, row_scratch: Array, column_scratch: Array
) -> float:
    """The largest error of the columns' sums, once the rows are exact.

    It leaves the rows' factors and the columns' sums first in the two scratch arrays.
    """
    height, width = matrix.shape
    row_factors = row_scratch[0]
    row_weights = row_scratch[1]
    sums = column_scratch[0]
    column_weights = column_scratch[1]
    for j in range(width):
        column_weights[j] = b[j] * column_factors[j]
        sums[j] = 0.0
    multiply(row_factors, matrix, height, column_weights, width, False)
    for i in range(height):
        row_factors[i] = 1 / row_factors[i]
        row_weights[i] = a[i] * row_factors[i]
    add_rows(sums, 1.0, row_weights, matrix, width, 0)
    errors = column_weights
    for j in range(width):
        sums[j] *= column_factors[j]
        errors[j] = abs(sums[j] - 1)
    return max_entry(errors, width)


@inner
def _update_columns(factors: Array, sums: Array, steps: Array, rate: float) -> None:
    """Sinkhorn's step, with the momentum that is best if its error falls at a known `rate`: Polyak (1964)."""
    if not rate:
        for j in range(len(factors)):
            factors[j] *= 1 / sums[j]
        return
    root = np.sqrt(1 - rate)
    length = 4 / (1 + root) ** 2
    momentum = ((1 - root) / (1 + root)) ** 2
    for j in range(len(factors)):
        steps[j] = length * (1 / sums[j] - 1) + momentum * steps[j]
        factors[j] *= max(1 + steps[j], 0.5)


def _newton_step(density: Array, a: Array, b: Array, errors: Array) -> Array:
    """A damped step in g up the dual, in which f is always the best for g."""
    sums = vecmat(a, density)
    conditionals = density * b[:, None]
    matrix = b[:, None] - (density * a[..., None]).mT @ conditionals
    damping = 0.01 * np.minimum(errors, 1)[:, None]
    np.einsum("sjj->sj", matrix)[:] += sums + RIDGE + damping
    step: Array = np.linalg.solve(matrix, (1 - sums)[..., None])[..., 0]
    step *= np.minimum(1, _LONGEST_NEWTON_STEP / np.abs(step).max(axis=1, keepdims=True))
    for _ in range(_MAX_HALVINGS):
        gain = np.vecdot(b, step) - np.vecdot(a, np.log1p(vecmat(np.expm1(step), conditionals.mT)))
        # The gain of a short step is lost in rounding, but there the quadratic model holds.
        acceptable = (gain >= 0) | (np.abs(step).max(axis=1) < 0.1)
        if acceptable.all():
            break
        step[~acceptable] /= 2
    return step
