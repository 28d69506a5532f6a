"""The dispersion and the log-likelihood that a fitted GLM reports, by the conventions of statsmodels."""

import attrs
import numpy as np

from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.glm.family import Dispersed, Family
from karush.plugins.glm.newton.irls import IRLSResult
from karush.plugins.glm.rows import GLMRows


@attrs.frozen(eq=False)
class DispersionEstimate:
    family: GLM
    """The family with its dispersion set."""
    covariance_scale: float
    log_likelihood: float


def dispersion_only_scales(family: GLM) -> bool:
    """Whether the family has a dispersion on which the coefficients do not depend."""
    return isinstance(family, Dispersed) and family.dispersion_is_scale


def estimate_dispersion(rows: GLMRows, family: GLM, result: IRLSResult) -> DispersionEstimate:
    """Pearson's estimate, for a dispersion that only scales the deviance and is not fixed."""
    if not isinstance(family, Dispersed) or not family.dispersion_is_scale:
        return DispersionEstimate(family, 1.0, _log_likelihood(rows, family, result))
    if family.dispersion is not None:
        return DispersionEstimate(family, family.dispersion, _log_likelihood(rows, family, result))
    total_weight = float(rows.weights.sum())
    residual_weight = total_weight - result.rank * rows.weight_of_one_row
    if residual_weight <= 0:
        raise InputError(
            f"A dispersion needs more rows than the {result.rank} coefficients, but there are "
            f"{total_weight / rows.weight_of_one_row:g}. Weights count rows. Give the family a dispersion, or add rows."
        )
    statistic = _pearson_statistic(rows, family, result)
    if statistic <= 0 and rows.design.has_negative_weights:
        raise InputError("The negative weights outweigh the others in the dispersion. Give the family one.")
    dispersion = statistic / residual_weight
    fitted = family.with_dispersion(dispersion)
    # By convention, least squares reports its maximum over the variance too.
    reported = family.with_dispersion(result.deviance / total_weight) if family.is_least_squares else fitted
    return DispersionEstimate(fitted, dispersion, _log_likelihood(rows, reported, result))


def _pearson_statistic(rows: GLMRows, family: Dispersed, result: IRLSResult) -> float:
    if family.is_least_squares:
        return max(result.deviance, 0.0)
    design = rows.design
    unit = family.with_dispersion(1.0)

    def block_sum(block: slice) -> float:
        eta = result.eta[block]
        return float((design.weights[block] * (design.y[block] - unit.mean(eta)) ** 2 / unit.variance(eta)).sum())

    return float(design.sum_blocks(block_sum))


def _log_likelihood(rows: GLMRows, family: GLM, result: IRLSResult) -> float:
    """A variance weight divides its row's dispersion. In a family with none, it multiplies the log-likelihood."""
    design = rows.design
    # With the standard formula, the known deviance leaves only the terms in y alone to be summed.
    deviance_is_known = type(family).log_likelihood is Family.log_likelihood

    def block_sum(block: slice) -> float:
        weights = design.weights[block]
        weighted = family
        if rows.variance_weights is not None and isinstance(family, Dispersed) and family.dispersion_is_scale:
            weights = rows.weights[block]
            weighted = family.with_variance_weights(rows.variance_weights[block])
        if isinstance(weighted, Family) and deviance_is_known:
            return float((weights * weighted.saturated(design.y[block])).sum())
        return float((weights * weighted.log_likelihood(result.eta[block], design.y[block])).sum())

    total = float(design.sum_blocks(block_sum))
    if isinstance(family, Family) and deviance_is_known:
        return total - float(result.deviance / 2 / family.scale(np.zeros(())))
    return total
