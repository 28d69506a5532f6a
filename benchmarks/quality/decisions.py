"""The held-out regret of a linear model trained by SPO+, beside PyEPO's."""

from benchmarks.harness import Row
from benchmarks.problems.decisions import knapsack, our_epochs, peer_epochs, shortest_path

EPOCHS = 10
TOLERANCE = 0.003


def regret(run):
    for task in (shortest_path(5, 1000), knapsack(16, 1000)):
        ours = task.regret(_train(our_epochs(task, run.backend)))
        theirs = task.regret(_train(peer_epochs(task)))
        misses = ours > theirs + TOLERANCE
        yield Row(task.name, f"{ours:.2%}", f"PyEPO {theirs:.2%}", f"Within {100 * TOLERANCE:g} points", misses)


def _train(epoch):
    for _ in range(EPOCHS):
        weights = epoch()
    return weights
