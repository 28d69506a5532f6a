import copy
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest
from rate_data import QUICK, two_groups

import karush as ks
from karush import ops, rates
from karush.plugins.rates.select.row_draws import ROTATIONS, draw_members
from karush.toolkit.data.hashing import row_hashes

X, Y, GROUPS = two_groups()
LABELS = np.array(["no", "yes"])[Y]
PROBLEM = rates.RateProblem("error()", {"odds": "equalized_odds('g', gap_to_overall=0.001)"})


@cache
def _fitted(name):
    model = ks.MLP(hidden=(6,))
    return rates.fit(model, PROBLEM, X, LABELS, groups=GROUPS, positive="yes", backend=name, steps=500)


@pytest.fixture
def fitted(backend):
    classifier = _fitted(backend.name)
    chances = classifier.decision_probability(X)
    assert np.count_nonzero((chances > 0.05) & (chances < 0.95)) > 10
    return classifier


def test_decisions_do_not_depend_on_order_batch_or_dtype(fitted):
    decided, order = fitted.predict(X), np.random.default_rng(0).permutation(len(X))
    np.testing.assert_array_equal(fitted.predict(X[order]), decided[order])
    for same in (X.astype(np.float32), np.asfortranarray(X), pd.DataFrame(X), X.tolist(), np.where(X == 0, -0.0, X)):
        np.testing.assert_array_equal(fitted.predict(same), decided)
    undecided = np.flatnonzero(fitted.decision_probability(X) % 1)[:40]
    assert [fitted.predict(X[[row]])[0] for row in undecided] == decided[undecided].tolist()
    assert fitted.predict(X[:0]).shape == fitted.decision_probability(X[:0]).shape == (0,)


def test_rows_on_the_threshold_are_decided_the_same_alone(backend):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 200)).astype(np.float32)
    classifier = rates.fit(ks.MLP(hidden=()), rates.RateProblem("error()"), x, x[:, 0] > 0, steps=20, selector="last")
    state = classifier.model.state()
    w, b = state["weight0"][:, 0].astype(float), state["bias0"]
    on_plane = (x - np.outer((x @ w + b) / (w @ w), w)).astype(np.float32)[:60]
    assert classifier.predict(on_plane).tolist() == [classifier.predict(row[None])[0] for row in on_plane]


def test_keys_separate_identical_rows(fitted):
    chances = fitted.decision_probability(X)
    row = np.abs(chances - 0.5).argmin()
    copies = np.repeat(X[[row]], 4000, 0)
    assert len(set(fitted.predict(copies))) == 1
    for keys in (np.arange(4000), [f"id{number}" for number in range(4000)]):
        assert np.mean(fitted.predict(copies, key=keys) == "yes") == pytest.approx(chances[row], abs=0.03)


def test_draws_follow_the_weights_under_any_turn():
    one_hot = (np.arange(2**14)[:, None] >> np.arange(14)) & 1
    hashes, weights = row_hashes(one_hot, np.zeros(len(one_hot), np.uint64)), np.array([0.1, 0.6, 0.3])
    assert len(set(hashes)) == len(hashes)
    for rotation in range(ROTATIONS):
        np.testing.assert_allclose(
            np.bincount(draw_members(hashes, rotation, weights)) / len(hashes), weights, atol=0.015
        )


def test_the_verdict_holds_both_expected_and_drawn_rates(fitted):
    verdict = fitted.evaluate(X, LABELS, groups=pd.DataFrame(GROUPS))
    assert verdict == fitted.verdict
    for outcome, positive in (
        (verdict, fitted.decision_probability(X)),
        (verdict.decisions, fitted.predict(X) == "yes"),
    ):
        gap = abs(positive[(Y == 1) & (GROUPS["g"] == "b")].mean() - positive[Y == 1].mean())
        assert outcome.violations["odds [recall, g=b]"] == pytest.approx(gap - 0.001)
        assert outcome.objective == pytest.approx(np.abs(positive * 1.0 - Y).mean())
        assert outcome.feasible
    assert "odds [fpr, g=a]" in str(verdict)


def test_text_in_a_group_cannot_steer_the_terminal(fitted):
    assert "\x1b" not in str(fitted.evaluate(X, LABELS, groups={"g": np.where(X[:, 2], "\x1b[2J", "a")}))


def test_a_tensor_in_gives_a_tensor_out(backend, fitted):
    chances = fitted.decision_probability(backend.tensor(X))
    assert ops.is_tensor(chances)
    np.testing.assert_array_equal(ops.to_numpy(chances), fitted.decision_probability(X))


def test_reselecting_needs_no_training(fitted):
    last, uniform, best = map(fitted.reselect, ("last", "uniform", "best"))
    assert last.weights[-1] == 1
    assert last.verdict.objective == pytest.approx(fitted.history["objective"][-1])
    assert uniform.verdict.objective == pytest.approx(fitted.history["objective"].mean())
    assert fitted.verdict.objective <= best.verdict.objective
    assert isinstance(best.model, ks.MLP)
    np.testing.assert_array_equal(ops.to_numpy(best.model(X))[:, 0] > 0, best.predict(X) == "yes")
    np.testing.assert_array_equal(best.reselect("shrink").predict(X), fitted.predict(X))
    with pytest.raises(ks.InputError, match="mixes"):
        _ = fitted.model


def test_a_selector_with_bad_weights_is_refused(fitted):
    class Greedy(ks.CandidateSelector):
        def select(self, candidates):
            return np.ones(len(candidates))

    with pytest.raises(ks.InputError, match="sum to 1"):
        fitted.reselect(Greedy())


def test_snapshots_do_not_multiply_the_memory_of_a_prediction(fitted):
    def peak(classifier):
        tracemalloc.start()
        classifier.decision_probability(x), classifier.predict(x)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    x = np.tile(X, (40, 1))
    assert peak(fitted.reselect("uniform")) < 1.5 * peak(fitted.reselect("last"))


def test_a_refit_leaves_the_earlier_classifier_alone(backend):
    model = ks.MLP(hidden=())
    first = rates.fit(model, rates.RateProblem("error()"), X, Y, **QUICK)
    decided = first.predict(X)
    np.testing.assert_array_equal(ops.to_numpy(model(X))[:, 0] > 0, decided)
    rates.fit(model, rates.RateProblem("error()"), X, 1 - Y, **QUICK)
    np.testing.assert_array_equal(first.predict(X), decided)
    assert np.mean((ops.to_numpy(model(X))[:, 0] > 0) == Y) < 0.3


@pytest.mark.parametrize("target", ["torch", "tensorflow"])
def test_a_file_keeps_the_decisions_on_either_backend(fitted, target, tmp_path):
    fitted.save(tmp_path / "model.karush")
    loaded = ks.load(tmp_path / "model.karush", backend=target)
    np.testing.assert_array_equal(loaded.predict(X), fitted.predict(X))
    assert (loaded.verdict, loaded.problem) == (fitted.verdict, fitted.problem)
    assert loaded.evaluate(X, LABELS, groups=GROUPS) == fitted.verdict
    np.testing.assert_array_equal(loaded.history["multipliers"], fitted.history["multipliers"])
    with pytest.raises(ks.InputError, match="cannot reselect"):
        loaded.reselect("last")


def test_a_copy_keeps_the_decisions(fitted):
    np.testing.assert_array_equal(copy.deepcopy(fitted).predict(X), fitted.predict(X))


@pytest.mark.parametrize(
    ("x", "message"), [(X[:, :2], r"shape \(3,\)"), (X[0], r"shape \(3,\)"), (X * [1, np.inf, 1], "row 0, column 1")]
)
def test_bad_rows_are_refused(fitted, x, message):
    with pytest.raises(ks.InputError, match=message):
        fitted.predict(x)


def test_a_frame_is_read_by_its_column_names(tmp_path):
    frame, problem = pd.DataFrame(X, columns=["u", "v", "w"]), rates.RateProblem("error()", ["recall() >= 0.8"])
    turned = frame[["w", "u", "v"]]
    classifier = rates.fit(ks.MLP(hidden=()), problem, frame, Y, validation=(turned, Y), **QUICK)
    assert classifier.validation_verdict.objective == classifier.verdict.objective
    classifier.save(path := tmp_path / "frame.karush")
    np.testing.assert_array_equal(ks.load(path).predict(turned), classifier.predict(X))
    assert classifier.evaluate(turned, Y).objective == classifier.verdict.objective
    with pytest.raises(ks.InputError, match="'v'"):
        classifier.predict(frame.rename(columns={"v": "other"}))


def test_a_verdict_names_the_groups_that_it_could_not_check(fitted):
    is_a = GROUPS["g"] == "a"
    verdict = fitted.evaluate(X[is_a], LABELS[is_a], groups={"g": GROUPS["g"][is_a]})
    assert verdict.unchecked == ("b",)
    assert "Not checked" in str(verdict)
    assert fitted.evaluate(X, LABELS, groups=GROUPS).unchecked == ()
