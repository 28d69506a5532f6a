"""A stochastic classifier: each row's hash picks one of several deterministic ones."""

from collections.abc import Sequence

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.solver import Snapshot
from karush.plugins.rates.hashing import buckets, draw
from karush.plugins.rates.program import Program
from karush.plugins.rates.rows import Rows
from karush.plugins.rates.scorers import Scorer


@attrs.frozen(eq=False)
class Mixture:
    scorer: Scorer
    members: Sequence[Snapshot]
    weights: Array
    salt: Array = attrs.field(factory=lambda: np.zeros(1, np.uint8))

    def decide(self, rows: Rows) -> Array:
        """Each row is scored once, by its own member."""
        drawn = self._draw(rows)
        decisions = np.zeros(len(rows), np.uint8)
        for member in np.flatnonzero(np.bincount(drawn)).tolist():
            chosen = np.flatnonzero(drawn == member)
            decisions[chosen] = self.scorer.decide(
                self.members[member], rows, chosen if len(chosen) < len(rows) else None
            )
        return decisions

    def chances(self, rows: Rows) -> Array:
        """The chance of each decision, with the shape (n, classes)."""
        chances = np.zeros((len(rows), len(self.scorer.classes)))
        for values, weight in zip(self.members, self.weights, strict=True) if len(rows) else ():
            chances[np.arange(len(rows)), self.scorer.decide(values, rows)] += weight
        return np.asarray(chances / chances.sum(1, keepdims=True))

    def tables(self, program: Program) -> Array:
        """The expected table of counts, and the table of the decisions that are drawn."""
        rows, tally = program.rows, program.tally
        drawn = self._draw(rows)
        expected, decisions = np.zeros(tally.size), np.zeros(len(rows), np.uint8)
        for member, (values, weight) in enumerate(zip(self.members, self.weights, strict=True)):
            own = self.scorer.decide(values, rows)
            expected += weight * tally.table(own)
            np.copyto(decisions, own, where=drawn == member)
        return np.array([expected, tally.table(decisions)])

    def criteria(self, program: Program) -> Array:
        """The mean over the members of each AUC or loss."""
        if not program.criteria:
            return np.zeros(0)
        values = [self.scorer.criteria(member, program.rows, program.criteria) for member in self.members]
        return np.asarray(self.weights @ np.array(values))

    def _draw(self, rows: Rows) -> Array:
        return draw(rows.hashes, self.salt[buckets(rows.hashes, len(self.salt))], self.weights)
