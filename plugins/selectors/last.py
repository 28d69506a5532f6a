"""The last candidate."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import Candidates, CandidateSelector


@attrs.frozen
class Last(CandidateSelector):
    """Where training ended. The game may oscillate, so this is often not feasible."""

    def select(self, candidates: Candidates) -> Array:
        return np.eye(1, len(candidates), len(candidates) - 1).ravel()
