"""The `Flow` interface: an invertible map with its log-determinant."""

from abc import ABC, abstractmethod

from karush.core.arrays import Tensor
from karush.core.module import Module


class Flow(Module, ABC):
    features: int

    @abstractmethod
    def to_latent(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """z and log |det dz/dx|, of shapes (n, features) and (n,)."""

    @abstractmethod
    def from_latent(self, z: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """x and log |det dx/dz|."""
