"""Dense linear algebra for compiled kernels, where a call to BLAS would cost more than a small matrix's arithmetic.

No function allocates. Each works on the first `count` entries of its vectors, `WIDTH` of them at a time.
"""

import numpy as np

from karush.core.arrays import Array
from karush.plugins.nodes.kkt import dense_formulas as formulas
from karush.plugins.nodes.kkt.tolerances import MIN_INDEPENDENT_SQUARE, MIN_PIVOT
from karush.toolkit.jit import vector_rows as simd
from karush.toolkit.jit.kernels import inlined, inner, with_formula
from karush.toolkit.jit.vector_rows import WIDE, WIDTH, absolute, load, load_wide, multiply_add, store

_SECOND_PASS_BELOW = 0.3
"""Gram-Schmidt is repeated if it leaves less of a vector's squared length. Twice is enough: Kahan and Parlett."""


@inlined
@with_formula(formulas.dot)
def dot(a: Array, b: Array, count: int) -> float:
    sums = simd.zeros()
    for i in range(0, count, WIDTH):
        sums = multiply_add(load(a, i, count), load(b, i, count), sums)
    total: float = simd.total(sums)
    return total


@inlined
@with_formula(formulas.abs_dot)
def abs_dot(row: Array, x: Array, count: int) -> tuple[float, float]:
    """|row| · |x|, and the sum of |row|."""
    products = simd.zeros()
    sums = simd.zeros()
    for i in range(0, count, WIDTH):
        sizes = absolute(load(row, i, count))
        products = multiply_add(sizes, absolute(load(x, i, count)), products)
        sums = multiply_add(sizes, 1.0, sums)
    return simd.total(products), simd.total(sums)


@inlined
@with_formula(formulas.add_multiple)
def add_multiple(target: Array, factor: float, source: Array, count: int) -> None:
    """target += factor * source"""
    for i in range(0, count, WIDTH):
        store(target, i, count, multiply_add(factor, load(source, i, count), load(target, i, count)))


@inlined
@with_formula(formulas.add_abs)
def add_abs(target: Array, factor: float, source: Array, count: int) -> None:
    """target += |factor * source|"""
    for i in range(0, count, WIDTH):
        store(target, i, count, multiply_add(abs(factor), absolute(load(source, i, count)), load(target, i, count)))


@inlined
@with_formula(formulas.set_multiple)
def set_multiple(target: Array, factor: float, source: Array, count: int) -> None:
    """target = factor * source"""
    for i in range(0, count, WIDTH):
        store(target, i, count, multiply_add(factor, load(source, i, count), -0.0))


@inlined
@with_formula(formulas.clear)
def clear(target: Array, count: int) -> None:
    for i in range(0, count, WIDTH):
        store(target, i, count, simd.zeros())


@inlined
@with_formula(formulas.max_abs)
def max_abs(vector: Array, count: int) -> float:
    sizes = simd.zeros()
    for i in range(0, count, WIDTH):
        sizes = simd.greater(absolute(load(vector, i, count)), sizes)
    result: float = simd.greatest(sizes)
    return result


@inlined
def max_entry(vector: Array, count: int) -> float:
    """The greatest entry. Four maxima run side by side, because each comparison waits for the one before it."""
    a = b = c = d = vector[0]
    for i in range(0, count - 3, 4):
        a = _greater(vector[i], a)
        b = _greater(vector[i + 1], b)
        c = _greater(vector[i + 2], c)
        d = _greater(vector[i + 3], d)
    for i in range(count - count % 4, count):
        a = _greater(vector[i], a)
    return float(max(a, b, c, d))


@inlined
def _greater(a: float, b: float) -> float:
    """One instruction, where `max` takes several to treat NaN."""
    return a if a > b else b


@inlined
def max_abs_diagonal(matrix: Array) -> float:
    result = 0.0
    for i in range(len(matrix)):
        result = _greater(abs(matrix[i, i]), result)
    return result


@inlined
@with_formula(formulas.multiply)
def multiply(target: Array, matrix: Array, rows: int, x: Array, count: int, lower: bool) -> None:
    """target = M x, for the first `rows` rows, four at a time. `lower` says that M is zero above its diagonal."""
    last = rows - 1
    for i in range(0, rows, WIDTH):
        first = matrix[i]
        second = matrix[min(i + 1, last)]
        third = matrix[min(i + 2, last)]
        fourth = matrix[min(i + 3, last)]
        a = b = c = d = simd.zeros()
        columns = min(i + WIDTH, count) if lower else count
        for j in range(0, columns, WIDTH):
            part = load(x, j, count)
            a = multiply_add(load(first, j, count), part, a)
            b = multiply_add(load(second, j, count), part, b)
            c = multiply_add(load(third, j, count), part, c)
            d = multiply_add(load(fourth, j, count), part, d)
        store(target, i, rows, simd.totals(a, b, c, d))


@inlined
@with_formula(formulas.add_rows)
def add_rows(target: Array, sign: float, weights: Array, matrix: Array, count: int, lower: int) -> None:
    """target += sign * Mᵀ weights. In its first `lower` columns, M is zero above the diagonal."""
    for j in range(0, count, WIDE):
        sums = load_wide(target, j, count)
        first = j if min(j + WIDE, count) <= lower else 0
        # An unsigned index spares Numba the test for a negative one.
        for i in range(np.uint64(first), np.uint64(len(weights))):
            sums = multiply_add(sign * weights[i], load_wide(matrix[i], j, count), sums)
        store(target, j, count, sums)


@inner
def forward_substitute(lower: Array, x: Array, count: int) -> None:
    """x = L⁻¹ x"""
    for i in range(count):
        x[i] = (x[i] - dot(lower[i], x, i)) / lower[i, i]


@inlined
def back_substitute(lower: Array, x: Array, count: int) -> None:
    """x = L⁻ᵀ x"""
    for i in range(count - 1, -1, -1):
        x[i] *= 1 / lower[i, i]
        add_multiple(x, -x[i], lower[i], i)


@inner
def inverse_cholesky(
    hessian: Array, jacobian: Array, penalties: Array, shift: float, floor: float, result: Array
) -> bool:
    """Write W = L⁻¹, where H + Jᵀ diag(penalties) J + shift I = L Lᵀ. False if a pivot is below `floor` or rounding.

    It is Cholesky's elimination on [H, I] in one square: each column of Lᵀ, once used, makes room for one of W.
    """
    size = len(hessian)
    has_penalties = max_abs(penalties, len(penalties)) > 0
    for i in range(size):
        set_multiple(result[i], 1.0, hessian[i], size)
        if has_penalties:
            for j in range(len(penalties)):
                if penalties[j] != 0:
                    add_multiple(result[i], penalties[j] * jacobian[j, i], jacobian[j], size)
        clear(result[i], i)
    for i in range(size):
        row = result[i]
        diagonal = row[i] + shift
        add_rows(row, -1.0, result[:i, i], result, size, i)
        pivot = row[i] + shift
        if not pivot > max(floor, MIN_PIVOT * diagonal):
            return False
        for k in range(i):
            result[k, i] = 0.0
        set_multiple(row, 1 / np.sqrt(pivot), row, size)
        row[i] = 1 / np.sqrt(pivot)
    return True


@inner
def orthogonalize(vector: Array, basis: Array, count: int, coordinates: Array, scratch: Array) -> float:
    """Move the parts of `vector` along `count` orthonormal rows into `coordinates`, by Gram-Schmidt.

    The result is the length that remains, or 0 if that is rounding.
    """
    size = basis.shape[1]
    square_before = dot(vector, vector, size)
    square = square_before
    if count:
        square = _project_out(vector, basis, count, coordinates)
        if not square > _SECOND_PASS_BELOW * square_before:
            square = _project_out(vector, basis, count, scratch)
            add_multiple(coordinates, 1.0, scratch, count)
    if count < size and square > MIN_INDEPENDENT_SQUARE * square_before:
        return float(np.sqrt(square))
    return 0.0


@inlined
def _project_out(vector: Array, basis: Array, count: int, coordinates: Array) -> float:
    """One pass of Gram-Schmidt. The result is the squared length that remains."""
    size = basis.shape[1]
    multiply(coordinates, basis, count, vector, size, False)
    add_rows(vector, -1.0, coordinates[:count], basis, size, 0)
    return dot(vector, vector, size)
