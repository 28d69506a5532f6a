"""Spares repeated work the page faults of fresh memory."""

from functools import cache

import numpy as np

__all__ = ["keep_the_heap"]


@cache
def keep_the_heap() -> None:
    """Once glibc has freed a chunk this large, it reuses the memory of smaller ones, and pages none in anew."""
    np.empty(2**25 - 2**16, np.uint8)
