"""The dual active-set method for one strictly convex QP: Goldfarb and Idnani (1983).

It starts at the unconstrained minimum, and adds the most violated constraint to a working set until none is violated.
With W H Wᵀ = I and d = -Wᵀ y, the QP is a projection. Each working row of J Wᵀ is kept as a row of
`triangle` @ `basis`, where `basis` is orthonormal.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt.dense import (
    add_multiple,
    add_rows,
    back_substitute,
    clear,
    dot,
    forward_substitute,
    max_abs,
    multiply,
    orthogonalize,
    set_multiple,
)
from karush.plugins.nodes.kkt.tolerances import TINY
from karush.toolkit.jit.kernels import inlined, inner

# The roles of a row. A skipped one depends on the working rows, or contradicts them.
_FREE = 0
_WORKING = 1
_SKIPPED = 2

_MAX_TURNS_PER_UNKNOWN = 10
"""Each row enters about once, so a solve that takes more is cycling."""
_VIOLATION = 1e-14
"""A row counts as violated above this share of the size of its terms."""
_DEPENDENT_VIOLATION = 1e-10
"""A row that depends on the working ones is met, to rounding, within this share of its constant's size..."""
_PATH_ROUNDING = 1e-13
"""...plus this share of the farthest that the iterates have been."""
_NEGLIGIBLE_TRADE = 1e-12
"""A working row with a smaller share in the entering one does not block it."""


class Workspace(NamedTuple):
    """Memory for `solve_qp`. Afterwards it holds the factors, and `indices[0]` lists the working rows."""

    basis: Array
    triangle: Array
    vectors: Array
    indices: Array


def workspace(size: int, rows: int) -> Workspace:
    """For a QP with `size` variables and `rows` constraints."""
    longest = max(size, rows) + 1
    return Workspace(
        basis=np.empty((size, size)),
        triangle=np.empty((size + 1, size + 1)),
        vectors=np.empty((5, longest)),
        indices=np.empty((2, longest), np.int64),
    )


@inner
def solve_qp(
    whitening: Array, jacobian: Array, values: Array, scales: Array, equalities: int, answer: Array, work: Workspace
) -> int:
    """Minimise dᵀH d / 2 + gᵀd with c + J d <= 0, and = 0 in the first rows.

    `whitening` is W, `values` is c, and `scales` has the size of each row's terms. `answer` goes in with g first, and
    comes out as d and the multipliers. A constraint that contradicts the others is left violated. The result is the
    number of working rows.
    """
    size = len(whitening)
    rows = len(values)
    basis, triangle, vectors, indices = work
    step = answer[:size]
    multipliers = answer[size:]
    working = indices[0]
    roles = indices[1]
    y = vectors[0, :size]
    normal = vectors[1, :size]
    trade = vectors[2]
    lengths = vectors[3]
    slopes = vectors[4]

    for j in range(rows):
        multipliers[j] = 0.0
        roles[j] = _FREE
        lengths[j] = np.sqrt(dot(jacobian[j], jacobian[j], size))
    multiply(y, whitening, size, step, size, True)
    count = len(y[:0])  # A literal 0 would make Numba compile every callee twice.
    farthest = 0.0
    for turn in range(_MAX_TURNS_PER_UNKNOWN * (size + rows) + 1):
        clear(step, size)
        add_rows(step, -1.0, y, whitening, size, size)
        multiply(slopes, jacobian, rows, step, size, False)
        step_size = max_abs(step, size)
        farthest = max(farthest, step_size)
        row = turn if turn < equalities else _most_violated(step_size, slopes, values, scales, lengths, roles)
        if row < 0:
            break
        excess = values[row] + slopes[row]
        rounding = _DEPENDENT_VIOLATION * scales[row] + _PATH_ROUNDING * farthest * lengths[row]
        roles[row] = _SKIPPED
        # Raise this row's multiplier until it is met, dropping each working row whose multiplier reaches zero.
        while True:
            multiply(normal, whitening, size, jacobian[row], size, True)
            length = orthogonalize(normal, basis, count, triangle[count], trade)
            if length == 0 and abs(excess) <= rounding:
                break
            # Raising this row's multiplier by t lowers those of the working rows by t * trade.
            set_multiple(trade, 1.0, triangle[count], count)
            back_substitute(triangle, trade, count)
            amount = excess / length**2 if length else np.inf
            leaving = -1
            for k in range(count):
                falls = trade[k] * lengths[working[k]] > _NEGLIGIBLE_TRADE * lengths[row]
                if working[k] >= equalities and falls and multipliers[working[k]] < amount * trade[k]:
                    amount = multipliers[working[k]] / trade[k]
                    leaving = k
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
                triangle[count, count] = length
                working[count] = row
                roles[row] = _WORKING
                count += 1
                break
            multipliers[working[leaving]] = 0.0
            roles[working[leaving]] = _FREE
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
def _most_violated(step_size: float, slopes: Array, values: Array, scales: Array, lengths: Array, roles: Array) -> int:
    """The free row whose half-space is farthest from the step, or -1 if all are met."""
    worst = -1
    distance = 0.0
    for j in range(len(values)):
        if roles[j] == _FREE:
            excess = values[j] + slopes[j]
            if excess > _VIOLATION * (scales[j] + step_size * lengths[j]) and excess > distance * lengths[j]:
                worst = j
                distance = excess / (lengths[j] + TINY)
    return worst


@inner
def _drop(leaving: int, count: int, working: Array, basis: Array, triangle: Array) -> None:
    """Remove a working row, and apply Givens rotations until `triangle` is triangular again."""
    for k in range(leaving, count):
        working[k] = working[k + 1]
        set_multiple(triangle[k], 1.0, triangle[k + 1], k + 2)
    for k in range(leaving, count):
        radius = np.hypot(triangle[k, k], triangle[k, k + 1])
        cos = triangle[k, k] / radius
        sin = triangle[k, k + 1] / radius
        for i in range(k, count):
            triangle[i, k], triangle[i, k + 1] = _rotate(cos, sin, triangle[i, k], triangle[i, k + 1])
        for i in range(basis.shape[1]):
            basis[k, i], basis[k + 1, i] = _rotate(cos, sin, basis[k, i], basis[k + 1, i])


@inlined
def _rotate(cos: float, sin: float, a: float, b: float) -> tuple[float, float]:
    return cos * a + sin * b, cos * b - sin * a
