"""Draws from a DIGLM: from the joint distribution, or given a label by rejection sampling."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.toolkit.data import check_labels

if TYPE_CHECKING:
    from karush.plugins.models.diglm.base import BaseDIGLM

RowSampler: TypeAlias = Callable[[int, np.random.Generator], Array]
"""Draws that many rows of x."""

_PROPOSALS = 8192
"""Rows that are drawn at once."""
_MIN_ACCEPTANCE = 1e-3
_SHORTFALL_ALLOWED = 10
"""Accepted rows that a label of the least acceptance may lack by bad luck."""


def sample_rows(
    model: "BaseDIGLM", draw_x: RowSampler, rows: int, label: float | None, offset: Tensor, seed: int | None
) -> tuple[Array, Array]:
    """x from `draw_x` and y from the GLM. With a `label`, x is drawn given that y equals it."""
    random = np.random.default_rng(seed)
    if label is None:
        x = draw_x(rows, random)
        return x, model.family.sample(model(x, offset=offset), random)
    label = float(check_labels([label], 1, model.family)[0])
    if not (offset is None or np.isscalar(offset)):
        raise InputError("Samples for one label take one number as the offset of all rows.")
    return _sample_given_label(model, draw_x, rows, label, offset, random), np.full(rows, label)


def _sample_given_label(
    model: "BaseDIGLM", draw_x: RowSampler, rows: int, label: float, offset: Tensor, random: np.random.Generator
) -> Array:
    """Accept each x with the probability p(label | x) over the largest such likelihood of any proposal.

    A row is accepted while its log-likelihood plus an exponential draw is above that bound, which rises over time.
    """
    accepted = np.empty((0, model.flow.features))
    scores = np.empty(0)
    bound = -np.inf
    proposed = 0
    while len(accepted) < rows:
        if len(accepted) + _SHORTFALL_ALLOWED < _MIN_ACCEPTANCE * proposed:
            raise InputError(f"The label {label:g} is too unlikely: under {_MIN_ACCEPTANCE:.1%} of the rows suit it.")
        x = draw_x(_PROPOSALS, random)
        log_likelihoods = model.label_log_prob(x, np.full(_PROPOSALS, label), offset=offset)
        bound = max(bound, log_likelihoods.max())
        scores = np.r_[scores, log_likelihoods + random.exponential(size=_PROPOSALS)]
        accepted = np.r_[accepted, x][scores > bound]
        scores = scores[scores > bound]
        proposed += _PROPOSALS
    return accepted[:rows]
