"""The strategy for a differentiable model: train it against the multipliers, and keep snapshots as candidates."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self

import attrs

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.solver import Training
from karush.core.surrogate import Surrogate
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.select.selection import Selection
from karush.plugins.rates.select.snapshot_sweeps import SnapshotSweeps
from karush.plugins.rates.select.stochastic_classifier import StochasticClassifier
from karush.plugins.rates.splits import FitData, Splits
from karush.plugins.rates.strategy import FitOptions, Strategy
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.plugins.rates.train.defaults import multiplier_pace, training_settings
from karush.plugins.rates.train.network_scorer import NetworkScorer
from karush.plugins.rates.train.rounds import train_in_rounds
from karush.toolkit.training import assign_values, current_values

_PILOT_STEPS = 300
_PILOT_SNAPSHOTS = 10


@attrs.frozen(eq=False)
class NetworkTraining(Strategy):
    """Trains the user's model in place, and leaves it at the snapshot with the most weight."""

    splits: Splits
    options: FitOptions
    scorer: NetworkScorer
    surrogate: Surrogate
    tries_margins: bool
    optimism = 0.25

    @classmethod
    def start(cls, model: object, data: FitData, options: FitOptions) -> Self:
        splits = data.split(data.read_features, holds_out=True)
        scorer = NetworkScorer.of(model, splits.training.rows, data.classes, data.given.x, options.backend, data.seed)
        surrogate = registry.resolve("surrogate", options.surrogate, Surrogate)
        return cls(splits, options, scorer, surrogate, data.is_about_new_rows and bool(splits.given.names))

    def find_candidates(self, margins: Array) -> Selection:
        problem = BoundProblem(
            self.scorer.network,
            self.splits.training,
            self.surrogate,
            self.splits.validation,
            margins,
            gradient_only=True,
        )
        solver = self.options.make_solver(multiplier_pace(problem, self.options.steps))
        if self.options.steps is None:
            run = train_in_rounds(problem, solver, partial(self._settings, problem))
        else:
            run = solver.solve(problem, self._settings(problem, 1))
        # A snapshot ends with the problem's own running state, which is no part of a classifier.
        run = attrs.evolve(run, snapshots=[snapshot[: self.scorer.size] for snapshot in run.snapshots])
        scorer = attrs.evolve(self.scorer, bias=problem.bias)
        can_sweep = len(scorer.classes) == 2 and not self.splits.training.criteria
        sweeps = (
            SnapshotSweeps(scorer, run.snapshots, self.splits.binding) if can_sweep and self.tries_margins else None
        )
        return Selection(scorer, self.splits, run, margins, self.options.training.seed, sweeps=sweeps)

    def retighten(self, selection: Selection, margins: Array) -> Selection:
        return attrs.evolve(selection, margins=margins)

    def pilot(self) -> Self:
        training = self.options.training
        folder = training.checkpoint and Path(training.checkpoint, "pilot")
        options = attrs.evolve(
            self.options,
            training=attrs.evolve(training, callback=None, checkpoint=folder),
            steps=min(self.options.steps or _PILOT_STEPS, _PILOT_STEPS),
            snapshots=_PILOT_SNAPSHOTS,
        )
        return attrs.evolve(self, options=options)

    @contextmanager
    def aside(self, fitted: StochasticClassifier) -> Iterator[Self]:
        network = self.scorer.network
        options = attrs.evolve(self.options, training=attrs.evolve(self.options.training, checkpoint=None))
        before = current_values(network)
        assign_values(network, fitted.members[int(fitted.weights.argmax())][: self.scorer.size])
        try:
            yield attrs.evolve(self, options=options).pilot()
        finally:
            assign_values(network, before)

    def finish(self, classifier: Classifier) -> None:
        assign_values(self.scorer.network, classifier.heaviest[: self.scorer.size])

    def _settings(self, problem: BoundProblem, length: int) -> Training:
        training = training_settings(problem, self.options, length)
        if not training.callback:
            return training
        return attrs.evolve(training, callback=[*training.callback, self._require_same_variables])

    def _require_same_variables(self, _: object) -> None:
        network = self.scorer.network
        if list(map(id, network.trainable())) != list(map(id, network.variables)):
            raise InputError(
                "A callback froze, freed or replaced a parameter, but a fit trains those that it began with. "
                "Fit once for each stage: each fit goes on from the model's present values."
            )
