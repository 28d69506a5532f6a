import numpy as np
import pytest
from scipy import integrate, special, stats

import karush as ks
from karush import glm, ops
from karush.toolkit.families import prediction_interval

ETA = np.array([-1.0, 0.3, 2.0])
MEAN = np.exp(ETA)
FAMILIES = {
    "gaussian": (glm.Gaussian(dispersion=2.0), stats.norm(ETA, 2**0.5)),
    "bernoulli": (glm.Bernoulli(), stats.bernoulli(special.expit(ETA))),
    "probit": (glm.Bernoulli("probit"), stats.bernoulli(special.ndtr(ETA))),
    "cloglog": (glm.Bernoulli("cloglog"), stats.bernoulli(1 - np.exp(-MEAN))),
    "binomial": (glm.Binomial(trials=9), stats.binom(9, special.expit(ETA))),
    "poisson": (glm.Poisson(), stats.poisson(MEAN)),
    "negative_binomial": (glm.NegativeBinomial(dispersion=0.5), stats.nbinom(2, 2 / (2 + MEAN))),
    "gamma": (glm.Gamma(dispersion=0.25), stats.gamma(4, scale=MEAN / 4)),
    "inverse_gaussian": (glm.InverseGaussian(dispersion=0.1), stats.invgauss(MEAN / 10, scale=10)),
}
TWEEDIE = glm.Tweedie(dispersion=1.5, power=1.3)


@pytest.mark.parametrize("name", FAMILIES)
def test_moments_and_likelihood_match_scipy(backend, name):
    family, expected = FAMILIES[name]
    y = expected.rvs(random_state=0).astype(float)
    eta = backend.tensor(ETA)
    np.testing.assert_allclose(ops.to_numpy(family.mean(eta)), expected.mean())
    np.testing.assert_allclose(ops.to_numpy(family.variance(eta)), expected.var())
    log_density = getattr(expected.dist, "pmf", None) and expected.logpmf(y)
    np.testing.assert_allclose(
        ops.to_numpy(family.log_likelihood(eta, y)), expected.logpdf(y) if log_density is None else log_density
    )


@pytest.mark.parametrize("family", [*(family for family, _ in FAMILIES.values()), TWEEDIE])
def test_samples_are_valid_and_have_the_stated_moments_and_intervals(family):
    eta = np.full(40_000, 0.3)
    y = family.sample(eta, np.random.default_rng(0))
    assert family.valid(y).all()
    assert y.mean() == pytest.approx(family.mean(eta)[0], abs=0.03)
    assert y.var() == pytest.approx(family.variance(eta)[0], rel=0.05)
    low, high = prediction_interval(family, eta[:1], 0.8)
    assert ((low < y) & (y < high)).mean() - 0.02 < 0.8 < ((low <= y) & (y <= high)).mean() + 0.02


def test_categorical_samples_follow_the_mean():
    family, eta = glm.Categorical([2, 4, 7]), np.tile([1.0, -0.5], (40_000, 1))
    shares = (family.sample(eta, np.random.default_rng(0))[:, None] == [2, 4, 7]).mean(0)
    np.testing.assert_allclose(shares, special.softmax([0, 1, -0.5]), atol=0.01)


@pytest.mark.parametrize(("power", "dispersion"), [(1.1, 1.0), (1.5, 2.0), (1.5, 0.02), (1.5, 1e-4), (1.9, 0.3)])
def test_the_tweedie_law_has_total_one_and_the_right_mean(power, dispersion):
    family = glm.Tweedie(dispersion=dispersion, power=power)
    log_y = np.linspace(-20, 5, 20_001)
    y = np.r_[0, np.exp(log_y)]
    density = np.exp(family.log_likelihood(np.full(len(y), 0.5), y))
    assert density[0] + integrate.trapezoid((density * y)[1:], log_y) == pytest.approx(1, abs=1e-6)
    assert integrate.trapezoid((density * y * y)[1:], log_y) == pytest.approx(np.exp(0.5), abs=1e-6)


@pytest.mark.parametrize("power", [1.001, 1.02, 1.2, 1.5, 1.9, 1.999])
def test_the_tweedie_density_is_a_poisson_mixture_of_gammas(power):
    peaks, counts = np.geomspace(0.6, 70, 200), np.arange(1, 400)[:, None]
    y, dispersion = peaks / 10, 0.1 / (2 - power)
    amounts = stats.gamma.logpdf(y, counts * (2 - power) / (power - 1), scale=dispersion * (power - 1))
    expected = special.logsumexp(stats.poisson.logpmf(counts, 10) + amounts, 0)
    found = glm.Tweedie(dispersion=dispersion, power=power).log_likelihood(np.zeros(200), y)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("family", [*(family for family, _ in FAMILIES.values()), TWEEDIE])
def test_extreme_predictors_give_finite_likelihoods(backend, family, dtype):
    eta, y = backend.tensor([-1000.0, 1000.0], dtype), np.ones(2)
    values = family.log_likelihood(eta, y)
    assert ops.dtype(values) == dtype
    assert np.isfinite(ops.to_numpy(values)).all()
    slopes = backend.vjp(lambda eta: family.log_likelihood(eta, y), [eta], ops.ones_like(eta))[0]
    assert np.isfinite(ops.to_numpy(slopes)).all()


@pytest.mark.parametrize(
    ("family", "eta", "y", "expected"),
    [
        (glm.Bernoulli(), -1000, 1, -1000),
        (glm.Bernoulli(), -1000, 0, 0),
        (glm.Bernoulli("probit"), -1000, 1, special.log_ndtr(-1000)),
        (glm.Bernoulli("probit"), 20.5, 0, special.log_ndtr(-20.5)),
        (glm.Bernoulli("cloglog"), -1000, 1, -1000),
        (glm.Poisson(), -1000, 2, -2000 - np.log(2)),
        (glm.Poisson(), 7, 1000, stats.poisson.logpmf(1000, np.exp(7))),
        (glm.Poisson(), 14, 1_200_000, stats.poisson.logpmf(1_200_000, np.exp(14))),
        (glm.NegativeBinomial(dispersion=0.5), -1000, 0, 0),
        (glm.NegativeBinomial(dispersion=1e-3), 7, 1000, stats.nbinom.logpmf(1000, 1e3, 1e3 / (1e3 + np.exp(7)))),
    ],
)
def test_extreme_values_are_right_in_float32(backend, family, eta, y, expected):
    eta, y = (backend.tensor([each], "float32") for each in (eta, y))
    np.testing.assert_allclose(ops.to_numpy(family.log_likelihood(eta, y)), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", [name for name in ks.available("link") if name != "power"])
def test_a_link_inverts_its_mean_and_knows_its_slope(name):
    link, eta = ks.create("link", name), np.array([0.2, 0.7, 1.5])
    mean = link.to_mean(eta)
    np.testing.assert_allclose(link.to_predictor(mean), eta)
    np.testing.assert_allclose(link.log_mean(eta), np.log(mean))
    np.testing.assert_allclose(
        link.slope(eta, mean), (link.to_mean(eta + 1e-6) - link.to_mean(eta - 1e-6)) / 2e-6, 1e-6
    )


@pytest.mark.parametrize("mean", [1e12, 1e30])
def test_the_interval_of_a_huge_count_is_normal(mean):
    eta = np.log([3.0, mean])
    ends = np.array(prediction_interval(glm.Poisson(), eta, 0.95))
    np.testing.assert_array_equal(ends[:, 0], stats.poisson(3).interval(0.95))
    np.testing.assert_allclose((ends[:, 1] - np.exp(eta[1])) / mean**0.5, [-1.96, 1.96], atol=0.2)
