"""`as_layer` gives a real layer of each framework, which trains, converts, saves and loads like any other."""

import copy

import cvxpy as cp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import karush as ks
from karush import flows, nodes, ops

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")


class Shrink(nodes.DeclarativeNode):
    def __init__(self, strength):
        super().__init__()
        self.strength = strength
        self.add_parameter("logarithm", lambda random: random.normal(size=3))
        self.add_buffer("centre", np.arange(3.0))

    def objective(self, x, u):
        pull = self.strength * ops.exp(self.read("logarithm", u))
        return ops.sum((u - x) ** 2 + pull * (u - self.read("centre", u)) ** 2)

    def start(self, x):
        return x


def convex():
    x, u = cp.Parameter(3), cp.Variable(3)
    return nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [u >= 0]), [x], [u])


MODULES = pytest.mark.parametrize(
    "make",
    [
        lambda: Shrink(2.0),
        lambda: nodes.Simplex(2.0),
        convex,
        lambda: ks.MLP((4,), outputs=3, inputs=3),
        lambda: flows.SplineFlow(3, layers=1, hidden=(4,)),
        lambda: ks.DIGLM(flows.SplineFlow(3, layers=1, hidden=(4,))),
    ],
    ids=["own", "ready_made", "convex", "mlp", "flow", "diglm"],
)


def first(result):
    return ops.to_numpy(result[0] if isinstance(result, tuple | list) else result)


def disturbed(module, backend):
    module.build(backend=backend)(X)
    for variable in module.parameters():
        module.backend.assign(
            variable, ops.to_numpy(variable) + np.random.default_rng(1).normal(0, 0.1, variable.shape)
        )
    return module


@MODULES
def test_torch_saves_loads_copies_and_converts_it(make, tmp_path):
    module, x = disturbed(make(), "torch"), torch.tensor(X)
    layer, fresh = ks.as_layer(module), ks.as_layer(make(), backend="torch")
    assert {id(p) for p in layer.parameters()} == {id(p) for p in module.parameters()}
    torch.save(layer.state_dict(), tmp_path / "state.pt")
    fresh.load_state_dict(torch.load(tmp_path / "state.pt"))
    for other in (fresh, copy.deepcopy(layer)):
        np.testing.assert_array_equal(first(other(x)), first(module(x)))
    np.testing.assert_allclose(first(fresh.to(torch.float64)(x.double())), first(module(x)), atol=1e-4)
    assert all(p.dtype == torch.float64 for p in fresh.module.parameters())


def test_torch_pickles_the_whole_layer(tmp_path):
    layer = ks.as_layer(ks.MLP((4,), inputs=3), backend="torch")
    torch.save(
        model := torch.nn.Sequential(layer, ks.as_layer(nodes.L2Ball(0.1), backend="torch")), tmp_path / "all.pt"
    )
    loaded = torch.load(tmp_path / "all.pt", weights_only=False)
    np.testing.assert_array_equal(first(loaded(torch.tensor(X))), first(model(torch.tensor(X))))
    assert next(loaded.parameters()) is loaded[0].module.parameters()[0]


def test_torch_buffers_stay_shared_after_a_conversion():
    layer = ks.as_layer(Shrink(1.0), backend="torch").float()
    layer.load_state_dict(layer.state_dict() | {"centre": torch.ones(3)})
    assert layer.module.state()["centre"].tolist() == [1, 1, 1]


def test_functional_call_reaches_the_parameters_of_a_node():
    layer, x = ks.as_layer(Shrink(1.0), backend="torch"), torch.tensor(X)

    def total(logarithm):
        return torch.func.functional_call(layer, {"logarithm": logarithm}, (x,)).sum()

    logarithms = torch.tensor([[0.0] * 3, [np.log(3)] * 3])
    gradients = torch.func.vmap(torch.func.grad(total))(logarithms)
    np.testing.assert_allclose(gradients, np.outer([1 / 4, 3 / 16], (np.arange(3) - X).sum(0)), rtol=1e-5)


def test_parameters_that_come_too_late_for_an_optimiser_are_an_error():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), ks.as_layer(ks.MLP(), backend="torch"))
    assert len(list(model.parameters())) == 2
    with pytest.raises(ks.InputError, match="optimiser made earlier"):
        model(torch.tensor(X))
    assert len(list(model.parameters())) == 6


@MODULES
def test_keras_saves_and_loads_it(make, tmp_path):
    module, inputs = disturbed(make(), "tensorflow"), keras.Input((3,))
    model = keras.Model(inputs, ks.as_layer(module)(inputs))
    assert {id(weight.value) for weight in model.trainable_weights} == {id(p) for p in module.parameters()}
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        first(keras.models.load_model(tmp_path / "model.keras")(X)), first(module(tf.constant(X)))
    )


def test_keras_builds_a_module_that_waits_for_its_input_and_trains_it():
    mlp = ks.MLP(())
    model = keras.Sequential([ks.as_layer(mlp, backend="tensorflow")])
    model.compile(keras.optimizers.SGD(0.3), "mse")
    model.fit(X, X[:, :1], epochs=15, verbose=0)
    np.testing.assert_allclose(mlp.state()["weight0"][:, 0], [1, 0, 0], atol=0.01)


def test_keras_keeps_float64_and_passes_several_inputs():
    layer, q = ks.as_layer(nodes.QP(), backend="tensorflow"), tf.constant([[-0.1, -3.0]], tf.float64)
    eye, ones = tf.eye(2, dtype=tf.float64), tf.ones(2, tf.float64)
    for value in (layer(eye, q, G=eye, h=ones), layer([eye, q, eye, ones])):
        np.testing.assert_allclose(value, [[0.1, 1]], rtol=1e-14)
