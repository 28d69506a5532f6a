"""A flow's draws given some cells of a row, and its fit on rows with missing values."""

import numpy as np
import pytest

import karush as ks
from karush import flows


def table(rows, seed):
    """A parabola, a sum in cents, a class that shifts the first column, and an amount that is mostly 0."""
    random = np.random.default_rng(seed)
    group = random.integers(2, size=rows)
    first = random.normal(group, 1).round(2)
    second = (first**2 + random.normal(0, 0.3, rows)).round(2)
    amount = np.where(random.random(rows) < 0.8 - 0.6 * group, 0, random.lognormal(size=rows).round(1) + 0.1)
    return np.c_[first, second, (first + second).round(2), group, amount.round(1)]


def with_gaps(x, *columns):
    x = x.copy()
    x[:, columns] = np.nan
    return x


X = table(3000, seed=0)
FRESH = table(500, seed=1)


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def flow(request):
    return flows.SplineFlow(5, layers=2, hidden=(32,)).fit(X, steps=300, backend=request.param)


def test_samples_keep_decimals_and_sums(flow):
    rows = flow.sample(2000, seed=0)
    np.testing.assert_array_equal(rows, rows.round(2))
    np.testing.assert_array_equal(rows[:, 4], rows[:, 4].round(1))
    assert np.isclose(rows[:, 0] + rows[:, 1], rows[:, 2], atol=0.011).mean() > 0.99


def test_missing_numbers_follow_their_conditional_distribution(flow):
    draws = flow.sample_missing(with_gaps(FRESH, 1, 2), 32)
    np.testing.assert_array_equal(draws[:, :, [0, 3, 4]], np.broadcast_to(FRESH[:, [0, 3, 4]], (32, 500, 3)))
    errors = draws[:, :, 1] - FRESH[:, 0] ** 2
    assert np.median(np.abs(errors.mean(0))) < 0.1
    joint = flow.sample(5000, seed=0)
    assert np.median(np.abs(errors)) == pytest.approx(np.median(np.abs(joint[:, 1] - joint[:, 0] ** 2)), rel=0.1)


def test_a_missing_class_follows_bayes_rule(flow):
    first, second = (flow.log_prob(np.where(np.arange(5) == 3, group, FRESH)) for group in (0, 1))
    draws = flow.sample_missing(with_gaps(FRESH, 3), 64)
    assert np.abs(draws[:, :, 3].mean(0) - 1 / (1 + np.exp(first - second))).mean() < 0.03


def test_a_missing_point_mass_is_drawn_as_often_as_it_occurs(flow):
    is_zero = flow.sample_missing(with_gaps(FRESH, 4), 64)[:, :, 4] == 0
    for group, share in enumerate([0.8, 0.2]):
        assert is_zero[:, FRESH[:, 3] == group].mean() == pytest.approx(share, abs=0.05)


def test_a_rows_draws_depend_on_no_other_row_and_survive_saving(flow, tmp_path):
    rows = np.where(np.random.default_rng(0).random((40, 5)) < 0.3, np.nan, FRESH[:40])
    draws = flow.sample_missing(rows, 8)
    assert np.isfinite(draws).all()
    np.testing.assert_array_equal(flow.sample_missing(rows[::-3], 8), draws[:, ::-3])
    flow.save(tmp_path / "flow")
    np.testing.assert_array_equal(ks.load(tmp_path / "flow").sample_missing(rows, 8), draws)


def test_samples_given_a_class_or_a_number(flow):
    in_class = flow.sample(2000, given={3: 1}, seed=0)
    assert (in_class[:, 3] == 1).all()
    assert in_class[:, 0].mean() == pytest.approx(1, abs=0.15)
    at_number = flow.sample(300, given={0: 2.0}, seed=0)
    assert (at_number[:, 0] == 2).all()
    assert np.median(at_number[:, 1]) == pytest.approx(4, abs=0.2)
    with pytest.raises(ks.InputError, match="column"):
        flow.sample(3, given={7: 1.0})


def test_a_fit_on_values_that_are_missing_at_random_is_not_biased(backend):
    random = np.random.default_rng(0)
    x = random.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 3000)
    x[random.random(3000) < np.where(x[:, 0] > 0, 0.8, 0.1), 1] = np.nan
    assert np.nanmean(x[:, 1]) < -0.3
    with pytest.raises(ks.InputError, match="is nan"):
        flows.SplineFlow(2).fit(x)
    flow = flows.SplineFlow(2, layers=1, hidden=(8,)).fit(x, allow_missing=True, steps=100)
    samples = flow.sample(20_000, seed=0)
    assert samples.mean(0) == pytest.approx([0, 0], abs=0.1)
    assert np.corrcoef(samples.T)[0, 1] == pytest.approx(0.8, abs=0.05)
    assert flow.is_outlier([[0.0, np.nan]]).all()
    with pytest.raises(ks.InputError, match="is nan"):
        flow.log_prob(x)
