"""How a fit finds its candidate classifiers: the seam between `rates.fit` and the ways to do that.

| Strategy | Model | Candidates |
|---|---|---|
| `train/strategy.py` | Differentiable | Snapshots from training it against the multipliers |
| `postprocess/strategy.py` | Already fitted | Thresholds on its scores |
| `crossfit/strategy.py` | Fits itself | Plug-in rules or thresholds on its cross-fitted scores |

A strategy splits the rows, and gives candidates along with a `Scorer` that can run them. All that follows is shared:
selection, the verdict, the certificate and the file.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self, cast

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.optimizer import Optimizer
from karush.core.solver import Solver, Training
from karush.core.surrogate import Surrogate
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.select.selection import Selection
from karush.plugins.rates.select.stochastic_classifier import StochasticClassifier
from karush.plugins.rates.splits import Splits

DEFAULT_SOLVER = "proxy_lagrangian"


@attrs.frozen(eq=False, kw_only=True)
class FitOptions:
    """The user's choices of how to fit, as `rates.fit` documents them. None leaves one to the strategy."""

    solver: str | Solver | None
    surrogate: str | Surrogate
    optimizer: object
    multiplier_optimizer: str | Optimizer | None
    steps: int | None
    batch_size: int | None
    snapshots: int | None
    backend: str | Backend | None
    training: Training
    """Holds the callbacks, the seed and the checkpoint folder."""

    def make_solver(self, pace: float = 1.0) -> Solver:
        """`pace` speeds up the multipliers, unless the user gave their optimiser or a solver of their own making."""
        solver = cast(Solver, registry.resolve("solver", self.solver or DEFAULT_SOLVER, Solver))
        if self.multiplier_optimizer is not None:
            return solver.with_multiplier_optimizer(self.multiplier_optimizer)
        default = solver.multiplier_optimizer()
        if default is None or isinstance(self.solver, Solver):
            return solver
        return solver.with_multiplier_optimizer(attrs.evolve(default, learning_rate=default.learning_rate * pace))


class Strategy(ABC):
    """It is made once the rows are read and split, and the work that does not depend on the margins is done."""

    optimism: ClassVar[float] = 0.0
    """In standard errors, how much the choice among its candidates flatters a binding constraint's estimate.

    It is a judgement, and `benchmarks/quality/assurance.py` measures the chances that result.
    """
    splits: Splits

    @abstractmethod
    def find_candidates(self, margins: Array) -> Selection:
        """Candidates for the problem, with each constraint tightened by its margin."""

    def retighten(self, selection: Selection, margins: Array) -> Selection:
        """Candidates for other margins, at little cost. `selection` is from an earlier `find_candidates`."""
        return selection if np.array_equal(margins, selection.margins) else self.find_candidates(margins)

    def bound_to_given_rows(self) -> Self | None:
        """If it lets the given rows fail so that held-out ones hold, the same strategy the other way round."""
        return None

    def pilot(self) -> Self:
        """The same strategy, with only enough effort to learn roughly what the rates will be."""
        return self

    @contextmanager
    def aside(self, fitted: StochasticClassifier) -> Iterator[Self]:
        """A quick copy for a further search near `fitted`, which leaves this one and the user's model as they were."""
        yield copy.copy(self)

    def finish(self, classifier: Classifier) -> None:  # noqa: B027
        """Leave the user's model as it should be once `classifier` has been selected."""
