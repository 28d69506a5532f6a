"""Whole fits from a data frame, for the least error under a parity gap, with no group at prediction."""

from functools import partial

from benchmarks.harness import race
from benchmarks.peers.rates import fairlearn_parity, oxonfair_parity
from benchmarks.problems.classifiers import parity_tasks


def with_assurance(run):
    yield from _races(run, 0.9, "Fairlearn", fairlearn_parity, goal=4, rounds=1)


def without_assurance(run):
    yield from _races(run, None, "OxonFair", oxonfair_parity, goal=1.5, rounds=7)


def _races(run, assurance, peer_name, peer, **options):
    for task, gap in parity_tasks(run):
        (split,) = task.splits(1, test_share=0.3)
        yield race(
            f"{task.name}, gap {gap}",
            partial(_fit, task, split, gap, assurance),
            peer_name,
            partial(peer, split.train, split.labels, task.group, gap),
            accuracy=partial(_describe, split),
            tuned=True,
            **options,
        )


def _fit(task, split, gap, assurance):
    return task.fit(split, "error()", [task.parity(gap)], assurance=assurance).predict


def _describe(split, predict):
    return f"error {split.error(predict):.1%}"
