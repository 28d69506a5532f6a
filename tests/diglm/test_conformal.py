import numpy as np
import pytest
from scipy import stats

import karush as ks
from karush import flows
from karush.plugins.models.diglm.conformal import RankCalibration


@pytest.mark.parametrize("rows", [39, 100, 500])
def test_a_wrong_model_gets_the_stated_coverage_on_average(rows):
    """The model says standard normal, and the labels are Student's t, shifted."""
    truth = stats.t(5, 0.5)
    random = np.random.default_rng(0)
    coverages = []
    for _ in range(400):
        ranks = stats.norm.cdf(truth.rvs(rows, random))
        levels = RankCalibration.of(ranks, np.ones(rows), rows).adjust(np.array([0.025, 0.975]))
        coverages.append(np.diff(truth.cdf(stats.norm.ppf(levels))))
    assert 0.945 < np.mean(coverages) < 0.95 + 2 / rows


def test_levels_keep_their_order_and_no_score_is_a_rows_own():
    scores = np.random.default_rng(0).normal(size=60)
    calibration = RankCalibration.of(stats.norm.cdf(scores), np.ones(60), 60)
    assert (np.diff(calibration.adjust(np.linspace(1e-4, 1 - 1e-4, 999))) >= 0).all()
    assert not np.isclose(calibration.scores[:, None], scores, rtol=1e-9).any()


def test_a_poisson_model_covers_counts_that_vary_more(backend):
    random = np.random.default_rng(0)
    x = random.normal(size=(6000, 1))
    y = random.negative_binomial(10, 10 / (10 + 30 * np.exp(0.1 * x[:, 0])))
    model = ks.DIGLM(flows.SplineFlow(1, 1), "poisson").fit(x[:3000], y[:3000], steps=100)
    low, high = model.interval(x[3000:], 0.9)
    assert 0.88 < np.mean((low <= y[3000:]) & (y[3000:] <= high)) < 0.95


def test_the_flow_family_serves_a_joint_fit_with_an_offset(backend):
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 1))
    offset = random.uniform(0, 1, 1500)
    y = random.lognormal(x[:, 0] + offset, 0.3)
    model = ks.DIGLM(flows.SplineFlow(1, 1), "flow").fit(x, y, offset=offset, steps=200)
    truth = stats.lognorm(0.3, scale=np.exp(x[:, 0] + offset)).logpdf(y).mean()
    assert model.label_log_prob(x, y, offset=offset).mean() == pytest.approx(truth, abs=0.1)
    np.testing.assert_allclose(model.predict(x, offset=1.0), np.e * model.predict(x, offset=0.0))
