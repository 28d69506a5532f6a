"""Gives an infeasible QP the answer of the closest feasible one: Chiche and Gilbert (2016).

A first QP finds the shifts s of b and h, of least |s|², with which the constraints can be met within the bounds. They
are unique. A second minimises the objective under the shifted limits. Each is differentiated as any other QP is.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.node import Status, is_ok
from karush.core.node_solver import Pattern, take_rows
from karush.plugins.nodes.qp.derivative import CONSTRAINT_PAIRS
from karush.plugins.nodes.qp.layout import BOUND_SIGNS, QPLayout
from karush.plugins.nodes.qp.program import QuadraticProgram


class LeastViolationProgram:
    """Stands in for a `QuadraticProgram`. Its outputs are those of that program, and then those of the first QP."""

    def __init__(self, program: QuadraticProgram) -> None:
        self._program = program
        self._layout = program.layout
        self._shifting = attrs.evolve(program, layout=_shift_layout(program.layout), solver="piqp")
        self.outputs = [*program.outputs, *self._shifting.outputs]

    def search(self, arrays: Sequence[Array], start: Array | None = None) -> list[Array]:
        code, *rest = self._program.search(arrays, start)
        samples = len(code)
        unknowns = self._shifting.layout.variables + self._shifting.layout.constraints
        # With units of zero, a sample that needs no shift passes no derivative through it.
        point, units = np.zeros((2, samples, unknowns))
        no_inverse = np.zeros((samples, 0, 0)), np.zeros((samples, 0), int), np.zeros(point.shape, int)
        (infeasible,) = (code == Status.INFEASIBLE).nonzero()
        if len(infeasible):
            inputs = self._shift_inputs([take_rows(x, infeasible) for x in arrays])
            shift_code, _, shift_point, *_, shift_units = self._shifting.search(inputs)
            is_shifted = is_ok(shift_code)
            shifted = infeasible[is_shifted]
            point[shifted] = shift_point[is_shifted]
            units[shifted] = shift_units[is_shifted]
            code, *rest = self._program.search(self._relax(arrays, point), start)
            code[shifted[is_ok(code[shifted])]] = Status.LEAST_VIOLATION
        return [code, *rest, point, *no_inverse, units]

    def root(self, backend: Backend, inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Tensor:
        count = len(self._program.outputs)
        inputs = [ops.astype(x, "float64") for x in inputs]
        point = self._shifting.root(backend, self._shift_inputs(inputs), found[count:])
        return self._program.root(backend, self._relax(inputs, point), found[:count])

    def _shift_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs of the first QP, whose variables are u and then s."""
        data = dict(zip(self._layout.names, inputs, strict=True))
        shifts = self._layout.equalities + self._layout.inequalities
        data["Q"] = ops.ones((1, shifts), data["q"])
        data["q"] = ops.zeros((1, self._shifting.layout.variables), data["q"])
        for matrix, limits in CONSTRAINT_PAIRS:
            if matrix in data:
                rows = data[limits].shape[1]
                count = len(self._shifting.layout.patterns[matrix]) - rows
                data[matrix] = _extend(ops.reshape(data[matrix], (ops.shape(data[matrix])[0], count)), rows, -1.0)
        for name, sign in BOUND_SIGNS.items():
            if name in data:
                data[name] = _extend(data[name], shifts, sign * np.inf)
        return [data[name] for name in self._shifting.layout.names]

    def _relax(self, inputs: Sequence[Tensor], point: Tensor) -> list[Tensor]:
        """The inputs with b and h shifted by the answer of the first QP."""
        data = dict(zip(self._layout.names, inputs, strict=True))
        for _, limits in CONSTRAINT_PAIRS:
            if limits in data:
                first = self._layout.first_unknown(limits)
                data[limits] = data[limits] + point[:, first : first + data[limits].shape[1]]
        return list(data.values())


def _extend(rows: Tensor, count: int, value: float) -> Tensor:
    return ops.concat([rows, ops.full((ops.shape(rows)[0], count), value, rows)], 1)


def _shift_layout(layout: QPLayout) -> QPLayout:
    """Each shift stands where its constraint's multiplier does in the original problem."""
    size = layout.variables
    total = size + layout.equalities + layout.inequalities
    shifts = np.arange(size, total)
    patterns = {"Q": Pattern(shifts, shifts, (total, total))}
    for matrix, height in (("A", layout.equalities), ("G", layout.inequalities)):
        if matrix in layout.patterns:
            rows = layout.patterns[matrix].rows
            columns = layout.patterns[matrix].columns
        else:
            rows, columns = np.divmod(np.arange(height * size), size)
        if matrix in layout.names:
            own = np.arange(height)
            columns = np.concatenate([columns, layout.first_unknown(matrix) + own])
            patterns[matrix] = Pattern(np.concatenate([rows, own]), columns, (height, total))
    names = ["Q", *(name for name in layout.names if name != "Q")]
    return QPLayout(names, total, layout.equalities, layout.inequalities, patterns)
