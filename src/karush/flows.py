"""Normalising flows: a density model for tables, and the bijectors that it is built of."""

from karush.core.flow import Flow
from karush.plugins.flows import diagnostics
from karush.plugins.flows.chain import Chain
from karush.plugins.flows.layers import (
    AffineCoupling,
    AutoregressiveSpline,
    Bijector,
    ElementwiseSpline,
    SplineCoupling,
)
from karush.plugins.flows.linear import LULinear, Permutation
from karush.plugins.flows.spline_flow import SplineFlow
from karush.plugins.flows.standardise import Standardise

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
