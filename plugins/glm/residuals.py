"""The residuals of a GLM, as McCullagh and Nelder define them in "Generalized Linear Models" (1989), section 2.4."""

import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.glm.classes import Binomial
from karush.plugins.glm.family import Family

RESIDUAL_KINDS = ("deviance", "pearson", "response")


def compute_residuals(kind: str, family: GLM, eta: Array, y: Array, variance_weights: Array) -> Array:
    """One of `RESIDUAL_KINDS` for each row. Pairs of successes and failures count as shares."""
    if family.outputs:
        raise InputError("Classes have no residuals. label_log_prob says how well each row is fitted.")
    if isinstance(family, Binomial) and y.ndim == 2:
        trials = y.sum(1)
        y = np.divide(y[:, 0], trials, out=np.zeros(len(y)), where=trials > 0)
        variance_weights = variance_weights * trials
        family = Binomial(family.link)
    mean = family.mean(eta)
    differences: Array = y - mean
    if kind == "response":
        return differences
    if kind == "pearson":
        variance = family.unit_variance(eta, mean) if isinstance(family, Family) else family.variance(eta)
        return np.asarray(differences * np.sqrt(variance_weights / variance))
    if not isinstance(family, Family):
        raise InputError(f'{type(family).__name__} has no deviance, as a glm.Family has. Use kind="pearson".')
    deviances = np.maximum(family.for_means().deviance(eta, y), 0)
    return np.asarray(np.sign(differences) * np.sqrt(variance_weights * deviances))
