"""A soft top-k mask: Amos, Koltun and Kolter, "The limited multi-label projection layer" (2019).

The mask follows from one threshold t for each sample, so t is the unknown that is solved for and differentiated. It is
held as a `level` above an `origin`, the last entry chosen, so that it can split a tie however large the entries are.
"""

import math
from collections.abc import Sequence

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.node import Status
from karush.plugins.nodes.gallery.scalar_roots import rising_root
from karush.plugins.nodes.kkt.tolerances import KKT_TOLERANCE
from karush.toolkit.nodes import ClosedFormNode, ForwardResult, Shape

_SATURATION = 40
"""This many temperatures from the threshold, the sigmoid is 0 or 1 to rounding."""
_SATURATED_SLOPE = 1e-100
"""Below this total slope the mask is constant, and dividing by it could overflow a higher derivative."""


class SoftTopK(ClosedFormNode):
    """A soft mask of the k largest entries on the last axis: u = sigmoid((x - t) / temperature) with sum(u) = k.

    It minimises -xᵀu minus `temperature` times the binary entropy of u. An entry of -inf gets zero. The multiplier
    is t. Amos, Koltun and Kolter, "The limited multi-label projection layer" (2019).

    Args:
        k: The total of the mask, above 0 and below the number of entries.
        temperature: The lower it is, the closer the mask is to 0 and 1.
        on_failure: "raise" or "mask".

    Example:
        >>> from karush import nodes
        >>> nodes.SoftTopK(2, temperature=0.1)([3.0, 1.0, 2.0, 0.0]).round(2)
        array([1.  , 0.01, 0.99, 0.  ])
    """

    def __init__(self, k: float, temperature: float = 1.0, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_positive("k", k)
        check_positive("temperature", temperature)
        self.k = k
        self.temperature = temperature

    def value_shape(self, x: Shape) -> Shape:
        check_positive("temperature", self.temperature)
        if not 0 < self.k < x[0]:
            raise InputError(f"k must be above 0 and below the {x[0]} entries of the last axis, but is {self.k}.")
        return (1,)

    def saved_shapes(self, x: Shape) -> Sequence[Shape]:
        return [(1,)]

    def forward(self, x: Array) -> ForwardResult:
        ordered = np.sort(x, axis=1)
        last_in = ordered[:, [-math.ceil(self.k)]]
        first_out = ordered[:, [-math.floor(self.k) - 1]]
        origin = np.nan_to_num(last_in, posinf=0, neginf=0)
        margin = _SATURATION * self.temperature
        high = last_in - origin
        # A mask may leave exactly k entries, which are then all chosen.
        low = np.where(first_out == -np.inf, high - 2 * margin, first_out - origin)
        shifted = x - origin

        def shortfall(level: Array) -> tuple[Array, Array]:
            # Far from the root the total is exponential in the level, so its logarithm is the straighter.
            mask = self._mask(shifted, level)
            total = mask.sum(axis=1, keepdims=True)
            slope = (mask * (1 - mask)).sum(axis=1, keepdims=True) / (self.temperature * total)
            return np.log(self.k / total), slope

        level = rising_root(shortfall, (low + high) / 2, low - margin, high + margin)
        error, slope = shortfall(level)
        residual = (np.abs(error) / (1 + slope * np.abs(level)))[:, 0]
        code = np.select(
            [~np.isfinite(ordered[:, -1]), residual <= KKT_TOLERANCE],
            [Status.NOT_FINITE, Status.OPTIMAL],
            Status.INFEASIBLE,
        )
        return ForwardResult(level, code, residual, saved=[origin])

    def vjp(self, x: Tensor, level: Tensor, origin: Tensor, cotangent: Tensor) -> Tensor:
        """The threshold moves by the mean change of the entries, weighted by the sigmoid's slope at each."""
        mask = self._mask(x - origin, level)
        slopes = mask * (1 - mask)
        total = ops.sum(slopes, -1, keepdims=True)
        return cotangent * slopes / ops.where(total > _SATURATED_SLOPE, total, 1.0)

    def output(self, x: Tensor, level: Tensor, origin: Tensor) -> Tensor:
        return self._mask(x - origin, level)

    def multipliers(self, x: Tensor, level: Tensor, origin: Tensor) -> Tensor:
        return level + origin

    def _mask(self, shifted: Tensor, level: Tensor) -> Tensor:
        return ops.sigmoid((shifted - level) / float(self.temperature))
