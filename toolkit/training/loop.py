"""The loop behind every fit.

A fit is a sequence of intervals. In each, the backend runs the steps in one call, which it may compile. After each,
the loop takes a snapshot, measures it on all rows, writes any checkpoint, and asks the callbacks whether to go on.

A snapshot is a copy of the model's values, and a candidate for the final model. In a step, the solver weighs the
objective and the constraints into one loss, and the optimiser descends it. The solver sees each term divided by its
unit, which is its typical size, so that its own step sizes suit any problem.

With several workers, all run this loop in step. The chief is the worker of rank 0, whose values the others take.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, SolveError
from karush.core.problem import Evaluation, Measurement, Problem
from karush.core.solver import Progress, Run, Snapshot, Solver, SolverState, StepRule, Training
from karush.toolkit.training.checkpoints import Checkpoint, CheckpointFolder
from karush.toolkit.training.feed import Feed
from karush.toolkit.training.fingerprint import Fingerprinter, settings_digest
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

_Carry: TypeAlias = tuple[SolverState, Tensor]
"""What one step hands to the next: the solver's state, and the sum of the batches' objectives."""

_WORKER_RTOL = 1e-3
_WORKER_ATOL = 1e-4
"""Workers that take the same steps differ only by rounding, which stays well below this within an interval."""


class IterativeSolver(StepRule, Solver):
    """A solver that steers a gradient optimiser. Write `init` and `step`, and Karush's training loop is its `solve`.

    Example:
        >>> import karush as ks
        >>> from karush import ops
        >>> class Penalty(ks.IterativeSolver):
        ...     def init(self, problem):
        ...         return {}
        ...
        ...     def step(self, state, evaluation):
        ...         violations = evaluation.violations
        ...         weights = ops.concat([ops.ones((1,), violations), 100 * ops.relu(violations)])
        ...         return evaluation.loss(weights), state
    """

    def solve(self, problem: Problem, training: Training) -> Run:
        """Train the problem's variables, and return a candidate for each snapshot."""
        if not self.supports(problem):
            raise InputError(f"{self!r} does not support this problem, whose constraints are {problem.constraints}.")
        if not problem.variables:
            raise InputError("There is nothing to train: the problem has no variables.")
        with distributed_fit(backend=problem.backend):
            return Loop(self, problem, training).run()


class Loop:
    """One run of an `IterativeSolver` on a problem."""

    def __init__(self, solver: IterativeSolver, problem: Problem, training: Training) -> None:
        self._solver = solver
        self._problem = problem
        self._training = training
        self._backend = problem.backend
        self._feed = Feed(problem, training)

        self._is_distributed = current_workers().size > 1
        needs_digest = self._is_distributed or training.checkpoint is not None
        digest = settings_digest(solver, problem, training) if needs_digest else b""
        if self._is_distributed:
            self._join_workers(digest)

        combine = all_reduce_mean if self._is_distributed else None
        self._updater = self._backend.updater(training.optimizer, problem.variables, combine)
        self._state = solver.init(problem)
        # A solver whose state is all NumPy gets the violations in NumPy too, which is cheaper.
        self._needs_tensors = not self._state or any(ops.is_tensor(value) for value in self._state.values())
        self._set_units(self._find_units())

        self._snapshots: list[Snapshot] = []
        self._measurements: list[Measurement] = []
        self._history: list[dict[str, float | Array]] = []
        self._folder: CheckpointFolder | None = None
        if any_rank(current_workers().is_chief and training.checkpoint is not None):
            fingerprinter = Fingerprinter(digest, solver, problem, training, self._feed, self._updater)
            self._folder = CheckpointFolder(training.checkpoint, fingerprinter)

    def run(self) -> Run:
        steps = self._training.steps
        capacity = min(self._feed.capacity, math.ceil(steps / self._training.snapshots))
        like = self._problem.variables[0]
        run_steps = self._backend.repeat(self._step, capacity, steps, like, self._step_components())
        if self._folder:
            self._resume(self._folder)
        with progress_bar(steps) as show_progress:
            for interval in self._intervals():
                batch_objective = self._train(run_steps, interval, capacity, show_progress)
                if self._is_distributed:
                    self._follow_chief(has_stepped=True)
                measurement = self._record(interval.stop, batch_objective)
                if self._folder:
                    self._save(self._folder, interval.stop, batch_objective)
                if self._should_stop(Progress(interval.stop, steps, measurement)):
                    break
        history = {name: np.array([entry[name] for entry in self._history]) for name in self._history[0]}
        return Run(self._problem.candidates(self._measurements), self._snapshots, history)

    def _step_components(self) -> list[object] | None:
        """Whose code a step runs, so that a backend can decide whether to replay it. A shared step never is."""
        components = self._problem.step_components()
        if components is None or self._is_distributed:
            return None
        return [self._solver, self._updater, *components]

    def _intervals(self) -> Iterator[range]:
        """The steps before each snapshot that is still to take. This alone decides how long a fit may run."""
        steps = self._training.steps
        count = min(self._training.snapshots, steps)
        for index in range(len(self._snapshots), count):
            yield range(index * steps // count, (index + 1) * steps // count)

    def _train(
        self,
        run_steps: Callable[[_Carry, Mapping[str, Array]], _Carry],
        interval: range,
        capacity: int,
        show_progress: Callable[[int], None],
    ) -> float:
        """Take the steps of `interval`, and return the mean objective of their batches."""
        total = ops.zeros((), self._backend.scratch(self._problem.variables[0]))
        for first in range(interval.start, interval.stop, capacity):
            chunk = range(first, min(first + capacity, interval.stop))
            with self._backend.seeded(self._feed.seed(first)):
                self._state, total = run_steps((self._state, total), self._feed.inputs(chunk))
            show_progress(chunk.stop)
        return float(total) / len(interval)

    def _step(self, carry: _Carry, inputs: Mapping[str, Tensor]) -> _Carry:
        state, total = carry

        def loss() -> tuple[Tensor, _Carry]:
            evaluation = self._evaluate(inputs)
            next_total = total + ops.asarray(evaluation.objective, total)
            if self._needs_tensors and not ops.is_tensor(evaluation.violations):
                evaluation = attrs.evolve(evaluation, violations=self._backend.tensor(evaluation.violations))
            if self._rescales:
                evaluation = _in_units(evaluation, self._units)
            value, next_state = self._solver.step(state, evaluation)
            return value, (next_state, next_total)

        return self._updater.descend(loss, inputs.get("rate"))

    def _evaluate(self, inputs: Mapping[str, Tensor]) -> Evaluation:
        """The problem on a training batch, with the violations on a held-out batch if there is one."""
        if not self._feed.has_validation:
            return self._problem.evaluate(self._feed.batch(inputs))
        with self._backend.no_gradients():
            held_out = self._problem.evaluate(self._feed.batch(inputs, "validation"), training=False)
        return attrs.evolve(self._problem.evaluate(self._feed.batch(inputs)), violations=held_out.violations)

    def _record(self, step: int, batch_objective: float) -> Measurement:
        """Take a snapshot of the present values, measure it, and add it to the history."""
        snapshot = take_snapshot(self._problem, self._snapshots)
        trained = snapshot[: len(self._problem.variables)]
        if not all(np.isfinite(array).all() for array in trained):
            raise SolveError(
                f"Training diverged by step {step}: a parameter is no longer finite. "
                "Lower the learning rate, or look for a loss that is not finite on some rows."
            )
        with self._backend.no_gradients():
            measurement = self._problem.measure(self._feed.measurement_batch())
        entry: dict[str, float | Array] = {
            "step": step,
            "batch_objective": batch_objective,
            "objective": measurement.objective,
            "violations": measurement.violations,
            **measurement.metrics,
        }
        multipliers = self._solver.multipliers(self._state, self._units * self._problem.evaluation_units())
        if multipliers is not None:
            entry["multipliers"] = multipliers
        self._snapshots.append(snapshot)
        self._measurements.append(measurement)
        self._history.append(entry)
        return measurement

    def _should_stop(self, progress: Progress) -> bool:
        # A callback may use the model on one worker only.
        with sharing_errors(), alone():
            answers = [callback(progress) for callback in self._training.callback]
        return any_rank(any(answer is True or answer is np.True_ for answer in answers))

    def _find_units(self) -> Array:
        # With no constraint there is nothing to weigh the objective against.
        if not self._problem.constraints:
            return np.ones(1)
        with sharing_errors(), alone():
            units = np.asarray(self._problem.units(self._feed.batch_at(0)), float)
        return broadcast_arrays([units])[0]

    def _set_units(self, units: Array) -> None:
        self._units = units
        self._rescales = bool((units != 1).any())

    def _save(self, folder: CheckpointFolder, step: int, batch_objective: float) -> None:
        state = {name: ops.to_numpy(value) for name, value in self._state.items()}
        checkpoint = Checkpoint(step, batch_objective, self._snapshots[-1], state, self._units)
        folder.write(len(self._snapshots), checkpoint, self._updater.state())

    def _resume(self, folder: CheckpointFolder) -> None:
        """Replay the saved snapshots, which measures each of them again."""
        for checkpoint in folder.read():
            restore(self._problem, checkpoint.snapshot)
            saved_state = checkpoint.solver_state
            self._state = {name: ops.asarray(saved_state[name], like) for name, like in self._state.items()}
            self._set_units(checkpoint.units)
            self._record(checkpoint.step, checkpoint.batch_objective)
        if self._snapshots:
            self._updater.load_state(folder.optimizer_state())

    def _join_workers(self, digest: bytes) -> None:
        theirs = current_workers().backend
        if theirs != self._backend.name:
            raise InputError(f"The workers run on {theirs}, but the model is on {self._backend.name}.")
        require_same(digest, "their data, settings or model")
        self._follow_chief(has_stepped=False)

    def _follow_chief(self, *, has_stepped: bool) -> None:
        """Take the chief's values. Workers may start apart, and each gathers running statistics from its own share."""
        own = take_snapshot(self._problem)
        chiefs = broadcast_arrays(own)
        restore(self._problem, chiefs)
        if not has_stepped:
            return
        trained = range(len(self._problem.variables))
        agrees = all(
            np.allclose(own[index], chiefs[index], _WORKER_RTOL, _WORKER_ATOL, equal_nan=True) for index in trained
        )
        if any_rank(not agrees):
            raise InputError("The workers took different steps. Give each the same optimizer and schedules.")


def _in_units(evaluation: Evaluation, units: Array) -> Evaluation:
    """`evaluation` with each term divided by its unit.

    The loss stays in the objective's own unit, for which the user chose the learning rate.
    """
    violations = evaluation.violations / ops.asarray(units[1:], evaluation.violations)

    def loss(weights: Tensor) -> Tensor:
        return evaluation.loss(weights * ops.asarray(units[0] / units, weights))

    return Evaluation(evaluation.objective / float(units[0]), violations, loss)
