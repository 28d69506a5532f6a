"""A whole fit of `DIGLMRegressor`, which includes its density of the features, beside one of NGBoost."""

from functools import partial

from benchmarks.harness import race
from benchmarks.problems.prediction import SET_ASIDE, fit_ngboost, regression_split, rmse
from karush.estimators import DIGLMRegressor

ROUNDS = {"Concrete": 3, "Power plant": 1}
"""NGBoost takes minutes on the larger tables."""


def whole_fits(run):
    for name, rounds in ROUNDS.items():
        x, y, test_x, test_y = regression_split(run, name)
        yield race(
            f"{name}, {len(y):,} rows",
            partial(DIGLMRegressor().fit, x, y),
            "NGBoost",
            partial(fit_ngboost, x, y),
            rounds=rounds,
            whole_fit=True,
            accuracy=partial(_error, test_x, test_y),
            tuned=name not in SET_ASIDE,
        )


def _error(test_x, test_y, model):
    return f"RMSE {rmse(model.predict(test_x), test_y):.2f}"
