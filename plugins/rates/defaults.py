"""Training settings that suit the size of the model, the data and the smallest group."""

import math

import attrs
import numpy as np

from karush.core.optimizer import Optimizer
from karush.core.solver import Training
from karush.plugins.rates.bound import BoundProblem
from karush.plugins.training.schedules import Cosine

_LEAST_BATCH, _USUAL_BATCH = 256, 1024
_ROWS_OF_SMALLEST_GROUP = 8
_MOST_WORK = 2**24
"""A bound on rows times parameters in one step."""
_LEAST_STEPS, _MOST_STEPS, _EPOCHS = 1000, 20_000, 5
_SNAPSHOTS = 25


@attrs.frozen(kw_only=True)
class Settings:
    """What the user chose. None leaves it to `training`."""

    steps: int | None
    batch_size: int | None
    optimizer: object
    snapshots: int | None

    def training(self, problem: BoundProblem, common: Training) -> Training:
        parameters = sum(math.prod(variable.shape) for variable in problem.variables)
        rows = len(problem.program.rows)
        size = _batch_size(problem, parameters) if self.batch_size is None else self.batch_size
        common = attrs.evolve(common, batch_size=size)
        steps = int(np.clip(_EPOCHS * rows // size, _LEAST_STEPS, _MOST_STEPS))
        # Adam moves every parameter by about its rate, so a step's length grows with the root of their number.
        optimizer = Optimizer("adam", min(0.05, 0.6 / math.sqrt(parameters)), Cosine(warmup=0.02, end=0.01))
        return attrs.evolve(
            common,
            steps=steps if self.steps is None else self.steps,
            optimizer=optimizer.overridden_by(self.optimizer),
            snapshots=_SNAPSHOTS if self.snapshots is None else self.snapshots,
            validation=problem.validation,
        )


def multiplier_pace(steps: int | None) -> float:
    """How much faster the multipliers must move to reach their level within a short fit."""
    return math.sqrt(_LEAST_STEPS / np.clip(steps, _LEAST_STEPS / 10, _LEAST_STEPS)) if isinstance(steps, int) else 1.0


def _batch_size(problem: BoundProblem, parameters: int) -> int:
    """Enough rows to see a few from the smallest group in every step, as far as that is affordable."""
    program = problem.program
    wanted = _ROWS_OF_SMALLEST_GROUP * program.rows.weights.sum() / program.sizes.min()
    return int(min(max(wanted, _USUAL_BATCH), max(_MOST_WORK // parameters, _LEAST_BATCH)))
