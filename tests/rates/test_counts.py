"""Every rate, against scikit-learn or a NumPy count."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import karush as ks
from karush import ops, rates
from karush.plugins.rates.compile.arithmetic import safe_divide
from karush.plugins.rates.evaluate.verdict import judge


def identity(outputs=1):
    """A model whose scores are its features."""
    model = ks.MLP(hidden=(), inputs=outputs, outputs=outputs).build(dtype="float64")
    return model.load_state({"weight0": np.eye(outputs), "bias0": np.zeros(outputs)})


def counted(expression, scores, y, **data):
    """The value of an objective, from a snapshot's measurement and from a training step, which must agree."""
    bound = rates.RateProblem(minimize=expression).bind(identity(scores.shape[1]), scores, y, **data)
    exact = bound.measure(bound.data).objective
    assert float(bound.evaluate(bound.data).objective) == pytest.approx(exact, abs=1e-9)
    return exact


def sample(seed, classes=2, n=120):
    random = np.random.default_rng(seed)
    y, old = random.integers(classes, size=(2, n))
    scores = random.normal(size=(n, 1 if classes == 2 else classes))
    decided = (scores[:, 0] > 0).astype(int) if classes == 2 else scores.argmax(1)
    groups = {"a": random.choice(["p", "q"], n), "b": random.integers(3, size=n), "old": old}
    return scores, y, decided, groups, random.choice([0, 0.5, 1, 3], n)


def recall_of(y, decided, w, label):
    return metrics.recall_score(y == label, decided == label, sample_weight=w)


def references(label):
    return {
        rates.error: lambda y, d, old, w: 1 - metrics.accuracy_score(y, d, sample_weight=w),
        rates.accuracy: lambda y, d, old, w: metrics.accuracy_score(y, d, sample_weight=w),
        lambda **o: rates.recall(label=label, **o): lambda y, d, old, w: recall_of(y, d, w, label),
        lambda **o: rates.fnr(label=label, **o): lambda y, d, old, w: 1 - recall_of(y, d, w, label),
        lambda **o: rates.tnr(label=label, **o): lambda y, d, old, w: recall_of(y == label, d == label, w, False),
        lambda **o: rates.fpr(label=label, **o): lambda y, d, old, w: 1 - recall_of(y == label, d == label, w, False),
        lambda **o: rates.positive_rate(label=label, **o): lambda y, d, old, w: np.average(d == label, weights=w),
        lambda **o: rates.precision(label=label, **o): lambda y, d, old, w: metrics.precision_score(
            y == label, d == label, sample_weight=w
        ),
        lambda **o: rates.f_score(2, label=label, **o): lambda y, d, old, w: metrics.fbeta_score(
            y == label, d == label, beta=2, sample_weight=w
        ),
        rates.balanced_accuracy: lambda y, d, old, w: metrics.balanced_accuracy_score(y, d, sample_weight=w),
        lambda **o: rates.f1(label=label, **o): lambda y, d, old, w: metrics.f1_score(
            y == label, d == label, sample_weight=w
        ),
        lambda **o: rates.npv(label=label, **o): lambda y, d, old, w: metrics.precision_score(
            y != label, d != label, sample_weight=w
        ),
        lambda **o: rates.specificity(label=label, **o): lambda y, d, old, w: recall_of(
            y == label, d == label, w, False
        ),
        lambda **o: rates.selection_rate(label=label, **o): lambda y, d, old, w: np.average(d == label, weights=w),
        lambda **o: rates.churn("old", **o): lambda y, d, old, w: np.average(d != old, weights=w),
        lambda **o: rates.wins("old", **o): lambda y, d, old, w: np.average((d == y) & (old != y), weights=w),
        lambda **o: rates.losses("old", **o): lambda y, d, old, w: np.average((d != y) & (old == y), weights=w),
    }


@pytest.mark.parametrize("classes", [2, 3])
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), which=st.permutations(range(17)), label=st.integers(0, 1))
def test_every_rate_agrees_with_a_count(backend, classes, seed, which, label):
    scores, y, decided, groups, weights = sample(seed, classes)
    keep = (groups["a"] == "p") & (groups["b"] != 1)
    pairs = list(references(label).items())
    factors = np.random.default_rng(seed).uniform(1, 2, 17)
    total = sum(factors[i] * pairs[i][0](where={"a": "p", "b": [0, 2]}) for i in which)
    wanted = sum(factors[i] * pairs[i][1](y[keep], decided[keep], groups["old"][keep], weights[keep]) for i in which)
    assert counted(total, scores, y, groups=groups, weights=weights) == pytest.approx(wanted, abs=1e-12)


def test_a_score_of_zero_is_a_negative_decision(backend):
    assert counted(rates.positive_rate(), np.array([[0.0], [-0.0], [1e-300], [-1]]), [0, 1, 0, 1]) == 0.25


def test_maxima_reach_over_groups_and_classes(backend):
    scores, y, decided, groups, _ = sample(1, classes=3, n=400)
    cells = [(groups["a"] == a) & (groups["b"] == b) for a in "pq" for b in range(3)]
    errors = [np.mean(y[cell] != decided[cell]) for cell in cells]
    gap = rates.gap_between_groups(rates.error(by=("a", "b")))
    assert counted(gap, scores, y, groups=groups) == pytest.approx(np.ptp(errors))
    furthest = rates.maximum(rates.gap_to_overall(rates.error(by=("a", "b"))))
    assert counted(furthest, scores, y, groups=groups) == pytest.approx(np.abs(errors - np.mean(y != decided)).max())
    worst = -rates.minimum(rates.recall(per_class=True))
    assert counted(worst, scores, y) == pytest.approx(-metrics.recall_score(y, decided, average=None).min())


def test_masks_baselines_and_data_sets_may_be_given_directly(backend):
    scores, y, decided, groups, _ = sample(2)
    mask, other = groups["b"] == 0, np.array([[1.0], [2.0], [-1.0], [3.0]])
    total = rates.churn(groups["old"], where=mask) + 10 * rates.positive_rate(on=rates.Dataset(other))
    assert counted(total, scores, y) == pytest.approx(np.mean((decided != groups["old"])[mask]) + 7.5)


@pytest.mark.parametrize(
    ("term", "reference"), [(rates.roc_auc, metrics.roc_auc_score), (rates.pr_auc, metrics.average_precision_score)]
)
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_aucs_agree_with_scikit_learn_on_tied_scores(backend, term, reference, seed):
    scores, y, _, _, weights = sample(seed)
    bound = rates.RateProblem(maximize=term()).bind(identity(), scores.round(1), y, weights=weights)
    assert -bound.measure(bound.data).objective == pytest.approx(
        reference(y, scores.round(1)[:, 0], sample_weight=weights)
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_cross_entropy_agrees_with_scikit_learn(backend, classes):
    scores, y, _, _, weights = sample(3, classes)
    chances = ops.sigmoid(scores[:, 0]) if classes == 2 else ops.softmax(scores)
    wanted = metrics.log_loss(y, chances, sample_weight=weights)
    assert counted(rates.cross_entropy(), scores, y, weights=weights) == pytest.approx(wanted)


def test_a_rare_positive_with_tiny_weights_gets_its_exact_rate(backend):
    y, scores = np.arange(10_000) == 7, np.where(np.arange(10_000) < 10, 1.0, -1.0)[:, None]
    assert counted(rates.recall(), scores, y, weights=np.full(10_000, 1e-4)) == pytest.approx(1, abs=1e-12)


def test_minibatch_violations_are_unbiased_when_a_group_is_absent(backend):
    scores, y, _, _, weights = sample(4, n=96)
    y[:2], scores[:2], weights = 1, [[1], [-1]], weights + 1
    problem = rates.RateProblem(rates.error(), [rates.recall(where=np.arange(96) < 2) >= rates.recall()])
    bound = problem.bind(identity(), scores, y, weights=weights)
    batches = bound.batches(8)
    estimates = [float(bound.evaluate(next(batches)).violations[0]) for _ in range(12)]
    assert np.mean(estimates) == pytest.approx(bound.measure(bound.data).violations[0])


@pytest.mark.parametrize(
    "column",
    [
        [1, 1, None, None, 2.5, 2.5],
        np.array([1, 1, np.nan, np.nan, 2.5, 2.5]),
        pd.Series([1, 1, pd.NA, None, 2.5], dtype="Float64").repeat([1, 1, 1, 1, 2]),
        pd.Categorical([1, 1, None, None, 2.5, 2.5]),
        np.array([1, 1.0, float("nan"), None, 2.5, 2.5], object),
    ],
)
def test_missing_and_numeric_group_values_form_groups(backend, column):
    problem = rates.RateProblem(rates.error(), {"rate": rates.positive_rate(by="g") <= 0})
    bound = problem.bind(identity(), np.array([1.0, 1, 1, -1, -1, -1]), [0, 1] * 3, groups={"g": column})
    found = dict(zip(bound.constraints, bound.measure(bound.data).violations, strict=True))
    assert found == {"rate [g=1]": 1, "rate [g=2.5]": 0, "rate [g=None]": 0.5}


def verdict_of(constraints, scores, y, **data):
    compiled = rates.RateProblem(rates.error(), constraints).bind(identity(), scores, y, **data).compiled
    table = compiled.cells.table(compiled.rows.x[:, 0] > 0)
    return judge(compiled, np.array([table, table]), np.zeros(0), "", 1)


def test_the_three_kinds_of_closeness_differ(backend):
    scores, groups = np.array([[1.0]] * 6 + [[-1.0]] * 4 + [[1.0]] * 3 + [[-1.0]] * 7), {"g": [0] * 10 + [1] * 10}
    constraints = {
        "overall": rates.demographic_parity("g", gap_to_overall=0.1),
        "between": rates.demographic_parity("g", gap_between_groups=0.1),
        "ratio": rates.demographic_parity("g", ratio=0.8),
        "band": rates.between(rates.positive_rate(), 0.5, 0.6),
    }
    wanted = {"overall [g=0]": 0.05, "overall [g=1]": 0.05, "between": 0.2, "ratio": 0.3}
    wanted |= {"band [low]": 0.05, "band [high]": -0.15}
    assert verdict_of(constraints, scores, [0, 1] * 10, groups=groups).violations == pytest.approx(wanted)


def test_a_count_of_two_is_the_row_twice(backend):
    scores, y, _, groups, _ = sample(5)
    weights = np.random.default_rng(0).integers(3, size=len(y))
    copies, constraints = np.repeat(np.arange(len(y)), weights), [rates.recall(by="a") >= 0.5, rates.f_score() >= 0.5]
    weighted = verdict_of(constraints, scores, y, groups=groups, counts=weights)
    assert weighted == verdict_of(constraints, scores[copies], y[copies], groups={"a": groups["a"][copies]})


def test_a_precision_mixes_as_a_ratio_of_expected_counts(backend):
    scores, y, *_ = sample(6)
    bound = rates.RateProblem(maximize=rates.precision()).bind(model := identity(), scores, y)
    measurements = []
    for shift in (-1.5, 1.5):
        model.load_state({"bias0": np.array([shift])})
        measurements.append(bound.measure(bound.data))
    chances = ((scores[:, 0] > 1.5) * 1.0 + (scores[:, 0] > -1.5)) / 2
    candidates = bound.candidates(measurements)
    assert -candidates.mix(np.array([0.5, 0.5]))[0] == pytest.approx(chances @ y / chances.sum())
    assert -candidates.objectives == pytest.approx(safe_divide(candidates.numerators, candidates.denominators)[:, 0])


def test_data_sets_that_share_their_features_stay_apart(backend):
    scores = np.array([-2.0, -1.0, 1.0, 2.0])
    y = np.array([0, 0, 1, 1])
    data_sets = [
        rates.Dataset(scores, y),
        rates.Dataset(scores, 1 - y),
        rates.Dataset(scores, [1, 0, 0, 1]),
        rates.Dataset(scores, [1, 0, 0, 1], weights=[1, 1, 1, 3]),
        rates.Dataset(scores, [1, 0, 0, 1], counts=[3, 1, 1, 1]),
    ]
    constraints = [rates.recall(on=each) >= 0 for each in data_sets]
    for first in ("a", "b"):
        grouped = rates.Dataset(scores, np.ones(4), {"site": [first, "b", "a", "b"]})
        constraints.append(rates.recall(on=grouped, where={"site": "a"}) >= 0)
    bound = rates.RateProblem("error()", constraints).bind(identity(), scores, y)
    recalls = -bound.measure(bound.data).violations
    assert recalls == pytest.approx([1, 0, 0.5, 0.75, 0.25, 0.5, 1])
