"""The `GLM` interface: a response family with its link."""

from abc import ABC, abstractmethod

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.module import Module


class GLM(Module, ABC):
    """Each method takes the linear predictor `eta`."""

    @abstractmethod
    def mean(self, eta: Tensor) -> Tensor: ...

    @abstractmethod
    def variance(self, eta: Tensor) -> Tensor: ...

    @abstractmethod
    def log_likelihood(self, eta: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, eta: Array, random: np.random.Generator) -> Array: ...

    @abstractmethod
    def valid(self, y: Array) -> Array:
        """Which labels lie in the family's support."""
