"""What the vector loops in `dense` compute, in NumPy. A kernel calls these until it is compiled.

Their results are NumPy's floats, which divide by zero as machine code does.
"""

import numpy as np

from karush.core.arrays import Array


def dot(a: Array, b: Array, count: int) -> float:
    product: float = a[:count].dot(b[:count])
    return product


def abs_dot(row: Array, x: Array, count: int) -> tuple[float, float]:
    sizes = abs(row[:count])
    return sizes.dot(abs(x[:count])), np.add.reduce(sizes)


def add_multiple(target: Array, factor: float, source: Array, count: int) -> None:
    target[:count] += factor * source[:count]


def add_abs(target: Array, factor: float, source: Array, count: int) -> None:
    target[:count] += abs(factor * source[:count])


def set_multiple(target: Array, factor: float, source: Array, count: int) -> None:
    target[:count] = factor * source[:count]


def clear(target: Array, count: int) -> None:
    target[:count] = 0.0


def max_abs(vector: Array, count: int) -> float:
    size: float = np.fmax.reduce(abs(vector[:count]), initial=0.0)
    return size


def multiply(target: Array, matrix: Array, rows: int, x: Array, count: int, lower: bool) -> None:
    target[:rows] = matrix[:rows, :count].dot(x[:count])


def add_rows(target: Array, sign: float, weights: Array, matrix: Array, count: int, lower: int) -> None:
    target[:count] += sign * weights.dot(matrix[: len(weights), :count])
