import attrs
import numpy as np
import pandas as pd
import pytest
from rate_data import QUICK, two_groups
from sklearn import metrics

import karush as ks
from karush import ops, rates

X, Y, GROUPS = two_groups()
IS_B = GROUPS["g"] == "b"
PARITY = rates.RateProblem("error()", {"parity": "demographic_parity('g', gap_between_groups=0.05)"})


def fit(problem=PARITY, x=X, y=Y, model=None, **options):
    problem = rates.RateProblem("error()", problem) if isinstance(problem, list) else problem
    return rates.fit(model or ks.MLP(hidden=()), problem, x, y, **{"groups": GROUPS, **QUICK, **options})


def gap(decided, is_b=IS_B):
    return abs(decided[is_b].mean() - decided[~is_b].mean())


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "lagrangian", "surrogate": "hinge"},
        {"solver": "augmented_lagrangian", "surrogate": "sigmoid"},
        {"solver": ks.create("solver", "proxy_lagrangian", regret="external"), "multiplier_optimizer": "adam"},
        {"solver": ks.create("solver", "proxy_lagrangian", update="additive"), "batch_size": 200},
    ],
    ids=["lagrangian", "augmented", "external", "additive"],
)
def test_each_solver_closes_the_gap_at_a_small_cost(backend, options):
    decided = fit(steps=500, **options).predict(X)
    assert gap(decided) <= 0.05 + 1e-9
    assert np.mean(decided != Y) < 0.26


def test_the_eighty_percent_rule(backend):
    decided = fit(["positive_rate(where={'g': 'b'}) / positive_rate(where={'g': 'a'}) >= 0.8"]).predict(X)
    assert 0.8 <= decided[IS_B].mean() / decided[~IS_B].mean() < 0.85


def test_between_keeps_both_bounds(backend):
    for low, high in ((0.1, 0.12), (0.7, 0.72)):
        assert low <= fit([rates.between(rates.positive_rate(), low, high)]).predict(X).mean() <= high


def test_a_constraint_on_an_unlabelled_data_set(backend):
    shifted = rates.Dataset(X[:400] + 1)
    classifier = fit(["positive_rate(on='web') <= 0.5"], datasets={"web": shifted})
    free = fit([])
    assert classifier.predict(shifted.x).mean() <= 0.5 < free.predict(shifted.x).mean()
    assert classifier.verdict.objective < free.verdict.objective + 0.005
    with pytest.raises(ks.InputError, match="data set 'web'"):
        classifier.evaluate(X, Y)
    with pytest.raises(ks.InputError, match="needs labels"):
        fit(["recall(on='web') >= 0.5"], datasets={"web": shifted})


def test_a_mask_describes_only_the_training_rows(backend):
    classifier = fit([rates.recall(where=IS_B) >= 0.8])
    assert classifier.evaluate(X, Y) == classifier.verdict
    with pytest.raises(ks.InputError, match="group column 'mask_"):
        classifier.evaluate(X[::-1], Y[::-1])


@pytest.mark.parametrize(
    ("term", "score"), [(rates.roc_auc, metrics.roc_auc_score), (rates.pr_auc, metrics.average_precision_score)]
)
def test_an_auc_objective_finds_the_true_ranking(backend, term, score):
    classifier = fit(rates.RateProblem(maximize=term()))
    assert classifier.verdict.objective == pytest.approx(score(Y, ops.to_numpy(classifier.model(X))[:, 0]), abs=1e-5)
    assert classifier.verdict.objective >= score(Y, X @ [1.5, 1, -1.5]) - 1e-3
    assert np.mean(classifier.predict(X) != Y) < 0.25


def test_the_f_score_beats_every_threshold_on_the_true_scores(backend):
    best = max(metrics.f1_score(Y, cut < X @ [1.5, 1, -1.5]) for cut in np.linspace(-1.5, 1, 26))
    assert metrics.f1_score(Y, fit(rates.RateProblem(maximize=rates.f_score())).predict(X)) >= best - 0.003


def test_any_loss_can_be_the_objective(backend):
    def squared(scores, labels):
        return ops.square(scores - (2 * labels - 1))

    classifier = fit(rates.RateProblem(squared), steps=400)
    design = np.column_stack([X, np.ones(len(X))])
    assert classifier.verdict.objective == pytest.approx(np.linalg.lstsq(design, 2 * Y - 1)[1][0] / len(X), abs=1e-3)


def test_a_module_may_bring_its_own_loss_and_statistics(backend):
    class Centred(ks.DifferentiableModel):
        def __init__(self):
            self.linear = ks.MLP(hidden=())
            self.add_buffer("centre", np.zeros(3))

        def prepare(self, x, y):
            self.load_state({"centre": x.mean(0)})

        def __call__(self, x):
            return self.linear(x - self.read("centre", x))[:, 0]

        def loss(self, x, y):
            return ops.mean(ops.softplus((1 - 2 * y) * self(x)))

    problem = rates.RateProblem(rates.model_loss(), ["recall(by='g') >= 0.7"])
    classifier = fit(problem, X + 100, model=Centred(), steps=600)
    assert metrics.recall_score(Y[IS_B], classifier.predict(X + 100)[IS_B]) >= 0.7
    assert classifier.verdict.objective < 0.5


@pytest.mark.parametrize(
    ("labels", "positive"), [((1, 2), 2), ((-1, 1), None), (("yes", "no"), "no"), ((False, True), None), ((1, 0), 0)]
)
def test_any_two_labels_work(backend, labels, positive):
    y = pd.Series(np.array(labels)[Y])
    decided = fit(["fpr() <= 0.05"], y=y, positive=positive, steps=60).predict(X)
    assert set(decided) == set(labels)
    assert 0.03 < np.mean(decided[Y == 0] == labels[1]) <= 0.05


def test_a_model_with_no_output_bias_gets_a_shift_of_its_own(backend):
    class Through(ks.Module):
        def __init__(self):
            self.add_parameter("weight", np.zeros((3, 1)))

        def __call__(self, x):
            return ops.matmul(x, self.read("weight", x))

    classifier = fit(["recall() >= 0.97"], X * [1, 1, 0], model=Through(), steps=50)
    assert metrics.recall_score(Y, classifier.predict(X * [1, 1, 0])) >= 0.97
    assert min(classifier.shifts) > 0
    assert classifier.reselect("best").shifts == [0]


def test_an_auc_under_parity_is_not_met_by_a_constant(backend):
    classifier = fit(rates.RateProblem(maximize="roc_auc()", subject_to=PARITY.subject_to), steps=600)
    assert gap(classifier.predict(X)) <= 0.05 + 1e-9
    assert np.mean(classifier.predict(X) != Y) < 0.3


def test_training_goes_on_when_most_batches_lack_a_group(backend):
    rare = np.isin(np.arange(len(Y)), np.flatnonzero(IS_B & (Y == 1))[:10])
    classifier = fit([rates.recall(where=rare) >= 0.9], batch_size=16, steps=600)
    assert classifier.predict(X)[rare].mean() >= 0.9
    assert np.isfinite(classifier.history["multipliers"]).all()
    assert classifier.verdict.objective < 0.4


def test_constraints_that_cannot_hold_are_named(backend):
    constraints = {"catch": "recall() >= 0.99", "spare": "fpr() <= 0.01", "easy": "positive_rate() >= 0.01"}
    with pytest.raises(ks.InfeasibleError, match=r"'catch'.*'spare'") as caught:
        fit(rates.RateProblem("error()", constraints))
    closest = caught.value.classifier.verdict
    assert caught.value.constraints == ("catch", "spare")
    assert not closest.feasible
    assert max(closest.violations.values()) < 0.22
    assert "FAILS" in str(closest)


def test_a_precision_is_not_met_by_deciding_nothing(backend):
    classifier = fit(["precision() >= 0.9"], np.ones_like(X), on_infeasible="keep", steps=50)
    assert not classifier.verdict.feasible


def test_a_constant_classifier_is_called_one(backend):
    verdict = fit(["recall() >= 1"], np.ones_like(X), steps=50).verdict
    assert verdict.constant
    assert "constant" in str(verdict)


def test_with_validation_rows_the_selector_follows_them(backend):
    x, y, groups = two_groups(seed=1)
    classifier = fit(validation=(x, y, groups), steps=500)
    assert gap(classifier.predict(X)) <= 0.05
    assert gap(classifier.predict(x), groups["g"] == "b") <= 0.05
    assert classifier.validation_verdict == classifier.evaluate(x, y, groups=groups)
    assert classifier.candidates.mix(classifier.weights)[0] == pytest.approx(classifier.validation_verdict.objective)


def test_the_multipliers_follow_the_validation_rows(backend):
    """The constraint is slack on the training rows, and can never hold on the others."""
    options = {"solver": "lagrangian", "on_infeasible": "keep", "steps": 100}
    held = (np.zeros((4, 3)), [0, 1, 0, 1])
    slack, pressed = (fit(["recall() - fpr() >= 0.1"], validation=rows, **options) for rows in (None, held))
    assert slack.history["multipliers"][-1, 0] < 0.01 < 0.2 < pressed.history["multipliers"][-1, 0]


def test_a_seed_fixes_the_fit(backend):
    first, again, other = (fit(model=ks.MLP(hidden=(4,)), seed=seed, batch_size=100, steps=60) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.predict(X), again.predict(X))
    np.testing.assert_array_equal(first.history["objective"], again.history["objective"])
    assert (first.history["objective"] != other.history["objective"]).any()


def test_a_frontier_rises_as_the_bound_tightens(backend, tmp_path):
    def problem(bound):
        return rates.RateProblem("error()", [rates.recall() >= bound, rates.fpr() <= 0.8])

    model = ks.MLP(hidden=())
    frontier = rates.frontier(model, problem, X, Y, bounds=[0.8, 0.95, 1.01], **QUICK)
    assert frontier.feasible.tolist() == [True, True, False]
    assert frontier.objectives[0] < frontier.objectives[1]
    assert model.inputs is None
    line = frontier.plot(tmp_path / "frontier.png", label="$recall").axes[0].lines[0]
    np.testing.assert_array_equal(line.get_ydata(), frontier.objectives[:2])
    assert (tmp_path / "frontier.png").read_bytes().startswith(b"\x89PNG")


def test_a_few_hundred_groups(backend):
    x, y, _ = two_groups(12_000)
    group = np.arange(len(y)) % 300
    decided = fit(["recall(by='id') >= 0.5"], x, y, groups={"id": group}).predict(x)
    assert (np.bincount(group, decided * y) / np.bincount(group, y)).min() >= 0.5
    assert np.mean(decided != y) < 0.3


def test_a_solver_of_ones_own_gets_tensors(backend):
    @attrs.frozen
    class Fixed(ks.IterativeSolver):
        def init(self, problem):
            return {"weights": ops.ones((2,), problem.variables[0])}

        def step(self, state, evaluation):
            assert ops.is_tensor(evaluation.violations)
            return evaluation.loss(state["weights"]), state

    assert fit(["recall() >= 0.9"], solver=Fixed(), selector="last").verdict.violations["recall() >= 0.9"] < 0


def with_nan(array, *place):
    array = array.astype(float)
    array[place] = np.nan
    return array


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": Y + 1}, "positive="),
        ({"y": Y + 1, "positive": 3}, "positive label 3"),
        ({"y": np.zeros_like(Y)}, "distinct labels"),
        ({"y": X[:, 0]}, "distinct labels"),
        ({"y": Y[1:]}, "each of the 1500 rows"),
        ({"y": with_nan(Y, 5)}, "missing value at row 5"),
        ({"y": np.arange(1500) % 3}, "label= or per_class"),
        ({"y": np.arange(1500) % 3, "problem": []}, r"MLP\(outputs=3\)"),
        ({"x": with_nan(X, 7, 2)}, "row 7, column 2"),
        ({"x": X * 1e300}, "score for row"),
        ({"x": np.full((1500, 2), "a")}, "must hold numbers"),
        ({"weights": with_nan(Y, 9)}, "row 9"),
        ({"weights": -Y}, "not negative"),
        ({"weights": 0 * Y}, "no row with a weight"),
        ({"groups": {"G": IS_B}}, "Did you mean 'G'"),
        ({"groups": IS_B}, "dict of named columns"),
        ({"groups": {"g": IS_B[1:]}}, "column 'g' needs one value"),
        ({"problem": ["recall(where={'g': 'B'}) >= 0.5"]}, "Did you mean 'b'"),
        ({"problem": ["recall(by='g') >= 0.5"], "y": Y * ~IS_B}, r"\{'g': 'b'\}.* no positive row"),
        ({"problem": ["recall(by='g') >= 0.5"], "weights": 1 - Y * IS_B}, r"\{'g': 'b'\}.* no positive row"),
        ({"problem": ["churn('g') <= 0.5"]}, "must hold decisions"),
        ({"problem": ["maximum(recall(), tnr()) >= 0.5"]}, "cannot be trained"),
        ({"problem": ["recall() / fpr() + error() <= 3"]}, "compared with a number"),
        ({"problem": ["recall() / (fpr() - 0.5) <= 3"]}, "could be negative"),
        ({"problem": rates.RateProblem("error(by='g')")}, "inside maximum"),
        ({"problem": rates.RateProblem("roc_auc()")}, "higher AUC"),
        ({"problem": rates.RateProblem("model_loss()")}, "method loss"),
        ({"model": "mlp"}, "a model must be"),
        ({"solver": "lagrangain"}, "Did you mean 'lagrangian'"),
        ({"solver": "gradient"}, "does not support"),
        ({"multiplier_optimizer": 0.1}, "multipliers' optimizer"),
        ({"on_infeasible": "kep"}, "Did you mean 'keep'"),
        ({"steps": 0}, "steps must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"validation": 1.5}, "between 0 and 1"),
        ({"validation": (X, Y * ~IS_B, GROUPS), "problem": ["recall(by='g') >= 0.5"]}, "validation rows"),
        ({"confidence": 95}, "such as 0.95"),
        ({"confidence": 0.95, "counts": Y + 0.5}, "whole number"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_bad_input_is_named(backend, options, message):
    with pytest.raises(ks.InputError, match=message):
        fit(**options)


def test_too_many_groups_get_a_quick_refusal(backend):
    x, y, _ = two_groups(6000)
    with pytest.raises(ks.InputError, match="6,000 groups"):
        fit(["error(by='id') <= 0.5"], x, y, groups={"id": np.arange(6000)})


def test_room_is_not_given_away_for_nothing():
    is_positive = X[:, 0] > 0
    x = X[:, :1] + np.where(is_positive, 0.2, -0.2)[:, None]
    classifier = fit(rates.RateProblem("fpr()", ["recall() >= 0.6"]), x, is_positive)
    np.testing.assert_array_equal(classifier.predict(x), is_positive)


def test_few_distinct_rows_decide_no_worse_than_one_threshold():
    scores = np.repeat([0.0, 1, 2, 3], 100)
    y = np.arange(400) % 100 < np.repeat([5, 20, 50, 90], 100)
    problem = rates.RateProblem("fpr()", ["recall() >= 0.9"])
    classifier = fit(problem, scores, y)
    np.testing.assert_array_equal(classifier.predict(scores), scores > 0)
    assert classifier.verdict.objective == pytest.approx(classifier.verdict.decisions.objective)
    with pytest.raises(ks.InfeasibleError, match="key="):
        fit(["between(positive_rate(), 0.35, 0.4)"], scores, y)


def test_a_precision_floor_for_each_digit():
    from sklearn.datasets import load_digits

    x, y = (part[:600] for part in load_digits(return_X_y=True))
    problem = rates.RateProblem("error()", ["precision(per_class=True) >= 0.98"])
    decided = rates.fit(ks.MLP(hidden=(), outputs=10), problem, x, y, steps=300).predict(x)
    assert metrics.precision_score(y, decided, average=None).min() >= 0.98


def test_the_multipliers_find_their_level_in_a_short_fit():
    problem = rates.RateProblem("fpr()", ["recall() >= 0.9"])
    assert abs(fit(problem, steps=100).history["violations"][-1, 0]) < 0.1


def test_margins_wider_than_a_gap_still_leave_room():
    x, y, groups = two_groups(3000)
    with pytest.warns(UserWarning, match="too few rows"):
        classifier = fit(["equal_opportunity('g', gap_between_groups=0.05)"], x, y, groups=groups, confidence=0.95)
    assert classifier.candidates.mix(classifier.weights)[1].max() < -0.02
