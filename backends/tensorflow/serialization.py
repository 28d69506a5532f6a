"""A Karush module as JSON and arrays, for the config of a Keras layer."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from karush.core import storage
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.module import Module


def describe(value: Any, arrays: dict[str, Array]) -> Any:
    """As in a Karush file. A module that is not registered is described by its class's name and its attributes."""
    if isinstance(value, Module):
        dtype = next((variable.dtype.name for variable in value.parameters()), None)
        try:
            return {"module": [storage.encode(value, arrays), dtype]}
        except InputError:
            variables = [(name, x.numpy(), x.trainable) for name, x in value.variables().items() if "." not in name]
            parts = {name: describe(each, arrays) for name, each in value.attributes().items()}
            return {"own": [_class_name(type(value)), parts, storage.encode(variables, arrays), dtype]}
    if isinstance(value, tf.Variable):
        return {"variable": [storage.encode(np.asarray(value.numpy()), arrays), value.trainable]}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: describe(item, arrays) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [describe(item, arrays) for item in value]}
    try:
        return {"plain": storage.encode(value, arrays)}
    except InputError:
        return {"keras": keras.saving.serialize_keras_object(value)}


def rebuild(description: Any, arrays: dict[str, Array]) -> Any:
    """The inverse of `describe`."""
    match description:
        case {"module": [encoded, dtype]}:
            return _build_if_needed(storage.decode(encoded, arrays), dtype)
        case {"own": [name, parts, variables, dtype]}:
            module = Module.__new__(_find_class(name))
            vars(module).update({key: rebuild(part, arrays) for key, part in parts.items()})
            for key, value, trainable in storage.decode(variables, arrays):
                declare = module.add_parameter if trainable else module.add_buffer
                declare(key, np.array(value))
            return _build_if_needed(module, dtype)
        case {"variable": [encoded, trainable]}:
            return tf.Variable(storage.decode(encoded, arrays), trainable=trainable)
        case {"dict": items}:
            return {key: rebuild(item, arrays) for key, item in items.items()}
        case {"list": items}:
            return [rebuild(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(rebuild(item, arrays) for item in items)
        case {"plain": encoded}:
            return storage.decode(encoded, arrays)
    return keras.saving.deserialize_keras_object(description["keras"])


def _build_if_needed(module: Module, dtype: str | None) -> Module:
    return module.build(dtype=dtype) if module.unbuilt else module


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(name: str) -> Any:
    """A class among Keras' custom objects or those defined already. Nothing is imported."""
    short = name.rpartition(":")[2].rpartition(".")[2]
    defined = [kind for kind in _subclasses(Module) if _class_name(kind) == name]
    found = keras.saving.get_registered_object(short) or (defined[-1] if defined else None)
    if not (isinstance(found, type) and issubclass(found, Module)):
        raise InputError(f"To load this model, import the class {short} first, or pass it in custom_objects.")
    return found


def _subclasses(kind: type[Module]) -> Iterator[type[Module]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
