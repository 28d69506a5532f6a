"""Default settings on real tasks. Constraints are counted by scikit-learn on what `predict` returns."""

import numpy as np
import pytest
from rate_data import ADULT, adult_rows, sandwich
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import karush as ks
from karush import rates


@pytest.fixture(scope="module")
def regression_scores():
    train, _ = adult_rows()
    return LogisticRegression(max_iter=500).fit(train.x, train.y).decision_function(train.x)


def test_sandwich(backend):
    (x, y), fresh = sandwich(), sandwich(0, 50_000)
    problem = rates.RateProblem(minimize=rates.maximum(rates.fpr(), rates.fnr()))
    seeds = range(10 if backend.name == "torch" else 3)  # A seed gives both backends the same start.
    classifiers = [rates.fit(ks.MLP(hidden=(5,)), problem, x, y, seed=seed) for seed in seeds]
    for classifier in classifiers:
        chances, decided = classifier.decision_probability(x), classifier.predict(x)
        assert classifier.verdict.objective == pytest.approx(max(chances[~y].mean(), 1 - chances[y].mean()))
        assert max(classifier.verdict.objective, decided[~y].mean(), 1 - decided[y].mean()) <= 0.414
        assert np.count_nonzero(classifier.weights) <= 3
    assert np.mean([each.evaluate(*fresh).objective for each in classifiers]) <= 0.43
    history = classifiers[0].history
    np.testing.assert_allclose(history["objective"], np.maximum(history["fpr()"], history["fnr()"]))


def test_adult(backend):
    train, test = adult_rows()
    classifier = rates.fit(ks.MLP(hidden=()), ADULT, train.x, train.y, groups=train.groups)
    decided = classifier.predict(train.x)
    assert train.x.shape[1] == 122
    assert max(classifier.verdict.objective, np.mean(decided != train.y)) <= 0.1413
    assert np.mean(classifier.predict(test.x) != test.y) <= 0.144
    for column, value in (("sex", "Female"), ("sex", "Male"), ("race", "White"), ("race", "Black")):
        rows = (train.groups[column] == value).to_numpy()
        assert metrics.recall_score(train.y[rows], decided[rows]) >= metrics.recall_score(train.y, decided) - 0.05


def test_recall_at_precision_beats_a_tuned_threshold(backend, regression_scores):
    train, _ = adult_rows()
    problem = rates.RateProblem(maximize=rates.recall(), subject_to=[rates.precision() >= 0.8])
    decided = rates.fit(ks.MLP(hidden=()), problem, train.x, train.y).predict(train.x)
    precisions, recalls, _ = metrics.precision_recall_curve(train.y, regression_scores)
    assert metrics.precision_score(train.y, decided) >= 0.8
    assert metrics.recall_score(train.y, decided) >= recalls[precisions >= 0.8].max()


def test_a_churn_limit_beats_a_tuned_threshold(backend, regression_scores):
    train, _ = adult_rows()
    old = LogisticRegression(max_iter=500).fit(train.x[:, :60], train.y).predict(train.x[:, :60])
    problem = rates.RateProblem(rates.error(), [rates.churn(old) <= 0.07])
    decided = rates.fit(ks.MLP(hidden=()), problem, train.x, train.y).predict(train.x)
    tuned = [regression_scores > cut for cut in np.linspace(-2, 2, 201)]
    assert np.mean(decided != old) <= 0.07
    assert np.mean(decided != train.y) <= min(
        np.mean(each != train.y) for each in tuned if np.mean(each != old) <= 0.07
    )


def test_equalized_odds_over_sex_by_race(backend):
    train, _ = adult_rows()
    problem = rates.RateProblem(rates.error(), [rates.equalized_odds(("sex", "race"), gap_to_overall=0.05)])
    decided = rates.fit(ks.MLP(hidden=()), problem, train.x, train.y, groups=train.groups).predict(train.x)
    for rows in train.groups.groupby(["sex", "race"]).indices.values():
        for label in (False, True):
            own = metrics.recall_score(train.y[rows], decided[rows], pos_label=label)
            assert abs(own - metrics.recall_score(train.y, decided, pos_label=label)) <= 0.05 + 1e-9
    assert np.mean(decided != train.y) <= 0.144


def test_recall_floors_on_digits(backend):
    x, y = load_digits(return_X_y=True)
    x = x[:, ::3] / 16  # With every pixel, a plain fit already makes no error.
    problem = rates.RateProblem(rates.error(), [rates.recall(per_class=True) >= 0.88])
    classifier = rates.fit(ks.MLP(hidden=(), outputs=10), problem, x, y)
    decided, plain = classifier.predict(x), LogisticRegression(max_iter=1000).fit(x, y).predict(x)
    assert (
        metrics.recall_score(y, decided, average=None).min()
        >= 0.88
        > metrics.recall_score(y, plain, average=None).min()
    )
    assert np.mean(decided != y) <= np.mean(plain != y)
    np.testing.assert_allclose(classifier.decision_probability(x).sum(1), 1)
