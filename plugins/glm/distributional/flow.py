"""`family="flow"`: the label follows a spline flow whose scale and shape depend on the row.

The flow acts on the label, or on its logarithm if no label is negative. Its location is whatever makes the mean equal
that of the link. Exact zeros among such labels get a probability of their own, as in a hurdle model. A whole number
stands for the values that round to it.
"""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.glm import GLM
from karush.core.link import Link
from karush.plugins.glm.distributional.spline import KNOTS, TAIL_SCALE, QuadraticSpline
from karush.plugins.glm.family import UNDERFLOW, in_float64
from karush.plugins.glm.links import Identity, Log, safe_exp

_LOG_FACTOR_LIMITS = (-30.0, 10.0)
_LOG_SCALE_LIMITS = (1e-6, 4.0)
"""Of the scale of a label's logarithm. Below, the spline's moments lose their digits, and above, they overflow."""
_FINITE_MOMENTS = 3
"""The right tail of a positive label is shortened until the moments below this order are finite."""
_MIN_WHOLE_SCALE = 0.08
"""A narrower flow would give one whole number hardly more probability, and its neighbours none."""
_FAR_FROM_ZERO = 1000
"""Labels this many standard deviations above 0 need no bound there, and their logarithms would have few digits."""
_MAX_WHOLE = 2.0**40
"""Large floats are all whole, whatever they measure."""


@attrs.frozen
class LabelRange:
    """Which values the labels take, and their size."""

    is_positive: bool = False
    """Whether they are bounded below by 0."""
    is_whole: bool = False
    zero_odds: float = 0.0
    """For labels that are never negative: the odds of a zero, times the mean. It is 0 if there is none."""
    scale: float = 1.0
    """Their standard deviation, or that of the logarithms of those above 0."""

    @classmethod
    def of(cls, y: Array) -> "LabelRange":
        is_whole = bool((y == np.round(y)).all() and np.abs(y).max() < _MAX_WHOLE)
        if y.min() < 0 or y.max() == 0 or y.min() > _FAR_FROM_ZERO * y.std():
            return cls(is_whole=is_whole, scale=float(y.std()) or 1.0)
        above_zero = y[y > 0]
        zero_odds = float(y.mean() * (len(y) / len(above_zero) - 1))
        return cls(True, is_whole, zero_odds, scale=float(np.log(above_zero).std()) or 1.0)


class LabelFlow(GLM):
    """A conditional spline flow on the label, which may be skewed, heavy-tailed or have several modes.

    eta[:, 0] sets the mean, eta[:, 1] the log of the scale, eta[:, 2] the odds against a zero, and the rest the
    spline's heights. For whole numbers, `mean` and `variance` are those before rounding.

    Args:
        link: The link of the mean. The default is the log if no label is negative, and else the identity.
        labels: The fields of a `LabelRange`. By default they come from the training labels.

    Example:
        >>> import numpy as np
        >>> family = LabelFlow()
        >>> family.prepare(np.array([0.0, 0.5, 3.0]))
        >>> eta = np.zeros((1, family.outputs))
        >>> family.mean(eta).tolist(), family.support
        ([1.0], 'numbers of at least 0')
    """

    outputs = 3 + KNOTS
    is_distributional = True

    def __init__(self, link: str | Link | None = None, *, labels: Mapping[str, Any] | None = None) -> None:
        self.link: Link | None = None if link is None else registry.resolve("link", link, Link)
        self._has_fixed_labels = labels is not None
        self._set_range(LabelRange(**(labels or {})))

    @property
    def labels(self) -> Mapping[str, Any]:
        return attrs.asdict(self.range)

    @property
    def name(self) -> str:
        return "flow"

    def prepare(self, y: Array) -> None:
        if not self._has_fixed_labels:
            self._set_range(LabelRange.of(y[np.isfinite(y)]))

    def extra_state(self) -> Mapping[str, Any]:
        return {"labels": self.labels}

    def load_extra_state(self, record: Mapping[str, Any]) -> None:
        self._set_range(LabelRange(**record["labels"]))

    def valid(self, y: Array) -> Array:
        is_valid = np.isfinite(y)
        if self.range.is_positive:
            is_valid &= y >= 0 if self.range.zero_odds else y > 0
        if self.range.is_whole:
            is_valid &= y == np.round(y)
        return np.asarray(is_valid)

    def mean(self, eta: Tensor) -> Tensor:
        return in_float64(lambda eta: self._mean_link.to_mean(eta[:, 0]), eta)

    def variance(self, eta: Tensor) -> Tensor:
        return in_float64(lambda eta: self.distribution(eta).var(), eta)

    def log_likelihood(self, eta: Tensor, y: Tensor) -> Tensor:
        return in_float64(lambda eta, y: self.distribution(eta).log_prob(y), eta, y)

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        return self.distribution(np.asarray(eta, float)).ppf(random.random(len(eta)))

    def distribution(self, eta: Tensor) -> "_RealLabels | _PositiveLabels":
        if self.range.is_positive:
            return _PositiveLabels(eta, self._mean_link, self.range)
        return _RealLabels(eta, self._mean_link, self.range)

    def _set_range(self, label_range: LabelRange) -> None:
        self.range = label_range
        self._mean_link = self.link or (Log() if label_range.is_positive else Identity())
        self.support = "whole numbers" if label_range.is_whole else "numbers"
        if label_range.is_positive:
            self.support += " of at least 0" if label_range.zero_odds else " above 0"


class _RealLabels:
    """y = location + scale · the spline's value, for each row of `eta`. The methods are named as in `scipy.stats`."""

    def __init__(self, eta: Tensor, link: Link, label_range: LabelRange) -> None:
        self._is_whole = label_range.is_whole
        self._mean = link.to_mean(eta[:, 0])
        self._scale = label_range.scale * ops.exp(ops.clip(eta[:, 1], *_LOG_FACTOR_LIMITS))
        if label_range.is_whole:
            self._scale = ops.clip(self._scale, _MIN_WHOLE_SCALE)
        self._spline = QuadraticSpline(eta[:, 3:])
        self._location = self._mean - self._scale * self._spline.mean()

    def mean(self) -> Tensor:
        return self._mean

    def var(self) -> Tensor:
        return ops.square(self._scale) * self._spline.variance()

    def log_prob(self, y: Tensor) -> Tensor:
        if self._is_whole:
            return ops.log(self._spline.probability(self._standardise(y - 0.5), self._standardise(y + 0.5)) + UNDERFLOW)
        return self._spline.log_density(self._standardise(y)) - ops.log(self._scale)

    def cdf(self, y: Array) -> Array:
        value = self._standardise(np.floor(y) + 0.5 if self._is_whole else y)
        return np.asarray(self._spline.probability(np.full_like(value, -np.inf), value))

    def ppf(self, level: Array) -> Array:
        y = self._location + self._scale * self._spline.quantile(level)
        return np.asarray(np.round(y) + 0.0 if self._is_whole else y)

    def _standardise(self, y: Tensor) -> Tensor:
        return (y - self._location) / self._scale


class _PositiveLabels:
    """As `_RealLabels` for log y, where y is not 0. A whole y of 1 stands for every value from 0 to 1.5."""

    def __init__(self, eta: Tensor, link: Link, label_range: LabelRange) -> None:
        self._range = label_range
        self._log_mean = link.log_mean(eta[:, 0])
        factor = ops.exp(ops.clip(eta[:, 1], *_LOG_FACTOR_LIMITS))
        self._scale = ops.clip(label_range.scale * factor, *_LOG_SCALE_LIMITS)
        if label_range.is_whole:
            self._scale = ops.maximum(self._scale, _MIN_WHOLE_SCALE * ops.exp(-ops.relu(self._log_mean)))
        self._spline = QuadraticSpline(eta[:, 3:], right_scale=1 / (1 / TAIL_SCALE + _FINITE_MOMENTS * self._scale))
        self._growth = self._spline.exponential_moment(self._scale)
        self._log_above_zero = ops.zeros_like(self._scale)
        if label_range.zero_odds:
            # A row with a higher mean starts with fewer zeros.
            self._log_odds_above_zero = eta[:, 2] + self._log_mean - math.log(label_range.zero_odds)
            self._log_above_zero = -ops.softplus(-self._log_odds_above_zero)
        self._location = self._log_mean - self._log_above_zero - ops.log(self._growth)

    def mean(self) -> Tensor:
        return safe_exp(self._log_mean)

    def var(self) -> Tensor:
        relative_square = self._spline.exponential_moment(2 * self._scale) / ops.square(self._growth)
        return ops.square(self.mean()) * (relative_square * ops.exp(-self._log_above_zero) - 1)

    def log_prob(self, y: Tensor) -> Tensor:
        if not self._range.zero_odds:
            return self._log_prob_above_zero(y)
        above_zero = self._log_above_zero + self._log_prob_above_zero(ops.where(y > 0, y, ops.ones_like(y)))
        return ops.where(y > 0, above_zero, self._log_above_zero - self._log_odds_above_zero)

    def cdf(self, y: Array) -> Array:
        edge = np.where(y >= 1, np.floor(y) + 0.5, 0) if self._range.is_whole else y
        value = self._standardise(np.maximum(edge, UNDERFLOW))
        above = np.where(edge > 0, self._spline.probability(value, np.full_like(value, np.inf)), 1)
        return np.asarray(np.where(y < 0, 0, 1 - np.exp(self._log_above_zero) * above))

    def ppf(self, level: Array) -> Array:
        level_above_zero = np.maximum(1 - (1 - level) / np.exp(self._log_above_zero), 0)
        y = safe_exp(self._location + self._scale * self._spline.quantile(level_above_zero))
        y = np.maximum(np.round(y), 1) if self._range.is_whole else np.maximum(y, UNDERFLOW)
        return np.asarray(np.where(level_above_zero > 0, y, 0) if self._range.zero_odds else y)

    def _log_prob_above_zero(self, y: Tensor) -> Tensor:
        if not self._range.is_whole:
            return self._spline.log_density(self._standardise(y)) - ops.log(self._scale * y)
        low = ops.where(y > 1, y - 0.5, ops.zeros_like(y) + UNDERFLOW)
        return ops.log(self._spline.probability(self._standardise(low), self._standardise(y + 0.5)) + UNDERFLOW)

    def _standardise(self, y: Tensor) -> Tensor:
        return (ops.log(y) - self._location) / self._scale
