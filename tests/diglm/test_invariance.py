"""A fit depends on what the rows say, and not on their units or on how they are written down."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import karush as ks
from karush import flows, glm


def small(features, family="bernoulli"):
    return ks.DIGLM(flows.SplineFlow(features, 2, hidden=(16,)), family)


def table_of_counts(total):
    """Every combination of three coded columns and a label, with its expected count, and P(y = 1 | x)."""
    cells = np.indices((5, 3, 2)).reshape(3, -1).T.astype(float)
    probabilities = expit(1.5 * np.sin(2 * cells[:, 0]) + (cells[:, 1] == cells[:, 2]) - 0.5)
    shares = np.random.default_rng(0).dirichlet(np.full(30, 5.0))
    counts = np.round(total * np.r_[shares * (1 - probabilities), shares * probabilities])
    return np.r_[cells, cells], np.repeat([0.0, 1.0], 30), counts, probabilities


@pytest.mark.parametrize(("argument", "total"), [("counts", 40_000), ("weights", 60_000), ("counts", 10**11)])
def test_a_table_of_counts_gives_its_probabilities_at_any_total(backend, argument, total):
    x, y, counts, probabilities = table_of_counts(total)
    model = small(3).fit(x, y, **{argument: counts}, steps=400)
    assert model.flow.kinds == ("categorical", "categorical", "binary")
    assert np.abs(model.predict(x[:30]) - probabilities).max() < 0.07
    np.testing.assert_allclose(np.exp(model.log_prob(x[:30])), (counts[:30] + counts[30:]) / total, atol=0.005)


@pytest.mark.parametrize("has_weights", [False, True])
def test_counts_give_the_fit_of_the_rows_that_they_stand_for(backend, has_weights):
    x, y, counts, _ = table_of_counts(60_000)
    weights = 0.5 + x[:, 0] / 3 if has_weights else None
    lines = np.random.default_rng(0).permutation(np.repeat(np.arange(60), counts.astype(int)))
    counted = small(3).fit(x, y, counts=counts, weights=weights, steps=5)
    written_out = small(3).fit(x[lines], y[lines], weights=weights[lines] if has_weights else None, steps=5)
    np.testing.assert_array_equal(counted.predict(x), written_out.predict(x))
    np.testing.assert_array_equal(counted.is_outlier(x), written_out.is_outlier(x))


def test_a_flow_takes_counts(backend):
    x = np.random.default_rng(0).normal(size=(100, 2))
    counts = np.arange(100) % 4
    counted = flows.SplineFlow(2, 1, hidden=(4,)).fit(x, counts=counts, steps=5)
    written_out = flows.SplineFlow(2, 1, hidden=(4,)).fit(np.repeat(x, counts, 0), steps=5)
    np.testing.assert_array_equal(counted.log_prob(x), written_out.log_prob(x))


@pytest.mark.parametrize("seed", range(3))
def test_the_unit_and_offset_of_a_column_change_no_result(backend, seed):
    random = np.random.default_rng(seed)
    rows = 800
    level = random.normal(size=rows)
    x = np.c_[
        level,
        level + random.normal(0, 0.01, rows),
        random.lognormal(size=rows),
        random.poisson(30, rows),
        random.integers(400, size=rows),
        random.integers(3, size=rows),
        np.where(random.random(rows) < 0.4, 0, random.normal(size=rows)),
    ]
    y = level + np.log(x[:, 2]) + x[:, 5] + random.normal(size=rows)
    units = 10 ** random.uniform(-6, 6, 7)
    moved = (x + random.normal(0, 1e4, 7)) * units
    plain, other = (small(7, "gaussian").fit(each, y, steps=20, dtype="float64") for each in (x, moved))
    np.testing.assert_allclose(other.predict(moved), plain.predict(x), atol=1e-3)
    # The categorical column and the point mass have probabilities, which carry no unit.
    log_units = np.log(units[:5]).sum() + np.log(units[6]) * (x[:, 6] != 0)
    np.testing.assert_allclose(other.log_prob(moved) + log_units, plain.log_prob(x), atol=1e-3)
    np.testing.assert_array_equal(other.is_outlier(moved), plain.is_outlier(x))


@pytest.mark.parametrize("unit", ["days", "seconds"])
def test_dates_a_week_apart_over_five_years(backend, unit, tmp_path):
    random = np.random.default_rng(0)
    admission = 18_000 + random.uniform(0, 1825, 2000)
    x = np.c_[admission, admission + random.exponential(7, 2000)]
    x = np.floor(x) if unit == "days" else x * 86_400
    stay = x[:, 1] - x[:, 0]
    y = stay / stay.std() + random.normal(0, 0.1, 2000)
    small(2, "gaussian").fit(x[:1500], y[:1500]).save(tmp_path / "model.karush")
    model = ks.load(tmp_path / "model.karush")
    plain = glm.fit(x[:1500], y[:1500], "gaussian")
    ours, theirs = (1 - np.mean((each.predict(x[1500:]) - y[1500:]) ** 2) / y.var() for each in (model, plain))
    assert ours > theirs - 0.01 > 0.97
    sampled_stay = np.diff(model.sample(5000, seed=0)[0])
    assert sampled_stay.min() >= 0
    assert np.quantile(sampled_stay, 0.99) < stay.max()
    z, log_det = model.flow.to_latent(x)
    back, inverse_log_det = model.flow.from_latent(z)
    np.testing.assert_allclose(back, x, rtol=1e-9)
    np.testing.assert_allclose(log_det, -inverse_log_det, atol=1e-6)


def test_a_flow_samples_the_gap_between_two_close_dates(backend):
    random = np.random.default_rng(0)
    admission = random.integers(18_000, 19_825, 2000)
    stay = np.floor(random.exponential(7, 2000))
    samples = flows.SplineFlow(2, 2, hidden=(16,)).fit(np.c_[admission, admission + stay]).sample(5000, seed=0)
    assert stats.ks_2samp(samples[:, 1] - samples[:, 0], stay).statistic < 0.05


def test_samples_keep_an_exact_total_whatever_a_few_rows_say(backend):
    parts = np.random.default_rng(0).lognormal(size=(500, 3))
    x = np.c_[parts, parts.sum(1)]
    x[:5, 3] = [0, 1e9, -50, 3, 77]
    flow = flows.SplineFlow(4, 1).prepare(x)
    samples = flow.sample(2000, seed=0)
    assert np.quantile(np.abs(samples[:, :3].sum(1) - samples[:, 3]), 0.95) < 0.01
    assert np.isfinite(flow.log_prob(x)).all()


def test_one_wild_row_makes_no_relation(backend):
    x = np.random.default_rng(0).normal(size=(300, 2))
    x[0] = 1e6
    assert not flows.SplineFlow(2, 1).prepare(x).model.layout.relations


def test_the_density_of_a_relation_integrates_to_one(backend):
    random = np.random.default_rng(0)
    first = random.normal(size=500)
    flow = flows.SplineFlow(2, 1).prepare(np.c_[first, 3 * first + random.normal(0, 0.01, 500)])
    along, across = np.meshgrid(np.linspace(-8, 8, 161), np.linspace(-0.1, 0.1, 201))
    density = np.exp(flow.log_prob(np.c_[along.ravel(), (3 * along + across).ravel()]))
    assert flow.model.layout.relations
    assert density.sum() * 0.1 * 0.001 == pytest.approx(1, abs=1e-3)
