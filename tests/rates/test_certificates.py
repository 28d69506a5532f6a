import warnings

import numpy as np
import pytest
from rate_data import QUICK
from scipy import stats

import karush as ks
from karush import rates

CUT = 0.25


def draw(n, seed):
    """Half of the rows are positive. A score is normal around 1 for those, and around -1 for the others."""
    random = np.random.default_rng(seed)
    y = random.random(n) < 0.5
    return random.normal(2.0 * y - 1), y, {"g": random.choice(["a", "b", "c"], n, p=[0.6, 0.3, 0.1])}


def fixed_classifier(constraints):
    """Decides `score > CUT`, whose true rates are known."""
    x, y, groups = np.repeat([CUT - 1, CUT + 1], 3), np.repeat([False, True], 3), {"g": list("abcabc")}
    options = {"solver": ks.create("solver", "thresholds", by=()), "on_infeasible": "keep"}
    classifier = rates.fit(None, rates.RateProblem("error()"), x, y, **options)
    assert classifier.model == {(): CUT}
    record = classifier.to_record()
    problem = rates.RateProblem("error()", constraints)
    known = rates.fit(None, problem, x, y, groups=groups, **options).to_record()["provenance"]
    return rates.Classifier.from_record({**record, "problem": problem.to_record(), "provenance": known})


RECALL, FPR = stats.norm.sf(CUT - 1), stats.norm.sf(CUT + 1)
PRECISION = RECALL / (RECALL + FPR)
F1 = 2 * PRECISION * RECALL / (PRECISION + RECALL)


@pytest.mark.parametrize("truly_holds", [False, True])
@pytest.mark.parametrize("count", [1, 4])
def test_certificates_are_wrong_at_most_five_times_in_a_hundred(truly_holds, count):
    """Every constraint is a hair from its true value, which is the hardest case."""
    hair = -1e-4 if truly_holds else 1e-4
    constraints = [
        rates.fpr() <= FPR - hair,
        rates.recall(by="g") >= RECALL + hair,
        rates.precision() >= PRECISION + hair,
        rates.f_score() >= F1 + hair,
    ]
    classifier, wrong = fixed_classifier(constraints[:count]), 0
    for seed in range(200):
        x, y, groups = draw(600, seed)
        wrong += classifier.certify(x, y, groups=groups).status == ("violated" if truly_holds else "certified")
    assert wrong <= 10


def test_the_three_answers():
    classifier = fixed_classifier({"safe": "recall() >= 0.6", "close": "fpr() <= 0.12", "wrong": "recall() >= 0.95"})
    certificate = classifier.certify(*draw(1000, 0)[:2])
    assert [each.status for each in certificate.findings] == ["certified", "too few rows", "violated"]
    assert (certificate.status, certificate.certified, certificate.rows_needed) == ("violated", False, None)
    assert "held-out rows are needed" in str(certificate)


def test_the_rows_needed_are_about_enough():
    classifier, (x, y, _) = fixed_classifier(["recall() >= 0.78"]), draw(200, 1)
    needed = classifier.certify(x, y).rows_needed
    growths = (-(-needed // 200), needed * 2 // 3 // 200)
    assert [classifier.certify(x, y, counts=np.full(200, each)).certified for each in growths] == [True, False]


def test_the_bounds_are_clopper_and_pearsons():
    x, y, _ = draw(300, 2)
    classifier = fixed_classifier(["recall() <= 0"])
    wanted = stats.binomtest(int((x[y] > CUT).sum()), int(y.sum())).proportion_ci(0.95)
    one_sided = classifier.certify(x, y, confidence=0.975).findings[0]
    for line in (one_sided, classifier.evaluate(x, y).requirements[0]):
        assert (line.low, line.high, line.rows) == pytest.approx((wanted.low, wanted.high, y.sum()))


def test_a_group_that_is_absent_is_not_certified():
    x, y, groups = draw(3000, 3)
    keep = groups["g"] != "c"
    certificate = fixed_classifier(["recall(by='g') >= 0.5"]).certify(x[keep], y[keep], groups={"g": groups["g"][keep]})
    assert [each.status for each in certificate.findings] == ["certified", "certified", "too few rows"]


def test_counts_must_be_whole():
    x, y, _ = draw(100, 4)
    with pytest.raises(ks.InputError, match="whole number"):
        fixed_classifier(["recall() >= 0.5"]).certify(x, y, counts=np.full(100, 1000.5))


@pytest.mark.parametrize("rows", [slice(None), slice(0, 300)])
def test_training_rows_cannot_make_a_certificate(rows):
    x, y, _ = draw(5000, 5)
    classifier = rates.fit(None, rates.RateProblem("error()", ["recall() >= 0.5"]), x, y, solver="thresholds")
    with pytest.raises(ks.InputError, match="used in the fit"):
        classifier.certify(x[rows], y[rows])


def test_new_rows_may_repeat_the_training_rows_by_chance():
    (x, y, _), (new_x, new_y, _) = draw(5000, 6), draw(5000, 7)
    problem = rates.RateProblem("error()", ["recall() >= 0.5"])
    assert rates.fit(None, problem, x.round(1), y, solver="thresholds").certify(new_x.round(1), new_y).certified


def test_a_fit_with_confidence_is_usually_certified_and_truly_holds(backend):
    problem, certified = rates.RateProblem("error()", ["recall() >= 0.9"]), 0
    for seed in range(5):
        x, y, _ = draw(6000, seed)
        with warnings.catch_warnings(action="ignore"):
            classifier = rates.fit(ks.MLP(hidden=()), problem, x, y, confidence=0.95, seed=seed, **QUICK)
        positives = stats.norm.ppf(np.linspace(0, 1, 20_001)[1:-1], 1)
        assert 0.9 < classifier.decision_probability(positives).mean() < 0.96
        certified += classifier.certificate.certified
        assert classifier.certificate.rows == pytest.approx(2400, rel=0.1)
    assert certified >= 4


def test_a_fit_that_cannot_be_certified_says_so():
    x, y, _ = draw(80, 0)
    with pytest.warns(UserWarning, match="too few rows"):
        classifier = rates.fit(
            None, rates.RateProblem("error()", ["recall() >= 0.9"]), x, y, solver="thresholds", confidence=0.95
        )
    assert not classifier.certificate.certified
