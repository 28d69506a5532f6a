"""A stochastic classifier: each row's hash picks one of several deterministic ones."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.solver import Snapshot
from karush.plugins.rates.compile.counts import Tally
from karush.plugins.rates.compile.program import Program
from karush.plugins.rates.compile.rows import Rows
from karush.plugins.rates.scorers import Scorer
from karush.plugins.rates.select.row_draws import buckets, draw


@attrs.frozen(eq=False)
class Mixture:
    scorer: Scorer
    members: Sequence[Snapshot]
    weights: Array
    salt: Array = attrs.field(factory=lambda: np.zeros(1, np.uint8))

    def decide(self, rows: Rows) -> Array:
        """Each row is scored once, by its own member."""
        return np.concatenate([self._decide(block) for _, block in rows.blocks()])

    def chances(self, rows: Rows) -> Array:
        """The chance of each decision, with the shape (n, classes)."""
        chances = np.zeros((len(rows), len(self.scorer.classes)))
        for part, block in rows.blocks() if len(rows) else ():
            for values, weight in zip(self.members, self.weights, strict=True):
                chances[part][np.arange(len(block)), self.scorer.decide(values, block)] += weight
        chances /= chances.sum(1, keepdims=True)
        return chances

    def tables(self, program: Program) -> Array:
        """The expected table of counts, and the table of the decisions that are drawn."""
        return np.asarray(sum(tables for tables, _ in self._counted_blocks(program)))

    def tables_and_decisions(self, program: Program) -> tuple[Array, Array]:
        """`tables` and `decide` from one pass."""
        tables, decisions = np.zeros((2, program.tally.size)), []
        for counts, own in self._counted_blocks(program):
            tables += counts
            decisions.append(own)
        return tables, np.concatenate(decisions)

    def outcomes(self, tally: Tally, drawn: Array) -> tuple[Array, Array]:
        """The expected table of some rows, and the decisions of the members `drawn` for them along the last axis."""
        expected, decisions = np.zeros(tally.size), np.zeros(drawn.shape, np.uint8)
        for member, (values, weight) in enumerate(zip(self.members, self.weights, strict=True)):
            own = self.scorer.decide(values, tally.rows)
            expected += weight * tally.table(own)
            np.copyto(decisions, own, where=drawn == member)
        return expected, decisions

    def criteria(self, program: Program) -> Array:
        """The mean over the members of each AUC or loss."""
        if not program.criteria:
            return np.zeros(0)
        values = [self.scorer.criteria(member, program.rows, program.criteria) for member in self.members]
        return np.asarray(self.weights @ np.array(values))

    def _counted_blocks(self, program: Program) -> Iterator[tuple[Array, Array]]:
        for tally in program.tally.blocks():
            expected, decisions = self.outcomes(tally, self._draw(tally.rows))
            yield np.array([expected, tally.table(decisions)]), decisions

    def _decide(self, rows: Rows) -> Array:
        drawn = self._draw(rows)
        decisions = np.zeros(len(rows), np.uint8)
        for member in np.flatnonzero(np.bincount(drawn)).tolist():
            chosen = np.flatnonzero(drawn == member)
            decisions[chosen] = self.scorer.decide(
                self.members[member], rows, chosen if len(chosen) < len(rows) else None
            )
        return decisions

    def _draw(self, rows: Rows) -> Array:
        return draw(rows.hashes, self.salt[buckets(rows.hashes, len(self.salt))], self.weights)
