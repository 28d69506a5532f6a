"""The conditioner: the network that gives a coupling or autoregressive layer its parameters.

Its weights are kept as a flat list, with a matrix (outputs, inputs) and a bias (outputs, 1) for each layer, so that a
kernel can take them as plain inputs. It works on columns, of the shape (inputs, n).
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.module import Module, check_layer

ConditionerFactory: TypeAlias = str | Callable[..., Module] | None
"""A registered model's name, or a function, that makes a `Module` from `inputs=`, `outputs=` and `hidden=`."""


class Conditioner(Module):
    """A ReLU network from (n, inputs) to (n, outputs), whose output starts at zero.

    With `degrees` for the inputs and for the outputs, each output depends only on inputs of a lower degree, as in
    Germain, Gregor, Murray and Larochelle, "MADE: masked autoencoder for distribution estimation" (2015).
    """

    def __init__(
        self, inputs: int, outputs: int, hidden: Sequence[int], degrees: tuple[Array, Array] | None = None
    ) -> None:
        for width in hidden:
            check_count("A hidden layer's width", width)
        # With no input, the output is a constant, and a bias is enough.
        widths = (inputs, *hidden, outputs) if inputs else (0, outputs)
        for fan_in, fan_out in pairwise(widths):
            check_layer(fan_in, fan_out)
        self.depth = len(widths) - 1
        self._inputs = inputs
        self._masks = _made_masks(*degrees, hidden) if degrees and inputs else None
        for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
            scale = 0.0 if layer == self.depth - 1 else fan_in**-0.5
            self.add_parameter(f"bias{layer}", partial(_uniform, (fan_out, 1), scale))
            if fan_in:
                self.add_weight_matrix(f"weight{layer}", partial(_uniform, (fan_out, fan_in), scale))

    def __call__(self, x: Tensor) -> Tensor:
        return ops.matrix_transpose(activations(ops.matrix_transpose(x), self.weights(x))[-1])

    def weights(self, like: Tensor) -> list[Tensor]:
        """Each layer's matrix, masked if need be, and then its bias."""
        weights = []
        for layer in range(self.depth):
            bias = self.read(f"bias{layer}", like)
            matrix = self.read(f"weight{layer}", like) if self._inputs else ops.zeros((bias.shape[0], 0), bias)
            if self._masks:
                matrix = matrix * ops.asarray(self._masks[layer], matrix)
            weights += [matrix, bias]
        return weights


def activations(columns: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """`columns`, and what each layer of a conditioner with these `weights` makes of them."""
    outputs = [columns]
    depth = len(weights) // 2
    for layer in range(depth):
        linear = ops.linear(weights[2 * layer], outputs[-1], weights[2 * layer + 1])
        outputs.append(linear if layer == depth - 1 else ops.relu(linear))
    return outputs


def backpropagate(layer_inputs: Sequence[Tensor], weights: Sequence[Tensor], d_output: Tensor) -> list[Tensor]:
    """The gradients of the conditioner's input and of its `weights`, from that of its output."""
    d_weights: list[Tensor] = []
    for layer in reversed(range(len(layer_inputs))):
        given = layer_inputs[layer]
        d_matrix = d_output @ ops.matrix_transpose(given)
        d_bias = ops.sum(d_output, 1, keepdims=True)
        d_weights = [d_matrix, d_bias, *d_weights]
        # Taking every row stops XLA from folding the transpose into a product that is half as fast.
        transposed = ops.take(ops.matrix_transpose(weights[2 * layer]), np.arange(given.shape[0]))
        d_output = transposed @ d_output
        if layer > 0:
            d_output = ops.where(given > 0, d_output, ops.zeros_like(given))
    return [d_output, *d_weights]


def make_conditioner(
    factory: ConditionerFactory, inputs: int, outputs: int, hidden: Sequence[int]
) -> Callable[[Tensor], Tensor]:
    """The user's network if there is a `factory` for one, and else a `Conditioner`."""
    if factory is None or not inputs:
        return Conditioner(inputs, outputs, hidden)
    make = partial(registry.create, "model", factory) if isinstance(factory, str) else factory
    network = make(inputs=inputs, outputs=outputs, hidden=hidden)
    if not isinstance(network, Module) or not callable(network):
        raise InputError(f"A conditioner must be a karush.Module that can be called, but got {network!r}.")
    network.mark_as_network()
    return network


def _made_masks(input_degrees: Array, output_degrees: Array, hidden: Sequence[int]) -> list[Array]:
    """Which weights may be non-zero. The hidden units are shared evenly among the degrees that reach an output."""
    useful = np.unique(np.minimum(input_degrees, output_degrees.max() - 1))
    hidden_degrees = [useful[np.arange(width) * len(useful) // width] for width in hidden]
    degrees = [input_degrees, *hidden_degrees, output_degrees - 1]
    return [after[:, None] >= before for before, after in pairwise(degrees)]


def _uniform(shape: tuple[int, int], scale: float, random: np.random.Generator) -> Array:
    return random.uniform(-scale, scale, shape)
