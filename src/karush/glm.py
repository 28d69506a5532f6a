"""Generalised linear models: the families, the links, and a plain fit that needs no framework."""

from karush.core.glm import GLM
from karush.core.link import Link
from karush.plugins.glm.classes import Bernoulli, Binomial, Categorical
from karush.plugins.glm.continuous import Gamma, Gaussian, InverseGaussian
from karush.plugins.glm.counts import NegativeBinomial, Poisson
from karush.plugins.glm.distributional.dispersion import VaryingDispersion
from karush.plugins.glm.distributional.flow import LabelFlow
from karush.plugins.glm.family import Dispersed, Family
from karush.plugins.glm.fit import fit
from karush.plugins.glm.links import Power
from karush.plugins.glm.result import GLMResult
from karush.plugins.glm.tweedie import Tweedie

__all__ = [
    "GLM",
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Dispersed",
    "Family",
    "GLMResult",
    "Gamma",
    "Gaussian",
    "InverseGaussian",
    "LabelFlow",
    "Link",
    "NegativeBinomial",
    "Poisson",
    "Power",
    "Tweedie",
    "VaryingDispersion",
    "fit",
]
