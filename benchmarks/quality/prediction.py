"""The DIGLM estimators with default settings beside boosted trees, on rows that neither has seen."""

import numpy as np
from scipy import stats
from sklearn.metrics import mean_poisson_deviance, roc_auc_score

from benchmarks.harness import Row
from benchmarks.problems.prediction import (
    REGRESSION,
    SET_ASIDE,
    fit_lightgbm,
    fit_ngboost,
    regression_split,
    rmse,
    split_table,
)
from karush.estimators import DIGLMClassifier, DIGLMRegressor

RMSE_ALLOWANCE = 1.1
AUC_ALLOWANCE = 0.015
FEW_ROWS = 3000
SPLITS = {"Concrete": 3}
"""A small table's test rows are too few for one split to tell."""
MAX_ROWS_FOR_NGBOOST = 10_000
"""It takes minutes on the larger tables."""
CLASSIFICATION = {
    "Taiwan credit": ("taiwan-credit.csv.gz", "default"),
    "Law school": ("law-school.csv.gz", "passed"),
    "MAGIC": ("magic.csv", "class"),
    "Adult": ("adult-train.csv", "income"),
}
DEVIANCE_GOAL = 0.03


def beside_trees(run):
    for name in REGRESSION:
        yield from regression(run, name)
    for name in CLASSIFICATION:
        yield classification(run, name)
    yield motor_claims(run)


def regression(run, name):
    figures = [_regression_figures(*regression_split(run, name, seed)) for seed in range(SPLITS.get(name, 1))]
    errors, losses = (
        {model: np.mean([each[model][kind] for each in figures]) for model in figures[0]} for kind in (0, 1)
    )
    error = errors.pop("Karush")
    loss = losses.pop("Karush")
    tuned = name not in SET_ASIDE
    goal = RMSE_ALLOWANCE * errors["LightGBM"]
    peers = "; ".join(f"{model}: {value:.3g}" for model, value in errors.items())
    yield Row(f"{name}: RMSE", f"{error:.3g}", peers, f"At most {goal:.3g}", error > goal, tuned=tuned)
    goal = min(losses.values())
    peers = "; ".join(f"{model}: {value:.2f}" for model, value in losses.items())
    yield Row(f"{name}: negative log-likelihood", f"{loss:.2f}", peers, f"Below {goal:.2f}", loss >= goal, tuned=tuned)


def _regression_figures(x, y, test_x, test_y):
    """Each model's RMSE and negative log-likelihood. LightGBM's is normal, with its held-out RMSE as the spread."""
    model = DIGLMRegressor().fit(x, y)
    figures = {"Karush": (rmse(model.predict(test_x), test_y), -model.label_log_prob(test_x, test_y).mean())}
    booster, held_out = fit_lightgbm(x, y, "l2")
    predicted = booster.predict(test_x)
    spread = rmse(booster.predict(x[held_out]), y[held_out])
    figures["LightGBM"] = rmse(predicted, test_y), -stats.norm.logpdf(test_y, predicted, spread).mean()
    if len(y) <= MAX_ROWS_FOR_NGBOOST:
        normal = fit_ngboost(x, y).pred_dist(test_x)
        figures["NGBoost"] = rmse(normal.mean(), test_y), -normal.logpdf(test_y).mean()
    return figures


def classification(run, name):
    file, target = CLASSIFICATION[name]
    table = run.table(file)
    table[target] = table[target] == table[target][0]
    x, y, test_x, test_y = split_table(table, target, training_rows=FEW_ROWS)
    area = roc_auc_score(test_y, DIGLMClassifier().fit(x, y).predict_proba(test_x)[:, 1])
    peer = roc_auc_score(test_y, fit_lightgbm(x, y, "binary")[0].predict(test_x))
    goal = peer - AUC_ALLOWANCE
    case = f"{name}, {FEW_ROWS:,} rows: AUC"
    return Row(case, f"{area:.3f}", f"LightGBM: {peer:.3f}", f"At least {goal:.3f}", area < goal, tuned=True)


def motor_claims(run):
    table = run.table("motor-claims.csv.gz").drop(columns="amount")
    table["log_exposure"] = np.log(table.pop("expo"))
    x, y, test_x, test_y = split_table(table, "nclaims")
    ours = DIGLMRegressor("poisson", offset="log_exposure").fit(x, y).predict(test_x)
    log_rate = np.log(y.sum() / np.exp(x["log_exposure"]).sum())
    offset = x.pop("log_exposure").to_numpy() + log_rate
    constant = np.exp(test_x.pop("log_exposure").to_numpy() + log_rate)
    theirs = constant * fit_lightgbm(x, y, "poisson", offset)[0].predict(test_x)
    share, peer = (
        1 - mean_poisson_deviance(test_y, each) / mean_poisson_deviance(test_y, constant) for each in (ours, theirs)
    )
    case = "Motor claims: Poisson deviance explained"
    goal = f"At least {DEVIANCE_GOAL:.1%}"
    return Row(case, f"{share:.2%}", f"LightGBM: {peer:.2%}", goal, share < DEVIANCE_GOAL, tuned=True)
