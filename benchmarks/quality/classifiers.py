"""Default constrained fits on rows that they never saw, with no group at prediction."""

import numpy as np

from benchmarks.harness import Row
from benchmarks.peers import rates as peers
from benchmarks.problems import classifiers as problems

STATED_SPLITS = 8
"""The goals are for the first splits. Eight are noisy, so a figure for `MANY_SPLITS` stands beside them."""
MANY_SPLITS = 40
STATED_PARITY_SPLITS = 6
MANY_PARITY_SPLITS = 30
MIN_SHARE_HELD = 6 / 8
FLOOR = 0.8
ERROR_TOLERANCE = 0.002


def two_requirements(run):
    taiwan = problems.taiwan(run)
    for task, floor, gap, goal in ((taiwan, 0.6, 0.02, 0.2), (problems.law_school(run), 0.7, 0.05, 0.6)):
        verdicts = _floor_and_gap(task, floor, gap, task.splits(MANY_SPLITS, test_share=0.5))
        for count in (STATED_SPLITS, MANY_SPLITS):
            fpr, held = _summarise(verdicts[:count])
            yield Row(
                f"{task.name}: least FPR with recall {floor} and gap {gap}, {count} splits",
                f"{fpr:.1%}; both hold in {held} of {count}",
                goal=f"{goal:.1%}; {MIN_SHARE_HELD * count:g} of {count}",
                misses=round(fpr, 3) > goal or held < MIN_SHARE_HELD * count,
                tuned=True,
            )
    fpr, held = _summarise(_floor_and_gap(taiwan, 0.6, 0.02, taiwan.splits(6, test_share=0.3), assurance=None))
    value = f"{fpr:.1%}; both hold in {held} of 6"
    yield Row(f"{taiwan.name} with `assurance=None`, 6 splits", value, goal="17.1%", misses=fpr > 0.171, tuned=True)

    yield _beside_threshold(problems.protein(run), 4, tuned=False)
    yield _beside_threshold(problems.affairs(), 20, tuned=False)
    yield _beside_threshold(problems.doctor_visits(), 8, tuned=True)
    yield _several_classes(problems.diamond_cuts(run))


def _floor_and_gap(task, floor, gap, splits, **options):
    constraints = [f"recall() >= {floor}", task.parity(gap)]
    return [
        task.fit(split, "fpr()", constraints, **options).evaluate(split.test, split.test_labels) for split in splits
    ]


def _summarise(verdicts):
    """The mean objective, and how many of the verdicts hold."""
    assert not any(verdict.lot_share for verdict in verdicts)
    return np.mean([verdict.objective for verdict in verdicts]), sum(verdict.feasible for verdict in verdicts)


def _beside_threshold(task, count, tuned):
    outcomes = []
    for split in task.splits(count, test_share=0.5):
        ours = task.fit(split, "fpr()", [f"recall() >= {FLOOR}"]).predict
        theirs = peers.cross_validated_threshold(split.train, split.labels, task.group, FLOOR, assurance=0.9)
        outcomes.append([split.rate(predict, label) for predict in (ours, theirs) for label in (0, 1)])
    fpr, recall, peer_fpr, peer_recall = np.mean(outcomes, 0)
    return Row(
        f"{task.name}: least FPR with recall {FLOOR}, {count} splits",
        f"{fpr:.1%}; recall {recall:.3f}",
        f"LightGBM with a cross-validated threshold {peer_fpr:.1%}; recall {peer_recall:.3f}",
        "The peer's",
        misses=round(fpr, 3) > round(peer_fpr, 3),
        tuned=tuned,
    )


def _several_classes(task):
    (split,) = task.splits(1, test_share=0.5)
    ours = split.error(task.fit(split, "error()", []).predict)
    theirs = split.error(peers.plain_lightgbm(split.train, split.labels, task.group))
    misses = ours > theirs + ERROR_TOLERANCE
    case = f"{task.name}: least error, 1 split"
    return Row(case, f"{ours:.1%}", f"LightGBM {theirs:.1%}", "Within 0.2 points", misses, tuned=True)


def parity(run):
    """Least error under a parity gap, with no margin."""
    for task, gap in problems.parity_tasks(run):
        outcomes = []
        for split in task.splits(MANY_PARITY_SPLITS, test_share=0.3):
            predictors = [task.fit(split, "error()", [task.parity(gap)], assurance=None).predict]
            for peer in (peers.fairlearn_parity, peers.oxonfair_parity):
                predictors.append(peer(split.train, split.labels, task.group, gap))
            outcomes.append([(split.error(each), split.gap(each, task.group)) for each in predictors])
        for count in (STATED_PARITY_SPLITS, MANY_PARITY_SPLITS):
            ours, fairlearn, oxonfair = map(tuple, np.mean(outcomes[:count], 0))
            best_error, its_gap = min(fairlearn, oxonfair)
            yield Row(
                f"{task.name}: least error with gap {gap}, {count} splits",
                _describe(*ours),
                f"Fairlearn {_describe(*fairlearn)}. OxonFair {_describe(*oxonfair)}",
                "Within 0.2 points of the best, with no larger gap",
                misses=ours[0] > best_error + ERROR_TOLERANCE or round(ours[1], 3) > round(its_gap, 3),
                tuned=True,
            )


def _describe(error, gap):
    return f"{error:.1%}; gap {gap:.3f}"
