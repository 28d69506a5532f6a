"""The part of a `Backend` that differentiates, maps over batches and calls the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import attrs

from karush.core.arrays import Array, Tensor

Pullback: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor], Sequence[int]], Sequence[Tensor]]
"""From a result, its cotangent, the inputs followed by the constants, and the positions wanted, to cotangents."""

NEEDS_VALUES = (
    "A node's methods run on whole batches, so they cannot branch on a tensor's value or hand it to Python, NumPy or "
    "another node. Use ops.where for a branch, and ops.stack to build a vector."
)


@attrs.frozen(eq=False)
class Program:
    """A function with all that it captured made explicit: `run(captured, *inputs)` gives its results in float64.

    `captured` is one differentiable vector. Programs with equal keys have interchangeable `run`s.
    """

    run: Callable[..., list[Tensor]]
    captured: Tensor
    key: Hashable


class Derivatives(ABC):
    """The transforms nest, and their results are differentiable in turn."""

    @abstractmethod
    def cannot_factor(self, error: Exception) -> bool:
        """Whether the framework raised this for a matrix that is singular or not positive definite."""

    @abstractmethod
    def gradients(self, loss: Callable[[], Tensor], variables: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A scalar and its gradient for each variable that it reads. An unused one gets zeros."""

    @abstractmethod
    def vjp(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
        """The gradient of sum(cotangent * function(*inputs)) in each input."""

    @abstractmethod
    def jvp(self, function: Callable[[Tensor], Tensor], x: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        """The value at `x` and the derivative along `tangent`, in forward mode."""

    @abstractmethod
    def linearize(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        """The value at `x` and the Jacobian, which has the value's axes first."""

    @abstractmethod
    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Map a function of one sample over the leading axis of every argument."""

    @abstractmethod
    def with_pullback(
        self,
        value: Tensor,
        inputs: Sequence[Tensor],
        pullback: Pullback,
        constants: Sequence[Tensor],
        on_host: Pullback | None = None,
    ) -> Tensor:
        """`value` as a function of `inputs`, whose derivatives in either mode come from `pullback`.

        `on_host` is the same in NumPy. It may serve on the CPU where no higher derivative is being recorded.
        """

    @abstractmethod
    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
        """Note the operations of `function` as it is now. A Python branch on an input is an `InputError`."""

    @abstractmethod
    def trace(self, function: Callable[..., Any], after: int) -> Callable[..., Any]:
        """A function that captures nothing, made faster once it has been called `after` times with the same shapes.

        It takes tensors and gives a list of them. Given NumPy arrays instead, it runs on the host and gives arrays.
        """

    @abstractmethod
    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that a compiler of Python bytecode leaves alone."""

    @abstractmethod
    def host_call(
        self,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Sequence[int | None], str]],
    ) -> list[Tensor]:
        """Run a NumPy function of a batch, in compiled or transformed code too. The results carry no derivative.

        Every array has a row for each sample, or one row that all share. `outputs` has each result's shape and dtype.
        """
