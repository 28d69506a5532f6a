"""The loss that the model descends."""

import numpy as np
import pytest
from rate_data import two_groups

import karush as ks
from karush import ops, rates
from karush.plugins.rates.train import violations
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.plugins.rates.train.cost_sensitive import centre_costs, surrogate_gradient, surrogate_loss

PROBLEMS = {
    "rates": rates.RateProblem("error()", ["recall(by='g') >= recall() - 0.05", "precision() >= 0.8"]),
    "maximum": rates.RateProblem("maximum(fpr(), fnr())", ["demographic_parity('g', ratio=0.8)"]),
    "auc": rates.RateProblem("cross_entropy() - pr_auc() - roc_auc()", ["fpr() <= 0.1"]),
    "classes": rates.RateProblem("error()", ["recall(per_class=True) >= 0.7"]),
}


def value_and_gradient(name, backend, surrogate="logistic"):
    x, y, groups = two_groups(200)
    y, outputs = (y + (x[:, 1] > 1), 3) if name == "classes" else (y, 1)
    model = ks.MLP(hidden=(4,), inputs=3, outputs=outputs).build(backend=backend, dtype="float64", seed=0)
    bound = PROBLEMS[name].bind(model, x, y, groups=groups, weights=1 + (x[:, 0] > 0), surrogate=surrogate)
    weights = bound.backend.tensor(np.linspace(1, 0.2, 1 + len(bound.constraints)))
    value, gradients = bound.backend.gradients(lambda: bound.evaluate(bound.data).loss(weights), bound.variables)
    return np.concatenate([ops.to_numpy(each).ravel() for each in (value, *gradients)])


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_backends_agree_in_float64(name):
    ours, theirs = (value_and_gradient(name, backend) for backend in ("torch", "tensorflow"))
    assert np.abs(ours[1:]).max() > 1e-3
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", PROBLEMS)
def test_sparse_maps_give_the_dense_result(backend, name, monkeypatch):
    dense = value_and_gradient(name, backend)
    monkeypatch.setattr(violations, "_MAX_DENSE_ENTRIES", 0)
    np.testing.assert_allclose(value_and_gradient(name, backend), dense, atol=1e-12)


def test_terms_are_merged_before_the_surrogate(backend):
    # Row 0 is positive: deciding so saves half of the error. Row 1 is negative.
    model = ks.MLP(hidden=(), inputs=1).build(dtype="float64").load_state({"weight0": [[1.0]], "bias0": [0.0]})
    problem = rates.RateProblem("error()", ["recall() - 4 * positive_rate() >= 0"])
    bound = problem.bind(model, np.array([0.25, 0.5]), [1, 0], surrogate="hinge")
    assert bound.evaluation_units().tolist() == [1, 4]
    loss = bound.evaluate(bound.data).loss(backend.tensor(np.array([1.0, 0.3]) * bound.evaluation_units()))
    # The costs of a positive decision are -0.5 + 0.3 * (2 - 1) and 0.5 + 0.3 * 2.
    assert float(ops.to_numpy(loss)) == pytest.approx(0.2 * (1 - 0.25) + 1.1 * (1 + 0.5))


@pytest.mark.parametrize("name", ["logistic", "hinge", "sigmoid"])
@pytest.mark.parametrize("classes", [2, 4])
def test_a_surrogate_bounds_the_cost_of_the_decisions(backend, name, classes):
    random, surrogate = np.random.default_rng(0), ks.create("surrogate", name)
    for scale in (0.1, 3, 1000):
        scores, prices = random.normal(size=(2, 50) if classes == 2 else (2, 50, classes)) * scale
        table = np.column_stack([0 * prices, prices]) if classes == 2 else prices
        decided = (scores > 0).astype(int) if classes == 2 else scores.argmax(1)
        regret = (table[np.arange(50), decided] - table.min(1)).sum()
        loss = ops.to_numpy(surrogate_loss(surrogate, backend.tensor(scores), centre_costs(backend.tensor(prices))))
        assert regret <= loss / surrogate(np.zeros(())) < np.inf


def test_firmly_choosing_the_cheapest_class_leaves_no_loss():
    prices = np.random.default_rng(0).normal(size=(50, 6))
    scores = 40.0 * np.eye(6)[prices.argmin(1)]
    assert surrogate_loss(ks.create("surrogate", "logistic"), scores, centre_costs(prices)) < 1e-9


@pytest.mark.parametrize("name", ["logistic", "hinge", "sigmoid"])
def test_a_slope_matches_finite_differences(backend, name):
    surrogate, (scores, prices) = ks.create("surrogate", name), np.random.default_rng(1).normal(size=(2, 9))
    steps = [
        surrogate_loss(surrogate, scores + h, prices) - surrogate_loss(surrogate, scores - h, prices)
        for h in np.eye(9) * 1e-6
    ]
    gradient = surrogate_gradient(surrogate, backend.tensor(scores), backend.tensor(prices))
    np.testing.assert_allclose(ops.to_numpy(gradient), np.array(steps) / 2e-6, atol=1e-7)


def test_the_cheap_loss_has_the_same_gradient(backend):
    x, y, groups = two_groups(200)
    full = PROBLEMS["rates"].bind(ks.MLP(hidden=(3,)).build(dtype="float64"), x, y, groups=groups)
    cheap = BoundProblem(full.network, full.compiled, ks.create("surrogate", "logistic"), gradient_only=True)
    weights = backend.tensor(np.array([1, 0.5, 0.2, 0.7]))
    ours, theirs = (
        backend.gradients(lambda p=p: p.evaluate(p.data).loss(weights), p.variables)[1] for p in (full, cheap)
    )
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(ops.to_numpy(one), ops.to_numpy(other), atol=1e-12)
