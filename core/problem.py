"""The `Problem` interface: variables, an objective and named constraints.

Everything that Karush trains is a problem handed to a solver. A problem gives two views of itself: `evaluate`, on a
minibatch and with derivatives, for each step; and `measure`, exactly and on all rows, for each snapshot.
"""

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
    """A problem with m constraints on one batch.

    Attributes:
        objective: The true objective, a scalar with no derivative.
        violations: Shape (m,): the true violations, with inequalities before equalities. These two may be in the
            form that `Backend.scratch` gives.
        loss: Maps weights of shape (1 + m,), for the objective and each constraint, to the scalar that the variables
            should descend. The weights come in the form of `violations`. It is a function so that a problem can merge
            its terms before it applies a proxy.

    Example:
        >>> import numpy as np
        >>> terms = np.array([4.0, 0.5])  # The objective, and one violation.
        >>> evaluation = Evaluation(terms[0], terms[1:], loss=lambda weights: weights @ terms)
        >>> float(evaluation.loss(np.array([1.0, 2.0])))
        5.0
    """

    objective: Tensor
    violations: Tensor
    loss: Callable[[Tensor], Tensor]


@attrs.frozen(eq=False)
class Measurement:
    """A problem's exact values on a whole data set.

    Attributes:
        objective: Lower is better.
        violations: Shape (m,), with inequalities before equalities.
        metrics: Further numbers, which go into the history.

    Example:
        >>> import numpy as np
        >>> measurement = Measurement(0.12, violations=np.array([-0.01]), metrics={"recall": 0.81})
        >>> bool((measurement.violations <= 0).all())
        True
    """

    objective: float
    violations: Array = attrs.field(factory=lambda: np.zeros(0))
    metrics: Mapping[str, float] = attrs.field(factory=dict)


class Problem(ABC):
    """Minimise an objective over `variables`, with every inequality <= 0 and every equality = 0.

    A subclass sets `variables`, names its constraints and writes `evaluate`. `karush.FunctionProblem` does that for
    plain functions.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> from karush import ops
        >>> class Nearest(ks.Problem):
        ...     inequalities = ("at most 1",)
        ...
        ...     def __init__(self):
        ...         self.variables = [ks.get_backend().variable(np.zeros(1))]
        ...
        ...     def evaluate(self, batch, training=True):
        ...         u = self.variables[0][0]
        ...         terms = ops.stack([(u - 3) ** 2, u - 1])
        ...         fixed = ops.stop_gradient(terms)
        ...         return ks.Evaluation(fixed[0], fixed[1:], lambda weights: ops.vecdot(weights, terms))
        >>> Nearest().measure({}).violations.tolist()
        [-1.0]
    """

    variables: Sequence[Tensor]
    """The framework's variables that a solver may change."""
    buffers: Sequence[Tensor] = ()
    """State that is not trained, but belongs in a snapshot."""
    inequalities: Sequence[str] = ()
    equalities: Sequence[str] = ()
    data: Batch = MappingProxyType({})
    """Tensors with a row each on the first axis. Empty for a problem with no data."""
    schedules: Mapping[str, Schedule] = MappingProxyType({})
    """Values that change over a fit. Each batch holds the present ones under these names."""
    description: str = ""
    """Any setting that does not show in the loss or the measurements, so that a checkpoint resumes only its own fit."""

    @property
    def backend(self) -> Backend:
        """The framework that holds the variables."""
        return get_backend(*self.variables)

    @property
    def constraints(self) -> tuple[str, ...]:
        """The names of the inequalities, and then of the equalities."""
        return (*self.inequalities, *self.equalities)

    @abstractmethod
    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        """The problem at the variables' current values. This may run inside a compiled loop.

        Args:
            batch: Some rows of `data`.
            training: False for a look that must change nothing, with no dropout and no update of running statistics.
        """

    def measure(self, data: Batch) -> Measurement:
        """The exact values on all of `data`, by which a snapshot is judged."""
        evaluation = self.evaluate(data, training=False)
        return Measurement(float(ops.to_numpy(evaluation.objective)), ops.to_numpy(evaluation.violations).copy())

    def units(self, batch: Batch) -> Array:
        """The size of the objective and of each constraint, of shape (1 + m,), as far as `batch` shows them.

        A solver's step sizes suit terms that move by about 1. So the training loop shows it each term divided by its
        unit, and results do not depend on whether a term is written in dollars or in millions. The default is all 1.
        """
        return np.ones(1 + len(self.constraints))

    def evaluation_units(self) -> Array:
        """For a problem that knows its units, and scales itself: what each term was divided by, of shape (1 + m,).

        That concerns the `loss` and the `violations` of an evaluation, and never its objective or a measurement. The
        history shows the multipliers with it undone. The default is all 1.
        """
        return np.ones(1 + len(self.constraints))

    def step_components(self) -> Sequence[object] | None:
        """The models and plugins whose code `evaluate` runs, or None if they are not known.

        Returning them promises that `evaluate` itself queues the same operations at each step, so that a device may
        record one step and replay it.
        """
        return None

    def candidates(self, measurements: Sequence[Measurement]) -> Candidates:
        """What a selector needs to know of the snapshots. An equality is violated by its distance from 0."""
        objectives = np.array([measurement.objective for measurement in measurements])
        violations = np.array([measurement.violations for measurement in measurements], float)
        equalities = slice(len(self.inequalities), None)
        violations[:, equalities] = np.abs(violations[:, equalities])
        return Candidates(objectives, violations, self.constraints)
