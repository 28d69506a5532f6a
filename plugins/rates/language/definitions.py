"""The built-in rates, each as ratios of the cells of a confusion matrix. `registry.toml` gives them their names.

`Ratio(a, b)` is the sum of a over the rows, divided by the sum of b, which is 1 for each row by default. Both are
weights on the cells: `cells.tp` is 1 for a true positive and 0 elsewhere, and `cells.label`, `cells.decision` and
`cells.baseline` hold each cell's classes. The baseline is the decision of an earlier classifier.
"""

import math

import attrs

from karush.core.errors import InputError, check_positive
from karush.core.rate import Confusion, Rate, Ratio


class Error(Rate):
    has_positive_class = False

    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(1 - cells.correct)]


class OverallAccuracy(Rate):
    has_positive_class = False

    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.correct)]


class BalancedAccuracy(Rate):
    """The mean of the classes' recalls."""

    has_positive_class = False

    def ratios(self, cells: Confusion) -> list[Ratio]:
        recalls = []
        for position in range(cells.classes):
            has_label = cells.label == position
            is_found = has_label & (cells.decision == position)
            recalls.append(Ratio(is_found, has_label, factor=1 / cells.classes))
        return recalls


class Recall(Rate):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.tp, cells.tp + cells.fn)]


class FalseNegativeRate(Rate):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.fn, cells.tp + cells.fn)]


class FalsePositiveRate(Rate):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.fp, cells.fp + cells.tn)]


class TrueNegativeRate(Rate):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.tn, cells.fp + cells.tn)]


class Specificity(TrueNegativeRate):
    """The true negative rate, by its name in medicine."""


class PositiveRate(Rate):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.predicted_positive)]


class SelectionRate(PositiveRate):
    """The positive rate, by its name in employment law."""


class Precision(Rate):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.tp, cells.tp + cells.fp)]


class NegativePredictiveValue(Rate):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.tn, cells.tn + cells.fn)]


_MAX_BETA = 1e150
"""Its square must be a finite float."""


def _beta(value: float) -> float:
    check_positive("beta", value)
    if value > _MAX_BETA:
        raise InputError(f"beta may be at most {_MAX_BETA:g}, but got {value!r}.")
    return float(value)


@attrs.frozen
class FScore(Rate):
    """The harmonic mean of precision and recall, in which recall counts `beta` squared times as much."""

    beta: float = attrs.field(default=1.0, converter=_beta)

    def ratios(self, cells: Confusion) -> list[Ratio]:
        recall_weight = self.beta**2
        return [Ratio(cells.tp, (recall_weight * cells.positive + cells.predicted_positive) / (1 + recall_weight))]


class F1(Rate):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return FScore(1.0).ratios(cells)


def _price(value: float | str) -> float | str:
    if not isinstance(value, str):
        check_positive("A cost that is not a column's name", value, or_zero=True)
    return value


@attrs.frozen
class Cost(Rate):
    """The mean cost of a row. Each kind of mistake costs a number, or the row's entry in a column."""

    fp: float | str = attrs.field(default=0, converter=_price)
    fn: float | str = attrs.field(default=0, converter=_price)
    bounds = (0.0, math.inf)

    def __attrs_post_init__(self) -> None:
        if self.fp == 0 and self.fn == 0:
            raise InputError("cost needs fp= or fn=, each as a number or the name of a column.")

    def amount_columns(self) -> list[str]:
        return [price for price in (self.fp, self.fn) if isinstance(price, str)]

    def ratios(self, cells: Confusion) -> list[Ratio]:
        ratios = []
        for mistakes, price in ((cells.fp, self.fp), (cells.fn, self.fn)):
            if isinstance(price, str):
                ratios.append(Ratio(mistakes, amount=price))
            elif price > 0:
                ratios.append(Ratio(mistakes, factor=price))
        return ratios


@attrs.frozen
class _AgainstBaseline(Rate):
    """A rate that compares the decisions with those in the column `baseline`."""

    baseline: str
    has_positive_class = False

    def baseline_column(self) -> str:
        return self.baseline


class Churn(_AgainstBaseline):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio(cells.decision != cells.baseline)]


class Wins(_AgainstBaseline):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio((cells.decision == cells.label) & (cells.baseline != cells.label))]


class Losses(_AgainstBaseline):
    def ratios(self, cells: Confusion) -> list[Ratio]:
        return [Ratio((cells.decision != cells.label) & (cells.baseline == cells.label))]
