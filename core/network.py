"""One view of any model that maps features to scores."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from karush.core.arrays import Array, Tensor

Inputs: TypeAlias = Any
"""What a model is called with: one array or tensor, or a dict or a tuple of them."""


def map_inputs(function: Callable[[Any], Any], inputs: Inputs) -> Inputs:
    """Apply `function` to the one input, or to each of several."""
    if isinstance(inputs, Mapping):
        return {name: function(part) for name, part in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(map(function, inputs))
    return function(inputs)


def call_model(model: Callable[..., Any], signature_of: Callable[..., Any], inputs: Inputs) -> Any:
    """Call a model with several inputs as its arguments, or as one argument if it takes only one.

    Args:
        model: What to call.
        signature_of: The method whose parameters decide that, such as a torch module's `forward`.
        inputs: One tensor, or a dict or a tuple of them.
    """
    if not isinstance(inputs, Mapping | tuple):
        return model(inputs)
    positional, named = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    try:
        inspect.signature(signature_of).bind(*positional, **named)
    except TypeError:
        return model(inputs)
    return model(*positional, **named)


def logits_of(output: Any) -> Tensor:
    """A model's logits: its output, or that output's entry or attribute `logits`, as Transformers models give."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


class Network(ABC):
    """What training needs of a model, be it a `karush.Module` or one of the framework's own."""

    model: Any
    variables: Sequence[Tensor]
    """What an optimiser trains."""
    buffers: Sequence[Tensor]
    """The rest of the model's state, such as running means and frozen layers."""

    @abstractmethod
    def __call__(self, x: Inputs, training: bool = False) -> Tensor:
        """The scores of the rows `x`. `training` turns on dropout and the updates of running statistics."""

    @abstractmethod
    def copy(self) -> Any:
        """A separate model with the current values, ready to predict, or None if the framework cannot make one."""

    @abstractmethod
    def inputs(self, x: Array) -> Tensor:
        """One input in the dtype and on the device that the model takes."""

    def trainable(self) -> Sequence[Tensor]:
        """What `variables` would hold now, as the model's owner may have frozen or freed a layer."""
        return self.variables

    def penalty(self) -> Tensor | None:
        """What the model itself adds to its objective after a call, as regularisers do."""
        return None

    def refresh(self) -> None:  # noqa: B027
        """Renew whatever the model derives from frozen values, once those have been loaded."""
