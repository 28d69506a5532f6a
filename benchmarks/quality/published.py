"""The problems that the methods' papers and tutorials use, with default settings.

Each table loses its duplicate rows, and is then split 80/20 by the seed.
"""

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import karush as ks
from benchmarks.harness import Row
from benchmarks.problems.flows import xor_rows
from benchmarks.problems.rates import WORST_RATE, adult_example, sandwich_rows
from karush import flows, glm, rates

SANDWICH_SEEDS = 10
XOR_SEEDS = 5
WINE_SPLITS = 3
BIKE_GAIN = 0.5


def reference_problems(run):
    for problem in (sandwich, adult, xor, magic, wine, bike):
        yield from problem(run)


def _at_most(case, value, goal, peer="", style=".3f"):
    return Row(case, f"{value:{style}}", peer, f"At most {goal:{style}}", value > goal, tuned=True)


def _at_least(case, value, goal, peer="", style=".3f"):
    return Row(case, f"{value:{style}}", peer, f"At least {goal:{style}}", value < goal, tuned=True)


def _split(table, target, seed=0):
    table = table.drop_duplicates().sample(frac=1, random_state=seed)
    train = table[: len(table) * 4 // 5]
    test = table[len(train) :]
    return train.drop(columns=target), train[target], test.drop(columns=target), test[target]


def sandwich(run):
    x, y = sandwich_rows()
    fresh_x, fresh_y = sandwich_rows(200_000, seed=0)
    fits = [rates.fit(ks.MLP(hidden=(5,)), WORST_RATE, x, y, seed=seed) for seed in range(SANDWICH_SEEDS)]
    worst = max(fit.verdict.objective for fit in fits)
    fresh = np.mean([fit.evaluate(fresh_x, fresh_y).objective for fit in fits])
    yield _at_most("Sandwich: max(FPR, FNR), worst of ten seeds", worst, 0.414, "TFCO, published: 0.414")
    yield _at_most("Sandwich: its mean on fresh rows", fresh, 0.43, "The best possible: 0.402")


def adult(run):
    example = adult_example()
    train, test = example.load()
    classifier = rates.fit(ks.MLP(hidden=()), example.PROBLEM, train.x, train.y, groups=train.groups)
    test_error = classifier.evaluate(test.x, test.y, groups=test.groups).objective
    training_error = classifier.verdict.objective
    yield _at_most("Adult, linear: training error", training_error, 0.1413, "TFCO, published: 0.1413", ".4f")
    yield _at_most("Adult, linear: test error", test_error, 0.144, "TFCO, published: 0.1433", ".4f")


def xor(run):
    accuracies = []
    losses = []
    distances = []
    for seed in range(XOR_SEEDS):
        x, y, test_x, test_y = xor_rows(seed)
        model = ks.DIGLM(flows.SplineFlow(2)).fit(x, y, density_weight=1.0, seed=seed)
        accuracies.append(((model.predict(test_x) > 0.5) == test_y).mean())
        losses.append(model.loss(test_x, test_y))
        samples, _ = model.sample(20_000, seed=seed)
        distances += [stats.kstest(column, "uniform", (-1, 2)).statistic for column in samples.T]
    yield _at_least("XOR: accuracy, worst of five seeds", min(accuracies), 0.995, style=".4f")
    yield _at_most("XOR: loss, worst of five seeds", max(losses), 1.44, "The best possible: 1.386")
    yield _at_most("XOR: Kolmogorov-Smirnov distance of samples, worst", max(distances), 0.02)


def magic(run):
    table = run.table("magic.csv")
    table["class"] = pd.factorize(table["class"])[0]
    x, y, test_x, test_y = _split(table, "class")
    model = ks.DIGLM(flows.SplineFlow(10)).fit(x, y)
    boosted = HistGradientBoostingClassifier(random_state=0).fit(x, y)
    peer = f"Gradient boosting: {roc_auc_score(test_y, boosted.decision_function(test_x)):.3f}"
    yield _at_least("MAGIC: AUC", roc_auc_score(test_y, model.predict(test_x)), 0.935, peer)
    yield _at_most("MAGIC: negative log-likelihood of the features", -model.log_prob(test_x).mean(), 25.8, style=".1f")


def wine(run):
    white = run.table("wine-white.csv", sep=";")
    red = run.table("wine-red.csv", sep=";").drop_duplicates()
    caught = []
    rejected = []
    for seed in range(WINE_SPLITS):
        x, y, test_x, _ = _split(white, "quality", seed)
        model = ks.DIGLM(flows.SplineFlow(11), "gaussian").fit(x, y, seed=seed)
        caught.append(model.is_outlier(red).mean())
        rejected.append(model.is_outlier(test_x).mean())
    yield _at_least("Wine, fitted on white: red called an outlier", np.mean(caught), 0.9, style=".0%")
    yield _at_most("Wine: held-out white called an outlier", np.mean(rejected), 0.07, style=".0%")


def bike(run):
    table = run.table("bike-hourly.csv").drop(columns=["instant", "dteday", "casual", "registered"])
    x, y, test_x, test_y = _split(table, "cnt")
    model = ks.DIGLM(flows.SplineFlow(12), "negative_binomial").fit(x, y)
    # Weekday and holiday fix the working day, so the plain GLM needs a little ridge.
    one_hot = pd.get_dummies(pd.concat([x, test_x]), columns=x.columns[:8], drop_first=True, dtype=float)
    plain = glm.fit(one_hot[: len(x)], y, "negative_binomial", ridge=0.01)
    plain_loss = -plain.label_log_prob(one_hot[len(x) :], test_y).mean()
    loss = -model.label_log_prob(test_x, test_y).mean()
    peer = f"A plain GLM: {plain_loss:.2f}"
    yield _at_most("Bike: negative log-likelihood of the counts", loss, plain_loss - BIKE_GAIN, peer, ".2f")
