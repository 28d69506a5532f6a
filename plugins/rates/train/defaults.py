"""Training settings that suit the size of the model, the data and the smallest group."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from karush.core.arrays import Tensor
from karush.core.optimizer import Optimizer
from karush.core.solver import Training
from karush.plugins.rates.compile.program import Program
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.toolkit.training.schedules import Cosine

_MIN_BATCH, _USUAL_BATCH = 256, 1024
_ROWS_OF_SMALLEST_GROUP = 8
_MAX_WORK = 2**24
"""A bound on rows times parameters in one step."""
_MIN_STEPS, _MAX_STEPS, _EPOCHS = 1000, 20_000, 5
_MIN_SNAPSHOTS, _MAX_SNAPSHOTS, _EPOCHS_A_SNAPSHOT = 10, 25, 3
_LINEAR_HASTE, _MAX_HASTY_TERMS = 2.0, 16


@attrs.frozen(kw_only=True)
class Settings:
    """What the user chose. None leaves it to `training`."""

    steps: int | None
    batch_size: int | None
    optimizer: object
    snapshots: int | None
    haste: float = 1.0
    """How many times fewer and longer the default steps are."""

    def training(self, problem: BoundProblem, common: Training) -> Training:
        parameters = _count(problem.variables)
        rows = len(problem.program.rows)
        size = _batch_size(problem, parameters) if self.batch_size is None else self.batch_size
        common = attrs.evolve(common, batch_size=size)
        steps = int(np.clip(_EPOCHS * rows // size, _MIN_STEPS, _MAX_STEPS) / self.haste)
        common = attrs.evolve(common, steps=steps if self.steps is None else self.steps)
        # Adam moves every parameter by about its rate, so a step's length grows with the root of their number.
        rate = self.haste * min(0.05, 0.6 / math.sqrt(parameters))
        optimizer = Optimizer("adam", rate, Cosine(warmup=0.02, end=0.01))
        return attrs.evolve(
            common,
            optimizer=optimizer.overridden_by(self.optimizer),
            snapshots=_snapshots(problem.program, common.steps * size / rows)
            if self.snapshots is None
            else self.snapshots,
            validation=problem.validation,
        )


def haste_for(variables: Sequence[Tensor], program: Program) -> float:
    """A linear model has no units to lose, so it bears fewer and longer steps. Many multipliers need their time."""
    is_linear = _count(variables) <= math.prod(program.rows.x.shape[1:]) + 1
    return _LINEAR_HASTE if is_linear and len(program.offsets) <= _MAX_HASTY_TERMS else 1.0


def multiplier_pace(steps: int | None) -> float:
    """How much faster the multipliers must move to reach their level within a short fit."""
    return math.sqrt(_MIN_STEPS / np.clip(steps, _MIN_STEPS / 10, _MIN_STEPS)) if isinstance(steps, int) else 1.0


def _count(variables: Sequence[Tensor]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _snapshots(program: Program, epochs: float) -> int:
    """Each is counted on all rows, which should cost less than the training. A mixture needs a few for each term."""
    return int(np.clip(max(epochs // _EPOCHS_A_SNAPSHOT, 2 * len(program.offsets)), _MIN_SNAPSHOTS, _MAX_SNAPSHOTS))


def _batch_size(problem: BoundProblem, parameters: int) -> int:
    """Enough rows to see a few from the smallest group in every step, as far as that is affordable."""
    program = problem.program
    wanted = _ROWS_OF_SMALLEST_GROUP * program.rows.weights.sum() / program.sizes.min()
    return int(min(max(wanted, _USUAL_BATCH), max(_MAX_WORK // parameters, _MIN_BATCH)))
