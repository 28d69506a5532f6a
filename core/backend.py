"""The `Backend` interface: what a framework does for Karush beyond array operations.

A backend must make tensors and variables, differentiate in reverse mode, and build an optimiser. Every other method
has a default that is right for a framework which runs eagerly on the host, and is there to be overridden: most for
speed, and a few to let in the framework's own models and workers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from karush.core import noise
from karush.core.arrays import Array, Tensor
from karush.core.derivatives import Program, Pullback
from karush.core.errors import InputError
from karush.core.kernels import Kernel
from karush.core.network import Network
from karush.core.ops_protocol import Ops
from karush.core.optimizer import Combine, Updater
from karush.core.workers import Workers

Carry = TypeVar("Carry")
Step: TypeAlias = Callable[[Carry, Mapping[str, Tensor]], Carry]
"""From what the last step left, and this step's inputs, to what it leaves for the next."""


class Backend(ABC):
    """A framework. A subclass sets `name` and `ops`, and implements the seven abstract methods.

    Its tensors have Python's arithmetic, comparison and bitwise operators, NumPy's basic indexing, and the attributes
    `shape`, `dtype` and `device`. The derivative transforms nest, and their results are differentiable in turn.
    `karush.testing.check_backend` checks all of this.

    Example:
        >>> import karush as ks
        >>> backend = ks.get_backend()
        >>> (gradient,) = backend.vjp(ks.ops.square, [backend.tensor([3.0])], backend.tensor([1.0]))
        >>> ks.ops.to_numpy(gradient).tolist()
        [6.0]
    """

    name: ClassVar[str]
    """The name under which it is registered."""
    ops: ClassVar[Ops]
    """`karush.ops` for its tensors."""

    def __repr__(self) -> str:
        return f"<Backend {self.name}>"

    # Required to hold a model and predict with it.

    @abstractmethod
    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        """`value` as a tensor. Without `dtype` it keeps the one that NumPy would give it."""

    @abstractmethod
    def variable(self, value: Array, trainable: bool = True, device: str | None = None) -> Tensor:
        """A copy of `value` that can be assigned to. `device` is `str(x.device)` of some tensor x."""

    @abstractmethod
    def assign(self, variable: Tensor, value: Tensor) -> None:
        """Give `variable` the value of a tensor or a NumPy array. It keeps its dtype."""

    # Required to train and to differentiate.

    @abstractmethod
    def gradients(self, loss: Callable[[], Tensor], variables: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A scalar and its gradient for each variable that it reads. An unused one gets zeros."""

    @abstractmethod
    def vjp(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
        """The gradient of sum(cotangent * function(*inputs)) in each input. An unused one gets zeros."""

    @abstractmethod
    def with_pullback(
        self,
        value: Tensor,
        inputs: Sequence[Tensor],
        pullback: Pullback,
        constants: Sequence[Tensor],
        on_host: Pullback | None = None,
    ) -> Tensor:
        """`value` as a function of `inputs`, whose derivatives of every order come from `pullback`.

        `on_host` is the same in NumPy. It may serve on the CPU where no higher derivative is being recorded.
        """

    @abstractmethod
    def updater(self, optimizer: object, variables: Sequence[Tensor], combine: Combine = None) -> Updater:
        """Bind an `Optimizer` record, an optimiser of the framework or a factory of one to `variables`."""

    # Optional: the other derivative transforms.

    def jvp(self, function: Callable[[Tensor], Tensor], x: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        """The value at `x` and the derivative along `tangent`. The default transposes `vjp`, which is linear."""

        def pull_back(cotangent: Tensor) -> Tensor:
            return self.vjp(function, [x], cotangent)[0]

        value = function(x)
        return value, self.vjp(pull_back, [self.ops.zeros_like(value)], tangent)[0]

    def linearize(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        """The value at `x` and the Jacobian, which has the value's axes first. The default is a loop of `vjp`s."""
        value = function(x)
        size = math.prod(value.shape)
        jacobian_shape = (*value.shape, *x.shape)
        if size == 0:
            return value, self.ops.full(jacobian_shape, 0, x)
        basis = np.eye(size).reshape(size, *value.shape)
        rows = [self.vjp(function, [x], self.ops.asarray(unit, value, None))[0] for unit in basis]
        return value, self.ops.reshape(self.ops.stack(rows, 0), jacobian_shape)

    def vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Map a function of one sample over the leading axis of every argument. The default is a loop.

        The function gives a tensor or a list of them.
        """

        def mapped(*arguments: Tensor) -> Any:
            samples = zip(*(self.ops.unstack(argument, 0) for argument in arguments), strict=True)
            results = [function(*sample) for sample in samples]
            if isinstance(results[0], list | tuple):
                return [self.ops.stack(list(parts), 0) for parts in zip(*results, strict=True)]
            return self.ops.stack(results, 0)

        return mapped

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Program:
        """Note the operations of `function` as it is now, and the tensors that it captures.

        A Python branch on an input may be refused with an `InputError`. The default notes nothing and calls the
        function each time. It cannot see what is captured, so it refuses to differentiate in that.
        """

        def run(_: Tensor, *arguments: Tensor) -> list[Tensor]:
            return [self.ops.asarray(result, result, "float64") for result in function(*arguments)]

        def refuse(*_: object) -> Sequence[Tensor]:
            raise InputError(
                f"The backend {self.name} does not implement `record`, so a node has derivatives only in its inputs. "
                "Pass the tensors that its methods read as inputs."
            )

        # With constant inputs, a derivative can pass through the results only to a captured tensor.
        results = run(None, *map(self.ops.stop_gradient, inputs))
        captured = self.with_pullback(self.ops.full((1,), 0, results[0]), results, refuse, [])
        return Program(run, captured, key=object())

    def stored_entries(self, x: Tensor) -> tuple[Array | None, Tensor]:
        """A sparse tensor's indices, of the shape (axes, entries), and its entries. Any other gives None and itself."""
        return None, x

    def cannot_factor(self, error: Exception) -> bool:
        """Whether the framework raised this for a matrix that is singular or not positive definite."""
        return isinstance(error, np.linalg.LinAlgError)

    # Optional: compilers and devices.

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of tensors, made as fast as the framework can without a long wait.

        It sees later changes to variables. Other captured values and Python branches may be fixed at the
        first call, so drop the result when they change.
        """
        return function

    def trace(self, function: Callable[..., Any], after: int) -> Callable[..., Any]:
        """A function that captures nothing, made faster once it has been called `after` times with the same shapes.

        It takes tensors and gives a list of them. Given NumPy arrays instead, it runs on the host and gives arrays.
        """

        def run(*inputs: Tensor) -> Any:
            if isinstance(inputs[0], np.ndarray):
                return [self.ops.to_numpy(result) for result in function(*map(self.tensor, inputs))]
            return function(*inputs)

        return run

    def repeat(
        self,
        step: Step[Carry],
        capacity: int,
        total: int | None = None,
        like: Tensor = None,
        components: Sequence[object] | None = None,
    ) -> Step[Carry]:
        """A function that runs `step` on each row of its NumPy inputs.

        Args:
            step: A scalar input reaches it as a number or as a tensor.
            capacity: The most rows that one call gets.
            total: How many steps will run in all.
            like: The inputs go to its device together, before the first step.
            components: The models, plugins and updater that `step` calls, with the promise that its own code queues
                the same operations each time. A backend that knows them to do so too may replay those operations.
        """

        def run(carry: Carry, inputs: Mapping[str, Array]) -> Carry:
            columns = [rows.tolist() if rows.ndim == 1 else self.tensor(rows) for rows in inputs.values()]
            for row in zip(*columns, strict=True):
                carry = step(carry, dict(zip(inputs, row, strict=True)))
            return carry

        return run

    def run_kernel(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        """`kernel.formula(*inputs)`, with every derivative that the formula has, in the fastest way."""
        return kernel.formula(*inputs)

    def host_call(
        self,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Sequence[int | None], str]],
    ) -> list[Tensor]:
        """Run a NumPy function of a batch, in compiled or transformed code too. The results carry no derivative.

        Every array has a row for each sample, or one row that all share. `outputs` has each result's shape and dtype.
        """
        results = function(*map(self.ops.to_numpy, inputs))
        return [self.ops.asarray(result, inputs[0], dtype) for result, (_, dtype) in zip(results, outputs, strict=True)]

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that a compiler of Python bytecode leaves alone. It refuses to be exported."""
        return function

    def on_host(self, x: Tensor) -> bool:
        """Whether `x` holds plain values in the host's memory: it is on no device and in no trace or transform."""
        return True

    def can_read(self, x: Tensor) -> bool:
        """Whether `x` may be checked: it is on the host, or on a device but in no trace and in no step of a fit."""
        return self.on_host(x)

    def scratch(self, tensor: Tensor) -> Tensor:
        """The cheapest view of `tensor` for bookkeeping that needs no derivative. It may be a NumPy array.

        The view of a variable can be given to `assign`.
        """
        return tensor

    def no_gradients(self) -> AbstractContextManager[Any]:
        """A block that saves the work of recording derivatives. Use `ops.stop_gradient` to cut them."""
        return nullcontext()

    @contextmanager
    def substituted(self, variables: Sequence[Tensor], values: Sequence[Array]) -> Iterator[None]:
        """Give the variables these values within the block, and their own again afterwards.

        A backward pass that was pending before the block still works after it.
        """
        originals = [self.ops.to_numpy(variable).copy() for variable in variables]
        try:
            for variable, value in zip(variables, values, strict=True):
                self.assign(variable, value)
            yield
        finally:
            for variable, original in zip(variables, originals, strict=True):
                self.assign(variable, original)

    # Optional: randomness.

    def uniform(self, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
        """Draws from (0, 1) that depend on `seed` alone, in the dtype and on the device of `like`."""
        return noise.uniform(self.ops, shape, seed, like)

    def normal(self, shape: Sequence[int], seed: Tensor, like: Tensor) -> Tensor:
        """Standard normal draws, as `uniform` makes them."""
        return self.ops.ndtri(self.uniform(shape, seed, like))

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Seed the random state that the framework's layers share, if any, and put it back afterwards."""
        return nullcontext()

    # Optional: the framework's own models, layers and workers.

    def network(self, model: Any, example: Array, seed: int | None) -> Network:
        """View a model of the framework. Parameters that it lacks are made from the rows `example`.

        A `seed` fixes those parameters, and any random state that the model keeps for itself.
        """
        raise InputError(f"On {self.name}, a model must be a karush.Module, but got {model!r}.")

    def layer(self, module: Any) -> Any:
        """A layer that calls a `Module` and shares its variables, and that the framework can save and load."""
        raise InputError(f"The backend {self.name} has no layers. Call the {type(module).__name__} itself.")

    def workers(self, launch: bool = False) -> AbstractContextManager[Workers]:
        """The block of a fit, with the processes that share it. `launch` joins those that the environment lists."""
        return nullcontext(Workers())
