"""Boosted trees and the linear model, by themselves."""

import subprocess
import sys

import attrs
import lightgbm
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import karush as ks
from karush.plugins.models.tabular import binning, boosting

RANDOM = np.random.default_rng(0)
X = np.column_stack([RANDOM.normal(size=(1500, 2)), RANDOM.integers(0, 40, 1500)])
Y = (X[:, 0] * X[:, 1] + (X[:, 2] % 3 == 0) + 0.3 * RANDOM.normal(size=1500) > 0.3).astype(int)
WITH_GAPS = np.where(RANDOM.random(X.shape) < [0.1, 0, 0.05], np.nan, X)
ONES = np.ones(len(X))


def fit(model, x=WITH_GAPS, y=Y, classes=2):
    return model.fit_classifier(x, y, classes=classes, weights=ONES, seed=0)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_arrays_score_as_lightgbm_does(classes, monkeypatch):
    texts = []
    read_forest = boosting.read_forest

    def recording(text, *rest):
        texts.append(text)
        return read_forest(text, *rest)

    monkeypatch.setattr(boosting, "read_forest", recording)
    fitted = fit(ks.BoostedTrees(categorical=[2]), y=Y + (classes > 2) * (X[:, 1] > 1), classes=classes)
    (text,) = texts
    codes = binning.BinnedTable.of(WITH_GAPS, (2,), 125).codes
    expected = lightgbm.Booster(model_str=text).predict(codes, raw_score=True)
    assert "cat_threshold" in text
    np.testing.assert_allclose(fitted.scores(WITH_GAPS), expected, atol=1e-12)


def test_a_fold_learns_from_the_counted_rows_of_the_other_folds_alone():
    folds = np.arange(len(X)) % 3
    counted = np.flatnonzero(X[:, 1] < 1)
    fitter = ks.BoostedTrees(rounds=8).fold_fitter(X, folds)

    def scores(labels):
        return [each.scores(X) for each in fitter.fit_classifiers(counted, labels, classes=2, weights=ONES, seed=0)]

    before = scores(Y)
    after = scores(np.where((folds == 1) | (X[:, 1] >= 1), 1 - Y, Y))
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [False, True, False]


def test_the_folds_stop_together_and_soon_on_noise():
    fitter = ks.BoostedTrees().fold_fitter(X, np.arange(len(X)) % 5)

    def lengths(labels):
        fitted = fitter.fit_classifiers(np.arange(len(X)), labels, classes=2, weights=ONES, seed=0)
        return {len(each.to_record()["forest"]["tree_ends"]) for each in fitted}

    (on_signal,) = lengths(Y)
    (on_noise,) = lengths(np.random.default_rng(1).permutation(Y))
    assert on_noise < 20 < 40 < on_signal


@pytest.mark.parametrize("threads", [2, 5])
def test_the_first_folds_say_when_to_stop_whatever_the_threads(threads, monkeypatch):
    folds = np.arange(len(X)) % 5

    def fit(stopping_rows, threads, labels=Y):
        monkeypatch.setattr(boosting, "default_threads", lambda: threads)
        fitter = ks.BoostedTrees(stopping_rows=stopping_rows).fold_fitter(X, folds)
        return list(fitter.fit_classifiers(np.arange(len(X)), labels, classes=2, weights=ONES, seed=0))

    alone = fit(len(X) // 4, threads=1)
    assert len({len(each.to_record()["forest"]["tree_ends"]) for each in alone}) == 1
    for one, other in zip(alone, fit(len(X) // 4, threads), strict=True):
        np.testing.assert_array_equal(one.scores(X), other.scores(X))
    noise_in_first_fold = np.where(folds == 0, np.random.default_rng(1).permutation(Y), Y)
    by_first, by_all = (fit(rows, threads, noise_in_first_fold)[-1].to_record()["forest"] for rows in (10, len(X)))
    assert len(by_first["tree_ends"]) < len(by_all["tree_ends"])


def test_a_rare_value_and_a_rare_missing_value_get_their_own_bins():
    x = np.zeros((20_000, 2))
    x[1:200:2, 0] = 1
    x[201:400:2, 1] = np.nan
    y = (x != 0).any(1).astype(int)
    fitted = ks.BoostedTrees().fit_classifier(x, y, classes=2, weights=np.ones(len(x)), seed=0)
    np.testing.assert_array_equal(fitted.scores(x) > 0, y)


def test_the_linear_model_is_a_ridge_logistic_regression():
    x = X[:, :2]
    y = (x @ [1.0, -2.0] + RANDOM.logistic(size=len(x)) > 0.5).astype(int)
    standardised = (x - x.mean(0)) / x.std(0)
    expected = LogisticRegression().fit(standardised, y).decision_function(standardised)
    np.testing.assert_allclose(fit(ks.LinearModel(bins=0), x, y).scores(x), expected, atol=0.05)


@pytest.mark.parametrize("model", [ks.BoostedTrees(categorical=[2]), ks.LinearModel(categorical=[2])], ids=repr)
def test_a_unit_or_an_offset_changes_nothing(model):
    converted = WITH_GAPS * [1e-6, 1e3, 1] + [0, 1.7e9, 0]
    np.testing.assert_allclose(fit(model, converted).scores(converted), fit(model).scores(WITH_GAPS), atol=1e-5)


def test_no_threshold_is_the_value_of_a_row():
    thresholds = fit(ks.BoostedTrees(), X[:, :2]).to_record()["forest"]["thresholds"]
    assert len(thresholds) > 100
    assert not np.isin(thresholds, X).any()


@pytest.mark.parametrize("field", ["tree_ends", "columns", "category_sets", "leaf_ranges", "leaf_values"])
@pytest.mark.parametrize("value", [-7, 10**9, "cut"])
def test_damaged_trees_are_refused(field, value):
    record = fit(ks.BoostedTrees(categorical=[2], rounds=3)).to_record()
    array = record["forest"][field].copy()
    if value == "cut":
        array = array[:-1]
    else:
        array.flat[1] = np.nan if field == "leaf_values" else value
    with pytest.raises(ks.InputError, match="damaged"):
        ks.BoostedTrees.from_record({**record, "forest": {**record["forest"], field: array}})


def test_a_code_that_is_no_whole_number_is_refused():
    with pytest.raises(ks.InputError, match="whole numbers"):
        fit(attrs.evolve(ks.BoostedTrees(), categorical=[0]))


def test_a_fit_needs_no_framework_and_leaves_lightgbm_talking():
    program = """
import sys, lightgbm, numpy as np
from threadpoolctl import threadpool_limits
from karush.estimators import ConstrainedClassifier
x = np.random.default_rng(0).normal(size=(500, 3))
def fit(threads):
    with threadpool_limits(threads):
        return ConstrainedClassifier("fpr()", ["recall() >= 0.8"]).fit(x, x[:, 0] * x[:, 1] > 0).decision_function(x)
assert (fit(1) == fit(3)).all()
assert not {"torch", "tensorflow"} & sys.modules.keys()
print("Karush is done", flush=True)
lightgbm.train({}, lightgbm.Dataset(x, x[:, 0]), 1)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.startswith("Karush is done\n[LightGBM] [Info]")
