"""Certificates: their bounds, and the rule that only independent evidence counts."""

import copy
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rate_data import QUICK
from scipy import stats

import karush as ks
from benchmarks.problems import certificates as study
from benchmarks.problems.rates import adult_example
from karush import rates
from karush.plugins.rates.compile.rows import read_rows
from karush.plugins.rates.evaluate import overlap
from karush.plugins.rates.evaluate.certificate import certify
from karush.plugins.rates.evaluate.evidence import Evidence

CUT = 0.25


def draw(n, seed):
    """Half of the rows are positive. A score is normal around 1 for those, and around -1 for the others."""
    random = np.random.default_rng(seed)
    y = random.random(n) < 0.5
    return random.normal(2.0 * y - 1), y, {"g": random.choice(["a", "b", "c"], n, p=[0.6, 0.3, 0.1])}


def evidence_for(constraints, x, y, groups=None, **options):
    """Of the classifier that decides `x > CUT`."""
    problem = rates.RateProblem("error()", constraints)
    rows = problem.read(partial(read_rows, study.CLASSES), rates.Dataset(x, y, groups, **options), None)
    return Evidence.from_decisions(problem.compile(rows, study.CLASSES), (rows.x[:, 0] > CUT).astype(int))


def certificate_for(constraints, *data, confidence=0.95, **options):
    return certify(evidence_for(constraints, *data, **options), confidence)


def at_most_five_percent(trials):
    """The count that a true rate of 5% exceeds once in a thousand runs."""
    return stats.binom.ppf(0.999, trials, 0.05)


@pytest.mark.parametrize("expression", study.TWO_GROUPS)
def test_bounds_on_two_groups_cover_by_enumeration(expression):
    assert 0.01 < max(study.enumerate_two_groups(expression, np.array([4, 9]))) <= 0.05


@pytest.mark.parametrize("expression", study.FOUR_KINDS)
def test_bounds_on_shared_rows_cover_by_enumeration(expression):
    assert 0.001 < max(study.enumerate_four_kinds(expression, 6)) <= 0.05


@pytest.mark.parametrize("constraint", study.AT_THE_BOUNDARY)
def test_a_constraint_that_is_false_by_a_hair_is_seldom_certified(constraint):
    share = study.share_certified(constraint, study.AT_THE_BOUNDARY[constraint], 3000, trials=150)
    assert 150 * share <= at_most_five_percent(150)


def test_money_weights_are_seldom_falsely_certified():
    assert 100 * study.share_certified_with_money(300, trials=100, spread=1) <= at_most_five_percent(100)


def test_the_bound_on_a_weighted_rate_covers_by_enumeration():
    assert 0.01 < study.enumerate_weighted(np.array([9, 4]), np.array([1.0, 5.0])) <= 0.05


def test_a_few_copies_widen_a_bound_by_little():
    x, y, _ = draw(4000, 4)
    with_copies = np.r_[:4000, :6]
    findings = [
        certificate_for(["recall() >= 0.5"], x[rows], y[rows]).findings[0] for rows in (slice(None), with_copies)
    ]
    plain, copied = (each.high - each.violation for each in findings)
    assert plain < copied < 1.035 * plain


def test_many_true_constraints_are_seldom_called_violated():
    recall = stats.norm.sf(CUT - 1)
    constraints = [rates.recall(by="g") >= recall - 1e-6, rates.recall(by="g") <= recall + 1e-6]
    wrong = sum(certificate_for(constraints, *draw(600, seed)).status == "violated" for seed in range(150))
    assert wrong <= at_most_five_percent(150)


def test_eleven_thousand_rows_certify_a_gap_in_four_groups():
    assert study.share_certified(study.RECALL_GAP, study.EQUAL_RECALLS, 11_000, trials=60) >= 0.8


def test_the_three_answers():
    constraints = {"safe": "recall() >= 0.6", "close": "fpr() <= 0.12", "wrong": "recall() >= 0.95"}
    certificate = certificate_for(constraints, *draw(1000, 0))
    assert [each.status for each in certificate.findings] == ["certified", "too few rows", "violated"]
    assert (certificate.status, certificate.certified, certificate.rows_needed) == ("violated", False, None)
    assert "held-out rows are needed" in str(certificate)


@pytest.mark.parametrize("rule", ["recall() >= 0.78", "equal_opportunity('g', gap_between_groups=0.2)"])
def test_the_rows_needed_are_about_enough(rule):
    evidence = evidence_for([rule], *draw(200, 1))
    growth = certify(evidence, 0.95).rows_needed / 200
    assert [certify(evidence.scale(share * growth), 0.95).certified for share in (1.1, 0.7)] == [True, False]


def test_the_bounds_on_one_rate_are_clopper_and_pearsons():
    x, y, _ = draw(300, 2)
    classifier = rates.fit(None, rates.RateProblem("error()", ["recall() >= 0"]), *draw(50, 3)[:2], solver="thresholds")
    wanted = stats.binomtest(int(classifier.predict(x)[y].sum()), int(y.sum())).proportion_ci(0.95)
    line = classifier.evaluate(x, y).requirements[0]
    assert (line.low, line.high, line.rows) == pytest.approx((wanted.low, wanted.high, y.sum()))
    finding = classifier.certify(x, y, confidence=0.975).findings[0]
    assert (-finding.high, -finding.low, finding.rows) == pytest.approx((wanted.low, wanted.high, y.sum()))


def test_the_covariance_of_the_excess_is_that_of_repeated_samples():
    constraints = ["recall(where={'g': 'b'}) >= recall()", "precision() >= 0.5", "fnr(weight='money') <= 0.5"]
    excesses = []
    for seed in range(300):
        x, y, groups = draw(1000, seed)
        evidence = evidence_for(constraints, x, y, {**groups, "money": np.exp(x / 2)})
        excesses.append(evidence.compiled.excess(evidence.compiled.values(evidence.table))[1])
    x, y, groups = draw(100_000, 300)
    evidence = evidence_for(constraints, x, y, {**groups, "money": np.exp(x / 2)}).scale(0.01)
    errors = evidence.standard_errors()
    assert errors == pytest.approx(np.std(excesses, 0), rel=0.15)
    correlation = evidence.excess_covariance() / np.outer(errors, errors)
    assert correlation == pytest.approx(np.corrcoef(np.transpose(excesses)), abs=0.2)


def test_a_group_that_is_absent_is_not_certified():
    x, y, groups = draw(500, 2)
    problem = rates.RateProblem("error()", ["recall(by='g') >= 0.5"])
    classifier = rates.fit(None, problem, x, y, groups=groups, solver="thresholds")
    x, y, groups = draw(3000, 3)
    keep = groups["g"] != "c"
    for each in (classifier, copy.copy(classifier)):
        certificate = each.certify(x[keep], y[keep], groups={"g": groups["g"][keep]})
        assert [finding.status for finding in certificate.findings] == ["certified", "certified", "too few rows"]


def test_only_declared_counts_add_evidence():
    x, y, _ = draw(200, 4)
    rule = ["recall() >= 0.7"]
    plain = certificate_for(rule, x, y)
    for same in (
        certificate_for(rule, x, y, weights=np.full(200, 1000)),
        certificate_for(rule, x.repeat(3), y.repeat(3)),
    ):
        assert (same.rows, same.findings[0].high) == pytest.approx((200, plain.findings[0].high))
    counted = certificate_for(rule, x, y, counts=np.full(200, 3))
    assert counted.rows == 600
    assert counted.findings[0].high < plain.findings[0].high
    with pytest.raises(ks.InputError, match="whole number"):
        certificate_for(rule, x, y, counts=np.full(200, 1000.5))


@pytest.mark.parametrize("form", study.FORMS)
def test_copies_weights_and_counts_seldom_give_a_false_certificate(form):
    random = np.random.default_rng(0)
    assert sum(study.certifies_at_the_boundary(random, form) for _ in range(80)) <= at_most_five_percent(80)
    certified, is_false = np.array([study.fit_with_confidence(random, form) for _ in range(10)]).T
    assert certified.any()
    assert (certified & is_false).sum() <= at_most_five_percent(10)


@pytest.mark.parametrize("saved", [False, True])
def test_an_overlapping_test_file_seldom_gives_a_false_certificate(saved):
    random = np.random.default_rng(0)
    assert sum(study.certifies_overlap(random, 0.3, saved) for _ in range(30)) <= at_most_five_percent(30)


def fit_first_column(x, y, **options):
    problem = rates.RateProblem("error()", ["recall() >= 0.5"])
    return rates.fit(lambda rows: np.asarray(rows)[:, 0].astype(float), problem, x, y, solver="thresholds", **options)


RESAVED = {
    "the same": lambda x: x,
    "a part": lambda x: x[:300],
    "doubled": lambda x: np.concatenate([x, x]),
    "six decimals": lambda x: x.astype(float).round(6),
    "float32": lambda x: x.astype(np.float32),
}


@pytest.mark.parametrize("columns", [1, 4])
@pytest.mark.parametrize("change", RESAVED)
def test_training_rows_cannot_make_a_certificate(change, columns):
    x, y = study.draw_rows(np.random.default_rng(5), 3000)
    classifier = fit_first_column(x[:, :columns], y)
    for each in (classifier, copy.copy(classifier)):
        with pytest.raises(ks.InputError, match="used in the fit"):
            each.certify(RESAVED[change](x[:, :columns]), RESAVED[change](y))


def test_a_few_training_rows_are_left_out_of_a_frame_with_text():
    x, y = study.draw_rows(np.random.default_rng(6), 2000)
    frame = pd.DataFrame(x, columns=list("abcd")).assign(town=np.where(x[:, 1] > 0, "York", None))
    classifier = fit_first_column(frame[:1000], y[:1000])
    certificate = classifier.certify(frame[997:], y[997:])
    assert certificate.rows == 1000
    assert "left out: 3." in str(certificate)
    assert "which Karush cannot check" in str(certificate)
    assert certificate.findings[0].high >= classifier.certify(frame[1000:], y[1000:]).findings[0].high


def test_new_rows_may_repeat_the_training_rows_by_chance():
    (x, y, _), (new_x, new_y, _) = draw(5000, 6), draw(5000, 7)
    classifier = fit_first_column(x.round(1)[:, None], y)
    for each in (classifier, copy.copy(classifier)):
        assert each.certify(new_x.round(1)[:, None], new_y).certified
        with pytest.raises(ks.InputError, match="used in the fit"):
            each.certify(np.tile(x.round(1), 2)[:, None], np.tile(y, 2))


def test_a_large_fit_checks_a_table_as_a_whole(monkeypatch):
    monkeypatch.setattr(overlap, "_MAX_ROWS", 2000)
    x, y = study.draw_rows(np.random.default_rng(7), 20_000)
    classifier = copy.copy(fit_first_column(x[:10_000], y[:10_000]))
    assert "not one by one" in str(classifier.certify(x[10_000:], y[10_000:]))
    with pytest.raises(ks.InputError, match="used in the fit"):
        classifier.certify(x[8000:], y[8000:])


def test_a_file_cannot_confirm_a_row():
    x, y = study.draw_rows(np.random.default_rng(8), 20_000)
    record = fit_first_column(x[:10_000], y[:10_000]).to_record()["provenance"]
    assert set(record) == {"groups", "filter", "features"}
    saved = overlap.NoisyFilter.from_record(record["filter"])
    answers = saved.matches(overlap.fingerprints(x, saved.coverage.grid))
    members, strangers = answers.reshape(2, -1).mean(1)
    assert 2 < members / strangers < np.exp(overlap.EPSILON)
    assert 2 < (1 - strangers) / (1 - members) < 1.1 * np.exp(overlap.EPSILON)


def test_new_rows_of_a_binned_table_are_not_taken_for_the_fits():
    """Half of Adult's test rows equal a training row once it is binned, though few of its rows have mixed labels."""
    train, test = adult_example().load()
    problem = rates.RateProblem("error()", ["recall() >= 0"])
    classifier = rates.fit(lambda x: x[:, 0], problem, train.x, train.y, solver="thresholds")
    assert classifier.certify(test.x, test.y).certified
    with pytest.raises(ks.InputError, match="used in the fit"):
        classifier.certify(train.x, train.y)
    oversampled = np.r_[: len(train.y), np.repeat(np.flatnonzero(train.y), 2)]
    assert not rates.Dataset(train.x[oversampled], train.y[oversampled]).check().copies.is_coarse


def test_saving_a_version_1_file_again_drops_its_hashes(backend, tmp_path):
    old = Path(__file__).parents[1] / "files" / "version-1" / "thresholds.karush"
    ks.load(old).save(tmp_path / "new.karush")
    assert b'"U64"' in old.read_bytes()
    assert b'"U64"' not in (tmp_path / "new.karush").read_bytes()
    assert b"digest" not in (tmp_path / "new.karush").read_bytes()


def test_a_group_of_one_row_is_neither_printed_nor_saved(backend, tmp_path):
    x, y, groups = draw(600, 9)
    groups = {"g": np.where(np.arange(600) == y.argmax(), "Zebedee", groups["g"])}
    problem = rates.RateProblem("error()", {"each": "positive_rate(by='g') <= 1", "all": "recall() >= 0.5"})
    classifier = rates.fit(ks.MLP(hidden=()), problem, x, y, groups=groups, **QUICK)
    assert "each [g=Zebedee]" in classifier.verdict.violations
    assert "Zebedee" not in f"{classifier} {classifier.certify(x + 0.1, y, groups=groups)}"
    classifier.save(tmp_path / "model.karush")
    assert b"Zebedee" not in (tmp_path / "model.karush").read_bytes()
    loaded = ks.load(tmp_path / "model.karush")
    *by_group, overall = loaded.verdict.requirements
    assert all(np.isnan([line.value, line.decided, line.rows]).all() for line in by_group)
    assert overall == classifier.verdict.requirements[-1]
    assert loaded.verdict.feasible
    assert (loaded.candidates.constraints, loaded.candidates.numerators) == (("all",), None)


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
