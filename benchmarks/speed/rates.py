"""Rate-constrained training of networks beside TensorFlow Constrained Optimization, Cooper and Fairlearn."""

import numpy as np

import karush as ks
from benchmarks.harness import race
from benchmarks.peers import rates as peers
from benchmarks.problems.rates import EQUAL_RECALL, WORST_RATE, adult_example, grouped_rows, sandwich_rows
from karush import rates

STEPS = 3000


def sandwich(run):
    x, y = sandwich_rows()
    sizes = {"steps": 10_000, "snapshots": 100}
    yield race(
        "Sandwich, 10,000 full-batch steps",
        lambda: rates.fit(ks.MLP(hidden=(5,)), WORST_RATE, x, y, **sizes).verdict.objective,
        "TFCO",
        lambda: peers.tfco_sandwich(x, y, **sizes),
        rounds=3,
        whole_fit=True,
        accuracy="max(FPR, FNR) {:.3f}".format,
        tuned=True,
    )


def steps(run):
    yield _race_steps(run, constraints=2, rows=1000, hidden=16, tuned=True)
    yield _race_steps(run, constraints=64, rows=1000, hidden=16, tuned=True)
    yield _race_steps(run, constraints=24, rows=2000, hidden=32, tuned=False)


def _race_steps(run, constraints, rows, hidden, tuned):
    """A step is timed as its share of a whole fit, so Karush's side includes its checks, snapshots and selection."""
    import torch

    x, y, group = grouped_rows(rows, constraints)

    def make_model():
        torch.manual_seed(0)
        layers = torch.nn.Linear(x.shape[1], hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 1)
        return torch.nn.Sequential(*layers).to(run.device)

    def ours():
        options = {"groups": {"group": group}, "steps": STEPS, "batch_size": rows, "on_infeasible": "keep"}
        verdict = rates.fit(make_model(), EQUAL_RECALL, x, y, **options).verdict
        return verdict.objective, max(verdict.violations.values())

    return race(
        f"{STEPS:,} steps, {constraints} constraints, {rows:,} rows, {hidden} units",
        ours,
        "Cooper",
        lambda: peers.cooper_steps(make_model(), x, y, group, constraints, 0.2)(STEPS),
        rounds=3,
        accuracy=lambda result: "error {:.3f}, violation {:.3f}".format(*result),
        tuned=tuned,
    )


def whole_adult(run):
    adult = adult_example()
    train, test = adult.load()

    def ours():
        model = run.on_device(ks.MLP(hidden=()), seed=0)
        return rates.fit(model, adult.PROBLEM, train.x, train.y, groups=train.groups).decision_probability

    yield race(
        "Adult, whole fit of a linear model",
        ours,
        "Fairlearn",
        lambda: peers.fairlearn_adult(train),
        rounds=3,
        whole_fit=True,
        accuracy=lambda probability: f"test error {np.abs(probability(test.x) - test.y).mean():.4f}",
        tuned=True,
    )
