"""One view of any model that maps features to scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from karush.core.arrays import Array, Tensor


class Network(ABC):
    """What training needs of a model, be it a `karush.Module` or one of the framework's own."""

    model: Any
    variables: Sequence[Tensor]
    """What an optimiser trains."""
    buffers: Sequence[Tensor]
    """The rest of the model's state, such as running means and frozen layers."""

    @abstractmethod
    def __call__(self, x: Tensor, training: bool = False) -> Tensor:
        """The scores of the rows `x`. `training` turns on dropout and the updates of running statistics."""

    @abstractmethod
    def copy(self) -> Any:
        """A separate model with the current values, ready to predict, or None if the framework cannot make one."""

    @abstractmethod
    def inputs(self, x: Array) -> Tensor:
        """`x` in the dtype and on the device that the model takes."""

    def trainable(self) -> Sequence[Tensor]:
        """What `variables` would hold now, as the model's owner may have frozen or freed a layer."""
        return self.variables

    def penalty(self) -> Tensor | None:
        """What the model itself adds to its objective after a call, as regularisers do."""
        return None

    def refresh(self) -> None:  # noqa: B027
        """Renew whatever the model derives from frozen values, once those have been loaded."""
