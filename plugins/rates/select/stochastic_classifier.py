"""A stochastic classifier: a weighted mixture of deterministic ones, of which each row's hash picks one.

Hashing makes its decisions repeatable, with nearly the rates of true draws (Cotter, Narasimhan and Gupta, "On making
stochastic classifiers deterministic", 2019).
"""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.solver import Snapshot
from karush.plugins.rates.compile.cells import Cells
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.scorer import Scorer
from karush.plugins.rates.select.row_draws import bucket_of, draw_members


@attrs.frozen(eq=False)
class StochasticClassifier:
    scorer: Scorer
    members: Sequence[Snapshot]
    weights: Array
    """Each member's probability, which is above 0."""
    rotations: Array = attrs.field(factory=lambda: np.zeros(1, np.uint8))
    """One for each bucket of rows. `derandomisation.py` chooses them."""

    def decide(self, rows: CodedRows) -> Array:
        """Each row's class. A row is scored once, by its own member."""
        return np.concatenate([self._decide_block(block) for _, block in rows.blocks()])

    def probabilities(self, rows: CodedRows) -> Array:
        """The probability of each decision, (n, classes)."""
        probabilities = np.zeros((len(rows), len(self.scorer.classes)))
        if not len(rows):
            return probabilities
        for place, block in rows.blocks():
            for values, weight in zip(self.members, self.weights, strict=True):
                probabilities[place][np.arange(len(block)), self.scorer.decide(values, block)] += weight
        probabilities /= probabilities.sum(1, keepdims=True)
        return probabilities

    def tables(self, program: CompiledProblem) -> Array:
        """The expected table of counts, and the table of the decisions that are drawn."""
        return np.asarray(sum(tables for tables, _ in self._count_blocks(program)))

    def tables_and_decisions(self, program: CompiledProblem) -> tuple[Array, Array]:
        """`tables` and `decide` from one pass."""
        tables = np.zeros((2, program.cells.table_size))
        decisions = []
        for block_tables, block_decisions in self._count_blocks(program):
            tables += block_tables
            decisions.append(block_decisions)
        return tables, np.concatenate(decisions)

    def outcomes(self, cells: Cells, drawn: Array) -> tuple[Array, Array]:
        """The expected table of some rows, and the decisions of the members `drawn` for them along the last axis."""
        expected = np.zeros(cells.table_size)
        decisions = np.zeros(drawn.shape, np.uint8)
        for member, (values, weight) in enumerate(zip(self.members, self.weights, strict=True)):
            member_decisions = self.scorer.decide(values, cells.rows)
            expected += weight * cells.table(member_decisions)
            np.copyto(decisions, member_decisions, where=drawn == member)
        return expected, decisions

    def criteria(self, program: CompiledProblem) -> Array:
        """The mean over the members of each AUC or loss."""
        if not program.criteria:
            return np.zeros(0)
        values = [self.scorer.criteria(member, program.rows, program.criteria) for member in self.members]
        return np.asarray(self.weights @ np.array(values))

    def _count_blocks(self, program: CompiledProblem) -> Iterator[tuple[Array, Array]]:
        for cells in program.cells.blocks():
            expected, decisions = self.outcomes(cells, self._draw(cells.rows))
            yield np.array([expected, cells.table(decisions)]), decisions

    def _decide_block(self, rows: CodedRows) -> Array:
        drawn = self._draw(rows)
        decisions = np.zeros(len(rows), np.uint8)
        for member in np.flatnonzero(np.bincount(drawn)).tolist():
            chosen = np.flatnonzero(drawn == member)
            has_all_rows = len(chosen) == len(rows)
            decisions[chosen] = self.scorer.decide(self.members[member], rows, None if has_all_rows else chosen)
        return decisions

    def _draw(self, rows: CodedRows) -> Array:
        buckets = bucket_of(rows.hashes, len(self.rotations))
        return draw_members(rows.hashes, self.rotations[buckets], self.weights)
