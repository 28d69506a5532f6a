"""Draws from a DIGLM. Labels are drawn in the latent space, so only the rows that are kept go through the flow."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.glm import GLM
from karush.plugins.flows.table_model import Encoding, TableModel
from karush.plugins.models.diglm.head import Head
from karush.plugins.models.inputs import BLOCK_ROWS, in_blocks, labels

_RAREST = 1e-5
"""The least chance of a label for which rows can be drawn."""


@attrs.frozen(eq=False)
class Sampler:
    model: TableModel
    head: Head
    family: GLM
    dtype: str
    random: np.random.Generator

    def joint(self, rows: int, offset: Array | None) -> tuple[Array, Array]:
        def draw(block: Array, known: Array | None) -> tuple[Array, Array]:
            latent, y = self._draw(len(block), known)
            return self.model.decode(latent.z, latent.given), y

        x, y = in_blocks(draw, np.zeros(rows), offset)
        return x, y

    def given(self, label: float, rows: int, offset: Array | None) -> tuple[Array, Array]:
        """By rejection, which is exact for a label that has a chance of its own."""
        label = float(labels([label], 1, self.family)[0])
        if offset is not None and (offset != offset[:1]).any():
            raise InputError("Samples for one label take one offset for all rows.")
        offset = None if offset is None else np.resize(offset, (BLOCK_ROWS, *offset.shape[1:]))
        kept: list[tuple[Array, Array]] = []
        found = 0
        while found < rows or not kept:
            latent, y = self._draw(BLOCK_ROWS, offset)
            kept.append((latent.z[y == label], latent.given[y == label]))
            found += len(kept[-1][0])
            if (found + 10) < _RAREST * BLOCK_ROWS * len(kept):
                raise InputError(f"The label {label:g} has a chance below {_RAREST}. label= is for classes and counts.")
        z, given = (np.concatenate(parts)[:rows] for parts in zip(*kept, strict=True))
        return in_blocks(lambda *block: [self.model.decode(*block)], z, given)[0], np.full(rows, label)

    def _draw(self, rows: int, offset: Array | None) -> tuple[Encoding, Array]:
        latent = self.model.draw(np.zeros((rows, 0), self.dtype), self.random)
        return latent, self.family.sample(self.head(latent, offset, np.zeros(0)), self.random)
