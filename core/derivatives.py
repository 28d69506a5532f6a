"""The part of a `Backend` that differentiates, maps over batches and calls the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from karush.core.arrays import Array, Tensor


class Derivatives(ABC):
    """The transforms nest, and their results are differentiable in turn."""

    @abstractmethod
    def gradients(self, loss: Callable[[], Tensor], variables: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A scalar and its gradient for each variable that it reads. An unused one gets zeros."""

    @abstractmethod
    def grad(self, function: Callable[..., Tensor], argument: int = 0) -> Callable[..., Tensor]:
        """The gradient of a scalar function in one of its arguments."""

    @abstractmethod
    def jacobian(self, function: Callable[..., Tensor], argument: int = 0) -> Callable[..., Tensor]:
        """The Jacobian in one argument, with the output's axes first."""

    @abstractmethod
    def jvp(self, function: Callable[[Tensor], Tensor], x: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        """The value at `x` and the derivative along `tangent`, in forward mode."""

    @abstractmethod
    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Map a function of one sample over the leading axis of every argument."""

    @abstractmethod
    def host_call(
        self,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Sequence[int | None], str]],
    ) -> list[Tensor]:
        """Run a NumPy function, in compiled code too. `outputs` has each result's shape and dtype.

        The results carry no derivative.
        """
