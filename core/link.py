"""The `Link` interface: what ties a GLM's mean to its linear predictor."""

from abc import ABC, abstractmethod

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor

MIN_MEAN = 1e-30
"""A mean is raised to this before its logarithm is taken, so that values and derivatives stay finite."""


class Link(ABC):
    """A monotone function g with eta = g(mean). Every method acts on each entry of an array by itself.

    Write the three abstract methods. Override the two logarithms where the mean can round to 0 or 1.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> class Softplus(Link):
        ...     def to_predictor(self, mean):
        ...         return np.log(np.expm1(mean))
        ...     def to_mean(self, eta):
        ...         return ops.softplus(eta)
        ...     def slope(self, eta, mean):
        ...         return -np.expm1(-mean)
        >>> Softplus().to_mean(np.zeros(1)).round(3).tolist()
        [0.693]
    """

    symmetric = False
    """Whether the mean at -eta is 1 minus that at eta, as for the logit."""

    @abstractmethod
    def to_predictor(self, mean: Array) -> Array:
        """g, in NumPy."""

    @abstractmethod
    def to_mean(self, eta: Tensor) -> Tensor:
        """The inverse of g, in `karush.ops`."""

    @abstractmethod
    def slope(self, eta: Array, mean: Array) -> Tensor:
        """d mean / d eta, in NumPy, from whichever of the two is easier."""

    def log_mean(self, eta: Tensor) -> Tensor:
        """log(mean), in `karush.ops`."""
        return ops.log(ops.clip(self.to_mean(eta), MIN_MEAN))

    def log_complement(self, eta: Tensor) -> Tensor:
        """log(1 - mean), in `karush.ops`."""
        if self.symmetric:
            return self.log_mean(-eta)
        return ops.log(ops.clip(1 - self.to_mean(eta), MIN_MEAN))

    def probabilities(self, eta: Array) -> tuple[Array, Array]:
        """The probabilities of success and of failure, mean and 1 - mean, in NumPy and each with all its digits."""
        return np.exp(self.log_mean(eta)), np.exp(self.log_complement(eta))

    def acts_as(self, link_class: type["Link"] | None) -> bool:
        """Whether formulas that were derived for `link_class` hold: this is one, with the same `to_mean`."""
        return link_class is not None and isinstance(self, link_class) and type(self).to_mean is link_class.to_mean
