"""Draws from a DIGLM."""

from typing import TYPE_CHECKING

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.toolkit.data.inputs import labels

if TYPE_CHECKING:
    from karush.plugins.models.diglm.model import DIGLM

_TRIES = 8192
_RAREST = 1e-4
"""The least chance of a label for which rows can be drawn."""


def joint(model: "DIGLM", rows: int, offset: Tensor, random: np.random.Generator) -> tuple[Array, Array]:
    model.ready()
    x = model.flow.sample(rows, seed=int(random.integers(2**63)))
    return x, model.family.sample(model(x, offset=offset), random)


def given_label(
    model: "DIGLM", label: float, rows: int, offset: Tensor, random: np.random.Generator
) -> tuple[Array, Array]:
    """By rejection, which is exact for a label that has a chance of its own."""
    label = float(labels([label], 1, model.family)[0])
    if not (offset is None or np.isscalar(offset)):
        raise InputError("Samples for one label take one number as the offset of all rows.")
    kept: list[Array] = []
    while not kept or sum(map(len, kept)) < rows:
        if sum(map(len, kept)) + 10 < _RAREST * _TRIES * len(kept):
            raise InputError(f"The label {label:g} has a chance below {_RAREST}. label= is for classes and counts.")
        x, y = joint(model, _TRIES, offset, random)
        kept.append(x[y == label])
    return np.concatenate(kept)[:rows], np.full(rows, label)
