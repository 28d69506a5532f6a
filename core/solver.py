"""The `Solver` interface, with the settings that it takes and the run that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, ClassVar, TypeAlias

import attrs

from karush.core.arrays import Array
from karush.core.errors import InputError, check_count
from karush.core.optimizer import Optimizer
from karush.core.problem import Batch, Measurement, Problem
from karush.core.selector import Candidates

Snapshot: TypeAlias = Sequence[Array]
"""The values of a problem's variables, then of its buffers."""

History: TypeAlias = Mapping[str, Array]
"""Named series with an entry for each snapshot."""


@attrs.frozen(eq=False)
class Progress:
    """What a callback is told at each snapshot, while the model holds that snapshot's values."""

    step: int
    steps: int
    measurement: Measurement


Callback: TypeAlias = Callable[[Progress], object]
"""Returns True to stop the fit."""


def _callbacks(given: Callback | Sequence[Callback | None] | None) -> tuple[Callback, ...]:
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    callbacks = tuple(each for each in listed if each is not None)
    if not all(map(callable, callbacks)):
        raise InputError(f"callback must be a function or a list of them, but got {given!r}.")
    return callbacks


@attrs.frozen(eq=False, kw_only=True)
class Training:
    """How to run a solver. `batch_size=None` uses all rows in each step."""

    steps: int = 1000
    batch_size: int | None = None
    optimizer: object = Optimizer()
    snapshots: int = 20
    validation: Batch | None = None
    """Held-out rows. They judge the snapshots, and the multipliers follow their violations."""
    callback: tuple[Callback, ...] = attrs.field(default=None, converter=_callbacks)
    seed: int = 0
    checkpoint: str | PathLike[str] | None = None
    """A folder that gets each snapshot. A fit that finds its own snapshots there goes on from the last."""

    def __attrs_post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("snapshots", self.snapshots)
        check_count("seed", self.seed, least=0)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)


@attrs.frozen(eq=False)
class Run:
    """A solver's result: a snapshot for each candidate, and the history."""

    candidates: Candidates
    snapshots: Sequence[Snapshot]
    history: History


class Solver(ABC):
    trains: ClassVar[bool] = True
    """False for a solver that leaves the model as it is, and works on its scores."""

    def supports(self, problem: Problem) -> bool:
        return True

    @abstractmethod
    def solve(self, problem: Problem, training: Training) -> Run:
        """Find candidates. The problem's variables are left at the last one."""
