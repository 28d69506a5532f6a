import copy
import io
import pickle

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import make_blobs

import karush as ks
from karush import flows, glm, ops
from karush.flows import diagnostics
from karush.plugins.models.diglm import DIGLMMixture

BACKENDS = ["torch", "tensorflow"]


def small(features, family="bernoulli", layers=1, **options):
    return ks.DIGLM(flows.SplineFlow(features, layers, hidden=(16,), **options), family)


def xor(rows, seed):
    x = np.random.default_rng(seed).uniform(-1, 1, (rows, 2))
    return x, x.prod(1) < 0


def visits(rows, seed):
    """Counts near 1,000 for each unit of exposure, whose rate depends on an interaction of discrete columns."""
    random = np.random.default_rng(seed)
    x = np.c_[random.normal(50, 10, rows), random.integers(2, size=rows), random.integers(3, size=rows)]
    offset = random.uniform(-1, 1, rows)
    mean = 1000 * np.exp(offset + (x[:, 0] - 50) / 30 + (x[:, 1] == x[:, 2]))
    return x, random.negative_binomial(10, 10 / (10 + mean)), offset, mean


@pytest.fixture(scope="module", params=BACKENDS)
def classifier(request):
    model = ks.DIGLM(flows.SplineFlow(2, hidden=(32, 32)))
    return model.fit(*xor(8000, 0), density_weight=1.0, steps=800, backend=request.param)


@pytest.fixture(scope="module", params=BACKENDS)
def regressor(request):
    x, y, offset, _ = visits(4000, 0)
    return small(3, "negative_binomial").fit(x, y, offset=offset, steps=300, backend=request.param)


def test_xor_is_learnt(classifier):
    x, y = xor(5000, 1)
    assert ((classifier.predict(x) > 0.5) == y).mean() > 0.98
    assert np.log(4) < classifier.loss(x, y) < 1.55
    assert classifier.loss(x, y) == pytest.approx(-(classifier.label_log_prob(x, y) + classifier.log_prob(x)).mean())
    np.testing.assert_allclose(classifier.latent(x).std(0), 1, atol=0.1)
    assert classifier.history["accuracy"][-1] > 0.97


def test_joint_and_class_samples(classifier):
    x, y = classifier.sample(5000, seed=0)
    assert ((x.prod(1) < 0) == y).mean() > 0.95
    assert max(stats.kstest(column, "uniform", (-1, 2)).statistic for column in x.T) < 0.05
    x, y = classifier.sample(3000, label=1, seed=0)
    assert x.shape == (3000, 2)
    assert (x.prod(1) < 0).mean() > 0.95
    assert (x[:, 0] < 0).mean() == pytest.approx(0.5, abs=0.08)


def test_it_abstains_outside_the_data(classifier):
    x = xor(4000, 1)[0]
    assert classifier.is_outlier(x).mean() == pytest.approx(0.05, abs=0.025)
    assert classifier.is_outlier(x + 2.5).all()


def test_labels_may_be_a_column_and_unlabelled_rows_add_only_their_density(classifier):
    x, y = xor(10, 1)
    assert classifier.loss(x, y[:, None]) == classifier.loss(x, y)
    backend, blank = classifier.backend, np.full(10, np.nan)
    value, gradients = backend.gradients(lambda: classifier.loss(backend.tensor(x), blank), classifier.parameters())
    assert float(ops.to_numpy(value)) == pytest.approx(-classifier.log_prob(x).mean())
    assert all(np.isfinite(ops.to_numpy(gradient)).all() for gradient in gradients)


def test_tensors_come_back_as_they_went_in(classifier):
    x = xor(5, 1)[0]
    for method in (classifier.predict, classifier.variance, classifier.log_prob, classifier.latent):
        result = method(classifier.backend.tensor(x, "float32"))
        assert (ks.get_backend(result).name, ops.dtype(result)) == (classifier.backend.name, "float32")
        np.testing.assert_allclose(ops.to_numpy(result), method(x), atol=1e-3)
    assert classifier.predict(x[:0]).shape == (0,)


def test_counts_with_an_offset(regressor):
    x, y, offset, mean = visits(3000, 1)
    truth = stats.nbinom.logpmf(y, 10, 10 / (10 + mean)).mean()
    assert regressor.label_log_prob(x, y, offset=offset).mean() == pytest.approx(truth, abs=0.03)
    assert np.median(regressor.variance(x, offset=offset) / (mean + mean**2 / 10)) == pytest.approx(1, abs=0.2)
    low, high = regressor.interval(x, 0.9, offset=offset)
    assert ((low <= y) & (y <= high)).mean() == pytest.approx(0.9, abs=0.03)
    assert regressor.sample(5000, offset=0.0, seed=0)[1].mean() == pytest.approx((y / np.exp(offset)).mean(), rel=0.08)
    with pytest.raises(ks.InputError, match="fitted with an offset"):
        regressor.predict(x)


def test_files_copies_and_pickles_predict_the_same(regressor, tmp_path):
    x, _, offset, _ = visits(50, 1)
    regressor.save(tmp_path / "model.karush")
    loaded = [ks.load(tmp_path / "model.karush", backend=name) for name in BACKENDS]
    for other in (*loaded, copy.deepcopy(regressor), pickle.loads(pickle.dumps(regressor))):  # noqa: S301
        np.testing.assert_array_equal(other.variance(x, offset=offset), regressor.variance(x, offset=offset))
        np.testing.assert_array_equal(other.is_outlier(x), regressor.is_outlier(x))


def test_a_mixture_adds_densities_and_picks_a_member_first(backend, tmp_path):
    x, y = xor(500, 0)
    left, right = (small(2).prepare(x + shift, y) for shift in (-20, 20))
    mixture = DIGLMMixture([(1, left), (3, right)])
    both = np.r_[x - 20, x + 20]
    expected = np.log(0.25 * np.exp(left.log_prob(both)) + 0.75 * np.exp(right.log_prob(both)))
    np.testing.assert_allclose(mixture.log_prob(both), expected)
    np.testing.assert_allclose(mixture.predict(both), np.r_[left.predict(x - 20), right.predict(x + 20)])
    samples = mixture.sample(4000, seed=0)[0]
    assert (samples[:2000, 0] > 0).mean() == pytest.approx(0.75, abs=0.03)
    mixture.calibrate(samples).save(tmp_path / "mixture.karush")
    assert ks.load(tmp_path / "mixture.karush").is_outlier([[0, 0], [20, 20]]).tolist() == [True, False]


def test_diagnostics_of_classes(classifier):
    x, y = xor(3000, 1)
    assert diagnostics.reliability(classifier, x, y).error < 0.03
    assert diagnostics.reliability(classifier, x, ~y).error > 0.9
    wrong = np.r_[x, x[:1000] + 3], np.r_[y, classifier.predict(x[:1000] + 3) < 0.5]
    curve = diagnostics.rejection(classifier, *wrong)
    assert curve.score[0] == pytest.approx(0.75, abs=0.02)
    assert curve.score[curve.rejected == 0.25] > 0.98


def test_diagnostics_of_counts_and_their_figures(regressor):
    x, y, offset, _ = visits(2000, 1)
    right, wrong = (diagnostics.reliability(regressor, x, each, offset=offset) for each in (y, 2 * y))
    assert right.error < 0.04 < 0.2 < wrong.error
    curve = diagnostics.rejection(regressor, x, y, offset=offset)
    assert curve.score[0] == pytest.approx(np.abs(regressor.predict(x, offset=offset) - y).mean())
    figures = [each.plot() for each in (right, curve, *diagnostics.marginals(regressor, x, samples=500)[:2])]
    for figure in (*figures, diagnostics.plot_training(regressor.history)):
        figure.savefig(io.BytesIO(), format="svg")
        assert figure.axes[0].has_data()


@pytest.mark.parametrize("family", ks.available("glm"))
def test_both_backends_give_the_same_loss_and_gradients(family):
    x = visits(100, 0)[0]
    x = np.c_[x, x[:, 0].round(), np.maximum(x[:, 0] - 50, 0)]
    y = x[:, 2].copy() if family == "categorical" else x[:, 1] + (family in ("gamma", "inverse_gaussian"))
    y[:5] = np.nan
    results, state = [], None
    for backend in (ks.get_backend(backend=name) for name in BACKENDS):
        tensor = backend.tensor(x)
        model = small(5, family, layers=2).prepare(tensor, y)
        random = np.random.default_rng(0)
        state = state or {
            name: each + random.normal(0, 0.02, each.shape) * ("label" not in name)
            for name, each in model.state().items()
        }
        model.load_state(state)
        loss, gradients = backend.gradients(lambda m=model, t=tensor: m.loss(t, y), model.parameters())
        results.append(np.concatenate([ops.to_numpy(each).ravel() for each in (loss, *gradients)]))
    assert np.isfinite(results).all()
    np.testing.assert_allclose(*results, rtol=1e-9, atol=1e-9)


def test_several_classes_with_a_schedule_and_a_validation_set(backend):
    x, y = make_blobs(400, centers=[[0, 0], [5, 0], [0, 5]], random_state=0)
    y, seen = np.array([3, 5, 8])[y], []
    model = small(2, "categorical")
    schedule = ks.schedules.Linear(0.1, 0.7)
    model.fit(x[:300], y[:300], density_weight=schedule, validation=(x[300:], y[300:]), callback=seen.append)
    assert (np.array(model.family.classes)[model.predict(x).argmax(1)] == y).mean() > 0.97
    assert len(model.flow.calibration.scores) == 100
    history = model.history
    np.testing.assert_allclose(history["objective"], history["label_nll"] + 0.7 * history["feature_nll"], rtol=1e-5)
    assert [progress.step for progress in seen] == history["step"].tolist()
    assert model.loss(x[300:], y[300:]) <= history["objective"].min() + 1e-5


def test_weights_count_rows_and_a_seed_fixes_the_fit(backend):
    x, y = xor(60, 0)
    weights = np.arange(60) % 3
    weighted = small(2).fit(x, np.where(weights, y, 7), weights=weights, steps=5, seed=3)
    repeated = small(2).fit(np.repeat(x, weights, 0)[::-1], np.repeat(y, weights)[::-1], steps=5, seed=3)
    np.testing.assert_array_equal(weighted.predict(x), repeated.predict(x))
    assert not np.allclose(small(2).prepare(x, y, seed=1).predict(x), small(2).prepare(x, y, seed=2).predict(x))


def test_a_refit_takes_other_columns_and_fractional_weights(backend):
    x, y = xor(400, 0)
    model = small(2).prepare(x, y)
    model.fit(x > 0, x[:, 0] < 5 * y - 2, weights=np.where(y, 0.3, 0.1))
    assert model.flow.kinds == ("binary", "binary")
    assert ((model.predict(x > 0) > 0.5) == y).all()
    assert model.sample(4000, seed=0)[1].mean() == pytest.approx(0.3 * y.sum() / np.where(y, 0.3, 0.1).sum(), abs=0.05)


def test_any_flow_serves_and_an_unfitted_model_has_a_loss(backend):
    model = ks.DIGLM(flows.Chain([flows.LULinear(2), flows.AffineCoupling(2)]), glm.Gamma())
    x, y = backend.tensor(xor(20, 0)[0]), np.arange(1.0, 21)
    model.build(x, seed=0)
    before, gradients = backend.gradients(lambda: model.loss(x, y), model.parameters())
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        backend.assign(parameter, parameter - 1e-6 * gradient)
    assert model.loss(x, y) < before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.arange(40)}, "0 and 1, but row 2 is 2"),
        ({"y": np.ones(39)}, "each of the 40 rows"),
        ({"y": np.ones((40, 2))}, r"has the shape \(40, 2\)"),
        ({"y": np.ones(40)}, "only one class"),
        ({"y": np.full(40, np.nan)}, "No row has a label"),
        ({"y": ["a", "b"] * 20}, "must hold real numbers"),
        ({"x": np.zeros((40, 3))}, r"\(rows, 2\), but got \(40, 3\)"),
        ({"x": np.where(np.eye(40, 2, -3), np.inf, 0)}, "row 3, column 0 is inf"),
        ({"weights": -np.ones(40)}, "a weight above 0"),
        ({"density_weight": -1}, "density_weight must be"),
        ({"validation": 1.5}, "share from 0 to below 1"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ks.InputError, match=message):
        small(2).fit(**dict(zip("xy", xor(40, 0), strict=True)) | change)
