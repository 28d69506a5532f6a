"""The network that gives a layer its parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from karush.core import ops, registry
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.module import Module, check_layer

Factory: TypeAlias = str | Callable[..., Module] | None
"""A registered model's name, or a function, that makes a `Module` from `inputs=`, `outputs=` and `hidden=`."""


class Conditioner(Module):
    """A ReLU network from (n, inputs) to (n, outputs) that starts at zero.

    With `ranks` for the inputs and the outputs, each output depends only on inputs of lower rank, as in Germain,
    Gregor, Murray and Larochelle, "MADE" (2015).
    """

    def __init__(
        self, inputs: int, outputs: int, hidden: Sequence[int], ranks: tuple[Array, Array] | None = None
    ) -> None:
        for width in hidden:
            check_count("A hidden layer's width", width)
        shapes = list(pairwise((inputs, *hidden, outputs) if inputs else (0, outputs)))
        for shape in shapes:
            check_layer(*shape)
        self._inputs, self._depth = inputs, len(shapes)
        self._masks = _masks(*ranks, hidden) if ranks and inputs else None
        for layer, (fan_in, fan_out) in enumerate(shapes):
            scale = fan_in**-0.5 if layer < len(shapes) - 1 else 0.0
            self.add_parameter(f"bias{layer}", partial(_uniform, (fan_out, 1), scale))
            if fan_in:
                self.add_parameter(f"weight{layer}", partial(_uniform, (fan_out, fan_in), scale))

    def __call__(self, x: Tensor) -> Tensor:
        return ops.matrix_transpose(layer_outputs(ops.matrix_transpose(x), self.weights(x))[-1])

    def weights(self, like: Tensor) -> list[Tensor]:
        """Each layer's matrix and then its bias."""
        weights = []
        for layer in range(self._depth):
            bias = self.read(f"bias{layer}", like)
            weight = self.read(f"weight{layer}", like) if self._inputs else ops.zeros((bias.shape[0], 0), bias)
            weights += [weight * ops.asarray(self._masks[layer], weight) if self._masks else weight, bias]
        return weights


def layer_outputs(columns: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """`columns`, of shape (inputs, n), and what each layer of a conditioner with these `weights` makes of them."""
    outputs = [columns]
    for at in range(0, len(weights), 2):
        linear = ops.linear(weights[at], outputs[-1], weights[at + 1])
        outputs.append(ops.relu(linear) if at + 2 < len(weights) else linear)
    return outputs


def pull_back(inputs: Sequence[Tensor], weights: Sequence[Tensor], d_output: Tensor) -> list[Tensor]:
    """The gradients of the first of the layers' `inputs`, and of the `weights`."""
    d_weights: list[Tensor] = []
    for layer, given in reversed(list(enumerate(inputs))):
        d_weights[:0] = d_output @ ops.matrix_transpose(given), ops.sum(d_output, 1, keepdims=True)
        # Taking every row stops XLA from folding the transpose into a product that is half as fast.
        d_output = ops.take(ops.matrix_transpose(weights[2 * layer]), np.arange(given.shape[0])) @ d_output
        d_output = ops.where(given > 0, d_output, ops.zeros_like(given)) if layer else d_output
    return [d_output, *d_weights]


def make_conditioner(factory: Factory, inputs: int, outputs: int, hidden: Sequence[int]) -> Callable[[Tensor], Tensor]:
    if factory is None or not inputs:
        return Conditioner(inputs, outputs, hidden)
    make = partial(registry.create, "model", factory) if isinstance(factory, str) else factory
    made = make(inputs=inputs, outputs=outputs, hidden=hidden)
    if not isinstance(made, Module) or not callable(made):
        raise InputError(f"A conditioner must be a karush.Module that can be called, but got {made!r}.")
    return made


def _masks(input_ranks: Array, output_ranks: Array, hidden: Sequence[int]) -> list[Array]:
    useful = np.unique(np.minimum(input_ranks, output_ranks.max() - 1))
    ranks = [input_ranks, *(useful[np.arange(width) * len(useful) // width] for width in hidden), output_ranks - 1]
    return [after[:, None] >= before for before, after in pairwise(ranks)]


def _uniform(shape: tuple[int, int], scale: float, random: np.random.Generator) -> Array:
    return random.uniform(-scale, scale, shape)
