"""Draws `overview.png`: one small problem for each of Karush's three jobs.

The data are Adult, from `examples/data`, and Engel's household budgets of 1857, which statsmodels bundles.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from statsmodels.datasets import engel

from karush import nodes
from karush.estimators import ConstrainedClassifier, DIGLMRegressor

DATA = Path(__file__).parent / "data"
GREY = "#9e9e9e"
BLUE = "#1f6fb4"
ORANGE = "#e8790c"


def draw_fair_classifier(axes):
    """Selection rates on the test rows, with and without the four-fifths rule."""
    train = pd.read_csv(DATA / "adult-train.csv.gz")
    test = pd.read_csv(DATA / "adult-test.csv.gz")
    rules = {"No constraint": [], "Ratio ≥ 0.8": ["demographic_parity('sex', ratio=0.8)"]}
    selected = {}
    for name, subject_to in rules.items():
        model = ConstrainedClassifier(subject_to=subject_to, positive=">50K", withhold=["sex"])
        model.fit(train.drop(columns="income"), train["income"])
        label = f"{name}\naccuracy {model.score(test, test['income']):.1%}"
        selected[label] = pd.Series(model.predict(test) == ">50K").groupby(test["sex"]).mean()
    pd.DataFrame(selected).T.plot.bar(ax=axes, rot=0, color=[ORANGE, BLUE], width=0.7)
    axes.set(title="Classifiers that meet a requirement", ylabel="Selection rate on test rows")
    axes.legend(frameon=False)


def draw_layer(axes):
    """Points, their projections on a polygon, and how each projection moves when its point moves up."""
    angles = np.linspace(0, 2 * np.pi, 5, endpoint=False) + 0.3
    polygon = {"G": np.column_stack([np.cos(angles), np.sin(angles)]), "h": np.ones(5)}
    turns = np.linspace(0, 2 * np.pi, 14, endpoint=False)
    points = 1.9 * np.column_stack([np.cos(turns), np.sin(turns)])
    layer = nodes.QP()
    nearest = layer(np.eye(2), -points, **polygon)
    slopes = -layer.jacobian(np.eye(2), -points, **polygon, argument="q")[:, :, 1]

    between = angles + np.pi / 5
    corners = np.column_stack([np.cos(between), np.sin(between)]) / np.cos(np.pi / 5)
    axes.fill(*corners.T, color=BLUE, alpha=0.15, linewidth=0)
    axes.text(0, 0, "Gu ≤ h", ha="center", va="center")
    axes.plot([points[:, 0], nearest[:, 0]], [points[:, 1], nearest[:, 1]], color=GREY, linewidth=0.8)
    axes.scatter(*points.T, s=18, color=GREY, label="input x")
    axes.scatter(*nearest.T, s=18, color=BLUE, label="argmin u", zorder=3)
    axes.quiver(*nearest.T, *slopes.T, color=ORANGE, scale=2, scale_units="xy", width=0.008, minlength=0, zorder=2)
    axes.plot([], [], color=ORANGE, label="∂u / ∂x₂")
    axes.set(title="Optimisation problems as layers", aspect="equal", adjustable="datalim")
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, columnspacing=0.8)
    axes.set_axis_off()


def draw_diglm(axes):
    """One model's mean, 90% prediction interval and synthetic rows."""
    households = engel.load_pandas().data
    model = DIGLMRegressor("gamma").fit(households[["income"]], households["foodexp"])
    grid = pd.DataFrame({"income": np.linspace(400, 2000, 60)})
    lower, upper = model.predict_interval(grid, level=0.9).T
    columns, labels = model.sample(120, random_state=0)

    axes.fill_between(grid["income"], lower, upper, color=BLUE, alpha=0.15, linewidth=0, label="90% interval")
    axes.plot(grid["income"], model.predict(grid), color=BLUE)
    axes.scatter(households["income"], households["foodexp"], s=9, color=GREY, label="real rows")
    axes.scatter(columns["income"], labels, s=9, color=ORANGE, label="synthetic rows")
    axes.set(title="Prediction intervals and synthetic data", xlabel="Income", ylabel="Spending on food")
    axes.set(xlim=(300, 2000), ylim=(100, 1600))
    axes.legend(frameon=False, loc="upper left")


def main():
    figure = Figure((12, 3.7), dpi=110, layout="constrained")
    panels = figure.subplots(1, 3)
    for axes, draw in zip(panels, (draw_fair_classifier, draw_layer, draw_diglm), strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
    figure.savefig("overview.png")


if __name__ == "__main__":
    main()
