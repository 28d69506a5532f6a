"""The audit: its speed and rates against Fairlearn's, its false alarms and delay, and its memory on a large file."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

chosen = harness.options(__doc__, ["R6", "rates", "alarms", "memory"])

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402

from karush import rates  # noqa: E402

HISTORIES, PERIODS, ROWS = 500, 36, 1000
PARITY = "demographic_parity('group', gap_between_groups=0.05)"
COMMAND_WITH_PEAK = """
import atexit, pathlib, karush.cli
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
karush.cli.main()
"""
"""The peak that `getrusage` gives for a child is never below the size of its parent."""


def decisions_table(rows: int, groups: int, random: np.random.Generator) -> pd.DataFrame:
    y = random.random(rows) < 0.4
    names = np.array([f"group {number}" for number in range(groups)], object)
    decided = random.normal(2.0 * y) > 1
    return pd.DataFrame({"y": y.astype(int), "decided": decided.astype(int), "group": random.choice(names, rows)})


def speed() -> None:
    """A million decisions in 20 groups. Karush adds bounds, and Fairlearn runs without its bootstrap."""
    from fairlearn import metrics

    frame = decisions_table(1_000_000, 20, np.random.default_rng(0))
    odds = {"recall": metrics.true_positive_rate, "fpr": metrics.false_positive_rate}
    jobs = {
        "parity": ([PARITY], {"selection": metrics.selection_rate}),
        "equalized odds": (["equalized_odds('group', gap_between_groups=0.05)"], odds),
    }
    harness.header()
    for name, (rules, measured) in jobs.items():

        def ours(rules: list[str] = rules) -> float:
            result = rates.audit(rules, frame["decided"], frame["y"], groups=frame)
            return max(finding.value for finding in result.findings)

        def peer(measured: dict = measured) -> float:
            columns = {"y_true": frame["y"], "y_pred": frame["decided"], "sensitive_features": frame["group"]}
            return metrics.MetricFrame(metrics=measured, **columns).difference().max()

        harness.race(f"R6, {name}", ours, "Fairlearn", peer, rounds=3, whole_fit=True, accuracy="gap {:.6f}".format)


def compare_rates(tables: int = 100) -> None:
    """Random tables, of which every other one is weighted."""
    from fairlearn import metrics
    from sklearn.metrics import accuracy_score, precision_score

    measured = {
        "selection_rate": metrics.selection_rate,
        "recall": metrics.true_positive_rate,
        "fpr": metrics.false_positive_rate,
        "precision": precision_score,
        "accuracy": accuracy_score,
    }
    random = np.random.default_rng(0)
    largest = 0.0
    for number in range(tables):
        frame = decisions_table(random.integers(200, 2000), random.integers(2, 5), random)
        weights = random.lognormal(size=len(frame)) if number % 2 else None
        rules = {name: f"{name}(by='group') <= 0.5" for name in measured}
        ours = rates.audit(rules, frame["decided"], frame["y"], groups=frame, weights=weights)
        theirs = metrics.MetricFrame(
            metrics=measured,
            y_true=frame["y"],
            y_pred=frame["decided"],
            sensitive_features=frame["group"],
            sample_params={name: {"sample_weight": weights} for name in measured},
        ).by_group
        for name, rule in ours.rules.items():
            largest = max(largest, np.abs(list(rule.rates.values()) - theirs[name].to_numpy()).max())
    print(f"On {tables} tables, the largest difference from MetricFrame is {largest:.1e}.")


def parity_history(rule: str, middle: float, gaps: list[float], random: np.random.Generator) -> rates.Audit:
    """Each row is in either group with the same chance."""
    shares = middle + np.multiply.outer(gaps, [0.5, -0.5])
    chances = np.stack([1 - shares, shares], -1).reshape(len(gaps), 4) / 2
    period, group, decision = np.indices((len(gaps), 2, 2)).reshape(3, -1)
    counts = random.multinomial(ROWS, chances).ravel()
    return rates.audit(rule, decision, groups={"group": group, "t": period}, counts=counts, period="t")


def f1_history(random: np.random.Generator) -> rates.Audit:
    """The population's F1 is 0.75."""
    period, y, decision = np.indices((PERIODS, 2, 2)).reshape(3, -1)
    counts = random.multinomial(ROWS, [0.5, 0.1, 0.1, 0.3], PERIODS).ravel()
    return rates.audit("f1() >= 0.75", decision, y, groups={"t": period}, counts=counts, period="t")


def weighted_history(random: np.random.Generator) -> rates.Audit:
    """A tenth of the rows weigh 9 and have a rate of 0.5, and the others one of 0.1. The population's is 0.3."""
    period, is_heavy, decision = np.indices((PERIODS, 2, 2)).reshape(3, -1)
    counts = random.multinomial(ROWS, [0.81, 0.09, 0.05, 0.05], PERIODS).ravel()
    weights = np.where(is_heavy, 9, 1)
    return rates.audit(
        "positive_rate() <= 0.3", decision, groups={"t": period}, weights=weights, counts=counts, period="t"
    )


def alarms() -> None:
    random = np.random.default_rng(0)
    to_overall = "demographic_parity('group', gap_to_overall=0.1)"
    on_the_boundary = {
        "a gap between groups": lambda: parity_history(PARITY, 0.5, [0.05] * PERIODS, random),
        "a gap to the overall rate": lambda: parity_history(to_overall, 0.3, [0.2] * PERIODS, random),
        "F1": lambda: f1_history(random),
        "a weighted rate": lambda: weighted_history(random),
    }
    for name, draw in on_the_boundary.items():
        false = sum(draw().status == "violated" for _ in range(HISTORIES))
        print(f"On the boundary of {name}: violated in {false} of {HISTORIES} histories.", flush=True)
    for middle, good in [(0.5, 32), (0.5, 0), (0.5, 120), (0.15, 32)]:
        histories = (parity_history(PARITY, middle, [0.02] * good + [0.15] * 8, random) for _ in range(HISTORIES))
        found = [each.alarms[0] for each in histories if each.alarms]
        delays = np.array([int(each.period) - good + 1 for each in found])
        start_errors = np.array([int(each.since) - good for each in found])
        print(
            f"Rates near {middle}, a change after {good} periods: {np.sum(delays < 1)} early, "
            f"{np.sum((delays >= 1) & (delays <= 4))} within four periods and {np.sum(delays >= 1)} within eight, "
            f"with a median of {np.median(delays):g}. "
            f"The start is right to one period in {np.sum(abs(start_errors) <= 1)}.",
            flush=True,
        )


def memory() -> None:
    """The command on CSV files, on Linux."""
    frame = decisions_table(1_000_000, 20, np.random.default_rng(0))
    frame["month"] = np.arange(len(frame)) % 12
    body = frame.to_csv(index=False, header=False)
    header = ",".join(frame.columns)
    with tempfile.TemporaryDirectory() as folder:
        for millions in (1, 10):
            path = Path(folder, "decisions.csv")
            with path.open("w") as file:
                file.writelines([f"{header}\n", *[body] * millions])
            roles = ["--decision", "decided", "--target", "y", "--period", "month"]
            words = [sys.executable, "-c", COMMAND_WITH_PEAK, "audit", str(path), *roles, "--require", PARITY]
            start = time.perf_counter()
            done = subprocess.run(words, check=True, capture_output=True, text=True)
            seconds = time.perf_counter() - start
            peak = int(done.stdout.partition("VmHWM:")[2].split()[0])
            print(f"{millions} million rows: {seconds:.0f} s, and a peak of {peak / 1024:.0f} MB.", flush=True)


for job in chosen.jobs:
    {"R6": speed, "rates": compare_rates, "alarms": alarms, "memory": memory}[job]()
