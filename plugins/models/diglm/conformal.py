"""Conformal prediction on the ranks of labels, which makes a model's quantiles hold on new rows.

A held-out label's rank is the probability that the model gave to a smaller one. If the model is right, ranks are
uniform. In any case a new rank is exchangeable with those, so the model's quantile at their k-th smallest of m lies
above a new label with the probability k / (m + 1). See Chernozhukov, Wüthrich and Zhu, "Distributional conformal
prediction" (2021).
"""

from typing import Self

import attrs
import numpy as np
import scipy

from karush.core.arrays import Array

_MAX_SCORES = 1999
_MAX_SCORE = 7.5
"""The normal probability of a larger score rounds to 1."""
_GRID = 1 / 64
"""Scores are rounded away from 0 to a multiple of this, so that none is a row's own."""
_RANK_TOLERANCE = 1e-9
"""Keeps a rank that is whole but for rounding error, such as 0.025 · 200, from being moved outward."""


@attrs.frozen(eq=False)
class RankCalibration:
    """The sorted normal quantiles of the held-out ranks."""

    scores: Array

    @classmethod
    def of(cls, ranks: Array, weights: Array, independent_rows: float) -> Self:
        """With a score of equal weight for each independent row, so that no row's weight is kept."""
        order = np.argsort(ranks)
        # Signed weights can make the sum fall.
        cumulative = np.maximum.accumulate(np.cumsum(weights[order]))
        count = int(np.clip(round(independent_rows), 1, _MAX_SCORES))
        chosen = np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * weights.sum())
        scores = np.clip(scipy.special.ndtri(np.clip(ranks[order][chosen], 0, 1)), -_MAX_SCORE, _MAX_SCORE)
        return cls(np.sign(scores) * np.ceil(np.abs(scores) / _GRID) * _GRID)

    @classmethod
    def from_scores(cls, scores: Array | None) -> Self | None:
        return None if scores is None else cls(scores)

    def adjust(self, levels: Array) -> Array:
        """The levels at which to take the model's quantiles. Each errs away from the median.

        A level beyond 1 / (m + 1) has no held-out rank to go by. It lies as far beyond the last as Student's t says,
        which allows for a spread that is known from m rows only.
        """
        count = len(self.scores)
        exact = levels * (count + 1)
        ranks = np.where(levels < 0.5, np.floor(exact + _RANK_TOLERANCE), np.ceil(exact - _RANK_TOLERANCE))
        scores = self.scores[np.clip(ranks, 1, count).astype(int) - 1]
        nominal = scipy.special.stdtrit(count, levels)
        last_nominal = scipy.special.stdtrit(count, count / (count + 1))
        beyond = nominal - np.clip(nominal, -last_nominal, last_nominal)
        return np.asarray(scipy.special.ndtr(np.clip(scores + beyond, -_MAX_SCORE, _MAX_SCORE)))
