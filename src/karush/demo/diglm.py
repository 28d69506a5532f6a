"""XOR: a DIGLM whose flow must untangle the classes, so that a linear boundary separates them.

A DIGLM (Nalisnick and others, "Hybrid models with deep and invertible features", 2019) is a normalizing flow with a GLM
on its latent values. Its loss is -log p(x) - log p(y | x), which on a uniform square of area 4 is ln 4 at best.
"""

from pathlib import Path

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import kstest, uniform

from karush import DIGLM, flows
from karush.core.arrays import Array
from karush.core.solver import History, Progress
from karush.demo import Line

_POINTS = 3000
"""The most that a scatter plot shows."""


def xor(rows: int, seed: int) -> tuple[Array, Array]:
    """Points in a square, with the label 1 where their two coordinates differ in sign."""
    x = np.random.default_rng(seed).uniform(-1, 1, (rows, 2))
    return x, (x[:, 0] * x[:, 1] < 0).astype(float)


def run(folder: Path) -> list[Line]:
    model = DIGLM(flows.SplineFlow(features=2))
    frames = {}

    def add_frame(progress: Progress) -> None:
        frames[progress.step] = model.sample(_POINTS, seed=0)

    model.fit(*xor(32_768, seed=0), density_weight=1.0, seed=0, callback=add_frame)
    x, y = xor(16_384, seed=1)
    samples, labels = model.sample(20_000, seed=0)
    figure = Figure((9, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _scatter(left, x, y, "XOR data")
    _scatter(right, samples, labels, "Samples from the DIGLM")
    figure.savefig(folder / "xor-samples.png")
    _plot_training(model.history).savefig(folder / "xor-training.png")
    _animate(frames, folder / "xor-training.gif")
    distance = max(kstest(column, uniform(-1, 2).cdf).statistic for column in samples.T)
    return [
        ("XOR test accuracy", f"{np.mean((model.predict(x) > 0.5) == y):.4f}", "0.94 published"),
        ("XOR test loss", f"{model.loss(x, y):.3f}", "2.23 published, 1.386 at best"),
        ("Kolmogorov-Smirnov D of the samples", f"{distance:.3f}", "0.068 published"),
    ]


def _scatter(axes: Axes, x: Array, y: Array, title: str) -> None:
    axes.clear()
    axes.scatter(x[:_POINTS, 0], x[:_POINTS, 1], s=5, c=np.where(y[:_POINTS] > 0, "C1", "C0"), linewidths=0)
    axes.set(title=title, xlabel="x1", ylabel="x2", xlim=(-1.4, 1.4), ylim=(-1.4, 1.4), aspect="equal")


def _plot_training(history: History) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    loss.plot(history["step"], history["objective"], label="held-out rows")
    loss.axhline(np.log(4), color="black", linestyle="--", label="the limit, ln 4")
    loss.set(title="Loss", xlabel="step")
    loss.legend()
    accuracy.plot(history["step"], history["accuracy"])
    accuracy.set(title="Accuracy on held-out rows", xlabel="step")
    return figure


def _animate(frames: dict[int, tuple[Array, Array]], path: Path) -> None:
    figure = Figure((4, 4), dpi=90)
    figure.subplots_adjust(left=0.18, right=0.97, bottom=0.12, top=0.92)
    axes = figure.subplots()

    def draw(step: int) -> list[Axes]:
        _scatter(axes, *frames[step], f"Samples at step {step}")
        return [axes]

    FuncAnimation(figure, draw, list(frames)).save(path, writer="pillow", fps=4)
