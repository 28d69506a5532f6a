"""The dual potentials of entropic transport, by Sinkhorn's scaling and, where that crawls, by Newton's method.

The plan is a bᵀ * exp(f + g - sharpness * cost). A sharp problem is reached through blunter ones: Schmitzer (2019).
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.node import Status
from karush.plugins.node_solvers.compiled import kernel, on_all_cores
from karush.plugins.node_solvers.dense import add_multiple, dot, set_multiple
from karush.plugins.node_solvers.residual import TOLERANCE
from karush.plugins.nodes.implicit import times

RIDGE = 1e-14
"""Keeps the Newton matrix invertible when the plan falls apart into blocks."""
_WIDEST_EXPONENT = 100.0
_MOST_ROUNDS = 100


def find_potentials(sharpness: float, cost: Array, a: Array, b: Array) -> list[Array]:
    """The status codes, the residuals, f and g side by side, and exp(f + g - sharpness * cost)."""
    samples = max(len(cost), len(a), len(b))
    exponents = np.multiply(cost, np.full((samples, 1, 1), -sharpness))
    a, b = (np.broadcast_to(x, (samples, x.shape[1])) for x in (a, b))
    code = _screen(exponents, a, b)
    if code.any():
        exponents[code > 0], a, b = 0, np.where(code[:, None], 1, a), np.where(code[:, None], 1, b)
    a, b = a / a.sum(axis=1, keepdims=True), b / b.sum(axis=1, keepdims=True)
    f = -exponents.max(axis=2)
    exponents += f[..., None]
    spread = -exponents.min(where=exponents > -np.inf, initial=0.0)
    levels = max(int(np.ceil(np.log(spread / _WIDEST_EXPONENT + 1e-300) / np.log(4))), 0)
    g = np.zeros_like(b)
    for level in range(levels, -1, -1):
        g *= 4
        shift, density, error = _balance(
            exponents / 4**level if level else exponents, g, a, b, 1e-2 if level else 1e-13
        )
    code[(code == 0) & ~(error <= TOLERANCE)] = Status.NOT_CONVERGED
    return [code, error, np.concatenate([f + shift, g], axis=1), density]


def _screen(exponents: Array, a: Array, b: Array) -> Array:
    if (negative := (a < 0).any(axis=1) | (b < 0).any(axis=1)).any():
        raise InputError(f"a and b must not be negative, but sample {negative.argmax()} has an entry that is.")
    rows, columns, total = exponents.max(axis=2), exponents.max(axis=1), a.sum(axis=1)
    finite = (rows < np.inf).all(axis=1) & np.isfinite(total + b.sum(axis=1))
    # The slack allows for masses that were normalised in float32.
    balanced = (np.abs(b.sum(axis=1) - total) < 1e-5 * total) & np.isfinite(rows.sum(axis=1) + columns.sum(axis=1))
    return np.select([~finite, ~balanced], [Status.NOT_FINITE, Status.INFEASIBLE])


def _balance(exponents: Array, g: Array, a: Array, b: Array, goal: float) -> tuple[Array, Array, Array]:
    """Improve g in place until the marginals are within `goal`. It returns f, the density and the error."""
    f, error, samples = np.empty_like(a), np.full(len(a), np.inf), np.arange(len(a))
    density = np.empty(0)
    for _ in range(_MOST_ROUNDS):
        whole = len(samples) == len(a)
        part = (exponents if whole else exponents[samples]) + g[samples, None]
        peaks = part.max(axis=2)
        part -= peaks[..., None]
        np.exp(np.maximum(part, -300, out=part), out=part)
        rows, columns, errors = np.empty_like(peaks), np.ones_like(g[samples]), np.empty(len(samples))
        on_all_cores(
            _scale,
            len(part),
            100 * part[0].size,
            part,
            a[samples],
            b[samples],
            goal,
            rows,
            columns,
            errors,
            scratch=[b.shape[1]] * 2,
        )
        f[samples], g[samples] = np.log(rows) - peaks, g[samples] + np.log(columns)
        if whole:
            density = part
        else:
            density[samples] = part
        going = (errors > goal) & ((errors > 1e-11) | (errors < error[samples] / 2))
        error[samples], samples = errors, samples[going]
        if not len(samples):
            break
        g[samples] += _newton_step(part[going], a[samples], b[samples], errors[going])
    return f, density, error


@kernel
def _scale(first: int, last: int, *batch: Any) -> None:
    """Scale each matrix in place until its rows are exact and its columns are within the goal, or progress is slow."""
    matrices, a, b, goal, rows, columns, errors, sums, weights = batch
    height, width = matrices.shape[1:]
    for s in range(first, last):
        matrix, earlier = matrices[s], np.inf
        set_multiple(weights, 1.0, b[s], width)
        for sweep in range(1, 400):
            sums[:] = 0.0
            for i in range(height):
                rows[s, i] = 1 / dot(matrix[i], weights, width)
                add_multiple(sums, a[s, i] * rows[s, i], matrix[i], width)
            errors[s] = 0.0
            for j in range(width):
                errors[s] = max(errors[s], abs(sums[j] * columns[s, j] - 1))
            if errors[s] <= goal or sweep == 399 or (sweep % 10 == 0 and errors[s] > earlier / 2):
                break
            earlier = errors[s] if sweep % 10 == 0 else earlier
            for j in range(width):
                columns[s, j] = 1 / sums[j]
                weights[j] = b[s, j] / sums[j]
        for i in range(height):
            for j in range(width):
                matrix[i, j] *= rows[s, i] * columns[s, j]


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
