"""Finds out what a network's last layer does by running it with other parameters, which works for any architecture.

Two things matter. A variable that is simply added to the outputs lets a tuned threshold be written into the model
itself. And outputs that are probabilities must be refused, since a decision is positive when the score is above 0.
"""

from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array
from karush.core.dispatch import holder_of
from karush.core.errors import InputError
from karush.core.network import Network
from karush.toolkit.training import current_values, holding

_MAX_BIAS_CANDIDATES = 3
"""An output bias is among the last variables of its size, and each trial costs a pass."""
_TRIAL_SHIFTS = (3.0, -7.0)
"""Large and of both signs, so that no activation function passes them unchanged."""
_ABSOLUTE_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = 1e-5
"""Room for rounding in float32."""
_RANDOM_TRIALS = 6


def find_output_bias(network: Network, example: Array) -> int | None:
    """The position of a variable that is simply added to the outputs, if there is one."""
    # The weight of a constant feature could pass for a bias, so a row of zeros is tried as well.
    example = np.concatenate([example, np.zeros_like(example[:1])])
    values = current_values(network)
    before = output_with(network, values, example)
    tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * (np.abs(before).max() + 1)

    def moves_outputs_by(index: int, shift: float) -> bool:
        shifted = list(values)
        shifted[index] = values[index] + shift
        after = output_with(network, shifted, example)
        return bool(np.allclose(after - before, shift, rtol=0, atol=tolerance))

    of_output_size = [index for index in range(len(network.variables)) if values[index].size == before[0].size]
    for index in reversed(of_output_size[-_MAX_BIAS_CANDIDATES:]):
        if all(moves_outputs_by(index, shift) for shift in _TRIAL_SHIFTS):
            return index
    return None


def require_logits(network: Network, example: Array) -> None:
    """Refuse a model whose outputs stay in [0, 1] whatever its parameters are."""
    values = current_values(network)
    parameters = values[: len(network.variables)]
    buffers = values[len(network.variables) :]
    random = np.random.default_rng(0)
    for _ in range(_RANDOM_TRIALS):
        drawn = [_large_random_values(each, random) for each in parameters]
        negated = [-each for each in drawn]
        for trial in (drawn, negated):
            output = output_with(network, [*trial, *buffers], example)
            if ((output < 0) | (output > 1)).any() or np.isnan(output).all():
                return
    raise InputError(
        "The model's outputs are always between 0 and 1, so it seems to end in a sigmoid or a softmax. "
        "Pass a model that gives logits: a decision is positive when the score is above 0."
    )


def output_with(network: Network, values: Sequence[Array], example: Array) -> Array:
    """The network's output for `example` if its variables and buffers had these `values`."""
    with holding(network, values), holder_of(network.model).no_gradients():
        return ops.to_numpy(network(network.inputs(example))).astype(float)


def _large_random_values(like: Array, random: np.random.Generator) -> Array:
    # For a square matrix, the fourth root of the size is the root of the fan-in.
    deviation = 3 / max(like.size, 1) ** 0.25
    return np.asarray(random.normal(0, deviation, like.shape), like.dtype)
