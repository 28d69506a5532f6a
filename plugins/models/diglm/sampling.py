"""Draws from a DIGLM: from the joint distribution, or given a label by rejection sampling."""

from typing import TYPE_CHECKING

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.toolkit.data import check_labels

if TYPE_CHECKING:
    from karush.plugins.models.diglm.model import DIGLM

_PROPOSALS = 8192
"""Rows that are drawn at once."""
_MIN_LABEL_PROBABILITY = 1e-4
_SHORTFALL_ALLOWED = 10
"""Accepted rows that a label of the least probability may lack by bad luck."""


def sample_joint(model: "DIGLM", rows: int, offset: Tensor, random: np.random.Generator) -> tuple[Array, Array]:
    """x from the flow, and then y from the GLM."""
    model.ready()
    x = model.flow.sample(rows, seed=int(random.integers(2**63)))
    return x, model.family.sample(model(x, offset=offset), random)


def sample_given_label(
    model: "DIGLM", label: float, rows: int, offset: Tensor, random: np.random.Generator
) -> tuple[Array, Array]:
    """Joint draws whose y is `label`, which is exact for a label that has a probability of its own."""
    label = float(check_labels([label], 1, model.family)[0])
    if not (offset is None or np.isscalar(offset)):
        raise InputError("Samples for one label take one number as the offset of all rows.")
    parts = [np.empty((0, model.flow.features))]
    accepted = 0
    proposed = 0
    while accepted < rows:
        if accepted + _SHORTFALL_ALLOWED < _MIN_LABEL_PROBABILITY * proposed:
            raise InputError(
                f"The label {label:g} has a probability below {_MIN_LABEL_PROBABILITY}. label= is for classes and "
                "counts."
            )
        x, y = sample_joint(model, _PROPOSALS, offset, random)
        parts.append(x[y == label])
        accepted += len(parts[-1])
        proposed += _PROPOSALS
    return np.concatenate(parts)[:rows], np.full(rows, label)
