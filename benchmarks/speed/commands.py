"""Whole runs of the command line on Adult, from starting Python to its exit, with the kernels in their cache."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.harness import Row, duration, time_calls

ADULT = Path(__file__).parents[2] / "examples" / "data"
LARGE_ROWS = 500_000
A_REQUIREMENT_FAILS = 4
"""The exit status of a command that ran to its end, and judged against the model."""
RULE = "recall(by='sex') >= recall() - 0.05"
JOB = f"""
[data]
train = "train.csv"
test = "test.csv"
target = "income"

[model]
kind = "constrained"
positive = ">50K"
minimize = "error()"
subject_to = ["{RULE}"]
"""
AUDIT = ["--decision", "prediction", "--target", "income", "--positive", ">50K", "--require", RULE]
COMMANDS = {
    "`--help`": ["--help"],
    "`fit` on 32,561 rows, with its report": ["fit", "adult.toml"],
    "`predict` on one row": ["predict", "adult.karush", "row.csv", "--output", "decision.csv"],
    "`predict` on 500,000 rows of CSV": ["predict", "adult.karush", "large.csv", "--output", "decisions.csv"],
    "`predict` on 500,000 rows of Parquet": ["predict", "adult.karush", "large.parquet", "--output", "out.parquet"],
    "`evaluate` on 16,281 rows, with a report": ["evaluate", "adult.karush", "test.csv", "--report", "check.html"],
    "`audit` of 500,000 rows of CSV": ["audit", "decisions.csv", *AUDIT],
    "`audit` of 500,000 rows of Parquet": ["audit", "out.parquet", *AUDIT],
}


def whole_commands(run):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder)
        karush(folder, ["fit", "adult.toml"])
        for case, arguments in COMMANDS.items():
            seconds, _ = time_calls(partial(karush, folder, arguments))
            yield Row(case, duration(seconds))


def write_inputs(folder):
    (folder / "adult.toml").write_text(JOB)
    pd.read_csv(ADULT / "adult-train.csv.gz").to_csv(folder / "train.csv", index=False)
    test = pd.read_csv(ADULT / "adult-test.csv.gz")
    test.to_csv(folder / "test.csv", index=False)
    test[:1].to_csv(folder / "row.csv", index=False)
    large = test.sample(LARGE_ROWS, replace=True, random_state=0)
    large.to_csv(folder / "large.csv", index=False)
    large.to_parquet(folder / "large.parquet", index=False)


def karush(folder, arguments):
    command = [sys.executable, "-m", "karush", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode not in (0, A_REQUIREMENT_FAILS):
        raise RuntimeError(done.stderr)
