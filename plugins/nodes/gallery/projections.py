"""Euclidean projections. The host finds the face that the answer lies on, and the derivative is that face's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_positive
from karush.core.node import Status
from karush.plugins.nodes.kkt.dense import highest
from karush.toolkit.jit.kernels import allocate, for_kernels, inlined, inner, kernel, on_all_cores
from karush.toolkit.nodes.batching import Batch
from karush.toolkit.nodes.host_node import Attached, HostNode, Plan

_KINK = 1e-12


class Projection(HostNode):
    """argmin over a set of |u - x|² / 2, along the last axis."""

    def __init__(self, radius: float = 1.0, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)
        check_positive("radius", radius)
        self.radius = radius

    def _size(self, batch: Batch) -> int:
        check_positive("radius", self.radius)
        if not batch.sample_shapes[0][0]:
            raise InputError(f"{type(self).__name__} needs at least one entry on the last axis.")
        return int(batch.sample_shapes[0][0])


class Simplex(Projection):
    """The projection onto u >= 0 with sum(u) = radius: u = max(x - t, 0). An entry of -inf gets zero.

    Michelot (1986) finds t. The multiplier is t.
    """

    def plan(self, batch: Batch) -> Plan:
        size, find = self._size(batch), partial(_threshold, float(self.radius), False, batch.dtype)
        return Plan(batch.inputs, find, _face_findings(batch, size), partial(_onto_face, batch))


class Sparsemax(Simplex):
    """A softmax that gives exact zeros: the projection onto the probability simplex. Martins and Astudillo (2016)."""

    def __init__(self, *, on_failure: str = "raise") -> None:
        super().__init__(on_failure=on_failure)


class L1Ball(Projection):
    """The projection onto sum(|u|) <= radius: u = sign(x) max(|x| - t, 0). Duchi and others (2008)."""

    def plan(self, batch: Batch) -> Plan:
        size, radius = self._size(batch), float(self.radius)

        def find(x: Array) -> list[Array]:
            code, residual, value, level = _threshold(radius, True, batch.dtype, np.abs(x))
            return [code, residual, np.copysign(value, x, out=value), level]

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            (value, level), outside = _onto_face(batch, inputs, found), found[1] > 0
            return ops.where(outside, value, ops.astype(inputs[0], batch.dtype)), lambda: ops.where(outside, level(), 0)

        return Plan(batch.inputs, find, _face_findings(batch, size), attach)


class L2Ball(Projection):
    """The projection onto |u| <= radius: u = x min(1, radius / |x|). The multiplier is max(|x| - radius, 0)."""

    def plan(self, batch: Batch) -> Plan:
        self._size(batch)
        radius = float(self.radius)

        def find(x: Array) -> list[Array]:
            # Dividing by the largest entry keeps the squares from overflowing.
            unit = np.maximum(np.abs(x).max(axis=1, keepdims=True), radius)
            length = np.linalg.norm(x / unit, axis=1, keepdims=True) * unit
            return [*_closed_form(length, np.abs(length / radius - 1) <= _KINK), unit, length > radius]

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            x, (unit, outside) = ops.astype(inputs[0], "float64"), found
            length = unit * ops.sqrt(ops.where(outside, ops.sum(ops.square(x / unit), -1, keepdims=True), 1.0))
            return x * ops.where(outside, radius / length, 1.0), lambda: ops.where(outside, length - radius, 0.0)

        return Plan(batch.inputs, find, [((1,), "float64"), ((1,), "bool")], attach)


class LInfBall(Projection):
    """The projection onto max(|u|) <= radius: u = clip(x, -radius, radius). The multipliers are |x - u|."""

    def plan(self, batch: Batch) -> Plan:
        self._size(batch)
        radius = float(self.radius)

        def attach(inputs: Sequence[Tensor], _: Sequence[Tensor]) -> Attached:
            value = ops.clip(x := ops.astype(inputs[0], batch.dtype), -radius, radius)
            return value, lambda: ops.abs(x - value)

        return Plan(batch.inputs, lambda x: _closed_form(x, np.abs(np.abs(x) / radius - 1) <= _KINK), [], attach)


def _closed_form(values: Array, on_kink: Array) -> list[Array]:
    finite = np.isfinite(values).all(axis=1)
    return [np.where(finite, on_kink.any(axis=1), Status.NOT_FINITE), np.where(finite, 0, np.inf)]


def _face_findings(batch: Batch, size: int) -> list[tuple[Sequence[int], str]]:
    """The projection and t."""
    return [((size,), batch.dtype), ((1,), batch.dtype)]


def _onto_face(batch: Batch, inputs: Sequence[Tensor], found: Sequence[Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
    """On a face with the normal s = sign(u), du = |s| (dx - s (s · dx) / (s · s)) and dt = (s · dx) / (s · s)."""
    (value, level), x, attached = found, ops.astype(inputs[0], batch.dtype), batch.backend.with_pullback
    return attached(value, [x], _of_value, [], _of_value_on_host), lambda: attached(level, [x], _of_level, [value])


def _normal(u: Tensor) -> tuple[Tensor, Tensor]:
    signs = ops.sign(ops.stop_gradient(u))
    return signs, ops.clip(ops.sum(signs * signs, -1, keepdims=True), 1.0)


def _of_value(u: Tensor, cotangent: Tensor, *_: Any) -> list[Tensor]:
    signs, count = _normal(u)
    signed = signs * cotangent
    return [signs * (signed - ops.sum(signed, -1, keepdims=True) / count)]


def _of_level(_: Tensor, cotangent: Tensor, saved: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
    signs, count = _normal(saved[1])
    return [signs * (cotangent / count)]


def _of_value_on_host(u: Array, cotangent: Array, *_: Any) -> list[Array]:
    _along_face(for_kernels(u, u.dtype), for_kernels(cotangent, u.dtype), gradient := np.empty(u.shape, u.dtype))
    return [gradient]


@kernel
def _along_face(u: Array, cotangents: Array, gradients: Array) -> None:
    for b in range(len(u)):
        total, count = 0.0, 0
        for i in range(u.shape[1]):
            total, count = total + _sign(u[b, i]) * cotangents[b, i], count + (u[b, i] != 0)
        for i in range(u.shape[1]):
            gradients[b, i] = _sign(u[b, i]) * (_sign(u[b, i]) * cotangents[b, i] - total / max(count, 1))


@inlined
def _sign(x: float) -> float:
    return 1.0 if x > 0 else -1.0 if x < 0 else 0.0


def _threshold(radius: float, ball: bool, dtype: str, x: Array) -> list[Array]:
    """The codes, the residuals and the findings of `_face_findings`."""
    (samples, size), kind = x.shape, np.float32 if dtype == "float32" else np.float64
    findings = [allocate((samples, length), kind) for length in (size, 1)]
    results = [np.empty(samples, int), np.empty(samples), *findings]
    on_all_cores(_threshold_batch, samples, 8 * size, x, radius, ball, *results, scratch=[size])
    return results


@kernel
def _threshold_batch(first: int, last: int, *batch: Any) -> None:
    """Solve sum(max(x - t, 0)) = radius for t. For a ball, t is at least zero."""
    x, radius, ball, codes, residuals, values, levels, candidates = batch
    for b in range(first, last):
        top, valid = highest(x[b], x.shape[1]), True
        for i in range(x.shape[1]):
            valid &= x[b, i] < np.inf
        # Measuring from the largest entry keeps every digit, however large the entries are.
        level = _michelot(x[b], top, radius, candidates) if valid and top > -np.inf else np.nan
        inside = ball and level + top < 0
        level, top = (0.0, 0.0) if inside else (level, top)
        total, kinks = 0.0, 0
        for i in range(x.shape[1]):
            gap = (x[b, i] - top) - level
            values[b, i] = value = gap if gap > 0 else 0.0
            total, kinks = total + value, kinks + (abs(gap) <= _KINK * radius)
        levels[b, 0], on_kink = level + top, (kinks > 0 and not inside) or (ball and abs(level + top) <= _KINK * radius)
        codes[b] = Status.NOT_FINITE.value if np.isnan(level) else int(on_kink and total >= radius * (1 - _KINK))
        residuals[b] = np.inf if np.isnan(level) else 0.0 if inside else abs(total / radius - 1)


@inner
def _michelot(x: Array, top: float, radius: float, candidates: Array) -> float:
    count, level = 0, -radius
    for entry in x:
        candidates[count] = entry - top
        count += entry - top > level
    while True:
        kept, total = 0, 0.0
        for i in range(count):
            total += candidates[i]
        level = (total - radius) / count
        for i in range(count):
            candidates[kept] = candidates[i]
            kept += candidates[i] > level
        if kept == count:
            return level
        count = kept
