"""The loop behind every fit."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.errors import InputError, SolveError
from karush.core.problem import Evaluation, Measurement, Problem
from karush.core.solver import Progress, Run, Snapshot, Solver, SolverState, StepRule, Training
from karush.toolkit.training.checkpoints import Checkpoints, Saved, identity
from karush.toolkit.training.feed import Feed
from karush.toolkit.training.progress import progress_bar
from karush.toolkit.training.snapshots import restore, take_snapshot
from karush.toolkit.training.workers import (
    all_reduce_mean,
    alone,
    any_rank,
    broadcast_arrays,
    current_workers,
    distributed_fit,
    require_same,
    sharing_errors,
)

State = SolverState  # ALIAS


class IterativeSolver(StepRule, Solver):
    """A solver that steers an optimiser."""

    def solve(self, problem: Problem, training: Training) -> Run:
        if not self.supports(problem):
            raise InputError(f"{self!r} does not support this problem, whose constraints are {problem.constraints}.")
        if not problem.variables:
            raise InputError("There is nothing to train: the problem has no variables.")
        with distributed_fit(backend=problem.backend):
            return Loop(self, problem, training).run()


class Loop:
    """Runs the steps between two snapshots in one call to the backend, which may compile them."""

    def __init__(self, solver: IterativeSolver, problem: Problem, training: Training) -> None:
        self._solver, self._problem, self._training = solver, problem, training
        self._backend = problem.backend
        self._feed, self._is_shared = Feed(problem, training), current_workers().size > 1
        digest = identity(solver, problem, training) if self._is_shared or training.checkpoint is not None else b""
        self._join(digest)
        combine = all_reduce_mean if self._is_shared else None
        self._updater = self._backend.updater(training.optimizer, problem.variables, combine)
        self._state = solver.init(problem)
        self._wants_tensors = not self._state or any(map(ops.is_tensor, self._state.values()))
        self._snapshots: list[Snapshot] = []
        self._measurements: list[Measurement] = []
        self._records: list[dict[str, Any]] = []
        keeps = any_rank(current_workers().is_chief and training.checkpoint is not None)
        self._checkpoints = Checkpoints(training.checkpoint, digest) if keeps else None

    def run(self) -> Run:
        steps = self._training.steps
        count = min(self._training.snapshots, steps)
        capacity = min(self._feed.capacity, math.ceil(steps / count))
        run_steps = self._backend.repeat(self._step, capacity, steps, self._problem.variables[0])
        self._resume()
        with progress_bar(steps) as show:
            for start, stop in pairwise(index * steps // count for index in range(len(self._records), count + 1)):
                total = ops.zeros((), self._backend.scratch(self._problem.variables[0]))
                for first in range(start, stop, capacity):
                    chunk = range(first, min(first + capacity, stop))
                    with self._backend.seeded(self._feed.seed(first)):
                        self._state, total = run_steps((self._state, total), self._feed.inputs(chunk))
                    show(chunk.stop)
                self._follow_chief(has_stepped=True)
                progress = Progress(stop, steps, self._record(stop, float(total) / (stop - start)))
                self._save()
                if self._should_stop(progress):
                    break
        history = {name: np.array([record[name] for record in self._records]) for name in self._records[0]}
        return Run(self._problem.candidates(self._measurements), self._snapshots, history)

    def _join(self, digest: bytes) -> None:
        if self._is_shared and current_workers().backend != self._backend.name:
            raise InputError(
                f"The workers run on {current_workers().backend}, but the model is on {self._backend.name}."
            )
        require_same(digest, "their data, settings or model")
        self._follow_chief()

    def _follow_chief(self, has_stepped: bool = False) -> None:
        """Workers may start from other values, and each gathers running statistics from its own share."""
        if not self._is_shared:
            return
        own = take_snapshot(self._problem)
        restore(self._problem, chiefs := broadcast_arrays(own))
        trained = zip(own[: len(self._problem.variables)], chiefs, strict=False)
        if has_stepped and any_rank(not all(np.allclose(*pair, 1e-3, 1e-4, equal_nan=True) for pair in trained)):
            raise InputError("The workers took different steps. Give each the same optimizer and schedules.")

    def _should_stop(self, progress: Progress) -> bool:
        # A callback may use the model on one worker only.
        with sharing_errors(), alone():
            answers = [callback(progress) for callback in self._training.callback]
        return any_rank(any(answer is True or answer is np.True_ for answer in answers))

    def _save(self) -> None:
        if self._checkpoints:
            record, state = self._records[-1], {name: ops.to_numpy(value) for name, value in self._state.items()}
            saved = Saved(record["step"], record["batch_objective"], self._snapshots[-1], state)
            self._checkpoints.write(len(self._records), saved, self._updater.state())

    def _resume(self) -> None:
        """Replay the saved snapshots, which measures each of them again."""
        if not self._checkpoints:
            return
        for saved in self._checkpoints.snapshots():
            restore(self._problem, saved.snapshot)
            self._state = {name: ops.asarray(saved.state[name], like) for name, like in self._state.items()}
            self._record(saved.step, saved.batch_objective)
        if self._records:
            self._updater.load_state(self._checkpoints.optimizer_state())

    def _step(self, carry: tuple[State, Tensor], inputs: Mapping[str, Tensor]) -> tuple[State, Tensor]:
        state, total = carry

        def loss() -> tuple[Tensor, tuple[State, Tensor]]:
            evaluation = self._evaluate(inputs)
            if self._wants_tensors and not ops.is_tensor(evaluation.violations):
                evaluation = attrs.evolve(evaluation, violations=self._backend.tensor(evaluation.violations))
            value, next_state = self._solver.step(state, evaluation)
            return value, (next_state, total + ops.asarray(evaluation.objective, total))

        return self._updater.descend(loss, inputs.get("rate"))

    def _evaluate(self, inputs: Mapping[str, Tensor]) -> Evaluation:
        if not self._feed.has_validation:
            return self._problem.evaluate(self._feed.batch(inputs))
        with self._backend.no_gradients():
            held_out = self._problem.evaluate(self._feed.batch(inputs, "validation"), training=False)
        return attrs.evolve(self._problem.evaluate(self._feed.batch(inputs)), violations=held_out.violations)

    def _record(self, step: int, batch_objective: float) -> Measurement:
        snapshot = take_snapshot(self._problem, self._snapshots)
        if not all(np.isfinite(array).all() for array in snapshot[: len(self._problem.variables)]):
            raise SolveError(
                f"Training diverged by step {step}: a parameter is no longer finite. "
                "Lower the learning rate, or look for a loss that is not finite on some rows."
            )
        with self._backend.no_gradients():
            measurement = self._problem.measure(self._feed.measurement_batch())
        record: dict[str, Any] = {
            "step": step,
            "batch_objective": batch_objective,
            "objective": measurement.objective,
        }
        record |= {"violations": measurement.violations, **measurement.metrics}
        if "multipliers" in self._state:
            record["multipliers"] = ops.to_numpy(self._state["multipliers"]).copy()
        self._snapshots.append(snapshot)
        self._measurements.append(measurement)
        self._records.append(record)
        return measurement
