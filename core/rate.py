"""The base class of rates: ratios of weighted counts of the cells of a confusion matrix.

Recall, precision and F-beta are all linear-fractional in the confusion matrix. That is all that Karush needs to know
of a rate in order to slice it by group, train on it and put confidence bounds on it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from karush.core.arrays import Array


@attrs.frozen
class Confusion:
    """Every cell of a confusion matrix, as arrays that broadcast against each other.

    `label`, `decision` and `baseline` hold positions among the classes. The other arrays are indicators, which hold
    1.0 in the cells that they name and 0.0 elsewhere, so that they can be added, multiplied and scaled.

    Args:
        classes: The number of classes.
        positive_class: The position of the class that counts as positive, against all others.

    Example:
        >>> from karush import rates
        >>> cells = rates.Confusion(classes=2)
        >>> (cells.fp + 5 * cells.fn).tolist()  # A row for each label, and a column for each decision.
        [[0.0, 1.0], [5.0, 0.0]]
    """

    classes: int
    positive_class: int = 1

    @property
    def label(self) -> Array:
        """The true class, of shape (classes, 1)."""
        return np.arange(self.classes).reshape(-1, 1)

    @property
    def decision(self) -> Array:
        """The class that the classifier chose, of shape (1, classes)."""
        return np.arange(self.classes).reshape(1, -1)

    @property
    def baseline(self) -> Array:
        """The class in the rate's `baseline` column, of shape (classes, 1, 1)."""
        return np.arange(self.classes).reshape(-1, 1, 1)

    @property
    def correct(self) -> Array:
        """The decision is the label."""
        return np.where(self.label == self.decision, 1.0, 0.0)

    @property
    def positive(self) -> Array:
        """The label is the positive class."""
        return np.where(self.label == self.positive_class, 1.0, 0.0)

    @property
    def predicted_positive(self) -> Array:
        """The decision is the positive class."""
        return np.where(self.decision == self.positive_class, 1.0, 0.0)

    @property
    def tp(self) -> Array:
        """True positives."""
        return self.positive * self.predicted_positive

    @property
    def fn(self) -> Array:
        """False negatives."""
        return np.asarray(self.positive - self.tp)

    @property
    def fp(self) -> Array:
        """False positives."""
        return np.asarray(self.predicted_positive - self.tp)

    @property
    def tn(self) -> Array:
        """True negatives."""
        return np.asarray(1 - self.positive - self.fp)


@attrs.frozen(eq=False)
class Ratio:
    """`factor` * sum(numerator * counts) / sum(denominator * counts), over the cells. 0 / 0 counts as 0.

    Args:
        numerator: What a row in each cell adds to the numerator. It is 0 wherever the denominator is.
        denominator: What a row in each cell adds to the denominator, which is never negative. 1 counts every row.
        factor: The ratio's weight, in a rate that is a sum of several.
        amount: A numeric column, such as a price, that multiplies what each row adds to the numerator.

    Example:
        >>> from karush import rates
        >>> cells = rates.Confusion(classes=2)
        >>> rates.Ratio(cells.tp, cells.tp + cells.fn).denominator.tolist()
        [[0.0, 0.0], [1.0, 1.0]]
    """

    numerator: Array | float
    denominator: Array | float = 1.0
    factor: float = 1.0
    amount: str | None = None


class Rate(ABC):
    """A kind of rate. A subclass writes `ratios`, and is registered under the kind "rate".

    Its constructor's arguments are the rate's own options. Each must be a number, text, a boolean or a tuple of
    those, and be kept in an attribute of the same name, because a rate is saved as the text that builds it.

    Example:
        >>> import karush as ks
        >>> from karush import rates
        >>> class FalseDiscoveryRate(rates.Rate):
        ...     def ratios(self, cells):
        ...         return [rates.Ratio(cells.fp, cells.fp + cells.tp)]
        >>> ks.register(ks.Spec("rate", "fdr", FalseDiscoveryRate))
        >>> rates.parse("fdr(by='sex') <= 0.2")
        fdr(by='sex') <= 0.2
    """

    has_positive_class: ClassVar[bool] = True
    """Whether it sets one class against the rest. If so, it takes `label=` and `per_class=`."""

    bounds: ClassVar[tuple[float, float]] = (0.0, 1.0)
    """The least and the most that it can be. Either may be infinite."""

    @abstractmethod
    def ratios(self, cells: Confusion) -> Sequence[Ratio]:
        """The ratios whose sum is the rate. Most rates have one."""

    def baseline_column(self) -> str | None:
        """The column of earlier decisions that `cells.baseline` stands for, if the rate uses one."""
        return None

    def amount_columns(self) -> Sequence[str]:
        """The numeric columns that its ratios name as their `amount`."""
        return ()
