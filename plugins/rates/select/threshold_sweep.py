"""The tables of counts that a binary classifier would have at other thresholds, from one sort of its scores."""

import numpy as np

from karush.core.arrays import Array

_FAR = 1e3
"""The two outer thresholds are this many times the largest score away, so that new rows stay within them too."""
_MIN_GAP = 32
"""In rounding errors. Closer scores could change places in another batch."""


def candidate_thresholds(scores: Array, labels: Array, limit: int) -> Array:
    """About `limit` rising thresholds between the sorted scores, with one far below and one far above them all.

    They are spread over the rows of each label alike, so that a rare class is cut as finely as a common one. None
    lies between scores that rounding could swap.
    """
    ordered = scores.astype(float)
    magnitudes = np.abs(ordered[1:])
    if scores.dtype == np.float32:
        # A network's small score is a difference of larger numbers, and has their rounding error.
        magnitudes = np.maximum(magnitudes, abs(ordered[len(ordered) // 2]))
    gaps = np.flatnonzero(np.diff(ordered) > _MIN_GAP * np.finfo(scores.dtype).eps * magnitudes)
    thresholds = (ordered[gaps] + ordered[gaps + 1]) / 2
    if len(thresholds) > limit:
        by_label = [ordered[labels != 1], ordered[labels == 1]]
        quantiles = [each[np.linspace(0, len(each) - 1, limit // 2).astype(int)] for each in by_label if len(each)]
        # A threshold just above a negative row, or just below a positive one, loses nothing.
        above_negatives = np.searchsorted(thresholds, quantiles[0])
        below_positives = np.searchsorted(thresholds, quantiles[-1]) - 1
        kept = np.clip(np.concatenate([above_negatives, below_positives]), 0, len(thresholds) - 1)
        thresholds = thresholds[np.unique(kept)]
    far = _FAR * (np.abs(ordered[[0, -1]]).max() + 1)
    return np.concatenate([[-far], thresholds, [far]])


def tables_at(thresholds: Array, scores: Array, cells: Array, weights: Array, cell_count: int) -> Array:
    """From rows sorted by score, each cell's weight up to each threshold and above it.

    `weights` has the shape (n, measures), and the result (thresholds, measures * cells, 2).
    """
    bin_count = len(thresholds) + 1
    ends = np.searchsorted(scores, thresholds, "right")
    bins = np.repeat(np.arange(bin_count), np.diff(ends, prepend=0, append=len(scores)))
    places = bins * cell_count + cells
    counts = np.hstack([np.bincount(places, each, bin_count * cell_count).reshape(bin_count, -1) for each in weights.T])
    below = np.cumsum(counts, 0)[:-1]
    above = np.cumsum(counts[::-1], 0)[-2::-1]
    return np.stack([below, above], -1)
