"""The base of the built-in families: exponential dispersion models (Jørgensen, 1987)."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.glm import GLM
from karush.plugins.glm.links import TINY, Link
from karush.toolkit.data.inputs import numbers

_DISPERSION_RATE = 10.0
"""An optimiser moves log(dispersion) this many times as fast as a network's weights."""
_UNDERFLOW = 1e-300


class Family(GLM):
    """log p(y | eta) = saturated(y) - deviance(eta, y) / (2 scale), and the variance is scale V(eta).

    A subclass writes those three terms. They are always worked out in float64, because large counts cancel.
    """

    canonical: type[Link] | None = None
    """The link under which the slope of the log-likelihood is y - mean."""

    def __init__(self, link: str | Link) -> None:
        self.link: Link = registry.resolve("link", link, Link)

    @abstractmethod
    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        """V."""

    @abstractmethod
    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def saturated(self, y: Tensor) -> Tensor:
        """The log-likelihood of a mean equal to `y`."""

    def distribution(self, eta: Array) -> Any:
        """The matching frozen distribution of `scipy.stats`, if there is one. It gives samples and quantiles."""
        return None

    def scale(self, like: Tensor) -> Tensor:
        return 1.0

    def unit_mean(self, eta: Tensor) -> Tensor:
        return self.link.to_mean(eta)

    def mean(self, eta: Tensor) -> Tensor:
        return _in_float64(self.unit_mean, eta)

    def variance(self, eta: Tensor) -> Tensor:
        return _in_float64(lambda eta: self.scale(eta) * self.unit_variance(eta, self.unit_mean(eta)), eta)

    def deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        """Each row's share of the deviance, before it is divided by the scale."""
        return _in_float64(self.unit_deviance, eta, y)

    def log_likelihood(self, eta: Tensor, y: Tensor) -> Tensor:
        return _in_float64(lambda eta, y: self.saturated(y) - self.unit_deviance(eta, y) / 2 / self.scale(eta), eta, y)

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        return np.asarray(self.distribution(np.asarray(eta, float)).rvs(np.shape(eta), random), float)

    def start(self, y: Array) -> Array:
        """A linear predictor for each row, from its label pulled halfway to the mean of all."""
        return self.link.to_predictor((y + y.mean() + TINY) / 2)

    def score(self, eta: Array, y: Array) -> Array:
        """The first half of `working`."""
        return y - self.unit_mean(eta) if type(self.link) is self.canonical else self.working(eta, y)[0]

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """The slope of the log-likelihood in `eta`, and the expected information, at a scale of 1."""
        mean = self.unit_mean(eta)
        if type(self.link) is self.canonical:
            return y - mean, self.unit_variance(eta, mean)
        slope = self.link.slope(eta, mean)
        # Where both underflow, their ratio is taken as 1.
        ratio = (slope + _UNDERFLOW) / (self.unit_variance(eta, mean) + _UNDERFLOW)
        return (y - mean) * ratio, slope * ratio


class Dispersed(Family):
    """A family with a dispersion, which is fitted unless it is given."""

    log_limits = (-200.0, 200.0)

    def __init__(self, link: str | Link, dispersion: float | None = None) -> None:
        super().__init__(link)
        self.dispersion = dispersion
        if dispersion is None:
            self.add_parameter("log_dispersion", 0.0)
        else:
            check_positive("dispersion", dispersion)

    def current_dispersion(self, like: Tensor) -> Tensor:
        if self.dispersion is not None:
            return ops.asarray(self.dispersion, like)
        return ops.exp(ops.clip(self.read("log_dispersion", like) * _DISPERSION_RATE, *self.log_limits))

    def scale(self, like: Tensor) -> Tensor:
        return self.current_dispersion(like)

    def with_dispersion(self, dispersion: float) -> "Dispersed":
        """A copy on the host whose fitted dispersion has this value."""
        return self.on_host({"log_dispersion": np.log(max(dispersion, _UNDERFLOW)) / _DISPERSION_RATE})


def resolve_family(family: str | GLM, link: str | Link | None = None) -> GLM:
    if link is not None and not isinstance(family, str):
        raise InputError("link= goes with a family's name. Give the link to the family itself, when you make it.")
    made: GLM = registry.resolve("glm", registry.create("glm", family, link=link) if link else family, GLM)  # type: ignore[arg-type]
    return made


def is_count(y: Array) -> Array:
    counts: Array = np.isfinite(y) & (y >= 0) & (y == np.floor(y))
    return counts


def _in_float64(function: Callable[..., Tensor], eta: Tensor, *others: Tensor) -> Tensor:
    eta = numbers("eta", eta)
    dtype = ops.dtype(eta)
    wide = ops.astype(eta, "float64")
    result = function(wide, *(ops.asarray(other, wide) for other in others))
    return result if dtype == "float64" else ops.astype(ops.clip(result, -1e35, 1e35), dtype)
