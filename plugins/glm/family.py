"""The base of the built-in families: exponential dispersion models (Jørgensen, 1987)."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Self

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.glm import GLM
from karush.core.link import MIN_MEAN, Link
from karush.toolkit.data import as_numbers

UNDERFLOW = 1e-300
"""Added to both sides of a ratio, which is then 1 where both have underflowed."""

_DISPERSION_RATE = 10.0
"""An optimiser moves log(dispersion) this many times as fast as a network's weights."""
_MAX_FLOAT32 = 1e35
"""Leaves room to add up a batch."""


class Family(GLM):
    """An exponential dispersion model, with closed forms for IRLS.

    log p(y | eta) = saturated(y) - unit_deviance(eta, y) / (2 scale), and the variance is scale · unit_variance.
    A subclass writes those three terms. They are always worked out in float64, because large counts cancel.

    Args:
        link: A registered link's name, or a `Link`.
    """

    canonical: type[Link] | None = None
    """The link under which the score is y - mean."""

    def __init__(self, link: str | Link) -> None:
        self.link: Link = registry.resolve("link", link, Link)

    @abstractmethod
    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        """The variance function V(mean)."""

    @abstractmethod
    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        """Each row's deviance at a scale of 1."""

    @abstractmethod
    def saturated(self, y: Tensor) -> Tensor:
        """The log-likelihood of the saturated model, whose mean equals `y`."""

    def valid_mean(self, y: Array) -> Array:
        """Which values can be the average of several labels, as a rate or a share is: (n,)."""
        return self.valid(y)

    def for_means(self) -> "Family":
        """The same model, with a deviance that holds for such averages too."""
        return self

    def scale(self, like: Tensor) -> Tensor:
        """What divides the deviance and multiplies the variance, in the framework of `like`."""
        return 1.0

    def unit_mean(self, eta: Tensor) -> Tensor:
        """`mean`, for an `eta` that is in float64 already."""
        return self.link.to_mean(eta)

    def mean(self, eta: Tensor) -> Tensor:
        return in_float64(self.unit_mean, eta)

    def variance(self, eta: Tensor) -> Tensor:
        return in_float64(lambda eta: self.scale(eta) * self.unit_variance(eta, self.unit_mean(eta)), eta)

    def deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        """Each row's share of the deviance, before it is divided by the scale."""
        return in_float64(self.unit_deviance, eta, y)

    def log_likelihood(self, eta: Tensor, y: Tensor) -> Tensor:
        return in_float64(lambda eta, y: self.saturated(y) - self.unit_deviance(eta, y) / 2 / self.scale(eta), eta, y)

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        return np.asarray(self.distribution(np.asarray(eta, float)).rvs(np.shape(eta), random), float)

    def start(self, y: Array) -> Array:
        """A linear predictor for each row, from its label moved halfway to the mean of all."""
        return self.link.to_predictor((y + y.mean() + MIN_MEAN) / 2)

    def score(self, eta: Array, y: Array) -> Array:
        """The slope of the log-likelihood in `eta`, at a scale of 1."""
        if self.link.acts_as(self.canonical):
            return np.asarray(y - self.unit_mean(eta))
        return self.working(eta, y)[0]

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """The `score`, and the expected information, which is the working weight of IRLS."""
        mean = self.unit_mean(eta)
        if self.link.acts_as(self.canonical):
            return y - mean, self.unit_variance(eta, mean)
        slope = self.link.slope(eta, mean)
        slope_over_variance = (slope + UNDERFLOW) / (self.unit_variance(eta, mean) + UNDERFLOW)
        return (y - mean) * slope_over_variance, slope * slope_over_variance

    def closed_forms(self) -> Self:
        return self

    @property
    def is_least_squares(self) -> bool:
        """Whether the deviance is the sum of (y - eta)², which one Newton step minimises."""
        return False

    @property
    def summary_title(self) -> str:
        return f"{super().summary_title}, {type(self.link).__name__} link"


class Dispersed(Family):
    """A family with a dispersion.

    Args:
        link: A registered link's name, or a `Link`.
        dispersion: A fixed value above 0. By default it is fitted.
    """

    log_limits = (-200.0, 200.0)
    """The range of a fitted dispersion's logarithm."""
    dispersion_is_scale = True
    """Whether the dispersion only scales the deviance, so that the coefficients do not depend on it."""

    def __init__(self, link: str | Link, dispersion: float | None = None) -> None:
        super().__init__(link)
        self.dispersion: Tensor = dispersion
        if dispersion is None:
            self.add_parameter("log_dispersion", 0.0)
        else:
            check_positive("dispersion", dispersion)

    def current_dispersion(self, like: Tensor) -> Tensor:
        """The fixed or fitted dispersion, as a scalar in the framework of `like`."""
        if self.dispersion is not None:
            return ops.asarray(self.dispersion, like)
        return ops.exp(ops.clip(self.read("log_dispersion", like) * _DISPERSION_RATE, *self.log_limits))

    def scale(self, like: Tensor) -> Tensor:
        return self.current_dispersion(like) if self.dispersion_is_scale else 1.0

    def with_dispersion(self, dispersion: float) -> "Dispersed":
        """A copy on the host whose fitted dispersion has this value."""
        return self.on_host({"log_dispersion": np.log(max(dispersion, UNDERFLOW)) / _DISPERSION_RATE})

    def with_variance_weights(self, weights: Array) -> "Dispersed":
        """A copy on the host for as many rows as there are `weights`, each of which divides its row's dispersion."""
        weighted = self.on_host()
        weighted.dispersion = self.current_dispersion(weights) / weights
        return weighted


def resolve_family(family: str | GLM, link: str | Link | None = None) -> GLM:
    """The family that a call's `family` and `link` arguments stand for."""
    if link is not None:
        if not isinstance(family, str):
            raise InputError("link= goes with a family's name. Give the link to the family itself, when you make it.")
        family = registry.create("glm", family, link=link)
    resolved: GLM = registry.resolve("glm", family, GLM)
    return resolved


def is_least_squares(family: GLM) -> bool:
    """`Family.is_least_squares`, for any family."""
    return isinstance(family, Family) and family.is_least_squares


def is_count(y: Array) -> Array:
    """Which labels are whole numbers of at least 0."""
    return np.asarray(np.isfinite(y) & (y >= 0) & (y == np.floor(y)))


def in_float64(function: Callable[..., Tensor], eta: Tensor, *others: Tensor) -> Tensor:
    """Run `function` in float64, and give its result in the dtype of `eta`."""
    eta = as_numbers("eta", eta)
    dtype = ops.dtype(eta)
    wide_eta = ops.astype(eta, "float64")
    result = function(wide_eta, *(ops.asarray(other, wide_eta) for other in others))
    if dtype == "float64":
        return result
    return ops.astype(ops.clip(result, -_MAX_FLOAT32, _MAX_FLOAT32), dtype)
