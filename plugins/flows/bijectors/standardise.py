"""Takes away each column's units, skew and heavy tails."""

from itertools import product
from typing import Self

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.plugins.flows.bijectors.base import Bijector, set_buffer
from karush.toolkit.data import as_matrix, to_float64

_QUANTILES = 512
_WIDEST = 4.0


class Standardise(Bijector):
    """z = (asinh((x - centre) / width) - mean) / spread, the S_U map of Johnson (1949).

    `prepare` picks the four numbers that make each column most nearly standard normal. The map is close to affine
    for a column with light tails, and logarithmic far out, so that any finite x has a finite density.
    """

    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.add_buffer("statistics", np.tile(np.array([0, _WIDEST, 0, 1 / _WIDEST])[:, None, None], (features, 1)))

    def prepare(self, x: Array, context: Array | None = None) -> Self:
        """NaN marks a cell to leave out."""
        columns = to_float64(as_matrix(x, self.features, finite=False)).T
        statistics = np.array([_fit(column[~np.isnan(column)]) for column in columns])
        set_buffer(self, "statistics", statistics.T[:, :, None])
        return self

    def map_columns(self, columns: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        if inverse:
            restored = self.restore(columns)
            return restored, -ops.sum(self._log_slopes(_log_cosh(self._angle(columns))), 0)
        standard, log_slopes = self.standardise(columns)
        return standard, ops.sum(log_slopes, 0)

    def standardise(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The new value and the log-slope of every cell."""
        centre, width, mean, spread = ops.unstack(self.read("statistics", columns))
        angle, log_cosh = _asinh((columns - centre) / width)
        return (angle - mean) / spread, self._log_slopes(log_cosh)

    def restore(self, standard: Tensor) -> Tensor:
        centre, width, _, _ = ops.unstack(self.read("statistics", standard))
        return centre + width * ops.sinh(self._angle(standard))

    def _angle(self, standard: Tensor) -> Tensor:
        _, _, mean, spread = ops.unstack(self.read("statistics", standard))
        return standard * spread + mean

    def _log_slopes(self, log_cosh: Tensor) -> Tensor:
        _, width, _, spread = ops.unstack(self.read("statistics", log_cosh))
        return -ops.log(width * spread) - log_cosh


def _asinh(x: Tensor) -> tuple[Tensor, Tensor]:
    """asinh and the log of its cosh, from logarithms, which vectorise where asinh and cosh do not."""
    sign = 1 - 2 * ops.asarray(x < 0, x)
    size = x * sign
    cosh = ops.maximum(size, ops.sqrt(1 + ops.square(ops.clip(size, max=1e9))))
    log_cosh = ops.log(cosh)
    return sign * (log_cosh + ops.log(1 + size / cosh)), log_cosh


def _log_cosh(angle: Tensor) -> Tensor:
    return ops.log(ops.cosh(angle))


def _fit(column: Array) -> tuple[float, float, float, float]:
    """The most likely map on a grid of centres and widths, for evenly spaced quantiles of the column."""
    count = min(len(column), _QUANTILES)
    values = np.sort(column)[((np.arange(count) + 0.5) * len(column) / count).astype(int)] if count else np.zeros(1)
    low, median, high = np.quantile(values, (0.16, 0.5, 0.84))
    scale = (high - low) / 2 or np.abs(values - median).mean() or (count and np.abs(column - median).mean()) or 1.0
    if np.ptp(values) == 0:
        return median, _WIDEST * scale, 0.0, 1 / _WIDEST
    distinct, widths = np.unique(values), scale * _WIDEST / 2.0 ** np.arange(9)
    # A width well below the gap to the nearest other value would put a spike on the centre.
    grid = np.array(
        [
            (centre, width)
            for centre, width in product((median, values[0], values[-1]), widths)
            if width == widths[0] or width >= max(np.sort(np.abs(distinct - centre))[1], 10 * scale / count)
        ]
    )
    angles = np.arcsinh((values - grid[:, :1]) / grid[:, 1:])
    best = np.argmin(np.log(angles.std(1) * grid[:, 1]) + _log_cosh(angles).mean(1))
    return grid[best, 0], grid[best, 1], angles[best].mean(), angles[best].std()
