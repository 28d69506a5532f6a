"""scikit-learn classifiers by name: their arrays score as they do, and a job can choose and save one."""

import numpy as np
import pytest
from people import people
from sklearn import ensemble, linear_model, neural_network, svm, tree

import karush as ks

RANDOM = np.random.default_rng(0)
# Whole numbers from 0 are their own bins, so scikit-learn's trees see the same table on both sides.
X = RANDOM.integers(0, 8, (400, 3)).astype(float)
SIGNAL = X[:, 0] - X[:, 1] + RANDOM.normal(size=len(X))
WEIGHTS = RANDOM.permutation(np.linspace(0.5, 1.5, len(X)))
CASES = [
    (linear_model.LogisticRegression, {"C": 0.1}),
    (svm.LinearSVC, {"fit_intercept": False}),
    (neural_network.MLPClassifier, {"hidden_layer_sizes": [4, 3], "max_iter": 5, "activation": "tanh"}),
    (tree.DecisionTreeClassifier, {"min_samples_leaf": 9}),
    (ensemble.RandomForestClassifier, {"min_samples_leaf": 5, "n_estimators": 4}),
    (ensemble.ExtraTreesClassifier, {"min_samples_leaf": 5, "n_estimators": 4, "max_leaf_nodes": 9}),
    (ensemble.GradientBoostingClassifier, {"min_samples_leaf": 5, "n_estimators": 4}),
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("cuts", [[1], [-2, 2]], ids=["two classes", "three"])
@pytest.mark.parametrize(("kind", "options"), CASES, ids=[kind.__name__ for kind, _ in CASES])
def test_the_saved_arrays_score_as_scikit_learn_does(kind, options, cuts, tmp_path):
    y = np.digitize(SIGNAL, cuts)
    model = ks.ScikitLearnModel(kind.__name__, options)
    model.fit_classifier(X, y, classes=len(cuts) + 1, weights=WEIGHTS, seed=3).save(tmp_path / "model.karush")
    scores = ks.load(tmp_path / "model.karush").scores(X)
    own = kind(**options, random_state=3).fit(X, y, sample_weight=WEIGHTS / WEIGHTS.mean())
    if kind is svm.LinearSVC:
        np.testing.assert_allclose(scores, own.decision_function(X), atol=1e-9)
        return
    odds = np.exp(np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores)
    np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), own.predict_proba(X), atol=3e-4)


def test_a_tree_with_a_cycle_is_refused():
    model = ks.ScikitLearnModel("DecisionTreeClassifier")
    record = model.fit_classifier(X, (SIGNAL > 0).astype(int), classes=2, weights=WEIGHTS, seed=0).to_record()
    record["fitted"]["stored"]["children"][1] = 0
    with pytest.raises(ks.InputError, match="damaged"):
        ks.ScikitLearnModel.from_record(record)


def run_job(command, folder, lines):
    people(600).drop(columns="id").to_csv(folder / "train.csv", index=False)
    rule = "demographic_parity('sex', gap_between_groups=0.15)"
    model = f'[model]\nkind="constrained"\npositive="yes"\nsubject_to=["{rule}"]\n{lines}'
    (folder / "job.toml").write_text(f'[data]\ntrain="train.csv"\ntarget="hired"\n{model}')
    return command("fit", folder / "job.toml")


def test_a_job_names_a_forest_whose_file_predicts_with_no_group(command, tmp_path):
    result = run_job(command, tmp_path, 'estimator={name="RandomForestClassifier", n_estimators=10}')
    assert result.code == 0, result.err
    assert "RandomForestClassifier" in result.out
    fresh = people(1000, seed=1)
    fresh.drop(columns="sex").to_csv(tmp_path / "new.csv", index=False)
    assert ks.load(tmp_path / "job.karush").score(fresh.drop(columns="sex"), fresh["hired"]) > 0.72
    predicted = command("predict", tmp_path / "job.karush", tmp_path / "new.csv", "--details")
    assert predicted.code == 0, predicted.err


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('estimator={name="sklearn.svm.SVC"}', "Unknown scikit-learn classifier"),
        ('estimator={name="LogisticRegression", Cs=1}', "Did you mean 'C'"),
        ('estimator={name="LogisticRegression", C=-1}', "'C' parameter"),
        ('estimator={name="DecisionTreeClassifier", min_samples_leaf=1}', "min_samples_leaf"),
        ('estimator={name="LogisticRegression"}\nmodel="trees"', "only one"),
        ("estimator=3", "estimator must be"),
    ],
)
def test_a_mistake_in_a_jobs_estimator_is_named(lines, message, command, tmp_path):
    result = run_job(command, tmp_path, lines)
    assert (result.code, message in result.err) == (2, True), result.err
