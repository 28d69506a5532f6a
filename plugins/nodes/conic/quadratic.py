"""Solves a cone program that has only linear cones as the QP that it is, by the code of the `QP` node."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeProblem
from karush.core.node_solver import Pattern
from karush.plugins.nodes.conic.factors import BatchFactors, ConeFactors
from karush.plugins.nodes.conic.substitution import Submatrix
from karush.plugins.nodes.kkt.verified import Verified
from karush.plugins.nodes.qp.layout import QPLayout
from karush.plugins.nodes.qp.program import QuadraticProgram


class QuadraticPath:
    """Serves the problems with the patterns of `pattern`."""

    def __init__(self, pattern: ConeProblem) -> None:
        P = pattern.hessian
        cones = pattern.cones
        size = P.shape[0]
        self._is_dense = len(P.rows) == size**2
        self._blocks: list[tuple[Submatrix, slice]] = []
        names = ["Q", "q"]
        patterns = {} if self._is_dense else {"Q": Pattern(P.rows, P.columns, P.shape)}
        for matrix, limits, first, last in (("A", "b", 0, cones.zero), ("G", "h", cones.zero, cones.linear)):
            if last > first:
                block = Submatrix.of(pattern.matrix, np.arange(first, last), np.arange(size))
                self._blocks.append((block, slice(first, last)))
                names += [matrix, limits]
                patterns[matrix] = Pattern(block.rows, block.columns, block.shape)
        self._program = QuadraticProgram(QPLayout(names, size, cones.zero, cones.nonnegative, patterns))

    def solve(self, problem: ConeProblem, start: Array | None) -> Verified[ConeFactors]:
        """`start` has x or z."""
        P = problem.hessian
        data = [P.values.reshape(-1, *P.shape) if self._is_dense else P.values, problem.c]
        for block, rows in self._blocks:
            data += [block.select(problem.matrix).values, problem.b[:, rows].copy()]
        code, residual, *found = self._program.search(data, start)
        factors = _QuadraticFactors(self._program, data, found, len(code))
        # The factors give zero in an inactive row, so all rows can have the case of an active one.
        cases = np.zeros(problem.b.shape)
        return Verified(code, residual, np.full(len(code), np.nan), found[0], ConeFactors.of(factors, cases))


@attrs.define(eq=False)
class _QuadraticFactors(BatchFactors):
    """The conditions have b - A x where the QP's symmetric KKT matrix has A x, hence the changes of sign."""

    program: QuadraticProgram
    data: list[Array]
    found: list[Array]
    samples: int

    def solve(self, right: Array, transpose: bool) -> Array:
        signs = np.ones(right.shape[1])
        signs[self.program.layout.variables :] = -1
        if transpose:
            return self.program.solve_kkt(self.data, self.found, right) * signs
        return self.program.solve_kkt(self.data, self.found, right * signs)

    def adjoint(self, cotangent: Array) -> Array:
        weights = self.program.solve_kkt(self.data, self.found, cotangent)
        weights[:, : self.program.layout.variables] *= -1
        return weights
