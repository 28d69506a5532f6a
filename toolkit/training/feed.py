"""What each step is given: its rows, its learning rate, its scheduled values and a seed.

All of it is drawn on the host as a function of the seed and the step. So both backends see the same batches,
any Python function can be a schedule, and a fit can resume at any step.

The inputs of many steps are one dict of arrays with a row for each step. Its keys are "seed", "rate" for the learning
rate, "schedule/<name>", and "training/<key>" and "validation/<key>" for what each source of batches drew.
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

_MAX_STEPS_AT_ONCE = 500
"""Enough to hide the cost of a call to the backend, and few enough for a progress bar to move."""
_SEED_STRIDE = 1_000_003
"""Keeps the step seeds of fits with neighbouring seeds apart."""
_SEED_LIMIT = 2**31
"""Every framework takes a seed below this."""


class Feed:
    """Draws the inputs of many steps on the host, and turns one step's inputs into its batch on the device."""

    def __init__(self, problem: Problem, training: Training) -> None:
        self._problem = problem
        self._training = training
        self._schedules = problem.schedules
        self._dtype = ops.dtype(problem.variables[0])
        self._sources = {"training": minibatches(problem.data, training.batch_size, (training.seed, 0))}
        if training.validation is not None and problem.constraints:
            self._sources["validation"] = minibatches(training.validation, training.batch_size, (training.seed, 1))
        self.has_validation = "validation" in self._sources
        """Whether each step gets a batch of held-out rows too, for the multipliers to follow."""
        self.capacity = min(_MAX_STEPS_AT_ONCE, *(source.capacity for source in self._sources.values()))
        """The most steps to draw inputs for at once."""

    def inputs(self, steps: range) -> dict[str, Array]:
        """Named arrays with a row for each of the steps."""
        inputs = {"seed": self.seed(np.arange(steps.start, steps.stop)), **self.scheduled_values(steps)}
        for name, source in self._sources.items():
            inputs |= {f"{name}/{key}": drawn for key, drawn in source.draw(steps).items()}
        return inputs

    def scheduled_values(self, steps: range) -> dict[str, Array]:
        """The part of `inputs` that schedules give: the problem's own values, and the learning rate."""
        values = {f"schedule/{name}": self._values(schedule, steps) for name, schedule in self._schedules.items()}
        optimizer = self._training.optimizer
        if isinstance(optimizer, Optimizer) and optimizer.schedule:
            values["rate"] = optimizer.learning_rate * self._values(optimizer.schedule, steps)
        return values

    def seed(self, step: Tensor) -> Tensor:
        """The seed of a step, or of each in an array of steps."""
        first = int(self._training.seed) * _SEED_STRIDE % _SEED_LIMIT
        return (first + step) % _SEED_LIMIT

    def batch(self, inputs: Mapping[str, Tensor], source: str = "training") -> Batch:
        """The batch for one row of `inputs`, from the "training" or the "validation" rows."""
        scheduled = {name: inputs[f"schedule/{name}"] for name in self._schedules}
        drawn = {key.partition("/")[2]: value for key, value in inputs.items() if key.startswith(source)}
        return {**self._sources[source].take(drawn), **scheduled, "seed": inputs["seed"]}

    def batch_at(self, step: int) -> Batch:
        """One step's training batch, for use outside the compiled loop."""
        inputs = {name: rows[0] for name, rows in self.inputs(range(step, step + 1)).items()}
        return self.batch({name: value if value.ndim else value.item() for name, value in inputs.items()})

    def measurement_batch(self) -> Batch:
        """As the function of this name, but with the training rows wherever the steps have them already."""
        return _measurement_batch(self._problem, self._training, self._sources["training"].data)

    def _values(self, schedule: Schedule, steps: range) -> Array:
        values = np.array([schedule(step / self._training.steps) for step in steps], self._dtype)
        if not np.isfinite(values).all():
            raise InputError(f"The schedule {schedule!r} gave a value that is not finite.")
        return values


def measurement_batch(problem: Problem, training: Training) -> Batch:
    """What the loop gives to `problem.measure` at every snapshot.

    That is the validation rows, or else all training rows, with a fixed seed and each schedule's final value.
    """
    return _measurement_batch(problem, training, problem.data)


def _measurement_batch(problem: Problem, training: Training, training_rows: Batch) -> Batch:
    rows = training_rows if training.validation is None else training.validation
    final_values = {name: schedule(1.0) for name, schedule in problem.schedules.items()}
    return {**rows, **final_values, "seed": 0}
