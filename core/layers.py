"""The part of a `Backend` that turns a `Module` into a layer of the framework."""

from abc import ABC, abstractmethod
from typing import Any


class Layers(ABC):
    @abstractmethod
    def layer(self, module: Any) -> Any:
        """A layer that calls a `Module` and shares its variables, and that the framework can save and load."""
