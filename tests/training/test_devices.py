"""torch's meta device holds no values, so a step that ran on it read none and mixed in no host tensor."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

import karush as ks
from karush import flows, nodes, rates
from karush.backends.torch import TorchBackend, loops, private, replaying

RANDOM = np.random.default_rng(0)
X = np.column_stack([RANDOM.normal(size=(400, 2)), RANDOM.integers(0, 3, 400), RANDOM.poisson(50, 400)])
Y = (X[:, 0] + RANDOM.normal(size=400) > 0).astype(int)
META = torch.zeros((), device="meta")


class Stepped(Exception):
    pass


@pytest.fixture
def steps(monkeypatch):
    """Stops a fit after its first steps, before a snapshot copies anything to the host."""
    found = {}

    def to_numpy(x):
        assert "components" not in found, "A step read a value."
        return np.ones(x.shape, ks.ops.dtype(x))

    def repeat(self, step, capacity, total, like, components):
        def run(carry, inputs):
            found["components"] = components
            loop = loops.GraphLoop(step, capacity, META.device, components)
            for _ in range(2):
                found["state"], found["total"] = loop(carry, inputs)
            found["problem"] = step.__self__._problem
            raise Stepped

        return run

    monkeypatch.setattr("karush.backends.torch.ops.to_numpy", to_numpy)
    monkeypatch.setattr(TorchBackend, "repeat", repeat)
    monkeypatch.setattr("karush.plugins.rates.train.bound_problem.BoundProblem._inspect_model", lambda *_: None)
    adam = Mock()
    monkeypatch.setattr(private, "adamw_step", adam)
    yield found
    problem = found["problem"]
    held = *found["state"].values(), found["total"], *adam.call_args.args[1], *problem.buffers, *problem.data.values()
    assert {each.device.type for each in held} == {"meta"}


@pytest.mark.parametrize("solver", ["proxy_lagrangian", "lagrangian", "augmented_lagrangian"])
def test_a_constrained_step_stays_on_the_device(steps, solver):
    objective = rates.maximum(rates.fpr(), rates.fnr()) + rates.cross_entropy() - rates.roc_auc()
    problem = rates.RateProblem(objective, [rates.recall(by="g") >= 0.6, rates.precision() >= 0.7])
    options = {"groups": {"g": X[:, 2]}, "weights": 1 + Y, "validation": 0.3, "batch_size": 64, "solver": solver}
    with pytest.raises(Stepped):
        rates.fit(torch.nn.Linear(4, 1, device="meta"), problem, X, Y, **options)
    assert replaying.can_replay(steps["components"])


@pytest.mark.parametrize("family", ["bernoulli", "negative_binomial"])
def test_a_diglm_step_stays_on_the_device(steps, family):
    model = ks.DIGLM(flows.SplineFlow(4, layers=2, hidden=(8,)), family).build(META)
    with pytest.raises(Stepped):
        model.fit(X, Y, batch_size=64)
    components = steps["components"]
    assert replaying.can_replay(components)
    before = replaying.settings(components)
    assert replaying.settings(components) == before
    model.parameters()[3].register_hook(torch.zeros_like)
    assert replaying.settings(components) != before
    assert not replaying.can_replay(components)


class Own(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [Own, torch.nn.Linear])
def test_only_stock_layers_may_be_replayed_and_only_as_they_were(steps, kind):
    model = torch.nn.Sequential(torch.nn.Dropout(0.1), kind(4, 1, device="meta"))
    with pytest.raises(Stepped):
        rates.fit(model, rates.RateProblem(rates.error()), X, Y)
    components = steps["components"]
    assert replaying.can_replay(components) == (kind is not Own)
    before = replaying.settings(components)
    model[0].p = 0.2
    assert replaying.settings(components) != before


def hooked(register):
    layer = torch.nn.Linear(2, 1)
    getattr(layer, register)(lambda *_: None)
    return layer


def updater(optimizer):
    backend = ks.get_backend(backend="torch")
    return backend.updater(optimizer, [backend.variable(np.ones(2))])


class OwnModule(ks.MLP):
    pass


NOT_REPLAYED = {
    "forward hook": lambda: hooked("register_forward_hook"),
    "backward hook": lambda: hooked("register_full_backward_hook"),
    "own function in a stock layer": lambda: torch.nn.TransformerEncoderLayer(2, 1, 4, activation=lambda x: x),
    "own module in a layer": lambda: ks.as_layer(OwnModule(inputs=2), backend="torch"),
    "node": lambda: torch.nn.Sequential(ks.as_layer(nodes.Sparsemax(), backend="torch")),
    "torch's optimiser": lambda: updater(ks.Optimizer("adagrad")),
}


@pytest.mark.parametrize("make", NOT_REPLAYED.values(), ids=NOT_REPLAYED)
def test_a_step_with_code_that_a_graph_would_skip_is_not_replayed(make):
    stock = [updater(ks.Optimizer()), ks.as_layer(ks.MLP(inputs=2), backend="torch"), torch.nn.BatchNorm1d(2)]
    assert replaying.can_replay(stock)
    assert not replaying.can_replay([*stock, make()])


def test_no_step_is_replayed_under_autocast_or_a_hook_on_all_modules():
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not replaying.can_replay([])
    assert replaying.can_replay([])
    torch.set_autocast_enabled("cuda", True)
    try:
        assert not replaying.can_replay([])
    finally:
        torch.set_autocast_enabled("cuda", False)
