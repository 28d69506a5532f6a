"""Each requirement's cost and trade-off curve, against a problem whose answer is known in closed form."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

import karush as ks
from karush import rates
from karush.estimators import ConstrainedClassifier

RULES = {"recall": "recall() >= 0.95", "slack": "fpr() <= 0.9"}


def two_normals(rows=6000):
    random = np.random.default_rng(0)
    y = random.integers(2, size=rows)
    return pd.DataFrame({"score": random.normal(2.0 * y), "noise": random.normal(size=rows)}), y


def best_error(recall):
    threshold = 2 - norm.ppf(recall)
    return (norm.sf(threshold) + 1 - recall) / 2


def check_against_the_closed_form(model):
    recall, slack = model.assess(*two_normals(500)).trade_offs.constraints
    assert (recall.name, recall.sense, recall.limit) == ("recall", ">=", 0.95)
    assert recall.cost == pytest.approx(best_error(0.95) - norm.cdf(-1), abs=0.02)
    assert slack.cost < 0.003
    assert len(recall.values) >= 5
    assert min(recall.values) < 0.9 < 0.95 < max(recall.values)
    assert (np.diff(recall.objectives) < 0).all()
    values = np.array(recall.values)
    np.testing.assert_allclose(
        np.array(recall.objectives)[values < 0.96], best_error(values[values < 0.96]), atol=0.025
    )


@pytest.mark.parametrize(
    "options",
    [
        {"model": "trees"},
        {"model": "linear"},
        {"model": "linear", "assurance": None},
        {"model": "linear", "solver": "thresholds"},
        {"estimator": LogisticRegression()},
        {"estimator": "score"},
    ],
)
def test_a_model_that_fits_itself(options):
    check_against_the_closed_form(ConstrainedClassifier(subject_to=RULES, **options).fit(*two_normals()))


def test_a_network_is_traced_and_left_as_it_was(backend):
    frame, y = two_normals()
    model = ConstrainedClassifier(subject_to=RULES, steps=100, bins=0).fit(frame, y)
    before = model.decision_function(frame), model.model_.scoring_model.state()
    check_against_the_closed_form(model)
    np.testing.assert_equal((model.decision_function(frame), model.model_.scoring_model.state()), before)


def test_only_a_fit_with_compare_pays_for_the_curves_and_saves_them(tmp_path):
    frame, y = two_normals(1000)
    plain, compared = (
        ConstrainedClassifier(subject_to=RULES, model="linear", compare=compare).fit(frame, y)
        for compare in (False, True)
    )
    assert plain.model_.trade_offs is None
    assert plain.assess(frame, y).trade_offs == compared.model_.trade_offs
    assert "saved without compare" in str(pickle.loads(pickle.dumps(plain)).report(frame, y))  # noqa: S301
    compared.save(tmp_path / "model.karush")
    report = ks.load(tmp_path / "model.karush").report(frame, y)
    assert report.assessments[0].trade_offs == compared.model_.trade_offs
    cost = f"{compared.model_.trade_offs.constraints[0].cost:.4f}"
    assert (cost in str(report), f'"Cost">{cost}<' in report.html(), "A chart: recall" in report.html()) == (True,) * 3


def test_an_objective_to_maximise_keeps_its_sign():
    frame, y = two_normals(2000)
    problem = rates.RateProblem(maximize="recall()", subject_to=["fpr() <= 0.1"])
    (curve,) = rates.fit("linear", problem, frame, y).with_trade_offs().trade_offs.constraints
    assert curve.cost == pytest.approx(1 - norm.sf(norm.isf(0.1) - 2), abs=0.03)
    assert (np.diff(curve.objectives) > 0).all()


def test_an_infeasible_fit_shows_how_far_each_limit_must_move():
    frame, y = two_normals(2000)
    problem = rates.RateProblem("error()", ["recall() >= 0.95", "fpr() <= 0.1"])
    classifier = rates.fit("linear", problem, frame, y, on_infeasible="keep")
    recall, _ = classifier.with_trade_offs().trade_offs.constraints
    assert np.isnan(recall.cost)
    assert max(recall.values) == pytest.approx(norm.sf(norm.isf(0.1) - 2), abs=0.05)


def test_a_small_group_leaves_no_curve_in_the_file():
    frame, y = two_normals(1000)
    frame["town"] = np.where(frame.index < 2, "Lonetown", "Bath")
    model = ConstrainedClassifier(subject_to=["positive_rate(by='town') <= 1"], model="linear", compare=True)
    (curve,) = model.fit(frame, y).model_.trade_offs.constraints
    assert (curve.values, np.isnan(curve.value)) == ((), True)
