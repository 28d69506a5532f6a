"""The data of a batch of QPs, as the `NodeProblem` that solvers see."""

from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.node_solver import NO_BOUNDS, Expansion, NodeProblem
from karush.plugins.nodes.kkt.dense import add_multiple, dot, multiply
from karush.plugins.nodes.kkt.scaling import nearest_power_of_two, units_from_constraints, variable_units
from karush.plugins.nodes.kkt.smooth.point import Derivatives
from karush.plugins.nodes.kkt.tolerances import ASYMMETRY, MAX_UNIT_SPREAD
from karush.toolkit.jit.kernels import as_kernel_array, inner, kernel


@attrs.frozen(eq=False)
class QuadraticProblem(NodeProblem):
    """Its constraints are A u - b and then G u - h.

    Attributes:
        at_zero: The expansion at u = 0, which is the data.
        units: What u is measured in, if the user's own units were too uneven.
    """

    at_zero: Expansion
    units: Array | None

    @classmethod
    def of(cls, data: Mapping[str, Array]) -> Self:
        """`data` has q and any of Q, G, h, A and b, each with a row for each sample or with one that they share."""
        samples = max(map(len, data.values()))
        size = data["q"].shape[1]
        equalities = data["b"].shape[1] if "b" in data else 0
        hessian = data["Q"] if "Q" in data else np.zeros((1, size, size))
        linear = _repeat_if_shared(data["q"], samples)
        jacobian = _stack_rows([data[name] for name in ("A", "G") if name in data] or [np.zeros((1, 0, size))])
        limits = _stack_rows([data[name] for name in ("b", "h") if name in data] or [np.zeros((1, 0))])
        limits = as_kernel_array(_repeat_if_shared(limits, samples))

        is_symmetric, has_even_diagonal, has_infinite_limit = _inspect(hessian, limits, equalities)
        if not is_symmetric:
            hessian = np.add(hessian, hessian.mT, order="C") / 2
        if has_infinite_limit:  # Such a row becomes 0 <= 1.
            off = (limits == np.inf) & (np.arange(limits.shape[1]) >= equalities)
            jacobian = np.where(off[..., None], 0, jacobian)
            limits = np.where(off, 1, limits)
        units = None if has_even_diagonal else _choose_units(hessian, jacobian)
        if units is not None:
            hessian = hessian * units[:, None] * units[..., None]
            jacobian = jacobian * units[:, None]
            linear = linear * units
        # NumPy lays out a concatenation or a product like its operands, which need not be in C order.
        at_zero = Expansion(np.zeros(samples), *map(as_kernel_array, (linear, -limits, jacobian, hessian)))
        return cls(np.zeros((samples, size)), *NO_BOUNDS, limits.shape[1], equalities, at_zero, units)

    @property
    def quadratic(self) -> bool:
        return True

    def take(self, samples: Array) -> Self:
        return self.narrow(samples, at_zero=self.at_zero.take(samples))

    def evaluate(self, u: Array, multipliers: Array) -> Expansion:
        data = self.at_zero
        if len(u) == len(data.gradient) and not np.count_nonzero(u):
            return data
        objective = np.empty(len(u))
        gradient = np.empty_like(u)
        values = np.empty_like(multipliers)
        _evaluate_batch(u, Derivatives.of(data), objective, gradient, values)
        return Expansion(objective, gradient, values, data.jacobian, data.hessian)


def _choose_units(hessian: Array, jacobian: Array) -> Array | None:
    """Units for the samples that need them, or None if none does."""
    units = variable_units(hessian, jacobian)
    is_curved = np.einsum("bii->bi", hessian).all(axis=1, keepdims=True)
    if not is_curved.all():  # The constraints then shape the answer, as in an LP, however uneven the rest of Q is.
        units = np.where(is_curved, units, units_from_constraints(jacobian))
    uneven = units.max(axis=1, keepdims=True) > MAX_UNIT_SPREAD * units.min(axis=1, keepdims=True)
    if not uneven.any():
        return None
    geometric_mean = np.exp(np.log(units).mean(axis=1, keepdims=True))
    return nearest_power_of_two(np.where(uneven, units / geometric_mean, 1))


def _repeat_if_shared(array: Array, samples: int) -> Array:
    return array if len(array) == samples else array.repeat(samples, 0)


def _stack_rows(blocks: Sequence[Array]) -> Array:
    if len(blocks) == 1:
        return blocks[0]
    samples = max(map(len, blocks))
    return np.concatenate([_repeat_if_shared(block, samples) for block in blocks], axis=1)


@kernel
def _evaluate_batch(u: Array, data: Derivatives, objectives: Array, gradients: Array, values: Array) -> None:
    for b in range(len(u)):
        objectives[b] = evaluate_sample(u[b], data, b, gradients[b], values[b])


@inner
def evaluate_sample(u: Array, data: Derivatives, sample: int, gradient: Array, values: Array) -> float:
    """One sample's objective, from its expansion at zero. It also fills in `gradient` and the constraints' `values`."""
    size = len(u)
    rows = len(values)
    linear = data.gradient[sample % len(data.gradient)]
    multiply(gradient, data.hessian[sample % len(data.hessian)], size, u, size, False)
    add_multiple(gradient, 1.0, linear, size)
    multiply(values, data.jacobian[sample % len(data.jacobian)], rows, u, size, False)
    add_multiple(values, 1.0, data.constraints[sample % len(data.constraints)], rows)
    return (dot(u, gradient, size) + dot(u, linear, size)) / 2


@kernel
def _inspect(hessians: Array, limits: Array, equalities: int) -> tuple[bool, bool, bool]:
    """Whether every Q is symmetric, whether each has an even diagonal, and whether any inequality is turned off."""
    is_symmetric = True
    has_even_diagonal = True
    for b in range(len(hessians)):
        matrix = hessians[b]
        least = np.inf
        most = 0.0
        for i in range(len(matrix)):
            least = min(least, abs(matrix[i, i]))
            most = max(most, abs(matrix[i, i]))
        has_even_diagonal &= most < MAX_UNIT_SPREAD**2 * least
        is_symmetric = is_symmetric and _is_symmetric(matrix)
    has_infinite_limit = False
    for b in range(len(limits)):
        for j in range(equalities, limits.shape[1]):
            has_infinite_limit |= limits[b, j] == np.inf
    return is_symmetric, has_even_diagonal, has_infinite_limit


@inner
def _is_symmetric(matrix: Array) -> bool:
    for i in range(len(matrix)):
        for j in range(i):
            if matrix[i, j] != matrix[j, i]:
                allowed = ASYMMETRY * np.sqrt(abs(matrix[i, i] * matrix[j, j]))
                if not abs(matrix[i, j] - matrix[j, i]) <= allowed:
                    return False
    return True
