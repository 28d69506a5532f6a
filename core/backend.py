"""The `Backend` interface: what a framework does for Karush beyond array operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, ClassVar, TypeAlias, TypeVar

from karush.core.arrays import Array, Tensor
from karush.core.derivatives import Derivatives
from karush.core.kernels import Kernels
from karush.core.layers import Layers
from karush.core.network import Networks
from karush.core.optimizer import Combine, Updater
from karush.core.workers import Workers

Carry = TypeVar("Carry")
Step: TypeAlias = Callable[[Carry, Mapping[str, Tensor]], Carry]


class Parameters(ABC):
    @abstractmethod
    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        """`value` as a tensor. Without `dtype` it keeps the one that NumPy would give it."""

    @abstractmethod
    def variable(self, value: Array, trainable: bool = True, device: str | None = None) -> Tensor:
        """A copy of `value` that can be assigned to."""

    @abstractmethod
    def assign(self, variable: Tensor, value: Tensor) -> None: ...

    @abstractmethod
    def updater(self, optimizer: object, variables: Sequence[Tensor], combine: Combine = None) -> Updater:
        """Bind an `Optimizer` record, an optimiser of the framework or a factory of one to `variables`."""


class Execution(ABC):
    @abstractmethod
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of tensors, made as fast as the framework can without a long wait.

        It sees later changes to variables. Other captured values and Python branches may be fixed at the
        first call, so drop the result when they change.
        """

    @abstractmethod
    def repeat(self, step: Step[Carry], capacity: int, total: int | None = None, like: Tensor = None) -> Step[Carry]:
        """A function that runs `step` on each row of its NumPy inputs, of which there are at most `capacity`.

        A scalar input reaches `step` as a number or as a tensor. `total` is how many steps will run in all.
        The inputs go to the device of `like` together, before the first step.
        """

    @abstractmethod
    def uniform(self, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
        """Draws from [0, 1) that depend on `seed` alone, in the dtype and on the device of `like`."""

    @abstractmethod
    def normal(self, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
        """Standard normal draws, as `uniform` makes them."""

    @abstractmethod
    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Seed the random state that the framework's layers share, and put it back afterwards."""

    def workers(self, launch: bool = False) -> AbstractContextManager[Workers]:
        """The block of a fit, with the processes that share it. `launch` joins those that the environment lists."""
        return nullcontext(Workers())

    def scratch(self, tensor: Tensor) -> Tensor:
        """The cheapest view of `tensor` for bookkeeping that needs no derivative. It may be a NumPy array.

        The view of a variable can be given to `assign`.
        """
        return tensor

    @abstractmethod
    def no_gradients(self) -> AbstractContextManager[Any]:
        """A block that saves the work of recording derivatives. Use `ops.stop_gradient` to cut them."""


class Backend(Parameters, Execution, Derivatives, Networks, Layers, Kernels):
    """A framework. `ops` is the module that implements `karush.ops` for its tensors."""

    name: ClassVar[str]
    ops: ClassVar[ModuleType]

    def __repr__(self) -> str:
        return f"<Backend {self.name}>"
