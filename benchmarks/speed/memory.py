"""A constrained fit on a stream that is larger than the process's memory cap. Linux only."""

import resource

import numpy as np

import karush as ks
from benchmarks.harness import Row, duration, time_calls
from karush import rates

FEATURES = 32
BATCH = 50_000
CAP_MB = 1500
SLACK = 0.02
ROW_COUNTS = (1_500_000, 15_000_000)


def batches(rows):
    """The same rows on every pass. The positives of a small group look less like positives."""
    for number in range(rows // BATCH):
        random = np.random.default_rng(number)
        x = random.standard_normal((BATCH, FEATURES), np.float32)
        is_small = random.random(BATCH) < 0.1
        y = x[:, :4].sum(1) - 1.5 * is_small + random.logistic(size=BATCH) > 0
        x[:, -1] = is_small
        yield x, y, {"small": is_small}


def framework_loader(backend, rows):
    if backend == "torch":
        import torch

        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                return batches(rows)

        return torch.utils.data.DataLoader(Rows(), batch_size=None)
    import tensorflow as tf

    flags = tf.TensorSpec([None], tf.bool)
    signature = tf.TensorSpec([None, FEATURES], tf.float32), flags, {"small": flags}
    return tf.data.Dataset.from_generator(lambda: batches(rows), output_signature=signature)


def counted_violations(classifier, rows):
    """By a count of what `predict` returns, apart from Karush's own."""
    counts = np.zeros(8)
    for x, y, groups in batches(rows):
        counts += np.bincount(4 * groups["small"] + 2 * y + classifier.predict(x), minlength=8)
    positives = counts.reshape(2, 2, 2)[:, 1]
    return positives[:, 1].sum() / positives.sum() - SLACK - positives[:, 1] / positives.sum(1)


def beyond_memory(run):
    # This limits the heap and every private mapping.
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_MB * 10**6, CAP_MB * 10**6))
    problem = rates.RateProblem(rates.error(), [rates.recall(by="small") >= rates.recall() - SLACK])
    for rows in ROW_COUNTS:
        loader = framework_loader(run.backend, rows)
        seconds, classifier = time_calls(lambda loader=loader: rates.fit(ks.MLP(()), problem, loader))
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        stated = list(classifier.verdict.decisions.violations.values())
        np.testing.assert_allclose(stated, counted_violations(classifier, rows), atol=1e-9)
        yield Row(f"{rows:,} rows, or {rows * FEATURES * 4 / 1e6:,.0f} MB", f"{duration(seconds)}, {peak_mb:,.0f} MB")
