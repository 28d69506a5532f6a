"""The density of a table: p(discrete part) p(numeric part | discrete part), with a flow for the second."""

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
from karush.plugins.flows.tabular.columns import Layout
from karush.plugins.flows.tabular.discrete import Discrete
from karush.toolkit.data.inputs import BLOCK_ROWS, in_blocks, on_host

_LOG_ROOT_2_PI = math.log(2 * math.pi) / 2
_DEVICE_CELLS = 2**20
_POINTS = 8
"""How many points of a cell estimate its probability."""


@attrs.define(eq=False)  # As for `spline._Found`.
class Encoding:
    """Rows in the latent space.

    A table with a discrete part has `beside`: the one-hot levels, then the standardised numbers with spikes as 0.
    """

    z: Tensor
    beside: Tensor
    log_prob: Tensor


class TableModel(Module):
    """Takes rows that have been checked already.

    An integer or a rounded value stands for the cell around it. The spike of an inflated column leaves its place
    in the flow to a standard normal draw. `noise`, uniform and of the shape (numeric columns, n), picks the point
    in both, and the mean of `log_prob` over the noise is a lower bound (Theis, van den Oord and Bethge, 2016).
    """

    def __init__(self, layout: Layout, body: Flow | None, discrete: Discrete | None) -> None:
        self.layout = layout
        self.standardise = Standardise(len(layout.numeric)) if body else None
        self.body, self.discrete = body, discrete

    def prepare(self, x: Array, context: Array | None) -> None:
        if self.discrete:
            counts = in_blocks(lambda rows: [self.layout.one_hot(rows.T).sum(0, keepdims=True)], x)[0]
            self.discrete.prepare(counts.sum(0))
        if self.standardise and self.body:
            numeric = self.layout.numeric_part(x.T)
            self.standardise.prepare(np.where(self.layout.at_spike(numeric), np.nan, numeric).T)
            rows = slice(None, None, len(x) // 10_000 + 1)
            given = self._given(x[rows].T, None if context is None else context[rows])
            self.body.prepare(self._standard(x[rows].T, None)[0].T, given)

    def map_rows(self, function: Callable[..., Sequence[Tensor]], *columns: Tensor) -> list[Tensor]:
        """`function(model, *block)` on blocks of the rows. NumPy rows are sent to the device of the parameters."""
        if ops.is_tensor(columns[0]) or (device := self._on_device()) is None:
            return in_blocks(partial(function, self._suited_to(columns[0])), *columns)

        def there(*block: Array | None) -> list[Array]:
            sent = (None if each is None else ops.asarray(each, device, ops.dtype(each)) for each in block)
            return list(map(ops.to_numpy, function(self, *sent)))

        with get_backend(device).no_gradients():
            return in_blocks(there, *columns, rows=self._device_rows)

    def noise(self, x: Tensor, seed: Tensor = None) -> Tensor:
        """Noise for the rows `x`, if they need any. Without a seed it is evenly spread, and the same each time."""
        if not self.layout.needs_noise:
            return None
        shape = len(self.layout.numeric), ops.shape(x)[0]
        if seed is not None and ops.is_tensor(x):
            return get_backend(x).uniform(shape, seed, x)
        turns = ops.asarray(_irrationals(shape[0]), x) * (ops.arange(shape[1], x) + 0.5)
        return turns - ops.floor(turns)

    def encode(self, x: Tensor, context: Tensor = None, noise: Tensor = None, dtype: str | None = None) -> Encoding:
        """The rows are standardised in their own dtype, and then cast to `dtype`."""
        columns, dtype = ops.matrix_transpose(x), dtype or ops.dtype(x)
        given: Tensor = self._given(columns, context)
        given = None if given is None else ops.astype(given, dtype)
        log_prob = self.discrete.log_prob(given) if self.discrete else 0.0
        if self.body is None:
            return Encoding(given[:, :0], given, log_prob)
        standard, log_slope = (ops.astype(each, dtype) for each in self._standard(columns, noise))
        z, log_det = self.body.map_columns(standard, given, inverse=False)
        log_base = -0.5 * ops.sum(ops.square(z), 0) - self.body.features * _LOG_ROOT_2_PI
        return Encoding(
            ops.matrix_transpose(z), self._beside(given, standard), log_base + log_det + log_slope + log_prob
        )

    def log_prob(self, x: Tensor, context: Tensor = None, dtype: str | None = None) -> Tensor:
        """Every row is scored at the same points of its cell, so its score depends on no other row."""
        if not self.layout.is_bound:
            return self.encode(x, context, None, dtype).log_prob
        points = ops.asarray(_latin_hypercube(len(self.layout.numeric)), x)
        scores = [self.encode(x, context, point, dtype).log_prob for point in ops.unstack(points)]
        return ops.logsumexp(ops.stack(scores), 0) - math.log(_POINTS)

    def transform(self, x: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """The bijection: it keeps the discrete columns, and takes integers and zeros as it takes any number."""
        if not (self.standardise and self.body):
            return x, ops.zeros_like(x[:, 0])
        columns = ops.matrix_transpose(x)
        given = self._given(columns, context, flag_zeros=False)
        numeric, total = self.layout.numeric_part(columns), 0.0
        for layer in (self.body, self.standardise) if inverse else (self.standardise, self.body):
            numeric, log_det = layer.map_columns(numeric, given, inverse)
            total = log_det + total
        return ops.matrix_transpose(self.layout.join(numeric, columns)), total

    def sample(self, context: Array, random: np.random.Generator) -> Array:
        """A row in float64 for each row of `context`, which may have no columns. The layers run in its dtype."""
        if (device := self._on_device()) is None:
            model = self._suited_to(context)
            return np.asarray(in_blocks(lambda block: [model._draw(block, random, None)], context)[0])
        with get_backend(device).no_gradients():
            drawn = in_blocks(lambda block: [self._draw(block, random, device)], context, rows=self._device_rows)
        return np.asarray(drawn[0])

    def _draw(self, context: Array, random: np.random.Generator, device: Tensor) -> Array:
        one_hot = self.discrete.sample(context, random) if self.discrete else context[:, :0]
        shape = len(self.layout.numeric), len(context)
        if not (self.standardise and self.body):
            return self.layout.valid_rows(np.empty(shape[::-1]), one_hot)
        if device is None:
            z = random.standard_normal(shape, context.dtype)
        else:
            z = get_backend(device).normal(shape, random.integers(2**63), ops.asarray(0, device, "float64"))
        z, given = ops.astype(z, ops.dtype(context)), np.hstack([one_hot, context])
        standard = self.body.map_columns(z, ops.asarray(given, z) if given.shape[1] else None, inverse=True)[0]
        # Flattening lays the values out by rows, before they leave the device.
        flat = ops.reshape(ops.matrix_transpose(self.standardise.restore(ops.astype(standard, "float64"))), (-1,))
        return self.layout.valid_rows(np.require(ops.to_numpy(flat), requirements="W").reshape(shape[::-1]), one_hot)

    def _on_device(self) -> Tensor:
        """A variable, if they are not on the host."""
        variable = next(iter((self.standardise or self).variables().values()), None)
        return None if on_host(variable) else variable

    @property
    def _device_rows(self) -> int:
        return max(_DEVICE_CELLS // len(self.layout.columns), 1)

    def _suited_to(self, x: Tensor) -> Self:
        """For many NumPy rows, a copy that holds arrays, so that each variable leaves its framework only once."""
        if ops.is_tensor(x) or len(x) <= 2 * BLOCK_ROWS:
            return self
        arrays = {id(variable): ops.to_numpy(variable) for variable in self.variables().values()}
        return copy.deepcopy(self, {**arrays, id(self.backend): self.backend, id(self.layout): self.layout})

    def _beside(self, given: Tensor, standard: Tensor) -> Tensor:
        if not self.discrete:
            return None
        inflated, levels = self.layout.inflated[:, 0], sum(self.layout.sizes)
        values = ops.matrix_transpose(standard)
        if inflated.any():
            zero_flags = given[:, levels - 2 * int(inflated.sum()) + 1 : levels : 2]
            values = values * (1 - zero_flags @ ops.asarray(np.eye(len(inflated))[inflated], given))
        return ops.concat([given, values], 1)

    def _given(self, columns: Tensor, context: Tensor, flag_zeros: bool = True) -> Tensor:
        if not self.discrete:
            return context
        one_hot = self.layout.one_hot(columns, flag_zeros)
        return one_hot if context is None else ops.concat([one_hot, context], 1)

    def _standard(self, columns: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        assert self.standardise
        numeric = self.layout.numeric_part(columns)
        spread = numeric if noise is None else numeric + ops.asarray(self.layout.steps, numeric) * (noise - 0.5)
        standard, log_slopes = self.standardise.standardise(spread)
        if self.layout.inflated.any():
            spiked = self.layout.at_spike(numeric)
            filler = ops.zeros_like(numeric) if noise is None else ops.ndtri(ops.clip(noise, 1e-6, 1 - 1e-6))
            standard = ops.where(spiked, filler, standard)
            log_slopes = ops.where(spiked, ops.square(filler) / 2 + _LOG_ROOT_2_PI, log_slopes)
        return standard, ops.sum(log_slopes, 0)


def _irrationals(count: int) -> Array:
    return np.random.default_rng(0).uniform(0.2, 0.8, (count, 1))


def _latin_hypercube(dimensions: int) -> Array:
    centres = np.tile((np.arange(_POINTS) + 0.5) / _POINTS, (dimensions, 1))
    return np.random.default_rng(0).permuted(centres, axis=1).T[:, :, None]
