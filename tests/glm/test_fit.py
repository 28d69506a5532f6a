import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.linear_model import LogisticRegression, Ridge

import karush as ks
from karush import glm, ops


@pytest.fixture
def counts():
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 3))
    return x, random.poisson(np.exp(0.5 + x @ [0.4, -0.3, 0.0])).astype(float)


@pytest.mark.parametrize(
    ("family", "label", "support"),
    [
        ("bernoulli", 2, "0 and 1"),
        ("poisson", -1, "whole numbers of at least 0"),
        ("poisson", 0.5, "whole numbers of at least 0"),
        ("negative_binomial", np.nan, "whole numbers of at least 0"),
        ("gamma", 0, "numbers above 0"),
        ("inverse_gaussian", -1, "numbers above 0"),
        ("tweedie", -1, "numbers of at least 0"),
        ("gaussian", np.inf, "finite numbers"),
        ("binomial", 2, "from 0 to trials=1"),
        (glm.Categorical(3), 3, "0, 1, 2"),
    ],
)
def test_a_label_outside_the_support_names_the_row_and_the_range(counts, family, label, support):
    y = np.ones(300)
    y[17] = label
    with pytest.raises(ks.InputError, match=f"{support}.*row 17"):
        glm.fit(counts[0], y, family)


def test_a_cell_that_is_not_finite_is_named(counts):
    frame = pd.DataFrame(counts[0].copy(), columns=["a", "b", "c"])
    frame.loc[5, "b"] = np.inf
    with pytest.raises(ks.InputError, match="row 5, column 'b'"):
        glm.fit(frame, counts[1], "poisson")


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("rows", [60, 20_000])
def test_complete_separation_is_finite_and_named(link, rows):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    x[:, 1] += np.sign(x[:, 1]) * 0.2
    with pytest.warns(UserWarning, match="separated by.*column 'b'"):
        result = glm.fit(x, x[:, 1] > 0, "bernoulli", link=link, names=["a", "b", "c"])
    assert 1 in result.separating
    assert np.isfinite([*result.estimates, *result.standard_errors]).all()
    assert ((result.predict(x) > 0.5) == (x[:, 1] > 0)).all()


@pytest.mark.parametrize("family", ["bernoulli", "poisson", "negative_binomial"])
def test_a_level_with_only_zeros_is_named_and_leaves_the_rest_right(counts, family):
    x, y = counts
    y = np.where(np.arange(300) < 6, 0, y > 1 if family == "bernoulli" else y)
    with pytest.warns(UserWarning, match="separated by column 3,"):
        result = glm.fit(np.c_[x, np.arange(300) < 6], y, family)
    np.testing.assert_allclose(result.coefficients[:3], glm.fit(x[6:], y[6:], family).coefficients, atol=1e-5)


def test_collinear_columns_are_finite_and_named(counts):
    x, y = counts
    wide = np.c_[x, x[:, 0] - 2 * x[:, 2], np.full(300, 0.1)]
    with pytest.warns(UserWarning, match=r"Collinear: column 0, column 2, column 3, column 4\."):
        result = glm.fit(wide, y, "poisson")
    assert np.isfinite([*result.estimates, *result.standard_errors]).all()
    np.testing.assert_allclose(result.predict(wide), glm.fit(x, y, "poisson").predict(x), rtol=1e-7)


@pytest.mark.parametrize("family", ["poisson", "gaussian", "negative_binomial", "tweedie"])
def test_weights_count_rows(counts, family):
    x, y = counts
    weights = np.arange(300) % 3
    weighted = glm.fit(x, np.where(weights, y, -1), family, weights=weights)
    repeated = glm.fit(np.repeat(x, weights, 0), np.repeat(y, weights), family)
    np.testing.assert_allclose(weighted.estimates, repeated.estimates, rtol=1e-5)
    np.testing.assert_allclose(weighted.standard_errors, repeated.standard_errors, rtol=1e-5)


def test_an_offset_is_needed_exactly_when_it_was_fitted(counts):
    x, y = counts
    with pytest.raises(ks.InputError, match="fitted with an offset"):
        glm.fit(x, y, "poisson", offset=x[:, 0]).predict(x)
    with pytest.raises(ks.InputError, match="without an offset"):
        glm.fit(x, y, "poisson").predict(x, offset=x[:, 0])


@pytest.mark.parametrize("mean", [1e3, 1e9])
def test_large_counts(counts, mean):
    x = counts[0]
    y = np.random.default_rng(1).poisson(mean * np.exp(x @ [0.4, -0.3, 0.0]))
    result = glm.fit(x, y, "poisson")
    assert (np.abs(result.coefficients - [0.4, -0.3, 0.0]) < 4 * result.standard_errors).all()
    assert result.log_likelihood == pytest.approx(stats.poisson.logpmf(y, result.predict(x)).sum(), rel=1e-5)


def test_an_offset_of_minus_1000_moves_only_the_intercept(counts):
    plain, shifted = (glm.fit(*counts, "poisson", offset=offset) for offset in (0.0, -1000.0))
    np.testing.assert_allclose(shifted.estimates, plain.estimates + np.array([1000, 0, 0, 0]), atol=1e-8)


def test_units_change_nothing(counts):
    x, y = counts
    plain, scaled = (glm.fit(each, y, "poisson") for each in (x, x * [1e-8, 1e8, 10] + [0, 0, 1.7e9]))
    np.testing.assert_allclose(scaled.coefficients * [1e-8, 1e8, 10], plain.coefficients, atol=1e-7)
    np.testing.assert_allclose(scaled.standard_errors * [1e-8, 1e8, 10], plain.standard_errors, rtol=1e-6)


def test_ridge_matches_scikit_learn(counts):
    x, y = counts
    np.testing.assert_allclose(glm.fit(x, y, ridge=30).coefficients, Ridge(30).fit(x, y).coef_)
    expected = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-12).fit(x, x[:, 0] > 0)
    np.testing.assert_allclose(glm.fit(x, x[:, 0] > 0, "bernoulli", ridge=2).coefficients, expected.coef_[0], rtol=1e-6)


def test_shapes(counts):
    x, y = counts
    one = glm.fit(x[:, 0], y[:, None], intercept=False)
    assert one.coefficients == pytest.approx([x[:, 0] @ y / (x[:, 0] @ x[:, 0])])
    assert glm.fit(x[:, :0], y, "poisson").intercept == pytest.approx(np.log(y.mean()))
    with pytest.raises(ks.InputError, match=r"\(rows, 1\), but got \(300, 3\)"):
        one.predict(x)
    with pytest.raises(ks.InputError, match="each of the 300 rows"):
        glm.fit(x, y[1:])
    with pytest.raises(ks.InputError, match="Did you mean 'poisson'"):
        glm.fit(x, y, "poison")


def test_the_summary_names_each_term_and_frames_match_by_name(counts):
    frame = pd.DataFrame(counts[0], columns=["age", "dose", "noise"])
    result = glm.fit(frame, counts[1], "poisson")
    cells = next(line for line in result.summary().splitlines() if line.startswith("dose")).split()
    np.testing.assert_allclose([*map(float, cells[1:3])], [result.coefficients[1], result.standard_errors[1]], 1e-3)
    np.testing.assert_array_equal(result.predict(frame[["noise", "age", "dose"]]), result.predict(frame))


@pytest.mark.parametrize("family", ["negative_binomial", "tweedie", "categorical"])
def test_a_result_is_saved_and_loaded(counts, family, tmp_path):
    x, y = counts[0], counts[1].clip(0, 2) if family == "categorical" else counts[1]
    result = glm.fit(x, y, family)
    result.save(tmp_path / "glm.karush")
    loaded = ks.load(tmp_path / "glm.karush")
    np.testing.assert_array_equal(loaded.variance(x), result.variance(x))
    assert loaded.summary() == result.summary()


def test_a_tensor_in_gives_a_differentiable_tensor(counts, backend):
    result, x = glm.fit(*counts, "poisson"), backend.tensor(counts[0][:4])
    slopes = backend.vjp(result.predict, [x], backend.tensor(np.ones(4)))[0]
    np.testing.assert_allclose(ks.ops.to_numpy(slopes), result.predict(counts[0][:4])[:, None] * result.coefficients)


def test_the_fit_loads_no_framework():
    script = (
        "import sys; from karush import glm; print(glm.fit([1, 2, 3, 4], [0, 5, 1, 9], 'negative_binomial'));"
        "assert not {'torch', 'tensorflow', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


class Logistic(ks.GLM):
    """A family written from the interface alone, with a scale to fit."""

    def __init__(self):
        self.add_parameter("log_scale", 0.0)

    def mean(self, eta):
        return eta

    def variance(self, eta):
        return ops.ones_like(eta) * ops.exp(2 * self.read("log_scale", eta)) * np.pi**2 / 3

    def log_likelihood(self, eta, y):
        residual = (y - eta) / ops.exp(self.read("log_scale", eta))
        return -ops.softplus(residual) - ops.softplus(-residual) - self.read("log_scale", eta)

    def sample(self, eta, random):
        return random.logistic(eta, np.exp(self.read("log_scale", eta)))


def test_an_outside_family_reaches_the_maximum_likelihood(counts):
    x = counts[0]
    y = np.random.default_rng(2).logistic(5000 + x @ [300, -200, 0], 100)
    result = glm.fit(x, y, Logistic())

    def loss(values):
        return -stats.logistic.logpdf(y, 100 * (values[0] + x @ values[1:4]), 100 * np.exp(values[4])).sum()

    expected = optimize.minimize(loss, [50, 3, -2, 0, 0])
    np.testing.assert_allclose(result.estimates, 100 * expected.x[:4], atol=0.01)
    assert result.log_likelihood == pytest.approx(-expected.fun)
    low, high = result.interval(x, 0.8)
    assert ((low < y) & (y < high)).mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("family", "link"), [("poisson", "identity"), ("bernoulli", "identity"), ("bernoulli", "log")])
def test_a_maximum_on_the_edge_of_the_means_is_refused(family, link, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(0, 1, (400, 2))
    mean = np.clip(x @ [3, -1] - 0.5, 0, None) if link == "identity" else np.exp(x @ [3, -1] - 1.5)
    y = random.poisson(mean) if family == "poisson" else random.random(400) < mean
    with pytest.raises(ks.SolveError, match="default link"):
        glm.fit(x, y, family, link=link)
