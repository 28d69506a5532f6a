"""The sandwich: a few positives between two groups of negatives, with max(FPR, FNR) to minimise.

It is the minimax example of TensorFlow Constrained Optimization. The demo compares the last model of the training, the
best single one, and the best random mixture of the snapshots taken along the way.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from karush import MLP, rates
from karush.core.arrays import Array
from karush.demo import Line

PUBLISHED = {"last": 0.455, "best": 0.429, "stochastic": 0.414}
"""From TensorFlow Constrained Optimization, after 10,000 steps."""


def sandwich(rows: int = 1000, seed: int = 10) -> tuple[Array, Array]:
    """One feature: about 0 for the 5% of rows that are positive, and about -1 or 1 for the rest."""
    # The legacy generator, in this order of draws, gives the published data.
    random = np.random.RandomState(seed)
    y = random.rand(rows) > 0.95
    middle = random.normal(0, 1, rows)
    is_left = random.rand(rows) > 0.5
    sides = np.where(is_left, random.normal(-1, 1, rows), random.normal(1, 1, rows))
    return np.where(y, middle, sides)[:, None], y


def run(folder: Path) -> list[Line]:
    x, y = sandwich()
    problem = rates.RateProblem(minimize=rates.maximum(rates.fpr(), rates.fnr()))
    fitted = rates.fit(MLP(hidden=(5,)), problem, x, y, seed=0)
    classifiers = {"last": fitted.reselect("last"), "best": fitted.reselect("best"), "stochastic": fitted}
    _plot_data(x, y).savefig(folder / "sandwich-data.png")
    _plot_training(fitted).savefig(folder / "sandwich-training.png")
    _plot_decisions(classifiers, x, y).savefig(folder / "sandwich-decisions.png")
    fresh = fitted.evaluate(*sandwich(100_000, seed=0)).objective
    return [
        *(
            (f"max(FPR, FNR), {name} classifier", f"{each.verdict.objective:.3f}", f"{PUBLISHED[name]} published")
            for name, each in classifiers.items()
        ),
        ("snapshots in the mixture", str(len(fitted.members)), "3 published"),
        ("max(FPR, FNR) on fresh data", f"{fresh:.3f}", "0.402 at best"),
    ]


def _plot_data(x: Array, y: Array) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    edges = np.linspace(-4.5, 4.5, 37).tolist()
    for rows, name in ((~y, "negatives"), (y, "positives")):
        axes.hist(x[rows, 0], edges, density=True, alpha=0.55, label=f"{rows.sum()} {name}")
    axes.set(title="The sandwich data", xlabel="x", ylabel="density within the class")
    axes.legend()
    return figure


def _plot_training(classifier: rates.Classifier) -> Figure:
    history = classifier.history
    figure = Figure((7, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(history["step"], history["objective"], label="each snapshot")
    top.axhline(classifier.verdict.objective, color="black", linestyle="--", label="the stochastic classifier")
    top.set(title="Training on the sandwich", ylabel="max(FPR, FNR)")
    top.legend()
    for rate in ("fpr()", "fnr()"):
        bottom.plot(history["step"], history[rate] - classifier.verdict.objective, label=rate)
    bottom.axhline(0, color="black", linewidth=0.8)
    bottom.set(
        xlabel="step",
        ylabel="violation",
        title=f"Each rate against the bound reached, {classifier.verdict.objective:.3f}",
    )
    bottom.legend()
    return figure


def _plot_decisions(classifiers: dict[str, rates.Classifier], x: Array, y: Array) -> Figure:
    grid = np.linspace(-4.5, 4.5, 901)
    figure = Figure((7, 7), layout="constrained")
    for axes, (name, classifier) in zip(figure.subplots(3, sharex=True), classifiers.items(), strict=True):
        axes.fill_between(grid, classifier.decision_probability(grid[:, None]), alpha=0.4, color="C2")
        axes.plot(x[~y], np.full((~y).sum(), -0.07), "|", alpha=0.3, label="negatives")
        axes.plot(x[y], np.full(y.sum(), 1.07), "|", label="positives")
        axes.set(title=f"{name}: max(FPR, FNR) = {classifier.verdict.objective:.3f}", ylabel="P(decide positive)")
    axes.set(xlabel="x")
    axes.legend(loc="center right")
    return figure
