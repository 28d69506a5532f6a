import numpy as np
import pandas as pd
import pytest
from scipy import stats

import karush as ks
from karush import flows, ops

SMALL = {"layers": 2, "hidden": (16,)}
KINDS = ("continuous", "integer", "binary", "categorical", "zero_inflated", "constant")


def mixed_table(rows, seed):
    """The rows, and their true log-density."""
    random = np.random.default_rng(seed)
    flag = random.random(rows) < 0.3
    chances = np.where(flag[:, None], [0.7, 0.2, 0.1], [0.1, 0.3, 0.6])
    code = (random.random(rows)[:, None] > chances.cumsum(1)).sum(1)
    level, count = random.normal(1.7e9 + 20 * code, 10), random.poisson(8 + 6 * flag)
    spend = np.where(random.random(rows) < 0.6, 0, random.lognormal(3, 0.5, rows))
    log_prob = np.log(np.where(flag, 0.3, 0.7) * chances[np.arange(rows), code])
    log_prob += stats.norm.logpdf(level, 1.7e9 + 20 * code, 10) + stats.poisson.logpmf(count, 8 + 6 * flag)
    log_prob += np.where(spend == 0, np.log(0.6), np.log(0.4) + stats.lognorm.logpdf(spend, 0.5, scale=np.exp(3)))
    return np.c_[level, count, flag, np.array([0.1, 7, 99])[code], spend, np.full(rows, 2.5)], log_prob


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def mixed(request):
    return flows.SplineFlow(6, **SMALL).fit(mixed_table(6000, 0)[0], steps=400, backend=request.param)


def test_kinds_are_found_and_the_likelihood_is_just_below_the_truth(mixed):
    x, truth = mixed_table(5000, 1)
    assert mixed.kinds == KINDS
    assert mixed.log_prob_is_bound
    assert -0.01 < (truth - mixed.log_prob(x)).mean() < 0.08


def test_samples_hold_valid_values_in_the_right_shares(mixed):
    samples, data = mixed.sample(10_000, seed=0), mixed_table(10_000, 2)[0]
    assert (samples[:, 1] % 1 == 0).all()
    assert samples[:, [1, 4]].min() >= 0
    assert [set(column) for column in samples.T[[2, 3, 5]]] == [{0, 1}, {0.1, 7, 99}, {2.5}]
    assert max(stats.ks_2samp(*pair).statistic for pair in zip(samples.T, data.T, strict=True)) < 0.035
    np.testing.assert_allclose(np.corrcoef(samples[:, :4].T), np.corrcoef(data[:, :4].T), atol=0.06)
    np.testing.assert_array_equal(samples, mixed.sample(10_000, seed=0))


def test_scores_have_no_noise_and_ignore_the_other_rows(mixed):
    x = mixed_table(3000, 1)[0]
    scores = mixed.log_prob(x)
    np.testing.assert_allclose(mixed.log_prob(x[:5][::-1]), scores[:5][::-1], rtol=1e-10)
    np.testing.assert_allclose(ops.to_numpy(mixed.log_prob(mixed.backend.tensor(x[:5]))), scores[:5], rtol=1e-10)


def test_the_map_of_a_mixed_table_is_invertible(mixed):
    x = mixed_table(50, 1)[0]
    z, log_det = mixed.to_latent(x)
    back, inverse_log_det = mixed.from_latent(z)
    np.testing.assert_allclose(back, x, rtol=0, atol=1e-6)
    np.testing.assert_allclose(log_det, -inverse_log_det, atol=1e-6)


def test_the_false_alarm_rate_is_the_one_asked_for(mixed):
    x = mixed_table(5000, 3)[0]
    for rate in (0.05, 0.3):
        assert mixed.is_outlier(x, rate).mean() == pytest.approx(rate, abs=3 * np.sqrt(rate * (1 - rate) / 600))
    with pytest.raises(ks.InputError, match="needs 9999 held-out rows, and there are 600"):
        mixed.is_outlier(x, 1e-4)


@pytest.mark.parametrize(("column", "value"), [(0, np.nan), (0, np.inf), (0, 1e20), (3, 8.0), (5, 2.6), (4, -50.0)])
def test_a_broken_or_unseen_cell_is_never_an_inlier(mixed, column, value):
    x = mixed_table(20, 1)[0]
    x[:, column] = value
    assert mixed.is_outlier(x).all()


def test_a_file_opens_on_the_other_backend(mixed, tmp_path):
    other, x = ({"torch", "tensorflow"} - {mixed.backend.name}).pop(), mixed_table(200, 1)[0]
    mixed.save(tmp_path / "flow.karush")
    loaded = ks.load(tmp_path / "flow.karush", backend=other)
    assert (loaded.backend.name, loaded.kinds) == (other, KINDS)
    np.testing.assert_array_equal(loaded.log_prob(x), mixed.log_prob(x))
    np.testing.assert_array_equal(loaded.is_outlier(x), mixed.is_outlier(x))
    np.testing.assert_array_equal(loaded.history["objective"], mixed.history["objective"])


def test_marginals_give_the_kolmogorov_smirnov_statistic(mixed):
    x = mixed_table(500, 1)[0]
    expected = [stats.ks_2samp(*pair).statistic for pair in zip(x.T, mixed.sample(900, seed=0).T, strict=True)]
    assert [each.distance for each in flows.diagnostics.marginals(mixed, x, samples=900)] == pytest.approx(expected)


def test_rounded_values_get_a_smooth_density_and_samples_on_their_grid(backend):
    x = np.random.default_rng(0).normal(0, 1, 3000).round(1)
    flow = flows.SplineFlow(1, 2, bins=32).fit(x, steps=200)
    assert flow.kinds == ("rounded",)
    assert flow.log_prob(x).mean() == pytest.approx(stats.norm.logpdf(x).mean(), abs=0.02)
    assert set(flow.sample(2000, seed=0)[:, 0]) <= set(x)


def test_discrete_columns_sum_to_one(backend):
    random = np.random.default_rng(0)
    flow = flows.SplineFlow(3, columns=dict.fromkeys(range(3), "categorical")).prepare(random.integers(3, size=(50, 3)))
    flow.load_state({name: random.normal(0, 0.5, each.shape) for name, each in flow.state().items()})
    cells = np.indices((3, 3, 3)).reshape(3, -1).T
    chances = np.exp(flow.log_prob(cells))
    assert chances.sum() == pytest.approx(1, abs=1e-12)
    shares = np.bincount((flow.sample(20_000, seed=0) @ [9, 3, 1]).astype(int), minlength=27) / 20_000
    np.testing.assert_allclose(shares, chances, atol=0.012)


def test_units_change_only_the_log_determinant(backend):
    x = np.random.default_rng(0).normal(size=(400, 2))
    scaled = x * [10, 1e-4] + [50, 0]
    plain, moved = (flows.SplineFlow(2, 1, hidden=(8,)).fit(each, steps=30) for each in (x, scaled))
    np.testing.assert_allclose(moved.log_prob(scaled), plain.log_prob(x) - np.log(1e-3), atol=1e-3)
    assert plain.log_prob(x).mean() == pytest.approx(stats.norm.logpdf(x).sum(1).mean(), abs=0.05)


def test_one_feature_with_a_context(backend):
    random = np.random.default_rng(0)
    context = random.uniform(-1, 1, 3000)
    x = random.normal(2 * context, 0.5)
    flow = flows.SplineFlow(1, context=1, **SMALL).fit(x, context=context, steps=300)
    assert flow.log_prob(x, context).mean() == pytest.approx(stats.norm(0, 0.5).entropy() * -1, abs=0.05)
    samples = flow.sample(4000, context=[[0.5]], seed=0)
    np.testing.assert_allclose([samples.mean(), samples.std()], [1, 0.5], atol=0.08)
    with pytest.raises(ks.InputError, match="context=1, but was given none"):
        flow.log_prob(x)


def test_cauchy_rows_and_far_tails_give_finite_scores_and_gradients(backend):
    x = np.random.default_rng(0).standard_cauchy((500, 3))
    flow = flows.SplineFlow(3, **SMALL).prepare(x)
    assert flow.log_prob(x).mean() > stats.cauchy.logpdf(x).sum(1).mean() - 0.5
    flow.load_state({name: each + 0.1 for name, each in flow.state().items() if "statistics" not in name})
    x[0], x[1] = 1e20, -1e20
    value, gradients = backend.gradients(
        lambda: ops.mean(flow.log_prob(backend.tensor(x, "float32"))), flow.parameters()
    )
    assert all(np.isfinite(ops.to_numpy(each)).all() for each in (value, *gradients))


def test_nothing_is_cached_between_calls(backend):
    flow, x = flows.SplineFlow(2, **SMALL), backend.tensor(np.zeros((3, 2)))
    before = ops.to_numpy(flow.log_prob(x))
    flow.load_state({"model.body.layers.0.log_scale": np.ones(2)})
    np.testing.assert_allclose(ops.to_numpy(flow.log_prob(x)), before + 2)


def test_a_cell_that_is_not_finite_is_named(backend):
    x = np.random.default_rng(0).normal(size=(30, 2))
    x[7, 1] = np.nan
    with pytest.raises(ks.InputError, match="row 7, column 'b' is nan"):
        flows.SplineFlow(2).fit(pd.DataFrame(x, columns=["a", "b"]))
    with pytest.raises(ks.InputError, match="row 7, column 1 is nan"):
        flows.SplineFlow(2).log_prob(backend.tensor(x))


@pytest.mark.parametrize(
    ("kind", "message"), [("integer", "'b' holds 0.5"), ("binary", "'b' holds 6"), ("constant", "'b' holds 6")]
)
def test_a_declared_kind_is_checked(kind, message):
    frame = pd.DataFrame({"a": np.arange(6), "b": np.arange(6) / 2})
    with pytest.raises(ks.InputError, match=message):
        flows.SplineFlow(2, columns={"b": kind}).fit(frame)


def test_a_trace_takes_any_number_of_rows():
    import tensorflow as tf

    x = mixed_table(200, 0)[0]
    flow = flows.SplineFlow(6, 1, hidden=(4,))
    with ks.use_backend("tensorflow"):
        flow.prepare(x)
    traced = tf.function(flow.log_prob, input_signature=[tf.TensorSpec((None, 6), tf.float64)], autograph=False)
    np.testing.assert_allclose(traced(x[:7]), flow.log_prob(x[:7]))


class Stretch(ks.Flow):
    """A bijector written from the interface alone."""

    def __init__(self, features):
        self.features = features
        self.add_parameter("log_scale", np.zeros(features))

    def to_latent(self, x, context=None, sign=1):
        log_scale = sign * self.read("log_scale", x)
        return x * ops.exp(log_scale), ops.sum(ops.zeros_like(x) + log_scale, 1)

    def from_latent(self, z, context=None):
        return self.to_latent(z, sign=-1)


def test_an_outside_bijector_works_by_name(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("karush.core.registry._in_process", {})
    ks.register(ks.Spec("flow", "stretch", Stretch))
    truth = stats.multivariate_normal([0, 5], [[1, 0.9], [0.9, 1]])
    x = truth.rvs(2000, random_state=0)
    flows.SplineFlow(2, 1, layer="stretch").fit(x).save(tmp_path / "flow.karush")
    assert ks.load(tmp_path / "flow.karush").log_prob(x).mean() == pytest.approx(truth.logpdf(x).mean(), abs=0.05)
