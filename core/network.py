"""One view of any model that maps features to scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from karush.core.arrays import Tensor


class Network(ABC):
    model: Any
    variables: Sequence[Tensor]
    """What an optimiser trains."""
    buffers: Sequence[Tensor]
    """The rest of the model's state, such as running means."""

    @abstractmethod
    def __call__(self, x: Tensor, training: bool = False) -> Tensor: ...


class Networks(ABC):
    @abstractmethod
    def network(self, model: Any, example: Tensor, seed: int) -> Network:
        """View a model of the framework. Parameters that it lacks are made from `example` and `seed`."""
