"""Training settings that suit the size of the model, the data and the smallest group.

- The batch holds several rows of the smallest group that a constraint names, as far as the model's size allows.
- The steps cover a few epochs, within limits. A fit that has not settled goes on in further, longer rounds.
- Adam's learning rate falls with the square root of the number of parameters.
- The pace is a factor on the learning rate of the Lagrange multipliers, which must rise faster in a short fit.

A warm-up is a first stretch of plain cross-entropy, before the game between the model and the multipliers.
`problem.compiled` is the rate problem compiled for the training rows.
"""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from karush.core.arrays import Tensor
from karush.core.optimizer import Optimizer
from karush.core.solver import Training
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.strategy import FitOptions
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.toolkit.training import Cosine

_MIN_BATCH = 256
_USUAL_BATCH = 1024
_ROWS_OF_SMALLEST_GROUP = 8
"""A batch should have about this many, or that group's multiplier follows noise."""
_MAX_WORK = 2**24
"""A bound on rows times parameters in one step."""

_EPOCHS = 2.5
_MIN_STEPS = 500
_MAX_STEPS = 10_000
_COLD_START_LENGTH = 2
"""A game that has no warm-up to start from gets this many times the steps."""

_MULTIPLIER_STEPS = 1000
"""The solvers' default learning rates are set for the multipliers to reach their level in this many steps."""
_MAX_SPEED_UP = 10
_WARM_START_PACE = 2.0
"""After a warm-up, the multipliers have only a part of a short round."""

_MAX_LEARNING_RATE = 0.05
_STEP_LENGTH = 0.6
"""Adam moves every parameter by about its rate, so a step's length is the rate times the root of their number."""

_MIN_SNAPSHOTS = 10
_MAX_SNAPSHOTS = 25
_EPOCHS_PER_SNAPSHOT = 3
"""Each snapshot is counted on all rows, which should cost less than the training."""


def training_settings(problem: BoundProblem, options: FitOptions, length: int = 1) -> Training:
    """The user's settings, and a default for each that they left as None.

    `length` multiplies the default number of steps, which is that of a first round.
    """
    parameters = _parameter_count(problem.variables)
    rows = len(problem.compiled.rows)
    batch_size = _batch_size(problem.compiled, parameters) if options.batch_size is None else options.batch_size
    # Each `evolve` checks the user's value before the next default is computed from it.
    training = attrs.evolve(options.training, batch_size=batch_size, validation=problem.validation)
    steps = options.steps
    if steps is None:
        if not problem.needs_warm_up:
            length *= _COLD_START_LENGTH
        steps = length * int(np.clip(_EPOCHS * rows // batch_size, _MIN_STEPS, _MAX_STEPS))
    training = attrs.evolve(training, steps=steps)
    snapshots = options.snapshots
    if snapshots is None:
        snapshots = _snapshot_count(problem.compiled, epochs=steps * batch_size / rows)
    learning_rate = min(_MAX_LEARNING_RATE, _STEP_LENGTH / math.sqrt(parameters))
    optimizer = Optimizer("adam", learning_rate, Cosine(warmup=0.02, end=0.01))
    return attrs.evolve(training, optimizer=optimizer.overridden_by(options.optimizer), snapshots=snapshots)


def multiplier_pace(problem: BoundProblem, steps: int | None) -> float:
    """How much faster the multipliers must move to reach their level within a short fit."""
    if not isinstance(steps, int):
        return _WARM_START_PACE if problem.needs_warm_up else 1.0
    return math.sqrt(_MULTIPLIER_STEPS / np.clip(steps, _MULTIPLIER_STEPS / _MAX_SPEED_UP, _MULTIPLIER_STEPS))


def _parameter_count(variables: Sequence[Tensor]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _snapshot_count(compiled: CompiledProblem, epochs: float) -> int:
    affordable = epochs // _EPOCHS_PER_SNAPSHOT
    needed_by_mixture = 2 * len(compiled.offsets)
    return int(np.clip(max(affordable, needed_by_mixture), _MIN_SNAPSHOTS, _MAX_SNAPSHOTS))


def _batch_size(compiled: CompiledProblem, parameters: int) -> int:
    """Enough rows to see a few from the smallest group in every step, as far as that is affordable."""
    wanted = _ROWS_OF_SMALLEST_GROUP * compiled.rows.weights.sum() / compiled.sizes.min()
    affordable = max(_MAX_WORK // parameters, _MIN_BATCH)
    return int(min(max(wanted, _USUAL_BATCH), affordable))
