"""How often `DIGLMRegressor`'s 95% intervals hold a new label: by segment, and with a column missing."""

import warnings

import numpy as np
import pandas as pd

from benchmarks.harness import Row
from benchmarks.problems.prediction import regression_split, rmse
from karush.estimators import DIGLMRegressor

COVERAGE_LIMITS = (0.92, 0.98)
MISSING_RMSE_GOAL = 7.8
MISSING_COVERAGE_GOAL = 0.9


def coverage(run):
    yield from diamonds(run)
    yield from power_plant(run)


def diamonds(run):
    x, y, test_x, test_y = regression_split(run, "Diamonds")
    lower, upper = DIGLMRegressor().fit(x, y).predict_interval(test_x).T
    is_covered = pd.Series((lower <= test_y) & (test_y <= upper), test_x.index)
    shares = is_covered.groupby(pd.qcut(test_x["carat"], 5), observed=True).mean()
    value = f"{shares.min():.1%} to {shares.max():.1%}"
    misses = not shares.between(*COVERAGE_LIMITS).all()
    yield Row("Diamonds: coverage in each fifth by carat", value, "", "92% to 98%", misses, tuned=True)
    negative = np.mean(lower < 0)
    yield Row("Diamonds: intervals that begin below 0", f"{negative:.0%}", "", "0%", negative > 0, tuned=True)


def power_plant(run):
    """The first column, the temperature, matters most."""
    x, y, test_x, test_y = regression_split(run, "Power plant")
    column = x.columns[0]
    model = DIGLMRegressor().fit(x, y)
    without = test_x.assign(**{column: np.nan})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Most rows of the column")
        error = rmse(model.predict(without), test_y)
        lower, upper = model.predict_interval(without).T
    refit = DIGLMRegressor().fit(x.drop(columns=column), y)
    peer = f"A refit without it: {rmse(refit.predict(test_x), test_y):.2f}"
    case = "Power plant, temperature missing at prediction"
    yield Row(
        f"{case}: RMSE", f"{error:.2f}", peer, f"At most {MISSING_RMSE_GOAL}", error > MISSING_RMSE_GOAL, tuned=True
    )
    share = np.mean((lower <= test_y) & (test_y <= upper))
    goal = f"At least {MISSING_COVERAGE_GOAL:.0%}"
    yield Row(f"{case}: coverage", f"{share:.1%}", "", goal, share < MISSING_COVERAGE_GOAL, tuned=True)
