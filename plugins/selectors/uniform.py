"""An even random mixture of the candidates, which are the models that a fit passed through."""

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.selector import Candidates, CandidateSelector


@attrs.frozen
class Uniform(CandidateSelector):
    """The mixture that the theory of no-regret play is about. Its predictions cost every snapshot."""

    def select(self, candidates: Candidates) -> Array:
        return np.full(len(candidates), 1 / len(candidates))
