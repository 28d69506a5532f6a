"""A dispersion that depends on the row.

This is the double GLM of Smyth, "Generalized linear models with varying dispersion" (1989).
"""

import copy
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.glm.family import Dispersed, resolve_family

_MAX_LOG_FACTOR = 20.0
"""Keeps the dispersion of a far-off row finite and above 0."""


class VaryingDispersion(GLM):
    """A family whose dispersion is its own times exp(eta[:, 1]). Its mean comes from eta[:, 0].

    Args:
        family: A family that has a dispersion, or its registered name.

    Example:
        >>> import numpy as np
        >>> VaryingDispersion("gaussian").variance(np.log([[1.0, 1.0], [1.0, 4.0]])).round(6).tolist()
        [1.0, 4.0]
    """

    outputs = 2
    is_distributional = True

    def __init__(self, family: str | GLM = "gaussian") -> None:
        resolved = resolve_family(family)
        if not isinstance(resolved, Dispersed):
            raise InputError(f"The {type(resolved).__name__} family has no dispersion that could vary.")
        self.family = resolved
        self.support = resolved.support

    def mean(self, eta: Tensor) -> Tensor:
        return self.family.mean(eta[:, 0])

    def variance(self, eta: Tensor) -> Tensor:
        return self._family_for_rows(eta).variance(eta[:, 0])

    def log_likelihood(self, eta: Tensor, y: Tensor) -> Tensor:
        return self._family_for_rows(eta).log_likelihood(eta[:, 0], y)

    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        return self._family_for_rows(eta).sample(eta[:, 0], random)

    def distribution(self, eta: Array) -> Any:
        return self._family_for_rows(eta).distribution(eta[:, 0])

    def valid(self, y: Array) -> Array:
        return self.family.valid(y)

    @property
    def name(self) -> str:
        return f"{self.family.name} with a varying dispersion"

    def _family_for_rows(self, eta: Tensor) -> Dispersed:
        """The family, with a dispersion for each row."""
        log_factor = ops.clip(ops.astype(eta[:, 1], "float64"), -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
        dispersions = self.family.current_dispersion(log_factor) * ops.exp(log_factor)
        for_rows = copy.copy(self.family)
        for_rows.dispersion = dispersions
        return for_rows
