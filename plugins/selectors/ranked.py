"""Chooses one of the models that a fit passed through, by the rule of Cotter, Jiang and Sridharan (2019)."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE, Candidates, CandidateSelector


@attrs.frozen
class Ranked(CandidateSelector):
    """The candidate whose worse rank, by objective or by largest violation, is best. The objective breaks ties.

    It can pick an infeasible candidate when a feasible one exists.
    """

    picks_one = True

    def select(self, candidates: Candidates) -> Array:
        worst = candidates.violations.max(axis=1, initial=TOLERANCE)
        rank = np.maximum(_ranks(candidates.objectives), _ranks(worst))
        # The last key counts most.
        order = np.lexsort((worst, candidates.objectives, rank))
        return candidates.only(order[0])


def _ranks(values: Array) -> Array:
    """Equal values share the lowest rank."""
    return np.searchsorted(np.sort(values), values)
