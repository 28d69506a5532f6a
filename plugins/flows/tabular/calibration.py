"""Outlier detection by a threshold on the density that has a known false-alarm rate.

It is split conformal prediction with log p(x) as the score: see Bates, Candès, Lei, Romano and Sesia, "Testing for
outliers with conformal p-values" (2023).
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import Self

import attrs
import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.plugins.flows.tabular.table_model import TableModel
from karush.toolkit.data import Dataset, map_in_blocks, to_float64

_MAX_THRESHOLDS_FROM_COUNTS = 100_000
_TIE_TOLERANCE = 1e-6
"""Log-densities that are closer than this differ by rounding alone."""
_MAX_SCORE = 1e30


@attrs.frozen(eq=False)
class Calibration:
    """A sorted threshold in `scores` for each row that the fit did not train on, and their `weights`, of mean 1.

    A row's p-value is the share of those rows, and itself, whose threshold is no higher than its log-density. For a
    fresh row from the same source, it is at most a with a probability of at most a.
    """

    scores: Array
    weights: Array
    is_unit_free: bool = False
    """Whether the log-densities include `TableModel.log_units`. Those of format version 1 do not."""

    @classmethod
    def of(cls, log_probs: Array, dataset: Dataset, model: TableModel) -> Self:
        """From the log-densities of the rows in `dataset`, whose columns are those of `model`."""
        (log_units,) = map_in_blocks(lambda block: [model.log_units(block)], dataset.x)
        return cls.from_scores(log_probs + log_units, dataset)

    @classmethod
    def from_scores(cls, scores: Array, dataset: Dataset) -> Self:
        """From the log-densities of the rows in `dataset`, without their units."""
        rows = dataset.drop_weightless()
        count = min(int(rows.row_count), max(len(rows), _MAX_THRESHOLDS_FROM_COUNTS))
        return cls.from_weighted(scores, np.asarray(dataset.total_weights), count, is_unit_free=True)

    @classmethod
    def from_weighted(cls, log_probs: Array, weights: Array, count: int, is_unit_free: bool) -> Self:
        """With `count` thresholds of equal weight, so that no row's weight is kept."""
        order = np.argsort(log_probs)
        # Negative weights can make the sum fall.
        cumulative = np.minimum(np.maximum.accumulate(np.cumsum(weights[order])), weights.sum())
        quantiles = log_probs[order][np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])]
        return cls(_thresholds_below(quantiles), np.ones(count), is_unit_free)

    def can_test(self, rate: float) -> bool:
        """Whether there are enough rows for a p-value as small as this false-alarm rate."""
        return rate >= 1 / (1 + len(self.scores))

    def p_values(self, log_probs: Array) -> Array:
        weight_below = np.r_[0, np.cumsum(self.weights)][np.searchsorted(self.scores, log_probs, side="right")]
        return np.asarray((1 + weight_below) / (1 + len(self.scores)))


def outliers(
    calibration: Calibration | None,
    log_prob: Callable[[Array], Array],
    x: Tensor,
    rate: float,
    model: TableModel | None = None,
) -> Array:
    """Which rows of `x` have a p-value of at most `rate`, or a cell that is not finite."""
    calibration = check_false_alarm_rate(calibration, rate)
    values = to_float64(x)
    is_broken = ~np.isfinite(values).all(1)
    values = np.where(is_broken[:, None], 0, values)
    with np.errstate(all="ignore"):
        log_probs = log_prob(values)
    if model and calibration.is_unit_free:
        log_probs = log_probs + model.log_units(values)
    return np.asarray(is_broken | ~np.isfinite(log_probs) | (calibration.p_values(log_probs) <= rate))


def check_false_alarm_rate(calibration: Calibration | None, rate: float) -> Calibration:
    """The calibration, if it has enough rows to test at this rate."""
    if calibration is None:
        raise InputError("is_outlier needs held-out rows. Fit with some as validation=, or pass some to calibrate.")
    if not isinstance(rate, Real) or not 0 < rate < 1:
        raise InputError(f"false_alarm_rate must lie between 0 and 1, but got {rate!r}.")
    if not calibration.can_test(rate):
        raise InputError(
            f"A false-alarm rate of {rate} needs {math.ceil(1 / rate) - 1} held-out rows, and there are "
            f"{len(calibration.scores)}. Give more as validation=, or to calibrate."
        )
    return calibration


def _thresholds_below(scores: Array) -> Array:
    """For each of the sorted scores, a round number in the middle of the gap below it.

    A stored score would confirm that a given row was in the data. These keep every row's rank, and can only raise the
    p-value of another.
    """
    scores = np.clip(np.nan_to_num(scores, nan=-_MAX_SCORE), -_MAX_SCORE, _MAX_SCORE)
    # The numbers are round as seen from here, so that they move with the columns' units.
    origin = scores[len(scores) // 4 : len(scores) - len(scores) // 4].mean()
    gaps = np.diff(scores, prepend=-np.inf)
    begins_tie = gaps > _TIE_TOLERANCE
    gaps = gaps[begins_tie]
    gaps[0] = gaps[1] if len(gaps) > 1 else 1.0
    spacing = np.exp2(np.floor(np.log2(gaps / 2)))
    thresholds = origin + spacing * np.floor((scores[begins_tie] - gaps / 4 - origin) / spacing)
    return np.asarray(thresholds[np.cumsum(begins_tie) - 1])
