"""Data sets and independent counts for the rate tests."""

import sys
from functools import cache
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import adult

adult_rows = cache(adult.load)
ADULT = adult.PROBLEM
QUICK = {"steps": 200, "snapshots": 10}


def sandwich(seed=10, n=1000):
    random = np.random.RandomState(seed)
    y, middle, left = random.rand(n) > 0.95, random.normal(0, 1, n), random.rand(n) > 0.5
    return np.where(y, middle, np.where(left, random.normal(-1, 1, n), random.normal(1, 1, n)))[:, None], y


def two_groups(n=1500, seed=0):
    """Group "b" has fewer positives and lower scores. The last feature says who is in it."""
    random = np.random.default_rng(seed)
    is_b = random.random(n) < 0.35
    x = np.column_stack([random.normal(size=(n, 2)), is_b])
    y = (1.5 * x[:, 0] + x[:, 1] - 1.5 * is_b + random.logistic(size=n) > 0).astype(int)
    return x, y, {"g": np.where(is_b, "b", "a")}


def to_tensor(backend, array, dtype="float32"):
    return backend.tensor(np.asarray(array), dtype)
