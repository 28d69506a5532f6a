"""Predict income on the Adult census data, with no group's recall more than 0.05 below the overall recall.

    python examples/adult.py [torch|tensorflow]

The data is by Becker and Kohavi (1996), doi:10.24432/C5XW20, under CC BY 4.0.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import karush as ks
from karush import rates

DATA = Path(__file__).parent / "data"
EDGES = {
    "education_num": (0, 8, 9, 11, 16),
    "capital_gain": (-1, 1, 4000, 10000, 100000),
    "capital_loss": (-1, 1, 1800, 1950, 4500),
    "hours_per_week": (0, 39, 41, 50, 100),
}
PROBLEM = rates.RateProblem(
    minimize=rates.error(),
    subject_to={
        value: rates.recall(where={column: value}) >= rates.recall() - 0.05
        for column, value in (("sex", "Female"), ("sex", "Male"), ("race", "White"), ("race", "Black"))
    },
)


def load() -> tuple[rates.Dataset, rates.Dataset]:
    """The training and the test rows, binned and one-hot encoded into 122 columns."""
    train, test = (pd.read_csv(DATA / f"adult-{part}.csv.gz") for part in ("train", "test"))
    table = pd.concat([train, test], ignore_index=True)
    edges = {"age": (0, *train["age"].quantile([0.25, 0.5, 0.75]), 200), **EDGES}
    binned = table.drop(columns="income").assign(**{name: pd.cut(table[name], cuts) for name, cuts in edges.items()})
    x = np.ascontiguousarray(pd.get_dummies(binned), np.float32)
    y = (table["income"] == ">50K").to_numpy()
    groups = table[["sex", "race"]]
    cut = len(train)
    return rates.Dataset(x[:cut], y[:cut], groups[:cut]), rates.Dataset(x[cut:], y[cut:], groups[cut:])


def main(backend: str | None = None) -> None:
    train, test = load()
    classifier = rates.fit(ks.MLP(hidden=()), PROBLEM, train.x, train.y, groups=train.groups, backend=backend)
    print("Training rows:", classifier.verdict, "", sep="\n")
    print("Test rows:", classifier.evaluate(test.x, test.y, groups=test.groups), "", sep="\n")
    print(classifier.certify(test.x, test.y, groups=test.groups))


if __name__ == "__main__":
    main(*sys.argv[1:2])
