"""Every threshold that decides whether a solve is verified, each with its reason.

Unless it says otherwise, a threshold is relative: it is compared with a quantity divided by the sum of the sizes of
the terms that make it up. Float64 resolves 1.1e-16 of that sum.
"""

import numpy as np

TINY = 1e-300
"""Added to a divisor that may be zero. It is too small to decide anything."""

# The KKT residual

KKT_TOLERANCE = 1e-9
"""The largest residual of a verified answer. It leaves seven digits for rounding inside a user's functions."""
POLISH_GOAL = 1e-13
"""Polishing stops here. A sum of some hundreds of terms is no more accurate than this."""
RESIDUAL_FLOOR = 1e-4
"""A condition whose own terms vanish, as in u = 0, is measured against this share of the largest terms instead."""
RESIDUAL_MIN_SIZE = 0.1
"""The size that this floor assumes for a u that is smaller, so that an answer of all zeros can pass."""
FLOAT32_ROUNDING = 2 * float(np.finfo(np.float32).eps)
"""The relative error of a float32 number that took a few operations to make."""

# Linear algebra

MIN_PIVOT = 1e-10
"""A Cholesky pivot below this share of its diagonal entry is cancellation, and shows no curvature."""
MIN_INDEPENDENT_SQUARE = 1e-22
"""A row that keeps less of its squared length after Gram-Schmidt lies in the span of the others."""
