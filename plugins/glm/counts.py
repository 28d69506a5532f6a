"""Families for counts that have no upper limit."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.link import MIN_MEAN, Link
from karush.plugins.glm.family import Dispersed, Family, is_count
from karush.plugins.glm.links import Log, safe_exp

_MIN_SIZE_FOR_STIRLING = 1e3
_MIN_ROWS_FOR_TABLE = 1000
_MIN_ROWS_PER_TABLE_ENTRY = 4


class _Counts(Family):
    support = "whole numbers of at least 0"

    def valid(self, y: Array) -> Array:
        return is_count(y)

    def valid_mean(self, y: Array) -> Array:
        return np.asarray(np.isfinite(y) & (y >= 0))

    def unit_mean(self, eta: Tensor) -> Tensor:
        return safe_exp(self.link.log_mean(eta))


class Poisson(_Counts):
    """Counts whose variance is their mean.

    Args:
        link: The link of the mean.

    Example:
        >>> import numpy as np
        >>> Poisson().log_likelihood(np.zeros(1), np.zeros(1)).tolist()
        [-1.0]
    """

    canonical = Log

    def __init__(self, link: str | Link = "log") -> None:
        super().__init__(link)

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return mean

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        return 2 * (y * (log_count(y) - self.link.log_mean(eta) - 1) + self.unit_mean(eta))

    def saturated(self, y: Tensor) -> Tensor:
        return _through_lookup_table(_poisson_saturated, y)

    def distribution(self, eta: Array) -> Any:
        return scipy.stats.poisson(self.mean(eta))


class NegativeBinomial(_Counts, Dispersed):
    """Overdispersed counts, whose variance is mean + dispersion · mean² (NB2).

    Args:
        link: The link of the mean.
        dispersion: A fixed value above 0. By default it is fitted.

    Example:
        >>> import numpy as np
        >>> NegativeBinomial(dispersion=0.5).variance(np.log([4.0])).round(6).tolist()
        [12.0]
    """

    log_limits = (math.log(1e-12), 30.0)
    dispersion_is_scale = False

    def __init__(self, link: str | Link = "log", dispersion: float | None = None) -> None:
        super().__init__(link, dispersion)

    def unit_variance(self, eta: Tensor, mean: Tensor) -> Tensor:
        return mean + self.current_dispersion(mean) * mean * mean

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        dispersion = self.current_dispersion(eta)
        log_mean = self.link.log_mean(eta)
        log_ratio = ops.log1p(dispersion * y) - ops.softplus(log_mean + ops.log(dispersion))
        return 2 * (y * (log_count(y) - log_mean) - (y + 1 / dispersion) * log_ratio)

    def saturated(self, y: Tensor) -> Tensor:
        varies_by_row = len(self.current_dispersion(y).shape) > 0
        return self._saturated(y) if varies_by_row else _through_lookup_table(self._saturated, y)

    def _saturated(self, y: Tensor) -> Tensor:
        """Poisson's, and a correction. For a large size that comes from Stirling's series, as lgamma would cancel."""
        size = 1 / self.current_dispersion(y)
        growth = ops.log1p(y / size)
        exact = ops.lgamma(y + size) - ops.lgamma(size) + y * (1 - ops.log(size)) - (y + size) * growth
        series = (1 / (y + size) - 1 / size) / 12 - growth / 2
        return _poisson_saturated(y) + ops.where(size > _MIN_SIZE_FOR_STIRLING, series, exact)

    def distribution(self, eta: Array) -> Any:
        dispersion = self.current_dispersion(eta)
        return scipy.stats.nbinom(1 / dispersion, 1 / (1 + dispersion * self.mean(eta)))


def _poisson_saturated(y: Tensor) -> Tensor:
    return y * (log_count(y) - 1) - ops.lgamma(y + 1)


def _through_lookup_table(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    """`function(y)`, worked out once for each count where the host holds many small ones, or once for all zeros."""
    is_long = isinstance(y, np.ndarray) and y.size > _MIN_ROWS_FOR_TABLE
    if is_long and y.min() >= 0 and y.max() < y.size / _MIN_ROWS_PER_TABLE_ENTRY:
        counts = y.astype(np.intp)
        if (counts == y).all():
            return function(np.arange(y.max() + 1)).take(counts)
        # Rates are no whole numbers, but claims per year are mostly 0.
        nonzero = np.nonzero(y != 0)
        values = np.full(y.shape, function(np.zeros(1)))
        values[nonzero] = function(y[nonzero])
        return values
    return function(y)


def log_count(count: Tensor) -> Tensor:
    """log, but finite at a count of 0, for terms that are multiplied by the count."""
    return ops.log(ops.clip(count, MIN_MEAN))
