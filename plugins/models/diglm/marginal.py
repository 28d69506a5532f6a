"""Predictions for rows with missing values, which are integrated out through the density.

p(y | present cells) is the mean of p(y | x) over draws of the missing cells given the present ones. So a missing value
widens the label's distribution by as much as that column mattered and the others cannot tell.

In each function, x is a NumPy table with NaN for a missing value.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from karush.core.arrays import Array
from karush.plugins.models.diglm.base import BaseDIGLM, log_likelihoods
from karush.toolkit.families import mixture_quantiles

_DRAWS = 32
_CELLS_AT_ONCE = 2**19


def marginal_mean(model: BaseDIGLM, x: Array, offset: Array | None) -> Array:
    """The mean of y, or the classes' probabilities."""

    def of_complete(rows: Array | slice) -> Array:
        return np.asarray(model.predict(x[rows], offset=_part(offset, rows)))

    def of_incomplete(rows: Array) -> Array:
        return np.asarray(_on_draws(model.predict, model, x[rows], _part(offset, rows)).mean(1))

    return _by_completeness(x, of_complete, of_incomplete)


def marginal_quantiles(model: BaseDIGLM, x: Array, offset: Array | None, levels: Sequence[float] | Array) -> Array:
    """The label's quantiles, (n, levels)."""

    def of_complete(rows: Array | slice) -> Array:
        return model.quantiles(x[rows], levels, offset=_part(offset, rows))

    def of_incomplete(rows: Array) -> Array:
        eta = _on_draws(model, model, x[rows], _part(offset, rows))
        return mixture_quantiles(model.family, eta, model.calibrated_levels(levels))

    return _by_completeness(x, of_complete, of_incomplete)


def marginal_log_prob(model: BaseDIGLM, x: Array, offset: Array | None, y: Array) -> Array:
    """log p(y | present cells): 0 for an unlabelled row, and -inf for a label that the family rules out."""

    def of_complete(rows: Array | slice) -> Array:
        return log_likelihoods(model.family, model(x[rows], offset=_part(offset, rows)), y[rows])

    def of_incomplete(rows: Array) -> Array:
        eta = _on_draws(model, model, x[rows], _part(offset, rows))
        each = log_likelihoods(model.family, eta.reshape(-1, *eta.shape[2:]), np.repeat(y[rows], _DRAWS))
        return np.asarray(scipy.special.logsumexp(each.reshape(-1, _DRAWS), 1) - np.log(_DRAWS))

    return _by_completeness(x, of_complete, of_incomplete)


def _by_completeness(
    x: Array, of_complete: Callable[[Array | slice], Array], of_incomplete: Callable[[Array], Array]
) -> Array:
    """Each row's result from the function for its kind, which is given the positions of some rows."""
    is_incomplete = np.isnan(x).any(1)
    if not is_incomplete.any():
        return of_complete(slice(None))
    complete = np.flatnonzero(~is_incomplete)
    incomplete = np.flatnonzero(is_incomplete)
    block = max(_CELLS_AT_ONCE // (_DRAWS * x.shape[1]), 1)
    parts = [of_incomplete(incomplete[start : start + block]) for start in range(0, len(incomplete), block)]
    if len(complete):
        parts.append(of_complete(complete))
    return np.concatenate(parts)[np.argsort(np.r_[incomplete, complete])]


def _on_draws(function: Callable[..., Array], model: BaseDIGLM, x: Array, offset: Array | None) -> Array:
    """`function(x, offset=)` for each draw of each row's missing cells: (n, draws, ...)."""
    completed = model.flow.sample_missing(x, _DRAWS, 0).reshape(-1, x.shape[1])
    results = function(completed, offset=None if offset is None else np.tile(offset, _DRAWS))
    return np.swapaxes(results.reshape(_DRAWS, len(x), *results.shape[1:]), 0, 1)


def _part(offset: Array | None, rows: Array | slice) -> Array | None:
    return None if offset is None else offset[rows]
