"""A description of an optimiser that either framework can build, and the built optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import attrs

from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, check_positive

Extra = TypeVar("Extra")

Schedule: TypeAlias = Callable[[float], float]
"""A value for each share of the steps done, from 0 to 1."""

Combine: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]] | None
"""Turns this worker's gradients into those to descend."""


@attrs.frozen
class Optimizer:
    """An optimiser that takes the same steps on every backend. Its other constants are torch's defaults.

    Args:
        name: "adam", "sgd", "adagrad" or "rmsprop".
        learning_rate: The step size.
        schedule: Multiplies the learning rate. It maps the share of the steps done, from 0 to 1, to a factor.
        weight_decay: Decoupled, as in AdamW (Loshchilov and Hutter, 2019). It needs "adam".
        clip_norm: The largest Euclidean norm of all the gradients together. A longer one is scaled down to it.

    Example:
        >>> from karush import Optimizer
        >>> Optimizer("sgd", learning_rate=0.1, schedule=lambda done: 1 - done).name
        'sgd'
    """

    name: str = "adam"
    learning_rate: float = 0.01
    schedule: Schedule | None = None
    weight_decay: float = 0.0
    clip_norm: float | None = None

    def __attrs_post_init__(self) -> None:
        check_choice("optimizer", self.name, ("adam", "sgd", "adagrad", "rmsprop"))
        check_positive("learning_rate", self.learning_rate)
        check_positive("weight_decay", self.weight_decay, or_zero=True)
        if self.clip_norm is not None:
            check_positive("clip_norm", self.clip_norm)
        if self.weight_decay and self.name != "adam":
            raise InputError(f"weight_decay needs the optimizer 'adam', but got {self.name!r}.")
        if self.schedule is not None and not callable(self.schedule):
            raise InputError(f"schedule must be a function, as in karush.schedules, but got {self.schedule!r}.")

    def overridden_by(self, given: object) -> object:
        """What `optimizer=given` means to a fit with this default. A name keeps the rate and schedule."""
        if isinstance(given, str):
            return attrs.evolve(self, name=given, weight_decay=self.weight_decay if given == "adam" else 0.0)
        return self if given is None else given


class Updater(ABC):
    """An optimiser of the framework, bound to its variables."""

    @abstractmethod
    def descend(self, loss: Callable[[], tuple[Tensor, Extra]], rate: Tensor = None) -> Extra:
        """Step down the first result of `loss` and return the second. `rate` sets the learning rate."""

    @abstractmethod
    def state(self) -> list[Array]:
        """A copy of the moments and counters."""

    @abstractmethod
    def load_state(self, state: Sequence[Array]) -> None:
        """Go on from a `state` that an updater of the same kind gave."""

    def describe(self) -> str:
        """The optimiser's kind and its settings when it was bound. It is the same in every process."""
        return type(self).__qualname__
