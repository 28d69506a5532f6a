"""Models that their owner casts, moves or freezes around a fit."""

import keras
import numpy as np
import pytest
import torch

import karush as ks
from karush import flows, rates

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 4))
Y = X[:, 0] * X[:, 1] > 0
PROBLEM = rates.RateProblem(rates.error(), [rates.recall() >= 0.8])


def network(device):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(*layers).to(device)


def test_a_classifier_learns_under_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        classifier = rates.fit(network(device), PROBLEM, X, Y, steps=150)
        decisions = classifier.predict(X)
    assert classifier.verdict.decisions.objective == pytest.approx((decisions != Y).mean())
    assert (decisions != Y).mean() < 0.1


def test_a_flow_learns_under_autocast(device):
    x = np.column_stack([X[:, 0], X[:, 0] ** 2 + 0.3 * X[:, 1]])

    def likelihood(enabled):
        with torch.autocast(device, torch.bfloat16, enabled):
            flow = flows.SplineFlow(2, layers=2).fit(x, steps=150, backend="torch")
        return flow.log_prob(x).mean()

    assert likelihood(True) == pytest.approx(likelihood(False), abs=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_parameters_are_refused_and_rows_are_widened(dtype, device):
    with pytest.raises(ks.InputError, match="parameters in float32"):
        rates.fit(network(device).to(dtype), PROBLEM, X, Y)
    flow, x = flows.SplineFlow(4), torch.tensor(300 * X, device=device).to(dtype)
    torch.testing.assert_close(flow.log_prob(x), flow.log_prob(x.float()))


def test_a_model_may_be_moved_during_a_fit_and_after_it(device):
    model = network(device)
    moved = rates.fit(model, PROBLEM, X, Y, steps=100, callback=lambda _: model.double().float())
    still = rates.fit(network(device), PROBLEM, X, Y, steps=100)
    np.testing.assert_allclose(moved.history["objective"], still.history["objective"])
    model.double()
    np.testing.assert_array_equal(moved.predict(X), still.predict(X))


@pytest.mark.parametrize("trainable", [True, False])
def test_a_callback_cannot_change_what_is_trained(backend, device, trainable):
    if backend.name == "torch":
        model = network(device)
        switch = model[0].requires_grad_
    else:
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(1)])

        def switch(value):
            model.layers[0].trainable = value

    switch(trainable)
    with pytest.raises(ks.InputError, match="Fit once for each stage"):
        rates.fit(model, PROBLEM, X, Y, steps=20, callback=lambda _: switch(not trainable))
