"""`rates.audit` against scikit-learn, SciPy and the certificates."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import karush as ks
from karush import rates
from karush.plugins.rates.compile.rows import read_rows
from karush.plugins.rates.evaluate.certificate import certify
from karush.plugins.rates.evaluate.evidence import Evidence

PARITY = "demographic_parity('sex', gap_between_groups=0.05)"
METRICS = {
    "recall": metrics.recall_score,
    "precision": metrics.precision_score,
    "f1": metrics.f1_score,
    "accuracy": metrics.accuracy_score,
    "positive_rate": lambda _, decided, sample_weight: np.average(decided, weights=sample_weight),
}


def people(rows=4000, seed=0):
    random = np.random.default_rng(seed)
    y = random.random(rows) < 0.4
    columns = {
        "y": y.astype(int),
        "decided": (random.normal(2.0 * y) > 1).astype(int),
        "sex": random.choice(["F", "M"], rows),
        "age": random.integers(18, 80, rows),
        "balance": random.lognormal(size=rows),
        "weight": random.uniform(0.2, 3, rows),
        "count": random.integers(0, 4, rows),
    }
    return pd.DataFrame(columns)


def figures(result):
    return [(each.value, each.low, each.high, each.rows) for each in result.findings]


@given(seed=st.integers(0, 2**31), name=st.sampled_from(list(METRICS)), weighted=st.booleans(), counted=st.booleans())
def test_rates_equal_scikit_learns(seed, name, weighted, counted):
    frame = people(300, seed)
    weights = frame["weight"] if weighted else None
    counts = frame["count"] if counted else None
    frame["mass"] = (frame["weight"] if weighted else 1) * (frame["count"] if counted else 1)
    rule = {"rule": f"{name}(by='sex') >= 0.5"}
    result = rates.audit(rule, frame["decided"], frame["y"], groups=frame, weights=weights, counts=counts)
    expected = [METRICS[name](own["y"], own["decided"], sample_weight=own["mass"]) for _, own in frame.groupby("sex")]
    assert list(result.rules["rule"].rates.values()) == pytest.approx(expected)
    assert [each.value for each in result.findings] == pytest.approx(expected)


def test_equal_rows_are_separate_evidence():
    decisions = np.repeat([1, 0], [150, 850])
    listed = rates.audit("positive_rate() <= 0.2", decisions)
    exact = stats.binomtest(150, 1000).proportion_ci(0.9)
    assert figures(listed) == [pytest.approx((0.15, exact.low, exact.high, 1000))]
    assert figures(rates.audit("positive_rate() <= 0.2", [1, 0], counts=[150, 850])) == figures(listed)
    assert (listed.status, rates.audit("positive_rate() <= 0.2", [1, 0], weights=[150, 850]).status) == (
        "certified",
        "inconclusive",
    )


@pytest.mark.parametrize(
    "rule", [PARITY, "cost(fp=1, fn='balance', where='age >= 40') <= 0.4", "fnr(weight='balance', by='sex') <= 0.2"]
)
def test_bounds_are_those_of_a_certificate(rule, little_memory):
    frame = people()
    problem = rates.RateProblem("error()", rule)
    result = rates.audit(rule, frame["decided"], frame["y"], groups=frame, weights=frame["weight"])
    data = rates.Dataset(np.arange(2000.0), frame["y"][:2000], frame[:2000], frame["weight"][:2000])
    half = rates.audit(rule, frame["decided"][:2000], data.y, groups=data.groups, weights=data.weights)
    classes = np.array([0, 1])
    compiled = problem.compile(problem.read(lambda *given: read_rows(classes, *given), data, None), classes)
    certificate = certify(Evidence.from_decisions(compiled, frame["decided"].to_numpy()[:2000]), 0.95)
    for ours, theirs in zip(half.findings, certificate.findings, strict=True):
        # The audit knows that a gap is never below 0.
        expected = pytest.approx([theirs.violation, max(theirs.low, -ours.limit), theirs.high], abs=2e-3)
        assert [each - ours.limit for each in (ours.value, ours.low, ours.high)] == expected
    assert all(
        whole.high - whole.low < part.high - part.low
        for whole, part in zip(result.findings, half.findings, strict=True)
    )


def test_blocks_and_streams_give_the_same(request):
    frame = people()
    rules = [PARITY, "cost(fp='balance', where='age >= 40') <= 0.4"]
    whole = figures(rates.audit(rules, frame["decided"], frame["y"], groups=frame))
    parts = (frame[start : start + 700] for start in range(0, len(frame), 700))
    streamed = rates.audit(rules, ((part["decided"], part["y"], part) for part in parts))
    request.getfixturevalue("little_memory")
    np.testing.assert_allclose(figures(streamed), whole)
    np.testing.assert_allclose(figures(rates.audit(rules, frame["decided"], frame["y"], groups=frame)), whole)


def test_memory_is_level():
    def peak(rows):
        decisions = np.arange(rows, dtype=np.uint8) % 2
        groups = {"sex": np.arange(rows, dtype=np.uint8) // 128}
        tracemalloc.start()
        assert rates.audit(PARITY, decisions, groups=groups).rows == rows
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(3_000_000) < 1.2 * peak(300_000)


def test_rows_without_a_label_count_for_the_other_rules():
    frame = people()
    y = frame["y"].where(frame.index < 1000)
    result = rates.audit([PARITY, "recall() >= 0.8"], frame["decided"], y, groups=frame)
    assert [rule.rows for rule in result.rules.values()] == [4000, 1000]
    assert result.findings[0].value == pytest.approx(np.ptp(frame.groupby("sex")["decided"].mean()))
    assert result.findings[1].value == pytest.approx(metrics.recall_score(y[:1000], frame["decided"][:1000]))


def test_a_group_with_no_label_yet_is_inconclusive():
    frame = people()
    result = rates.audit(
        "recall(by='sex') >= 0.5", frame["decided"], frame["y"].where(frame["sex"] == "M"), groups=frame
    )
    assert [(each.status, each.remark) for each in result.findings] == [
        ("inconclusive", "one of its rates has no rows"),
        ("certified", ""),
    ]
    assert rates.audit("recall() >= 0.5", [0, 1], [None, None]).status == "inconclusive"


def test_violated_is_controlled_over_all_rules():
    """By enumeration: the least count that violates one of four rules has a quarter of the level."""
    rules = dict.fromkeys("abcd", "positive_rate() <= 0.3")
    critical = int(stats.binom.isf(0.05 / 4, 200, 0.3)) + 1
    statuses = [rates.audit(rules, [1, 0], counts=[count, 200 - count]).status for count in (critical - 1, critical)]
    assert statuses == ["inconclusive", "violated"]


def test_rates_on_both_sides_and_several_classes():
    frame = people()
    (women, _) = rates.audit("recall(by='sex') >= recall() - 0.05", frame["decided"], frame["y"], groups=frame).findings
    positives = frame[frame["y"] == 1]
    gap = positives["decided"][positives["sex"] == "F"].mean() - positives["decided"].mean()
    assert (women.value, women.limit, women.low < gap < women.high) == (pytest.approx(gap), -0.05, True)
    result = rates.audit("recall(per_class=True) >= 0.5", list("abcab"), list("abccb"))
    assert [each.value for each in result.findings] == [1, 1, 0.5]


@pytest.mark.parametrize(
    ("rule", "arguments", "message"),
    [
        ("recall() >= 0.5", {"decisions": [0, 1]}, "needs labels"),
        ([], {"decisions": [0, 1]}, "at least one rule"),
        ("positive_rate() <= 0.5", {"decisions": []}, "no row"),
        ("positive_rate() <= 0.5", {"decisions": [0, 1], "counts": [0, 0]}, "no row"),
        ("positive_rate() <= 0.5", {"decisions": [0.2, 0.9]}, "look like scores"),
        ("positive_rate() <= 0.5", {"decisions": [0, None]}, "no decision"),
        ("positive_rate() <= 0.5", {"decisions": ["hire", "pass"]}, "Say which is positive"),
        ("positive_rate() <= 0.5", {"decisions": ["hire", "pass"], "positive": "hired"}, "hire"),
        ("error() <= 0.5", {"decisions": [0, 1], "y": ["no", "yes"]}, "Spell both in the same way"),
        ("error() <= 0.5", {"decisions": [0, 1], "y": [0, 1, 1]}, "one value for each"),
        ("error(on='other') <= 0.5", {"decisions": [0, 1], "y": [0, 1]}, "one table"),
        (PARITY, {"decisions": [0, 1]}, "'sex'"),
        ("positive_rate(where={'sex': 'f'}) <= 0.5", {"decisions": [0, 1], "groups": {"sex": ["F", "M"]}}, "'f'"),
        (PARITY, {"decisions": np.zeros(6000), "groups": {"sex": np.arange(6000)}}, "more than 5,000"),
        ("positive_rate() <= 0.5", {"decisions": [0, 1], "period": "month"}, "'month'"),
        ("positive_rate(weight='w') <= 0.5", {"decisions": [0, 1], "groups": {"w": [1, -1]}}, "negative"),
    ],
)
def test_bad_input_names_its_cause(rule, arguments, message):
    with pytest.raises(ks.InputError, match=message):
        rates.audit(rule, **arguments)


@pytest.mark.parametrize("labelled_share_of_denied", [0.0, 0.3])
def test_labels_that_depend_on_the_decision_certify_no_recall(labelled_share_of_denied):
    random = np.random.default_rng(0)
    y = random.random(20_000) < 0.6
    approved = random.random(20_000) < np.where(y, 0.7, 0.2)
    is_labelled = approved | (random.random(20_000) < labelled_share_of_denied)
    rules = {"recall": "recall() >= 0.8", "precision": "precision() >= 0.8", "approvals": "positive_rate() >= 0.4"}
    result = rates.audit(rules, approved, np.where(is_labelled, y, np.nan))
    assert [rule.status for rule in result.rules.values()] == ["inconclusive", "certified", "certified"]
    assert "depends on its decision" in result.findings[0].remark


def test_labels_that_are_late_or_missing_at_random_are_not_selective():
    random = np.random.default_rng(0)
    month = np.repeat([1, 2], 10_000)
    y = random.random(20_000) < np.where(month == 1, 0.8, 0.2)
    approved = random.random(20_000) < np.where(y, 0.9, 0.1)
    is_labelled = random.random(20_000) < np.where(month == 1, 0.9, 0.1)
    labels = np.where(is_labelled, y, np.nan)
    assert (
        rates.audit("recall() >= 0.8", approved, labels, groups={"month": month}, period="month").status == "certified"
    )
