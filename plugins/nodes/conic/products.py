"""Products with batches of sparse arrays that share one pattern, which SciPy would take one sample at a time.

In each, an operand has a row for each sample, or one row that they share.
"""

from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import SparseMatrices
from karush.toolkit.jit.kernels import as_kernel_array, inlined, kernel, with_formula

ONE = np.ones((1, 1))
"""The right operand that makes a `BilinearMap` linear."""


class BilinearMap(NamedTuple):
    """Term k adds coefficients[k] * left[lefts[k]] * right[rights[k]] to the entry places[k] of the result."""

    places: Array
    lefts: Array
    rights: Array
    coefficients: Array

    def add_to(self, result: Array, left: Array, right: Array) -> None:
        """A result with one row gets the sum over the samples."""
        _add_terms(*self, as_kernel_array(left), as_kernel_array(right), result)


def matvec(matrices: SparseMatrices, x: Array, transpose: bool = False, absolute: bool = False) -> Array:
    """M x or Mᵀx for each sample. With `absolute`, |M| |x|."""
    rows, columns = (matrices.columns, matrices.rows) if transpose else (matrices.rows, matrices.columns)
    products = np.zeros((max(len(x), len(matrices.values)), matrices.shape[1 if transpose else 0]))
    _matvec(rows, columns, matrices.values, as_kernel_array(x), absolute, products)
    return products


@kernel
def _add_terms(
    places: Array, lefts: Array, rights: Array, coefficients: Array, left: Array, right: Array, result: Array
) -> None:
    for b in range(max(len(left), len(right), len(result))):
        first = left[b % len(left)]
        second = right[b % len(right)]
        _add_sample_terms(result[b % len(result)], places, coefficients, first, lefts, second, rights)


@kernel
def _matvec(rows: Array, columns: Array, values: Array, x: Array, absolute: bool, products: Array) -> None:
    for b in range(len(products)):
        _add_product(products[b], rows, columns, values[b % len(values)], x[b % len(x)], absolute)


def _sample_terms_formula(
    sums: Array, places: Array, coefficients: Array, first: Array, lefts: Array, second: Array, rights: Array
) -> None:
    np.add.at(sums, places, coefficients * first[lefts] * second[rights])


@inlined
@with_formula(_sample_terms_formula)
def _add_sample_terms(
    sums: Array, places: Array, coefficients: Array, first: Array, lefts: Array, second: Array, rights: Array
) -> None:
    for k in range(len(places)):
        sums[places[k]] += coefficients[k] * first[lefts[k]] * second[rights[k]]


def _product_formula(sums: Array, rows: Array, columns: Array, entries: Array, vector: Array, absolute: bool) -> None:
    terms = entries * vector[columns]
    np.add.at(sums, rows, abs(terms) if absolute else terms)


@inlined
@with_formula(_product_formula)
def _add_product(sums: Array, rows: Array, columns: Array, entries: Array, vector: Array, absolute: bool) -> None:
    for k in range(len(rows)):
        term = entries[k] * vector[columns[k]]
        sums[rows[k]] += abs(term) if absolute else term
