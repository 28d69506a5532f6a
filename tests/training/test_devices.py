"""torch's meta device holds no values, so a step that ran on it read none and mixed in no host tensor."""

import numpy as np
import pytest
import torch

import karush as ks
from karush import flows, rates
from karush.plugins.training.loop import Loop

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
        repeat = loop._backend.repeat(loop._step, 3, 3, loop._problem.variables[0])
        found["state"], found["total"] = repeat((loop._state, META), loop._feed.inputs(range(3)))
        found["problem"] = loop._problem
        raise Stepped

    monkeypatch.setattr("karush.backends.torch.ops.to_numpy", to_numpy)
    monkeypatch.setattr(Loop, "run", run)
    monkeypatch.setattr("karush.plugins.rates.bound._inspect", lambda *_: None)
    monkeypatch.setattr(torch, "_fused_adamw_", lambda _, gradients, *__, **___: found.update(gradients=gradients))
    yield
    problem = found["problem"]
    held = *found["state"].values(), found["total"], *found["gradients"], *problem.buffers, *problem.data.values()
    assert {each.device.type for each in held} == {"meta"}


@pytest.mark.parametrize("solver", ["proxy_lagrangian", "lagrangian", "augmented_lagrangian"])
def test_a_constrained_step_stays_on_the_device(steps, solver):
    objective = rates.maximum(rates.fpr(), rates.fnr()) + rates.cross_entropy() - rates.roc_auc()
    problem = rates.RateProblem(objective, [rates.recall(by="g") >= 0.6, rates.precision() >= 0.7])
    options = {"groups": {"g": X[:, 2]}, "weights": 1 + Y, "validation": 0.3, "batch_size": 64, "solver": solver}
    with pytest.raises(Stepped):
        rates.fit(torch.nn.Linear(4, 1, device="meta"), problem, X, Y, **options)


@pytest.mark.parametrize("family", ["bernoulli", "negative_binomial"])
def test_a_diglm_step_stays_on_the_device(steps, family):
    model = ks.DIGLM(flows.SplineFlow(4, layers=2, hidden=(8,)), family).build(META)
    with pytest.raises(Stepped):
        model.fit(X, Y, batch_size=64)
