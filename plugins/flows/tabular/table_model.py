"""The density of a table: p(discrete part) p(numeric part | discrete part), with a flow for the second factor.

An integer or a rounded value stands for the cell around it, and is dequantised by uniform noise. The mean log-density
over that noise is a lower bound on the cell's log-probability (Theis, van den Oord and Bethge, "A note on the
evaluation of generative models", 2016). Where an inflated column holds its point mass, the discrete part says so, and
a standard normal draw fills the column's place in the flow.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.flow import Flow
from karush.core.module import Module
from karush.plugins.flows.bijectors.standardise import Standardise
from karush.plugins.flows.tabular.discrete import DiscreteModel
from karush.plugins.flows.tabular.layout import TableLayout
from karush.toolkit.data import CACHE_BLOCK_ROWS, Dataset, is_on_host, map_in_blocks

_LOG_ROOT_2_PI = math.log(2 * math.pi) / 2
_DEVICE_CELLS = 2**20
"""Cells of a NumPy table that are sent to a device at once."""
_POINTS_PER_CELL = 8
"""How many points of a cell estimate its probability."""
_MAX_ROWS_TO_PREPARE_LAYERS = 10_000
_NOISE_MARGIN = 1e-6
"""Keeps uniform noise from 0 and 1, whose normal quantiles are infinite."""


# Not frozen, because torch.compile cannot trace the making of a frozen record.
@attrs.define(eq=False)
class LatentRows:
    """Rows in the latent space."""

    z: Tensor
    """The latent code, (n, numeric columns)."""
    inputs: Tensor
    """For a table with a discrete part: the one-hot levels, then the standardised numbers with point masses as 0."""
    log_prob: Tensor


class TableModel(Module):
    """The model inside a `SplineFlow`, for rows that have been checked already.

    `noise` is uniform on (0, 1), and has the shape (numeric columns, n).
    """

    def __init__(self, layout: TableLayout, body: Flow | None, discrete: DiscreteModel | None) -> None:
        self.layout = layout
        self.standardise = Standardise(len(layout.numeric)) if body else None
        self.body = body
        self.discrete = discrete

    def prepare(self, x: Array, context: Array | None, distinct_rows: Dataset) -> None:
        """Take the levels' shares from the training rows, and the columns' scales from the distinct ones."""
        if self.discrete:
            (counts,) = map_in_blocks(lambda rows: [self.layout.one_hot(rows.T).sum(0, keepdims=True)], x)
            self.discrete.prepare(counts.sum(0))
        if self.standardise and self.body:
            distinct = distinct_rows.x
            residuals = self.layout.to_residuals(self.layout.numeric_part(distinct.T))
            residuals = distinct_rows.without_repeats(residuals.T).T
            if self.layout.relations:
                # A residual may have no spread but that of its noise.
                residuals += np.where(self.layout.related, self.layout.steps, 0) * (self.noise(distinct) - 0.5)
            self.standardise.prepare(np.where(self.layout.at_spike(distinct.T), np.nan, residuals).T)
            rows = slice(None, None, len(x) // _MAX_ROWS_TO_PREPARE_LAYERS + 1)
            conditions = self._conditions(x[rows].T, None if context is None else context[rows])
            self.body.prepare(self._standardise(x[rows].T, None)[0].T, conditions)

    def map_rows(self, function: Callable[..., Sequence[Tensor]], *columns: Tensor) -> list[Tensor]:
        """`function(model, *block)` on blocks of the rows. NumPy rows are sent to the device of the parameters."""
        device = None if ops.is_tensor(columns[0]) else self._device_variable()
        if device is None:
            return map_in_blocks(partial(function, self._copy_for(columns[0])), *columns)

        def run_on_device(*block: Array | None) -> list[Array]:
            tensors = (None if each is None else ops.asarray(each, device, ops.dtype(each)) for each in block)
            return list(map(ops.to_numpy, function(self, *tensors)))

        with get_backend(device).no_gradients():
            return map_in_blocks(run_on_device, *columns, rows=self._device_rows)

    def noise(self, x: Tensor, seed: Tensor = None) -> Tensor:
        """Noise for the rows `x`, if they need any. Without a seed it is a fixed low-discrepancy sequence."""
        if not self.layout.needs_noise:
            return None
        features = len(self.layout.numeric)
        rows = ops.shape(x)[0]
        if seed is not None and ops.is_tensor(x):
            return get_backend(x).uniform((features, rows), seed, x)
        increments = np.random.default_rng(0).uniform(0.2, 0.8, (features, 1))
        sequence = ops.asarray(increments, x) * (ops.arange(rows, x) + 0.5)
        return sequence - ops.floor(sequence)

    def encode(self, x: Tensor, context: Tensor = None, noise: Tensor = None, dtype: str | None = None) -> LatentRows:
        """The rows are standardised in their own dtype, which keeps their digits, and then cast to `dtype`."""
        columns = ops.matrix_transpose(x)
        dtype = dtype or ops.dtype(x)
        conditions = self._conditions(columns, context)
        if conditions is not None:
            conditions = ops.astype(conditions, dtype)
        discrete_log_prob = self.discrete.log_prob(conditions) if self.discrete else 0.0
        if self.body is None:
            return LatentRows(conditions[:, :0], conditions, discrete_log_prob)
        standard, log_slope = (ops.astype(each, dtype) for each in self._standardise(columns, noise))
        z, log_det = self.body.map_columns(standard, conditions, inverse=False)
        base_log_prob = -0.5 * ops.sum(ops.square(z), 0) - self.body.features * _LOG_ROOT_2_PI
        log_prob = base_log_prob + log_det + log_slope + discrete_log_prob
        return LatentRows(ops.matrix_transpose(z), self._head_inputs(conditions, standard), log_prob)

    def log_prob(self, x: Tensor, context: Tensor = None, dtype: str | None = None) -> Tensor:
        """Every row is scored at the same points of its cell, so its score depends on no other row."""
        if not self.layout.is_bound:
            return self.encode(x, context, None, dtype).log_prob
        points = ops.asarray(latin_hypercube(_POINTS_PER_CELL, len(self.layout.numeric))[:, :, None], x)
        scores = [self.encode(x, context, point, dtype).log_prob for point in ops.unstack(points)]
        return ops.logsumexp(ops.stack(scores), 0) - math.log(_POINTS_PER_CELL)

    def independent_log_prob(self, x: Tensor, noise: Tensor, dtype: str) -> Tensor:
        """The log-density that `encode` gives before any training: of independent columns, normal once standardised."""
        columns = ops.matrix_transpose(x)
        log_prob = ops.zeros_like(columns[0])
        if self.discrete:
            log_prob = ops.sum(self.layout.one_hot(columns) * self.discrete.read("log_shares", columns), 1)
        if self.body:
            standard, log_slope = self._standardise(columns, noise)
            log_prob = log_prob + log_slope - ops.sum(0.5 * ops.square(standard) + _LOG_ROOT_2_PI, 0)
        return ops.astype(log_prob, dtype)

    def log_units(self, x: Array) -> Array:
        """For each row, the log of the spreads of those inflated columns that are not at their point mass, (n,).

        A point mass has a probability and any other value a density, so which is larger depends on the column's unit.
        With this added to `log_prob`, it does not.
        """
        if not (self.standardise and self.layout.inflated.any()):
            return np.zeros(len(x))
        half_ranges = np.diff(self.standardise.restore(np.array([[-1.0, 1.0]])))[:, 0] / 2
        return np.asarray(np.log(half_ranges) @ (self.layout.inflated & ~self.layout.at_spike(x.T)))

    def transform(self, x: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """The bijection: it keeps the discrete columns, and takes integers and point masses as it takes any number."""
        if not (self.standardise and self.body):
            return x, ops.zeros_like(x[:, 0])
        columns = ops.matrix_transpose(x)
        conditions = self._conditions(columns, context, flag_spikes=False)
        numeric = self.layout.numeric_part(columns)
        if inverse:
            standard, log_det = self.body.map_columns(numeric, conditions, inverse)
            residuals, log_slope = self.standardise.map_columns(standard, None, inverse)
            numeric = self.layout.from_residuals(residuals)
        else:
            standard, log_slope = self.standardise.map_columns(self.layout.to_residuals(numeric), None, inverse)
            numeric, log_det = self.body.map_columns(standard, conditions, inverse)
        return ops.matrix_transpose(self.layout.join(numeric, columns)), log_det + log_slope

    def sample(self, context: Array, random: np.random.Generator) -> Array:
        """A row in float64 for each row of `context`, which may have no columns. The layers run in its dtype."""
        device = self._device_variable()
        if device is None:
            model = self._copy_for(context)
            return np.asarray(map_in_blocks(lambda block: [model._draw(block, random, None)], context)[0])
        with get_backend(device).no_gradients():
            (rows,) = map_in_blocks(lambda block: [self._draw(block, random, device)], context, rows=self._device_rows)
        return np.asarray(rows)

    def _draw(self, context: Array, random: np.random.Generator, device: Tensor) -> Array:
        one_hot = self.discrete.sample(context, random) if self.discrete else context[:, :0]
        shape = len(self.layout.numeric), len(context)
        if not (self.standardise and self.body):
            return self.layout.valid_rows(np.empty(shape[::-1]), one_hot)
        if device is None:
            z = random.standard_normal(shape, context.dtype)
        else:
            z = get_backend(device).normal(shape, random.integers(2**63), ops.asarray(0, device, "float64"))
        z = ops.astype(z, ops.dtype(context))
        conditions = np.hstack([one_hot, context])
        standard, _ = self.body.map_columns(z, ops.asarray(conditions, z) if conditions.shape[1] else None, True)
        residuals = self.standardise.restore(ops.astype(standard, "float64"))
        # Flattening lays the values out by rows, before they leave the device.
        flat = ops.to_numpy(ops.reshape(ops.matrix_transpose(residuals), (-1,)))
        return self.layout.valid_rows(np.require(flat, requirements="W").reshape(shape[::-1]), one_hot)

    def _device_variable(self) -> Tensor:
        """One of the variables if they are on a device, and else None."""
        variable = next(iter((self.standardise or self).stored_variables().values()), None)
        return None if is_on_host(variable) else variable

    @property
    def _device_rows(self) -> int:
        return max(_DEVICE_CELLS // len(self.layout.columns), 1)

    def _copy_for(self, x: Tensor) -> Self:
        """For many NumPy rows, a copy that holds arrays, so that each variable leaves its framework only once."""
        if ops.is_tensor(x) or len(x) <= 2 * CACHE_BLOCK_ROWS or not self.backend:
            return self
        arrays = {id(variable): ops.to_numpy(variable) for variable in self.stored_variables().values()}
        return copy.deepcopy(self, {**arrays, id(self.backend): self.backend, id(self.layout): self.layout})

    def _head_inputs(self, conditions: Tensor, standard: Tensor) -> Tensor:
        if not self.discrete:
            return None
        values = ops.matrix_transpose(standard)
        is_inflated = self.layout.inflated[:, 0]
        if is_inflated.any():
            # The last levels are a pair for each inflated column, of which the second marks the point mass.
            levels = sum(self.layout.sizes)
            at_spike = conditions[:, levels - 2 * int(is_inflated.sum()) + 1 : levels : 2]
            to_columns = ops.asarray(np.eye(len(is_inflated))[is_inflated], conditions)
            values = values * (1 - at_spike @ to_columns)
        return ops.concat([conditions, values], 1)

    def _conditions(self, columns: Tensor, context: Tensor, flag_spikes: bool = True) -> Tensor:
        """What the flow is conditional on: the one-hot levels and then the context, or None."""
        if not self.discrete:
            return context
        one_hot = self.layout.one_hot(columns, flag_spikes)
        return one_hot if context is None else ops.concat([one_hot, context], 1)

    def _standardise(self, columns: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The flow's input, (numeric columns, n), and the log-determinant of the map to it."""
        assert self.standardise
        numeric = self.layout.to_residuals(self.layout.numeric_part(columns))
        if noise is not None:
            numeric = numeric + ops.asarray(self.layout.steps, numeric) * (noise - 0.5)
        standard, log_slopes = self.standardise.standardise(numeric)
        if self.layout.inflated.any():
            at_spike = self.layout.at_spike(columns)
            if noise is None:
                filler = ops.zeros_like(numeric)
            else:
                filler = ops.ndtri(ops.clip(noise, _NOISE_MARGIN, 1 - _NOISE_MARGIN))
            standard = ops.where(at_spike, filler, standard)
            # The filler's own density is divided out again.
            log_slopes = ops.where(at_spike, ops.square(filler) / 2 + _LOG_ROOT_2_PI, log_slopes)
        return standard, ops.sum(log_slopes, 0)


def latin_hypercube(points: int, dimensions: int, seed: int = 0) -> Array:
    """Points of the unit cube, (points, dimensions), which are evenly spaced along each axis."""
    centres = np.tile((np.arange(points) + 0.5) / points, (dimensions, 1))
    return np.random.default_rng(seed).permuted(centres, axis=1).T
