"""The best single candidate."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE, Candidates, CandidateSelector


@attrs.frozen
class Best(CandidateSelector):
    """The feasible candidate with the lowest objective, or else the one with the least violation.

    On held-out rows and with no constraints, this is early stopping.
    """

    def select(self, candidates: Candidates) -> Array:
        worst = candidates.violations.max(axis=1, initial=TOLERANCE)
        weights = np.zeros(len(candidates))
        weights[np.lexsort((candidates.objectives, worst))[0]] = 1
        return weights
