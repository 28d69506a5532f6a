"""The dual active-set method for one strictly convex QP: Goldfarb and Idnani (1983).

With W H Wᵀ = I and d = -Wᵀ y, the QP is a projection. Each working row of J Wᵀ is kept as a row of
`triangle` @ `basis`, where `basis` is orthonormal.
"""

from typing import Any

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import (
    add_multiple,
    add_rows,
    back_substitute,
    clear,
    dot,
    forward_substitute,
    largest,
    multiply,
    orthogonalize,
    set_multiple,
)
from karush.toolkit.jit.kernels import inlined, inner

_FREE, _WORKING, _SKIPPED = 0, 1, 2


def workspace(size: int, rows: int) -> tuple[Array, Array, Array, Array]:
    longest = max(size, rows) + 1
    return (
        np.empty((size, size)),
        np.empty((size + 1, size + 1)),
        np.empty((5, longest)),
        np.empty((2, longest), np.int64),
    )


@inner
def solve_qp(
    whitening: Array, jacobian: Array, values: Array, scales: Array, equalities: int, answer: Array, work: Any
) -> int:
    """Minimise dᵀH d / 2 + gᵀd with c + J d <= 0, and = 0 in the first rows.

    `answer` goes in with g first, and comes out as d and the multipliers. `work` is a `workspace`. A constraint that
    contradicts the others is left broken. The result is the number of working rows, which `work` lists.
    """
    size, rows = len(whitening), len(values)
    basis, triangle, vectors, indices = work
    step, multipliers, working, roles = answer[:size], answer[size:], indices[0], indices[1]
    y, normal, trade, lengths, slopes = vectors[0, :size], vectors[1, :size], vectors[2], vectors[3], vectors[4]
    for j in range(rows):
        multipliers[j], roles[j], lengths[j] = 0.0, _FREE, np.sqrt(dot(jacobian[j], jacobian[j], size))
    multiply(y, whitening, size, step, size, True)
    count, reach = len(y[:0]), 0.0  # A literal 0 would make Numba compile every callee twice.
    for turn in range(10 * (size + rows) + 1):
        clear(step, size)
        add_rows(step, -1.0, y, whitening, size, size)
        multiply(slopes, jacobian, rows, step, size, False)
        longest = largest(step, size)
        reach = max(reach, longest)
        row = turn if turn < equalities else _most_broken(longest, slopes, values, scales, lengths, roles)
        if row < 0:
            break
        excess, roles[row] = values[row] + slopes[row], _SKIPPED
        while True:
            multiply(normal, whitening, size, jacobian[row], size, True)
            length = orthogonalize(normal, basis, count, triangle[count], trade)
            if length == 0 and abs(excess) <= 1e-10 * scales[row] + 1e-13 * reach * lengths[row]:
                break
            # Raising this row's multiplier by t lowers those of the working rows by t * trade.
            set_multiple(trade, 1.0, triangle[count], count)
            back_substitute(triangle, trade, count)
            amount, leaving = excess / length**2 if length else np.inf, -1
            noise = 1e-12 * lengths[row]
            for k in range(count):
                blocks = working[k] >= equalities and trade[k] * lengths[working[k]] > noise
                if blocks and multipliers[working[k]] < amount * trade[k]:
                    amount, leaving = multipliers[working[k]] / trade[k], k
            if not abs(amount) < np.inf:
                break
            for k in range(count):
                multipliers[working[k]] -= amount * trade[k]
            multipliers[row] += amount
            if length:
                add_multiple(y, amount, normal, size)
                excess -= amount * length**2
            if leaving < 0:
                set_multiple(basis[count], 1 / length, normal, size)
                triangle[count, count], working[count], roles[row] = length, row, _WORKING
                count += 1
                break
            multipliers[working[leaving]], roles[working[leaving]] = 0.0, _FREE
            count -= 1
            _drop(leaving, count, working, basis, triangle)
    # The path began at the unconstrained minimum. If that is far, its rounding still shows in the working rows.
    for k in range(count):
        trade[k] = values[working[k]] + slopes[working[k]]
    forward_substitute(triangle, trade, count)
    clear(normal, size)
    add_rows(normal, 1.0, trade[:count], basis, size, 0)
    add_rows(step, -1.0, normal, whitening, size, size)
    return count


@inlined
def _most_broken(reach: float, slopes: Array, values: Array, scales: Array, lengths: Array, roles: Array) -> int:
    worst, distance = -1, 0.0
    for j in range(len(values)):
        if roles[j] == _FREE:
            excess = values[j] + slopes[j]
            if excess > 1e-14 * (scales[j] + reach * lengths[j]) and excess > distance * lengths[j]:
                worst, distance = j, excess / (lengths[j] + 1e-300)
    return worst


@inner
def _drop(leaving: int, count: int, working: Array, basis: Array, triangle: Array) -> None:
    """Remove a working row, and rotate the basis until `triangle` is triangular again."""
    for k in range(leaving, count):
        working[k] = working[k + 1]
        set_multiple(triangle[k], 1.0, triangle[k + 1], k + 2)
    for k in range(leaving, count):
        radius = np.hypot(triangle[k, k], triangle[k, k + 1])
        cos, sin = triangle[k, k] / radius, triangle[k, k + 1] / radius
        for i in range(k, count):
            a, b = triangle[i, k], triangle[i, k + 1]
            triangle[i, k], triangle[i, k + 1] = cos * a + sin * b, cos * b - sin * a
        for i in range(basis.shape[1]):
            a, b = basis[k, i], basis[k + 1, i]
            basis[k, i], basis[k + 1, i] = cos * a + sin * b, cos * b - sin * a
