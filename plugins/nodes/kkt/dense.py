"""The dense linear algebra that the kernels share. Each function works on the first `count` entries of its vectors."""

import numpy as np

from karush.core.arrays import Array
from karush.toolkit.jit import vector_rows as simd
from karush.toolkit.jit.kernels import inlined, inner
from karush.toolkit.jit.vector_rows import WIDE, WIDTH, absolute, load, load_wide, multiply_add, store


@inlined
def dot(a: Array, b: Array, count: int) -> float:
    sums = simd.zeros()
    for i in range(0, count, WIDTH):
        sums = multiply_add(load(a, i, count), load(b, i, count), sums)
    total: float = simd.total(sums)
    return total


@inlined
def weigh(row: Array, x: Array, count: int) -> tuple[float, float]:
    """The sums of |row * x| and of |row|."""
    weighted = plain = simd.zeros()
    for i in range(0, count, WIDTH):
        sizes = absolute(load(row, i, count))
        weighted, plain = multiply_add(sizes, absolute(load(x, i, count)), weighted), multiply_add(sizes, 1.0, plain)
    return simd.total(weighted), simd.total(plain)


@inlined
def add_multiple(target: Array, factor: float, source: Array, count: int) -> None:
    for i in range(0, count, WIDTH):
        store(target, i, count, multiply_add(factor, load(source, i, count), load(target, i, count)))


@inlined
def add_sizes(target: Array, factor: float, source: Array, count: int) -> None:
    """Add |factor * source|."""
    for i in range(0, count, WIDTH):
        store(target, i, count, multiply_add(abs(factor), absolute(load(source, i, count)), load(target, i, count)))


@inlined
def set_multiple(target: Array, factor: float, source: Array, count: int) -> None:
    for i in range(0, count, WIDTH):
        store(target, i, count, multiply_add(factor, load(source, i, count), -0.0))


@inlined
def clear(target: Array, count: int) -> None:
    for i in range(0, count, WIDTH):
        store(target, i, count, simd.zeros())


@inlined
def largest(vector: Array, count: int) -> float:
    sizes = simd.zeros()
    for i in range(0, count, WIDTH):
        sizes = simd.greater(absolute(load(vector, i, count)), sizes)
    result: float = simd.greatest(sizes)
    return result


@inlined
def highest(vector: Array, count: int) -> float:
    """The greatest entry. Four run side by side, because each comparison waits for the one before it."""
    a = b = c = d = vector[0]
    for i in range(0, count - 3, 4):
        a, b = vector[i] if vector[i] > a else a, vector[i + 1] if vector[i + 1] > b else b
        c, d = vector[i + 2] if vector[i + 2] > c else c, vector[i + 3] if vector[i + 3] > d else d
    for i in range(count - count % 4, count):
        a = vector[i] if vector[i] > a else a
    return float(max(a, b, c, d))


@inlined
def largest_diagonal(matrix: Array) -> float:
    result = 0.0
    for i in range(len(matrix)):
        result = abs(matrix[i, i]) if abs(matrix[i, i]) > result else result
    return result


@inlined
def multiply(target: Array, matrix: Array, rows: int, x: Array, count: int, lower: bool) -> None:
    """target = M x, for the first `rows` rows. `lower` says that M is zero above its diagonal."""
    last = rows - 1
    for i in range(0, rows, WIDTH):
        first, second = matrix[i], matrix[min(i + 1, last)]
        third, fourth = matrix[min(i + 2, last)], matrix[min(i + 3, last)]
        a = b = c = d = simd.zeros()
        for j in range(0, min(i + WIDTH, count) if lower else count, WIDTH):
            part = load(x, j, count)
            a, b = multiply_add(load(first, j, count), part, a), multiply_add(load(second, j, count), part, b)
            c, d = multiply_add(load(third, j, count), part, c), multiply_add(load(fourth, j, count), part, d)
        store(target, i, rows, simd.totals(a, b, c, d))


@inlined
def add_rows(target: Array, sign: float, weights: Array, matrix: Array, count: int, lower: int) -> None:
    """Add sign * Mᵀ weights, with a row for each weight. In `lower` columns, M is zero above the diagonal."""
    for j in range(0, count, WIDE):
        sums = load_wide(target, j, count)
        first = j if min(j + WIDE, count) <= lower else 0
        # An unsigned index spares Numba the test for a negative one.
        for i in range(np.uint64(first), np.uint64(len(weights))):
            sums = multiply_add(sign * weights[i], load_wide(matrix[i], j, count), sums)
        store(target, j, count, sums)


@inner
def forward_substitute(lower: Array, x: Array, count: int) -> None:
    """x <- L⁻¹ x"""
    for i in range(count):
        x[i] = (x[i] - dot(lower[i], x, i)) / lower[i, i]


@inlined
def back_substitute(lower: Array, x: Array, count: int) -> None:
    """x <- L⁻ᵀ x"""
    for i in range(count - 1, -1, -1):
        x[i] *= 1 / lower[i, i]
        add_multiple(x, -x[i], lower[i], i)


@inner
def whiten(hessian: Array, jacobian: Array, penalties: Array, shift: float, floor: float, result: Array) -> bool:
    """Find W = L⁻¹ for H + Jᵀ diag(penalties) J + shift I = L Lᵀ, if every pivot is above `floor` and rounding.

    It is Cholesky's elimination on [H, I] in one square: each column of Lᵀ, once used, makes room for one of W.
    """
    size, penalized = len(hessian), largest(penalties, len(penalties)) > 0
    for i in range(size):
        set_multiple(result[i], 1.0, hessian[i], size)
        for j in range(len(penalties) if penalized else 0):
            if penalties[j] != 0:
                add_multiple(result[i], penalties[j] * jacobian[j, i], jacobian[j], size)
        clear(result[i], i)
    for i in range(size):
        row, diagonal = result[i], result[i, i] + shift
        add_rows(row, -1.0, result[:i, i], result, size, i)
        pivot = row[i] + shift
        if not pivot > max(floor, 1e-10 * diagonal):
            return False
        for k in range(i):
            result[k, i] = 0.0
        set_multiple(row, 1 / np.sqrt(pivot), row, size)
        row[i] = 1 / np.sqrt(pivot)
    return True


@inner
def orthogonalize(vector: Array, basis: Array, count: int, coordinates: Array, scratch: Array) -> float:
    """Take the parts along `count` orthonormal rows out of `vector`. Its remaining length, or 0 if that is noise."""
    size = basis.shape[1]
    before = after = dot(vector, vector, size)
    for turn in range(2 if count else 0):
        parts = scratch if turn else coordinates
        multiply(parts, basis, count, vector, size, False)
        add_rows(vector, -1.0, parts[:count], basis, size, 0)
        add_multiple(coordinates, 1.0, scratch, count * turn)
        after = dot(vector, vector, size)
        if after > 0.3 * before:
            break
    return float(np.sqrt(after)) if count < size and after > 1e-22 * before else 0.0
