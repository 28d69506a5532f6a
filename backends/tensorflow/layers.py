"""Any Karush module as a Keras layer."""

import base64
import json
from collections.abc import Iterable
from typing import Any, Self

import keras
import safetensors.numpy
import tensorflow as tf

from karush.backends.tensorflow import private, serialization
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import backend_in_block, load_backend
from karush.core.errors import InputError
from karush.core.layers import ModuleLayer, held_by
from karush.core.module import Module
from karush.core.node import Node


class TensorFlowLayerSupport(Backend):
    def layer(self, module: Module) -> Any:
        return KarushLayer(module)


def trainable_in(value: object) -> Iterable[Tensor]:
    """The trainable TensorFlow variables of a layer or a Keras variable, or such a variable itself."""
    if isinstance(value, keras.Layer):
        return [weight.value for weight in value.trainable_variables]
    if isinstance(value, keras.Variable):
        value = value.value
    return [value] if isinstance(value, tf.Variable) and value.trainable else []


@keras.saving.register_keras_serializable("karush")
class KarushLayer(keras.layers.Layer, ModuleLayer):  # type: ignore[misc]
    """Calls `module` in the dtype of its inputs. Several inputs may come as one list."""

    built: bool

    def __init__(self, module: Module, **options: Any) -> None:
        super().__init__(**options | {"autocast": False})
        private.allow_any_arguments(self)
        self.module = module
        self._registered_ids: set[int] = set()
        self._shared_weights: list[keras.Variable] = []
        self.held = [value for _, value in held_by(module) if isinstance(value, keras.layers.Layer | keras.Variable)]
        # XLA cannot call the host, where nodes are solved. Keras then compiles the model without it.
        self.supports_jit = not any(isinstance(part, Node) for _, part in module.named_modules())
        self._register_new_variables()

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if not inputs:
            raise InputError("A Keras layer takes its first input by position, but this call has only keywords.")
        if not self.built:
            # A module may make its variables at its first call, when Keras takes no more. A trace runs nothing.
            known = {name: value for name, value in options.items() if name != "training"}
            specs = tf.nest.map_structure(_spec, (inputs, known))
            tf.function(self._run, autograph=False).get_concrete_function(*specs)
            self._register_new_variables()
            self.built = True
        return super().__call__(*inputs, **options)

    def call(self, inputs: Any, *more: Any, **options: Any) -> Any:
        return self._run((inputs, *more), {name: value for name, value in options.items() if name != "training"})

    def get_config(self) -> dict[str, Any]:
        arrays: dict[str, Array] = {}
        module = serialization.describe(self.module, arrays)
        return {
            **super().get_config(),
            "module": json.dumps(module),
            "arrays": base64.b64encode(safetensors.numpy.save(arrays)).decode(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        options = dict(config)
        arrays = safetensors.numpy.load(base64.b64decode(options.pop("arrays")))
        with backend_in_block(load_backend("tensorflow")):
            return cls(serialization.rebuild(json.loads(options.pop("module")), arrays), **options)

    def _run(self, inputs: Any, options: dict[str, Any]) -> Any:
        is_one_list = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
        return self.module(*(inputs[0] if is_one_list else inputs), **options)  # type: ignore[operator]

    def _register_new_variables(self) -> None:
        if self.module.unbuilt:
            self.module.build(backend="tensorflow", dtype=self.variable_dtype)
        own = {name.replace("/", "."): x for name, x in held_by(self.module) if isinstance(x, tf.Variable)}
        for path, variable in [*sorted(self.module.variables().items()), *sorted(own.items())]:
            if id(variable) not in self._registered_ids:
                self._registered_ids.add(id(variable))
                # Given a TensorFlow variable, a Keras variable wraps it and makes no copy.
                with keras.name_scope(self.name, caller=self):
                    weight = keras.Variable(variable, trainable=variable.trainable, autocast=False, name=path)
                self._shared_weights.append(weight)


def _spec(value: Any) -> Any:
    return tf.TensorSpec(value.shape, value.dtype) if hasattr(value, "shape") else value
