"""What a call costs beside time: traces, cached programs and copies between devices."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from nodes.reference import MinKL

from karush import nodes, ops
from karush.backends.torch import ops as torch_ops
from karush.plugins.nodes.declarative import recorded
from karush.toolkit.nodes import implicit, recording

X = np.array([[1.0, 2, 3], [4, 1, 1]])


class Weighted(MinKL):
    def __init__(self, weights):
        self.weights = weights

    def objective(self, x, u):
        return super().objective(ops.multiply(x, self.weights), u)


def test_new_nodes_and_values_of_the_same_shapes_trace_nothing_again(backend, monkeypatch):
    def step(weights):
        with backend.no_gradients():
            (gradient,) = backend.vjp(Weighted(weights), [backend.tensor(X)], backend.tensor(np.eye(2, 3)))
        total = X[0] @ weights
        np.testing.assert_allclose(ops.to_numpy(gradient)[0], weights * (np.eye(3)[0] - weights[0] / total) / total)

    def programs():
        return [each.cache_info().currsize for each in (recording._batched, recorded.kkt_equation)]

    runs = []
    for owner, name in ((recorded, "_lagrangian"), (implicit.Equation, "_input_vjp")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, f=original: runs.append(f) or f(*arguments))
    recording._batched.cache_clear()
    recorded.kkt_equation.cache_clear()
    weights = np.random.default_rng(0).uniform(0.5, 2, (10, 3))
    for each in weights[:5]:
        step(each)
    before = len(runs), programs()
    for each in weights[5:]:
        step(each)
    assert before[0] > 0
    assert (len(runs), programs()) == before


def in_ball():
    x, u = cp.Parameter(3), cp.Variable(3)
    return nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [cp.norm(u) <= 1]), [x], [u])


class Bounded(Weighted):
    def __init__(self):
        super().__init__(np.ones(3))
        self.add_parameter("limit", np.ones(3))

    def inequalities(self, x, u):
        return u - 1 - self.read("limit", x)


ON_A_DEVICE = {
    "own": Bounded,
    "qp": lambda: lambda x: nodes.QP(on_failure="mask")(np.eye(3), x, np.eye(3), np.ones(3)),
    "convex": in_ball,
    "sparsemax": nodes.Sparsemax,
    "l1": nodes.L1Ball,
    "l2": nodes.L2Ball,
    "top_k": lambda: nodes.SoftTopK(1),
    "pool": nodes.RobustPool,
    "least_squares": lambda: lambda x: nodes.LeastSquares()(x, np.ones(2)),
    "transport": nodes.OptimalTransport,
}


@pytest.mark.parametrize("make", ON_A_DEVICE.values(), ids=ON_A_DEVICE)
def test_a_torch_call_stays_on_its_device_and_copies_each_input_once(make, monkeypatch):
    """A tensor on the meta device has no values: it refuses to mix with the CPU's, or to be read in any other way."""
    copied, to_numpy = [], torch_ops.to_numpy

    def copy(x):
        if not x.is_meta:
            return to_numpy(x)
        copied.append(x)
        return np.ones(x.shape) / max(x.shape[-1], 1)

    monkeypatch.setattr(torch_ops, "to_numpy", copy)
    x = torch.ones(2, 3, device="meta", requires_grad=True)
    value = make()(x)
    forward = len(copied)
    (gradient,) = torch.autograd.grad(value.sum(), x)
    assert value.is_meta
    assert gradient.is_meta
    assert 0 < forward == len(copied) == len(set(map(id, copied))) <= 4
