"""A `keras.Model` as a `Network`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from karush.backends.tensorflow import cluster, ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.network import Network, Networks


class TensorFlowNetworks(Networks):
    def network(self, model: Any, example: Array, seed: int | None) -> Network:
        if not isinstance(model, keras.Layer):
            raise InputError(f"On TensorFlow, a model must be a karush.Module or a keras.Model, but got {model!r}.")
        if seed is not None:
            _seed(model, np.random.default_rng(seed))
        return KerasNetwork(model, example)


def _seed(model: Any, random: np.random.Generator) -> None:
    """Keras draws a layer's seeds when the layer is made. Replace those that its owner did not choose."""
    for layer in model._flatten_layers():
        for _, part in sorted(vars(layer).items()):
            if isinstance(part, keras.random.SeedGenerator):
                chosen = getattr(layer, "seed", None)
                part.state.assign([random.integers(2**31) if chosen is None else chosen, 0])
            elif isinstance(part, keras.Initializer) and getattr(part, "_init_seed", 0) is None:
                part.seed = int(random.integers(2**31))


def _refresh(model: Any) -> None:
    """A normalisation layer computes with copies of its weights."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


class KerasNetwork(Network):
    def __init__(self, model: Any, example: Array) -> None:
        self.model, self._example = model, np.zeros_like(example)
        layers = model._flatten_layers()
        self._embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
        self._dtype = "float64" if any(layer.dtype == "float64" for layer in layers) else "float32"
        self(self.inputs(example))  # Layers that are not built make their weights here.
        self.variables = self.trainable()
        for variable in model.trainable_variables:
            # A Keras optimiser projects onto a variable's constraint, which the bare variable lacks.
            cluster.local(variable.value)._constraint = variable.constraint
        self.buffers = [variable.value for variable in model.non_trainable_variables]

    def __call__(self, x: Tensor, training: bool = False) -> Tensor:
        return self.model(x, training=training)

    def trainable(self) -> list[Tensor]:
        return [variable.value for variable in self.model.trainable_variables]

    def penalty(self) -> Tensor | None:
        losses = [tf.reduce_sum(ops.convert(loss, self._dtype)) for loss in self.model.losses]
        return tf.add_n(losses) if losses else None

    def refresh(self) -> None:
        _refresh(self.model)

    def copy(self) -> Any:
        own = {type(layer).__name__: type(layer) for layer in self.model._flatten_layers()}
        try:
            with keras.saving.custom_object_scope(own):
                clone = keras.models.clone_model(self.model)
        except (NotImplementedError, TypeError, ValueError):
            return None
        clone(self.inputs(self._example))
        clone.set_weights(self.model.get_weights())
        _refresh(clone)
        return clone

    def inputs(self, x: Array) -> Tensor:
        return ops.convert(x, "int32" if self._embeds and x.dtype.kind in "iu" else self._dtype)
