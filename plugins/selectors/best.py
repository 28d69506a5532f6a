"""Chooses the best of the candidates, which are the models that a fit passed through."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE, Candidates, CandidateSelector


@attrs.frozen
class Best(CandidateSelector):
    """The feasible candidate with the lowest objective, or else the one with the least violation.

    Of equals, it takes the one that leaves the most room. On held-out rows and with no constraints, this is early
    stopping.
    """

    takes_variants = True
    picks_one = True

    def select(self, candidates: Candidates) -> Array:
        worst = candidates.violations.max(axis=1, initial=-np.inf)
        # All feasible candidates tie here, so their objectives decide.
        infeasibility = np.maximum(worst, TOLERANCE)
        # The last key counts most.
        order = np.lexsort((worst, candidates.objectives, infeasibility))
        return candidates.only(order[0])
