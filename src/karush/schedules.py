"""Values that change over a fit. Any function of the share of steps done, from 0 to 1, works as well."""

from karush.toolkit.training import Constant, Cosine, Linear

__all__ = ["Constant", "Cosine", "Linear"]
