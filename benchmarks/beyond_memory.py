"""Fits on generated rows under a memory cap, each in a process of its own, and checks them by a separate count."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np

FEATURES, BATCH = 32, 50_000
JOBS = ("rates-stream", "rates-map", "diglm-stream")


def batches(rows):
    """The same rows on every pass. The positives of a small group look less like positives."""
    for number in range(rows // BATCH):
        random = np.random.default_rng(number)
        x, small = random.standard_normal((BATCH, FEATURES), np.float32), random.random(BATCH) < 0.1
        y = x[:, :4].sum(1) - 1.5 * small + random.logistic(size=BATCH) > 0
        x[:, -1] = small
        yield x, y, {"small": small}


def loader(backend, rows, parts):
    def generate():
        return (batch[:parts] for batch in batches(rows))

    if backend == "torch":
        import torch

        dataset = type("Rows", (torch.utils.data.IterableDataset,), {"__iter__": lambda _: generate()})()
        return torch.utils.data.DataLoader(dataset, batch_size=None)
    import tensorflow as tf

    flags = tf.TensorSpec([None], tf.bool)
    signature = tf.TensorSpec([None, FEATURES], tf.float32), flags, {"small": flags}
    return tf.data.Dataset.from_generator(generate, output_signature=signature[:parts])


def mapped(folder, rows):
    names = {"x": (np.float32, (rows, FEATURES)), "y": (bool, rows), "small": (bool, rows)}
    for x, y, groups in batches(rows):
        for name, values in zip(names, (x, y, groups["small"]), strict=True):
            with (folder / name).open("ab") as file:
                values.tofile(file)
    x, y, small = (np.memmap(folder / name, dtype, "r", shape=shape) for name, (dtype, shape) in names.items())
    return {"x": x, "y": y, "groups": {"small": small}}


def fit_rates(data, rows):
    import karush as ks
    from karush import rates

    problem = rates.RateProblem(rates.error(), {"even": rates.recall(by="small") >= rates.recall() - 0.02})
    classifier = rates.fit(ks.MLP(()), problem, **data)
    yield
    counts = np.zeros(8)
    for x, y, groups in batches(rows):
        counts += np.bincount(4 * groups["small"] + 2 * y + classifier.predict(x), minlength=8)
    positives = counts.reshape(2, 2, 2)[:, 1]
    counted = positives[:, 1].sum() / positives.sum() - 0.02 - positives[:, 1] / positives.sum(1)
    gap = np.abs(counted - [*classifier.verdict.decisions.violations.values()]).max()
    yield f"error {classifier.verdict.objective:.4f}, violation {counted.max():.1e}, within {gap:.0e} of a count"


def fit_diglm(data, _):
    import karush as ks
    from karush import flows

    model = ks.DIGLM(flows.SplineFlow(FEATURES)).fit(data["x"], steps=1000)
    yield
    x, y, _ = next(batches(BATCH))
    yield f"error {np.mean((model.predict(x) > 0.5) != y):.4f}"


def run(job, backend, rows, cap):
    # This limits the heap and every private mapping. The peak that is printed counts mapped files as well.
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    import_module("karush").get_backend()
    with tempfile.TemporaryDirectory() as folder:
        is_rates = job.startswith("rates")
        data = mapped(Path(folder), rows) if job.endswith("map") else {"x": loader(backend, rows, 2 + is_rates)}
        idle, start = peak(), time.perf_counter()
        stages = (fit_rates if is_rates else fit_diglm)(data, rows)
        next(stages)
        cells = f"{rows:,}", f"{rows * FEATURES * 4 / 1e6:,.0f} MB", f"{time.perf_counter() - start:.0f} s"
        print("|", " | ".join([job, backend, *cells, f"{idle} MB", f"{peak()} MB", next(stages)]), "|", flush=True)


def peak():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"{__doc__} Linux only.")
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--backend", nargs="+", default=["torch", "tensorflow"])
    parser.add_argument("--rows", nargs="+", type=int, default=[2_000_000, 20_000_000])
    parser.add_argument("--cap", type=int, default=1500, help="in MB (default: 1500)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if unknown := set(chosen.jobs) - set(JOBS):
        parser.error(f"unknown job {min(unknown)}")
    if chosen.child:
        run(chosen.jobs[0], chosen.backend[0], chosen.rows[0], chosen.cap * 10**6)
        sys.exit()
    print(
        "| Job | Backend | Rows | Data | Time | Peak before the fit | Peak | Result |\n" + "|---" * 8 + "|", flush=True
    )
    for job, backend, rows in product(chosen.jobs, chosen.backend, chosen.rows):
        options = ["--backend", backend, "--rows", str(rows), "--cap", str(chosen.cap), "--child"]
        settings = {"KARUSH_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
        subprocess.run([sys.executable, __file__, job, *options], env=os.environ | settings, check=True)
