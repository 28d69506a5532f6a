import numpy as np
import polars as pl
import pytest
from people import FAIR, people, recall_gaps
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import karush as ks
from karush.estimators import ConstrainedClassifier
from karush.plugins.rates.train.network_scorer import NetworkScorer

FRAME, FRESH = people(), people(6000, seed=1)
X, Y = FRAME.drop(columns="hired"), FRAME["hired"]


def fair(**options):
    return ConstrainedClassifier(**{"subject_to": [FAIR], "positive": "yes", "steps": 400, **options})


def by_name():
    columns = make_column_transformer(("passthrough", ["test"]), (OneHotEncoder(), ["job"]))
    return make_pipeline(columns, LogisticRegression())


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def fitted(request):
    return fair(backend=request.param, compare=True).fit(X, Y)


def test_the_constraint_holds_on_what_predict_returns(fitted):
    assert recall_gaps(FRAME, fitted.predict(X)).max() <= 0.02
    assert recall_gaps(FRAME, fitted.unconstrained_.predict(fitted.encoder_.features(fitted._table(X)))).max() > 0.02
    assert fitted.verdict_.decisions.objective == pytest.approx(np.mean(fitted.predict(X) != Y))
    assert not hasattr(fitted, "predict_proba")


def test_groups_and_identifiers_are_no_features(fitted):
    assert fitted.needed_columns == ["job", "test", "height", "zip", "joined"]
    np.testing.assert_array_equal(fitted.predict(X[fitted.needed_columns]), fitted.predict(X))
    with pytest.raises(ks.InputError, match="Unknown column 'job'"):
        fitted.predict(X.drop(columns="job"))


def test_any_frame_in_any_order_gets_the_same_decisions(fitted):
    expected = fitted.predict(X)
    for same in (pl.from_pandas(X), X[X.columns[::-1]], X.to_numpy(), X.astype(str)):
        np.testing.assert_array_equal(fitted.predict(same), expected)
    np.testing.assert_array_equal(fitted.predict(X[::-1]), expected[::-1])
    assert fitted.predict(X[:0]).shape == (0,)


def test_labels_and_groups_match_in_another_letter_case(fitted):
    shouted = fitted.evaluate(X.assign(sex=X["sex"].str.upper()), Y.str.upper())
    assert shouted.violations == fitted.verdict_.violations


@pytest.mark.parametrize("target", ["torch", "tensorflow"])
def test_a_saved_estimator_decides_alike_on_either_backend(fitted, target, tmp_path):
    fitted.save(tmp_path / "model.karush")
    loaded = ks.load(tmp_path / "model.karush", backend=target)
    agreement = np.mean(loaded.predict(FRESH) == fitted.predict(FRESH))
    assert agreement >= (1 if target == fitted.backend else 0.999)
    assert (loaded.verdict_, loaded.steps, loaded.roles_) == (fitted.verdict_, 400, {"target": "hired"})


def test_the_rates_in_a_report_are_the_counted_ones(fitted):
    women = FRESH[FRESH["sex"] == "Female"]
    decided = fitted.predict(women)
    group = fitted.assess(FRESH, FRESH["hired"]).groups[1]
    assert (group.group, group.rows) == ("Female", len(women))
    assert group.rates["Recall"].value == pytest.approx(np.mean(decided[women["hired"] == "yes"] == "yes"))
    assert group.rates["False positive rate"].value == pytest.approx(np.mean(decided[women["hired"] == "no"] == "yes"))


def test_an_assessment_scores_each_row_once_for_each_member(fitted, monkeypatch):
    weights, y = np.arange(len(FRESH)) % 3, FRESH["hired"]
    verdict, certificate = fitted.evaluate(FRESH, y, weights), fitted.certify(FRESH, y, weights)
    recall = np.average(fitted.predict(FRESH) == "yes", weights=weights * (y == "yes"))
    calls, decide = [], NetworkScorer.decide
    monkeypatch.setattr(NetworkScorer, "decide", lambda own, *rest: calls.append(own) or decide(own, *rest))
    assessment = fitted.assess(FRESH, y, weights)
    assert (assessment.verdict, assessment.certificate) == (verdict, certificate)
    assert assessment.groups[0].rates["Recall"].value == pytest.approx(recall)
    assert len(calls) == np.count_nonzero(fitted.model_.weights) + np.count_nonzero(fitted.unconstrained_.weights)


def test_it_works_in_pipelines_searches_and_cross_validation():
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame.drop(columns="zip")), fair(steps=200))
    search = GridSearchCV(pipeline, {"constrainedclassifier__bins": [0, 4]}, cv=2, error_score="raise").fit(X, Y)
    assert search.best_score_ > 0.75
    assert cross_validate(fair(steps=200, assurance=None), pl.from_pandas(X), Y, cv=2)["test_score"].min() > 0.75


@pytest.mark.parametrize(
    "inner",
    [
        HistGradientBoostingClassifier(max_iter=30),
        RandomForestClassifier(30, random_state=0),
        by_name(),
        FrozenEstimator(by_name().fit(X, Y)),
    ],
    ids=["boosting", "forest", "pipeline", "frozen"],
)
def test_thresholds_on_an_outside_estimator_hold_here_and_carry_over(inner, tmp_path):
    wrapped = fair(estimator=inner).fit(X, Y)
    assert recall_gaps(FRAME, wrapped.predict(X)).max() <= 0.02
    fresh = FRESH.drop(columns="hired")
    assert recall_gaps(FRESH, wrapped.predict(fresh)).max() < 0.07
    assert wrapped.score(fresh, FRESH["hired"]) > 0.72
    wrapped.save(tmp_path / "model.karush")
    with pytest.raises(ks.InputError, match="architecture="):
        ks.load(tmp_path / "model.karush")
    loaded = ks.load(tmp_path / "model.karush", architecture=wrapped.estimator_)
    np.testing.assert_array_equal(loaded.predict(fresh), wrapped.predict(fresh))


def test_a_churn_baseline_is_a_column_of_labels():
    old = X.assign(old=np.where(X["test"] > 1, "YES", "NO"))
    model = fair(subject_to=["churn(baseline='old') <= 0.1"]).fit(old, Y)
    assert 0.05 < np.mean(model.predict(X) != old["old"].str.lower()) <= 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subject_to": ["recall(by='sexx') >= 0.5"]}, "Did you mean 'sex'"),
        ({"subject_to": ["recal() >= 0.5"]}, "Did you mean 'recall'"),
        ({"subject_to": ["recall().__class__ >= 0.5"]}, "__class__"),
        ({"subject_to": ["recall(where={'sex': 'Femal'}) >= 0.5"]}, "Did you mean 'Female'"),
        ({"positive": None}, "Say which one is positive"),
        ({"positive": "yess"}, "Did you mean 'yes'"),
        ({"columns": {"zip": "category"}}, "Did you mean 'categorical'"),
        ({"hidden": 5}, "'hidden' parameter"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ks.InputError, match=message):
        fair(**options).fit(X, Y)


def test_an_infeasible_fit_raises_and_leaves_nothing_to_predict_with():
    model = fair(subject_to=["recall() >= 0.99", "fpr() <= 0.01"], steps=50)
    with pytest.raises(ks.InfeasibleError):
        model.fit(X, Y)
    with pytest.raises(ValueError, match="not fitted"):
        model.predict(X)


def test_thresholds_do_not_load_onto_another_estimator(tmp_path):
    fair(estimator=LogisticRegression()).fit(X, Y).save(tmp_path / "model.karush")
    retrained = fair(estimator=LogisticRegression(C=0.01)).fit(X, Y).estimator_
    for other, cause in ((retrained, "for another estimator"), (LogisticRegression(), "must be the fitted")):
        with pytest.raises(ks.InputError, match=cause):
            ks.load(tmp_path / "model.karush", architecture=other)


def test_a_frozen_estimator_gets_only_the_columns_that_it_knows():
    frozen = FrozenEstimator(LogisticRegression().fit(X[["test"]], Y))
    assert recall_gaps(FRAME, fair(estimator=frozen).fit(X, Y).predict(X)).max() <= 0.02
