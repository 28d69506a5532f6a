"""Models with several inputs or structured outputs, and loops that hand over their logits."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import karush as ks
from karush import ops, rates

random = np.random.default_rng(0)
LARGE = 2**24 + 1  # float32 would round it.
INPUTS = {"ids": random.integers(20, size=(600, 3)), "age": random.normal(size=600).astype("float32")}
Y = (INPUTS["ids"][:, 0] < 8) ^ (INPUTS["age"] > 1.5)
PROBLEM = rates.RateProblem("error()", ["recall() >= 0.95"])


class TorchReader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(20, 4), torch.nn.Linear(5, 2)

    def forward(self, ids, age, labels=None):
        return SimpleNamespace(logits=self.head(torch.cat([self.words(ids[:, 0] % LARGE), age[:, None]], 1)))


class KerasReader(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.words, self.head = keras.layers.Embedding(20, 4), keras.layers.Dense(2)

    def call(self, inputs):
        ids, age = (inputs["ids"], inputs["age"]) if isinstance(inputs, dict) else inputs
        return {"logits": self.head(tf.concat([self.words(ids[:, 0] % LARGE), age[:, None]], 1))}


def reader(backend):
    torch.manual_seed(0)
    return TorchReader() if backend.name == "torch" else KerasReader()


def test_dicts_tuples_and_streams_give_one_fit_that_can_be_saved(backend, tmp_path):
    inputs = {**INPUTS, "ids": INPUTS["ids"] + LARGE}
    batches = (({name: part[at : at + 200] for name, part in inputs.items()}, Y[at : at + 200]) for at in (0, 200, 400))
    options = {"selector": "best", "steps": 200}
    classifier = rates.fit(reader(backend), PROBLEM, inputs, Y, **options)
    decided = classifier.predict(inputs)
    tensors = {name: backend.tensor(part) for name, part in inputs.items()}
    logits = classifier.model(**tensors).logits if backend.name == "torch" else classifier.model(tensors)["logits"]
    np.testing.assert_array_equal(decided, ops.to_numpy(logits).argmax(1))
    assert decided[Y].mean() >= 0.95
    assert np.mean(decided != Y) < 0.15

    assert rates.fit(reader(backend), PROBLEM, batches, **options).verdict == classifier.verdict
    ordered = (inputs["ids"], inputs["age"])
    np.testing.assert_array_equal(rates.fit(reader(backend), PROBLEM, ordered, Y, **options).predict(ordered), decided)
    classifier.save(tmp_path / "model.karush")
    loaded = ks.load(tmp_path / "model.karush", architecture=reader(backend))
    np.testing.assert_array_equal(loaded.predict(tensors), decided)
    assert rates.fit(classifier.model, PROBLEM, inputs, Y, solver="thresholds").verdict.feasible
    with pytest.raises(ks.InputError, match=r"takes \{'age': \(n,\), 'ids': \(n, 3\)\} as x, but got \{'ids'"):
        loaded.predict({"ids": inputs["ids"]})


def test_inputs_of_other_lengths_or_of_text_are_refused():
    for inputs, message in (({**INPUTS, "age": [1.0]}, "a row for each"), ({"a": ["t"] * 600}, "must hold numbers")):
        with pytest.raises(ks.InputError, match=message):
            rates.fit(TorchReader(), PROBLEM, inputs, Y)


@pytest.mark.parametrize("weights", [None, np.arange(600) % 3])
def test_handing_over_logits_is_running_the_model(backend, weights):
    x, groups = random.normal(size=(600, 2)).astype("float32"), {"g": INPUTS["ids"][:, 1] < 5}
    problem = rates.RateProblem("error() + cross_entropy()", ["recall(by='g') >= 0.9"])
    model = ks.MLP((4,))
    bound = problem.bind(model, x, Y, groups=groups, weights=weights)
    unbound = problem.bind_labels(Y, groups=groups, weights=weights)
    rows, multipliers = random.permutation(600), backend.tensor([1.0, 0.3, 0.2], "float32")

    def through_logits():
        return unbound.evaluate_logits(model(backend.tensor(x[rows])), rows)

    np.testing.assert_allclose(through_logits().violations, bound.measure(bound.data).violations, atol=1e-5)
    wanted = backend.gradients(lambda: bound.evaluate(bound.data).loss(multipliers), model.parameters())[1]
    found = backend.gradients(lambda: through_logits().loss(multipliers), model.parameters())[1]
    for each, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ops.to_numpy(each), ops.to_numpy(expected), atol=1e-5)
    with pytest.raises(ks.InputError, match="positions from 0 to 599"):
        unbound.evaluate_logits(backend.tensor([1.0]), [600])


def test_a_certificate_knows_the_inputs_that_the_fit_saw():
    classifier = rates.fit(TorchReader(), PROBLEM, INPUTS, Y, steps=50)
    fresh = {"ids": INPUTS["ids"][::-1], "age": INPUTS["age"] + 0.123}
    assert classifier.certify(fresh, Y).rows == 600
    with pytest.raises(ks.InputError, match="fit"):
        classifier.certify(INPUTS, Y)
