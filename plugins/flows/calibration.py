"""A threshold on the density that has a known false-alarm rate."""

from numbers import Real
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError


@attrs.frozen(eq=False)
class Calibration:
    """The sorted log-densities of rows that the fit did not train on, and their frequency weights.

    A row's conformal p-value is the share of those rows, and itself, that score no higher than it does. For a
    fresh row from the same source, it is at most a with a chance of at most a.
    """

    scores: Array
    weights: Array

    @classmethod
    def of(cls, scores: Array, weights: Array) -> Self:
        order = np.argsort(scores)
        return cls(scores[order], weights[order] / weights.mean())

    def p_values(self, scores: Array) -> Array:
        below = np.r_[0, np.cumsum(self.weights)][np.searchsorted(self.scores, scores, side="right")]
        p_values: Array = (1 + below) / (1 + len(self.scores))
        return p_values

    def check(self, false_alarm_rate: float) -> None:
        if not isinstance(false_alarm_rate, Real) or not 0 < false_alarm_rate < 1:
            raise InputError(f"false_alarm_rate must lie between 0 and 1, but got {false_alarm_rate!r}.")
        if false_alarm_rate < 1 / (1 + len(self.scores)):
            raise InputError(
                f"A false-alarm rate of {false_alarm_rate} needs {int(np.ceil(1 / false_alarm_rate)) - 1} held-out "
                f"rows, and there are {len(self.scores)}. Give more as validation=, or to calibrate."
            )
