"""Families for counts that have no upper limit."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.glm.family import Dispersed, Family, is_count
from karush.plugins.glm.links import Link, Log, safe_exp


class _Counts(Family):
    support = "whole numbers of at least 0"

    def valid(self, y: Array) -> Array:
        return is_count(y)

    def unit_mean(self, eta: Tensor) -> Tensor:
        return safe_exp(self.link.log_mean(eta))


class Poisson(_Counts):
    canonical = Log

    def __init__(self, link: str | Link = "log") -> None:
        super().__init__(link)

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return mean

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        return 2 * (y * (log_count(y) - self.link.log_mean(eta) - 1) + self.unit_mean(eta))

    def saturated(self, y: Tensor) -> Tensor:
        return _by_table(_poisson_saturated, y)

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.poisson(self.mean(eta))


class NegativeBinomial(_Counts, Dispersed):
    """Counts whose variance is mean + dispersion mean²."""

    log_limits = (math.log(1e-12), 30.0)

    def __init__(self, link: str | Link = "log", dispersion: float | None = None) -> None:
        super().__init__(link, dispersion)

    def scale(self, like: Tensor) -> Tensor:
        return 1.0

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return mean + self.current_dispersion(mean) * mean * mean

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        dispersion, log_mean = self.current_dispersion(eta), self.link.log_mean(eta)
        log_ratio = ops.log1p(dispersion * y) - ops.softplus(log_mean + ops.log(dispersion))
        return 2 * (y * (log_count(y) - log_mean) - (y + 1 / dispersion) * log_ratio)

    def saturated(self, y: Tensor) -> Tensor:
        return _by_table(self._saturated, y)

    def _saturated(self, y: Tensor) -> Tensor:
        """Poisson's, and a correction. For a large size that comes from Stirling's series, as lgamma would cancel."""
        size = 1 / self.current_dispersion(y)
        growth = ops.log1p(y / size)
        exact = ops.lgamma(y + size) - ops.lgamma(size) + y * (1 - ops.log(size)) - (y + size) * growth
        series = (1 / (y + size) - 1 / size) / 12 - growth / 2
        return _poisson_saturated(y) + ops.where(size > 1e3, series, exact)

    def distribution(self, eta: Array) -> Any:
        dispersion = self.current_dispersion(eta)
        return scipy.stats.nbinom(1 / dispersion, 1 / (1 + dispersion * self.mean(eta)))


def _poisson_saturated(y: Tensor) -> Tensor:
    return y * (log_count(y) - 1) - ops.lgamma(y + 1)


def _by_table(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    """`function(y)`, worked out once for each count where the host holds many small ones."""
    if not (isinstance(y, np.ndarray) and y.size > 1000 and y.min() >= 0 and y.max() < y.size / 4):
        return function(y)
    counts = y.astype(np.intp)
    return function(np.arange(y.max() + 1)).take(counts) if (counts == y).all() else function(y)


def log_count(count: Tensor) -> Tensor:
    """log, with 0 at a count of 0, for terms that are multiplied by the count."""
    return ops.log(ops.clip(count, 1.0))
