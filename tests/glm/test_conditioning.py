from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import karush as ks
from karush import glm, testing
from karush.plugins.glm.links import Logit

RANDOM = np.random.default_rng(0)
NEGATIVE, YEARS = RANDOM.uniform(-9, -3, 200), RANDOM.integers(1990, 2025, 200).astype(float)


def powers(values, degree):
    return values[:, None] ** np.arange(1, degree + 1)


def exact_least_squares(x, y, ridge=0):
    """The estimates and the diagonal of the inverse Gram matrix, in rational arithmetic."""
    design = np.array([[Fraction(1), *map(Fraction, row)] for row in x])
    size = design.shape[1]
    gram = design.T @ design + np.diag([0] + [Fraction(ridge)] * (size - 1))
    table = np.column_stack([gram, design.T @ np.array([*map(Fraction, y)]), np.eye(size, dtype=int).astype(object)])
    for pivot in range(size):
        table[pivot] /= table[pivot, pivot]
        for row in {*range(size)} - {pivot}:
            table[row] -= table[row, pivot] * table[pivot]
    return table[:, size].astype(float), np.diag(table[:, size + 1 :]).astype(float)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ridge", [0, 1e-6])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("values", "degree"), [(NEGATIVE, 7), (NEGATIVE, 10), (YEARS, 4)])
def test_raw_powers_get_the_exact_estimates_and_errors(values, degree, store, ridge):
    x, y = powers(values, degree), np.sin(values / 3) + np.random.default_rng(1).normal(size=200)
    estimates, variances = exact_least_squares(x, y, ridge)
    result = glm.fit(store(x), y, ridge=ridge)
    errors = np.sqrt(variances * result.dispersion)
    assert (result.rank, result.collinear) == (degree + 1, ())
    assert (np.abs(result.estimates - estimates) < 1e-4 * errors).all()
    np.testing.assert_allclose(result.standard_errors, errors[1:], rtol=1e-4)


@pytest.mark.parametrize("family", ["poisson", "bernoulli"])
def test_raw_powers_predict_as_an_orthogonal_basis_does(family):
    y = np.random.default_rng(2).binomial(1, 0.3 + 0.2 * np.sin(YEARS / 5))
    basis = np.polynomial.legendre.legvander((YEARS - 2007) / 17, 4)
    wanted = sm.GLM(y, basis, {"poisson": sm.families.Poisson, "bernoulli": sm.families.Binomial}[family]()).fit()
    result = glm.fit(powers(YEARS, 4), y, family)
    np.testing.assert_allclose(result.predict(powers(YEARS, 4)), wanted.fittedvalues, rtol=1e-5)
    z = result.coefficients[-1] / result.standard_errors[-1]
    assert z == pytest.approx(wanted.tvalues[-1], rel=1e-4)


def test_a_true_dependence_among_raw_powers_is_still_named():
    other = np.random.default_rng(3).normal(size=200)
    with pytest.warns(UserWarning, match="Collinear: column 4, column 5\\."):
        result = glm.fit(np.column_stack([powers(YEARS, 4), other, 2 * other]), np.sin(YEARS) + other)
    assert result.rank == 6


@given(st.integers(-8, 8), st.integers(0, 7), st.sampled_from(["gaussian", "poisson", "negative_binomial"]))
def test_units_offsets_and_counts_change_nothing(unit_digits, offset_digits, family):
    random = np.random.default_rng(4)
    x, counts = random.normal(size=(60, 2)), random.integers(1, 4, 60)
    y = random.negative_binomial(3, 3 / (3 + np.exp(1 + x[:, 0] / 2)))
    plain = glm.fit(x.repeat(counts, 0), y.repeat(counts), family)
    moved = (x + 10.0**offset_digits) * 10.0**unit_digits
    result = glm.fit(moved, y, family, counts=counts)
    np.testing.assert_allclose(result.predict(moved), plain.predict(x), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(result.standard_errors * 10.0**unit_digits, plain.standard_errors, rtol=1e-5)


def test_misaligned_and_masked_rows_are_refused():
    frame = pd.DataFrame({"x": NEGATIVE, "y": YEARS})
    with pytest.raises(ks.InputError, match="another order"):
        glm.fit(frame[["x"]][::-1], frame["y"])
    with pytest.raises(ks.InputError, match="row 3, column 0 is nan"):
        glm.fit(np.ma.masked_equal(np.arange(200)[:, None], 3), YEARS)


def test_the_check_of_a_link_finds_a_wrong_slope():
    class Wrong(Logit):
        def slope(self, eta, mean):
            return mean

    with pytest.raises(AssertionError, match="slope is the derivative"):
        testing.check_link(Wrong)
