"""Nodes whose answer follows from one number for each sample: soft top-k and robust pooling."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, check_positive
from karush.core.node import Status
from karush.plugins.nodes.kkt.residual import TOLERANCE
from karush.toolkit.nodes.batching import Batch
from karush.toolkit.nodes.host_node import Attached, HostNode, Plan
from karush.toolkit.nodes.implicit import Equation

_Function: TypeAlias = Callable[[Tensor], Tensor]
_ROOT_AND_INVERSE_SLOPE = [((1,), "float64"), ((1,), "float64")]
_MAX_STEPS = 200
_FARTHEST = 1e50
"""Every penalty's slope is constant long before this distance, whose powers do not overflow."""


class SoftTopK(HostNode):
    """A soft mask of the k largest entries on the last axis: u = sigmoid((x - t) / temperature) with sum(u) = k.

    It minimises -xᵀu minus `temperature` times the binary entropy of u. An entry of -inf gets zero. The multiplier
    is t. Amos, Koltun and Kolter, "The limited multi-label projection layer" (2019).
    """

    def __init__(self, k: float, temperature: float = 1.0, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_positive("k", k)
        check_positive("temperature", temperature)
        self.k, self.temperature = k, temperature

    def plan(self, batch: Batch) -> Plan:
        check_positive("temperature", self.temperature)
        k, temperature, size = float(self.k), float(self.temperature), batch.sample_shapes[0][0]
        if not 0 < k < size:
            raise InputError(f"k must be above 0 and below the {size} entries of the last axis, but is {self.k}.")

        def share(level: Tensor, x: Tensor) -> Tensor:
            return ops.sigmoid((x - level) / temperature)

        def shortfall(level: Tensor, x: Tensor) -> Tensor:
            return k - _total(share(level, x))

        def find(x: Array) -> list[Array]:
            def line(level: Array) -> tuple[Array, Array]:
                u = share(level, x)
                # Far from the root the total is exponential in the level, so its logarithm is the straighter.
                return np.log(k / (total := _total(u))), _total(u * (1 - u)) / (temperature * total)

            ordered = np.sort(x, axis=1)
            # Measured from the last entry chosen, the level can split a tie however large the entries are.
            origin = np.nan_to_num(ordered[:, [-int(np.ceil(k))]], posinf=0, neginf=0)
            x, ordered = x - origin, ordered - origin
            last_in, first_out = ordered[:, [-int(np.ceil(k))]], ordered[:, [-int(k) - 1]]
            margin = 40 * temperature
            # A mask may leave exactly k entries, which are then all chosen.
            first_out = np.where(first_out == -np.inf, last_in - 2 * margin, first_out)
            level = _rising_root(line, (last_in + first_out) / 2, first_out - margin, last_in + margin)
            error, slope = line(level)
            residual = np.abs(error) / (1 + slope * np.abs(level))
            code = np.where(np.isfinite(ordered[:, -1:]), Status.INFEASIBLE, Status.NOT_FINITE)
            code = np.where((residual <= TOLERANCE) & (code == Status.INFEASIBLE), Status.OPTIMAL, code)
            return [code[:, 0], residual[:, 0], level, np.where(slope > 1e-100, 1 / (k * slope), 0), origin]

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            x = ops.astype(inputs[0], "float64") - found[2]
            level = Equation(batch.backend, shortfall, _divide).root(found[0], found[1:2], [x])
            return share(level, x), lambda: level + found[2]

        return Plan(batch.inputs, find, [*_ROOT_AND_INVERSE_SLOPE, ((1,), "float64")], attach)


@attrs.frozen
class _Penalty:
    value: _Function
    slope: _Function
    curvature: _Function
    convex: bool = True


_PENALTIES = {
    "huber": _Penalty(
        lambda r: np.where(np.abs(r) < 1, r * r / 2, np.abs(r) - 0.5),
        lambda r: ops.clip(r, -1.0, 1.0),
        lambda r: np.abs(r) <= 1,
    ),
    "pseudo_huber": _Penalty(
        lambda r: np.hypot(1, r) - 1,
        lambda r: r / ops.sqrt(1 + r * r),
        lambda r: 1 / (square := 1 + r * r) / np.sqrt(square),
    ),
    "welsch": _Penalty(
        lambda r: 1 - np.exp(-0.5 * r * r),
        lambda r: r * ops.exp(-r * r / 2),
        lambda r: (1 - r * r) * np.exp(-r * r / 2),
        convex=False,
    ),
}


class RobustPool(HostNode):
    """A mean of the last axis that resists outliers: argmin over u of the sum of penalty((u - x) / scale).

    "huber" is r² / 2 up to |r| = 1 and linear beyond, "pseudo_huber" is sqrt(1 + r²) - 1, and "welsch" is
    1 - exp(-r² / 2). Welsch's is not convex, so its search begins at the best of up to 33 order statistics.
    """

    def __init__(self, penalty: str = "huber", scale: float = 1.0, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_choice("penalty", penalty, _PENALTIES)
        check_positive("scale", scale)
        self.penalty, self.scale = penalty, scale

    def plan(self, batch: Batch) -> Plan:
        check_positive("scale", self.scale)
        penalty, scale = _PENALTIES[self.penalty], float(self.scale)
        if not batch.sample_shapes[0][0]:
            raise InputError("RobustPool needs at least one entry on the last axis.")

        def distance(u: Tensor, x: Tensor) -> Tensor:
            return ops.clip((u - x) / scale, -_FARTHEST, _FARTHEST)

        def slope(u: Tensor, x: Tensor) -> Tensor:
            return _total(penalty.slope(distance(u, x)))

        def find(x: Array) -> list[Array]:
            def line(u: Array) -> tuple[Array, Array]:
                return slope(u, x), _total(penalty.curvature(distance(u, x))) / scale

            start = np.median(x, axis=1, keepdims=True) if penalty.convex else _best_start(x / scale, penalty) * scale
            span = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
            u = _rising_root(line, start, *span, longest=np.inf if penalty.convex else scale / 2)
            (error, curvature), distances = line(u), distance(u, x)
            forces = _total(np.abs(penalty.slope(distances)))
            residual = np.abs(error) / (forces + curvature * (np.abs(u) + scale))
            flat = np.abs(curvature) * scale <= (0 if penalty.convex else TOLERANCE * forces)
            on_kink = (np.abs(np.abs(distances) - 1) < 1e-12).any(axis=1, keepdims=True) & (
                penalty is _PENALTIES["huber"]
            )
            code = np.select(
                [~np.isfinite(span[1] - span[0]), ~(residual <= TOLERANCE), (curvature < 0) & ~flat, on_kink | flat],
                [Status.NOT_FINITE, Status.NOT_CONVERGED, Status.NOT_A_MINIMUM, Status.DEGENERATE],
            )
            return [code[:, 0], residual[:, 0], u, np.where(flat, 0, 1 / curvature), _neighbours(x - u, flat)]

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            x = ops.astype(inputs[0], "float64")
            u = Equation(batch.backend, slope, _divide).root(found[0], found[1:2], [x])
            return (u + _total(found[2] * (x - ops.stop_gradient(x))))[:, 0], None

        findings = [*_ROOT_AND_INVERSE_SLOPE, (batch.sample_shapes[0], "float64")]
        return Plan(batch.inputs, find, findings, attach)


def _neighbours(offsets: Array, flat: Array) -> Array:
    """The derivative where the objective is flat: the answer stays midway between the nearest entries on each side."""
    weights = np.zeros_like(offsets)
    for sign in (1, -1) if flat.any() else ():
        gaps = np.where(sign * offsets > 0, sign * offsets, np.inf)
        nearest = gaps == gaps.min(axis=1, keepdims=True)
        weights += flat * nearest / (2 * _total(1.0 * nearest))
    return weights


def _best_start(x: Array, penalty: _Penalty) -> Array:
    """Each start takes a few mean-shift steps, so that it is judged near the bottom of its valley.

    The steps look at up to 129 order statistics, among them the starts. The judging looks at every entry.
    """
    ordered, places = np.sort(x, axis=1), np.linspace(0, x.shape[1] - 1, 129).astype(int)
    thinned, starts = ordered[:, np.unique(places)], ordered[:, np.unique(places[::4])]
    totals = np.empty_like(starts)
    for column, u in enumerate(starts.T):
        for _ in range(3):
            weights = 1 - penalty.value(u[:, None] - thinned)
            u[:] = np.vecdot(weights, thinned) / weights.sum(axis=1)
        totals[:, column] = penalty.value(u[:, None] - x).sum(axis=1)
    return np.take_along_axis(starts, np.nan_to_num(totals).argmin(axis=1, keepdims=True), axis=1)


def _rising_root(
    line: Callable[[Array], tuple[Array, Array]], z: Array, low: Array, high: Array, longest: float = np.inf
) -> Array:
    """Newton's method on `line`, which gives a value and a slope. It bisects where a step would leave the bracket."""
    done = np.zeros(z.shape, bool)
    for _ in range(_MAX_STEPS):
        value, slope = line(z)
        low, high = np.where(value < 0, z, low), np.where(value > 0, z, high)
        step = np.where(value == 0, 0, -value / slope)
        arrived = ~(np.abs(step) > 1e-15 * np.abs(z)) | ((np.abs(value) < 1e-13) & (slope > 1e-3))
        step = np.where(arrived | ((low < z + step) & (z + step < high)), step, (low + high) / 2 - z)
        z = np.where(done, z, z + np.clip(step, -longest, longest))
        done |= arrived | ~(np.abs(step) > 1e-16 * np.abs(z))
        if done.all():
            break
    return z


def _total(x: Tensor) -> Tensor:
    return ops.sum(x, -1, keepdims=True)


def _divide(factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
    return right * factors[0]
