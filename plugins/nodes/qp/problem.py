"""The data of a batch of QPs, as the problem that solvers see."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import NO_BOUNDS, Expansion, NodeProblem
from karush.plugins.nodes.kkt.dense import add_multiple, dot, multiply
from karush.toolkit.jit.kernels import inner, kernel

_WIDEST_SPREAD = 30.0


@attrs.frozen(eq=False)
class QuadraticProblem(NodeProblem):
    at_zero: Expansion
    units: Array | None
    """What u is measured in, if the user's own units were too uneven."""

    @classmethod
    def of(cls, data: Mapping[str, Array]) -> Self:
        samples, size = max(map(len, data.values())), data["q"].shape[1]
        hessian = data["Q"] if "Q" in data else np.zeros((1, size, size))
        jacobian = _stack_rows([data[name] for name in "AG" if name in data] or [np.zeros((1, 0, size))])
        limits = _stack_rows([data[name] for name in "bh" if name in data] or [np.zeros((1, 0))])
        linear, limits = (x if len(x) == samples else x.repeat(samples, 0) for x in (data["q"], limits))
        equalities = data["b"].shape[1] if "b" in data else 0
        symmetric, even, some_off = _survey(hessian, limits, equalities)
        hessian = hessian if symmetric else np.add(hessian, hessian.mT, order="C") / 2
        if some_off:
            off = (limits == np.inf) & (np.arange(limits.shape[1]) >= equalities)
            jacobian, limits = np.where(off[..., None], 0, jacobian), np.where(off, 1, limits)
        if (units := None if even else _even_units(hessian, jacobian)) is not None:
            hessian = hessian * units[:, None] * units[..., None]
            jacobian, linear = jacobian * units[:, None], linear * units
        at_zero = Expansion(np.zeros(samples), linear, -limits, jacobian, hessian)
        return cls(np.zeros((samples, size)), *NO_BOUNDS, limits.shape[1], equalities, at_zero, units)

    @property
    def quadratic(self) -> bool:
        return True

    def restore_units(self, points: Array, inverses: Array) -> None:
        if self.units is not None:
            size = self.units.shape[1]
            points[:, :size] *= self.units
            inverses[:, :size] *= self.units[..., None]
            inverses[..., :size] *= self.units[:, None]

    def take(self, samples: Array) -> Self:
        return self._narrowed(samples, at_zero=self.at_zero.take(samples))

    def _expand(self, u: Array, multipliers: Array) -> Expansion:
        _, linear, constant, jacobian, hessian = self.at_zero.arrays
        if len(u) == len(linear) and not np.count_nonzero(u):
            return self.at_zero
        values = np.empty(len(u)), np.empty_like(u), np.empty_like(multipliers)
        _evaluate_batch(u, linear, constant, jacobian, hessian, *values)
        return Expansion(*values, jacobian, hessian)


def _even_units(hessian: Array, jacobian: Array) -> Array | None:
    """Powers of two that even out the diagonal of Q or, where that has zeros, the columns of the constraints."""
    sizes = np.sqrt(np.abs(np.einsum("bii->bi", hessian)))
    if not sizes.all():
        sizes = np.where(sizes.all(axis=1, keepdims=True), sizes, _column_sizes(jacobian))
    uneven = sizes.max(axis=1, keepdims=True) > _WIDEST_SPREAD * sizes.min(axis=1, keepdims=True)
    exponents = np.where(uneven & np.isfinite(sizes), np.log2(sizes), 0)
    return np.exp2(np.round(exponents.mean(axis=1, keepdims=True) - exponents)) if uneven.any() else None


def _column_sizes(jacobian: Array) -> Array:
    """The factors c in a fit of |J[j, i]| by r[j] c[i]. A bound on one variable says nothing about them."""
    entries = np.abs(jacobian) * (np.count_nonzero(jacobian, axis=2, keepdims=True) > 1)
    counts, sizes = np.count_nonzero(entries, axis=1), np.ones((len(entries), entries.shape[2]))
    for _ in range(4):
        rows = (entries / sizes[:, None]).max(axis=2, keepdims=True)
        sizes = np.where(counts > 0, (entries / (rows + 1e-300)).sum(axis=1) / counts, 1.0)
    return sizes


def _stack_rows(blocks: Sequence[Array]) -> Array:
    if len(blocks) == 1:
        return blocks[0]
    samples = max(map(len, blocks))
    return np.concatenate([x if len(x) == samples else x.repeat(samples, 0) for x in blocks], axis=1)


@kernel
def _evaluate_batch(u: Array, *arrays: Any) -> None:
    linears, constants, jacobians, hessians, objectives, gradients, values = arrays
    for b in range(len(u)):
        matrices = jacobians[b % len(jacobians)], hessians[b % len(hessians)]
        vectors = linears[b % len(linears)], constants[b % len(constants)]
        objectives[b] = evaluate(u[b], *vectors, *matrices, gradients[b], values[b])


@inner
def evaluate(u: Array, linear: Array, constant: Array, jacobian: Array, hessian: Array, *results: Array) -> float:
    """One sample's objective. Its gradient and constraints go into `results`."""
    (gradient, values), (rows, size) = results, jacobian.shape
    multiply(gradient, hessian, size, u, size, False)
    add_multiple(gradient, 1.0, linear, size)
    multiply(values, jacobian, rows, u, size, False)
    add_multiple(values, 1.0, constant, rows)
    return (dot(u, gradient, size) + dot(u, linear, size)) / 2


@kernel
def _survey(hessians: Array, limits: Array, equalities: int) -> tuple[bool, bool, bool]:
    """Whether every Q is symmetric, whether each has an even diagonal, and whether any inequality is turned off."""
    symmetric, even, some_off = True, True, False
    for b in range(len(hessians)):
        matrix, low, high = hessians[b], np.inf, 0.0
        for i in range(len(matrix)):
            low, high = min(low, abs(matrix[i, i])), max(high, abs(matrix[i, i]))
            for j in range(i if symmetric else 0):
                if matrix[i, j] != matrix[j, i]:
                    symmetric &= abs(matrix[i, j] - matrix[j, i]) <= 1e-15 * np.sqrt(abs(matrix[i, i] * matrix[j, j]))
        even &= high < _WIDEST_SPREAD**2 * low
    for b in range(len(limits)):
        for j in range(equalities, limits.shape[1]):
            some_off |= limits[b, j] == np.inf
    return symmetric, even, some_off
