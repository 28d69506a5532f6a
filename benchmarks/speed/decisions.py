"""An epoch of decision-focused learning by SPO+, beside PyEPO."""

from benchmarks.harness import race
from benchmarks.problems.decisions import knapsack, our_epochs, peer_epochs, shortest_path


def epochs(run):
    for task in (shortest_path(5, 1000), shortest_path(12, 320), knapsack(16, 320)):
        yield _race_epochs(run, task, tuned=True)
    yield _race_epochs(run, shortest_path(7, 480), tuned=False)


def _race_epochs(run, task, tuned):
    return race(
        f"{task.name}, {len(task.features):,} rows",
        our_epochs(task, run.backend),
        "PyEPO",
        peer_epochs(task),
        rounds=3,
        accuracy=lambda weights: f"regret {task.regret(weights):.1%}",
        tuned=tuned,
    )
