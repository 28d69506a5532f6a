import copy

import numpy as np
import pytest

import karush as ks
from karush import ops

X = np.random.default_rng(0).normal(size=(6, 3))


class Scaled(ks.Module):
    def __init__(self):
        self.parts = [ks.MLP((4,)), ks.MLP(())]
        self.same = self.parts[0]
        self.add_parameter("scale", 2.0)
        self.add_buffer("shift", 0.1)

    def __call__(self, x):
        return self.read("scale", x) * sum(part(x) for part in self.parts) + self.read("shift", x)


def built(seed=0, **options):
    model = Scaled().build(seed=seed, **options)
    model(X)
    return model


def test_an_mlp_computes_its_formula_on_numpy_and_on_tensors(backend):
    model = ks.MLP((4,), outputs=2, activation="tanh")
    result, w = model(X), model.state()
    expected = np.tanh(X @ w["weight0"] + w["bias0"]) @ w["weight1"] + w["bias1"]
    assert isinstance(result, np.ndarray)
    np.testing.assert_allclose(result, expected, rtol=1e-12)
    np.testing.assert_allclose(ops.to_numpy(model(backend.tensor(X))), expected, rtol=1e-12)
    assert ops.dtype(model(backend.tensor(X, "float32"))) == "float32"


def test_integer_input_does_not_round_the_weights(backend):
    model, counts = built(), np.arange(6).reshape(2, 3)
    for x in (counts, backend.tensor(counts)):
        np.testing.assert_allclose(ops.to_numpy(model(x)), model(counts.astype(float)), rtol=1e-5)


def test_nested_parameters_are_listed_once_and_buffers_apart(backend):
    model = built()
    assert (len(model.parameters()), len(model.buffers())) == (1 + 4 + 2, 1)
    assert model.state()["shift"] == 0.1
    _, gradients = backend.gradients(lambda: ops.sum(model(backend.tensor(X))), model.parameters())
    assert all(ops.to_numpy(gradient).any() for gradient in gradients)


def test_a_seed_gives_the_same_parameters_on_both_backends():
    on_torch, on_tensorflow = (built(backend=name)(X) for name in ("torch", "tensorflow"))
    np.testing.assert_array_equal(on_torch, on_tensorflow)
    assert not np.allclose(on_torch, built(seed=1)(X))


def test_parameters_follow_the_first_tensor(backend):
    model = Scaled()
    model(backend.tensor(X))
    assert {ops.dtype(parameter) for parameter in model.parameters()} == {"float64"}
    assert {ops.dtype(parameter) for parameter in built().parameters()} == {"float32"}


def test_a_state_that_does_not_fit_changes_nothing(backend):
    model, other = built(), built(seed=1)
    before = model(X)
    with pytest.raises(ks.InputError, match=r"'parts\.1\.bias0' has the shape \(1,\), but got \(2,\)"):
        model.load_state(other.state() | {"parts.1.bias0": np.zeros(2)})
    np.testing.assert_array_equal(model(X), before)
    np.testing.assert_array_equal(model.load_state(other.state())(X), other(X))


def test_a_deep_copy_has_parameters_of_its_own(backend):
    model = built()
    twin = copy.deepcopy(model).load_state({"scale": np.array(0.0)})
    np.testing.assert_array_equal(twin(X), np.full((6, 1), 0.1))
    np.testing.assert_array_equal(model(X), built()(X))


def test_substituted_values_last_for_the_block(backend):
    model = built()
    with model.substituted({"scale": backend.tensor(0.0)}):
        np.testing.assert_array_equal(model(X), np.full((6, 1), 0.1))
    np.testing.assert_array_equal(model(X), built()(X))


def test_a_wrong_width_is_refused(backend):
    with pytest.raises(ks.InputError, match=r"\(rows, 3\), but got \(6, 2\)"):
        built()(X[:, :2])


def test_an_mlp_learns_as_well_from_unscaled_columns(backend, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(1000, 3))
    y, raw = x.sum(axis=1) > 0, x * [1e4, 1e-3, 1] + [0, 0, 500]
    classifier = ks.rates.fit(ks.MLP((4,)), ks.rates.RateProblem("error()"), raw, y, steps=200, selector="best")
    assert np.mean(classifier.predict(raw) == y) > 0.98
    classifier.save(tmp_path / "model.karush")
    np.testing.assert_array_equal(ks.load(tmp_path / "model.karush").model(raw)[:, 0] > 0, classifier.predict(raw))
