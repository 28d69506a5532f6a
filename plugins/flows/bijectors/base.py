"""The base class of the built-in bijectors."""

from abc import abstractmethod

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import check_count
from karush.core.flow import Flow
from karush.core.module import Module
from karush.plugins.flows.kernels.fused import FusedLayer
from karush.toolkit.data import as_matrix

MAX_FEATURES = 4096


class Bijector(Flow):
    """A flow that writes both directions as one method, `map_columns`, on data of the shape (features, n).

    In that layout every operation runs along the batch, and a chain of layers transposes only once.

    Args:
        features: The number of columns.

    Example:
        >>> import numpy as np
        >>> from karush import flows, ops
        >>> class Negate(flows.Bijector):
        ...     def map_columns(self, columns, context, inverse):
        ...         return -columns, ops.zeros_like(columns[0])
        >>> Negate(2).to_latent(np.array([[1.0, 2.0]]))[0]
        array([[-1., -2.]])
    """

    def __init__(self, features: int) -> None:
        check_count("features", features, most=MAX_FEATURES)
        self.features = features

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # A subclass that changes the map is no longer described by its parent's `fused_layer`.
        if "map_columns" in vars(cls) and "fused_layer" not in vars(cls):
            cls.fused_layer = Bijector.fused_layer  # type: ignore[method-assign]

    @abstractmethod
    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """The new columns, (features, n), and the log-determinant of each row, (n,)."""

    def fused_layer(self) -> FusedLayer | None:
        """What stands for this layer in the compiled kernel of a whole chain, or None if nothing does."""
        return None

    def to_latent(self, x: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        return self._map_rows(x, context, inverse=False)

    def from_latent(self, z: Tensor, context: Tensor = None) -> tuple[Tensor, Tensor]:
        return self._map_rows(z, context, inverse=True)

    def _map_rows(self, x: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        x = as_matrix(x, self.features, finite=False)
        columns, log_det = self.map_columns(ops.matrix_transpose(x), context, inverse)
        return ops.matrix_transpose(columns), log_det


def set_buffer(module: Module, name: str, value: Array) -> None:
    """Assign in place once the variable exists, so that layers and traces that hold it see the change."""
    if module.is_placed:
        module.load_state({name: value})
    else:
        module.add_buffer(name, value)
