"""A multilayer perceptron."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, check_count
from karush.core.module import Module

_ACTIVATIONS = {"relu": ops.relu, "tanh": ops.tanh, "silu": ops.silu}


class MLP(Module):
    """Maps (n, inputs) to (n, outputs). `hidden=()` is linear. `inputs` defaults to the first call's."""

    def __init__(
        self,
        hidden: Sequence[int] = (64,),
        *,
        outputs: int = 1,
        inputs: int | None = None,
        activation: str = "relu",
    ) -> None:
        check_choice("activation", activation, _ACTIVATIONS)
        for width in (*hidden, outputs):
            check_count("A layer's width", width)
        self.hidden, self.outputs, self.inputs, self.activation = tuple(hidden), outputs, inputs, activation
        if inputs is not None:
            self._add_layers(inputs)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x.shape) != 2 or self.inputs not in (None, x.shape[1]):
            raise InputError(f"Expected the shape (rows, {self.inputs or 'features'}), but got {tuple(x.shape)}.")
        if self.inputs is None:
            self._add_layers(x.shape[1])
        x = ops.floating(x)
        for layer in range(len(self.hidden) + 1):
            x = _ACTIVATIONS[self.activation](x) if layer else x
            x = ops.linear(x, self.read(f"weight{layer}", x), self.read(f"bias{layer}", x))
        return x

    def _add_layers(self, inputs: int) -> None:
        self.inputs = inputs
        for layer, (fan_in, fan_out) in enumerate(pairwise((inputs, *self.hidden, self.outputs))):
            self.add_parameter(f"weight{layer}", partial(_uniform, (fan_in, fan_out), fan_in))
            self.add_parameter(f"bias{layer}", partial(_uniform, (fan_out,), fan_in))


def _uniform(shape: tuple[int, ...], fan_in: int, random: np.random.Generator) -> Array:
    return random.uniform(-1, 1, shape) / np.sqrt(max(fan_in, 1))
