"""Frames, variance weights, signed weights, the elastic net, sandwiches, AIC and residuals."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn.linear_model import ElasticNet

import karush as ks
from karush import glm

ROWS = 600
LOG = sm.families.links.Log()
FAMILIES = {
    "gaussian": (glm.Gaussian(), sm.families.Gaussian()),
    "poisson": (glm.Poisson(), sm.families.Poisson()),
    "bernoulli": (glm.Bernoulli("probit"), sm.families.Binomial(sm.families.links.Probit())),
    "negative_binomial": (glm.NegativeBinomial(dispersion=0.4), sm.families.NegativeBinomial(alpha=0.4)),
    "gamma": (glm.Gamma(), sm.families.Gamma(LOG)),
    "inverse_gaussian": (glm.InverseGaussian(), sm.families.InverseGaussian(LOG)),
    "tweedie": (glm.Tweedie(power=1.4), sm.families.Tweedie(LOG, var_power=1.4)),
}


def averages(name):
    """Each label is the mean of as many draws as its variance weight."""
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (ROWS, 3)) + np.array([0, 0, 9])
    exposure = random.integers(1, 5, ROWS)
    eta = x @ [0.5, -0.3, 0.0]
    draws = np.array([FAMILIES[name][0].sample(eta, random) for _ in range(4)])
    return x, (draws * (np.arange(4)[:, None] < exposure)).sum(0) / exposure, exposure


def reference(x, y, family, fit_options=None, **options):
    model = sm.GLM(y, sm.add_constant(x), family, **options)
    return model.fit(tol=1e-12, tol_criterion="params", **fit_options or {})


@pytest.fixture
def policies():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": random.uniform(18, 80, ROWS),
            "fuel": random.choice(["petrol", "diesel", "gas"], ROWS),
            "fleet": random.random(ROWS) < 0.3,
        }
    )
    return frame, random.poisson(np.exp(1 - frame.age / 100 + 0.3 * (frame.fuel == "gas")))


@pytest.mark.parametrize("name", FAMILIES)
def test_variance_weights_aic_and_residuals_match_statsmodels(name):
    x, y, exposure = averages(name)
    family, peer = FAMILIES[name]
    counts = 1 + np.arange(ROWS) % 2
    result = glm.fit(x, y, family, variance_weights=exposure, counts=counts)
    expected = reference(x, y, peer, var_weights=exposure, freq_weights=counts)
    assert_allclose(result.estimates, expected.params, atol=1e-6)
    assert_allclose(result.standard_errors, expected.bse[1:], rtol=1e-6)
    assert result.deviance == pytest.approx(expected.deviance, rel=1e-6)
    assert result.dispersion == pytest.approx(0.4 if name == "negative_binomial" else expected.scale, rel=1e-6)
    assert_allclose([result.log_likelihood, result.aic], [expected.llf, expected.aic], rtol=1e-6)
    for kind in ("deviance", "pearson", "response"):
        residuals = result.residuals(x, y, kind, variance_weights=exposure)
        assert_allclose(residuals, getattr(expected, f"resid_{kind}"), atol=1e-6)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("clusters", [None, np.arange(ROWS) // 7])
def test_sandwiches_match_statsmodels(name, clusters):
    x, y, exposure = averages(name)
    family, peer = FAMILIES[name]
    options = {"cov_type": "HC0"} if clusters is None else {"cov_type": "cluster", "cov_kwds": {"groups": clusters}}
    expected = reference(x, y, peer, options, var_weights=exposure)
    result = glm.fit(x, y, family, variance_weights=exposure, covariance="robust", clusters=clusters)
    assert_allclose(result.covariance, expected.cov_params(), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("clusters", [None, np.arange(ROWS) // 7])
def test_sandwiches_of_classes_count_weights_as_rows(clusters):
    x = averages("poisson")[0]
    y = np.random.default_rng(1).integers(3, size=ROWS)
    weights = np.arange(ROWS) % 3
    rows = np.repeat(np.arange(ROWS), weights)
    options = {"cov_type": "HC0"}
    if clusters is not None:
        options = {"cov_type": "cluster", "cov_kwds": {"groups": clusters[rows]}}
    expected = sm.MNLogit(y[rows], sm.add_constant(x[rows])).fit(disp=0, **options)
    result = glm.fit(x, y, "categorical", weights=weights, covariance="robust", clusters=clusters)
    assert_allclose(result.standard_errors, expected.bse[1:], rtol=1e-6)


def test_robust_errors_survive_raw_powers():
    random = np.random.default_rng(0)
    year = random.uniform(1990, 2020, ROWS)
    y = random.poisson(3, ROWS)
    raw, centred = (glm.fit(np.vander(t, 5)[:, :4], y, "poisson", covariance="robust") for t in (year, year - 2005))
    assert raw.standard_errors[0] == pytest.approx(centred.standard_errors[0], rel=1e-4)


def test_pairs_have_the_residuals_of_shares():
    x, y, trials = averages("bernoulli")
    pairs = np.c_[y * trials, (1 - y) * trials].round()
    result = glm.fit(x, pairs, "binomial")
    expected = reference(x, pairs, sm.families.Binomial())
    assert_allclose(result.residuals(x, pairs), expected.resid_deviance, atol=1e-6)
    assert_allclose(result.residuals(x, pairs, "pearson"), expected.resid_pearson, atol=1e-6)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("rows", [30, 200])
def test_the_elastic_net_matches_scikit_learn_even_with_more_columns_than_rows(rows, l1_ratio):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 40)) + random.normal(size=(rows, 1))
    y = x[:, :3].sum(1) + random.normal(size=rows)
    result = glm.fit(x, y, glm.Gaussian(dispersion=1.0), penalty=0.1, l1_ratio=l1_ratio)
    if l1_ratio:
        expected = ElasticNet(0.1, l1_ratio=l1_ratio, tol=1e-13, max_iter=100_000).fit(x, y).coef_
        assert result.rank == 1 + np.count_nonzero(expected)
    else:
        centred = x - x.mean(0)
        hat = np.linalg.solve(centred.T @ centred + 0.1 * rows * np.eye(40), centred.T)
        expected = hat @ y
        assert result.degrees_of_freedom == pytest.approx(1 + np.trace(hat @ centred))
    assert_allclose(result.coefficients, expected, atol=1e-7)
    assert ((result.standard_errors == 0) == (expected == 0)).all()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_lasso_meets_the_optimality_conditions_of_statsmodels_score(name):
    x, y, exposure = averages(name)
    family, peer = FAMILIES[name]
    result = glm.fit(x, y, family, variance_weights=exposure, penalty=0.03)
    score = sm.GLM(y, sm.add_constant(x), peer, var_weights=exposure).score(result.estimates, 1.0) / exposure.sum()
    assert result.coefficients[2] == 0
    assert abs(score[3]) < 0.03
    assert_allclose(score[:3], [0, 0.03, -0.03], atol=1e-8)


@pytest.mark.parametrize("name", ["gaussian", "bernoulli"])
def test_signed_weights_solve_the_weighted_score_equations(name):
    random = np.random.default_rng(0)
    x = np.c_[np.ones(3000), random.normal(size=(3000, 2))]
    mean = special.expit if name == "bernoulli" else np.asarray
    y = (random.random(3000) < special.expit(x @ [0.2, 1, -1])).astype(float)
    weights = np.where(random.random(3000) < 0.2, -1, 1) * random.uniform(1e-4, 2e-4, 3000)
    result = glm.fit(x[:, 1:], y, name, weights=weights)
    expected = optimize.root(lambda b: weights * (y - mean(x @ b)) @ x, np.zeros(3), tol=1e-12).x
    fitted = mean(x @ expected)
    bread = np.linalg.inv(x.T * weights * (fitted * (1 - fitted) if name == "bernoulli" else 1) @ x)
    assert_allclose(result.estimates, expected, atol=1e-7)
    assert_allclose(result.covariance, bread @ (x.T * (weights * (y - fitted)) ** 2 @ x) @ bread, rtol=1e-5)
    assert np.isnan(result.aic)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "poisson"])
def test_negative_weights_that_outweigh_the_rest_are_refused(family):
    with pytest.raises(ks.SolveError, match="negative weights"):
        glm.fit([0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 0, 1], family, weights=[9, 9, 9, 9, 1, -2])


def test_a_frame_matches_statsmodels_and_is_saved(policies, tmp_path):
    frame, y = policies
    result = glm.fit(frame, y, "poisson")
    dummies = np.c_[frame.age, frame.fuel == "gas", frame.fuel == "petrol", frame.fleet]
    expected = reference(dummies, y, sm.families.Poisson())
    assert result.names == ("age", "fuel[gas]", "fuel[petrol]", "fleet")
    assert result.reference_levels == {"fuel": "diesel"}
    assert_allclose(result.estimates, expected.params, atol=1e-7)
    assert_allclose(glm.fit(frame, y, "poisson", weights=np.full(ROWS, 1e-4)).estimates, expected.params, atol=1e-7)
    result.save(tmp_path / "glm.karush")
    loaded = ks.load(tmp_path / "glm.karush")
    assert loaded.summary() == result.summary()
    later = pl.from_pandas(frame[["fleet", "fuel", "age"]][:2])
    assert_allclose(loaded.predict(later), expected.fittedvalues[:2])
    assert_allclose(glm.fit(frame, y, "poisson", intercept=False).predict(frame), expected.fittedvalues, rtol=1e-6)


@pytest.mark.parametrize("rows", [ROWS, 2400])
def test_a_declared_order_sets_the_reference_level(policies, rows):
    frame = policies[0].sample(rows, replace=True, random_state=0)
    y = policies[1][frame.index]
    frame["fuel"] = pd.Categorical(frame.fuel, ["petrol", "gas", "diesel"])
    frame["age"] = pd.cut(frame.age, [0, 25, 100])
    frame["fleet"] = pd.Categorical(np.where(frame.fleet, 10, 9))
    result = glm.fit(frame, y, "poisson")
    assert result.reference_levels == {"age": "(0, 25]", "fuel": "petrol", "fleet": "9"}
    assert_allclose(result.predict(frame[:3]), result.predict(frame)[:3])


def test_many_levels_give_each_its_own_mean():
    level = np.arange(ROWS) % 50
    y = np.random.default_rng(0).poisson(5, ROWS)
    frame = pd.DataFrame({"town": [f"town {number}" for number in level]})
    result = glm.fit(frame, y, "poisson", clusters=np.arange(ROWS))
    assert_allclose(result.predict(frame), (np.bincount(level, y) / 12)[level], rtol=1e-6)
    assert result.names[:2] == ("town[town 1]", "town[town 2]")


def test_gaps_and_rare_values_have_terms_and_no_row_is_named(policies):
    frame, y = policies
    frame.loc[:9, "fuel"] = None
    frame.loc[10:15, "fuel"] = list("abcdef")
    result = glm.fit(frame, y, "poisson")
    assert result.names[1:-1] == ("fuel[gas]", "fuel[petrol]", "fuel[(missing)]", "fuel[(other)]")
    assert result.predict(frame[10:11].assign(fuel="new")) == pytest.approx(result.predict(frame[10:11]))


def test_a_rare_level_of_a_long_frame_is_counted_in_all_rows():
    random = np.random.default_rng(0)
    town = np.array(["common"] * 20_000, object)
    town[[1, 2, 3, 4, 6]] = "small"
    town[[7, 8, 9, 11, 12]] = ["a", "a", "b", "c", "d"]
    frame = pd.DataFrame({"age": random.normal(size=20_000), "town": town})
    assert glm.fit(frame, random.normal(size=20_000)).names == ("age", "town[small]", "town[(other)]")


def test_a_column_of_names_is_left_out_even_of_a_pasted_table(policies):
    frame, y = policies
    named = frame[["age"]].assign(name=[f"person {row}" for row in range(ROWS)])
    with pytest.warns(UserWarning, match="'name' is left out"):
        result = glm.fit(pd.concat([named] * 6), np.tile(y, 6), "poisson")
    assert_allclose(result.estimates, glm.fit(frame[["age"]], y, "poisson").estimates, rtol=1e-6)


@pytest.mark.parametrize("options", [{"covariance": "robust"}, {"penalty": 0.002}, {"family": "categorical"}])
def test_crossed_factors_fit_as_their_dummies_do(options):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"f{levels}": pd.Categorical(random.integers(levels, size=9000)) for levels in (2, 3, 9, 30)})
    frame["size"] = random.normal(size=9000)
    y = random.binomial(2, special.expit(frame["size"] / 2))
    dummies = pd.get_dummies(frame, drop_first=True, dtype=float).to_numpy()
    options = {"family": "poisson"} | options
    result = glm.fit(frame, y, **options)
    expected = glm.fit(np.roll(dummies, -1, axis=1), y, **options)
    assert_allclose(result.estimates, expected.estimates, atol=1e-7)
    assert_allclose(result.covariance, expected.covariance, atol=1e-8)


def test_rows_that_a_frame_fit_cannot_price_are_refused(policies):
    frame, y = policies
    result = glm.fit(frame, y, "poisson")
    with pytest.raises(ks.InputError, match="column 'fuel': 'coal' is no level"):
        result.predict(frame.assign(fuel="coal"))
    with pytest.raises(ks.InputError, match="column 'age'"):
        result.predict(frame.assign(age=np.nan))
    with pytest.raises(ks.InputError, match="data frame"):
        result.predict(np.ones((1, 4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variance_weights": -np.ones(ROWS)}, "variance_weights must be finite"),
        ({"variance_weights": np.ones(ROWS), "family": "bernoulli"}, "averages of"),
        ({"variance_weights": np.ones(ROWS), "family": "negative_binomial"}, "cannot fit its dispersion"),
        ({"weights": -np.ones(ROWS)}, "add up to more than 0"),
        ({"clusters": np.ones(ROWS)}, "two clusters"),
        ({"clusters": [None, *range(1, ROWS)]}, "gaps"),
        ({"clusters": np.arange(ROWS), "covariance": "model"}, "robust"),
        ({"covariance": "robst"}, "Did you mean 'robust'"),
        ({"penalty": 1.0, "l1_ratio": 2}, "at most 1"),
    ],
)
def test_bad_options_are_named(policies, options, message):
    with pytest.raises(ks.InputError, match=message):
        glm.fit(*policies, **options)


@pytest.mark.parametrize("rare_rows", [slice(0, None, 3), slice(1, 40, 8)], ids=["common", "missed by the subsample"])
def test_a_lasso_that_starts_on_a_subsample_meets_its_optimality_conditions(rare_rows):
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(40_000, 4)), np.zeros(40_000)]
    x[rare_rows, 4] = 1
    y = random.poisson(np.exp(x @ [0.5, -0.2, 0, 0, 5]))
    fit = glm.fit(x, y, "poisson", penalty=0.01)
    slopes = x.T @ (y - fit.predict(x)) / len(y)
    is_zero = fit.coefficients == 0
    np.testing.assert_allclose(slopes[~is_zero], 0.01 * np.sign(fit.coefficients[~is_zero]), atol=1e-7)
    assert (abs(slopes[is_zero]) <= 0.01).all()
    assert not is_zero[[0, 1, 4]].any()
