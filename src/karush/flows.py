"""Normalising flows: a density model for tables, and the bijectors that it is built of."""

from karush.core.flow import Flow
from karush.plugins.flows.bijectors.base import Bijector
from karush.plugins.flows.bijectors.chain import Chain
from karush.plugins.flows.bijectors.layers import (
    AffineCoupling,
    AutoregressiveSpline,
    ElementwiseSpline,
    SplineCoupling,
)
from karush.plugins.flows.bijectors.linear import LULinear, Permutation
from karush.plugins.flows.bijectors.standardise import Standardise
from karush.plugins.flows.tabular import diagnostics
from karush.plugins.flows.tabular.spline_flow import SplineFlow

__all__ = [
    "AffineCoupling",
    "AutoregressiveSpline",
    "Bijector",
    "Chain",
    "ElementwiseSpline",
    "Flow",
    "LULinear",
    "Permutation",
    "SplineCoupling",
    "SplineFlow",
    "Standardise",
    "diagnostics",
]
