"""Checks on a fitted flow or DIGLM. Each is a record of plain numbers, whose `plot` gives one small figure."""

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_choice, check_count
from karush.core.solver import History
from karush.plugins.glm import generic
from karush.toolkit.data import inputs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SERIES = {
    "objective": "Loss",
    "label_nll": "Label negative log-likelihood",
    "feature_nll": "Feature negative log-likelihood",
    "accuracy": "Accuracy",
}
_BINS = 40


@attrs.frozen(eq=False)
class Marginal:
    """One column of the data beside the same column of samples, as shares of rows between `edges`.

    `distance` is the Kolmogorov-Smirnov statistic: the largest gap between the two distribution functions.
    """

    name: str
    distance: float
    edges: Array
    data: Array
    samples: Array

    def plot(self) -> "Figure":
        figure, axes = _panel(f"Kolmogorov-Smirnov distance {self.distance:.3f}", self.name, "Share of rows")
        axes.stairs(self.data, self.edges, fill=True, alpha=0.4, label="Data")
        axes.stairs(self.samples, self.edges, linewidth=1.5, label="Samples")
        axes.legend(frameon=False)
        return figure


@attrs.frozen(eq=False)
class Reliability:
    """What the model `predicted` beside what was `observed`, and their mean absolute gap, `error`.

    For classes, these are chances, in bins of about equal numbers of rows. Otherwise they are the levels of
    prediction intervals, and the shares of labels inside.
    """

    of_classes: bool
    predicted: Array
    observed: Array
    error: float

    def plot(self) -> "Figure":
        across = "Predicted chance" if self.of_classes else "Level of the prediction interval"
        figure, axes = _panel(f"Calibration error {self.error:.3f}", across, "Observed share")
        axes.plot((0, 1), (0, 1), color="0.6", linestyle="--")
        axes.plot(self.predicted, self.observed, marker="o")
        return figure


@attrs.frozen(eq=False)
class Rejection:
    """The `score` on the rows that are left when each share in `rejected` is dropped, lowest density first."""

    metric: str
    rejected: Array
    score: Array

    def plot(self) -> "Figure":
        figure, axes = _panel("Abstaining on rows of low density", "Share of rows rejected", self.metric.capitalize())
        axes.plot(self.rejected, self.score, marker="o", markersize=3)
        return figure


def plot_training(history: History, series: str = "objective") -> "Figure":
    """One series of a fit's history, measured on its held-out rows if it had any."""
    check_choice("series", series, [name for name in _SERIES if name in history])
    figure, axes = _panel("Training", "Step", _SERIES[series])
    axes.plot(history["step"], history[series], label="Validation")
    if series == "objective":
        axes.plot(history["step"], history["batch_objective"], color="0.6", label="Training batches")
        axes.legend(frameon=False)
    return figure


def marginals(model: Any, x: Any, *, weights: Any = None, samples: int = 20_000, seed: int = 0) -> list[Marginal]:
    """Compare each column of `x` with samples from a `SplineFlow` or a DIGLM."""
    flow = getattr(model, "flow", model)
    check_count("samples", samples)
    data = inputs.host(inputs.table(x, flow.features, flow.names))
    weights, drawn = inputs.row_weights(weights, len(data)), flow.sample(samples, seed=seed)
    names = flow.names or [f"Column {column}" for column in range(flow.features)]
    return [_marginal(*each, weights) for each in zip(names, data.T, drawn.T, strict=True)]


def reliability(model: Any, x: Any, y: Any, *, offset: Any = None, weights: Any = None, bins: int = 10) -> Reliability:
    """How well a DIGLM knows its own uncertainty. With several classes, the chance is that of the likeliest."""
    check_count("bins", bins)
    eta, y, weights, _ = _labelled(model, x, y, offset, weights)
    if not hasattr(model.family, "most_likely"):
        levels = np.arange(1, bins + 1) / (bins + 1)
        below = generic.ranks(model.family, eta, y)
        inside = np.array([np.average(np.abs(2 * below - 1) <= level, weights=weights) for level in levels])
        return Reliability(False, levels, inside, float(np.abs(inside - levels).mean()))
    chances = model.family.mean(eta)
    chances, hits = (chances, y) if chances.ndim == 1 else (chances.max(1), model.family.most_likely(eta) == y)
    edges = np.quantile(chances, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf")
    which = np.unique(np.searchsorted(edges, chances), return_inverse=True)[1]
    totals = np.bincount(which, weights)
    predicted, observed = (np.bincount(which, weights * each) / totals for each in (chances, hits))
    return Reliability(True, predicted, observed, float(np.average(np.abs(observed - predicted), weights=totals)))


def rejection(model: Any, x: Any, y: Any, *, offset: Any = None, weights: Any = None) -> Rejection:
    """Whether a DIGLM's mistakes lie where its density is low: accuracy for classes, or else mean absolute error."""
    eta, y, weights, used = _labelled(model, x, y, offset, weights)
    classes = hasattr(model.family, "most_likely")
    scores = model.family.most_likely(eta) == y if classes else np.abs(model.family.mean(eta) - y)
    order = np.argsort(-inputs.host(model.log_prob(x))[used])
    kept, rejected = np.cumsum(weights[order]), np.arange(19) / 20
    last = np.searchsorted(kept, (1 - rejected) * kept[-1] * (1 - 1e-12))
    score = np.cumsum((weights * scores)[order])[last] / kept[last]
    return Rejection("accuracy" if classes else "mean absolute error", rejected, score)


def _labelled(model: Any, x: Any, y: Any, offset: Any, weights: Any) -> tuple[Array, Array, Array, Array]:
    eta = inputs.host(model(x, offset=offset))
    y = inputs.host(inputs.labels(y, len(eta), model.family, unlabelled=True))
    weights = inputs.row_weights(weights, len(eta))
    used = (weights > 0) & ~inputs.is_unlabelled(y)
    if y.ndim > 1 or not used.any():
        raise InputError(f"A diagnostic needs one column of labels, but got {used.sum()} in the shape {y.shape}.")
    return eta[used], y[used], weights[used], used


def _marginal(name: str, data: Array, drawn: Array, weights: Array) -> Marginal:
    shares = np.r_[weights / weights.sum(), np.full(len(drawn), -1 / len(drawn))]
    values, which = np.unique(np.r_[data, drawn], return_inverse=True)
    distance = float(np.abs(np.cumsum(np.bincount(which, shares))).max())
    low, high = np.quantile(data, (0.005, 0.995), method="inverted_cdf")
    if len(values) <= 2 * _BINS or low == high:
        half_gap = np.diff(values).min() / 2 if len(values) > 1 else 0.5
        edges = np.r_[values[0] - half_gap, (values[1:] + values[:-1]) / 2, values[-1] + half_gap]
    elif (values % 1).any():
        edges = np.linspace(low, high, _BINS + 1)
    else:
        width = np.ceil((high - low) / _BINS)
        edges = np.arange(low - 0.5, high + width, width)
    heights = np.histogram(data, edges, weights=shares[: len(data)])[0], np.histogram(drawn, edges)[0] / len(drawn)
    return Marginal(name, distance, edges, *heights)


def _panel(title: str, across: str, up: str) -> tuple["Figure", "Axes"]:
    from matplotlib.figure import Figure

    figure = Figure((4.6, 3), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, fontsize=11)
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(up)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
