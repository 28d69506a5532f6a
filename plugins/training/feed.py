"""What each step is given: its rows, its learning rate, its scheduled values and a seed.

All of it is drawn on the host as a function of the seed and the step. So both backends see the same batches,
any Python function can be a schedule, and a fit can resume at any step.
"""

from collections.abc import Mapping

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.optimizer import Optimizer, Schedule
from karush.core.problem import Batch, Problem
from karush.core.solver import Training

_MOST_INDICES = 2**20


class Minibatches:
    """Cuts batches from one shuffle of the rows after another, so that every row is used equally often."""

    def __init__(self, data: Batch, size: int | None, seed: tuple[int, ...]) -> None:
        lengths = {name: int(column.shape[0]) for name, column in data.items()}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise InputError(f"Every column needs the same number of rows, and at least one, but got {lengths}.")
        self.data = data
        self._rows = max(lengths.values(), default=0)
        self.size = size if size and size < self._rows else None
        self._seed = seed
        self._shuffle = -1, np.zeros(0, np.int64)

    def indices(self, steps: range, size: int) -> Array:
        first, last = steps.start * size, steps.stop * size
        pieces = [
            self._order(epoch)[max(first - epoch * self._rows, 0) : last - epoch * self._rows]
            for epoch in range(first // self._rows, (last - 1) // self._rows + 1)
        ]
        return np.concatenate(pieces).reshape(len(steps), size)

    def take(self, indices: Tensor) -> Batch:
        if indices is None:
            return self.data
        return {name: ops.take(column, ops.asarray(indices, column, "int64")) for name, column in self.data.items()}

    def _order(self, epoch: int) -> Array:
        if self._shuffle[0] != epoch:
            self._shuffle = epoch, np.random.default_rng((*self._seed, epoch)).permutation(self._rows)
        return self._shuffle[1]


class Feed:
    def __init__(self, problem: Problem, training: Training) -> None:
        self._training = training
        self._schedules = problem.schedules
        self._dtype = ops.dtype(problem.variables[0])
        self._sources = {"training": Minibatches(problem.data, training.batch_size, (training.seed, 0))}
        if training.validation is not None and problem.constraints:
            self._sources["validation"] = Minibatches(training.validation, training.batch_size, (training.seed, 1))
        self.holds_out = "validation" in self._sources
        self.capacity = max(1, min(500, _MOST_INDICES // (self._sources["training"].size or 1)))
        """The most steps to draw inputs for at once."""

    def inputs(self, steps: range) -> dict[str, Array]:
        """A row for each of the steps."""
        inputs = {"seed": self.seed(np.arange(steps.start, steps.stop))}
        for name, schedule in self._schedules.items():
            inputs[f"schedule/{name}"] = self._values(schedule, steps)
        for name, source in self._sources.items():
            if source.size:
                inputs[name] = source.indices(steps, source.size)
        if isinstance(optimizer := self._training.optimizer, Optimizer) and optimizer.schedule:
            inputs["rate"] = optimizer.learning_rate * self._values(optimizer.schedule, steps)
        return inputs

    def seed(self, step: Tensor) -> Tensor:
        return (int(self._training.seed) * 1_000_003 % 2**31 + step) % 2**31

    def batch(self, inputs: Mapping[str, Tensor], source: str = "training") -> Batch:
        """The batch for one row of `inputs`."""
        scheduled = {name: inputs[f"schedule/{name}"] for name in self._schedules}
        return {**self._sources[source].take(inputs.get(source)), **scheduled, "seed": inputs["seed"]}

    def judged(self) -> Batch:
        """The rows that judge every snapshot, with the same noise and each schedule's final value."""
        validation = self._training.validation
        rows = self._sources["training"].data if validation is None else validation
        return {**rows, **{name: schedule(1.0) for name, schedule in self._schedules.items()}, "seed": 0}

    def _values(self, schedule: Schedule, steps: range) -> Array:
        values = np.array([schedule(step / self._training.steps) for step in steps], self._dtype)
        if not np.isfinite(values).all():
            raise InputError(f"The schedule {schedule!r} gave a value that is not finite.")
        return values
