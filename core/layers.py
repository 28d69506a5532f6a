"""What the layers of every framework need to know of the `Module` inside them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.core.module import Module
from karush.core.node import Node, Solution


def held_by(module: Module) -> Iterator[tuple[str, Any]]:
    """What a module and its parts keep in attributes, or in lists and dicts there, by paths joined with "/"."""
    for prefix, part in module.named_modules():
        for name, value in part.attributes().items():
            path = (prefix + name).replace(".", "/")
            yield path, value
            for key, item in _items(value):
                yield f"{path}/{key}".replace(".", "/"), item


def refuse_hidden_parameters(layer_type: type, trainable_in: Callable[[object], Iterable[Tensor]]) -> None:
    """Refuse a call in progress from a layer that holds a node as a plain attribute, and so lacks its parameters.

    An optimiser made from that layer would silently never train them. Neither framework reports the assignment of such
    an attribute, so the node and the layers around it are found among the methods on the call stack.

    Args:
        layer_type: The base class of the framework's layers.
        trainable_in: The trainable variables of a layer or a variable of the framework, and none for anything else.
    """
    callers = list(_callers())
    layers = [caller for caller in callers if isinstance(caller, layer_type)]
    modules = {id(caller): caller for caller in callers if isinstance(caller, Module)}
    for layer in layers:
        for name, value in vars(layer).items():
            for item in (value, *(item for _, item in _items(value))):
                if id(item) in modules and _has_unregistered(item, layers, trainable_in):
                    raise InputError(
                        f"{type(layer).__name__}.{name} holds a {type(item).__name__} whose parameters are not among "
                        f"the model's, so they would never be trained. Write self.{name} = karush.as_layer(...)."
                    )


def _has_unregistered(module: Module, layers: list[Any], trainable_in: Callable[[object], Iterable[Tensor]]) -> bool:
    if any(isinstance(layer, ModuleLayer) for layer in layers):
        return False
    registered = {id(variable) for layer in layers for variable in trainable_in(layer)}
    held = [*module.parameters(), *(value for _, value in held_by(module))]
    return any(id(variable) not in registered for value in held for variable in trainable_in(value))


class ModuleLayer:
    """The base of what `as_layer` gives: a layer that registers all variables of `module` with its framework."""

    module: Module

    def solve(self, *inputs: Any, **options: Any) -> Solution:
        """The `Solution` of the layer's node: its value, with each sample's `ok` and status."""
        if not isinstance(self.module, Node):
            raise InputError(f"Only the layer of a node can solve, but this holds a {type(self.module).__name__}.")
        return self.module.solve(*inputs, **options)


def _callers() -> Iterator[object]:
    """The `self` of each method on the call stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _items(value: object) -> list[tuple[object, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    return []
