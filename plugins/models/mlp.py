"""A multilayer perceptron, the default network of constrained fits."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, check_count
from karush.core.model import DifferentiableModel
from karush.core.module import check_layer

_ACTIVATIONS = {"relu": ops.relu, "tanh": ops.tanh, "silu": ops.silu}

_MAX_SCALE = 3
"""A column whose mean or standard deviation is larger than this trains slowly, so it is standardised."""
_MIN_RANGE = 0.5
"""So is one whose range is smaller. A rare flag has a small deviation, but its range shows that its scale is right."""
_MAX_FLOAT32_OFFSET = 1e3
"""Float32 keeps four digits of a column whose mean is this many of its standard deviations."""
_MIN_VARIANCE = 0.01
"""Gradient descent is too slow along a combination of standardised columns whose variance is below this."""
_ROUNDING_MARGIN = 16
_MAX_WHITENED_COLUMNS = 1000
_WHITENING_ROWS = 10_000
_MIN_ROWS_PER_COLUMN = 10
"""With fewer rows, a direction may be narrow by chance."""
_READOUT_SCALE = 0.1
"""A small last layer finds its signs before it can push a hidden unit out of the data."""


class MLP(DifferentiableModel):
    """A multilayer perceptron, which maps (n, inputs) to (n, outputs).

    One that first meets its inputs in `rates.fit` standardises the columns that are far from unit scale. It also
    stretches the directions in which nearly collinear columns differ, such as the days between two dates.

    Args:
        hidden: The width of each hidden layer. `()` gives a linear model.
        outputs: 1 for two classes, or else the number of classes.
        inputs: The number of columns. By default, that of the first rows that it sees.
        activation: "relu", "tanh" or "silu".
        standardises: Whether it has the buffers `centre` and `spread`, and starts with (x - centre) / spread.
        whitened: The number of directions that it then stretches, by the buffers `directions` and `stretches`.
        input_dtype: "float64" if a fit must not round the columns to the parameters' dtype before that.

    Example:
        >>> import numpy as np
        >>> MLP(hidden=(8,), outputs=3)(np.zeros((5, 2))).shape
        (5, 3)
    """

    whitened = 0

    def __init__(
        self,
        hidden: Sequence[int] = (64,),
        *,
        outputs: int = 1,
        inputs: int | None = None,
        activation: str = "relu",
        standardises: bool = False,
        whitened: int = 0,
        input_dtype: str | None = None,
    ) -> None:
        check_choice("activation", activation, _ACTIVATIONS)
        check_count("whitened", whitened, least=0, most=_MAX_WHITENED_COLUMNS)
        if input_dtype is not None:
            check_choice("input_dtype", input_dtype, ("float32", "float64"))
        for width in (*hidden, outputs):
            check_count("A layer's width", width)
        self.hidden = tuple(hidden)
        self.outputs = outputs
        self.inputs = inputs
        self.activation = activation
        self.standardises = standardises
        self.whitened = whitened
        self.input_dtype = input_dtype
        if inputs is not None:
            self._add_layers(inputs)

    def prepare(self, x: Array, y: Array | None = None) -> None:
        """Take the scales of the columns from the training rows, unless the model has met some already."""
        if self.inputs is not None or x.ndim != 2 or not len(x):
            return
        centre = x.mean(axis=0, dtype=float)
        spread = x.std(axis=0, dtype=float)
        is_large = (spread > _MAX_SCALE) | (np.abs(centre) > _MAX_SCALE)
        is_narrow = (spread > 0) & (x.max(axis=0) < x.min(axis=0) + _MIN_RANGE)
        directions, stretches = _narrow_directions(x, centre, spread)
        is_badly_scaled = is_large | is_narrow | directions.any(1)
        self.whitened = len(stretches)
        if ((spread > 0) & (np.abs(centre) > _MAX_FLOAT32_OFFSET * spread)).any() or self.whitened:
            self.input_dtype = "float64"
        self.standardises = bool(self.standardises or is_badly_scaled.any())
        self._add_layers(x.shape[1])
        if self.standardises:
            centre = np.where(is_badly_scaled, centre, 0)
            spread = np.where(is_badly_scaled & (spread > 0), spread, 1)
            self.load_state({"centre": centre, "spread": spread})
        if self.whitened:
            self.load_state({"directions": directions, "stretches": stretches})

    def __call__(self, x: Tensor) -> Tensor:
        """The outputs (n, outputs) for the rows (n, inputs)."""
        if len(x.shape) != 2 or self.inputs not in (None, x.shape[1]):
            raise InputError(f"Expected the shape (rows, {self.inputs or 'features'}), but got {tuple(x.shape)}.")
        if self.inputs is None:
            self._add_layers(x.shape[1])
        x = ops.floating(x)
        if self.standardises:
            x = (x - self.read("centre", x)) / self.read("spread", x)
        if self.whitened:
            directions = self.read("directions", x)
            extra = ops.matmul(x, directions) * (self.read("stretches", x) - 1)
            x = x + ops.matmul(extra, ops.matrix_transpose(directions))
        for layer in range(len(self.hidden) + 1):
            if layer > 0:
                x = _ACTIVATIONS[self.activation](x)
            x = ops.linear(x, self.read(f"weight{layer}", x), self.read(f"bias{layer}", x))
        return x

    def _add_layers(self, inputs: int) -> None:
        check_layer(1, inputs)
        self.inputs = inputs
        if self.standardises:
            self.add_buffer("centre", np.zeros(inputs))
            self.add_buffer("spread", np.ones(inputs))
        if self.whitened:
            check_layer(inputs, self.whitened)
            self.add_buffer("directions", np.zeros((inputs, self.whitened)))
            self.add_buffer("stretches", np.ones(self.whitened))
        for layer, (fan_in, fan_out) in enumerate(pairwise((inputs, *self.hidden, self.outputs))):
            check_layer(fan_in, fan_out)
            is_readout = layer == len(self.hidden)
            limit = (_READOUT_SCALE if is_readout else 1.0) / math.sqrt(max(fan_in, 1))
            # Hidden units start active at the origin. Otherwise a narrow network may lose all the units on one side.
            lowest_bias = -limit if is_readout else 0.0
            self.add_weight_matrix(f"weight{layer}", partial(_uniform, -limit, limit, (fan_in, fan_out)))
            self.add_parameter(f"bias{layer}", partial(_uniform, lowest_bias, limit, (fan_out,)))


def _narrow_directions(x: Array, centre: Array, spread: Array) -> tuple[Array, Array]:
    """The combinations of standardised columns that hardly vary, (columns, k), and what gives each a variance of 1.

    Flags are left out, since one-hot columns are collinear by design. So are exact dependencies.
    """
    sample = x[:: len(x) // _WHITENING_ROWS + 1]
    is_flag = ((sample == sample.min(0)) | (sample == sample.max(0))).all(0)
    columns = np.flatnonzero(~is_flag)
    if not 2 <= len(columns) <= min(_MAX_WHITENED_COLUMNS, len(sample) // _MIN_ROWS_PER_COLUMN):
        return np.zeros((x.shape[1], 0)), np.zeros(0)
    standard = (sample[:, columns] - centre[columns]) / spread[columns]
    variances, vectors = np.linalg.eigh(standard.T @ standard / len(sample))
    # Rounding errors must not be stretched: neither those of x, nor those of an earlier pass through float32.
    precision = np.finfo(np.float32 if x.dtype == np.float32 else np.float64).eps
    rounding = precision * np.abs(centre[columns] / spread[columns])
    noise = np.maximum(_ROUNDING_MARGIN * rounding @ np.abs(vectors), _ROUNDING_MARGIN * np.finfo(np.float32).eps)
    is_narrow = (variances < _MIN_VARIANCE) & (variances > noise**2)
    directions = np.zeros((x.shape[1], is_narrow.sum()))
    directions[columns] = vectors[:, is_narrow]
    return directions, variances[is_narrow] ** -0.5


def _uniform(low: float, high: float, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return random.uniform(low, high, shape)
