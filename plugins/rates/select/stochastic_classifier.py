"""A stochastic classifier: a weighted mixture of deterministic ones, of which each row's hash picks one.

Hashing makes its decisions repeatable, with nearly the rates of true draws (Cotter, Narasimhan and Gupta, "On making
stochastic classifiers deterministic", 2019).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.solver import Snapshot
from karush.plugins.rates.compile.cells import Cells
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.scorer import Scorer
from karush.plugins.rates.select.row_draws import bucket_of, draw_members
from karush.toolkit.data import Values


class DecisionCounts(NamedTuple):
    tables: Array
    """The expected table of counts, and the table of the `decisions`."""
    decisions: Array
    lot_share: float
    """The share of the rows on which the members disagree."""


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

    def by_member(self, rows: CodedRows, function: Callable[[Snapshot, CodedRows], Values]) -> Array:
        """For each row, what `function` gives for the member that decides it."""
        results = []
        for _, block in rows.blocks():
            result = np.array(function(self.members[0], block))
            drawn = self._draw(block)
            for member in np.unique(drawn[drawn > 0]).tolist():
                result[drawn == member] = np.asarray(function(self.members[member], block))[drawn == member]
            results.append(result)
        return np.concatenate(results)

    def tables(self, compiled: CompiledProblem) -> Array:
        """The expected table of counts, and the table of the decisions that are drawn."""
        return self.count(compiled).tables

    def count(self, compiled: CompiledProblem) -> DecisionCounts:
        """All that a verdict needs, from one pass."""
        tables = np.zeros((2, compiled.cells.table_size))
        decisions = []
        weight_by_lot = 0.0
        for cells in compiled.cells.blocks():
            expected, drawn, is_by_lot = self.outcomes(cells, self._draw(cells.rows))
            tables += expected, cells.table(drawn)
            decisions.append(drawn)
            weight_by_lot += float(cells.weights[is_by_lot, 0].sum())
        total_weight = float(compiled.cells.totals[: compiled.cells.cell_count].sum())
        return DecisionCounts(tables, np.concatenate(decisions), weight_by_lot / total_weight)

    def outcomes(self, cells: Cells, drawn: Array) -> tuple[Array, Array, Array]:
        """For some rows: the expected table, the decisions of the members `drawn`, and where the members disagree.

        The rows are along the last axis of `drawn`.
        """
        expected = np.zeros(cells.table_size)
        decisions = np.zeros(drawn.shape, np.uint8)
        is_by_lot = np.zeros(len(cells.rows), bool)
        previous = None
        for member, (values, weight) in enumerate(zip(self.members, self.weights, strict=True)):
            member_decisions = self.scorer.decide(values, cells.rows)
            expected += weight * cells.table(member_decisions)
            np.copyto(decisions, member_decisions, where=drawn == member)
            if previous is not None:
                is_by_lot |= member_decisions != previous
            previous = member_decisions
        return expected, decisions, is_by_lot

    def criteria(self, compiled: CompiledProblem) -> Array:
        """The mean over the members of each AUC or loss."""
        if not compiled.criteria:
            return np.zeros(0)
        values = [self.scorer.criteria(member, compiled.rows, compiled.criteria) for member in self.members]
        return np.asarray(self.weights @ np.array(values))

    def _decide_block(self, rows: CodedRows) -> Array:
        drawn = self._draw(rows)
        decisions = np.zeros(len(rows), np.uint8)
        for member in np.flatnonzero(np.bincount(drawn)).tolist():
            chosen = np.flatnonzero(drawn == member)
            has_all_rows = len(chosen) == len(rows)
            decisions[chosen] = self.scorer.decide(self.members[member], rows, None if has_all_rows else chosen)
        return decisions

    def _draw(self, rows: CodedRows) -> Array:
        if len(self.members) == 1:
            return np.zeros(len(rows), np.int64)
        buckets = bucket_of(rows.hashes, len(self.rotations))
        return draw_members(rows.hashes, self.rotations[buckets], self.weights)
