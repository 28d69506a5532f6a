"""The Tweedie family, a compound Poisson-gamma distribution, and the series that normalises its density.

The series is from Dunn and Smyth, "Series evaluation of Tweedie exponential dispersion model densities" (2005). It has
a term for each number j of gamma amounts. With the power p and the gamma shape a = (2 - p) / (p - 1), the density of
a label y > 0 whose mean is y itself is

    exp(-peak / (p - 1)) / y · sum over j >= 1 of (peak ** (1 + a) · a ** a) ** j / (j! · Gamma(j a)),

where peak = y ** (2 - p) / (dispersion · (2 - p)). The terms form a bell around j = peak, of variance peak · (p - 1).
"The series" below is that density times y. The deviance then accounts for any other mean.
"""

import math

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.link import Link
from karush.plugins.glm.continuous import PowerVariance
from karush.plugins.glm.links import safe_exp

_STRIDED_TERMS = 96
_STRIDES_PER_DEVIATION = 5
"""Sampling a bell this finely gives its sum to the last digit."""
_POLYNOMIAL_PEAKS = (1, 3, 8, 20, 50)
"""Rows whose peak is below one of these share the terms of that peak."""
_TAIL_DEVIATIONS = 8
_TAIL_SKEW_TERMS = 12
"""Beyond these many standard deviations and further terms, the bell is below rounding error."""
_MIN_SUM = 1e-250
"""A sum below this has lost digits to underflow."""


class Tweedie(PowerVariance):
    """A Poisson number of gamma amounts, such as a year's insurance claims: exact zeros, and a density above them.

    Args:
        link: The link of the mean.
        dispersion: A fixed value above 0. By default it is fitted.
        power: The variance is dispersion · mean ** power. It lies between 1 (Poisson) and 2 (gamma).

    Example:
        >>> import numpy as np
        >>> Tweedie(dispersion=1.0).log_likelihood(np.zeros(1), np.zeros(1)).tolist()
        [-2.0]
    """

    support = "numbers of at least 0"

    def __init__(self, link: str | Link = "log", dispersion: float | None = None, *, power: float = 1.5) -> None:
        if not isinstance(power, float) or not 1 < power < 2:
            raise InputError(f"power must lie between 1 (poisson) and 2 (gamma), but got {power!r}.")
        super().__init__(link, dispersion)
        self.power = float(power)

    def valid(self, y: Array) -> Array:
        return np.asarray(super().valid(y) | (y == 0))

    def unit_deviance(self, eta: Tensor, y: Tensor) -> Tensor:
        one_minus_p = 1 - self.power
        two_minus_p = 2 - self.power
        log_mean = self.link.log_mean(eta)
        label_term = y**two_minus_p / (one_minus_p * two_minus_p)
        cross_term = y * safe_exp(one_minus_p * log_mean) / one_minus_p
        mean_term = safe_exp(two_minus_p * log_mean) / two_minus_p
        return 2 * (label_term - cross_term + mean_term)

    def saturated(self, y: Tensor) -> Tensor:
        """The log-likelihood where the mean equals y. A label of 0 is then certain."""
        amount = ops.where(y > 0, y, ops.ones_like(y))
        peak = amount ** (2 - self.power) / (self.scale(y) * (2 - self.power))
        is_numpy_vector = isinstance(peak, np.ndarray) and peak.ndim == 1
        log_series = self._grouped_series(peak, y > 0) if is_numpy_vector else self._strided_series(peak)
        return ops.where(y > 0, log_series - ops.log(amount), ops.zeros_like(y))

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        eta = np.asarray(eta, float)
        mean = self.mean(eta)
        dispersion = self.scale(eta)
        power = self.power
        counts = random.poisson(mean ** (2 - power) / (dispersion * (2 - power)))
        gamma_scale = dispersion * (power - 1) * mean ** (power - 1)
        return np.asarray(random.gamma(counts * (2 - power) / (power - 1), gamma_scale))

    def _grouped_series(self, peak: Array, is_wanted: Array) -> Array:
        """The log of the series in NumPy. Low peaks can all take the same few terms, which makes it a polynomial."""
        log_series = np.zeros_like(peak)
        remaining = np.flatnonzero(is_wanted)
        for highest in _POLYNOMIAL_PEAKS:
            is_low = peak[remaining] < highest
            if is_low.any():
                rows = remaining[is_low]
                log_series[rows] = self._polynomial_series(peak[rows], highest)
                remaining = remaining[~is_low]
        remaining = np.append(remaining, np.flatnonzero(np.isnan(log_series)))
        if len(remaining):
            log_series[remaining] = self._strided_series(peak[remaining])
        return log_series

    def _polynomial_series(self, peak: Array, highest: int) -> Array:
        """By Horner's rule, in units of the terms at the `highest` peak. NaN where that underflows."""
        deviation = (highest * (self.power - 1)) ** 0.5
        last = highest + 2 + _TAIL_DEVIATIONS * deviation + _TAIL_SKEW_TERMS * (self.power - 1)
        log_terms = self._log_terms(np.array(float(highest)), np.arange(1, last))
        log_ratio = np.log(peak / highest) / (self.power - 1)
        ratio = np.exp(log_ratio)
        total = np.zeros_like(peak)
        for coefficient in np.exp(log_terms - log_terms.max())[::-1]:
            total *= ratio
            total += coefficient
        log_total = np.log(np.where(total > _MIN_SUM, total, np.nan))
        return np.asarray(log_total + log_ratio + log_terms.max() - peak / (self.power - 1))

    def _strided_series(self, peak: Tensor) -> Tensor:
        """The log of the series in `ops`, at a fixed cost: a wide bell is summed in strides."""
        stride = ops.stop_gradient(ops.ceil(ops.sqrt(peak * (self.power - 1)) / _STRIDES_PER_DEVIATION))
        first = ops.stop_gradient(ops.clip(ops.round(peak) - _STRIDED_TERMS // 2 * stride, 1.0))
        steps = ops.reshape(ops.arange(_STRIDED_TERMS, peak), (-1, *[1] * len(peak.shape)))
        log_terms = self._log_terms(peak, first + stride * steps)
        largest = ops.stop_gradient(ops.max(log_terms, 0))
        log_total = ops.log(ops.sum(ops.exp(log_terms - largest), 0))
        return log_total + (largest - peak / (self.power - 1)) + ops.log(stride)

    def _log_terms(self, peak: Tensor, counts: Tensor) -> Tensor:
        gamma_shape = (2 - self.power) / (self.power - 1)
        log_powers = counts * ((1 + gamma_shape) * ops.log(peak) + gamma_shape * math.log(gamma_shape))
        return log_powers - (ops.lgamma(counts + 1) + ops.lgamma(counts * gamma_shape))
