"""Rate-constrained training beside TFCO (R1), Cooper (R2) and Fairlearn (R3).

`nearby` races R2 and R3 at other sizes, `bounds` times the model's bare steps, and `scaling` grows one size tenfold.
"""

import sys
from functools import partial
from pathlib import Path

import harness

OPTIONS = harness.options(__doc__, ["R1", "R2", "R3", "nearby", "bounds", "scaling"])
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import adult  # noqa: E402
import numpy as np  # noqa: E402
import rates_peers  # noqa: E402

import karush as ks  # noqa: E402
from karush import rates  # noqa: E402

WORST_RATE = rates.RateProblem(minimize=rates.maximum(rates.fpr(), rates.fnr()))
EQUAL_RECALL = rates.RateProblem(rates.error(), [rates.recall(by="group") >= rates.recall() - 0.2])


def sandwich_rows():
    random, n = np.random.RandomState(10), 1000
    y, middle, left = random.rand(n) > 0.95, random.normal(0, 1, n), random.rand(n) > 0.5
    return np.where(y, middle, np.where(left, random.normal(-1, 1, n), random.normal(1, 1, n)))[:, None], y


def grouped_rows(rows, count, features=10):
    random = np.random.default_rng(0)
    x, group = random.normal(size=(rows, features)).astype(np.float32), np.arange(rows) % count
    return x, x[:, 0] + x[:, 1] * (group % 2) + random.normal(size=rows) > 0, group


def torch_model(features=10, hidden=16):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(features, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 1)
    return torch.nn.Sequential(*layers).to(harness.DEVICE)


def sandwich(backend):
    x, y = sandwich_rows()
    sizes = {"steps": 10_000, "snapshots": 100}
    harness.race(
        f"R1 {backend}",
        lambda: rates.fit(ks.MLP(hidden=(5,)), WORST_RATE, x, y, backend=backend, **sizes).verdict.objective,
        "TFCO",
        lambda: rates_peers.tfco_sandwich(x, y, **sizes),
        rounds=3,
        whole_fit=True,
        accuracy="max(FPR, FNR) {:.3f}".format,
    )


def steps(count, rows=1000, features=10, hidden=16, length=3000):
    """A step is timed as its share of a whole fit, so Karush's side includes its checks, snapshots and selection."""
    (x, y, group), model = grouped_rows(rows, count, features), partial(torch_model, features, hidden)
    options = {"groups": {"group": group}, "steps": length, "batch_size": rows, "on_infeasible": "keep"}

    def ours():
        verdict = rates.fit(model(), EQUAL_RECALL, x, y, **options).verdict
        return verdict.objective, max(verdict.violations.values())

    harness.race(
        f"R2 torch, {count} constraints, {rows:,} rows, {hidden} units, {length:,} steps",
        ours,
        "Cooper",
        lambda: rates_peers.cooper_steps(model(), x, y, group, count, 0.2)(length),
        rounds=5,
        accuracy=lambda result: "error {:.3f}, violation {:.3f}".format(*result),
    )


def whole_adult(backend, rows=None):
    train, test = adult.load()
    train = rates.Dataset(train.x[:rows], train.y[:rows], train.groups[:rows])

    def ours():
        model = harness.placed(ks.MLP(hidden=()), seed=0)
        return rates.fit(
            model, adult.PROBLEM, train.x, train.y, groups=train.groups, backend=backend
        ).decision_probability

    def errors(chance):
        return "error {:.4f}, test {:.4f}".format(*(np.abs(chance(each.x) - each.y).mean() for each in (train, test)))

    harness.race(
        f"R3 {backend}, {len(train.y):,} rows",
        ours,
        "Fairlearn",
        lambda: rates_peers.fairlearn_adult(train),
        rounds=3,
        whole_fit=True,
        accuracy=errors,
    )


class Bare(ks.Problem):
    """A model's forward pass, backward pass and Adam step, on a loss that costs next to nothing."""

    def __init__(self, model, x, backend):
        backend = ks.get_backend(backend=backend)
        self.model, self.data = model, {"x": backend.tensor(x, "float32")}
        model(self.data["x"][:1])
        self.variables = list(model.parameters())
        self.zero = backend.scratch(backend.tensor(np.zeros(1, np.float32)))

    def evaluate(self, batch, training=True):
        loss = ks.ops.mean(self.model(batch["x"]))
        return ks.Evaluation(self.zero[0], self.zero[:0], lambda _: loss)


def bounds(backend):
    """The speed-up column is the share of a fit that its bare steps take, with any compilation of them."""
    (x, y), (rows, labels, group), (train, _) = sandwich_rows(), grouped_rows(1000, 2), adult.load()
    jobs = {
        "R1": (partial(ks.MLP, (5,)), WORST_RATE, rates.Dataset(x, y), {"steps": 10_000, "snapshots": 100}),
        "R2": (torch_model, EQUAL_RECALL, rates.Dataset(rows, labels, {"group": group}), {"steps": 3000}),
        "R3": (partial(ks.MLP, ()), adult.PROBLEM, train, {}),
    }

    def race(job, model, problem, data, options):
        def fit():
            return rates.fit(model(), problem, data.x, data.y, groups=data.groups, backend=backend, **options)

        def bare():
            ks.create("solver", "gradient").solve(Bare(model(), data.x, backend), training)

        training = ks.Training(steps=int(fit().history["step"][-1]), batch_size=1024, snapshots=1)
        harness.race(f"{job} {backend}", fit, "bare steps", bare, rounds=3, whole_fit=True)

    for job, parts in jobs.items():
        if job != "R2" or backend == "torch":
            race(job, *parts)


def scaling(backend):
    """The speed-up column is the time of the tenfold fit over that of the first, which should be at most 12."""

    def fit(rows=100_000, constraints=4, **options):
        x, y, group = grouped_rows(rows, constraints)
        options |= {"groups": {"group": group}, "backend": backend, "on_infeasible": "keep"}
        return lambda: rates.fit(ks.MLP(hidden=(16,)), EQUAL_RECALL, x, y, **options)

    for name, size in (("rows", 100_000), ("constraints", 100), ("batch_size", 2000)):
        small, large = (fit(**{name: each}) for each in (size, 10 * size))
        harness.race(f"{backend}, {name} {size:,}", small, "tenfold", large, rounds=1, whole_fit=True)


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
        if "nearby" in OPTIONS.jobs:
            whole_adult(name, rows=20_000)
            if name == "torch":
                steps(8, rows=500, hidden=8, length=1500)
                steps(24, rows=2000, hidden=32, length=1500)
        if "bounds" in OPTIONS.jobs:
            bounds(name)
        if "scaling" in OPTIONS.jobs:
            scaling(name)
