"""The best random mixture of the candidates, which are the models that a fit passed through.

It is the linear program: minimise w · objectives, subject to w · violations <= 0, over weights w on the simplex.
"""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import Candidates, CandidateSelector
from karush.plugins.selectors.best import Best
from karush.toolkit.selection import best_mixture


@attrs.frozen
class Shrink(CandidateSelector):
    """Minimises the mixture's objective subject to its constraints (Cotter, Jiang and Sridharan, 2019).

    The answer is a vertex, so it mixes at most m + 1 candidates for m constraints, where each term of a maximum
    counts as one. If no mixture is feasible, it minimises the largest violation first and the objective second.
    """

    takes_variants = True

    def select(self, candidates: Candidates) -> Array:
        start = Best().select(candidates)
        one_simplex = np.zeros(len(candidates), int)
        return best_mixture(candidates.linearize, candidates.mix, start, one_simplex)
