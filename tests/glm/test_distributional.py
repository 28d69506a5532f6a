"""Families whose spread and shape depend on the row, against quadrature and SciPy."""

import numpy as np
import pytest
from scipy import stats

import karush as ks
from karush import glm, ops
from karush.toolkit.families import label_quantiles, mixture_quantiles

LABELS = {
    "real": [-1.5, 0.3, 2.0],
    "positive": [0.5, 1.2, 2.0],
    "with zeros": [0.0, 0.7, 2.5],
    "whole": [-4.0, 0.0, 9.0],
    "counts": [0.0, 2.0, 5.0],
}


def flow_and_predictor(kind, seed):
    family = glm.LabelFlow()
    family.prepare(np.array(LABELS[kind]))
    eta = np.random.default_rng(seed).normal(0, 0.7, family.outputs)
    eta[:2] = 2.0, -0.3
    return family, eta


def labels_with_probabilities(family, eta):
    """Every whole label, or a fine grid and any zero, each with its probability by the likelihood alone."""
    if family.range.is_whole:
        y = np.arange(-300.0, 20_000)
        widths = np.ones(len(y))
    else:
        steps = np.linspace(-40, 25, 40_001)
        y = np.r_[0, np.exp(steps)] if family.range.is_positive else np.r_[steps * 2]
        widths = np.r_[1, y[1:] * np.diff(steps)[0]] if family.range.is_positive else np.gradient(y)
    is_valid = family.valid(y)
    y = y[is_valid]
    return y, np.exp(family.log_likelihood(np.tile(eta, (len(y), 1)), y)) * widths[is_valid]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", LABELS)
def test_the_flow_is_a_distribution_with_the_stated_moments_and_quantiles(kind, seed):
    family, eta = flow_and_predictor(kind, seed)
    y, probabilities = labels_with_probabilities(family, eta)
    # Rounding moves the moments of whole numbers a little.
    tolerance = 0.02 if family.range.is_whole else 1e-4
    mean = probabilities @ y
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert family.mean(eta[None]) == pytest.approx(mean, rel=tolerance)
    assert family.variance(eta[None]) == pytest.approx(probabilities @ (y - mean) ** 2, rel=5 * tolerance)
    levels = np.array([1e-4, 0.02, 0.4, 0.9, 0.9999])
    positions = np.searchsorted(np.cumsum(probabilities), levels)
    np.testing.assert_allclose(label_quantiles(family, eta[None], levels)[0], y[positions], rtol=0.01, atol=0.01)
    cdf = family.distribution(np.tile(eta, (len(levels), 1))).cdf(y[positions])
    np.testing.assert_allclose(cdf, np.cumsum(probabilities)[positions], atol=1e-3)


@pytest.mark.parametrize("kind", LABELS)
def test_the_flow_has_finite_gradients_at_any_predictor(backend, kind):
    family, _ = flow_and_predictor(kind, 0)
    eta = backend.variable(np.random.default_rng(0).normal(0, 20, (30, family.outputs)))
    y = np.tile(LABELS[kind], 10) * np.repeat([1, 1e6], 15)
    value, (gradient,) = backend.gradients(lambda: ops.sum(family.log_likelihood(eta + 0, y)), [eta])
    assert np.isfinite(ops.to_numpy(value))
    assert np.isfinite(ops.to_numpy(gradient)).all()


def test_a_varying_dispersion_is_the_family_at_each_rows_own():
    random = np.random.default_rng(0)
    eta = random.normal(size=(1500, 2))
    mean, dispersion = np.exp(eta.T)
    counts = random.poisson(3, 1500).astype(float)
    expected = {
        "gaussian": stats.norm(eta[:, 0], np.sqrt(dispersion)).logpdf(counts + 1),
        "gamma": stats.gamma(1 / dispersion, scale=mean * dispersion).logpdf(counts + 1),
        "negative_binomial": stats.nbinom(1 / dispersion, 1 / (1 + mean * dispersion)).logpmf(counts + 1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(glm.VaryingDispersion(name).on_host().log_likelihood(eta, counts + 1), values)


def test_what_cannot_vary_is_refused():
    with pytest.raises(ks.InputError, match="Poisson family has no dispersion"):
        glm.VaryingDispersion("poisson")
    with pytest.raises(ks.InputError, match="mean alone"):
        glm.fit([[0], [1], [2]], [1.0, 2.0, 4.0], "flow")


@pytest.mark.parametrize(
    "family",
    [glm.Gamma(dispersion=0.3), glm.Poisson(), glm.Tweedie(dispersion=1.0)],
    ids=lambda family: type(family).__name__,
)
def test_a_mixtures_quantiles_are_those_of_its_draws(family):
    eta = np.log([[0.5, 3.0, 20.0]])
    levels = [0.05, 0.5, 0.9]
    draws = family.sample(np.repeat(eta[0], 50_000), np.random.default_rng(0))
    np.testing.assert_allclose(mixture_quantiles(family, eta, levels)[0], np.quantile(draws, levels), rtol=0.06)
