"""Karush inside the frameworks' threads, checkpoints, exporters and optimisers, leaving the process as it was."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from nodes.reference import MinKL, kl_answer
from torch.utils.checkpoint import checkpoint

import karush as ks
from karush import nodes, ops, rates

X = np.array([[1.0, 2, 3], [4, 1, 1]])
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(200, 2)).astype("float32")
LABELS = FEATURES[:, 0] + 0.5 * RANDOM.normal(size=200) > 0
PROBLEM = rates.RateProblem(rates.error(), [rates.recall() >= 0.8])

EMPTY_PRODUCTS = """
import numpy as np, tensorflow as tf
import karush as ks
from karush import flows, ops
for inner, outer in ((0, 3), (2, 0)):
    weight, bias = tf.Variable(tf.ones((inner, outer))), tf.Variable(tf.ones(outer))
    both = tf.function(lambda x: tf.nn.relu(ops.linear(x, weight, bias)) * tf.nn.relu(ops.matmul(x, weight) + bias))
    assert np.array_equal(both(tf.ones((4, inner))), np.ones((4, outer)))
x = np.random.default_rng(0).random((100, 2)) < 0.5
ks.DIGLM(flows.SplineFlow(2, 1, hidden=(16,))).fit(x, x[:, 0], steps=5, backend="tensorflow")
column = tf.random.normal((256, 1))
flow = flows.SplineFlow(1, 2, bins=32).build(column)
@tf.function
def gradients():
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(flow.log_prob(column))
    return tape.gradient(loss, list(flow.parameters()))
gradients()
"""


def test_onednn_does_not_abort_on_an_empty_product():
    subprocess.run([sys.executable, "-c", EMPTY_PRODUCTS], env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}, check=True)


def kl_gradient(x, cotangent):
    return (cotangent[:, None] @ kl_answer(x)[1])[:, 0]


def untraced_kl(power):
    """MinKL with a term of zero that makes it another program, so that nothing has traced it yet."""

    class Untraced(MinKL):
        def objective(self, x, u):
            return super().objective(x, u) + 0 * ops.sum(u**power)

    return Untraced()


def test_tensorflow_forward_mode_over_a_gradient_after_other_batch_sizes():
    backend = ks.get_backend(backend="tensorflow")
    node = untraced_kl(4)

    def gradient(x):
        return backend.vjp(node, [x], tf.ones_like(x) * [1, 0, 0])[0]

    for rows in (3, 5):
        gradient(tf.ones((rows, 3), tf.float64))
    _, found = backend.jvp(gradient, tf.constant(X), tf.constant(X))
    # The gradient is homogeneous of degree -1.
    np.testing.assert_allclose(found, -kl_gradient(X, np.eye(3)[[0, 0]]), atol=1e-12)


def test_a_node_runs_in_four_threads_and_patches_nothing():
    stock = dict(vars(torch.nn.Module))
    barrier = threading.Barrier(4)
    patched = []

    def work(number):
        linear = torch.nn.Linear(3, 3)
        node = untraced_kl(5 + number % 2)
        barrier.wait()
        for _ in range(6):
            x = torch.tensor(X + number, requires_grad=True)
            (gradient,) = torch.autograd.grad(node(x), x, torch.tensor(X))
            np.testing.assert_allclose(gradient, kl_gradient(X + number, X), atol=1e-12)
            linear(x.float())
            patched.append(dict(vars(torch.nn.Module)) != stock)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert not any(patched)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_node_works_under_a_checkpoint(use_reentrant):
    node = untraced_kl(7 + use_reentrant)
    for _ in range(4):
        x = torch.tensor(X, requires_grad=True)
        checkpoint(lambda x: node(x.square().sqrt()), x, use_reentrant=use_reentrant).backward(torch.tensor(X))
        np.testing.assert_allclose(x.grad, kl_gradient(X, X), atol=1e-12)


def test_a_node_works_while_saved_tensors_are_offloaded():
    x = torch.tensor(X, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        untraced_kl(9)(x).backward(torch.tensor(X))
    np.testing.assert_allclose(x.grad, kl_gradient(X, X), atol=1e-12)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_nested_forward_mode_keeps_the_outer_terms():
    def loss(x):
        return (MinKL()(x) ** 3).sum()

    x = torch.tensor(X[0])
    expected = torch.autograd.functional.hessian(lambda x: ((x / x.sum()) ** 3).sum(), x)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(x), expected)


def test_predict_between_a_forward_and_a_backward_pass():
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    classifier = rates.fit(model, PROBLEM, FEATURES, LABELS, steps=30)
    with torch.no_grad():
        model[2].weight += 1
    x = torch.tensor(FEATURES)
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    loss = model(x).square().sum()
    with torch.inference_mode():
        classifier.predict(FEATURES)
    assert classifier.predict(FEATURES)[LABELS].mean() >= 0.8
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), expected)


NODES = pytest.mark.parametrize("make", [MinKL, nodes.Sparsemax])
EXPORTERS = {
    "trace": lambda layer, x: torch.jit.trace(layer, x),
    "export": lambda layer, x: torch.export.export(layer, (x,), strict=False),
    "strict export": lambda layer, x: torch.export.export(layer, (x,), strict=True),
}


@NODES
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.filterwarnings("ignore")
def test_torch_refuses_to_export_a_node(make, exporter):
    layer = ks.as_layer(make(), backend="torch")
    # torch 2.6 does not say that it is exporting, so there an export ends in an error of torch's own.
    can_tell = exporter == "trace" or hasattr(torch.compiler, "is_exporting")
    errors = (ks.InputError, RuntimeError) if can_tell else (AssertionError, RuntimeError)
    # In a strict export, torch wraps the error in one of its own.
    with pytest.raises(errors, match="cannot be exported" if can_tell else None):
        EXPORTERS[exporter](layer, torch.tensor(X))
    np.testing.assert_allclose(layer(torch.tensor(X)).sum(1), 1)


@NODES
def test_keras_and_tensorflow_refuse_to_export_a_node(make, tmp_path):
    model = keras.Sequential([keras.Input((3,)), ks.as_layer(make(), backend="tensorflow")])
    model(X)
    with pytest.raises(ValueError, match="cannot be exported"):
        model.export(str(tmp_path / "keras"), verbose=False)
    module = tf.Module()
    module.solve = tf.function(lambda x: make()(x), input_signature=[tf.TensorSpec((2, 3), tf.float64)])
    with pytest.raises(ValueError, match="cannot be exported"):
        tf.saved_model.save(module, str(tmp_path / "plain"))


class Shifted(nodes.DeclarativeNode):
    def __init__(self, layer=None):
        self.layer = layer
        if layer is None:
            self.add_parameter("shift", np.zeros(3))

    def objective(self, x, u):
        target = x + self.read("shift", x) if self.layer is None else self.layer(x[None])[0]
        return ops.sum((u - target) ** 2)

    def start(self, x):
        return x


class TorchModel(torch.nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.part = parts

    def forward(self, x):
        return (self.part[0] if isinstance(self.part, list) else self.part)(x)


class KerasModel(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.part = parts

    def call(self, x):
        return (self.part[0] if isinstance(self.part, list) else self.part)(x)


@pytest.mark.parametrize("owns", ["layer", "parameter"])
@pytest.mark.filterwarnings("ignore")
def test_a_node_with_parameters_that_its_model_lacks_is_refused(backend, owns):
    is_torch = backend.name == "torch"
    model = TorchModel if is_torch else KerasModel
    layer = torch.nn.Linear(3, 3) if is_torch else keras.layers.Dense(3)
    node = Shifted(layer if owns == "layer" else None)
    x = backend.tensor(X, "float32")
    expected = ops.to_numpy(node(x))
    for held in (node, [node]):
        with pytest.raises(ks.InputError, match=r"never be trained. Write self.part = karush.as_layer"):
            model(held)(x)
    np.testing.assert_allclose(ops.to_numpy(model(ks.as_layer(node))(x)), expected)
    np.testing.assert_allclose(ops.to_numpy(model(MinKL())(x)), kl_answer(X)[0], rtol=1e-6)


def test_a_node_may_use_a_layer_that_its_model_has_too():
    linear = torch.nn.Linear(3, 3)
    model = TorchModel(Shifted(linear))
    model.linear = linear
    x = torch.tensor(X).float()
    torch.testing.assert_close(model(x), linear(x))


@pytest.mark.parametrize(
    "scaled",
    [
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)),
        lambda: keras.optimizers.SGD(0.1, loss_scale_factor=1024.0),
    ],
)
def test_a_keras_optimiser_that_scales_the_loss_takes_the_same_steps(scaled):
    def history(optimizer):
        options = {"steps": 30, "optimizer": optimizer, "backend": "tensorflow", "on_infeasible": "keep"}
        return rates.fit(ks.MLP(()), PROBLEM, FEATURES, LABELS, **options).history["batch_objective"]

    np.testing.assert_allclose(history(scaled()), history(keras.optimizers.SGD(0.1)), atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "cause"), [(torch.optim.LBFGS, "several times"), (torch.optim.SparseAdam, "dense")]
)
def test_a_torch_optimiser_that_cannot_work_is_refused(optimizer, cause):
    with pytest.raises(ks.InputError, match=f"{optimizer.__name__}.*{cause}"):
        rates.fit(torch.nn.Linear(2, 1), PROBLEM, FEATURES, LABELS, optimizer=optimizer)


def test_an_optimiser_is_described_by_its_settings_alone(backend):
    def describe(rate, momentum):
        variables = [backend.variable(np.ones(2))]
        if backend.name == "torch":
            return backend.updater(torch.optim.SGD(variables, rate, momentum), variables).describe()
        inner = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(rate, 10), momentum)
        return backend.updater(keras.optimizers.LossScaleOptimizer(inner), variables).describe()

    assert describe(0.1, 0.5) == describe(0.1, 0.5)
    assert len({describe(0.1, 0.5), describe(0.2, 0.5), describe(0.1, 0.9)}) == 3


def test_a_torch_optimiser_resumes_a_count_that_it_keeps_as_a_number():
    class Harmonic(torch.optim.Optimizer):
        def step(self, closure=None):
            for variable in self.param_groups[0]["params"]:
                count = self.state[variable]["count"] = self.state[variable].get("count", 0) + 1
                variable.data -= variable.grad / count

    backend = ks.get_backend(backend="torch")
    x = backend.variable(np.zeros(()))
    first, second = (backend.updater(lambda variables: Harmonic(variables, {}), [x]) for _ in range(2))
    for _ in range(2):
        first.descend(lambda: (-x, None))
    second.load_state(first.state())
    second.descend(lambda: (-x, None))
    assert x.item() == pytest.approx(1 + 1 / 2 + 1 / 3)


@pytest.mark.parametrize("array", [X.astype(">f8"), X.astype(np.longdouble), X[:1][::-1]], ids=["big", "long", "back"])
def test_any_numpy_array_becomes_a_tensor(backend, array):
    for tensor in (backend.tensor(array), ops.asarray(array, backend.tensor(0.0))):
        assert ops.dtype(tensor) == "float64"
        np.testing.assert_array_equal(ops.to_numpy(tensor), array)
