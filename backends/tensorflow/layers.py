"""Any Karush module as a Keras layer."""

import base64
import json
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from karush.core import storage
from karush.core.arrays import Array
from karush.core.dispatch import use_backend
from karush.core.errors import InputError
from karush.core.layers import Layers, held_by
from karush.core.module import Module
from karush.core.node import Node


class TensorFlowLayers(Layers):
    def layer(self, module: Module) -> Any:
        return KarushLayer(module)


@keras.saving.register_keras_serializable("karush")
class KarushLayer(keras.layers.Layer):  # type: ignore[misc]
    """Calls `module` in the dtype of its inputs. Several inputs may come as one list."""

    built: bool

    def __init__(self, module: Module, **options: Any) -> None:
        super().__init__(**options | {"autocast": False})
        self._allow_non_tensor_positional_args = True
        self.module, self._adopted = module, set[int]()
        self.held = [value for _, value in held_by(module) if isinstance(value, keras.layers.Layer | keras.Variable)]
        # XLA cannot call the host, where nodes are solved. Keras then compiles the model without it.
        self.supports_jit = not any(isinstance(part, Node) for _, part in module._walk())
        self._adopt()

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if not self.built:
            # A module may make its variables at its first call, when Keras takes no more. A trace runs nothing.
            known = {name: value for name, value in options.items() if name != "training"}
            specs = tf.nest.map_structure(_spec, (inputs, known))
            tf.function(self._run, autograph=False).get_concrete_function(*specs)
            self._adopt()
            self.built = True
        return super().__call__(*inputs, **options)

    def call(self, inputs: Any, *more: Any, **options: Any) -> Any:
        return self._run((inputs, *more), {name: value for name, value in options.items() if name != "training"})

    def get_config(self) -> dict[str, Any]:
        arrays: dict[str, Array] = {}
        module = _describe(self.module, arrays)
        return {
            **super().get_config(),
            "module": json.dumps(module),
            "arrays": base64.b64encode(safetensors.numpy.save(arrays)).decode(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        options = dict(config)
        arrays = safetensors.numpy.load(base64.b64decode(options.pop("arrays")))
        with use_backend("tensorflow"):
            return cls(_rebuild(json.loads(options.pop("module")), arrays), **options)

    def _run(self, inputs: Any, options: dict[str, Any]) -> Any:
        listed = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
        return self.module(*(inputs[0] if listed else inputs), **options)  # type: ignore[operator]

    def _adopt(self) -> None:
        if self.module.unbuilt:
            self.module.build(backend="tensorflow", dtype=self.variable_dtype)
        own = {name.replace("/", "."): x for name, x in held_by(self.module) if isinstance(x, tf.Variable)}
        for path, variable in [*sorted(self.module.variables().items()), *sorted(own.items())]:
            if id(variable) not in self._adopted:
                self._adopted.add(id(variable))
                settings = {"dtype": variable.dtype.name, "trainable": variable.trainable, "autocast": False}
                weight = self.add_weight(variable.shape, "zeros", name=path, **settings)
                # Keras has no public way to wrap a variable that exists already.
                weight._value = variable


def _spec(value: Any) -> Any:
    return tf.TensorSpec(value.shape, value.dtype) if hasattr(value, "shape") else value


def _describe(value: Any, arrays: dict[str, Array]) -> Any:
    """As in a Karush file. A module that is not registered is described by its class's name and its attributes."""
    if isinstance(value, Module):
        dtype = next((variable.dtype.name for variable in value.parameters()), None)
        try:
            return {"module": [storage.encode(value, arrays), dtype]}
        except InputError:
            own = {name: each for name, each in vars(value).items() if name not in vars(Module())}
            variables = [(name, x.numpy(), x.trainable) for name, x in value.variables().items() if "." not in name]
            parts = {name: _describe(each, arrays) for name, each in own.items()}
            return {"own": [_class_name(type(value)), parts, storage.encode(variables, arrays), dtype]}
    if isinstance(value, tf.Variable):
        return {"variable": [storage.encode(np.asarray(value.numpy()), arrays), value.trainable]}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe(item, arrays) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_describe(item, arrays) for item in value]}
    try:
        return {"plain": storage.encode(value, arrays)}
    except InputError:
        return {"keras": keras.saving.serialize_keras_object(value)}


def _rebuild(description: Any, arrays: dict[str, Array]) -> Any:
    match description:
        case {"module": [encoded, dtype]}:
            return _built(storage.decode(encoded, arrays), dtype)
        case {"own": [name, parts, variables, dtype]}:
            module = Module.__new__(_find_class(name))
            vars(module).update({key: _rebuild(part, arrays) for key, part in parts.items()})
            for key, value, trainable in storage.decode(variables, arrays):
                (module.add_parameter if trainable else module.add_buffer)(key, np.array(value))
            return _built(module, dtype)
        case {"variable": [encoded, trainable]}:
            return tf.Variable(storage.decode(encoded, arrays), trainable=trainable)
        case {"dict": items}:
            return {key: _rebuild(item, arrays) for key, item in items.items()}
        case {"list": items}:
            return [_rebuild(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(_rebuild(item, arrays) for item in items)
        case {"plain": encoded}:
            return storage.decode(encoded, arrays)
    return keras.saving.deserialize_keras_object(description["keras"])


def _built(module: Module, dtype: str | None) -> Module:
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
