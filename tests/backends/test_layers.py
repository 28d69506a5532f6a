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
from karush.backends.tensorflow import networks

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


def mixed_table(seed):
    random = np.random.default_rng(seed)
    x = np.column_stack([random.normal(50 * seed, 10, 300), random.poisson(30, 300), random.normal(size=300).round(1)])
    return x, x[:, 2] + random.normal(size=300) > 0


def small_diglm():
    return ks.DIGLM(flows.SplineFlow(3, layers=1, hidden=(4,)))


@pytest.mark.parametrize("target", ["deep copy", "pickled", "other kinds", "unfitted", "assigned"])
def test_torch_loads_a_fitted_diglm_whole(target, tmp_path):
    x, y = mixed_table(1)
    fitted = small_diglm().fit(x, y, steps=5, backend="torch")
    torch.save(ks.as_layer(fitted).state_dict(), tmp_path / "state.pt")
    other = small_diglm()
    if target != "unfitted":
        other.fit(*((X, X[:, 0] > 0) if target == "other kinds" else mixed_table(2)), steps=5, backend="torch")
    layer = ks.as_layer(other, backend="torch")
    if target == "deep copy":
        layer = copy.deepcopy(layer)
    if target == "pickled":
        torch.save(layer, tmp_path / "layer.pt")
        layer = torch.load(tmp_path / "layer.pt", weights_only=False)
    layer.load_state_dict(torch.load(tmp_path / "state.pt"), assign=target == "assigned")
    assert layer.module.flow.kinds == fitted.flow.kinds != ("continuous",) * 3
    np.testing.assert_array_equal(layer.module.log_prob(x), fitted.log_prob(x))
    np.testing.assert_array_equal(first(layer(torch.tensor(x))), first(fitted(torch.tensor(x))))
    assert {id(p) for p in layer.parameters()} == {id(p) for p in layer.module.parameters()}


def test_an_optimiser_keeps_its_parameters_when_a_diglm_is_loaded():
    layer = ks.as_layer(small_diglm().fit(*mixed_table(1), steps=5, backend="torch"))
    before = {id(p): p for p in layer.parameters()}
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    assert {id(p) for p in layer.module.parameters()} == set(before)


def test_keras_layers_get_their_seeds_in_keras_own_order():
    class Nested(keras.Layer):
        def __init__(self):
            super().__init__()
            self.parts = {"z": keras.layers.Dense(2), "a": [keras.layers.Dropout(0.1), keras.layers.Dense(2)]}
            self.last = keras.Sequential([keras.layers.Dense(2), keras.layers.Dense(1)])

    inputs = keras.Input((3,))
    functional = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Dense(2)(inputs)))
    model = keras.Sequential([functional, keras.layers.Dense(2), Nested()])
    assert list(map(id, networks._all_layers(model))) == list(map(id, model._flatten_layers()))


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
