"""Networks of the frameworks, and loops written by hand."""

import numpy as np
import pytest
from rate_data import QUICK, two_groups

import karush as ks
from karush import ops, rates

X, Y, GROUPS = two_groups(600)
PROBLEM = rates.RateProblem("error()", ["recall(by='g') >= 0.8"])


def network(backend, outputs=1, last=None, bias=True):
    """Its parameters are made at its first call. It has dropout and batch normalisation."""
    if backend.name == "torch":
        from torch import nn

        ending = {None: [], "sigmoid": [nn.Sigmoid()], "softmax": [nn.Softmax(1)]}[last]
        hidden = [nn.LazyLinear(8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2)]
        return nn.Sequential(*hidden, nn.LazyLinear(outputs, bias), *ending)
    from keras import Sequential, layers

    hidden = [layers.Dense(8), layers.BatchNormalization(momentum=0.9), layers.ReLU(), layers.Dropout(0.2)]
    return Sequential([*hidden, layers.Dense(outputs, last, bias)])


def fit(model, **options):
    return rates.fit(model, PROBLEM, X, Y, groups=GROUPS, **{**QUICK, "batch_size": 128, **options})


def lowest_recall(decided):
    return min(decided[(Y == 1) & (GROUPS["g"] == group)].mean() for group in "ab")


def test_dropout_and_batch_norm(backend, tmp_path):
    model = network(backend)
    classifier = fit(model)
    decided = classifier.predict(X)
    assert lowest_recall(decided) >= 0.8
    assert np.mean(decided != Y) < 0.27
    assert [classifier.predict(row[None])[0] for row in X[:20]] == decided[:20].tolist()
    np.testing.assert_array_equal(fit(network(backend)).history["objective"], classifier.history["objective"])

    best = classifier.reselect("best")
    assert type(best.model) is type(model)
    assert best.model is not model
    np.testing.assert_array_equal(
        ops.to_numpy(best.model(ks.get_backend().tensor(X, "float32")))[:, 0] > 0, best.predict(X)
    )

    classifier.save(path := tmp_path / "own.karush")
    np.testing.assert_array_equal(ks.load(path, architecture=network(backend)).predict(X), decided)
    with pytest.raises(ks.InputError, match="architecture="):
        ks.load(path)
    with pytest.raises(ks.InputError, match="shapes"):
        ks.load(path, architecture=network(backend, outputs=2))


@pytest.mark.parametrize("options", [{"outputs": 2}, {"bias": False}])
def test_other_last_layers(backend, options):
    assert lowest_recall(fit(network(backend, **options), steps=500).predict(X)) >= 0.8


@pytest.mark.parametrize(("outputs", "last"), [(1, "sigmoid"), (2, "softmax")])
def test_probabilities_are_refused(backend, outputs, last):
    with pytest.raises(ks.InputError, match="logits"):
        fit(network(backend, outputs, last))


def test_a_fit_resumes_exactly(backend, tmp_path):
    problem = rates.RateProblem("maximum(fpr(), fnr())", ["precision() >= 0.6"])
    options = {"steps": 60, "snapshots": 6, "batch_size": 100, "on_infeasible": "keep"}
    whole = rates.fit(network(backend), problem, X, Y, **options)
    rates.fit(network(backend), problem, X, Y, checkpoint=tmp_path, callback=lambda at: at.step == 30, **options)
    steps = []
    resumed = rates.fit(
        network(backend), problem, X, Y, checkpoint=tmp_path, callback=lambda at: steps.append(at.step), **options
    )
    assert steps == [40, 50, 60]
    for name, series in whole.history.items():
        np.testing.assert_array_equal(resumed.history[name], series)
    for ours, theirs in zip(resumed.heaviest, whole.heaviest, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(ks.InputError, match="other data, settings or model"):
        rates.fit(network(backend), problem, X, 1 - Y, checkpoint=tmp_path, **options)


def test_a_torch_model_keeps_its_mode_its_frozen_parts_and_its_dtype():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)).double()
    model[0].requires_grad_(False), model[1].eval()
    frozen, state = model[0].weight.clone(), torch.get_rng_state()
    fit(model, optimizer=torch.optim.Adam(model[2].parameters(), 0.05), on_infeasible="keep")
    assert [part.training for part in model] == [True, False, True]
    assert torch.equal(model[0].weight, frozen)
    assert not model[1].running_mean.any()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_keras_model_may_branch_on_a_tensor():
    import keras
    import tensorflow as tf

    class Branching(keras.Model):
        def __init__(self, width):
            super().__init__()
            self.hidden, self.last = keras.layers.Dense(width), keras.layers.Dense(1)

        @tf.function
        def call(self, x):
            if tf.reduce_max(x) > 1000:
                x = x / 1000
            return self.last(self.hidden(x))

    best = fit(Branching(4), optimizer=keras.optimizers.Adam(0.03), selector="best")
    assert lowest_recall(best.predict(X)) >= 0.8
    np.testing.assert_array_equal(best.model(X).numpy()[:, 0] > 0, best.predict(X))


def test_a_hand_written_torch_loop():
    import torch

    torch.manual_seed(0)
    model, solver = torch.nn.Linear(3, 1), ks.create("solver", "augmented_lagrangian")
    bound, optimizer = PROBLEM.bind(model, X, Y, groups=GROUPS), torch.optim.Adam(model.parameters(), 0.03)
    state = solver.init(bound)
    for _ in range(500):
        loss, state = solver.step(state, bound.evaluate(bound.data))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert lowest_recall(model(torch.tensor(X).float())[:, 0].detach().numpy() > 0) == pytest.approx(0.8, abs=0.03)


def test_a_hand_written_tensorflow_loop():
    import keras
    import tensorflow as tf

    model, solver = keras.Sequential([keras.layers.Dense(1)]), ks.create("solver", "augmented_lagrangian")
    bound, optimizer = PROBLEM.bind(model, X, Y, groups=GROUPS), keras.optimizers.Adam(0.03)

    @tf.function
    def train(state, batch):
        with tf.GradientTape() as tape:
            loss, state = solver.step(state, bound.evaluate(batch))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return state

    state = solver.init(bound)
    for _ in range(500):
        state = train(state, bound.data)
    assert lowest_recall(model(X).numpy()[:, 0] > 0) == pytest.approx(0.8, abs=0.03)


def test_an_architecture_with_other_activations_is_refused(tmp_path):
    from torch import nn

    def model(activation):
        return nn.Sequential(nn.LazyLinear(8), activation, nn.LazyLinear(1))

    fit(model(nn.ReLU()), steps=50, on_infeasible="keep").save(path := tmp_path / "own.karush")
    with pytest.raises(ks.InputError, match="not the one that was fitted"):
        ks.load(path, architecture=model(nn.Sigmoid()))


def test_keras_normalisation_regularisers_and_constraints(tmp_path):
    import keras

    def model():
        penalised = keras.layers.Dense(1, kernel_regularizer=keras.regularizers.L2(20), kernel_constraint="non_neg")
        return keras.Sequential([keras.Input((3,)), keras.layers.Normalization(), penalised])

    x, adapted = X * [50, -20, 1] + 300, model()
    adapted.layers[0].adapt(x)
    best = rates.fit(adapted, rates.RateProblem("cross_entropy()"), x, Y, steps=200, selector="last")
    kernel = best.model.layers[1].kernel.numpy()[:, 0]
    # For so strong a penalty, the optimum is the covariance with the labels over twice the penalty, cut off at 0.
    expected = np.maximum((Y - Y.mean()) @ (x - x.mean(0)) / x.std(0) / len(x) / 40, 0)
    np.testing.assert_allclose(kernel, expected, atol=5e-4)
    best.save(path := tmp_path / "own.karush")
    for each in (best, ks.load(path, architecture=model())):
        np.testing.assert_allclose(each.model(x), adapted(x), atol=1e-5)


def test_an_estimator_is_pointed_to_thresholds():
    from sklearn.linear_model import LogisticRegression

    with pytest.raises(ks.InputError, match="solver='thresholds'"):
        fit(LogisticRegression().fit(X, Y))
