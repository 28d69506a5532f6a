"""The kind `model`: whatever maps rows of numbers to the scores from which a classifier decides.

There are two sorts. A `DifferentiableModel` has parameters that Karush's training loop descends. A
`SelfFittingModel`, such as boosted trees, has a fitting procedure of its own and needs no framework.

Both give logits. With two classes that is one score for each row, and a decision is positive above 0. With more it
is one score for each class, and the highest wins.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.module import Module
from karush.core.storage import Saveable


class DifferentiableModel(Module, ABC):
    """A scoring model that is trained by gradient descent, written once against `ops`.

    A subclass declares its parameters as any `Module` does, and writes `__call__`.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> class Linear(DifferentiableModel):
        ...     def __init__(self, inputs):
        ...         self.inputs = inputs
        ...         self.add_parameter("slopes", np.ones(inputs))
        ...
        ...     def __call__(self, x):
        ...         return ops.matmul(x, self.read("slopes", x))
        >>> Linear(2)(np.array([[1.0, 2.0]])).tolist()
        [3.0]
    """

    input_dtype: str | None = None
    """The dtype in which a fit hands it rows. By default, that of its parameters."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """The logits of each row, which depend on no other row.

        Args:
            x: The features, (n, ...).

        Returns:
            For two classes (n,), (n, 1) or (n, 2), and for k classes (n, k).
        """

    def prepare(self, x: Array, y: Array | None = None) -> object:
        """Take sizes and scales from the data. A fit calls this once, before it trains, and ignores the result.

        Args:
            x: The labelled training rows, or a sample of very many, (n, ...).
            y: Their classes, as integers from 0, (n,).
        """
        return None


@runtime_checkable
class SupportsLoss(Protocol):
    """A model with a loss of its own, which the objective `rates.model_loss()` minimises.

    It is a protocol so that a `torch.nn.Module` or a Keras model can meet it too.
    """

    def loss(self, x: Tensor, y: Tensor, *, weights: Tensor = None) -> Tensor:
        """The mean loss on a batch. `weights`, (n,), is passed only where the rows' weights differ."""


class SelfFittingModel(Saveable):
    """A scoring model that fits itself on NumPy rows, as boosted trees do.

    An instance holds settings. Each `fit_` method leaves it as it is and returns a new, fitted instance, so that one
    model can be fitted on many folds and targets. The same arguments give the same fit. A fitted instance goes into
    a model file through `to_record` and `from_record`, as numbers, text and arrays.
    """

    takes_gaps: ClassVar[bool] = False
    """Whether x may hold NaN."""

    @property
    def title(self) -> str:
        """What a report calls it."""
        return type(self).__name__

    @abstractmethod
    def fit_classifier(self, x: Array, labels: Array, *, classes: int, weights: Array, seed: int) -> Self:
        """A copy whose scores estimate the log-odds of class 1, or each class's log-probability up to a constant.

        Args:
            x: The features, (n, columns).
            labels: Integers from 0 to `classes` - 1, (n,). A class may have no row.
            classes: How many classes there are, at least 2.
            weights: How much each row matters, above 0, (n,). Each row is one independent observation.
            seed: The source of all randomness.
        """

    @abstractmethod
    def fit_regressor(self, x: Array, targets: Array, *, weights: Array, seed: int) -> Self:
        """A copy whose scores estimate the mean of the real `targets`, (n,). The rest is as in `fit_classifier`."""

    @abstractmethod
    def scores(self, x: Array) -> Array:
        """Finite scores for the rows (n, columns): (n,), or (n, k) from a classifier of k > 2 classes.

        A row's scores depend on no other row.
        """

    def contributions(self, x: Array) -> Array:
        """What each column adds to each score, and last an intercept. They sum to `scores(x)` along the last axis.

        Returns:
            (n, columns + 1), or (n, k, columns + 1) from a classifier of k > 2 classes.

        Raises:
            InputError: If the model cannot attribute its scores, which is the default.
        """
        raise InputError(f"{type(self).__name__} cannot say what each column contributes to its scores.")

    def for_codes(self, categorical: Sequence[int]) -> Self | None:
        """A copy for tables with gaps whose columns at `categorical` hold codes, or None if it needs one-hot inputs."""
        return None

    def fold_fitter(self, x: Array, folds: Array) -> "FoldFitter | None":
        """What fits all folds of the rows x at once, or None if each is to be fitted by itself. `folds` is (n,)."""
        return None

    def quicker(self) -> Self:
        """A copy that gives up a little accuracy for speed. A large fit that promises nothing of new data uses it."""
        return self

    def auxiliary_models(self) -> Sequence["SelfFittingModel"]:
        """What estimates the groups and amounts that a constraint needs. The best on held-out rows is used."""
        return [self]


class FoldFitter(ABC):
    """Fits a model for each fold of one table, on the rows of the other folds, for one target after another.

    The fits may share what needs no target, such as bins. They may also tune a number or two, such as when to stop, on
    all held-out rows together. More than that would flatter the held-out scores.
    """

    @abstractmethod
    def fit_classifiers(
        self, rows: Array, labels: Array, *, classes: int, weights: Array, seed: int
    ) -> Iterable[SelfFittingModel]:
        """The fitted models, by rising fold. The arguments are as in `SelfFittingModel.fit_classifier`.

        Only the `rows` at these rising positions count, and every fold has some. The other arrays cover all rows.
        A generator saves time, because a model that loses a comparison is asked only for its first folds.
        """

    @abstractmethod
    def fit_regressors(self, rows: Array, targets: Array, *, weights: Array, seed: int) -> Iterable[SelfFittingModel]:
        """The same for `SelfFittingModel.fit_regressor`."""


class ForeignModel(SelfFittingModel):
    """An adapter for another library's classifier, which takes rows in a form of its own, such as a data frame.

    Its `fit_classifier` and `scores` get x as the user gave it, and its `auxiliary_models` get `as_numbers(x)`. New
    rows are scored by one fit on all rows, and not by the mean of the folds' fits.
    """

    @abstractmethod
    def as_numbers(self, x: Any) -> Array:
        """The rows as a table of numbers, (n, columns), with NaN for a gap."""

    @property
    def is_frozen(self) -> bool:
        """Whether it was trained before, on rows that Karush never saw, and a fit leaves it as it is."""
        return False
