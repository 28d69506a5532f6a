"""The two ways to get candidates: train a network, or put thresholds on fixed scores."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

import attrs

from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.solver import Solver, Training
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.postprocess.fixed_scores import ThresholdProblem, ThresholdScorer
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.scorers import NetworkScorer
from karush.plugins.rates.select.selection import Selection
from karush.plugins.rates.splits import Parts
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.plugins.rates.train.defaults import Settings
from karush.plugins.rates.train.surrogates import Surrogate
from karush.toolkit.training.networks import assign_values

_PILOT_STEPS = 300


@attrs.frozen(eq=False)
class Route(ABC):
    problem: RateProblem
    parts: Parts
    solver: Solver
    common: Training

    @abstractmethod
    def run(self, margins: Array) -> Selection: ...

    @abstractmethod
    def pilot(self) -> Self:
        """The same route, only long enough to learn roughly what the rates will be."""

    @abstractmethod
    def finish(self, classifier: Classifier) -> None: ...


@attrs.frozen(eq=False)
class Train(Route):
    scorer: NetworkScorer
    surrogate: Surrogate
    settings: Settings

    def run(self, margins: Array) -> Selection:
        network, parts = self.scorer.network, self.parts
        bound = BoundProblem(network, parts.training, self.surrogate, parts.validation, margins, gradient_only=True)
        guards = [self._refuse_refreezing] if self.common.callback else []
        common = attrs.evolve(self.common, callback=[*self.common.callback, *guards])
        run = self.solver.solve(bound, self.settings.training(bound, common))
        return Selection(self.problem, self.scorer, parts, run, margins, self.common.seed, bound.bias, self.scorer.size)

    def _refuse_refreezing(self, _: object) -> None:
        network = self.scorer.network
        if list(map(id, network.trainable())) != list(map(id, network.variables)):
            raise InputError(
                "A callback froze, freed or replaced a parameter, but a fit trains those that it began with. "
                "Fit once for each stage: each fit goes on from the model's present values."
            )

    def pilot(self) -> Self:
        folder = self.common.checkpoint and Path(self.common.checkpoint, "pilot")
        settings = attrs.evolve(
            self.settings, steps=min(self.settings.steps or _PILOT_STEPS, _PILOT_STEPS), snapshots=10
        )
        return attrs.evolve(self, settings=settings, common=attrs.evolve(self.common, callback=None, checkpoint=folder))

    def finish(self, classifier: Classifier) -> None:
        assign_values(self.scorer.network, classifier.heaviest[: self.scorer.size])


@attrs.frozen(eq=False)
class Threshold(Route):
    scorer: ThresholdScorer

    def run(self, margins: Array) -> Selection:
        """The thresholds are fitted on the validation rows if there are any, as multipliers would be."""
        program = self.parts.validation or self.parts.training
        if program.criteria or len(self.scorer.classes) > 2:
            raise InputError(
                f"Thresholds need two classes and an objective made of rates, but got {self.problem.goal}."
            )
        run = self.solver.solve(ThresholdProblem(program, self.scorer, margins), self.common)
        return Selection(self.problem, self.scorer, self.parts, run, margins, self.common.seed)

    def pilot(self) -> Self:
        return self

    def finish(self, classifier: Classifier) -> None:
        """The model was never changed."""
