"""The tables of counts that a binary classifier would have at other thresholds."""

import numpy as np

from karush.core.arrays import Array

_FAR = 1e3


def cut_points(scores: Array, labels: Array, most: int) -> Array:
    """About `most` rising thresholds between the sorted scores, with one far below and one far above them all.

    They are spread over the rows of each label alike, so that a rare class is cut as finely as a common one. None
    lies between scores that rounding could swap.
    """
    ordered = scores.astype(float)
    reach = np.maximum(np.abs(ordered[1:]), abs(ordered[len(ordered) // 2]) if scores.dtype == np.float32 else 0)
    gaps = np.flatnonzero(np.diff(ordered) > 32 * np.finfo(scores.dtype).eps * reach)
    cuts = (ordered[gaps] + ordered[gaps + 1]) / 2
    if len(cuts) > most:
        sides = [ordered[(labels == 1) == side] for side in (False, True)]
        marks = [side[np.linspace(0, len(side) - 1, most // 2).astype(int)] for side in sides if len(side)]
        # A cut just above a negative row, or just below a positive one, loses nothing.
        places = [np.searchsorted(cuts, marks[0]), np.searchsorted(cuts, marks[-1]) - 1]
        cuts = cuts[np.unique(np.clip(np.concatenate(places), 0, len(cuts) - 1))]
    far = _FAR * (np.abs(ordered[[0, -1]]).max() + 1)
    return np.concatenate([[-far], cuts, [far]])


def tables_at(cuts: Array, scores: Array, cells: Array, weights: Array, cell_count: int) -> Array:
    """From sorted scores, each cell's weight up to each cut and above it, with the shape (cuts, cells, 2)."""
    ends = np.searchsorted(scores, cuts, "right")
    bins = np.repeat(np.arange(len(cuts) + 1), np.diff(ends, prepend=0, append=len(scores)))
    counts = np.bincount(bins * cell_count + cells, weights, (len(cuts) + 1) * cell_count).reshape(-1, cell_count)
    return np.stack([np.cumsum(counts, 0)[:-1], np.cumsum(counts[::-1], 0)[-2::-1]], -1)
