"""A model that was loaded into NumPy moves to a framework when it needs one, and is then as if loaded there."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import karush as ks
from karush import ops, rates

VERSION_1 = Path(__file__).parents[1] / "files" / "version-1"
RANDOM = np.random.default_rng(0)
X = np.column_stack([RANDOM.normal(size=60), RANDOM.normal(170, 6, 60).round(1), RANDOM.integers(2, size=60)])
Y = X[:, 0] > 0


def load(name, **options):
    with ks.use_backend(None):
        return ks.load(VERSION_1 / f"{name}.karush", **options)


def test_it_stays_in_numpy_to_predict_be_copied_and_be_saved(backend, tmp_path):
    model = load("diglm")
    expected = model.predict(X)
    model.sample(3)
    model.calibrate(X)
    model.load_state(model.state())
    model.save(tmp_path / "again")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):  # noqa: S301
        np.testing.assert_array_equal(each.predict(X), expected)
        assert each.backend is None
    np.testing.assert_array_equal(ks.load(tmp_path / "again").predict(X), expected)


def test_a_backend_that_is_chosen_holds_it_at_once(backend):
    assert ks.load(VERSION_1 / "diglm.karush").backend.name == backend.name
    assert load("diglm", backend=backend.name).backend.name == backend.name


def test_a_tensor_moves_it_and_derivatives_reach_its_parameters(backend):
    def loss_and_gradients(model):
        x = backend.tensor(X)
        with ks.use_backend(None):
            model.log_prob(x)
            parameters = model.parameters()
        loss, gradients = backend.gradients(lambda: model.loss(x, Y), parameters)
        return [ops.to_numpy(each) for each in (loss, *gradients)]

    np.testing.assert_equal(loss_and_gradients(load("diglm")), loss_and_gradients(load("diglm", backend=backend.name)))


@pytest.mark.parametrize("first_use", ["transform", "trace"])
def test_its_first_tensor_may_come_in_a_transform_or_a_trace(backend, first_use):
    def outputs(model):
        x = backend.tensor(X)
        if first_use == "transform":
            first = backend.vjp(model, [x], ops.ones((len(X), 1), x))[0]
        else:
            first = backend.compile(model)(x)
        _, gradients = backend.gradients(lambda: ops.sum(model(x)), model.parameters())
        return [ops.to_numpy(each) for each in (first, *gradients)]

    moved = load("classifier").members[0][1]
    np.testing.assert_equal(outputs(moved), outputs(load("classifier", backend=backend.name).members[0][1]))


def test_a_further_fit_goes_on_from_the_saved_parameters(backend):
    # Every fit begins with `prepare`.
    moved = load("flow").prepare(X)
    assert moved.backend.name == backend.name
    np.testing.assert_equal(moved.state(), load("flow", backend=backend.name).prepare(X).state())


def test_a_layer_shares_its_parameters(backend):
    flow = load("flow")
    with ks.use_backend(None):
        layer = ks.as_layer(flow, backend=backend.name)
    shared = list(layer.parameters()) if backend.name == "torch" else [each.value for each in layer.trainable_weights]
    assert shared
    assert {id(each) for each in shared} == {id(each) for each in flow.parameters()}


@pytest.mark.parametrize("part", [lambda loaded: loaded.members[0][1], lambda loaded: loaded.scoring_model])
def test_training_a_classifiers_model_leaves_its_decisions(backend, part):
    classifier = load("classifier")
    expected = classifier.predict(X)
    rates.fit(part(classifier), rates.RateProblem("error()"), X, Y, steps=2)
    np.testing.assert_array_equal(classifier.predict(X), expected)
    np.testing.assert_array_equal(copy.deepcopy(classifier).predict(X), expected)
