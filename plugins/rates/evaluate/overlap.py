"""Tells whether rows were among those of a fit."""

from collections.abc import Sequence

import attrs
import numpy as np
from scipy.special import bdtrc

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.plugins.rates.compile.rows import CodedRows
from karush.toolkit.data import Values, full_column, row_blocks, sum_blocks, true_positions

_SKETCH_SIZE, _COUNTED_HASHES = 2048, 2**16


@attrs.frozen(eq=False)
class Sketch:
    """The lowest hashes of the rows that a fit saw, and the share of those rows that occur more than once.

    By Good and Turing, about that share of new rows will have been seen. Far more means that they are not new.
    """

    hashes: Array
    repeated: float

    @classmethod
    def of(cls, seen: Sequence[CodedRows]) -> "Sketch":
        hashes, counts, rows_in_all = np.zeros(0, np.uint64), np.zeros(0), 0.0
        for rows in seen:
            weights = full_column(rows.weights, 1.0) if rows.data.counts is None else rows.data.counts
            rows_in_all += weights.sum()
            for part in row_blocks(rows.hashes):
                hashes, counts = _lowest(hashes, counts, rows.hashes[part], weights[part])
        # The lowest hashes are a fair sample of the distinct rows.
        sampled = 1 if len(hashes) < _COUNTED_HASHES else int(hashes[-1]) / 2**64
        return cls(hashes[:_SKETCH_SIZE].copy(), max(0.0, float(1 - (counts == 1).sum() / sampled / rows_in_all)))

    def require_new(self, hashes: Values, place: str) -> None:
        covered = hashes if len(self.hashes) < _SKETCH_SIZE else hashes[true_positions(hashes <= self.hashes[-1])]
        seen = int(sum_blocks(lambda block: np.isin(block, self.hashes).sum(), covered))
        if seen and bdtrc(seen - 1, len(covered), self.repeated + 0.2 * (1 - self.repeated)) < 1e-9:
            raise InputError(
                f"About {seen / len(covered):.0%} of {place} were used in the fit, so they say nothing about new data. "
                "Certify on rows that played no part in it."
            )


def _lowest(hashes: Array, counts: Array, more: Array, weights: Array) -> tuple[Array, Array]:
    """Add `more` to the lowest distinct hashes and their counts."""
    matters = more <= hashes[-1] if len(hashes) == _COUNTED_HASHES else slice(None)
    merged, copies = np.unique(np.append(hashes, more[matters]), return_inverse=True)
    return merged[:_COUNTED_HASHES], np.bincount(copies, np.append(counts, weights[matters]))[:_COUNTED_HASHES]
