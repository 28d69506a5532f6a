"""Links, which tie a family's mean to the linear predictor."""

import math
from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError

TINY = 1e-30
_LARGEST_EXPONENT = 300.0


def safe_exp(x: Tensor) -> Tensor:
    """exp in float64, continued by its tangent above 1e130 so that values and derivatives stay finite."""
    if isinstance(x, np.ndarray) and x.max(initial=0) < _LARGEST_EXPONENT:
        return np.exp(x)
    return ops.exp(ops.clip(x, max=_LARGEST_EXPONENT)) * (1 + ops.relu(x - _LARGEST_EXPONENT))


class Link(ABC):
    """eta = g(mean). Override the two logarithms where the mean can round to 0 or 1."""

    symmetric = False
    """Whether the mean at -eta is 1 minus that at eta."""

    @abstractmethod
    def to_predictor(self, mean: Array) -> Array:
        """g, in NumPy."""

    @abstractmethod
    def to_mean(self, eta: Tensor) -> Tensor:
        """The inverse of g, in `karush.ops`."""

    @abstractmethod
    def slope(self, eta: Array, mean: Array) -> Tensor:
        """d mean / d eta, in NumPy, from whichever of the two is easier."""

    def log_mean(self, eta: Tensor) -> Tensor:
        return ops.log(ops.clip(self.to_mean(eta), TINY))

    def log_complement(self, eta: Tensor) -> Tensor:
        """log(1 - mean)."""
        return self.log_mean(-eta) if self.symmetric else ops.log(ops.clip(1 - self.to_mean(eta), TINY))

    def chances(self, eta: Array) -> tuple[Array, Array]:
        """The mean and 1 - mean, in NumPy, each with all its digits."""
        return np.exp(self.log_mean(eta)), np.exp(self.log_complement(eta))


class Power(Link):
    """eta = mean ** exponent."""

    def __init__(self, exponent: float) -> None:
        if not isinstance(exponent, int | float) or not 0 < abs(exponent) < math.inf:
            raise InputError(f"exponent must be a number other than 0, which is the log link, but got {exponent!r}.")
        self.exponent = exponent

    def to_predictor(self, mean: Array) -> Array:
        return mean**self.exponent

    def to_mean(self, eta: Tensor) -> Tensor:
        return eta if self.exponent == 1 else self._in_domain(eta) ** (1 / self.exponent)

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return self._in_domain(eta) ** (1 / self.exponent - 1) / self.exponent

    def _in_domain(self, eta: Tensor) -> Tensor:
        return eta if abs(self.exponent) == 1 else ops.clip(eta, TINY)


class Identity(Power):
    def __init__(self) -> None:
        super().__init__(1)


class Inverse(Power):
    def __init__(self) -> None:
        super().__init__(-1)


class InverseSquared(Power):
    def __init__(self) -> None:
        super().__init__(-2)


class Sqrt(Power):
    def __init__(self) -> None:
        super().__init__(0.5)


class Log(Link):
    def to_predictor(self, mean: Array) -> Tensor:
        return np.log(mean)

    def to_mean(self, eta: Tensor) -> Tensor:
        return safe_exp(eta)

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return mean

    def log_mean(self, eta: Tensor) -> Tensor:
        return eta


class Logit(Link):
    symmetric = True

    def to_predictor(self, mean: Array) -> Tensor:
        return special.logit(mean)

    def to_mean(self, eta: Tensor) -> Tensor:
        return ops.sigmoid(eta)

    def slope(self, eta: Array, mean: Array) -> Tensor:
        odds = np.exp(-np.abs(eta))
        return odds / (1 + odds) ** 2

    def log_mean(self, eta: Tensor) -> Tensor:
        return -ops.softplus(-eta)

    def chances(self, eta: Array) -> tuple[Array, Array]:
        odds = np.exp(np.clip(eta, -708, 708))
        rest = 1 / (1 + odds)
        return odds * rest, rest


class Probit(Link):
    symmetric = True

    def to_predictor(self, mean: Array) -> Tensor:
        return special.ndtri(mean)

    def to_mean(self, eta: Tensor) -> Tensor:
        return ops.erfc(eta * -math.sqrt(0.5)) / 2

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return np.exp(-(eta**2) / 2) / math.sqrt(2 * math.pi)

    def log_mean(self, eta: Tensor) -> Tensor:
        """Below -20, by the asymptotic series of the normal tail."""
        square = ops.square(ops.clip(eta, max=-19.0))
        series = 1 - (1 - (3 - (15 - 105 / square) / square) / square) / square
        tail = ops.log(series) - (square + ops.log(2 * math.pi * square)) / 2
        return ops.where(eta < -20, tail, ops.log(self.to_mean(ops.clip(eta, -21.0))))

    def chances(self, eta: Array) -> tuple[Array, Array]:
        return special.ndtr(eta), special.ndtr(-eta)


class CLogLog(Link):
    """eta = log(-log(1 - mean))."""

    def to_predictor(self, mean: Array) -> Tensor:
        return np.log(-np.log1p(-mean))

    def to_mean(self, eta: Tensor) -> Tensor:
        return -ops.expm1(-ops.exp(ops.clip(eta, max=10.0)))

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return np.exp(eta - safe_exp(eta))

    def log_mean(self, eta: Tensor) -> Tensor:
        return ops.where(eta < -35, eta, ops.log(self.to_mean(ops.clip(eta, -36.0))))

    def log_complement(self, eta: Tensor) -> Tensor:
        return -safe_exp(eta)
