"""`ConstrainedClassifier` with models that fit themselves, its scores, and its named columns."""

import pickle
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from people import FAIR, people
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import karush as ks
from karush.estimators import ConstrainedClassifier, model_choice

FRAME, FRESH = people(1200).drop(columns="id"), people(2000, seed=1).drop(columns="id")
X, Y = FRAME.drop(columns="hired"), FRAME["hired"]
PARITY = "demographic_parity('sex', gap_between_groups=0.1)"


def fair(**options):
    return ConstrainedClassifier(**{"subject_to": [PARITY], "positive": "yes", **options})


def by_name(last_step=None):
    columns = make_column_transformer(("passthrough", ["test"]), (OneHotEncoder(), ["job"]))
    return make_pipeline(columns, last_step or LogisticRegression())


@pytest.fixture(
    scope="module",
    params=[{}, {"model": "trees"}, {"model": "linear", "solver": "thresholds"}, {"hidden": (4,), "steps": 100}],
    ids=str,
)
def fitted(request):
    return fair(**request.param).fit(X, Y)


def test_scores_decisions_and_reasons_agree(fitted):
    scores = fitted.decision_function(FRESH)
    np.testing.assert_array_equal(scores > 0, fitted.predict(FRESH) == "yes")
    reasons = fitted.explain(FRESH[5:50])
    assert (list(reasons), reasons.index[0]) == ([*X, "(intercept)"], 5)
    np.testing.assert_allclose(reasons.sum(axis=1), scores[5:50], atol=1e-5)
    # A withheld column acts only by way of a threshold for each group.
    assert reasons["sex"].any() == bool(fitted.model_.columns)
    assert reasons[list(X)].std().idxmax() in ("test", "height")
    assert fitted.label_probability(FRESH).mean() == pytest.approx(np.mean(Y == "yes"), abs=0.04)
    assert fitted.verdict_.lot_share == 0
    assert "Withheld from the model: sex." in str(fitted.verdict_)


def test_a_saved_or_pickled_copy_gives_the_same_answers(fitted, tmp_path):
    fitted.save(tmp_path / "model.karush")
    for copy in (ks.load(tmp_path / "model.karush"), pickle.loads(pickle.dumps(fitted))):  # noqa: S301
        assert copy.verdict_ == fitted.verdict_
        for method in ("decision_function", "label_probability"):
            np.testing.assert_allclose(getattr(copy, method)(FRESH), getattr(fitted, method)(FRESH), atol=1e-5)
        assert copy.predict(FRESH[:0]).shape == (0,)


def test_auto_is_as_accurate_as_the_better_model():
    x = np.random.default_rng(0).normal(size=(3000, 4))
    for y in (x[:, 0] * x[:, 1] > 0, x.sum(1) > 0):
        models = (ConstrainedClassifier(model=name).fit(x[:1000], y[:1000]) for name in ("auto", "trees", "linear"))
        auto, *others = (model.score(x[1000:], y[1000:]) for model in models)
        assert auto >= max(others) - 0.005 > 0.9


def test_auto_takes_a_network_for_a_table_too_large_for_memory(monkeypatch):
    options = {"subject_to": ["recall() >= 0.7"], "assurance": None}
    assert "network" not in fair(**options).fit(X[:300], Y[:300]).describe()
    monkeypatch.setattr(model_choice, "MAX_CELLS_IN_MEMORY", 1000)
    assert "network" in fair(**options).fit(X[:300], Y[:300]).describe()


def test_the_adult_job_is_accurate_and_the_test_file_refutes_no_requirement():
    """Its smallest group has 179 positive test rows, too few to tell a near miss from a near pass."""
    examples = Path(__file__).parents[2] / "examples"
    options = tomllib.loads((examples / "adult.toml").read_text())["model"]
    del options["kind"]
    train, test = (pd.read_csv(examples / "data" / f"adult-{part}.csv.gz") for part in ("train", "test"))
    model = ConstrainedClassifier(**options).fit(train.drop(columns="income"), train["income"])
    assert model.verdict_.assurance.is_met
    assert model.evaluate(test, test["income"]).objective <= 0.133
    assert model.certify(test, test["income"]).status != "violated"


@pytest.mark.parametrize("seed", range(3))
def test_a_target_out_of_reach_costs_little_accuracy(seed):
    rows = people()[750:].drop(columns="id")
    model = fair(subject_to=[FAIR], random_state=seed).fit(rows[list(X)], rows["hired"])
    assert not model.verdict_.assurance.is_met
    assert model.score(FRESH, FRESH["hired"]) > 0.75


def test_money_and_comparisons_stay_features_unless_withheld():
    table = X.assign(loan=[f"${amount:,.2f}" for amount in 1000 * np.exp(X["test"])])
    options = {"minimize": "cost(fp='loan', fn=2000)", "subject_to": [PARITY, "recall(where='height >= 175') >= 0.5"]}
    model = fair(**options, model="linear").fit(table, Y)
    assert model.withheld_columns_ == ["sex"]
    is_wrong_yes = (model.predict(table) == "yes") & (Y == "no")
    is_wrong_no = (model.predict(table) == "no") & (Y == "yes")
    expected = np.mean((1000 * np.exp(X["test"])).round(2) * is_wrong_yes + 2000 * is_wrong_no)
    assert model.verdict_.objective == pytest.approx(expected)
    blind = fair(**options, model="linear", withhold=["sex", "Height"]).fit(table, Y)
    assert blind.predict(pl.from_pandas(table.drop(columns=["sex", "height"]))).shape == Y.shape


def test_later_rows_give_the_margins():
    later = FRESH.drop(columns="hired"), FRESH["hired"]
    model = fair(subject_to=["recall() >= 0.9"], model="linear", validation=later).fit(X, Y)
    (prospect,) = model.verdict_.assurance.prospects
    assert prospect.violation == pytest.approx(0.9 - np.mean(model.predict(FRESH)[later[1] == "yes"] == "yes"))


@pytest.mark.parametrize("solver", [None, "thresholds"])
@pytest.mark.parametrize("seed", range(3))
def test_one_classifier_meets_a_narrow_gap(solver, seed):
    options = {"subject_to": [PARITY.replace("0.1", "0.01")], "solver": solver, "random_state": seed}
    decided = fair(**options, estimator=LogisticRegression(), assurance=None).fit(X, Y).predict(X) == "yes"
    assert abs(decided[X["sex"] == "Male"].mean() - decided[X["sex"] == "Female"].mean()) <= 0.01
    assert np.mean(decided == (Y == "yes")) > 0.65


@pytest.mark.parametrize("routes", [False, True])
def test_a_search_over_a_pipeline_gets_the_frame_and_the_weights(routes):
    weights = np.where(Y == "yes", 9.0, 1.0)
    with sklearn.config_context(enable_metadata_routing=routes):
        last_step = LogisticRegression()
        if routes:
            last_step.set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        search = GridSearchCV(by_name(last_step), {"logisticregression__C": [1.0]}, cv=2)
        model = fair(estimator=search, subject_to=["recall(by='sex') >= 0.5"]).fit(X, Y, weights)
    assert model.estimator_.predict_proba(X.drop(columns="sex"))[:, 1].mean() > np.mean(Y == "yes") + 0.2
    np.testing.assert_array_equal(model.predict(FRAME.drop(columns="sex").assign(extra=1)), model.predict(X))


def test_a_pipeline_may_read_text_that_the_encoder_cannot():
    notes = [f"{'keen' if label == 'yes' else 'late'} applicant {row}" for row, label in enumerate(Y)]
    pipeline = make_pipeline(make_column_transformer((CountVectorizer(), "note")), LogisticRegression())
    table = X[["sex"]].assign(note=notes)
    assert fair(estimator=pipeline, subject_to=["recall(by='sex') >= 0.9"]).fit(table, Y).score(table, Y) == 1


def test_copies_of_rows_need_no_weights_from_an_estimator():
    rows = np.r_[:600, :100]
    assert fair(estimator=KNeighborsClassifier(25)).fit(X.iloc[rows], Y.iloc[rows]).score(FRESH, FRESH["hired"]) > 0.6
    with pytest.raises(ks.InputError, match="takes no sample_weight"):
        fair(estimator=KNeighborsClassifier()).fit(X, Y, np.arange(len(X)) + 1.0)


def test_only_a_frozen_estimators_certificate_rests_on_its_rows():
    frozen = fair(estimator=FrozenEstimator(by_name().fit(FRESH[list(X)], FRESH["hired"]))).fit(X, Y)
    refitted = fair(estimator=by_name()).fit(X, Y)
    assumptions = [len(model.certify(FRESH, FRESH["hired"]).assumptions) for model in (frozen, refitted)]
    assert assumptions[0] == assumptions[1] + 1


@pytest.mark.parametrize("solver", [None, "thresholds"])
def test_a_file_names_no_group_of_a_few_rows(solver, tmp_path):
    table = X.assign(sex=np.where(np.arange(len(X)) < 2, "Unique", X["sex"]))
    model = fair(subject_to=["positive_rate(by='sex') <= 0.9"], model="linear", solver=solver).fit(table, Y)
    model.save(tmp_path / "model.karush")
    assert b"Unique" not in (tmp_path / "model.karush").read_bytes()
    np.testing.assert_array_equal(ks.load(tmp_path / "model.karush").predict(table), model.predict(table))


def test_a_job_takes_a_column_of_scores_and_a_file_of_later_rows(command, tmp_path):
    scorer = by_name().fit(FRAME, Y)
    for name, frame in (("train", FRAME), ("later", FRESH)):
        frame.assign(score=scorer.predict_proba(frame)[:, 1]).to_csv(tmp_path / f"{name}.csv", index=False)
    data = '[data]\ntrain="train.csv"\nvalidation="later.csv"\ntarget="hired"\n'
    model = f'[model]\nkind="constrained"\npositive="yes"\nestimator="score"\nsubject_to=["{PARITY}"]'
    (tmp_path / "job.toml").write_text(data + model)
    result = command("fit", tmp_path / "job.toml")
    assert (result.code, "from 2,000 held-out rows" in " ".join(result.out.split())) == (0, True), result.err
    rows = FRESH.drop(columns="sex").assign(score=scorer.predict_proba(FRESH)[:, 1])
    assert ks.load(tmp_path / "job.karush").score(rows, FRESH["hired"]) > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "tree"}, "Did you mean 'trees'"),
        ({"model": "trees", "hidden": (8,)}, "hidden= is for a network"),
        ({"model": "trees", "estimator": LogisticRegression()}, "only one"),
        ({"model": "trees", "minimize": "cross_entropy()"}, "Only a network"),
        ({"withhold": ["sexx"]}, "Did you mean 'sex'"),
        ({"validation": (X[:500], Y[:500])}, "are training rows too"),
        ({"validation": "later"}, "validation must be"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ks.InputError, match=message):
        fair(**options).fit(X, Y)
