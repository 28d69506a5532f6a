"""The `Flow` interface: an invertible map with its log-determinant, the building block of a normalizing flow."""

from abc import ABC, abstractmethod
from typing import Self

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.module import Module


class Flow(Module, ABC):
    """A bijection z = f(x; context) of rows, which gives the density log p(x) = log p(z) + log |det dz/dx|.

    A subclass sets `features`, and writes `to_latent` and `from_latent` with `karush.ops`. The rest has defaults. A
    row's result may depend on no other row. `karush.testing.check_flow` tests these promises.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> class Double(ks.Flow):
        ...     features = 1
        ...
        ...     def to_latent(self, x, context=None):
        ...         return 2 * x, ks.ops.zeros_like(x[:, 0]) + np.log(2)
        ...
        ...     def from_latent(self, z, context=None):
        ...         return z / 2, ks.ops.zeros_like(z[:, 0]) - np.log(2)
        >>> z, log_det = Double()(np.array([[3.0]]))
        >>> z, log_det.round(3)
        (array([[6.]]), array([0.693]))
    """

    features: int
    """The number of columns."""
    context: int = 0
    """The width of the context that it reads. With 0, it ignores any that it is given."""

    @abstractmethod
    def to_latent(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """Map data to the latent space.

        Args:
            x: Shape (n, features).
            context: What the map is conditional on, (n, context), or None.

        Returns:
            z, of shape (n, features), and log |det dz/dx|, of shape (n,).
        """

    @abstractmethod
    def from_latent(self, z: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        """The inverse of `to_latent`: x, of shape (n, features), and log |det dx/dz|, of shape (n,)."""

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """Either direction on transposed data, which is how a chain calls its layers. Override it only for speed.

        Args:
            columns: Shape (features, n).
            context: Shape (n, context), or None.
            inverse: Whether to map from the latent space.

        Returns:
            The new columns, (features, n), and the log-determinant of each row, (n,).
        """
        direction = self.from_latent if inverse else self.to_latent
        rows, log_det = direction(ops.matrix_transpose(columns), context)
        return ops.matrix_transpose(rows), log_det

    def prepare(self, x: Array, context: Array | None = None) -> Self:
        """Set whatever is taken from the training rows and not trained. Every fit begins with this."""
        return self

    @property
    def needs_preparation(self) -> bool:
        """Whether `prepare` does anything. A chain passes the training rows only as far as a layer that needs them."""
        return type(self).prepare is not Flow.prepare

    def __call__(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        return self.to_latent(x, context)
