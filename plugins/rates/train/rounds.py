"""Trains until the fit has converged, where the user names no number of steps.

A round first descends cross-entropy, and then plays the game against the multipliers. So the plain method, which is
cross-entropy with a tuned threshold, is among the candidates, and no multiplier can drive an untrained model to a
constant. Until the candidates have settled, a round of twice the length follows. It takes up the cross-entropy where
the last one left it, and plays a new game from there.

The game is the Lagrangian one: the model descends, and the multipliers ascend the violations. The candidates are the
snapshots of the model, with copies whose threshold is shifted. They have settled when their best mixture is feasible,
is about as good as the last snapshot, and gained little from the round's late snapshots.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, cast

import attrs
import numpy as np

from karush.core import registry
from karush.core.selector import TOLERANCE
from karush.core.solver import Callback, Progress, Run, Solver, Training
from karush.plugins.rates.select.candidates import RateCandidates
from karush.plugins.rates.train.bound_problem import WARM_UP, BoundProblem
from karush.toolkit.training import any_rank, restore

_MAX_ROUNDS = 4
_WARM_UP_SHARE = 0.3
_EARLY_SHARE = 0.7
"""What the snapshots after this share of a round add shows whether the objective still falls."""
_MIN_GAIN = 0.01
"""A change in the objective matters if it is this many of its units. For a plain rate, that is one point."""
_MIN_VIOLATION_CUT = 0.1
"""An infeasible fit goes on for as long as each round removes this share of its violation."""


def train_in_rounds(problem: BoundProblem, solver: Solver, settings: Callable[[int], Training]) -> Run:
    """The snapshots of all rounds, as one run.

    Args:
        problem: The model and its rows.
        solver: What plays each round.
        settings: Gives the settings of a round from its length, as a multiple of the first one's.
    """
    problem.schedules = {WARM_UP: _warm_up} if problem.needs_warm_up else {}
    observer = _Observer()
    runs: list[Run] = []
    before = None
    for number in range(_MAX_ROUNDS):
        training = settings(2**number)
        run = solver.solve(problem, observer.watch(_in_own_folder(training, number)))
        runs.append(attrs.evolve(run, history={**run.history, "step": run.history["step"] + observer.steps_before}))
        joined = _join(runs)
        if any_rank(observer.was_stopped) or not isinstance(joined.candidates, RateCandidates):
            break
        progress = run.history["step"] / training.steps
        best = _BestMixture.of(joined.candidates)
        was_useful = before is None or best.improves_on(before)
        if not was_useful or _has_settled(joined.candidates, best, int((progress > _EARLY_SHARE).sum())):
            break
        before = best
        observer.steps_before += training.steps
        if problem.needs_warm_up:
            last_warm = max(int((progress <= _WARM_UP_SHARE).sum()) - 1, 0)
            restore(problem, run.snapshots[last_warm])
    return joined


@attrs.frozen
class _BestMixture:
    """How the best mixture of some snapshots and their shifted copies does."""

    violation: float
    objective: float

    @classmethod
    def of(cls, snapshots: RateCandidates) -> Self:
        pool = snapshots if snapshots.shifted is None else snapshots.with_shifted(snapshots.shifted)
        objective, violations = pool.mix(registry.create("selector", "shrink").select(pool))
        return cls(float(violations.max(initial=0)), objective)

    @property
    def is_feasible(self) -> bool:
        return self.violation <= TOLERANCE

    def improves_on(self, other: Self) -> bool:
        if other.is_feasible:
            return other.objective - self.objective > _MIN_GAIN
        return self.violation < (1 - _MIN_VIOLATION_CUT) * other.violation


def _has_settled(snapshots: RateCandidates, best: _BestMixture, late_count: int) -> bool:
    if not best.is_feasible:
        return False
    # While the multipliers are too low, the last snapshot breaks a constraint that is dear to mend by mixing.
    price_of_feasibility = best.objective - snapshots.objectives[-1]
    early = _BestMixture.of(snapshots.first(max(len(snapshots) - late_count, 1)))
    return price_of_feasibility <= _MIN_GAIN and not best.improves_on(early)


def _warm_up(done: float) -> float:
    return 1.0 if done < _WARM_UP_SHARE else 0.0


def _in_own_folder(training: Training, number: int) -> Training:
    if training.checkpoint is None or number == 0:
        return training
    return attrs.evolve(training, checkpoint=Path(training.checkpoint, f"round-{number + 1}"))


def _join(runs: Sequence[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    candidates = RateCandidates.concatenate([cast(RateCandidates, run.candidates) for run in runs])
    history = {name: np.concatenate([run.history[name] for run in runs]) for name in runs[0].history}
    return Run(candidates, [snapshot for run in runs for snapshot in run.snapshots], history)


@attrs.define
class _Observer:
    """Shows the user's callbacks one count of steps over all rounds, and notes whether they ended the fit."""

    steps_before: int = 0
    was_stopped: bool = False

    def watch(self, training: Training) -> Training:
        return attrs.evolve(training, callback=[self._wrap(callback) for callback in training.callback])

    def _wrap(self, callback: Callback) -> Callback:
        def call(progress: Progress) -> object:
            step = self.steps_before + progress.step
            answer = callback(Progress(step, self.steps_before + progress.steps, progress.measurement))
            self.was_stopped |= answer is True or answer is np.True_
            return answer

        return call
