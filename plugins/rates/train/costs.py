"""A `Program` inside a training step: from decisions to violations, and from weights back to per-cell costs."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import sparse

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.plugins.rates.compile.program import Program

Pullback: TypeAlias = Callable[[Tensor], Tensor]
"""Turns weights on a stage's results into weights on its inputs."""

_MAX_DENSE_ENTRIES = 2**16
_MEMORY = 0.9
_MIN_DENOMINATOR = 0.002
_SHARE_MEMORY = 0.99
_OBJECTIVE_PACE, _CONSTRAINT_PACE = (0.006, 0.08), (0.01, 0.005)
"""A share's usual step in log scale, and the lead below which its steps shrink. A constraint has to be met exactly."""
_MIN_SHARE = 1e-3


class Memory:
    """The variables that the stages below keep from step to step."""

    def __init__(self, like: Tensor) -> None:
        self._backend, self._like = get_backend(like), like
        self.variables: list[Tensor] = []
        self.assign = self._backend.assign

    def add(self, values: Array) -> Tensor:
        variable = self._backend.variable(values.astype(ops.dtype(self._like)), False, str(self._like.device))
        self.variables.append(variable)
        return self._backend.scratch(variable)


class LinearMap:
    """A fixed matrix, kept as a list of entries once it is large."""

    def __init__(self, matrix: sparse.sparray, like: Tensor) -> None:
        self._height, self._width = matrix.shape
        self._dense = None
        if self._height * self._width <= _MAX_DENSE_ENTRIES:
            self._dense = ops.asarray(matrix.toarray(), like)
        else:
            entries = sparse.coo_array(matrix)
            self._factors = ops.asarray(entries.data, like)
            self._rows, self._columns = (ops.asarray(each, like, "int64") for each in entries.coords)

    def __call__(self, vector: Tensor) -> Tensor:
        if self._dense is not None:
            return ops.matmul(self._dense, vector)
        return ops.segment_sum(ops.take(vector, self._columns) * self._factors, self._rows, self._height)

    def pull(self, weights: Tensor) -> Tensor:
        if self._dense is not None:
            return ops.matmul(weights, self._dense)
        return ops.segment_sum(ops.take(weights, self._rows) * self._factors, self._columns, self._width)


class Counter:
    """From each cell's weight of decisions to the scaled numerators, then the denominators if any varies.

    The scales are those of the whole data set, so a minibatch gives an unbiased estimate even if it has no row of a
    group. With two classes only positive decisions are counted, and the rest is an offset.
    """

    def __init__(self, program: Program, like: Tensor) -> None:
        parts = [program.numerators, *([program.denominators] if program.varies.any() else [])]
        matrix = sparse.vstack([sparse.diags_array(1 / program.sizes) @ part for part in parts], "csc")
        totals = program.tally.totals
        self.cells, classes = len(totals), len(program.tally.classes)
        self.at_random = matrix @ np.repeat(totals / classes, classes)
        self._offsets = ops.asarray(matrix[:, ::2] @ totals if classes == 2 else 0.0, like)
        self._map = LinearMap(matrix[:, 1::2] - matrix[:, ::2] if classes == 2 else matrix, like)
        self._classes = classes

    def __call__(self, counts: Tensor) -> Tensor:
        return self._map(counts if self._classes == 2 else ops.reshape(counts, (-1,))) + self._offsets

    def pull(self, weights: Tensor) -> Tensor:
        costs = self._map.pull(weights)
        return costs if self._classes == 2 else ops.reshape(costs, (self.cells, self._classes))


class Ratios:
    """Rates from their numerators and denominators, along the tangent at a running mean of both."""

    def __init__(self, program: Program, counter: Counter, like: Tensor, memory: Memory) -> None:
        self._memory, self._count = memory, len(program.rates)
        self._varies = ops.asarray(program.varies, like)
        self._running = memory.add(counter.at_random)

    def __call__(self, statistics: Tensor, is_exact: bool, learns: bool) -> tuple[Tensor, Pullback]:
        running = statistics if is_exact else self._running * _MEMORY + statistics * (1 - _MEMORY)
        if learns:
            self._memory.assign(self._running, running)
        tops, bottoms = statistics[: self._count], statistics[self._count :]
        usual = running[self._count :] * self._varies + (1 - self._varies)
        anchors = running[: self._count] / ops.clip(usual, 1e-12) * self._varies
        scales = 1 / ops.clip(usual, _MIN_DENOMINATOR)

        def pull(weights: Tensor) -> Tensor:
            return ops.concat([weights * scales, -weights * scales * anchors])

        return anchors + (tops - anchors * bottoms) * scales, pull


class Maxima:
    """Outputs from pieces. A maximum is a player of its own, who moves shares towards the larger pieces.

    That is the dual of a slack variable. It stays linear in a minibatch's estimates, where a plain maximum of noisy
    values would be biased. Steps are scaled as in RMSProp, because rates swing wildly while the scores are still
    close together, and shares that followed them would drive the model's units to zero.
    """

    def __init__(self, program: Program, like: Tensor, memory: Memory) -> None:
        self._memory, blocks = memory, program.block_of_piece
        outputs, even = program.output_of_block[blocks], 1 / np.bincount(blocks)[blocks]
        self._blocks, self._outputs = (ops.asarray(each, like, "int64") for each in (blocks, outputs))
        self._block_count, self._output_count = int(blocks[-1]) + 1, int(outputs[-1]) + 1
        self._floor = ops.asarray(even * _MIN_SHARE, like)
        rate, calm = np.where(outputs[:, None] == 0, _OBJECTIVE_PACE, _CONSTRAINT_PACE).T / (1 - _SHARE_MEMORY) ** 0.5
        self._rate, self._calm = ops.asarray(rate, like), ops.asarray(calm**2, like)
        ends = np.cumsum(np.bincount(blocks[outputs == 0])).tolist()
        self._objective_blocks = list(zip([0, *ends], ends, strict=False))
        self._shares, self._squares = memory.add(even), memory.add(np.ones_like(even))

    def __call__(self, pieces: Tensor, learns: bool) -> tuple[Tensor, Tensor, Pullback]:
        shares, squares = self._shares, self._squares
        weighted = shares * pieces
        if learns:
            leads = pieces - self._block_sums(weighted)
            self._memory.assign(squares, squares * _SHARE_MEMORY + leads * leads)
            grown = ops.maximum(shares * ops.exp(leads * (squares + self._calm) ** -0.5 * self._rate), self._floor)
            self._memory.assign(shares, grown / self._block_sums(grown))
        first, *others = (ops.max(pieces[start:stop]) for start, stop in self._objective_blocks)
        violations = ops.segment_sum(weighted, self._outputs, self._output_count)[1:]
        return sum(others, first), violations, lambda weights: ops.take(weights, self._outputs) * shares

    def _block_sums(self, values: Tensor) -> Tensor:
        """For each piece, the sum over its block."""
        if self._block_count == 1:
            return ops.sum(values)
        return ops.take(ops.segment_sum(values, self._blocks, self._block_count), self._blocks)


class Outputs:
    """From a `Counter`'s statistics to the objective and the violations, leaving out the criteria."""

    def __init__(self, program: Program, counter: Counter, margins: Array, like: Tensor, memory: Memory) -> None:
        self._pieces = LinearMap(program.slopes[:, : len(program.rates)], like)
        self._offsets = ops.asarray(program.piece_offsets(margins), like)
        self._ratios = Ratios(program, counter, like, memory) if program.varies.any() else None
        self._maxima = (
            Maxima(program, like, memory) if len(program.offsets) > len(program.constraint_of_output) else None
        )

    def __call__(self, statistics: Tensor, is_exact: bool, learns: bool) -> tuple[Tensor, Tensor, Pullback]:
        rates, pull_rates = self._ratios(statistics, is_exact, learns) if self._ratios else (statistics, _unchanged)
        pieces = self._pieces(rates) + self._offsets
        objective, violations, pull = (
            self._maxima(pieces, learns) if self._maxima else (pieces[0], pieces[1:], _unchanged)
        )
        return objective, violations, lambda weights: pull_rates(self._pieces.pull(pull(weights)))


def _unchanged(weights: Tensor) -> Tensor:
    return weights
