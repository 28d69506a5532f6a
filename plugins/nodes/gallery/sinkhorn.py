"""The dual potentials of entropic transport, by Sinkhorn's scaling and, where that crawls, by Newton's method.

The plan is a bᵀ * exp(f + g - sharpness * cost). A sharp problem is reached through blunter ones: Schmitzer (2019).
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.node import Status
from karush.plugins.nodes.gallery.forbidden_pairs import is_blocked, open_padding
from karush.plugins.nodes.kkt.dense import add_rows, clear, highest, multiply
from karush.plugins.nodes.kkt.residual import GOAL, TOLERANCE
from karush.toolkit.jit.kernels import allocate, inner, kernel, on_all_cores
from karush.toolkit.nodes.implicit import times

RIDGE = 1e-14
"""Keeps the Newton matrix invertible when the plan falls apart into blocks."""
_WIDEST_EXPONENT = 100.0
_MAX_ROUNDS = 100
_NEARLY_LINEAR = 0.02


def find_density(sharpness: float, cost: Array, a: Array, b: Array) -> list[Array]:
    """The status codes, the residuals, and exp(f + g - sharpness * cost)."""
    samples = max(len(cost), len(a), len(b))
    cost, a, b = (x if len(x) == samples else x.repeat(samples, 0) for x in (cost, a, b))
    if not (a.all() and b.all()):
        cost = open_padding(cost, a, b)
    code, cheapest, spreads = _screen(cost, a, b)
    if code.any():
        cost, cheapest = np.where(code[:, None, None], 0, cost), np.where(code[:, None], 0, cheapest)
        a, b, spreads = np.where(code[:, None], 1, a), np.where(code[:, None], 1, b), np.where(code, 0, spreads)
    a, b = a / a.sum(axis=1, keepdims=True), b / b.sum(axis=1, keepdims=True)
    levels = max(int(np.ceil(np.log(sharpness * spreads.max() / _WIDEST_EXPONENT + 1e-300) / np.log(4))), 0)
    g = np.zeros_like(b)
    for level in range(levels, -1, -1):
        g *= 4
        density, error = _balance((sharpness / 4**level, cost, cheapest), g, a, b, 1e-2 if level else GOAL)
    code[(code == 0) & ~(error <= TOLERANCE)] = Status.NOT_CONVERGED
    for sample in np.flatnonzero(code == Status.NOT_CONVERGED):
        if is_blocked(cost[sample], a[sample], b[sample]):
            code[sample] = Status.INFEASIBLE
    return [code, error, density]


def _screen(cost: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The status codes so far, each row's least cost, and how far a finite cost lies above that in each sample."""
    if (negative := (a < 0).any(axis=1) | (b < 0).any(axis=1)).any():
        raise InputError(f"a and b must not be negative, but sample {negative.argmax()} has an entry that is.")
    rows, columns, total = cost.min(axis=2), cost.min(axis=1), a.sum(axis=1)
    finite = (rows > -np.inf).all(axis=1) & np.isfinite(total + b.sum(axis=1))
    # The slack allows for masses that were normalised in float32.
    balanced = (np.abs(b.sum(axis=1) - total) < 1e-5 * total) & np.isfinite(rows.sum(axis=1) + columns.sum(axis=1))
    if (dearest := cost.max(axis=2)).max() == np.inf:
        dearest = cost.max(axis=2, where=cost < np.inf, initial=-np.inf)
    return np.select([~finite, ~balanced], [Status.NOT_FINITE, Status.INFEASIBLE]), rows, (dearest - rows).max(axis=1)


def _balance(costs: tuple[float, Array, Array], g: Array, a: Array, b: Array, goal: float) -> tuple[Array, Array]:
    """Improve g in place until the marginals are within `goal`. It returns the density and the error."""
    error, samples = np.full(len(a), np.inf), np.arange(len(a))
    density, (height, width) = np.empty((0, 0, 0)), costs[1].shape[1:]
    for _ in range(_MAX_ROUNDS):
        part, columns, errors = allocate((len(samples), height, width)), np.ones_like(g[samples]), error[samples]
        _exponents(*costs, g, samples, part)
        arguments = np.exp(part, out=part), a[samples], b[samples], goal, columns, errors
        on_all_cores(_scale, len(part), 100 * part[0].size, *arguments, scratch=[(2, height), (3, width)])
        g[samples] += np.log(columns)
        # Factors this uneven can put mass on an entry that is only there because its exponent was raised to -300.
        errors[columns.max(axis=1) > 1e80 * columns.min(axis=1)] = 1.0
        if len(samples) == len(a):
            density = part
        else:
            density[samples] = part
        going = (errors > goal) & ((errors > 1e-11) | (errors < error[samples] / 2))
        error[samples], samples = errors, samples[going]
        if not len(samples):
            break
        g[samples] += _newton_step(part[going], a[samples], b[samples], errors[going])
    return density, error


@kernel
def _exponents(sharpness: float, cost: Array, cheapest: Array, g: Array, samples: Array, result: Array) -> None:
    """g - sharpness * cost, with the largest of each row at zero, and none so low that its power is subnormal."""
    for s in range(len(samples)):
        for i in range(cost.shape[1]):
            row, prices, least, shifts = result[s, i], cost[samples[s], i], cheapest[samples[s], i], g[samples[s]]
            for j in range(len(row)):
                row[j] = shifts[j] - sharpness * (prices[j] - least)
            peak = highest(row, len(row))
            for j in range(len(row)):
                row[j] = row[j] - peak if row[j] - peak > -300 else -300.0


@kernel
def _scale(first: int, last: int, *batch: Any) -> None:
    """Scale each matrix in place until its rows are exact and its columns are within the goal, or progress is slow."""
    matrices, a, b, goal, columns, errors, of_rows, of_columns = batch
    (height, width), rows, steps = matrices.shape[1:], of_rows[0], of_columns[2]
    for s in range(first, last):
        matrix, earlier, error, rate = matrices[s], np.inf, np.inf, 0.0
        clear(steps, width)
        for sweep in range(1, 400):
            before, error = error, _sweep(matrix, a[s], b[s], columns[s], of_rows, of_columns)
            if error <= goal or sweep == 399 or (sweep % 10 == 0 and not error < earlier / 2):
                break
            earlier = error if sweep % 10 == 0 else earlier
            if rate == 0 and error < _NEARLY_LINEAR and sweep > 3:
                rate = min(error / before, 0.95)
            _move(columns[s], of_columns[0], steps, rate)
        errors[s] = error
        for i in range(height):
            for j in range(width):
                matrix[i, j] *= rows[i] * columns[s, j]


@inner
def _sweep(matrix: Array, a: Array, b: Array, columns: Array, of_rows: Array, of_columns: Array) -> float:
    """Find the factors that make the rows exact, and then the columns' sums. The result is their largest error."""
    (height, width), rows, masses, sums, weights = matrix.shape, of_rows[0], of_rows[1], of_columns[0], of_columns[1]
    for j in range(width):
        weights[j], sums[j] = b[j] * columns[j], 0.0
    multiply(rows, matrix, height, weights, width, False)
    for i in range(height):
        rows[i] = 1 / rows[i]
        masses[i] = a[i] * rows[i]
    add_rows(sums, 1.0, masses, matrix, width, 0)
    for j in range(width):
        sums[j] *= columns[j]
        weights[j] = abs(sums[j] - 1)
    return highest(weights, width)


@inner
def _move(columns: Array, sums: Array, steps: Array, rate: float) -> None:
    """Sinkhorn's step, with the momentum that is best if its error falls at this `rate`: Polyak (1964)."""
    root = np.sqrt(1 - rate)
    length, momentum = 4 / (1 + root) ** 2, ((1 - root) / (1 + root)) ** 2
    for j in range(len(columns)):
        steps[j] = length * (1 / sums[j] - 1) + momentum * steps[j] if rate else 0.0
        columns[j] *= max(1 + steps[j], 0.5) if rate else 1 / sums[j]


def _newton_step(density: Array, a: Array, b: Array, errors: Array) -> Array:
    """A damped step in g up the dual, in which f is always the best for g."""
    sums, choices = times(a, density), density * b[:, None]
    matrix = b[:, None] - (density * a[..., None]).mT @ choices
    np.einsum("sjj->sj", matrix)[:] += sums + RIDGE + 0.01 * np.minimum(errors, 1)[:, None]
    step: Array = np.linalg.solve(matrix, (1 - sums)[..., None])[..., 0]
    step *= np.minimum(1, 30 / np.abs(step).max(axis=1, keepdims=True))
    for _ in range(20):
        gain = np.vecdot(b, step) - np.vecdot(a, np.log1p(times(np.expm1(step), choices.mT)))
        if (good := (gain >= 0) | (np.abs(step).max(axis=1) < 0.1)).all():
            break
        step[~good] /= 2
    return step
