"""Training settings that suit the size of the model, the data and the smallest group."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from karush.core.arrays import Tensor
from karush.core.optimizer import Optimizer
from karush.core.solver import Training
from karush.plugins.rates.compile.program import Program
from karush.plugins.rates.strategy import FitOptions
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.toolkit.training import Cosine

_MIN_BATCH = 256
_USUAL_BATCH = 1024
_ROWS_OF_SMALLEST_GROUP = 8
"""A batch should have about this many, or that group's multiplier follows noise."""
_MAX_WORK = 2**24
"""A bound on rows times parameters in one step."""

_EPOCHS = 5
_MIN_STEPS = 1000
"""The multipliers' default learning rates are set to reach their level in this many."""
_MAX_STEPS = 20_000

_MAX_LEARNING_RATE = 0.05
_STEP_LENGTH = 0.6
"""Adam moves every parameter by about its rate, so a step's length is the rate times the root of their number."""

_MIN_SNAPSHOTS = 10
_MAX_SNAPSHOTS = 25
_EPOCHS_PER_SNAPSHOT = 3
"""Each snapshot is counted on all rows, which should cost less than the training."""

_LINEAR_HASTE = 2.0
_MAX_HASTY_TERMS = 16


def training_settings(problem: BoundProblem, options: FitOptions, haste: float) -> Training:
    """The user's settings, and a default for each that they left as None.

    `haste` is how many times fewer and longer the default steps are.
    """
    parameters = _parameter_count(problem.variables)
    rows = len(problem.program.rows)
    batch_size = _batch_size(problem.program, parameters) if options.batch_size is None else options.batch_size
    # Each `evolve` checks the user's value before the next default is computed from it.
    training = attrs.evolve(options.training, batch_size=batch_size, validation=problem.validation)
    steps = options.steps
    if steps is None:
        steps = int(np.clip(_EPOCHS * rows // batch_size, _MIN_STEPS, _MAX_STEPS) / haste)
    training = attrs.evolve(training, steps=steps)
    snapshots = options.snapshots
    if snapshots is None:
        snapshots = _snapshot_count(problem.program, epochs=steps * batch_size / rows)
    learning_rate = haste * min(_MAX_LEARNING_RATE, _STEP_LENGTH / math.sqrt(parameters))
    optimizer = Optimizer("adam", learning_rate, Cosine(warmup=0.02, end=0.01))
    return attrs.evolve(training, optimizer=optimizer.overridden_by(options.optimizer), snapshots=snapshots)


def haste_for(variables: Sequence[Tensor], program: Program, options: FitOptions) -> float:
    """A linear model has no units to lose, so it bears fewer and longer steps. Many multipliers need their time."""
    tuning = options.steps, options.optimizer, options.multiplier_optimizer
    if not isinstance(options.solver, str) or any(each is not None for each in tuning):
        return 1.0
    is_linear = _parameter_count(variables) <= math.prod(program.rows.x.shape[1:]) + 1
    return _LINEAR_HASTE if is_linear and len(program.offsets) <= _MAX_HASTY_TERMS else 1.0


def multiplier_pace(steps: int | None) -> float:
    """How much faster the multipliers must move to reach their level within a short fit."""
    if not isinstance(steps, int):
        return 1.0
    return math.sqrt(_MIN_STEPS / np.clip(steps, _MIN_STEPS / 10, _MIN_STEPS))


def _parameter_count(variables: Sequence[Tensor]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _snapshot_count(program: Program, epochs: float) -> int:
    affordable = epochs // _EPOCHS_PER_SNAPSHOT
    needed_by_mixture = 2 * len(program.offsets)
    return int(np.clip(max(affordable, needed_by_mixture), _MIN_SNAPSHOTS, _MAX_SNAPSHOTS))


def _batch_size(program: Program, parameters: int) -> int:
    """Enough rows to see a few from the smallest group in every step, as far as that is affordable."""
    wanted = _ROWS_OF_SMALLEST_GROUP * program.rows.weights.sum() / program.sizes.min()
    affordable = max(_MAX_WORK // parameters, _MIN_BATCH)
    return int(min(max(wanted, _USUAL_BATCH), affordable))
