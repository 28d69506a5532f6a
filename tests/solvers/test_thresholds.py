import numpy as np
import pandas as pd
import pytest
from rate_data import two_groups
from scipy.optimize import linprog
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import karush as ks
from karush import rates

X, Y, GROUPS = two_groups()
IS_B, SCORES = GROUPS["g"] == "b", X @ [1.5, 1, -1.5]
ODDS = rates.RateProblem("error()", ["equalized_odds('g', gap_between_groups=0.02)"])


def fit(model, problem=ODDS, x=X, y=Y, **options):
    return rates.fit(model, problem, x, y, **{"groups": GROUPS, "solver": "thresholds", **options})


def largest_gap(positive):
    return max(abs(positive[(label == Y) & IS_B].mean() - positive[(label == Y) & ~IS_B].mean()) for label in (0, 1))


def test_it_matches_a_linear_program_over_both_roc_curves():
    columns = []
    for sign, rows in ((1, IS_B), (-1, ~IS_B)):
        fpr, tpr, _ = metrics.roc_curve(Y[rows], SCORES[rows])
        errors = (fpr * (1 - Y[rows]).sum() + (1 - tpr) * Y[rows].sum()) / len(Y)
        columns.append([errors, sign * fpr, sign * tpr, 0 * fpr + (sign > 0), 0 * fpr + (sign < 0)])
    table = np.hstack(columns)
    best = linprog(table[0], np.vstack([table[1:3], -table[1:3]]), np.full(4, 0.02), table[3:], np.ones(2)).fun
    classifier = fit(None, x=SCORES)
    assert classifier.verdict.objective == pytest.approx(best, abs=1e-9)
    assert largest_gap(classifier.predict(SCORES, groups=GROUPS)) <= 0.02 + 1e-9


def test_gradient_boosting_with_missing_values(tmp_path):
    x = pd.DataFrame(np.where(np.arange(len(X))[:, None] % 50, X, np.nan))
    model = HistGradientBoostingClassifier(max_iter=10, max_depth=2).fit(x, Y)
    classifier = fit(model, x=x)
    decided = classifier.predict(x, groups=GROUPS)
    assert largest_gap(decided) <= 0.02 + 1e-9
    classifier.save(tmp_path / "boosted.karush")
    loaded = ks.load(tmp_path / "boosted.karush", architecture=model)
    np.testing.assert_array_equal(loaded.predict(x[::-1], groups={"g": GROUPS["g"][::-1]}), decided[::-1])


def test_an_estimator_may_score_the_other_class():
    y = np.array(["keep", "drop"])[Y]
    classifier = fit(LogisticRegression().fit(X, y), y=y, positive="drop")
    assert np.mean(classifier.predict(X, groups=GROUPS) != y) < 0.28


def test_a_network_is_left_as_it_was(backend):
    model = ks.MLP(hidden=(), inputs=3).load_state({"weight0": [[1.5], [1], [-1.5]], "bias0": [0]})
    assert largest_gap(fit(model).predict(X, groups=GROUPS)) <= 0.02 + 1e-9
    assert model.state()["bias0"] == 0


def test_one_threshold_reaches_the_best_recall_at_a_precision():
    precisions, recalls, _ = metrics.precision_recall_curve(Y, SCORES)
    classifier = fit(
        lambda x: x @ [1.5, 1, -1.5], rates.RateProblem(maximize="recall()", subject_to=["precision() >= 0.9"])
    )
    assert classifier.verdict.objective >= recalls[precisions >= 0.9].max()
    assert metrics.precision_score(Y, classifier.predict(X)) >= 0.9


def test_one_threshold_reaches_the_best_f_score():
    precisions, recalls, _ = metrics.precision_recall_curve(Y, SCORES)
    best = np.max(2 * precisions * recalls / (precisions + recalls))
    assert fit(None, rates.RateProblem(maximize="f_score()"), SCORES).verdict.objective == pytest.approx(best)


def test_keys_let_a_constant_score_be_randomised():
    problem, scores = rates.RateProblem("error()", ["between(positive_rate(), 0.3, 0.31)"]), np.zeros(len(Y))
    keys = np.arange(len(Y))
    assert 0.3 <= fit(None, problem, scores, key=keys).predict(scores, key=keys).mean() <= 0.31
    with pytest.raises(ks.InfeasibleError):
        fit(None, problem, scores)


def test_predictions_need_a_known_group():
    classifier = fit(None, x=SCORES)
    with pytest.raises(ks.InputError, match="group column 'g'"):
        classifier.predict(SCORES)
    with pytest.raises(ks.InputError, match="Did you mean 'b'"):
        classifier.predict(SCORES[:1], groups={"g": ["B"]})


@pytest.mark.parametrize(
    ("model", "problem", "x", "message"),
    [
        (None, ODDS, np.where(np.arange(len(Y)) == 3, np.nan, SCORES), "row 3"),
        (None, ODDS, X, "one score"),
        (object(), ODDS, X, "decision_function"),
        (None, rates.RateProblem(maximize="roc_auc()"), SCORES, "made of rates"),
    ],
)
def test_bad_input_is_named(model, problem, x, message):
    with pytest.raises(ks.InputError, match=message):
        fit(model, problem, x)
