"""The `Problem` interface: variables, an objective and named constraints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend
from karush.core.optimizer import Schedule
from karush.core.selector import Candidates

Batch: TypeAlias = Mapping[str, Tensor]
"""Named columns of some rows. The loop adds each schedule's value, and a fresh "seed" for noise."""


@attrs.frozen(eq=False)
class Evaluation:
    """A problem on one batch.

    `objective` and `violations` are true values, with inequalities before equalities. `loss` maps weights
    for the objective and each constraint to what the variables should descend. It is a function so that a
    problem can merge its terms before it applies a proxy. The true values may be in the form that `Backend.scratch`
    gives, and the weights come in the form of `violations`.
    """

    objective: Tensor
    violations: Tensor
    loss: Callable[[Tensor], Tensor]


@attrs.frozen(eq=False)
class Measurement:
    """A problem's exact values on a whole data set. `metrics` go into the history."""

    objective: float
    violations: Array = attrs.field(factory=lambda: np.zeros(0))
    metrics: Mapping[str, float] = attrs.field(factory=dict)


class Problem(ABC):
    """Minimise an objective over `variables`, with every inequality <= 0 and every equality = 0."""

    variables: Sequence[Tensor]
    buffers: Sequence[Tensor] = ()
    """State that is not trained, but belongs in a snapshot."""
    inequalities: Sequence[str] = ()
    equalities: Sequence[str] = ()
    data: Batch = MappingProxyType({})
    """Tensors with a row each on the first axis. Empty for a problem with no data."""
    schedules: Mapping[str, Schedule] = MappingProxyType({})
    description: str = ""
    """Whatever else tells this problem from another, so that a checkpoint resumes only its own fit."""

    @property
    def backend(self) -> Backend:
        return get_backend(*self.variables)

    @property
    def constraints(self) -> tuple[str, ...]:
        return (*self.inequalities, *self.equalities)

    @abstractmethod
    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        """The problem at the variables' current values. This may run inside a compiled loop."""

    def measure(self, data: Batch) -> Measurement:
        """The exact values on all of `data`, by which a snapshot is judged."""
        evaluation = self.evaluate(data, training=False)
        return Measurement(float(ops.to_numpy(evaluation.objective)), ops.to_numpy(evaluation.violations).copy())

    def candidates(self, measurements: Sequence[Measurement]) -> Candidates:
        """What a selector needs to know of the snapshots. An equality is violated by its distance from 0."""
        violations = np.array([measurement.violations for measurement in measurements], float)
        violations[:, len(self.inequalities) :] = np.abs(violations[:, len(self.inequalities) :])
        return Candidates(np.array([each.objective for each in measurements]), violations, self.constraints)
