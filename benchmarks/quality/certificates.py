"""How many rows a certificate needs, what it costs, and how often it is false. The confidence is 95% throughout."""

import itertools

import numpy as np
from scipy import stats

from benchmarks.harness import Row
from benchmarks.peers.rates import umbrella
from benchmarks.problems import certificates as study
from benchmarks.problems.classifiers import taiwan

STATED_SPLITS = 24
MANY_SPLITS = 72
FLOOR = 0.8
FPR_GOAL = 0.455
ALLOWED = 1 - study.CONFIDENCE


def power_and_cost(run):
    for rows, goal in ((9000, 0), (11_000, 0.8)):
        share = study.share_certified(study.RECALL_GAP, study.EQUAL_RECALLS, rows, trials=300)
        case = f"Samples of {rows:,} rows that certify a recall gap of 0.05 in four groups"
        yield Row(case, f"{share:.0%}", goal=f"{goal:.0%}" if goal else "", misses=share < goal)

    task = taiwan(run)
    outcomes = []
    for split in task.splits(MANY_SPLITS, test_share=0.3):
        model = task.fit(split, "fpr()", [f"recall() >= {FLOOR}"], confidence=study.CONFIDENCE)
        peer = umbrella(split.train, split.labels, task.group, FLOOR, study.CONFIDENCE)
        rates = [split.rate(predict, label) for predict in (model.predict, peer) for label in (0, 1)]
        outcomes.append([model.certificate_.certified, *rates])
    for count in (STATED_SPLITS, MANY_SPLITS):
        certified, fpr, recall, peer_fpr, peer_recall = np.mean(outcomes[:count], 0)
        yield Row(
            f"{task.name}: least FPR with a certified recall of {FLOOR}, {count} splits",
            f"{fpr:.1%}; recall {recall:.3f}; {certified:.0%} certified",
            f"The Neyman-Pearson umbrella on LightGBM {peer_fpr:.1%}; recall {peer_recall:.3f}",
            f"{FPR_GOAL:.1%}; 95% certified",
            misses=round(fpr, 3) > FPR_GOAL or certified < 0.95,
            tuned=True,
        )


def false_certificates(run):
    yield from _enumerated()
    yield from _at_the_boundary()
    yield from _dependent_rows()


def _enumerated():
    """The largest probability that a bound is wrong, over every sample of a small size and many populations."""
    two_groups = itertools.product(study.TWO_GROUPS, np.array([(3, 5), (12, 12), (5, 40)]))
    four_kinds = itertools.product(study.FOUR_KINDS, (6, 14))
    weighted = itertools.product(np.array([(9, 4), (40, 2), (15, 15)]), np.array([(1.0, 2.0), (1.0, 20.0)]))
    for case, misses in (
        ("gaps, sums and ratios of two groups", itertools.starmap(study.enumerate_two_groups, two_groups)),
        ("precision, F1, costs and overlapping groups", itertools.starmap(study.enumerate_four_kinds, four_kinds)),
        ("a weighted recall", itertools.starmap(study.enumerate_weighted, weighted)),
    ):
        worst = np.max(list(misses))
        yield Row(f"Exact worst case for {case}", f"{worst:.2%}", goal="5%", misses=worst > ALLOWED)


def _at_the_boundary():
    trials = 500
    for rows in (200, 2000, 50_000):
        shares = [study.share_certified(*problem, rows, trials) for problem in study.AT_THE_BOUNDARY.items()]
        case = f"Floors, gaps, ratios, F1 and precision that fail by a hair, {rows:,} rows"
        yield _simulated(case, np.mean(shares), trials * len(shares))
    for rows in (200, 2000):
        shares = [study.share_certified_with_money(rows, trials, spread) for spread in (1, 2)]
        yield _simulated(
            f"A rate weighted by log-normal balances, {rows:,} rows", np.mean(shares), trials * len(shares)
        )


def _dependent_rows():
    random = np.random.default_rng(0)
    trials = 40
    for form in study.FORMS:
        is_false = [all(study.fit_with_confidence(random, form)) for _ in range(trials)]
        yield _simulated(f"Whole fits with `confidence=`: {form}", np.mean(is_false), trials)
    for is_saved, where in ((False, "in the fit's process"), (True, "after saving")):
        is_false = [study.certifies_overlap(random, overlap, is_saved) for overlap in (0.1, 0.4) for _ in range(trials)]
        case = f"A model that memorised 10% or 40% of the test file, {where}"
        yield _simulated(case, np.mean(is_false), len(is_false))


def _simulated(case, share, trials):
    """It misses if a true rate of 5% would give so many false certificates less than once in a hundred runs."""
    misses = share * trials > stats.binom.ppf(0.99, trials, ALLOWED)
    return Row(case, f"{share:.1%} of {trials:,}", goal="5%, up to sampling noise", misses=misses)
