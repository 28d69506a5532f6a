"""The `Flow` interface: an invertible map with its log-determinant."""

from abc import ABC, abstractmethod
from typing import Self

from karush.core.arrays import Array, Tensor
from karush.core.module import Module


class Flow(Module, ABC):
    """A bijection of rows with `features` columns. A conditional one also reads a `context` for each row."""

    features: int

    @abstractmethod
    def to_latent(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """z and log |det dz/dx|, of shapes (n, features) and (n,)."""

    @abstractmethod
    def from_latent(self, z: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """x and log |det dx/dz|."""

    def prepare(self, x: Array, context: Array | None = None) -> Self:
        """Set whatever is taken from the training rows and not trained. Every fit begins with this."""
        return self

    def __call__(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        return self.to_latent(x, context)
