"""A multilayer perceptron."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, check_count
from karush.core.module import Module, check_layer

_ACTIVATIONS = {"relu": ops.relu, "tanh": ops.tanh, "silu": ops.silu}


class MLP(Module):
    """Maps (n, inputs) to (n, outputs). `hidden=()` is linear. `inputs` defaults to the first call's.

    One that first meets its inputs in `rates.fit` standardises the columns that are far from unit scale.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (64,),
        *,
        outputs: int = 1,
        inputs: int | None = None,
        activation: str = "relu",
        standardises: bool = False,
    ) -> None:
        check_choice("activation", activation, _ACTIVATIONS)
        for width in (*hidden, outputs):
            check_count("A layer's width", width)
        self.hidden, self.outputs, self.inputs, self.activation = tuple(hidden), outputs, inputs, activation
        self.standardises = standardises
        if inputs is not None:
            self._add_layers(inputs)

    def prepare(self, x: Array, y: Array | None = None) -> None:
        """Take the scales of the columns from the training rows, unless the model has met some already."""
        if self.inputs is not None or x.ndim != 2 or not len(x):
            return
        centre, spread = x.mean(axis=0, dtype=float), x.std(axis=0, dtype=float)
        # A rare flag has a small spread, but is on the right scale.
        unscaled = (spread > 3) | (np.abs(centre) > 3) | ((spread > 0) & (x.max(axis=0) < x.min(axis=0) + 0.5))
        self.standardises = bool(self.standardises or unscaled.any())
        self._add_layers(x.shape[1])
        if self.standardises:
            self.load_state({"centre": centre * unscaled, "spread": np.where(unscaled & (spread > 0), spread, 1)})

    def __call__(self, x: Tensor) -> Tensor:
        if len(x.shape) != 2 or self.inputs not in (None, x.shape[1]):
            raise InputError(f"Expected the shape (rows, {self.inputs or 'features'}), but got {tuple(x.shape)}.")
        if self.inputs is None:
            self._add_layers(x.shape[1])
        x = ops.floating(x)
        if self.standardises:
            x = (x - self.read("centre", x)) / self.read("spread", x)
        for layer in range(len(self.hidden) + 1):
            x = _ACTIVATIONS[self.activation](x) if layer else x
            x = ops.linear(x, self.read(f"weight{layer}", x), self.read(f"bias{layer}", x))
        return x

    def _add_layers(self, inputs: int) -> None:
        self.inputs = inputs
        if self.standardises:
            self.add_buffer("centre", np.zeros(inputs))
            self.add_buffer("spread", np.ones(inputs))
        for layer, (fan_in, fan_out) in enumerate(pairwise((inputs, *self.hidden, self.outputs))):
            check_layer(fan_in, fan_out)
            # Hidden units start active at the origin, and a small readout finds its sign before it can push one
            # out of the data. Otherwise a narrow network may lose all the units on one side.
            is_last = layer == len(self.hidden)
            high = (0.1 if is_last else 1.0) / math.sqrt(max(fan_in, 1))
            self.add_parameter(f"weight{layer}", partial(_uniform, -high, high, (fan_in, fan_out)))
            self.add_parameter(f"bias{layer}", partial(_uniform, -high if is_last else 0.0, high, (fan_out,)))


def _uniform(low: float, high: float, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return random.uniform(low, high, shape)
