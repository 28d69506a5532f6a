"""Tells one fit from another, so that a checkpoint resumes only the call that wrote it.

No list of settings could be complete, since a user's model or loss can depend on anything. So a fingerprint also
records behaviour: the schedules' values, the solver's answers to fixed violations, and the loss and its gradient on
one batch near the first snapshot. A setting that changes the training shows in one of these, whatever its name.

The model's initial values are no part of it: an unseeded model starts elsewhere in each process.
"""

import hashlib
import math
import platform
from collections.abc import Mapping
from typing import TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.optimizer import Optimizer, Updater
from karush.core.problem import Evaluation, Problem
from karush.core.solver import Snapshot, StepRule, Training
from karush.toolkit.data import row_blocks
from karush.toolkit.training.batches import host_values
from karush.toolkit.training.feed import Feed
from karush.toolkit.training.snapshots import restore, take_snapshot
from karush.toolkit.training.workers import alone

Fingerprint: TypeAlias = Mapping[str, Array]

_TOLERANCE = 1e-5
"""A relative difference that rounding in float32 explains, when a machine repeats a computation."""
_TOLERANCE_BETWEEN_MACHINES = 1e-2
"""Another processor may round in another way, and mixed precision has only two or three digits."""
_NOISE_MARGIN = 10.0
"""A loss with noise of its own may differ by this many times what two evaluations in a row did."""
_JITTER = 0.01
"""Each parameter is moved by about this share. At a minimum itself, the gradient would be all rounding."""
_MAX_SCHEDULE_POINTS = 50_000
_SOLVER_STEPS = 3
"""Enough for a solver's momentum to show."""


def settings_digest(solver: object, problem: Problem, training: Training) -> bytes:
    """A digest of the data and of the settings that can be listed. Workers that share a fit compare it too."""
    optimizer = training.optimizer
    settings = (
        (training.steps, training.batch_size, training.snapshots, training.seed, problem.backend.name),
        attrs.evolve(optimizer, schedule=None) if isinstance(optimizer, Optimizer) else type(optimizer),
        solver if attrs.has(type(solver)) else type(solver),
        (problem.inequalities, problem.equalities, problem.description),
        [(tuple(each.shape), ops.dtype(each)) for each in (*problem.variables, *problem.buffers)],
    )
    digest = hashlib.sha256(repr(settings).encode())
    validation = training.validation or {}
    for column in (*problem.data.values(), *validation.values()):
        values = host_values(column)
        for block in row_blocks(values):
            digest.update(np.ascontiguousarray(values[block]).data)
    return digest.digest()


class Fingerprinter:
    """Takes the fingerprint of one fit, and compares it with a saved one. The model keeps its values."""

    def __init__(
        self, digest: bytes, solver: StepRule, problem: Problem, training: Training, feed: Feed, updater: Updater
    ) -> None:
        self._digest = digest
        self._solver = solver
        self._problem = problem
        self._training = training
        self._feed = feed
        is_described_by_settings = isinstance(training.optimizer, Optimizer)
        self._optimizer_digest = _text_digest("" if is_described_by_settings else updater.describe())

    def take(self, snapshot: Snapshot) -> Fingerprint:
        """The fit's fingerprint, with its loss near `snapshot`."""
        loss = self._probe_loss(snapshot)
        repeated = self._probe_loss(snapshot)
        return {
            "settings": np.frombuffer(self._digest, np.uint8),
            "optimizer": self._optimizer_digest,
            "schedules": self._probe_schedules(),
            "solver": self._probe_solver(),
            "device": self._device_digest(),
            "machine": _text_digest(platform.node()),
            **loss,
            **{f"noise/{name}": np.array(_distance(loss[name], repeated[name])) for name in loss},
        }

    def find_difference(self, saved: Fingerprint, snapshot: Snapshot) -> str | None:
        """What differs from the fit that had the fingerprint `saved` at `snapshot`, in words, or else None."""
        if saved["settings"].tobytes() != self._digest:
            return "the rows, their order, the model's shape or an argument"
        if not np.array_equal(saved["optimizer"], self._optimizer_digest):
            return "the optimizer"
        if _distance(saved["schedules"], self._probe_schedules()) > _TOLERANCE:
            return "a schedule"
        if _distance(saved["solver"], self._probe_solver()) > _TOLERANCE:
            return "the solver"
        # Another kind of device draws other numbers for dropout, so its loss cannot be compared.
        if not np.array_equal(saved["device"], self._device_digest()):
            return None
        is_same_machine = np.array_equal(saved["machine"], _text_digest(platform.node()))
        tolerance = _TOLERANCE if is_same_machine else _TOLERANCE_BETWEEN_MACHINES
        for name, values in self._probe_loss(snapshot).items():
            if _distance(saved[name], values) > max(tolerance, _NOISE_MARGIN * float(saved[f"noise/{name}"])):
                return "what the model or the loss computes"
        return None

    def _device_digest(self) -> Array:
        """A digest of the device's kind, without its number."""
        device = str(self._problem.variables[0].device)
        return _text_digest(device.rpartition("/")[2].rstrip(":0123456789"))

    def _probe_schedules(self) -> Array:
        """Every schedule's values over the fit, each on a scale of 1 and then the scale's logarithm."""
        steps = self._training.steps
        sampled = range(0, steps, math.ceil(steps / _MAX_SCHEDULE_POINTS))
        rows = [np.zeros(0)]
        for _, values in sorted(self._feed.scheduled_values(sampled).items()):
            scale = float(np.abs(values).max()) or 1.0
            rows += [np.ravel(values) / scale, np.log([scale])]
        return np.concatenate(rows)

    def _probe_solver(self) -> Array:
        """The weights that the solver gives to the terms, over a few steps with the same made-up violations."""
        like = self._problem.variables[0]
        violations = ops.asarray(np.linspace(0.1, -0.05, len(self._problem.constraints)), like)
        seen = [np.zeros(0)]

        def note_weights(weights: Tensor) -> Tensor:
            seen.append(np.ravel(ops.to_numpy(weights)).copy())
            return ops.zeros((), like)

        state = self._solver.init(self._problem)
        for _ in range(_SOLVER_STEPS):
            _, state = self._solver.step(state, Evaluation(ops.ones((), like), violations, note_weights))
        return np.concatenate(seen)

    def _probe_loss(self, snapshot: Snapshot) -> dict[str, Array]:
        """The true values of the terms, and the gradient of their weighted sum, on one batch near `snapshot`."""
        problem = self._problem
        # Midway, no schedule is likely to have switched a term off.
        batch = self._feed.batch_at(self._training.steps // 2)
        true_values = []

        def loss() -> Tensor:
            evaluation = problem.evaluate(batch)
            true_values.extend([evaluation.objective, evaluation.violations])
            # Distinct weights, so that two constraints cannot change places unnoticed.
            weights = np.linspace(1, 2, 1 + len(problem.constraints))
            return evaluation.loss(ops.asarray(weights, evaluation.violations))

        present = take_snapshot(problem)
        try:
            restore(problem, _jitter(snapshot, len(problem.variables)))
            with alone(), problem.backend.seeded(0):
                _, gradients = problem.backend.gradients(loss, problem.variables)
            objective, violations = true_values
            return {
                "objective": _flatten([objective]),
                "violations": _flatten([violations]),
                "gradient": _flatten(gradients),
            }
        finally:
            restore(problem, present)


def _jitter(snapshot: Snapshot, trained: int) -> Snapshot:
    """`snapshot` with its first `trained` arrays moved a little, in the same way each time. Signs are kept."""
    random = np.random.default_rng(0)
    moved = [array * (1 + random.uniform(-_JITTER, _JITTER, array.shape)) for array in snapshot[:trained]]
    return [*moved, *snapshot[trained:]]


def _flatten(tensors: list[Tensor]) -> Array:
    return np.concatenate([np.ravel(ops.to_numpy(tensor)) for tensor in tensors])


def _distance(saved: Array, present: Array) -> float:
    """The largest difference, relative to the largest entry. Entries that are not finite must be in the same places."""
    finite = np.isfinite(saved)
    if saved.shape != present.shape or not np.array_equal(finite, np.isfinite(present)):
        return np.inf
    saved = saved[finite]
    present = present[finite]
    size = max(np.abs(saved).max(initial=0), np.abs(present).max(initial=0))
    return float(np.abs(saved - present).max() / size) if size else 0.0


def _text_digest(text: str) -> Array:
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8)
