"""`karush predict --details` names the columns that truly drive each decision, for every kind of model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier

import karush as ks
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor

VERSION_1 = Path(__file__).parents[1] / "files" / "version-1"
CAP = "positive_rate() <= 0.4"
PROBES = pd.DataFrame(
    {"debt": [2.0, -2.0, 0.0], "noise": 0.0, "town": "Bath", "record": ["clean", "clean", "arrears"], "sex": "F"}
)


def loans(rows=1200):
    """The label follows the debt and a rare bad record, and no other column."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "debt": random.normal(size=rows),
            "noise": random.normal(size=rows),
            "town": random.choice(["Bath", "York"], rows, p=[0.8, 0.2]),
            "record": random.choice(["clean", "arrears"], rows, p=[0.85, 0.15]),
            "sex": random.choice(["F", "M"], rows),
        }
    )
    return frame, -2 * frame["debt"] - 4 * (frame["record"] == "arrears") + random.logistic(size=rows) / 2


@pytest.fixture
def details(command, tmp_path):
    def run(model, frame):
        model.save(tmp_path / "model.karush")
        frame.to_csv(tmp_path / "in.csv", index=False)
        files = tmp_path / "model.karush", tmp_path / "in.csv", "--output", tmp_path / "out.csv"
        result = command("predict", *files, "--details")
        assert (result.code, result.err) == (0, "")
        return pd.read_csv(tmp_path / "out.csv")

    return run


def check_reasons(found):
    assert list(found["reason 1"]) == ["debt", "debt", "record"]
    assert np.sign(found["reason 1 effect"]).tolist() == [-1, 1, -1]


@pytest.mark.parametrize("options", [{"model": "trees"}, {"model": "linear"}, {"hidden": (8,), "steps": 150}])
def test_a_classifier_gives_its_score_and_the_true_reasons(details, options):
    frame, amount = loans()
    model = ConstrainedClassifier(subject_to=[CAP], **options).fit(frame, amount > 0)
    check_reasons(details(model, PROBES))
    found = details(model, frame[:200])
    assert ((found["decision_score"] > 0) == found["prediction"]).all()
    contributions = model.explain(frame)
    np.testing.assert_allclose(contributions[:200].sum(axis=1), found["decision_score"], atol=1e-5)
    by_size = np.sort(contributions[:200].iloc[:, :-1].abs(), axis=1)[:, ::-1]
    np.testing.assert_allclose(found.filter(like="effect").abs().fillna(0), by_size[:, :3], atol=1e-5)
    # No column is charged with a part of the intercept.
    assert abs(contributions["town"].mean()) < 0.05 * contributions["debt"].abs().mean()


def test_a_scikit_learn_classifier_of_a_job_has_reasons(command, details, tmp_path):
    frame, amount = loans()
    frame.assign(repaid=amount > 0).to_csv(tmp_path / "loans.csv", index=False)
    model = 'kind = "constrained"\nestimator = { name = "RandomForestClassifier", n_estimators = 10, max_depth = 4 }'
    (tmp_path / "job.toml").write_text(f'[data]\ntrain = "loans.csv"\ntarget = "repaid"\n[model]\n{model}')
    assert command("fit", tmp_path / "job.toml").code == 0
    check_reasons(details(ks.load(tmp_path / "job.karush"), PROBES))


def test_a_scikit_learn_estimator_is_probed():
    frame, amount = loans()
    forest = RandomForestClassifier(10, min_samples_leaf=10, random_state=0)
    check_reasons(ConstrainedClassifier(subject_to=[CAP], estimator=forest).fit(frame, amount > 0).reason_codes(PROBES))


@pytest.mark.parametrize("kind", [DIGLMClassifier, DIGLMRegressor])
def test_a_diglm_gives_the_true_reasons(details, kind):
    frame, amount = loans()
    model = kind(layers=1, hidden=(8,), steps=60).fit(frame, amount > 0 if kind is DIGLMClassifier else amount)
    check_reasons(details(model, PROBES))
    mean = model.predict_proba(PROBES)[:, 1] if kind is DIGLMClassifier else model.predict(PROBES)
    np.testing.assert_allclose(model.explain(PROBES).sum(axis=1), mean, atol=1e-5)


def test_a_threshold_for_each_group_shows_as_that_column(details):
    frame, amount = loans()
    frame["debt"] += 2.0 * (frame["sex"] == "F")
    parity = "demographic_parity('sex', gap_between_groups=0.03)"
    model = ConstrainedClassifier(subject_to=[parity], model="linear", solver="thresholds").fit(frame, amount > 0)
    twins = pd.concat([PROBES[2:], PROBES[2:].assign(sex="M")])
    contributions = model.explain(twins)
    difference = np.diff(model.decision_function(twins))
    assert difference < -0.5
    assert np.diff(contributions["sex"]) == pytest.approx(difference)
    assert np.diff(contributions["(intercept)"]) == pytest.approx(0)
    assert "sex" in details(model, twins).filter(regex=r"reason \d$").to_numpy()


def test_several_classes_get_the_reasons_of_the_winner(details):
    frame, amount = loans()
    model = ConstrainedClassifier(model="linear").fit(frame, np.digitize(amount, [-1, 1]))
    found = details(model, PROBES)
    assert (found["prediction"].tolist(), found["reason 1"].tolist()) == ([0, 2, 0], ["debt", "debt", "record"])
    assert (found["reason 1 effect"] > 0).all()


def test_a_mixture_of_networks_is_explained_by_the_member_that_decides_each_row():
    frame, amount = loans()
    options = {"selector": "shrink", "assurance": None, "steps": 100}
    model = ConstrainedClassifier(subject_to=["positive_rate() <= 0.2"], **options).fit(frame, amount > 0)
    assert len(model.model_.members) > 1
    contributions = model.explain(frame)
    np.testing.assert_allclose(contributions.sum(axis=1), model.decision_function(frame), atol=1e-4)
    # Each member is linear, so a level has one contribution for each.
    assert contributions["record"].round(3).nunique() <= 2 * len(model.model_.members)


@pytest.mark.parametrize("name", ["constrained_classifier", "diglm_classifier", "diglm_regressor"])
def test_a_version_1_file_has_reasons_too(command, name, tmp_path):
    files = VERSION_1 / f"{name}.karush", VERSION_1 / "rows.csv", "--output", tmp_path / "out.csv"
    assert command("predict", *files, "--details").code == 0
    reasons = pd.read_csv(tmp_path / "out.csv")["reason 1"]
    assert set(reasons) <= set(ks.load(files[0]).feature_names_in_)
    assert reasons.nunique() > 1
