"""The `Solver` interface, with the settings that it takes and the run that it returns.

A solver turns a `Problem` into candidates, among which a `CandidateSelector` then chooses. Most solvers steer a
gradient optimiser, and for those `StepRule` is all that there is to write.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import ClassVar, Self, TypeAlias

import attrs

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_count
from karush.core.optimizer import Optimizer
from karush.core.problem import Batch, Evaluation, Measurement, Problem
from karush.core.selector import Candidates

Snapshot: TypeAlias = Sequence[Array]
"""The values of a problem's variables, then of its buffers."""

History: TypeAlias = Mapping[str, Array]
"""Named series with an entry for each snapshot."""

SolverState: TypeAlias = Mapping[str, Tensor]
"""A solver's own tensors, such as its multipliers. Their names, shapes and dtypes stay the same over a fit."""


@attrs.frozen(eq=False)
class Progress:
    """What a callback is told at each snapshot, while the model holds that snapshot's values.

    Attributes:
        step: The number of steps done.
        steps: The number of steps planned.
        measurement: The exact objective and violations, on the validation rows if there are any.

    Example:
        >>> import karush as ks
        >>> def is_good_enough(progress):
        ...     return progress.measurement.objective < 0.1
        >>> is_good_enough(Progress(step=50, steps=1000, measurement=ks.Measurement(0.08)))
        True
    """

    step: int
    steps: int
    measurement: Measurement


Callback: TypeAlias = Callable[[Progress], object]
"""Returns True to stop the fit."""


def _as_callbacks(given: Callback | Sequence[Callback | None] | None) -> tuple[Callback, ...]:
    listed = given if isinstance(given, list | tuple) else [given]
    callbacks = []
    for callback in listed:
        if callable(callback):
            callbacks.append(callback)
        elif callback is not None:
            raise InputError(f"callback must be a function or a list of them, but got {given!r}.")
    return tuple(callbacks)


@attrs.frozen(eq=False, kw_only=True)
class Training:
    """How to run a solver.

    Attributes:
        steps: The number of optimiser steps.
        batch_size: The rows in each step. None uses all of them.
        optimizer: A `karush.Optimizer`, or one of the framework's own.
        snapshots: How many times, evenly spaced, the variables are copied and measured as a candidate.
        validation: Held-out rows. They judge the snapshots, and the multipliers follow their violations.
        callback: A function of a `Progress`, or a list of them, called at each snapshot. True stops the fit.
        seed: Fixes the order of the rows and any noise.
        checkpoint: A folder that gets each snapshot. A fit that finds its own snapshots there goes on from the last.

    Example:
        >>> import karush as ks
        >>> ks.Training(steps=200, optimizer=ks.Optimizer("sgd", 0.1)).snapshots
        20
    """

    steps: int = 1000
    batch_size: int | None = None
    optimizer: object = Optimizer()
    snapshots: int = 20
    validation: Batch | None = None
    callback: tuple[Callback, ...] = attrs.field(default=None, converter=_as_callbacks)
    seed: int = 0
    checkpoint: str | PathLike[str] | None = None

    def __attrs_post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("snapshots", self.snapshots)
        check_count("seed", self.seed, least=0)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)


@attrs.frozen(eq=False)
class Run:
    """A solver's result.

    Attributes:
        candidates: The objective and violations of each of k snapshots, from the problem's `candidates` method.
        snapshots: For each candidate, the values of the problem's variables and then of its buffers.
        history: Named series of length k, such as "step", "objective", "violations" and "multipliers".

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> candidates = ks.Candidates(objectives=[3.0, 1.0], violations=[[-0.5], [-0.1]])
        >>> run = Run(candidates, snapshots=[[np.zeros(1)], [np.ones(1)]], history={"step": np.array([10, 20])})
        >>> run.snapshots[ks.create("selector", "best").select(run.candidates).argmax()]
        [array([1.])]
    """

    candidates: Candidates
    snapshots: Sequence[Snapshot]
    history: History


class Solver(ABC):
    """Finds candidates for a `Problem`. Only `solve` is required.

    To steer a gradient optimiser, subclass `karush.IterativeSolver`, which has `solve` already.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> u = ks.get_backend().variable(np.zeros(1))
        >>> problem = ks.FunctionProblem([u], lambda batch: (u - 3) ** 2)
        >>> training = ks.Training(steps=50, optimizer=ks.Optimizer("sgd", 0.2))
        >>> run = ks.create("solver", "gradient").solve(problem, training)
        >>> run.snapshots[-1][0].round(3).tolist()
        [3.0]
    """

    trains: ClassVar[bool] = True
    """False for a solver that leaves the model as it is, and works on its scores."""

    def supports(self, problem: Problem) -> bool:
        """Whether `solve` can take this problem."""
        return True

    @abstractmethod
    def solve(self, problem: Problem, training: Training) -> Run:
        """Find candidates. The problem's variables are left at the last one."""

    def multiplier_optimizer(self) -> Optimizer | None:
        """What moves the multipliers, or None if that cannot be set. A short fit raises its learning rate."""
        return None

    def with_multiplier_optimizer(self, optimizer: str | Optimizer) -> Self:
        """A copy whose multipliers `optimizer` moves, for the argument `multiplier_optimizer=` of a fit."""
        raise InputError(f"{self!r} has no multipliers for multiplier_optimizer={optimizer!r}.")

    def group_columns(self) -> tuple[str, ...] | None:
        """For a solver that does not train: the columns whose groups it may treat apart.

        None stands for the columns that the problem slices by.
        """
        return None


class StepRule(ABC):
    """One step of a game between the variables and the multipliers, as a pure function of explicit state.

    `karush.IterativeSolver` is a `StepRule` with the training loop as its `solve`. The rule fits into a
    hand-written loop as well:

        state = solver.init(problem)
        for batch in batches:
            loss, state = solver.step(state, problem.evaluate(batch))
            ...  # descend `loss`
    """

    @abstractmethod
    def init(self, problem: Problem) -> SolverState:
        """The state before the first step."""

    @abstractmethod
    def step(self, state: SolverState, evaluation: Evaluation) -> tuple[Tensor, SolverState]:
        """The loss for the variables to descend, and the next state, which carries no derivative.

        This may be traced, so it must not branch in Python on a tensor's value.
        """

    def multipliers(self, state: SolverState, units: Array) -> Array | None:
        """What the history shows as "multipliers". The default is the state's tensor of that name, if it has one.

        Args:
            state: The state at a snapshot.
            units: Shape (1 + m,). The objective and the m violations that `step` saw were divided by these.
        """
        if "multipliers" not in state:
            return None
        return ops.to_numpy(state["multipliers"]).copy()
