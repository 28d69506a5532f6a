"""torch's meta device holds no values, so a step that ran on it read none and mixed in no host tensor."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

import karush as ks
from karush import flows, rates
from karush.backends.torch import loops
from karush.toolkit.training.loop import Loop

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
        assert "began" not in found, "A step read a value."
        return np.ones(x.shape, ks.ops.dtype(x))

    def run(loop):
        found["began"] = True
        found["loop"] = repeat = loops.GraphLoop(loop._step, 3, META.device)
        for _ in range(2):
            found["state"], found["total"] = repeat((loop._state, META), loop._feed.inputs(range(3)))
        found["problem"] = loop._problem
        raise Stepped

    monkeypatch.setattr("karush.backends.torch.ops.to_numpy", to_numpy)
    monkeypatch.setattr(Loop, "run", run)
    monkeypatch.setattr("karush.plugins.rates.train.bound_problem._inspect", lambda *_: None)
    monkeypatch.setattr(torch, "_fused_adamw_", adam := Mock())
    # The meta device's own kernels are written in Python.
    monkeypatch.setattr(loops, "_STATELESS_PACKAGES", {*loops._STATELESS_PACKAGES, "sympy", "mpmath"})
    monkeypatch.setattr(loops, "_STATEFUL_MODULES", tuple(set(loops._STATEFUL_MODULES) - {"torch._dynamo"}))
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
    assert steps["loop"]._watch.can_replay


@pytest.mark.parametrize("family", ["bernoulli", "negative_binomial"])
def test_a_diglm_step_stays_on_the_device(steps, family):
    model = ks.DIGLM(flows.SplineFlow(4, layers=2, hidden=(8,)), family).build(META)
    with pytest.raises(Stepped):
        model.fit(X, Y, batch_size=64)
    watch = steps["loop"]._watch
    assert watch.can_replay
    assert not watch.is_outdated()
    model.parameters()[3].register_hook(torch.zeros_like)
    assert watch.is_outdated()


class Own(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [Own, torch.nn.Linear])
def test_only_stock_layers_may_be_replayed_and_only_as_they_were(steps, kind):
    model = torch.nn.Sequential(torch.nn.Dropout(0.1), kind(4, 1, device="meta"))
    with pytest.raises(Stepped):
        rates.fit(model, rates.RateProblem(rates.error()), X, Y)
    watch = steps["loop"]._watch
    assert watch.can_replay == (kind is not Own)
    assert not watch.is_outdated()
    model[0].p = 0.2
    assert watch.is_outdated()
