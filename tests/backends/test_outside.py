"""A backend with only the required part does all that the built-in ones do, and its check finds what it gets wrong."""

import numpy as np
import outside_backend
import pytest
import torch
from nodes.reference import MinKL, kl_answer

import karush as ks
from karush import flows, nodes, ops, rates
from karush.core import registry
from karush.testing import check_backend

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 2))
Y = X[:, 0] + RANDOM.normal(size=400) > 0.8
POSITIVE = np.array([[1.0, 2, 3], [4, 1, 1]])


@pytest.fixture
def outside(monkeypatch):
    monkeypatch.setattr(registry, "_in_process", {})
    ks.register(outside_backend.SPEC)
    with ks.use_backend("outside") as backend:
        yield backend


def test_the_built_in_backends_pass_their_check(backend):
    check_backend(backend.name)


def test_it_overrides_only_the_required_methods_and_passes_the_check(outside):
    methods = {name for name, value in vars(outside_backend.Outside).items() if callable(value)}
    assert methods == ks.Backend.__abstractmethods__
    check_backend("outside")


FAULTS = {
    "ops.expm1": lambda patch, backend: patch.setattr(backend.ops, "expm1", torch.exp),
    "tanh.*finite differences": lambda patch, backend: patch.setattr(backend.ops, "tanh", lambda x: x.detach().tanh()),
    "lacks erfc": lambda patch, backend: patch.delattr(backend.ops, "erfc"),
    "order 1": lambda patch, backend: patch.setattr(backend, "with_pullback", lambda value, *_: value),
    "resumes": lambda patch, _: patch.setattr(
        outside_backend.Descent, "state", lambda self: [0 * x for x in (self.count, *self.moments)]
    ),
}


@pytest.mark.parametrize("promise", FAULTS)
def test_the_check_names_a_broken_promise(outside, monkeypatch, promise):
    FAULTS[promise](monkeypatch, outside)
    with pytest.raises(AssertionError, match=promise):
        check_backend("outside")


def test_it_fits_a_rate_problem_as_torch_does(outside):
    def fit(backend):
        model = ks.MLP((4,))
        problem = rates.RateProblem(rates.error(), [rates.recall() >= 0.9])
        classifier = rates.fit(model, problem, X, Y, steps=100, backend=backend)
        assert model.backend.name == backend
        return classifier

    ours, torchs = fit("outside"), fit("torch")
    assert ours.predict(X)[Y].mean() >= 0.9
    np.testing.assert_allclose(ours.history["objective"], torchs.history["objective"], atol=0.01)


def test_it_fits_a_flow_as_torch_does_and_saves_it_for_torch(outside, tmp_path):
    x = np.column_stack([X[:, 0], X[:, 0] ** 2 + 0.3 * X[:, 1]])
    ours, torchs = (flows.SplineFlow(2, 2, hidden=(8,)).fit(x, steps=60, backend=name) for name in ("outside", "torch"))
    assert ours.backend is outside
    assert ours.history["objective"][-1] < ours.history["objective"][0] - 0.1
    assert ours.log_prob(x).mean() == pytest.approx(torchs.log_prob(x).mean(), abs=0.02)
    ours.save(tmp_path / "flow.karush")
    np.testing.assert_allclose(ks.load(tmp_path / "flow.karush", backend="torch").log_prob(x), ours.log_prob(x), 1e-5)


def test_it_differentiates_nodes(outside):
    x = outside.tensor(POSITIVE)
    value, jacobian = kl_answer(POSITIVE)
    assert isinstance(MinKL()(x), outside_backend.Tensor)
    np.testing.assert_allclose(ops.to_numpy(MinKL()(x)), value)
    np.testing.assert_allclose(ops.to_numpy(MinKL().jacobian(x)), jacobian, atol=1e-12)
    (gradient,) = outside.vjp(lambda q: nodes.QP()(2 * np.eye(3), q), [x], x)
    np.testing.assert_allclose(ops.to_numpy(gradient), -POSITIVE / 2)


def test_without_record_a_captured_parameter_is_refused_and_not_left_untrained(outside):
    weight = outside.variable(np.ones(3))

    class Weighted(MinKL):
        def objective(self, x, u):
            return super().objective(weight * x, u)

    with pytest.raises(ks.InputError, match="does not implement `record`"):
        outside.gradients(lambda: Weighted()(outside.tensor(POSITIVE))[0, 0], [weight])
