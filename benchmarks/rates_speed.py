"""Rate-constrained training beside TFCO (R1), Cooper (R2) and Fairlearn (R3)."""

import sys
from pathlib import Path

import harness

OPTIONS = harness.options(__doc__, ["R1", "R2", "R3"])
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import adult  # noqa: E402
import numpy as np  # noqa: E402
import rates_peers  # noqa: E402

import karush as ks  # noqa: E402
from karush import rates  # noqa: E402


def sandwich(backend):
    random, n = np.random.RandomState(10), 1000
    y, middle, left = random.rand(n) > 0.95, random.normal(0, 1, n), random.rand(n) > 0.5
    x = np.where(y, middle, np.where(left, random.normal(-1, 1, n), random.normal(1, 1, n)))[:, None]
    problem = rates.RateProblem(minimize=rates.maximum(rates.fpr(), rates.fnr()))
    sizes = {"steps": 10_000, "snapshots": 100}
    harness.race(
        f"R1 {backend}",
        lambda: rates.fit(ks.MLP(hidden=(5,)), problem, x, y, backend=backend, **sizes).verdict.objective,
        "TFCO",
        lambda: rates_peers.tfco_sandwich(x, y, **sizes),
        rounds=3,
        whole_fit=True,
        accuracy="max(FPR, FNR) {:.3f}".format,
    )


def steps(count, rows=1000, features=10, hidden=16, length=3000):
    """A step is timed as its share of a whole fit, so Karush's side includes its checks, snapshots and selection."""
    import torch

    random = np.random.default_rng(0)
    x, group = random.normal(size=(rows, features)).astype(np.float32), np.arange(rows) % count
    y = x[:, 0] + x[:, 1] * (group % 2) + random.normal(size=rows) > 0
    problem = rates.RateProblem(rates.error(), [rates.recall(by="group") >= rates.recall() - 0.2])

    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(features, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 1))

    def ours():
        verdict = rates.fit(model(), problem, x, y, groups={"group": group}, steps=length, on_infeasible="keep").verdict
        return verdict.objective, max(verdict.violations.values())

    harness.race(
        f"R2 torch, {count} constraints, {length:,} steps",
        ours,
        "Cooper",
        lambda: rates_peers.cooper_steps(model(), x, y, group, count, 0.2)(length),
        rounds=5,
        accuracy=lambda result: "error {:.3f}, violation {:.3f}".format(*result),
    )


def whole_adult(backend):
    train, test = adult.load()

    def ours():
        model = ks.MLP(hidden=())
        return rates.fit(
            model, adult.PROBLEM, train.x, train.y, groups=train.groups, backend=backend
        ).decision_probability

    def errors(chance):
        return "error {:.4f}, test {:.4f}".format(*(np.abs(chance(each.x) - each.y).mean() for each in (train, test)))

    harness.race(
        f"R3 {backend}",
        ours,
        "Fairlearn",
        lambda: rates_peers.fairlearn_adult(train),
        rounds=3,
        whole_fit=True,
        accuracy=errors,
    )


if __name__ == "__main__":
    harness.header()
    for name in OPTIONS.backends:
        ks.get_backend(backend=name)  # Importing a framework is timed on neither side.
        if "R1" in OPTIONS.jobs:
            sandwich(name)
        if "R2" in OPTIONS.jobs and name == "torch":
            steps(2)
            steps(64)
        if "R3" in OPTIONS.jobs:
            whole_adult(name)
