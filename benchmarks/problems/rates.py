"""The generated and the published problems of rate-constrained training."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from karush import rates

WORST_RATE = rates.RateProblem(minimize=rates.maximum(rates.fpr(), rates.fnr()))
EQUAL_RECALL = rates.RateProblem(rates.error(), [rates.recall(by="group") >= rates.recall() - 0.2])


def adult_example():
    """The example's binned table, as `load()`, and its `PROBLEM`."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "adult.py")))


def sandwich_rows(rows=1000, seed=10):
    """Rare positives between two clouds of negatives, from Cotter, Jiang and Sridharan (2019)."""
    random = np.random.RandomState(seed)
    y = random.rand(rows) > 0.95
    middle = random.normal(0, 1, rows)
    is_left = random.rand(rows) > 0.5
    negatives = np.where(is_left, random.normal(-1, 1, rows), random.normal(1, 1, rows))
    return np.where(y, middle, negatives)[:, None], y


def grouped_rows(rows, groups, features=10):
    """Features, labels and groups. The second feature matters in every other group."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, features)).astype(np.float32)
    group = np.arange(rows) % groups
    y = x[:, 0] + x[:, 1] * (group % 2) + random.normal(size=rows) > 0
    return x, y, group
