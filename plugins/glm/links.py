"""The built-in links. Each keeps its logarithms accurate where the mean rounds to 0 or 1."""

import math

import numpy as np
from scipy import special

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.link import MIN_MEAN, Link

_MAX_EXPONENT = 300.0
"""The square of exp(300) is still finite in float64."""
_MAX_LOG_ODDS = 708
"""The largest whole number whose exponential and its reciprocal are both normal floats."""
_PROBIT_TAIL = -20.0
_CLOGLOG_TAIL = -35.0
"""Below these, the logarithm of the mean comes from its asymptotic form."""
_CLOGLOG_SATURATION = 10.0
"""Above this, the mean is 1 to the last digit."""


def safe_exp(x: Tensor) -> Tensor:
    """exp in float64, continued by its tangent above 1e130 so that values and derivatives stay finite."""
    if isinstance(x, np.ndarray) and x.max(initial=0) < _MAX_EXPONENT:
        return np.exp(x)
    return ops.exp(ops.clip(x, max=_MAX_EXPONENT)) * (1 + ops.relu(x - _MAX_EXPONENT))


class Power(Link):
    """eta = mean ** exponent.

    Args:
        exponent: Any finite number but 0, which is the log link.

    Example:
        >>> import numpy as np
        >>> Power(0.5).to_mean(np.array([3.0])).tolist()
        [9.0]
    """

    def __init__(self, exponent: float) -> None:
        if not isinstance(exponent, int | float) or not 0 < abs(exponent) < math.inf:
            raise InputError(f"exponent must be a number other than 0, which is the log link, but got {exponent!r}.")
        self.exponent = exponent

    def to_predictor(self, mean: Array) -> Array:
        return mean**self.exponent

    def to_mean(self, eta: Tensor) -> Tensor:
        return eta if self.exponent == 1 else self._clip_to_domain(eta) ** (1 / self.exponent)

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return self._clip_to_domain(eta) ** (1 / self.exponent - 1) / self.exponent

    def _clip_to_domain(self, eta: Tensor) -> Tensor:
        return eta if abs(self.exponent) == 1 else ops.clip(eta, MIN_MEAN)


class Identity(Power):
    """eta = mean."""

    def __init__(self) -> None:
        super().__init__(1)


class Inverse(Power):
    """eta = 1 / mean."""

    def __init__(self) -> None:
        super().__init__(-1)


class InverseSquared(Power):
    """eta = 1 / mean²."""

    def __init__(self) -> None:
        super().__init__(-2)


class Sqrt(Power):
    """eta = sqrt(mean)."""

    def __init__(self) -> None:
        super().__init__(0.5)


class Log(Link):
    """eta = log(mean)."""

    def to_predictor(self, mean: Array) -> Tensor:
        return np.log(mean)

    def to_mean(self, eta: Tensor) -> Tensor:
        return safe_exp(eta)

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return mean

    def log_mean(self, eta: Tensor) -> Tensor:
        return eta


class Squareplus(Link):
    """mean = (eta + sqrt(eta² + 4 width²)) / 2: the identity for a large eta, bent so that the mean stays above 0.

    From Barron, "Squareplus: a softplus-like algebraic rectifier" (2021).

    Args:
        width: The mean at eta = 0.
    """

    def __init__(self, width: float = 1.0) -> None:
        check_positive("width", width)
        self.width = width

    def to_predictor(self, mean: Array) -> Array:
        return mean - self.width * (self.width / mean)

    def to_mean(self, eta: Tensor) -> Tensor:
        # The formula itself would cancel below 0.
        return self.width * ops.exp(ops.asinh(eta / (2 * self.width)))

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return 1 / (1 + np.square(self.width / mean))


class Logit(Link):
    """eta = log(mean / (1 - mean))."""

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

    def probabilities(self, eta: Array) -> tuple[Array, Array]:
        odds = np.exp(np.clip(eta, -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
        failure = 1 / (1 + odds)
        return odds * failure, failure


class Probit(Link):
    """eta is the standard normal quantile of the mean."""

    symmetric = True

    def to_predictor(self, mean: Array) -> Tensor:
        return special.ndtri(mean)

    def to_mean(self, eta: Tensor) -> Tensor:
        return ops.erfc(eta * -math.sqrt(0.5)) / 2

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return np.exp(-(eta**2) / 2) / math.sqrt(2 * math.pi)

    def log_mean(self, eta: Tensor) -> Tensor:
        # Each branch is clipped just beyond its own range, so that neither leaks NaN into the other's derivative.
        square = ops.square(ops.clip(eta, max=_PROBIT_TAIL + 1))
        asymptotic_series = 1 - (1 - (3 - (15 - 105 / square) / square) / square) / square
        in_tail = ops.log(asymptotic_series) - (square + ops.log(2 * math.pi * square)) / 2
        in_body = ops.log(self.to_mean(ops.clip(eta, _PROBIT_TAIL - 1)))
        return ops.where(eta < _PROBIT_TAIL, in_tail, in_body)

    def probabilities(self, eta: Array) -> tuple[Array, Array]:
        return special.ndtr(eta), special.ndtr(-eta)


class CLogLog(Link):
    """The complementary log-log link, eta = log(-log(1 - mean))."""

    def to_predictor(self, mean: Array) -> Tensor:
        return np.log(-np.log1p(-mean))

    def to_mean(self, eta: Tensor) -> Tensor:
        return -ops.expm1(-ops.exp(ops.clip(eta, max=_CLOGLOG_SATURATION)))

    def slope(self, eta: Array, mean: Array) -> Tensor:
        return np.exp(eta - safe_exp(eta))

    def log_mean(self, eta: Tensor) -> Tensor:
        in_body = ops.log(self.to_mean(ops.clip(eta, _CLOGLOG_TAIL - 1)))
        return ops.where(eta < _CLOGLOG_TAIL, eta, in_body)

    def log_complement(self, eta: Tensor) -> Tensor:
        return -safe_exp(eta)
