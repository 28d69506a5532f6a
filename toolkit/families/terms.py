"""A family's starting values, score and information: its closed forms, or else finite differences."""

from collections.abc import Callable

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM, LikelihoodTerms

_RELATIVE_STEP = 1e-4
"""About the fourth root of the rounding error, which suits a second difference."""
_RELATIVE_SCORE_STEP = 1e-5
"""About its cube root, which suits a first difference."""
_MAX_ASINH = 32.0
"""Bisection looks for a linear predictor up to sinh(32), or 4e13."""
_BISECTIONS = 56


def likelihood_terms(family: GLM, eta_scale: float = 1.0) -> LikelihoodTerms:
    """The terms that IRLS needs.

    Args:
        family: Any family.
        eta_scale: A typical change in the linear predictor, which sets the step of any finite differences.

    Example:
        >>> import numpy as np
        >>> from karush import glm
        >>> likelihood_terms(glm.Poisson()).score(np.zeros(1), np.array([3.0])).tolist()
        [2.0]
    """
    return family.closed_forms() or _NumericalTerms(family, _RELATIVE_STEP * eta_scale)


def observed_terms(family: GLM, eta_scale: float = 1.0) -> LikelihoodTerms:
    """As `likelihood_terms`, with the observed information in place of the expected one, as a sandwich needs.

    Example:
        >>> import numpy as np
        >>> from karush import glm
        >>> observed_terms(glm.Gamma()).working(np.zeros(1), np.array([3.0]))[1].round(6).tolist()
        [3.0]
    """
    exact = family.closed_forms()
    if exact is None:
        return likelihood_terms(family, eta_scale)
    return _ObservedTerms(family, _RELATIVE_SCORE_STEP * eta_scale, exact)


def initial_predictor(family: GLM, y: Array) -> Array:
    """A rough but finite linear predictor for each row, from its label alone: (n,) or (n, outputs)."""
    with np.errstate(all="ignore"):
        eta = likelihood_terms(family).start(y)
    is_reached = np.isfinite(eta)
    if not is_reached.any():
        raise InputError(f"The link cannot give a mean near the labels, whose own mean is {y.mean():g}.")
    return eta if is_reached.all() else np.where(is_reached, eta, eta[is_reached].min())


def with_neutral_shape(family: GLM, eta: Array) -> Array:
    """The linear predictor of the mean, (n,), followed by zeros for the other outputs of a distributional family."""
    if not (family.is_distributional and family.outputs):
        return eta
    return np.column_stack([eta, np.zeros((len(eta), family.outputs - 1))])


@attrs.frozen
class _NumericalTerms:
    """`LikelihoodTerms` by central differences of the log-likelihood. The information is the observed one."""

    family: GLM
    step: float

    def start(self, y: Array) -> Array:
        family = self.family
        if family.outputs and not family.is_distributional:
            return np.zeros((len(y), family.outputs))
        first = _invert_monotone(lambda eta: family.mean(with_neutral_shape(family, eta)), (y + y.mean()) / 2)
        return with_neutral_shape(family, first)

    def unit_deviance(self, eta: Array, y: Array) -> Array:
        return np.asarray(-2 * self.family.log_likelihood(eta, y))

    def score(self, eta: Array, y: Array) -> Array:
        return self._derivative(lambda shifted: self.family.log_likelihood(shifted, y), eta)

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        return self.score(eta, y), -self._derivative(lambda shifted: self.score(shifted, y), eta)

    def _derivative(self, function: Callable[[Array], Array], eta: Array) -> Array:
        """Of a row-wise function. With several outputs, it gains a last axis for them."""
        if eta.ndim == 1:
            differences = function(eta + self.step) - function(eta - self.step)
        else:
            shifts = self.step * np.eye(eta.shape[1])
            differences = np.stack([function(eta + shift) - function(eta - shift) for shift in shifts], -1)
        return np.asarray(differences / (2 * self.step))


@attrs.frozen
class _ObservedTerms(_NumericalTerms):
    """The information by central differences of an exact score."""

    exact: LikelihoodTerms

    def unit_deviance(self, eta: Array, y: Array) -> Array:
        return self.exact.unit_deviance(eta, y)

    def score(self, eta: Array, y: Array) -> Array:
        return self.exact.score(eta, y)


def _invert_monotone(function: Callable[[Array], Array], target: Array) -> Array:
    """Bisection on asinh(eta), which covers every scale. A target that is out of reach gives NaN."""
    is_increasing = np.diff(function(np.array([0.5, 1.0])))[0] > 0
    middle = np.zeros_like(target)
    half_width = _MAX_ASINH
    for _ in range(_BISECTIONS):
        half_width /= 2
        lies_above = (function(np.sinh(middle)) < target) == is_increasing
        middle += np.where(lies_above, half_width, -half_width)
    return np.where(np.abs(middle) < _MAX_ASINH - 1, np.sinh(middle), np.nan)
