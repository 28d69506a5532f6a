"""Asks a rate for its ratios, checks them, and works out their properties, so that no rate has to declare those.

A rate is a sum of ratios. In each, a row adds a weight to the numerator and one to the denominator, by its place in the
confusion matrix: (an earlier classifier's decision, which is the baseline; its label; its decision). For recall, the
numerator is 1 where the label and the decision are positive, and the denominator is 1 wherever the label is.
"""

import math
from functools import cached_property

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.rate import Confusion, Rate, Ratio

_BASELINE, _LABEL, _DECISION = range(3)


@attrs.frozen(eq=False, slots=False)
class RatioWeights:
    """A checked `Ratio`. Both arrays have the shape (baselines, labels, decisions), where the first two may be 1."""

    numerator: Array
    denominator: Array
    factor: float
    amount: str | None

    @cached_property
    def needs_labels(self) -> bool:
        return _depends_on(self.numerator, _LABEL) or _depends_on(self.denominator, _LABEL)

    @cached_property
    def denominator_varies(self) -> bool:
        """Whether the denominator depends on the decisions, as that of precision does."""
        return _depends_on(self.denominator, _DECISION)

    @cached_property
    def outcomes(self) -> Array:
        """The distinct pairs that one row can add to the numerator and the denominator, of shape (pairs, 2)."""
        is_counted = self.denominator > 0
        # As complex numbers, pairs are sorted in one quick pass.
        pairs = np.unique(self.numerator[is_counted] + 1j * self.denominator[is_counted])
        return np.column_stack([pairs.real, pairs.imag])

    @cached_property
    def is_proportion(self) -> bool:
        """Whether it is the share of successes among trials, so that its numerator is binomial."""
        return self.amount is None and self.outcomes.tolist() == [[0, 1], [1, 1]]

    def at(self, baselines: Array | int, labels: Array) -> tuple[Array, Array]:
        """The numerator and the denominator for cells with these baselines and labels, each (cells, decisions)."""
        baseline_count, label_count, _ = self.numerator.shape
        # An axis of length 1 is the same everywhere, and the remainder picks its one entry.
        index = baselines % baseline_count, labels % label_count
        return self.numerator[index], self.denominator[index]


def evaluate_ratios(name: str, rate: Rate, cells: Confusion) -> list[RatioWeights]:
    """The ratios of the rate that is registered as `name`."""
    ratios = rate.ratios(cells)
    if not isinstance(ratios, list | tuple) or not ratios or not all(isinstance(each, Ratio) for each in ratios):
        raise InputError(f"The rate {name!r} must give a list of rates.Ratio, but gave {ratios!r:.200}.")
    return [_check(name, rate, ratio, cells.classes) for ratio in ratios]


def _check(name: str, rate: Rate, ratio: Ratio, classes: int) -> RatioWeights:
    def require(is_kept: object, promise: str) -> None:
        if not is_kept:
            raise InputError(f"In each ratio of the rate {name!r}, {promise}.")

    arrays = [np.asarray(each, float) for each in (ratio.numerator, ratio.denominator)]
    fits = all(each.ndim <= 3 and set(each.shape) <= {1, classes} for each in arrays)
    require(fits, f"the numerator and denominator must broadcast against the cells of {classes} classes")
    numerator, denominator, _ = np.broadcast_arrays(*arrays, np.zeros((1, 1, classes)))
    require(all(np.isfinite(each).all() for each in arrays) and math.isfinite(ratio.factor), "numbers must be finite")
    require((denominator >= 0).all() and denominator.any(), "the denominator must count some cells, and none below 0")
    require(not numerator[denominator == 0].any(), "the numerator must be 0 wherever the denominator is")
    uses_baseline = _depends_on(numerator, _BASELINE) or _depends_on(denominator, _BASELINE)
    require(rate.baseline_column() is not None or not uses_baseline, "cells.baseline needs a baseline_column")
    require(ratio.amount in (None, *rate.amount_columns()), "the amount must be among the amount_columns")
    return RatioWeights(numerator, denominator, float(ratio.factor), ratio.amount)


def _depends_on(weights: Array, axis: int) -> bool:
    return weights.shape[axis] > 1 and bool((weights != weights.take([0], axis)).any())
