"""Makes the folds' held-out scores behave as those of new rows will.

A held-out score comes from one fold's model, and a new row's from the mean of all of them, which is less noisy. So a
threshold that passes 70% of the first can pass 74% of the second. The corrections here use no label.
"""

import numpy as np
from scipy.linalg import eigh

from karush.core.arrays import Array
from karush.plugins.rates.compile.rows import CodedRows

_MIN_EQUAL_ROWS = 20
"""This many rows with the same features keep their final score in place of the held-out ones."""
_RIDGE = 1e-9
"""Keeps the covariance of the scores positive definite where one of them is constant."""


def adjust_held_out_scores(held_out: CodedRows, given: CodedRows) -> CodedRows:
    """`held_out` and `given` are the same rows, with the held-out scores and the final ones as their `derived`."""
    scores = _match_spread(held_out, given)
    # Rows with the same features get one decision, though the folds' models would part them. Where they are many, no
    # one of them has much say in their final score.
    _, line_of_row, sizes = np.unique(held_out.hashes, return_inverse=True, return_counts=True)
    is_common = sizes[line_of_row] >= _MIN_EQUAL_ROWS
    if is_common.any():
        order = np.argsort(given.hashes)
        same_in_given = order[np.searchsorted(given.hashes[order], held_out.hashes[is_common])]
        scores[is_common] = given.data.derived[same_in_given]
    return CodedRows(held_out.data.replace(derived=scores))


def _match_spread(held_out: CodedRows, given: CodedRows) -> Array:
    """Shrink the held-out scores in each direction in which the final ones spread less.

    A model that fits its own rows closely spreads them more than new ones, so nothing is stretched.
    """
    scores = held_out.data.derived
    mean = np.average(scores, 0, held_out.weights)
    own, final = (
        np.atleast_2d(np.cov(rows.data.derived.T, aweights=rows.weights, ddof=0)) for rows in (held_out, given)
    )
    ridge = _RIDGE * np.diag(np.diag(own) + 1)
    ratios, axes = eigh(final + ridge, own + ridge)
    shrinkage = axes * np.sqrt(np.clip(ratios, 0, 1)) @ np.linalg.inv(axes)
    return np.asarray(mean + (scores - mean) @ shrinkage)
