"""A `keras.Model` as a `Network`."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import ops, optimizers
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError
from karush.core.network import Inputs, Network, logits_of, map_inputs


class TensorFlowNetworks(Backend):
    def network(self, model: Any, example: Inputs, seed: int | None) -> Network:
        if not isinstance(model, keras.Layer):
            raise InputError(f"On TensorFlow, a model must be a karush.Module or a keras.Model, but got {model!r}.")
        if seed is not None:
            _seed(model, np.random.default_rng(seed))
        return KerasNetwork(model, example)


def _all_layers(model: Any) -> list[Any]:
    """The model and every layer inside it, at any depth. The order decides which seed each layer gets."""
    found = {id(model): model}
    pending = deque(_sublayers(model))
    while pending:
        layer = pending.popleft()
        if id(layer) not in found:
            found[id(layer)] = layer
            pending.extendleft(_sublayers(layer))
    return list(found.values())


def _sublayers(layer: Any) -> list[Any]:
    """The layers in a layer's attributes. Only a `Model` has a public list of them."""

    def layers_in(value: object) -> Iterator[Any]:
        if isinstance(value, keras.Layer):
            yield value
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from layers_in(item)

    return list({id(each): each for each in layers_in(vars(layer))}.values())


def _lacks_seed(initializer: Any) -> bool:
    """Whether it draws random numbers, and its owner chose no seed."""
    return hasattr(initializer, "seed") and initializer.get_config().get("seed", 0) is None


def _seed(model: Any, random: np.random.Generator) -> None:
    """Keras draws a layer's seeds when the layer is made. Replace those that its owner did not choose."""
    for layer in _all_layers(model):
        for _, part in sorted(vars(layer).items()):
            if isinstance(part, keras.random.SeedGenerator):
                chosen = getattr(layer, "seed", None)
                part.state.assign([random.integers(2**31) if chosen is None else chosen, 0])
            elif isinstance(part, keras.Initializer) and _lacks_seed(part):
                part.seed = int(random.integers(2**31))


def _refresh(model: Any) -> None:
    """A normalisation layer computes with copies of its weights."""
    for layer in _all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


class KerasNetwork(Network):
    def __init__(self, model: Any, example: Inputs) -> None:
        self.model = model
        self._example = map_inputs(np.zeros_like, example)
        layers = _all_layers(model)
        self._has_embedding = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
        self._dtype = "float64" if any(layer.dtype == "float64" for layer in layers) else "float32"
        self(map_inputs(self.inputs, example))  # Layers that are not built make their weights here.
        self.variables = self.trainable()
        for weight in model.trainable_variables:
            optimizers.note_constraint(weight)
        self.buffers = [variable.value for variable in model.non_trainable_variables]

    def __call__(self, x: Inputs, training: bool = False) -> Tensor:
        return logits_of(self.model(x, training=training))

    def trainable(self) -> list[Tensor]:
        return [variable.value for variable in self.model.trainable_variables]

    def penalty(self) -> Tensor | None:
        losses = [tf.reduce_sum(ops.convert(loss, self._dtype)) for loss in self.model.losses]
        return tf.add_n(losses) if losses else None

    def refresh(self) -> None:
        _refresh(self.model)

    def copy(self) -> Any:
        classes = {type(layer).__name__: type(layer) for layer in _all_layers(self.model)}
        try:
            with keras.saving.custom_object_scope(classes):
                clone = keras.models.clone_model(self.model)
        except (NotImplementedError, TypeError, ValueError):
            return None
        clone(map_inputs(self.inputs, self._example))
        clone.set_weights(self.model.get_weights())
        _refresh(clone)
        return clone

    def inputs(self, x: Array) -> Tensor:
        holds_indices = self._has_embedding and x.dtype.kind in "iu"
        return ops.convert(x, "int32" if holds_indices else self._dtype)
