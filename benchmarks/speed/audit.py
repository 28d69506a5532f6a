"""The audit beside Fairlearn's `MetricFrame`, and the command's memory on a large file. Memory needs Linux."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Row, duration, race, time_calls
from karush import rates

ROWS = 1_000_000
GROUPS = 20
GOAL = 4
PARITY = "demographic_parity('group', gap_between_groups=0.05)"
EQUALIZED_ODDS = "equalized_odds('group', gap_between_groups=0.05)"
LEVEL_MEMORY = 1.2
"""Ten times the rows may take this many times the memory."""
COMMAND_WITH_PEAK = """
import atexit, pathlib, karush.cli
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
karush.cli.main()
"""
"""The peak that `getrusage` gives for a child is never below the size of its parent."""


def decisions_table():
    random = np.random.default_rng(0)
    y = random.random(ROWS) < 0.4
    names = np.array([f"group {number}" for number in range(GROUPS)], object)
    decided = random.normal(2.0 * y) > 1
    return pd.DataFrame({"y": y.astype(int), "decided": decided.astype(int), "group": random.choice(names, ROWS)})


def gap_by_karush(frame, rule):
    result = rates.audit(rule, frame["decided"], frame["y"], groups=frame)
    return max(finding.value for finding in result.findings)


def gap_by_fairlearn(frame, measured):
    from fairlearn.metrics import MetricFrame

    found = MetricFrame(metrics=measured, y_true=frame["y"], y_pred=frame["decided"], sensitive_features=frame["group"])
    return found.difference().max()


def peak_megabytes(path):
    roles = ["--decision", "decided", "--target", "y", "--period", "month"]
    words = [sys.executable, "-c", COMMAND_WITH_PEAK, "audit", str(path), *roles, "--require", PARITY]
    status = subprocess.run(words, check=True, capture_output=True, text=True).stdout
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def command_on_large_files(frame):
    frame = frame.assign(month=np.arange(ROWS) % 12)
    peaks = []
    for millions in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            for part in range(millions):
                frame.to_parquet(Path(folder, f"{part}.parquet"))
            seconds, peak = time_calls(partial(peak_megabytes, folder))
        peaks.append(peak)
        case = f"`karush audit --period` on {millions} million rows of Parquet"
        yield Row(
            case, f"{duration(seconds)}, {peak:.0f} MB", goal="level memory", misses=peak > LEVEL_MEMORY * peaks[0]
        )


def million_decisions(run):
    """Karush adds confidence bounds, and Fairlearn runs without its bootstrap."""
    from fairlearn import metrics

    frame = decisions_table()
    cases = {
        "Demographic parity": (PARITY, {"selection": metrics.selection_rate}),
        "Equalized odds": (EQUALIZED_ODDS, {"recall": metrics.true_positive_rate, "fpr": metrics.false_positive_rate}),
    }
    for name, (rule, measured) in cases.items():
        yield race(
            f"{name}, a million decisions in {GROUPS} groups",
            partial(gap_by_karush, frame, rule),
            "Fairlearn",
            partial(gap_by_fairlearn, frame, measured),
            goal=GOAL,
            rounds=3,
            whole_fit=True,
            accuracy="gap {:.6f}".format,
        )
    yield from command_on_large_files(frame)
