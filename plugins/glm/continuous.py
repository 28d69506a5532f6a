"""Families for measurements. Their variance is the dispersion times a power of the mean."""

import math
from typing import Any

import numpy as np
import scipy

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.link import MIN_MEAN, Link
from karush.plugins.glm.family import Dispersed
from karush.plugins.glm.links import Identity, Log, safe_exp

_LOG_2_PI = math.log(2 * math.pi)


class Gaussian(Dispersed):
    """Real numbers whose variance is the dispersion. With the default link, this is least squares.

    Args:
        link: The link of the mean.
        dispersion: A fixed value above 0. By default it is fitted.

    Example:
        >>> import numpy as np
        >>> Gaussian(dispersion=0.5).variance(np.zeros(1)).round(6).tolist()
        [0.5]
    """

    support = "finite numbers"
    canonical = Identity

    def __init__(self, link: str | Link = "identity", dispersion: float | None = None) -> None:
        super().__init__(link, dispersion)

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return ops.ones_like(mean)

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        return ops.square(y - self.unit_mean(eta))

    def saturated(self, y: Tensor) -> Tensor:
        return -(_LOG_2_PI + ops.log(self.scale(y))) / 2

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.norm(self.mean(eta), np.sqrt(self.scale(eta)))

    @property
    def is_least_squares(self) -> bool:
        # A subclass with formulas of its own gets the general method.
        formulas = (Gaussian.unit_mean, Gaussian.unit_variance, Gaussian.unit_deviance)
        own_formulas = (type(self).unit_mean, type(self).unit_variance, type(self).unit_deviance)
        return own_formulas == formulas and self.link.acts_as(Identity)


class PowerVariance(Dispersed):
    """Positive labels whose variance is dispersion · mean ** power.

    The default link is the log, under which every linear predictor gives a valid mean.
    """

    support = "numbers above 0"
    power: float

    def __init__(self, link: str | Link = "log", dispersion: float | None = None) -> None:
        super().__init__(link, dispersion)

    def unit_mean(self, eta: Tensor) -> Tensor:
        return safe_exp(self.link.log_mean(eta))

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return safe_exp(self.power * self.link.log_mean(eta))

    def valid(self, y: Array) -> Array:
        return np.asarray(np.isfinite(y) & (y > 0))

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        if not self.link.acts_as(Log):
            return super().working(eta, y)
        information = safe_exp((2 - self.power) * eta) if self.power != 2 else np.ones_like(eta)
        return y * safe_exp((1 - self.power) * eta) - information, information


class Gamma(PowerVariance):
    """Positive numbers with a constant relative spread: the variance is dispersion · mean².

    Args:
        link: The link of the mean.
        dispersion: A fixed value above 0. By default it is fitted.

    Example:
        >>> import numpy as np
        >>> Gamma(dispersion=0.5).variance(np.log([2.0])).round(6).tolist()
        [2.0]
    """

    power = 2.0

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        log_ratio = ops.log(y) - self.link.log_mean(eta)
        return 2 * (safe_exp(log_ratio) - 1 - log_ratio)

    def saturated(self, y: Tensor) -> Tensor:
        shape = 1 / self.scale(y)
        return shape * (ops.log(shape) - 1) - ops.lgamma(shape) - ops.log(y)

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.gamma(1 / self.scale(eta), scale=np.maximum(self.mean(eta), MIN_MEAN) * self.scale(eta))


class InverseGaussian(PowerVariance):
    """Positive numbers with a long right tail: the variance is dispersion · mean³.

    Args:
        link: The link of the mean.
        dispersion: A fixed value above 0. By default it is fitted.

    Example:
        >>> import numpy as np
        >>> InverseGaussian(dispersion=0.5).variance(np.log([2.0])).round(6).tolist()
        [4.0]
    """

    power = 3.0

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        return ops.square(y * safe_exp(-self.link.log_mean(eta)) - 1) / y

    def saturated(self, y: Tensor) -> Tensor:
        return -(_LOG_2_PI + ops.log(self.scale(y)) + 3 * ops.log(y)) / 2

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.invgauss(np.maximum(self.mean(eta), MIN_MEAN) * self.scale(eta), scale=1 / self.scale(eta))
