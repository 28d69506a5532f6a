"""The data of a batch of QPs, as the problem that solvers see."""

from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.plugins.node_solvers.base import Expansion, NodeProblem
from karush.plugins.node_solvers.compiled import kernel
from karush.plugins.nodes.implicit import times

_WIDEST_SPREAD = 30.0


@attrs.frozen(eq=False)
class QuadraticProblem(NodeProblem):
    at_zero: Expansion
    units: Array | None
    """What u is measured in, if the user's own units were too uneven."""

    @classmethod
    def of(cls, data: Mapping[str, Array]) -> Self:
        samples, size = max(map(len, data.values())), data["q"].shape[1]
        hessian = data.get("Q", np.zeros((1, size, size)))
        hessian = hessian if _symmetric(_writable(hessian)) else (hessian + hessian.mT) / 2
        jacobian = _stack_rows([data[name] for name in "AG" if name in data] or [np.zeros((1, 0, size))])
        limits = _stack_rows([data[name] for name in "bh" if name in data] or [np.zeros((1, 0))]) + np.zeros(
            (samples, 1)
        )
        equalities = data["b"].shape[1] if "b" in data else 0
        if (off := limits == np.inf).any():
            off[:, :equalities] = False
            jacobian, limits = np.where(off[..., None], 0, jacobian), np.where(off, 1, limits)
        linear = data["q"] + np.zeros((samples, 1))
        if (units := _even_units(hessian, jacobian)) is not None:
            hessian, jacobian, linear = (
                hessian * units[:, None] * units[..., None],
                jacobian * units[:, None],
                linear * units,
            )
        at_zero = Expansion(np.zeros(samples), linear, -limits, _writable(jacobian), _writable(hessian))
        free = np.full((1, 1), np.inf)
        return cls(np.zeros((samples, size)), -free, free, limits.shape[1], equalities, at_zero, units)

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
        if len(u) == len(linear) and not u.any():
            return self.at_zero
        gradient = linear + times(u, hessian)
        objective = np.vecdot(u, gradient + linear) / 2
        return Expansion(objective, gradient, constant + times(u, jacobian.mT), jacobian, hessian)


def _even_units(hessian: Array, jacobian: Array) -> Array | None:
    """Powers of two that even out the diagonal of Q or, where that has zeros, the columns of the constraints."""
    sizes = np.sqrt(np.abs(np.einsum("bii->bi", hessian)))
    if sizes.max() < _WIDEST_SPREAD * sizes.min():
        return None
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
    return np.concatenate([np.broadcast_to(x, (max(map(len, blocks)), *x.shape[1:])) for x in blocks], axis=1)


def _writable(array: Array) -> Array:
    """Numba compiles anew for arrays that are read-only."""
    return np.require(array, requirements=["C", "W"])


@kernel
def _symmetric(matrices: Array) -> bool:
    for matrix in matrices:
        for i in range(len(matrix)):
            for j in range(i):
                if not abs(matrix[i, j] - matrix[j, i]) <= 1e-15 * np.sqrt(abs(matrix[i, i] * matrix[j, j])):
                    return False
    return True
