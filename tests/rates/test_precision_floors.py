"""Floors that a logistic regression with shifted class biases meets, so that a fit has to meet them too."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import karush as ks
from karush import ops, rates


@cache
def blobs(seed):
    random = np.random.default_rng(seed)
    y = random.choice(3, 1500, p=[0.5, 0.3, 0.2])
    return random.normal(size=(3, 4))[y] * 0.6 + random.normal(size=(1500, 4)), y


@cache
def witness(seed, labels, least_recall):
    """The highest floor on the precision of `labels`, over a grid of biases, and the error there."""
    x, y = blobs(seed)
    scores, found = LogisticRegression().fit(x, y).decision_function(x), []
    for biases in product([0], *[np.arange(-3, 3, 0.1)] * 2):
        counts = np.bincount(3 * y + (scores + biases).argmax(1), minlength=9).reshape(3, 3)
        precision, recall = np.diag(counts) / np.maximum(counts.sum(0), 1), np.diag(counts) / counts.sum(1)
        if recall[[*labels]].min() >= least_recall:
            found.append((precision[[*labels]].min(), 1 - np.trace(counts) / len(y)))
    return max(found)


def floors(seed, labels, least_recall):
    floor = witness(seed, labels, least_recall)[0] - 0.005
    which = "per_class=True" if len(labels) > 1 else f"label={labels[0]}"
    return floor, rates.RateProblem("error()", [f"precision({which}) >= {floor}", f"recall({which}) >= {least_recall}"])


def assert_meets(decided, y, labels, floor, least_recall):
    precision, recall = metrics.precision_recall_fscore_support(y, decided, labels=labels)[:2]
    assert precision.min() >= floor - 1e-9
    assert recall.min() >= least_recall - 1e-9


@pytest.mark.parametrize(("seed", "labels", "least_recall"), [(2, (2,), 0.03), (2, (2,), 0.2), (1, (0, 1, 2), 0.15)])
def test_a_default_fit_meets_what_shifted_biases_meet(backend, seed, labels, least_recall):
    (x, y), (floor, problem) = blobs(seed), floors(seed, labels, least_recall)
    classifier = rates.fit(ks.MLP(hidden=(), outputs=3), problem, x, y, seed=seed)
    assert_meets(classifier.predict(x), y, labels, floor, least_recall)
    assert classifier.verdict.objective <= witness(seed, labels, least_recall)[1] + 0.01
    assert_meets(ops.to_numpy(classifier.reselect("best").model(x)).argmax(1), y, labels, floor, least_recall)


class NoBias(ks.Module):
    def __init__(self):
        self.add_parameter("weight", np.zeros((4, 3)))

    def __call__(self, x):
        return ops.matmul(x, self.read("weight", x))


def test_a_model_with_no_bias_keeps_its_class_shifts_in_a_file(backend, tmp_path):
    (x, y), problem = blobs(1), rates.RateProblem("error()", ["precision(label=2) >= 0.9", "recall(label=2) >= 0.02"])
    classifier = rates.fit(NoBias(), problem, x, y, steps=100)
    assert_meets(decided := classifier.predict(x), y, [2], 0.9, 0.02)
    assert (3,) in map(np.shape, classifier.shifts)
    classifier.save(tmp_path / "shifted.karush")
    assert (ks.load(tmp_path / "shifted.karush", architecture=NoBias()).predict(x) == decided).all()


@pytest.mark.parametrize("options", [{"validation": 0.4}, {"confidence": 0.6, "on_infeasible": "keep"}], ids=str)
@pytest.mark.filterwarnings("ignore:The classifier meets")
def test_the_shifts_serve_held_out_rows_and_rows_on_disk(backend, little_memory, options):
    x, y = (np.concatenate([each] * 2) for each in blobs(1))
    problem = rates.RateProblem("error() + 0.1 * cross_entropy()", ["precision(label=2) >= 0.9"])
    classifier = rates.fit(NoBias(), problem, x, y, steps=100, **options)
    assert (3,) in map(np.shape, classifier.shifts)
    assert_meets(classifier.predict(x), y, [2], 0.9, 0)


def test_a_floor_out_of_reach_still_raises(backend):
    problem = rates.RateProblem("error()", ["precision(per_class=True) >= 0.9", "recall(per_class=True) >= 0.5"])
    with pytest.raises(ks.InfeasibleError):
        rates.fit(ks.MLP(hidden=(), outputs=3), problem, *blobs(0), steps=100, snapshots=4)
