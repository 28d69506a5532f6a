"""How well LightGBM tells the samples of a default `TableDensity` from held-out rows, beside a Gaussian copula's.

A quarter of each table is held out. The detector is `flows.diagnostics.detector_auc`.
"""

import time

import numpy as np
from scipy import stats

from benchmarks.harness import Row
from karush.estimators import TableDensity
from karush.flows import diagnostics
from karush.toolkit.tables import Category, as_table

# The name, the file, the highest AUC that meets the goal, and whether the defaults were chosen with it in view.
TABLES = [
    ("Adult", "adult-train.csv", 0.62, True),
    ("Diamonds", "diamonds.csv.gz", 0.80, True),
    ("MAGIC", "magic.csv", 0.58, False),
    ("Taiwan credit", "taiwan-credit.csv.gz", None, False),
]
STANDARD_ERRORS = 2


def detection(run):
    for name, file, goal, tuned in TABLES:
        frame = run.table(file).sample(frac=1, random_state=0)
        held_out = frame[: len(frame) // 4]
        training = frame[len(frame) // 4 :]
        start = time.perf_counter()
        model = TableDensity().fit(training)
        seconds = time.perf_counter() - start

        tables = (training, held_out, model.sample(len(held_out), random_state=0))
        fitted, real, samples = (model.encoder_.values(as_table(table)) for table in tables)
        is_categorical = [isinstance(column, Category) for column in model.encoder_.columns]
        auc = diagnostics.detector_auc(real, samples, is_categorical)
        copula_auc = diagnostics.detector_auc(real, gaussian_copula(fitted, len(real)), is_categorical)
        yield Row(
            f"{name}: the detector's AUC",
            f"{auc:.3f}, fitted in {seconds:.0f} s",
            f"Gaussian copula {copula_auc:.3f}",
            f"{goal:.2f}" if goal else "",
            misses=bool(goal and auc > goal),
            tuned=tuned,
        )

        near = diagnostics.nearness(fitted, real, samples, is_categorical)
        standard_error = np.sqrt((near.sample_copies + near.held_out_copies) / len(real))
        yield Row(
            f"{name}: copies of training rows; distance to the closest",
            f"{near.sample_copies:.2%}; {near.sample_distance:.4f}",
            f"Held-out rows {near.held_out_copies:.2%}; {near.held_out_distance:.4f}",
            f"No more copies, within {STANDARD_ERRORS} standard errors",
            misses=near.sample_copies > near.held_out_copies + STANDARD_ERRORS * standard_error,
            tuned=tuned,
        )


def gaussian_copula(x, rows):
    """Normal scores with the data's correlations, mapped back through each column's empirical quantiles."""
    scores = stats.norm.ppf((stats.rankdata(x, axis=0) - 0.5) / len(x))
    drawn = np.random.default_rng(0).multivariate_normal(np.zeros(x.shape[1]), np.corrcoef(scores.T), rows)
    ranks = (stats.norm.cdf(drawn) * len(x)).astype(int)
    return np.take_along_axis(np.sort(x, 0), ranks, 0)
