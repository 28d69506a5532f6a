"""Checks on a fitted flow or DIGLM. Each is a record of plain numbers, whose `plot` gives one small figure."""

from typing import TYPE_CHECKING, Protocol, Self

import attrs
import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, check_count
from karush.core.glm import GLM
from karush.core.solver import History
from karush.plugins.flows.tabular.fidelity import Nearness as Nearness
from karush.plugins.flows.tabular.fidelity import detector_auc as detector_auc
from karush.plugins.flows.tabular.fidelity import nearness as nearness
from karush.plugins.flows.tabular.spline_flow import SplineFlow
from karush.toolkit.data import Dataset, check_aligned, check_labels, is_unlabelled, to_float64
from karush.toolkit.families import randomised_ranks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SERIES = {
    "objective": "Loss",
    "label_nll": "Label negative log-likelihood",
    "feature_nll": "Feature negative log-likelihood",
    "accuracy": "Accuracy",
}
_HISTOGRAM_BINS = 40
_HISTOGRAM_RANGE = (0.005, 0.995)
"""The quantiles between which a histogram is drawn."""
_REJECTED_SHARES = np.arange(19) / 20


class HasFlow(Protocol):
    """A model whose features come from a `SplineFlow`, as a DIGLM's do."""

    @property
    def flow(self) -> SplineFlow: ...


class HybridModel(Protocol):
    """A model of both p(y | x) and p(x), as a DIGLM is. Calling it gives the linear predictor."""

    @property
    def family(self) -> GLM: ...

    def __call__(self, x: Tensor, *, offset: Tensor) -> Tensor: ...

    def log_prob(self, x: Tensor) -> Tensor: ...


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

    @classmethod
    def of(cls, name: str, data: Array, drawn: Array, weights: Array) -> Self:
        """Compare the `data`, which have these `weights`, with the values that were `drawn`."""
        shares = weights / weights.sum()
        value_of_row = np.unique(np.r_[data, drawn], return_inverse=True)[1]
        differences = np.bincount(value_of_row, np.r_[shares, np.full(len(drawn), -1 / len(drawn))])
        distance = float(np.abs(np.cumsum(differences)).max())
        edges = _histogram_edges(drawn)
        data_shares = np.histogram(data, edges, weights=shares)[0]
        return cls(name, distance, edges, data_shares, np.histogram(drawn, edges)[0] / len(drawn))

    def plot(self) -> "Figure":
        """The two histograms."""
        figure, axes = _make_axes(f"Kolmogorov-Smirnov distance {self.distance:.3f}", self.name, "Share of rows")
        axes.stairs(self.data, self.edges, fill=True, alpha=0.4, label="Data")
        axes.stairs(self.samples, self.edges, linewidth=1.5, label="Samples")
        axes.legend(frameon=False)
        return figure


@attrs.frozen(eq=False)
class Reliability:
    """What the model `predicted` beside what was `observed`, and their mean absolute gap, `error`.

    For classes, these are probabilities, in bins of about equal numbers of rows. Otherwise they are the levels of
    prediction intervals, and the shares of labels inside.
    """

    of_classes: bool
    predicted: Array
    observed: Array
    error: float

    @classmethod
    def of_probabilities(cls, probabilities: Array, y: Array, weights: Array, bins: int = 10) -> Self:
        """From the probability of the class 1, (n,), or of each class, (n, k), in which case the likeliest counts."""
        outcomes = y
        if probabilities.ndim == 2:
            outcomes = probabilities.argmax(1) == y
            probabilities = probabilities.max(1)
        edges = np.quantile(probabilities, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf")
        bin_of_row = np.unique(np.searchsorted(edges, probabilities), return_inverse=True)[1]
        totals = np.bincount(bin_of_row, weights)
        predicted = np.bincount(bin_of_row, weights * probabilities) / totals
        observed = np.bincount(bin_of_row, weights * outcomes) / totals
        return cls(True, predicted, observed, float(np.average(np.abs(observed - predicted), weights=totals)))

    def plot(self) -> "Figure":
        """The reliability diagram."""
        x_label = "Predicted probability" if self.of_classes else "Level of the prediction interval"
        figure, axes = _make_axes(f"Calibration error {self.error:.3f}", x_label, "Observed share")
        axes.plot((0, 1), (0, 1), color="0.6", linestyle="--")
        axes.plot(self.predicted, self.observed, marker="o")
        return figure


@attrs.frozen(eq=False)
class Rejection:
    """The `score` on the rows that are left when each share in `rejected` is dropped, lowest density first."""

    metric: str
    rejected: Array
    score: Array

    @classmethod
    def of_scores(cls, metric: str, scores: Array, log_prob: Array, weights: Array) -> Self:
        """From each row's own score and log density."""
        densest_first = np.argsort(-log_prob)
        kept_weight = np.cumsum(weights[densest_first])
        # The factor keeps rounding from reaching past the last row.
        last_kept = np.searchsorted(kept_weight, (1 - _REJECTED_SHARES) * kept_weight[-1] * (1 - 1e-12))
        mean_scores = np.cumsum((weights * scores)[densest_first])[last_kept] / kept_weight[last_kept]
        return cls(metric, _REJECTED_SHARES.copy(), mean_scores)

    def plot(self) -> "Figure":
        """The score against the share rejected."""
        title = "Abstaining on rows of low density"
        figure, axes = _make_axes(title, "Share of rows rejected", self.metric.capitalize())
        axes.plot(self.rejected, self.score, marker="o", markersize=3)
        return figure


def plot_training(history: History, series: str = "objective") -> "Figure":
    """One series of a fit's history, measured on its held-out rows if it had any.

    Args:
        history: A fitted model's `history`.
        series: "objective", or for a DIGLM also "label_nll", "feature_nll" or "accuracy".
    """
    check_choice("series", series, [name for name in _SERIES if name in history])
    figure, axes = _make_axes("Training", "Step", _SERIES[series])
    axes.plot(history["step"], history[series], label="Validation")
    if series == "objective":
        axes.plot(history["step"], history["batch_objective"], color="0.6", label="Training batches")
        axes.legend(frameon=False)
    return figure


def marginals(
    model: SplineFlow | HasFlow, x: Tensor, *, weights: Tensor = None, samples: int = 20_000, seed: int = 0
) -> list[Marginal]:
    """Compare each column of the data with that of samples.

    Args:
        model: A `SplineFlow` or a DIGLM.
        x: The data, (n, features).
        weights: The rows' weights or counts, (n,).
        samples: How many rows to draw.
        seed: Fixes the draw.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> x = np.random.default_rng(0).normal(size=(500, 1))
        >>> flow = flows.SplineFlow(1, layers=1).prepare(x)
        >>> [each.distance < 0.1 for each in flows.diagnostics.marginals(flow, x, samples=1000)]
        [True]
    """
    flow = model if isinstance(model, SplineFlow) else model.flow
    check_count("samples", samples)
    dataset = flow.check_dataset(Dataset(x, weights=weights))
    drawn = flow.sample(samples, seed=seed)
    names = flow.names or [f"Column {column}" for column in range(flow.features)]
    columns = zip(names, np.asarray(dataset.x).T, drawn.T, strict=True)
    return [Marginal.of(*column, np.asarray(dataset.total_weights)) for column in columns]


def reliability(
    model: HybridModel, x: Tensor, y: Tensor, *, offset: Tensor = None, weights: Tensor = None, bins: int = 10
) -> Reliability:
    """How well a DIGLM is calibrated. With several classes, the probability is that of the likeliest.

    Args:
        model: A fitted DIGLM.
        x: The features, (n, features).
        y: The labels, (n,). Unlabelled rows are left out.
        offset: As in the fit, (n,).
        weights: The rows' weights or counts, (n,).
        bins: How many bins of probabilities, or levels of intervals.
    """
    check_count("bins", bins)
    eta, y, weights, _ = _score_labelled_rows(model, x, y, offset, weights)
    decisions = model.family.most_likely(eta)
    if decisions is None:
        levels = np.arange(1, bins + 1) / (bins + 1)
        least_level = np.abs(2 * randomised_ranks(model.family, eta, y) - 1)
        coverage = np.array([np.average(least_level <= level, weights=weights) for level in levels])
        return Reliability(False, levels, coverage, float(np.abs(coverage - levels).mean()))
    return Reliability.of_probabilities(model.family.mean(eta), y, weights, bins)


def rejection(model: HybridModel, x: Tensor, y: Tensor, *, offset: Tensor = None, weights: Tensor = None) -> Rejection:
    """Whether a DIGLM's mistakes lie where its density is low: accuracy for classes, or else mean absolute error.

    The arguments are those of `reliability`.
    """
    eta, y, weights, is_used = _score_labelled_rows(model, x, y, offset, weights)
    decisions = model.family.most_likely(eta)
    scores = np.abs(model.family.mean(eta) - y) if decisions is None else decisions == y
    metric = "mean absolute error" if decisions is None else "accuracy"
    return Rejection.of_scores(metric, scores, to_float64(model.log_prob(x))[is_used], weights)


def _score_labelled_rows(
    model: HybridModel, x: Tensor, y: Tensor, offset: Tensor, weights: Tensor
) -> tuple[Array, Array, Array, Array]:
    """The linear predictor, label and weight of each row that has the last two, and a mask of those rows."""
    check_aligned(x=x, y=y, offset=offset, weights=weights)
    eta = to_float64(model(x, offset=offset))
    y = to_float64(check_labels(y, len(eta), model.family, unlabelled=True))
    weights = np.asarray(Dataset(y, weights=weights).check(features="gaps").total_weights)
    is_used = (weights > 0) & ~is_unlabelled(y)
    if y.ndim > 1 or not is_used.any():
        raise InputError(f"A diagnostic needs one column of labels, but got {is_used.sum()} in the shape {y.shape}.")
    return eta[is_used], y[is_used], weights[is_used], is_used


def _histogram_edges(drawn: Array) -> Array:
    """They come from the samples alone, so that a chart's axis gives away no row of the data."""
    values = np.unique(drawn)
    low, high = np.quantile(drawn, _HISTOGRAM_RANGE, method="inverted_cdf")
    if len(values) <= 2 * _HISTOGRAM_BINS or low == high:
        half_gap = np.diff(values).min() / 2 if len(values) > 1 else 0.5
        return np.asarray(np.r_[values[0] - half_gap, (values[1:] + values[:-1]) / 2, values[-1] + half_gap])
    if (values % 1).any():
        return np.asarray(np.linspace(low, high, _HISTOGRAM_BINS + 1))
    width = np.ceil((high - low) / _HISTOGRAM_BINS)
    return np.arange(low - 0.5, high + width, width)


def _make_axes(title: str, x_label: str, y_label: str) -> tuple["Figure", "Axes"]:
    from matplotlib.figure import Figure

    figure = Figure((4.6, 3), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, fontsize=11)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
