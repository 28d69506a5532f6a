"""The dispersion and the log-likelihood that a fitted GLM reports, by the conventions of statsmodels."""

from collections.abc import Callable

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.glm.design import Design
from karush.plugins.glm.family import Dispersed, Family
from karush.plugins.glm.irls import IRLSResult


@attrs.frozen(eq=False)
class DispersionEstimate:
    family: GLM
    """The family with its dispersion set."""
    covariance_scale: float
    log_likelihood: float


def dispersion_only_scales(family: GLM) -> bool:
    """Whether the family has a dispersion on which the coefficients do not depend."""
    return isinstance(family, Dispersed) and family.dispersion_is_scale


def estimate_dispersion(design: Design, family: GLM, result: IRLSResult) -> DispersionEstimate:
    """Pearson's estimate, for a dispersion that only scales the deviance and is not fixed."""
    if not isinstance(family, Dispersed) or not family.dispersion_is_scale:
        return DispersionEstimate(family, 1.0, _log_likelihood(design, family, result))
    if family.dispersion is not None:
        return DispersionEstimate(family, family.dispersion, _log_likelihood(design, family, result))
    rows = float(design.weights.sum())
    if rows <= result.rank:
        raise InputError(
            f"A dispersion needs more rows than the {result.rank} coefficients, but there are {rows:g}. "
            "Weights count rows. Give the family a dispersion, or add rows."
        )
    dispersion = _pearson_statistic(design, family, result) / (rows - result.rank)
    fitted = family.with_dispersion(dispersion)
    # By convention, least squares reports its maximum over the variance too.
    reported = family.with_dispersion(result.deviance / rows) if family.is_least_squares else fitted
    return DispersionEstimate(fitted, dispersion, _log_likelihood(design, reported, result))


def _pearson_statistic(design: Design, family: Dispersed, result: IRLSResult) -> float:
    if family.is_least_squares:
        return max(result.deviance, 0.0)
    unit = family.with_dispersion(1.0)
    return _weighted_sum(lambda eta, y: (y - unit.mean(eta)) ** 2 / unit.variance(eta), design, result)


def _log_likelihood(design: Design, family: GLM, result: IRLSResult) -> float:
    if not isinstance(family, Family) or type(family).log_likelihood is not Family.log_likelihood:
        return _weighted_sum(family.log_likelihood, design, result)
    # The deviance is known already, which leaves the terms in y alone.
    saturated = _weighted_sum(lambda _, y: family.saturated(y), design, result)
    return saturated - float(result.deviance / 2 / family.scale(np.zeros(())))


def _weighted_sum(term: Callable[[Array, Array], Array], design: Design, result: IRLSResult) -> float:
    return float(design.sum_blocks(lambda rows: (design.weights[rows] * term(result.eta[rows], design.y[rows])).sum()))
