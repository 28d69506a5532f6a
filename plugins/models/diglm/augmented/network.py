"""The networks that give the extra latent coordinates, with the GLM's coefficients for them as the last layer.

Each column is embedded by a piecewise-linear function (Gorishniy, Rubachev and Babenko, "On embeddings for numerical
features in tabular deep learning", 2022). A few small perceptrons share these embeddings. Each is trained on its own
loss, and their outputs are averaged, as in Gorishniy, Kotelnikov and Babenko, "TabM" (2025).
"""

import math
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.module import Module, check_layer
from karush.plugins.models.diglm.augmented.columns import ColumnEncoding, EncodedRows

_EMBEDDING_WIDTH = 4
_EMBEDDING_RATE = 8.0
"""The lookup table is stored divided by this, so that one learning rate moves it faster than the layers."""
_BUMP_SIZE = 0.15
"""A number's embedding is a random walk along its knots, plus a bump of this size at each for the finest detail."""
_FEW_LEVELS = 10
"""A category with more has smaller embeddings, which would otherwise memorise the few rows of each level."""
_USUAL_FAN_IN = 64
_INITIAL_BIAS = 0.3
_SOFT_LIMIT = 4.0
"""No input goes beyond this, however far a row is from the others."""
_REACH = 0.1


class NetworkShape(NamedTuple):
    predictors: int
    """The linear predictors so far, which are inputs too."""
    members: int
    hidden: tuple[int, ...]
    outputs: int


class FeatureNetwork(Module):
    """A change to the linear predictors so far, which is 0 before training."""

    def __init__(self, columns: ColumnEncoding, shape: NetworkShape) -> None:
        self.columns = columns
        self.shape = shape
        entries = int(columns.sizes.sum())
        flags = sum(column.spike is not None for column in columns.numeric)
        inputs = _EMBEDDING_WIDTH * len(columns.sizes) + 2 * len(columns.numeric) + flags + shape.predictors
        self._input_scale = math.sqrt(_USUAL_FAN_IN / inputs)
        widths = (inputs, *shape.hidden, shape.outputs)
        for fan_in, fan_out in pairwise(widths):
            check_layer(fan_in, fan_out * shape.members)
        self.add_parameter("steps", np.zeros((entries, _EMBEDDING_WIDTH)))
        self.add_parameter("bumps", np.zeros((entries, _EMBEDDING_WIDTH)))
        # The members' first layers have one input, so they are one matrix.
        self.add_parameter("weight0", partial(_uniform, (inputs, shape.members * widths[1]), _USUAL_FAN_IN**-0.5))
        self.add_parameter("bias0", partial(_uniform, (shape.members * widths[1],), _INITIAL_BIAS))
        for layer, (fan_in, fan_out) in enumerate(pairwise(widths[1:]), 1):
            size = 0.0 if layer == len(shape.hidden) else 1.0
            self.add_parameter(
                f"weight{layer}", partial(_uniform, (shape.members, fan_in, fan_out), size / fan_in**0.5)
            )
            self.add_parameter(f"bias{layer}", partial(_uniform, (shape.members, 1, fan_out), size * _INITIAL_BIAS))
        self.add_buffer("predictor_centre", np.zeros(shape.predictors))
        self.add_buffer("predictor_scale", np.ones(shape.predictors))
        self.add_buffer("unit", np.ones(shape.outputs))

        column_of_entry = np.repeat(np.arange(len(columns.sizes)), columns.sizes)
        is_number = column_of_entry < len(columns.numeric)
        self._middle_entries = (columns.starts + (columns.sizes - 1) // 2)[column_of_entry]
        column_sizes = columns.sizes[column_of_entry]
        level_sizes = np.minimum(np.sqrt(_FEW_LEVELS / column_sizes), 1)
        self._step_sizes = _EMBEDDING_RATE * np.where(is_number, column_sizes**-0.5, 0)[:, None]
        self._bump_sizes = _EMBEDDING_RATE * np.where(is_number, _BUMP_SIZE, level_sizes)[:, None]

    def prepare(self, predictor: Array, unit: Array | float) -> None:
        """Take the scale of the linear predictors so far, and the typical size of a change to them."""
        predictor = predictor.reshape(len(predictor), -1)
        spread = predictor.std(0)
        statistics = {"predictor_centre": predictor.mean(0), "predictor_scale": np.where(spread > 0, spread, 1)}
        self.load_state({**statistics, "unit": np.zeros(self.shape.outputs) + unit})

    def __call__(self, rows: EncodedRows, predictor: Array) -> Array:
        """The members' mean change, (n, outputs), in NumPy."""
        return np.asarray(self.member_outputs(self.dense_inputs(rows, predictor), rows.places).mean(0))

    def dense_inputs(self, rows: EncodedRows, predictor: Array) -> Array:
        """The inputs that have no parameters: whitened numbers, the predictors so far, ranks and flags."""
        whitened = self.columns.clip(rows.numbers, _REACH) @ self.columns.whitening
        centred = predictor.reshape(len(predictor), self.shape.predictors) - self.read("predictor_centre", predictor)
        unbounded = np.hstack([whitened, centred / self.read("predictor_scale", predictor)])
        bounded = unbounded / np.hypot(1, unbounded / _SOFT_LIMIT)
        return np.hstack([bounded, self.columns.ranks(rows.places), rows.flags])

    def features(self, dense: Tensor, places: Tensor) -> Tensor:
        """The last hidden layer of each member, (members, n, width), in the dtype of `dense`."""
        inputs = ops.concat([self._embed(places, dense), dense], 1) * self._input_scale
        side_by_side = ops.relu(ops.linear(inputs, self.read("weight0", dense), self.read("bias0", dense)))
        hidden = ops.permute_dims(ops.reshape(side_by_side, (-1, self.shape.members, self.shape.hidden[0])), (1, 0, 2))
        for layer in range(1, len(self.shape.hidden)):
            hidden = ops.relu(self._layer(layer, hidden))
        return hidden

    def member_outputs(self, dense: Tensor, places: Tensor) -> Tensor:
        """Each member's change, (members, n, outputs), in float64."""
        standard = ops.astype(self._layer(len(self.shape.hidden), self.features(dense, places)), "float64")
        return standard * self.read("unit", standard)

    def roughness(self, like: Tensor) -> Tensor:
        """The sum of squares of the embeddings' steps and bumps."""
        squares = ops.square(self.read("steps", like)) + ops.square(self.read("bumps", like))
        return ops.sum(squares) * _EMBEDDING_RATE**2

    def to_record(self) -> dict[str, Any]:
        return {"shape": self.shape._asdict(), "state": self.state()}

    @classmethod
    def from_record(cls, record: dict[str, Any], columns: ColumnEncoding) -> Self:
        return cls(columns, NetworkShape(**record["shape"])).on_host().load_state(record["state"])

    def _layer(self, layer: int, hidden: Tensor) -> Tensor:
        return hidden @ self.read(f"weight{layer}", hidden) + self.read(f"bias{layer}", hidden)

    def _embed(self, places: Tensor, like: Tensor) -> Tensor:
        """Every column's embedding, side by side: (n, columns · width)."""
        walk = ops.cumulative_sum(self.read("steps", like) * ops.asarray(self._step_sizes, like), 0)
        bumps = self.read("bumps", like) * ops.asarray(self._bump_sizes, like)
        # Each column's walk is 0 at its middle knot, which also takes away the columns before it.
        table = walk - ops.take(walk, self._middle_entries) + bumps
        flat_places = ops.reshape(places, (-1,))
        whole_places = ops.floor(flat_places)
        fractions = ops.asarray(flat_places - whole_places, like)[:, None]
        entries = ops.astype(whole_places, "int64")
        lower = ops.take(table, entries)
        interpolated = lower + fractions * (ops.take(table, entries + 1) - lower)
        return ops.reshape(interpolated, (-1, len(self.columns.sizes) * _EMBEDDING_WIDTH))


def _uniform(shape: tuple[int, ...], limit: float, random: np.random.Generator) -> Array:
    return random.uniform(-limit, limit, shape)
