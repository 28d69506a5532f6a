"""The `GLM` interface: a response family with its link."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np

from karush.core.arrays import Array, Tensor
from karush.core.module import Module


class LikelihoodTerms(Protocol):
    """What iteratively reweighted least squares (IRLS) needs of a family, on NumPy arrays."""

    def start(self, y: Array) -> Array:
        """A rough linear predictor for each row, from its label."""

    def unit_deviance(self, eta: Array, y: Array) -> Array:
        """-2 log-likelihood for each row at a scale of 1, up to a term in y alone."""

    def score(self, eta: Array, y: Array) -> Array:
        """The slope of -`unit_deviance` / 2 in `eta`."""

    def working(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """The `score`, and the information, which is the row's weight in IRLS."""


class GLM(Module, ABC):
    """A distribution of the label y given a linear predictor eta.

    Each method takes `eta` of the shape (n,), or (n, outputs) if `outputs` is set. Write `mean`, `variance` and
    `log_likelihood` with `karush.ops`. A parameter from `add_parameter` is fitted with the coefficients.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> class Exponential(GLM):
        ...     def mean(self, eta):
        ...         return ops.exp(eta)
        ...     def variance(self, eta):
        ...         return ops.exp(2 * eta)
        ...     def log_likelihood(self, eta, y):
        ...         return -eta - y * ops.exp(-eta)
        ...     def sample(self, eta, random):
        ...         return random.exponential(np.exp(eta))
        >>> Exponential().log_likelihood(np.zeros(1), np.array([2.0])).tolist()
        [-2.0]
    """

    outputs: int | None = None
    """The number of linear predictors for each row, where there are several, as for classes."""
    is_distributional: bool = False
    """Whether only the first of the `outputs` sets the mean, which is then (n,). The others set spread and shape."""
    label_columns: int = 1
    """The most columns that a label may have."""
    support: str = "values that the family accepts"
    """The valid labels, in words for an error message."""

    @abstractmethod
    def mean(self, eta: Tensor) -> Tensor:
        """E[y | eta] for each row."""

    @abstractmethod
    def variance(self, eta: Tensor) -> Tensor:
        """Var[y | eta] for each row."""

    @abstractmethod
    def log_likelihood(self, eta: Tensor, y: Tensor) -> Tensor:
        """log p(y | eta) for each row, with every constant: (n,)."""

    @abstractmethod
    def sample(self, eta: Array, random: np.random.Generator) -> Array:
        """A label for each row, drawn with `random` alone: (n,)."""

    def valid(self, y: Array) -> Array:
        """Which labels lie in the family's support: (n,)."""
        return np.asarray(np.isfinite(y))

    def prepare(self, y: Array) -> None:
        """Set whatever is taken from the training labels, such as the number of classes."""

    def most_likely(self, eta: Array) -> Array | None:
        """The most probable class for each row, (n,), or None for a family whose labels are not classes."""
        return None

    def distribution(self, eta: Array) -> Any:
        """The labels' frozen distribution, with `cdf`, `ppf`, `mean` and `var` as in `scipy.stats`.

        With the default of None, quantiles come from draws.
        """
        return None

    @property
    def name(self) -> str:
        """What a description calls the family."""
        return type(self).__name__

    @property
    def awaits_labels(self) -> bool:
        """Whether `outputs` is unknown until `prepare` has seen the labels."""
        return False

    @property
    def output_names(self) -> tuple[str, ...]:
        """What a summary calls each of the `outputs`."""
        return tuple(map(str, range(self.outputs or 0)))

    @property
    def summary_title(self) -> str:
        """What a summary calls the model."""
        return f"{self.name} GLM"

    def closed_forms(self) -> LikelihoodTerms | None:
        """Exact terms for IRLS. Without them, these are worked out numerically from the methods above."""
        return None
