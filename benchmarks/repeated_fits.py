"""Resident memory over a hundred fits in one process. Linux only."""

import gc
import resource
import time
from pathlib import Path

from harness import options

OPTIONS = options(__doc__, ["rates", "diglm"])

import numpy as np  # noqa: E402

import karush as ks  # noqa: E402
from karush import flows, rates  # noqa: E402

FITS = 100
PROBLEM = rates.RateProblem(rates.error(), [rates.recall(by="g") >= rates.recall() - 0.05])


def fit(job, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(5000, 8))
    g = random.random(5000) < 0.3
    y = x[:, 0] - g + random.logistic(size=5000) > 0
    if job == "rates":
        rates.fit(ks.MLP((16,)), PROBLEM, x, y, groups={"g": g}, seed=seed, on_infeasible="keep").predict(x)
    else:
        ks.DIGLM(flows.SplineFlow(8, layers=2, hidden=(16,))).fit(x, y, steps=100, seed=seed).predict(x)


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


print(
    "| Job | Backend | MB after 10, 40, 70 and 100 fits | Growth for each fit after the 40th | First fit | Later fits |"
)
print("|---" * 6 + "|")
for name in OPTIONS.jobs:
    for backend in OPTIONS.backends:
        sizes = []
        times = []
        with ks.use_backend(backend):
            for number in range(FITS):
                start = time.perf_counter()
                fit(name, number)
                times.append(time.perf_counter() - start)
                if number + 1 in (10, 40, 70, 100):
                    sizes.append(resident())
        cells = ", ".join(f"{size:.0f}" for size in sizes), f"{(sizes[-1] - sizes[1]) / 60:.2f} MB"
        print(f"| {name} | {backend} | {' | '.join(cells)} | {times[0]:.2f} s | {np.median(times):.2f} s |", flush=True)
