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
from karush.toolkit.training.batches import minibatches

_MAX_STEPS = 500


class Feed:
    def __init__(self, problem: Problem, training: Training) -> None:
        self._training = training
        self._schedules = problem.schedules
        self._dtype = ops.dtype(problem.variables[0])
        self._sources = {"training": minibatches(problem.data, training.batch_size, (training.seed, 0))}
        if training.validation is not None and problem.constraints:
            self._sources["validation"] = minibatches(training.validation, training.batch_size, (training.seed, 1))
        self.holds_out = "validation" in self._sources
        self.capacity = min(_MAX_STEPS, *(source.capacity for source in self._sources.values()))
        """The most steps to draw inputs for at once."""

    def inputs(self, steps: range) -> dict[str, Array]:
        """A row for each of the steps."""
        inputs = {"seed": self.seed(np.arange(steps.start, steps.stop))}
        for name, schedule in self._schedules.items():
            inputs[f"schedule/{name}"] = self._values(schedule, steps)
        for name, source in self._sources.items():
            inputs |= {f"{name}/{key}": drawn for key, drawn in source.draw(steps).items()}
        if isinstance(optimizer := self._training.optimizer, Optimizer) and optimizer.schedule:
            inputs["rate"] = optimizer.learning_rate * self._values(optimizer.schedule, steps)
        return inputs

    def seed(self, step: Tensor) -> Tensor:
        return (int(self._training.seed) * 1_000_003 % 2**31 + step) % 2**31

    def batch(self, inputs: Mapping[str, Tensor], source: str = "training") -> Batch:
        """The batch for one row of `inputs`."""
        scheduled = {name: inputs[f"schedule/{name}"] for name in self._schedules}
        drawn = {key.partition("/")[2]: value for key, value in inputs.items() if key.startswith(source)}
        return {**self._sources[source].take(drawn), **scheduled, "seed": inputs["seed"]}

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
