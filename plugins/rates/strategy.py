"""How a fit finds its candidate classifiers: the seam between `rates.fit` and the ways to do that.

| Strategy | Model | Candidates |
|---|---|---|
| `train/strategy.py` | Differentiable | Snapshots from training it against the multipliers |
| `postprocess/strategy.py` | Already fitted | Thresholds on its scores |
| `postprocess/self_fitting.py` | Fits itself | Thresholds on its scores, after that fit |

A strategy splits the rows, and gives candidates along with a `Scorer` that can run them. All that follows is shared:
selection, the verdict, the certificate and the file.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, cast

import attrs

from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.optimizer import Optimizer
from karush.core.solver import Solver, Training
from karush.core.surrogate import Surrogate
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.select.selection import Selection
from karush.plugins.rates.splits import FitData, Splits


@attrs.frozen(eq=False, kw_only=True)
class FitOptions:
    """The user's choices of how to fit, as `rates.fit` documents them. None leaves one to the strategy."""

    solver: str | Solver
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
        solver = cast(Solver, registry.resolve("solver", self.solver, Solver))
        if self.multiplier_optimizer is not None:
            return solver.with_multiplier_optimizer(self.multiplier_optimizer)
        default = solver.multiplier_optimizer()
        if default is None or not isinstance(self.solver, str):
            return solver
        return solver.with_multiplier_optimizer(attrs.evolve(default, learning_rate=default.learning_rate * pace))


class Strategy(ABC):
    needs_framework: ClassVar[bool] = False
    splits: Splits

    @classmethod
    @abstractmethod
    def start(cls, model: Any, data: FitData, options: FitOptions) -> Self:
        """Read and split the rows, and do the work that does not depend on the constraints' margins."""

    @abstractmethod
    def find_candidates(self, margins: Array) -> Selection:
        """Candidates for the problem, with each constraint tightened by its margin."""

    def pilot(self) -> Self:
        """The same strategy, with only enough effort to learn roughly what the rates will be."""
        return self

    def finish(self, classifier: Classifier) -> None:  # noqa: B027
        """Leave the user's model as it should be once `classifier` has been selected."""
