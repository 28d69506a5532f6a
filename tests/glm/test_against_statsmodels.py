import warnings

import numpy as np
import pytest
import statsmodels.api as sm

from karush import glm

links, families = sm.families.links, sm.families
LINKS = {
    "identity": links.Identity,
    "log": links.Log,
    "logit": links.Logit,
    "probit": links.Probit,
    "cloglog": links.CLogLog,
    "inverse": links.InversePower,
    "inverse_squared": links.InverseSquared,
    "sqrt": links.Sqrt,
}
# Our family, the one that draws the labels, and statsmodels'.
FAMILIES = {
    "gaussian": (glm.Gaussian, lambda link: glm.Gaussian(link, 0.01), families.Gaussian),
    "bernoulli": (glm.Bernoulli, glm.Bernoulli, families.Binomial),
    "poisson": (glm.Poisson, glm.Poisson, families.Poisson),
    "negative_binomial": (
        lambda link: glm.NegativeBinomial(link, 0.4),
        lambda link: glm.NegativeBinomial(link, 0.4),
        lambda link: families.NegativeBinomial(link, alpha=0.4),
    ),
    "gamma": (glm.Gamma, lambda link: glm.Gamma(link, 0.3), families.Gamma),
    "inverse_gaussian": (glm.InverseGaussian, lambda link: glm.InverseGaussian(link, 0.1), families.InverseGaussian),
    "tweedie": (
        lambda link: glm.Tweedie(link, power=1.4),
        lambda link: glm.Tweedie(link, 1.5, power=1.4),
        lambda link: families.Tweedie(link, var_power=1.4),
    ),
}
CASES = [
    *[("gaussian", link) for link in ("identity", "log", "inverse")],
    *[("bernoulli", link) for link in ("logit", "probit", "cloglog")],
    *[("poisson", link) for link in ("log", "identity", "sqrt")],
    *[("negative_binomial", link) for link in ("log", "identity")],
    *[("gamma", link) for link in ("log", "inverse", "identity")],
    *[("inverse_gaussian", link) for link in ("log", "inverse_squared", "inverse")],
    ("tweedie", "log"),
]


def data(rows=400, seed=0):
    random = np.random.default_rng(seed)
    x, offset = random.uniform(-1, 1, (rows, 3)), random.uniform(-0.1, 0.1, rows)
    return random, x, offset, 0.9 + x @ [0.3, -0.2, 0.1] + offset, random.integers(1, 4, rows)


def reference(y, x, family, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sm.GLM(y, sm.add_constant(x), family(), **options).fit(tol=1e-13, tol_criterion="params", maxiter=200)


def assert_agrees(ours, theirs):
    np.testing.assert_allclose(np.r_[ours.intercept, ours.coefficients], theirs.params, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(np.r_[ours.intercept_standard_error, ours.standard_errors], theirs.bse, rtol=1e-6)
    assert ours.log_likelihood == pytest.approx(theirs.llf, rel=1e-7)
    assert ours.deviance == pytest.approx(theirs.deviance, rel=1e-8)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(("name", "link"), CASES)
def test_every_family_and_link(name, link, extras):
    ours, truth, theirs = FAMILIES[name]
    random, x, offset, eta, weights = data()
    y = truth(link).sample(eta, random)
    offset, weights = (offset, weights) if extras else (None, None)
    result = glm.fit(x, y, ours(link), offset=offset, weights=weights)
    expected = reference(y, x, lambda: theirs(LINKS[link]()), offset=offset, freq_weights=weights)
    assert_agrees(result, expected)
    np.testing.assert_allclose(result.predict(x, offset=offset), expected.fittedvalues, rtol=1e-6)


@pytest.mark.parametrize("trials", [7, None])
def test_binomial_with_equal_or_varying_trials(trials):
    random, x, offset, eta, weights = data()
    totals = np.full(len(x), trials) if trials else random.integers(1, 20, len(x))
    successes = random.binomial(totals, 1 / (1 + np.exp(-eta)))
    pairs = np.c_[successes, totals - successes]
    result = glm.fit(
        x, successes if trials else pairs, glm.Binomial(trials=trials or 1), offset=offset, weights=weights
    )
    assert_agrees(result, reference(pairs, x, families.Binomial, offset=offset, freq_weights=weights))


def test_negative_binomial_finds_its_dispersion():
    random, x, offset, eta, weights = data()
    y = glm.NegativeBinomial(dispersion=0.7).sample(eta + 2, random)
    result = glm.fit(x, y, "negative_binomial", offset=offset, weights=weights)
    y, x, offset = (np.repeat(each, weights, 0) for each in (y, x, offset))
    model = sm.NegativeBinomial(y, sm.add_constant(x), offset=offset)
    expected = model.fit(model.fit(disp=0).params, method="newton", tol=1e-12, disp=0)
    np.testing.assert_allclose(np.r_[result.estimates, result.dispersion], expected.params, rtol=1e-6)
    assert result.log_likelihood == pytest.approx(expected.llf, rel=1e-9)


def test_categorical_is_the_multinomial_logit():
    random, x, _, _, weights = data()
    y = glm.Categorical([3, 5, 6, 9]).sample(x @ random.normal(size=(3, 3)), random)
    result = glm.fit(x, y, "categorical", weights=weights)
    expected = sm.MNLogit(np.repeat(y, weights), sm.add_constant(np.repeat(x, weights, 0))).fit(tol=1e-12, disp=0)
    np.testing.assert_allclose(result.estimates, expected.params, rtol=1e-6)
    np.testing.assert_allclose(result.standard_errors, expected.bse[1:], rtol=1e-6)
    np.testing.assert_allclose(result.predict(x), expected.predict(sm.add_constant(x)), rtol=1e-6)
    assert result.log_likelihood == pytest.approx(expected.llf, rel=1e-9)


def test_many_rows_go_through_blocks_and_a_warm_start():
    random, x, offset, eta, weights = data(rows=70_000)
    y = random.poisson(np.exp(eta))
    result = glm.fit(x, y, "poisson", offset=offset, weights=weights)
    assert_agrees(result, reference(y, x, families.Poisson, offset=offset, freq_weights=weights))
