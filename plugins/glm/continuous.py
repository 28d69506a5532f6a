"""Families for measurements. Their variance is the dispersion times a power of the mean."""

import math
from typing import Any

import numpy as np
import scipy

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.glm.family import Dispersed
from karush.plugins.glm.links import TINY, Identity, Link, Log, safe_exp

_LOG_2_PI = math.log(2 * math.pi)
_TERMS = 96
_LOW_PEAKS = 1, 3, 8, 20, 50
_MIN_SUM = 1e-250


class Gaussian(Dispersed):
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


def is_least_squares(family: GLM) -> bool:
    return type(family) is Gaussian and type(family.link) is Identity


class _Positive(Dispersed):
    """The default link is the log, under which every linear predictor gives a valid mean."""

    support = "numbers above 0"
    power: float

    def __init__(self, link: str | Link = "log", dispersion: float | None = None) -> None:
        super().__init__(link, dispersion)

    def unit_mean(self, eta: Tensor) -> Tensor:
        return safe_exp(self.link.log_mean(eta))

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return safe_exp(self.power * self.link.log_mean(eta))

    def valid(self, y: Array) -> Array:
        positive: Array = np.isfinite(y) & (y > 0)
        return positive

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        if type(self.link) is not Log:
            return super().working(eta, y)
        information = safe_exp((2 - self.power) * eta) if self.power != 2 else np.ones_like(eta)
        return y * safe_exp((1 - self.power) * eta) - information, information


class Gamma(_Positive):
    power = 2.0

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        log_ratio = ops.log(y) - self.link.log_mean(eta)
        return 2 * (safe_exp(log_ratio) - 1 - log_ratio)

    def saturated(self, y: Tensor) -> Tensor:
        shape = 1 / self.scale(y)
        return shape * (ops.log(shape) - 1) - ops.lgamma(shape) - ops.log(y)

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.gamma(1 / self.scale(eta), scale=np.maximum(self.mean(eta), TINY) * self.scale(eta))


class InverseGaussian(_Positive):
    power = 3.0

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        return ops.square(y * safe_exp(-self.link.log_mean(eta)) - 1) / y

    def saturated(self, y: Tensor) -> Tensor:
        return -(_LOG_2_PI + ops.log(self.scale(y)) + 3 * ops.log(y)) / 2

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.invgauss(np.maximum(self.mean(eta), TINY) * self.scale(eta), scale=1 / self.scale(eta))


class Tweedie(_Positive):
    """A Poisson number of gamma amounts: exact zeros, and a density above them. `power` lies between 1 and 2."""

    support = "numbers of at least 0"

    def __init__(self, link: str | Link = "log", dispersion: float | None = None, *, power: float = 1.5) -> None:
        if not isinstance(power, float) or not 1 < power < 2:
            raise InputError(f"power must lie between 1 (poisson) and 2 (gamma), but got {power!r}.")
        super().__init__(link, dispersion)
        self.power = float(power)

    def valid(self, y: Array) -> Array:
        return super().valid(y) | (y == 0)  # type: ignore[no-any-return]

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        low, high, log_mean = 1 - self.power, 2 - self.power, self.link.log_mean(eta)
        return 2 * (y**high / (low * high) - y * safe_exp(low * log_mean) / low + safe_exp(high * log_mean) / high)

    def saturated(self, y: Tensor) -> Tensor:
        """By the series of Dunn and Smyth, "Series evaluation of Tweedie exponential dispersion model densities".

        Its terms form a bell around `peak`. A wide bell is summed in strides, which is as exact at a fixed cost.
        """
        amount = ops.where(y > 0, y, ops.ones_like(y))
        peak = amount ** (2 - self.power) / (self.scale(y) * (2 - self.power))
        on_host = isinstance(peak, np.ndarray) and peak.ndim == 1
        series = self._grouped_series(peak, y > 0) if on_host else self._strided_series(peak)
        return ops.where(y > 0, series - ops.log(amount), ops.zeros_like(y))

    def _grouped_series(self, peak: Array, wanted: Array) -> Array:
        """Low peaks can all take the same few terms, which makes the series a polynomial."""
        series, rest = np.zeros_like(peak), np.flatnonzero(wanted)
        for highest in _LOW_PEAKS:
            if len(rows := rest[is_low := peak[rest] < highest]):
                series[rows], rest = self._polynomial_series(peak[rows], highest), rest[~is_low]
        if len(rest := np.append(rest, np.flatnonzero(np.isnan(series)))):
            series[rest] = self._strided_series(peak[rest])
        return series

    def _polynomial_series(self, peak: Array, highest: int) -> Array:
        """By Horner's rule, in units of the terms at the `highest` peak. NaN where that underflows."""
        last = highest + 2 + 8 * (highest * (self.power - 1)) ** 0.5 + 12 * (self.power - 1)
        terms = self._log_terms(np.array(float(highest)), np.arange(1, last))
        log_ratio = np.log(peak / highest) / (self.power - 1)
        ratio, total = np.exp(log_ratio), np.zeros_like(peak)
        for coefficient in np.exp(terms - terms.max())[::-1]:
            total *= ratio
            total += coefficient
        log_total = np.log(np.where(total > _MIN_SUM, total, np.nan))
        return np.asarray(log_total + log_ratio + terms.max() - peak / (self.power - 1))

    def _strided_series(self, peak: Tensor) -> Tensor:
        stride = ops.stop_gradient(ops.ceil(ops.sqrt(peak * (self.power - 1)) / 5))
        first = ops.stop_gradient(ops.clip(ops.round(peak) - _TERMS // 2 * stride, 1.0))
        steps = ops.reshape(ops.arange(_TERMS, peak), (-1, *[1] * len(peak.shape)))
        terms = self._log_terms(peak, first + stride * steps)
        top = ops.stop_gradient(ops.max(terms, 0))
        return ops.log(ops.sum(ops.exp(terms - top), 0)) + (top - peak / (self.power - 1)) + ops.log(stride)

    def _log_terms(self, peak: Tensor, counts: Tensor) -> Tensor:
        shape = (2 - self.power) / (self.power - 1)
        terms = counts * ((1 + shape) * ops.log(peak) + shape * math.log(shape))
        return terms - (ops.lgamma(counts + 1) + ops.lgamma(counts * shape))

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        eta = np.asarray(eta, float)
        mean, scale, power = self.mean(eta), self.scale(eta), self.power
        counts = random.poisson(mean ** (2 - power) / (scale * (2 - power)))
        return np.asarray(random.gamma(counts * (2 - power) / (power - 1), scale * (power - 1) * mean ** (power - 1)))
