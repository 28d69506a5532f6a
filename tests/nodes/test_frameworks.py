"""Nodes inside each framework's compilers, transforms and training loops, and written in its own operations."""

import cvxpy as cp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from nodes.reference import MinKL, kl_answer

import karush as ks
from karush import nodes

X = np.array([[1.0, 2, 3], [4, 1, 1]])
FEATURES = np.random.default_rng(0).normal(size=(70, 3)).astype("float32")
TARGETS = kl_answer(np.exp(FEATURES[:, ::-1]))[0]


def convex():
    x, u = cp.Parameter(3), cp.Variable(3)
    return nodes.Convex(cp.Problem(cp.Minimize(cp.sum_squares(u - x)), [cp.norm(u) <= 1]), [x], [u])


def box(x):
    return nodes.QP(on_failure="mask")(np.eye(3) + 0.1, -x, np.eye(3), np.full(3, 2.0))


MAPS = pytest.mark.parametrize(
    "make",
    [MinKL, lambda: box, convex, lambda: nodes.Simplex(4), lambda: nodes.SoftTopK(1)],
    ids=["own", "qp", "convex", "simplex", "top_k"],
)


@MAPS
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torch_transforms_agree_with_autograd(make):
    node, x = make(), torch.tensor(X)

    def loss(x):
        return (node(x) ** 3).sum()

    hessian, jacobian = torch.autograd.functional.hessian(loss, x[0]), torch.autograd.functional.jacobian(node, x)
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        torch.testing.assert_close(outer(node)(x), jacobian)
        torch.testing.assert_close(torch.func.vmap(outer(node))(x), jacobian.sum(2))
        torch.testing.assert_close(outer(torch.func.jacrev(loss))(x[0]), hessian)
    torch.testing.assert_close(torch.func.jacrev(torch.func.jacfwd(loss))(x[0]), hessian)
    torch.testing.assert_close(torch.func.vmap(node, 1)(torch.stack([x, 2 * x], 1))[1], node(2 * x))
    assert torch.autograd.gradcheck(node, x[0].requires_grad_(), check_forward_ad=True, check_batched_grad=True)
    with torch.inference_mode():
        torch.testing.assert_close(node(x), torch.func.vmap(node)(x))


def test_a_compiled_torch_model_trains_through_a_node():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Softplus(), ks.as_layer(MinKL(), backend="torch"))
    # This backend captures graphs as the default does, but needs no C++ compiler.
    compiled, optimizer, losses = (
        torch.compile(model, backend="aot_eager"),
        torch.optim.Adam(model.parameters(), 0.1),
        [],
    )
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((compiled(torch.tensor(FEATURES)) - torch.tensor(TARGETS)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


def test_a_node_written_in_torch_trains_the_float32_layer_that_it_holds():
    class Native(nodes.DeclarativeNode):
        def __init__(self):
            self.linear = torch.nn.Linear(3, 3)

        def objective(self, x, u):
            return torch.linalg.vector_norm(self.linear(x) - np.diag([1.0, 2, 4]) @ u + u * np.zeros(3)) ** 2

        def start(self, x):
            return torch.ones(3)

    layer, x = ks.as_layer(Native(), backend="torch"), torch.tensor(X).float()
    ours, expected = layer(x), layer.module.linear(x) / torch.tensor([1, 2, 4])
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), list(layer.parameters())) for y in (ours, expected))
    )


def test_a_node_written_in_tensorflow_trains_the_float32_layer_that_it_holds():
    class Native(nodes.DeclarativeNode):
        def __init__(self):
            self.dense = keras.layers.Dense(3)

        def objective(self, x, u):
            return tf.reduce_sum(tf.square(self.dense(x[None])[0] - tf.constant([1.0, 2, 4]) * u))

        def start(self, x):
            return tf.ones(3)

    layer, x = ks.as_layer(Native(), backend="tensorflow"), tf.constant(X, tf.float32)
    with tf.GradientTape(persistent=True) as tape:
        ours, expected = layer(x), layer.module.dense(x) / [1, 2, 4]
    np.testing.assert_allclose(ours, expected, rtol=1e-5)
    assert len(layer.trainable_weights) == 2
    for weight in layer.trainable_weights:
        np.testing.assert_allclose(tape.gradient(ours, weight), tape.gradient(expected, weight), rtol=1e-5)


@MAPS
def test_tf_function_takes_any_batch_size_and_two_derivatives(make):
    node = make()

    def derivatives(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                value = node(x) ** 3
            gradient = inner.gradient(value, x)
        return value, gradient, outer.gradient(gradient, x)

    traced, x = tf.function(derivatives, input_signature=[tf.TensorSpec((None, 3), tf.float64)]), torch.tensor(X)
    expected = node(x) ** 3, *torch.autograd.functional.vhp(lambda x: (node(x) ** 3).sum(), x, torch.ones_like(x))[1:]
    for rows in (2, 1):
        value, _, second = traced(X[:rows])
        np.testing.assert_allclose([value, second], [each[:rows] for each in expected], atol=1e-10)


def test_a_tape_outside_tf_function_and_a_captured_symbolic_tensor():
    @tf.function
    def solve(x):
        class Captures(MinKL):
            def objective(self, _, u):
                return MinKL.objective(self, 2 * x, u)

        return Captures().solve(tf.ones(3, tf.float64))

    x = tf.Variable(X[0])
    with ks.use_backend("tensorflow"), tf.GradientTape() as tape:
        solution = tf.function(lambda: solve(x + 0))()
    assert solution.status == "optimal"
    np.testing.assert_allclose(tape.jacobian(solution.value, x), kl_answer(X[0])[1])


def test_a_failure_inside_tf_function_keeps_its_message():
    with pytest.raises(tf.errors.OpError, match=r"For sample 1, .*NaN"):
        tf.function(nodes.Sparsemax())(tf.constant([[1.0, 2], [np.nan, 0]]))


def test_keras_fit_trains_through_a_node_with_its_defaults():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(3, "softplus"), ks.as_layer(MinKL(), backend="tensorflow")])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    losses = model.fit(FEATURES, TARGETS, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 20
    assert not model.layers[1].supports_jit
    np.testing.assert_allclose(model.predict(FEATURES, verbose=0).sum(1), 1, rtol=1e-6)


def test_tensorflow_forward_mode_over_a_gradient():
    def product(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            with tf.GradientTape() as tape:
                tape.watch(x)
                value = MinKL()(x) ** 3
            gradient = tape.gradient(value, x)
        return accumulator.jvp(gradient)

    x = torch.tensor(X)
    expected = torch.autograd.functional.vhp(lambda x: (MinKL()(x) ** 3).sum(), x, torch.ones_like(x))[1]
    np.testing.assert_allclose(product(tf.constant(X)), expected, atol=1e-12)
    with pytest.raises(ks.InputError, match="only in eager calls"):
        tf.function(product, autograph=False)(tf.constant(X))


class Holder(nodes.DeclarativeNode):
    def __init__(self, scale, shifts):
        self.scale, self.shifts = scale, shifts

    def objective(self, x, u):
        return ks.ops.sum((u - x * self.scale - self.shifts[0]) ** 2)

    def start(self, x):
        return x


def test_a_torch_layer_has_the_parameters_that_its_node_holds():
    scale, shift = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.zeros(3))
    assert set(ks.as_layer(Holder(scale, [shift]), backend="torch").parameters()) == {scale, shift}


def test_a_keras_layer_trains_and_saves_the_variables_that_its_node_holds(tmp_path):
    node = Holder(tf.Variable(tf.ones(3)), [tf.Variable(tf.zeros(3))])
    model = keras.Sequential([keras.Input((3,)), ks.as_layer(node, backend="tensorflow")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(FEATURES[:8], 2 * FEATURES[:8] + 1, verbose=0)
    assert min(np.abs(node.scale.numpy() - 1).max(), np.abs(node.shifts[0].numpy()).max()) > 0.01
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert len(loaded.trainable_weights) == 2
    np.testing.assert_allclose(loaded(FEATURES[:8]), FEATURES[:8] * node.scale + node.shifts[0], atol=1e-6)


def test_writing_into_a_torch_constant_is_named():
    class Sums(MinKL):
        def objective(self, x, u):
            total = torch.zeros(())
            total += (x * u).sum()
            return total

    with pytest.raises(ks.InputError, match="in place"):
        Sums()(torch.tensor(X))


def test_nested_vmaps_through_a_linear_system_need_no_graph():
    class Inverse(MinKL):
        def objective(self, x, u):
            return super().objective(torch.linalg.solve(torch.diag(1 / x), torch.ones(3)), u)

    x = np.concatenate([X, X + 1])
    with torch.no_grad():
        jacobians = torch.func.vmap(torch.func.jacrev(Inverse()))(torch.tensor(x))
    np.testing.assert_allclose(jacobians, kl_answer(x)[1], atol=1e-12)


def test_torch_dropout_in_a_method_is_named():
    class Drops(MinKL):
        def objective(self, x, u):
            return super().objective(torch.nn.functional.dropout(x), u)

    with pytest.raises(ks.InputError, match="dropout"):
        Drops()(torch.tensor(X))


def test_a_torch_trace_keeps_shapes_when_it_drops_ones_and_expansions():
    def function(x, y):
        wide = x[:, None].expand(2, 3) * torch.ones(2, 3, dtype=x.dtype)
        return [wide, x[:, None] * torch.ones(2, 3), (wide + y).T.reshape(-1), x[None][..., None].squeeze(0) * 1]

    traced, x = ks.get_backend(backend="torch").trace(function, after=0), torch.tensor(X)
    with torch.no_grad():
        for y in (x, 2 * x):
            torch.testing.assert_close(traced(y[:, 0], y), function(y[:, 0], y))
