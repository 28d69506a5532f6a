"""A threshold on the density that has a known false-alarm rate."""

from collections.abc import Callable
from numbers import Real
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.storage import Record
from karush.toolkit.data import Dataset, to_float64


@attrs.frozen(eq=False)
class Calibration:
    """The sorted log-densities of rows that the fit did not train on, and their frequency weights.

    A row's conformal p-value is the share of those rows, and itself, that score no higher than it does. For a
    fresh row from the same source, it is at most a with a chance of at most a.
    """

    scores: Array
    weights: Array

    @classmethod
    def of(cls, scores: Array, dataset: Dataset) -> Self:
        weights = np.asarray(dataset.total_weights)
        order = np.argsort(scores)
        order = order[weights[order] > 0]
        return cls(scores[order], weights[order] / weights[order].mean())

    def to_record(self) -> Record:
        return attrs.asdict(self)

    def p_values(self, scores: Array) -> Array:
        below = np.r_[0, np.cumsum(self.weights)][np.searchsorted(self.scores, scores, side="right")]
        p_values: Array = (1 + below) / (1 + len(self.scores))
        return p_values


def outliers(calibration: Calibration | None, log_prob: Callable[[Array], Array], x: Tensor, rate: float) -> Array:
    """Which rows have a p-value of at most `rate`, or a cell that is not finite."""
    if calibration is None:
        raise InputError("is_outlier needs held-out rows. Fit with some as validation=, or pass some to calibrate.")
    if not isinstance(rate, Real) or not 0 < rate < 1:
        raise InputError(f"false_alarm_rate must lie between 0 and 1, but got {rate!r}.")
    if rate < 1 / (1 + len(calibration.scores)):
        raise InputError(
            f"A false-alarm rate of {rate} needs {int(np.ceil(1 / rate)) - 1} held-out rows, and there are "
            f"{len(calibration.scores)}. Give more as validation=, or to calibrate."
        )
    values = to_float64(x)
    broken: Array = ~np.isfinite(values).all(1)
    with np.errstate(all="ignore"):
        scores = log_prob(np.where(broken[:, None], 0, values))
    flagged: Array = broken | ~np.isfinite(scores) | (calibration.p_values(scores) <= rate)
    return flagged
