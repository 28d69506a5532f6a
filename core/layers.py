"""The part of a `Backend` that turns a `Module` into a layer of the framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any


class Layers(ABC):
    @abstractmethod
    def layer(self, module: Any) -> Any:
        """A layer that calls a `Module` and shares its variables, and that the framework can save and load."""


def held_by(module: Any) -> Iterator[tuple[str, Any]]:
    """What a module and its parts keep in attributes, or in lists and dicts there, by paths joined with "/"."""
    for prefix, part in module._walk():
        for name, value in vars(part).items():
            items = (
                enumerate(value) if isinstance(value, list | tuple) else value.items() if type(value) is dict else []
            )
            for path, item in [(name, value), *((f"{name}.{key}", item) for key, item in items)]:
                if name not in ("_variables", "_pending"):
                    yield (prefix + path).replace(".", "/"), item
