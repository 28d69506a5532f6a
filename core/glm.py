"""The `GLM` interface: a response family with its link."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.module import Module


class GLM(Module, ABC):
    """Each method takes the linear predictor `eta`, of shape (n,), or (n, outputs) if `outputs` is set.

    Write the first three with `karush.ops`. A parameter from `add_parameter` is fitted with the coefficients.
    """

    outputs: int | None = None
    label_columns: int = 1
    """The most columns that a label may have."""
    support: str = "values that the family accepts"
    """The valid labels, in words for an error message."""

    @abstractmethod
    def mean(self, eta: Tensor) -> Tensor: ...

    @abstractmethod
    def variance(self, eta: Tensor) -> Tensor: ...

    @abstractmethod
    def log_likelihood(self, eta: Tensor, y: Tensor) -> Tensor:
        """log p(y | eta) for each row, with every constant."""

    @abstractmethod
    def sample(self, eta: Array, random: np.random.Generator) -> Array: ...

    def valid(self, y: Array) -> Array:
        """Which labels lie in the family's support."""
        finite: Array = np.isfinite(y)
        return finite

    def prepare(self, y: Array) -> None:
        """Set whatever is taken from the training labels, such as the number of classes."""

    def on_host(self, state: Mapping[str, Array] | None = None) -> Self:
        """A copy that needs no framework: its variables are NumPy arrays, with the values in `state` if given."""
        random = np.random.default_rng(0)
        initial = {name: value(random) if callable(value) else value for name, value in self._pending.items()}
        values = {**(self.state() if self.backend else self._variables), **initial, **(state or {})}
        clone = copy.copy(self)
        clone._pending, clone._buffers, clone._placement = {}, set(self._buffers), None
        clone._variables = {name: np.array(value, float) for name, value in values.items()}
        return clone
