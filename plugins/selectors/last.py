"""Chooses the last of the candidates, which are the models that a fit passed through."""

import attrs

from karush.core.arrays import Array
from karush.core.selector import Candidates, CandidateSelector


@attrs.frozen
class Last(CandidateSelector):
    """Where training ended. The model and the multipliers may oscillate, so this is often not feasible."""

    picks_one = True

    def select(self, candidates: Candidates) -> Array:
        return candidates.only(len(candidates) - 1)
