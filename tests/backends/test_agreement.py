"""With the same weights, both backends give the same values and gradients in float64, in one process."""

import numpy as np
import pytest

import karush as ks
from karush import flows, nodes, ops, rates

random = np.random.default_rng(0)
X = random.normal(size=(64, 3))
Y = (X[:, 0] * X[:, 1] > 0).astype(float)


def rate_loss(backend):
    model = ks.MLP((5,), inputs=3).build(dtype="float64", seed=0)
    problem = rates.RateProblem(rates.error(), [rates.recall(by="side") >= rates.recall() - 0.05])
    bound = problem.bind(model, X, Y, groups={"side": X[:, 2] > 0})
    return lambda: bound.evaluate(bound.data).loss(backend.tensor([0.5, 0.2, 0.3])), model.parameters()


class Entropic(nodes.DeclarativeNode):
    def objective(self, x, u):
        return ops.sum(u * ops.log(u) - x * u)

    def equalities(self, x, u):
        return ops.sum(u) - 1

    def inequalities(self, x, u):
        return u - 0.5

    def start(self, x):
        return ops.ones_like(x) / 3


def node(backend):
    x = backend.variable(X[:8])
    return lambda: ops.sum(ops.multiply(Entropic()(x), X[8:16])), [x]


def diglm(backend):
    model = ks.DIGLM(flows.SplineFlow(3, layers=2, hidden=(8,))).build(dtype="float64", seed=0).prepare(X, Y)
    noise = np.random.default_rng(1)
    for parameter in model.parameters():
        backend.assign(parameter, noise.normal(0, 0.3, tuple(parameter.shape)))
    return lambda: model.loss(backend.tensor(X), backend.tensor(Y)), model.parameters()


@pytest.mark.parametrize("case", [rate_loss, node, diglm])
def test_values_and_gradients_agree(case):
    results = []
    for name in ("torch", "tensorflow"):
        with ks.use_backend(name) as backend:
            value, gradients = backend.gradients(*case(backend))
        results.append(np.concatenate([ops.to_numpy(each).ravel() for each in (value, *gradients)]))
    assert results[0].dtype == np.float64
    assert np.count_nonzero(results[0]) > len(results[0]) / 2
    np.testing.assert_allclose(*results, rtol=1e-9, atol=1e-9)
