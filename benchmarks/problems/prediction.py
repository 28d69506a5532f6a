"""Public tables for prediction, and the boosted trees that the DIGLM estimators are held to."""

from typing import NamedTuple

import numpy as np
import pandas as pd

REGRESSION = {
    "Concrete": ("concrete.csv.gz", "y"),
    "Power plant": ("power-plant.csv.gz", "y"),
    "Protein": ("protein.csv.gz", "y"),
    "Diamonds": ("diamonds.csv.gz", "price"),
}
SET_ASIDE = ("Concrete", "Protein")
"""No default was chosen with these in view."""


class TableSplit(NamedTuple):
    x: pd.DataFrame
    y: np.ndarray
    test_x: pd.DataFrame
    test_y: np.ndarray


def split_table(table: pd.DataFrame, target: str, seed: int = 0, training_rows: int | None = None) -> TableSplit:
    """A random four fifths of the rows for training, or `training_rows` of them, and the rest for the test."""
    table = table.take(np.random.default_rng(seed).permutation(len(table)))
    x = table.drop(columns=target)
    x = x.astype({name: "category" for name in x if not pd.api.types.is_numeric_dtype(x[name])})
    y = table[target].to_numpy()
    cut = training_rows or len(table) * 4 // 5
    return TableSplit(x[:cut], y[:cut], x[cut:], y[cut:])


def regression_split(run, name: str, seed: int = 0) -> TableSplit:
    file, target = REGRESSION[name]
    return split_table(run.table(file), target, seed)


def rmse(predicted: np.ndarray, y: np.ndarray) -> float:
    return float(np.sqrt(np.mean((predicted - y) ** 2)))


def fit_lightgbm(x: pd.DataFrame, y: np.ndarray, objective: str, offset: np.ndarray | None = None):
    """With a rate of 0.05, stopped early on the last tenth of the rows. Gives the booster and a slice of those."""
    import lightgbm

    def dataset(rows):
        return lightgbm.Dataset(x[rows], y[rows], init_score=None if offset is None else offset[rows])

    cut = len(y) * 9 // 10
    held_out = slice(cut, None)
    booster = lightgbm.train(
        {"objective": objective, "learning_rate": 0.05, "verbose": -1},
        dataset(slice(cut)),
        num_boost_round=5000,
        valid_sets=[dataset(held_out)],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    return booster, held_out


def fit_ngboost(x: pd.DataFrame, y: np.ndarray):
    from ngboost import NGBRegressor

    return NGBRegressor(verbose=False, random_state=0).fit(x, y)
